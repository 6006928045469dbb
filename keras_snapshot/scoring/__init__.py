"""Output kinds, labels and scores, and what is fitted to them on plain arrays."""
