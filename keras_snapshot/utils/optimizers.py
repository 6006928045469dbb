"""Reading a compiled optimizer, whatever it is wrapped in."""

import contextlib
from collections.abc import Iterator

import keras

from keras_snapshot.compat import layer_utils, trainer_utils


def leaves(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that update weights, inside any loss scaling or `MultiOptimizer`."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return leaves(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def may_skip_steps(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def batches_seen(optimizer: keras.Optimizer) -> int:
    """The batches that `optimizer` has taken in, not counting those that loss scaling skipped."""
    counters = (trainer_utils.batch_counter(leaf) for leaf in leaves(optimizer))
    return max((int(counter.numpy()) for counter in counters), default=0)


def batches_per_update(optimizer: keras.Optimizer) -> int:
    counts: set[int] = {leaf.gradient_accumulation_steps or 1 for leaf in leaves(optimizer)}
    if len(counts) != 1:
        raise ValueError(
            "SnapshotCheckpoint needs optimizers that update together, but their "
            f"`gradient_accumulation_steps` are {sorted(counts)}. Give them all the same."
        )
    return counts.pop()


def rates_to_log(optimizer: keras.Optimizer) -> dict[str, float]:
    """The rate of the next update, under the names that Keras's TensorBoard callback uses."""
    inner = leaves(optimizer)
    names = [f"learning_rate_{leaf.name}" for leaf in inner] if inner[1:] else ["learning_rate"]
    return {
        name: float(keras.ops.convert_to_numpy(leaf.learning_rate))
        for name, leaf in zip(names, inner, strict=True)
    }


def begin_cycles(optimizer: keras.Optimizer) -> None:
    """Tell an optimizer that follows its rate that a first cycle begins, perhaps at a lower one."""
    for leaf in leaves(optimizer):
        if hasattr(leaf, "begin_descent"):
            leaf.begin_descent()


def forget(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """Put the optimizer's state for `weights` back to what it is before a first step."""
    wanted = set(map(id, weights))
    for leaf in leaves(optimizer):
        known = trainer_utils.optimized_weights(leaf)
        places = [place for place, weight in enumerate(known) if id(weight) in wanted]
        if not places:
            continue
        # A new optimizer shows where state starts, which is not at zero for all of them.
        new = leaf.from_config({**leaf.get_config(), "learning_rate": 1.0})
        shared = set(map(id, new.variables))  # The count and the rate.
        new.build([known[place] for place in places])
        slots = set(map(id, new.variables)) - shared
        for name, starts in layer_utils.own_attributes(new).items():
            # State is kept in lists with an entry for each weight, or in dicts by its path.
            if isinstance(starts, list) and len(starts) == len(places):
                starts = dict(zip(places, starts, strict=True))
            if isinstance(starts, dict) and not shared & set(map(id, starts.values())):
                for key, start in starts.items():
                    if id(start) in slots:
                        vars(leaf)[name][key].assign(start.value)
        for place, average in enumerate(trainer_utils.moving_averages(leaf)):
            if id(known[place]) in wanted and average is not None:
                average.assign(keras.ops.copy(known[place].value))


@contextlib.contextmanager
def finalized(model: keras.Model) -> Iterator[None]:
    """Give `model`, for a while, the weights that `fit` would leave if it ended now."""
    stock = keras.Optimizer.finalize_variable_values
    if not any(
        leaf.use_ema or type(leaf).finalize_variable_values is not stock
        for leaf in leaves(model.optimizer)
    ):
        yield
        return
    weights = model.trainable_weights
    values = [keras.ops.copy(weight.value) for weight in weights]
    try:
        model.optimizer.finalize_variable_values(weights)
        yield
    finally:
        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
