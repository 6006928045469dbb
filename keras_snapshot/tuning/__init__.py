"""From an ensemble and data to a better or cheaper model."""
