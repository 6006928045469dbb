"""Programs that use keras_snapshot through its public API alone."""
