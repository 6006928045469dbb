"""Every member's outputs, stacked and not combined."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import graphs
from keras_snapshot.models.beside import Beside

# For each output in flattened order, an array of shape `(members, samples, ...)` and its mask.
Stacks = list[tuple[Any, Any]]


class SideBySide:
    """Compiles `results`, which lists outputs that it gets from the variables of `ensemble`.

    This is not itself a Keras object, so an ensemble that holds one does not save it.
    """

    def __init__(
        self, ensemble: keras.Model, results: Callable[[Any], list[Any]], *others: keras.Model
    ) -> None:
        def stacked(inputs: Any) -> dict[str, Any]:
            each = results(inputs)
            masks = enumerate(map(graphs.mask_of, keras.tree.flatten(each[-1])))
            return {
                "outputs": keras.tree.map_structure(lambda *own: keras.ops.stack(own, 1), *each),
                **{f"mask_{index}": mask for index, mask in masks if mask is not None},
            }

        self._model = Beside(ensemble, stacked, [*ensemble._parts(), *others])

    def predict(self, x: Any, **options: Any) -> Any:
        outputs = self._model.predict(x, **options)["outputs"]
        return keras.tree.map_structure(lambda output: np.moveaxis(output, 1, 0), outputs)

    def on_batch(self, inputs: Any) -> Stacks:
        answer = self._model.predict_on_batch(inputs)
        return [
            (np.moveaxis(output, 1, 0), answer.get(f"mask_{index}"))
            for index, output in enumerate(keras.tree.flatten(answer["outputs"]))
        ]
