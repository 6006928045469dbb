"""Real jobs, each from training to a served model."""
