"""A `loader_module` for MLflow, which imports it, and so registers this package's classes."""

from typing import Any

import keras


class _Predictor:
    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def get_raw_model(self) -> keras.Model:
        return self._model

    def predict(self, model_input: Any) -> Any:
        return self._model.predict(model_input, verbose=0)


def _load_pyfunc(path: str) -> _Predictor:
    """MLflow calls it by this name, with the `data_path` that was logged: a `.keras` file."""
    return _Predictor(keras.saving.load_model(path))
