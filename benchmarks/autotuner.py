"""Freeing a tf.data iterator waits for its autotuner to wake, which takes up to a minute."""

import sys


def without_autotuning():
    """Turn it off for the whole process, also in the datasets that Keras makes of arrays."""
    if tf := sys.modules.get("tensorflow"):
        options = tf.data.Options()
        options.autotune.enabled = False
        tf.data.Dataset._apply_debug_options = lambda dataset: dataset.with_options(options)
