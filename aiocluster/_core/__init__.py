"""Decisions, with no I/O and no clock: (event, now) -> actions."""
