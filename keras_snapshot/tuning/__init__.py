"""From an ensemble and data to a better or a cheaper model."""
