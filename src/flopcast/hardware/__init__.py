"""Chips, networks and the catalogue of both."""
