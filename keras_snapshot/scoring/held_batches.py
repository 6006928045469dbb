"""Validation data in memory, so that every candidate meets the same rows."""

from collections.abc import Iterator
from typing import Any, Self

import keras

from keras_snapshot.compat import evaluation, layer_utils, origins, trainer_utils
from keras_snapshot.utils import image_tasks, text, trials
from keras_snapshot.utils.batches import is_endless, read_batches

MAX_BYTES = 4 * 2**30  # Of the batches, and again of all the predictions that are held for them.


class Batches:
    """Validation batches. Beyond `MAX_BYTES` only every second is kept, or fourth, and so on."""

    def __init__(self) -> None:
        self.kept: list[tuple[Any, Any, Any]] = []
        self.stride, self._seen, self._bytes = 1, 0, 0

    @classmethod
    def of(cls, data: Any, model: keras.Model, batch_size: int | None) -> Self:
        """Read and check data that was given to the callback, in a form that `fit` takes."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(text.tokenized_validation(model, data))
        if isinstance(x, Iterator) or is_endless(x):
            raise ValueError(
                "EnsembleCheckpoint's `validation_data` is a generator, or repeats without end. "
                "Pass arrays or a finite dataset, or give it to fit() with `validation_steps`."
            )
        prepare = model.preprocess_samples if image_tasks.image_converter(model) else None
        held = cls.read((x, y, weights), batch_size, prepare=prepare)
        inputs, labels, _ = held.kept[0]
        if labels is None and model.loss is not None and not origins.overrides(model, "test_step"):
            raise ValueError("`validation_data` has no labels. Pass a tuple: (inputs, labels).")

        def call() -> None:
            x, y = evaluation.as_tensors((inputs, labels))
            with keras.StatelessScope():
                outputs = model(x, **layer_utils.call_arguments(model))
                is_plain = not any(map(keras.tree.is_nested, (model.loss, y, outputs)))
                if is_plain and origins.is_library(type(model)) and model.loss is not None:
                    trainer_utils.trial_loss(model, y, outputs)

        try:
            if model.built:
                trials.run_isolated(call, model)
        except Exception as error:
            raise ValueError(f"`validation_data` does not fit the model: {error}") from error
        return held

    @classmethod
    def read(
        cls, data: Any, batch_size: int | None, steps: int | None = None, prepare: Any = None
    ) -> Self:
        """One pass over `data`. `prepare` takes the three parts of each batch."""
        held, prepare = cls(), prepare or keras.utils.pack_x_y_sample_weight
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with evaluation.data_seeds_kept(), trials.random_state_kept():
            for batch in read_batches(x, y, weights, batch_size, steps):
                held.add(keras.tree.map_structure(evaluation.on_host, prepare(*batch)))
        return held

    def add(self, batch: Any) -> None:
        if self._seen % self.stride == 0:
            self.kept.append(keras.utils.unpack_x_y_sample_weight(batch))
            self._bytes += bytes_in(batch)
        self._seen += 1
        if self._bytes > MAX_BYTES:
            self.halve()

    def halve(self) -> None:
        self.kept, self.stride = self.kept[::2], 2 * self.stride
        self._bytes = bytes_in(self.kept)


def bytes_in(nest: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in keras.tree.flatten(nest))
