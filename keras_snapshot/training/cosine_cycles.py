"""The cyclic cosine schedule of the Snapshot Ensembles paper."""

import math
from typing import Any

import keras
from keras import ops

from keras_snapshot.training.cyclic_schedule import CyclicSchedule


@keras.saving.register_keras_serializable("keras_snapshot")
class CosineCycles(CyclicSchedule):
    """A learning rate that falls along half a cosine in each cycle.

    This is equation 2 of Huang et al. (2017), with steps counted from 0:

        rate(step) = initial_learning_rate / 2 * (cos(pi * (step mod L) / L) + 1)

    where `L = ceil(total_steps / num_cycles)`. See `CyclicSchedule` for the arguments.

    ```python
    optimizer = keras.optimizers.SGD(ks.CosineCycles(0.1, total_steps=5000, num_cycles=5))
    ```
    """

    def anneal(self, position: Any, length: Any) -> Any:
        # The same curve. Written with `cos(...) + 1`, it rounds to 0 near the end of a cycle.
        return ops.square(ops.sin((length - position) * (math.pi / 2 / length)))
