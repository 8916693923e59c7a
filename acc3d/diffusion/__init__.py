"""Schedules, samplers and losses, as pure functions."""
