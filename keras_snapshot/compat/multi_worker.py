"""A `MultiWorkerMirroredStrategy` that Keras 3 can train under. Importing this needs TensorFlow."""

from typing import Any

import tensorflow as tf


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Use this in place of `tf.distribute.MultiWorkerMirroredStrategy`, with the same arguments.

    Keras's `fit` asks a strategy to reduce a whole batch of nested tensors at once, and to reduce
    scalars along an axis. TensorFlow's class can do neither.
    """

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        reduce_one = super().reduce

        def reduced(leaf: Any) -> Any:
            is_scalar = self.experimental_local_results(leaf)[0].shape.rank == 0
            return reduce_one(reduce_op, leaf, None if is_scalar else axis)

        return tf.nest.map_structure(reduced, value)
