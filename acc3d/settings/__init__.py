"""Parsing and validation of typed settings."""
