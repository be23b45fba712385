"""Measurements: reading them, taking them, scoring forecasts against them, and fitting constants to them."""
