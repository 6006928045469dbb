"""The triangular cycles of Fast Geometric Ensembling."""

from typing import Any

import keras

from keras_snapshot.training.cyclic_schedule import CyclicSchedule


@keras.saving.register_keras_serializable("keras_snapshot")
class TriangularCycles(CyclicSchedule):
    """A learning rate that rises in a line for half of each cycle, and falls in a line.

    These are the cycles of Garipov et al. (2018), cut at their lowest points, where the snapshots
    are taken. See `CyclicSchedule` for the arguments. `warmup_steps` moves the peaks from the
    middle: with 0 for the first cycle, that one only falls.
    """

    def __init__(self, *args: Any, warmup_steps: Any = None, **kwargs: Any) -> None:
        if warmup_steps is None:
            super().__init__(*args, **kwargs)
            ends = self.cycle_ends
            starts = (self.start_step, *ends[:-1])
            warmup_steps = [(end - start) // 2 for start, end in zip(starts, ends, strict=True)]
        super().__init__(*args, warmup_steps=warmup_steps, **kwargs)

    def anneal(self, position: Any, length: Any) -> Any:
        return (length - position) / length
