"""Serving: what a step costs, what fits in memory, and how an engine schedules requests."""
