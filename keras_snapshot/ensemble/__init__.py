"""The ensemble and the cascade as Keras models: loading, running, saving and export."""
