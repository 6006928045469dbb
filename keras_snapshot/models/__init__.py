"""The ensemble as a Keras model: loading it, running it and exporting it."""
