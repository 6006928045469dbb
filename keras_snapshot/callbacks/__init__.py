"""The callback, which decides when to save, and resuming its runs."""
