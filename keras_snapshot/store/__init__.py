"""The run directory. The only code that knows its format."""
