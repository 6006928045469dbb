"""Leaving a model usable when its first training step raises."""

import keras

from keras_snapshot.ground.running_fit import fit_frame

_STATE = ("trainable", "non_trainable", "optimizer", "metrics")


def keep_weights() -> None:
    """Call this before raising from a step that is being traced.

    On JAX, `fit` takes the values out of all variables before a step, and puts back only those
    that a step has returned. An error in the first would leave the model without weights.
    """
    frame = fit_frame()
    if keras.backend.backend() == "jax" and frame and "state" in frame.f_locals:
        names = (f"{kind}_variables" for kind in _STATE)
        frame.f_locals["self"]._jax_state = dict(zip(names, frame.f_locals["state"], strict=True))
