"""Schedules, and the callback that saves a snapshot at the end of each cycle."""
