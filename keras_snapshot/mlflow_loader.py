"""A `loader_module` for MLflow, which imports it, and so registers this package's classes."""

from typing import Any

import keras
import numpy as np

from keras_snapshot.utils.input_specs import map_inputs


class _Predictor:
    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def get_raw_model(self) -> keras.Model:
        return self._model

    def predict(self, model_input: Any) -> Any:
        """A data frame may have a column for each named input, and a list holds rows."""
        inputs = getattr(self._model, "core", None) and self._model.serving_inputs()
        columns = list(getattr(model_input, "columns", ()))
        if columns and inputs and {one.name for one in keras.tree.flatten(inputs)} <= set(columns):
            frame = model_input
            model_input = map_inputs(lambda one: np.stack(frame[one.name].tolist()), inputs)
        elif isinstance(model_input, list) and not keras.tree.is_nested(inputs):
            model_input = np.asarray(model_input)  # Keras would take its rows for several inputs.
        return self._model.predict(model_input, verbose=0)


def _load_pyfunc(path: str) -> _Predictor:
    """MLflow calls it by this name, with the `data_path` that was logged: a `.keras` file."""
    return _Predictor(keras.saving.load_model(path))
