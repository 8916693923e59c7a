"""Diagnostics of a training set."""
