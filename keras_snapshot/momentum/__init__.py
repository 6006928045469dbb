"""Momentum that rolls off as noise takes over (Tygert, 2016), and the measurement behind it."""
