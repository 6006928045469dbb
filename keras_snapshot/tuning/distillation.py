"""Training one network to give what an ensemble gives."""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.compat import layer_utils, origins, trainer_utils
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.ensemble.member_outputs import check_is_ensemble
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import FunctionModel
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.tuning import batch_statistics, networks
from keras_snapshot.tuning.distiller import PACKED, Distiller
from keras_snapshot.utils import (
    arguments,
    batches,
    comparing,
    input_specs,
    lora,
    objectives,
    trials,
)
from keras_snapshot.utils.batches import Batch, rows_in

_PEAK_RATE = 1e-3
_MAX_STORED_BYTES = 2**30

_LEAST_ROWS = 8


def distill(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    student: keras.Model | None = None,
    epochs: int = 10,
    optimizer: keras.Optimizer | str | None = None,
    temperature: float = 2.0,
    label_weight: float = 0.5,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    validation_data: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: Any = "auto",
) -> keras.Model:
    """Return one network, trained on the ensemble's soft outputs. `ensemble` is left unchanged.

    Args:
        ensemble: The teacher, with its weights, views and temperature.
        x, y, sample_weight, batch_size: Training data, as for `fit`. Labels are as the
            ensemble's loss takes them, and may be left out.
        student: The network to train and return. It needs the ensemble's inputs, outputs and
            final activations. Defaults to a copy of the newest member.
        epochs: Passes over the data.
        optimizer: Defaults to Adam, with a rate that rises to 0.001 and falls along a cosine.
        temperature: It divides both models' logits, so that unlikely classes count too.
        label_weight: The share of the loss that is the ensemble's own loss on the labels, if there
            are labels and a loss.
        steps: The batches of an epoch. Needed for generators and endless data.
        validation_data, callbacks, verbose: As for `fit`. A callback that saves gets the student.

    Returns:
        The trained student, compiled with the ensemble's loss and metrics.

    Raises:
        ValueError: If `student` does not have the ensemble's outputs, or the data or the weights
            come to hold NaN.

    Example:
        ```python
        network = ks.distill(ensemble, x_train, y_train, epochs=10)
        ```
    """
    check_is_ensemble(ensemble, "distill")
    epochs = arguments.whole_number("epochs", epochs)
    if not arguments.non_negative("temperature", temperature):
        raise ValueError("`temperature` must be above 0.")
    if arguments.non_negative("label_weight", label_weight) > 1:
        raise ValueError(f"`label_weight` must be from 0 to 1. Received: {label_weight}.")
    y, sample_weight = batches.as_array(y), batches.as_array(sample_weight)
    x, first, count = _looked_at(x, y, sample_weight, batch_size, steps)
    inputs, labels, _ = first
    known = ensemble.core.signature_for(inputs)
    teacher = ensemble
    if origins.overrides(ensemble, "predict_step"):  # The student learns what a call gives.
        teacher = FunctionModel(ensemble, ensemble.call, [ensemble])
    taught = teacher.predict_on_batch(inputs)
    student = _student(ensemble, student, known, inputs, taught)

    size = sum(one.nbytes for one in keras.tree.flatten(taught)) * count
    is_stored = batches.are_arrays(x) and size <= _MAX_STORED_BYTES
    packed = {PACKED: x}
    if is_stored:  # The teacher would give the same at every epoch.
        packed["soft"] = keras.tree.flatten(teacher.predict(x, batch_size, verbose=0))
        _refuse_nan(packed["soft"])
    if y is None and sample_weight is not None:  # Keras takes no weights without labels.
        packed["weights"], sample_weight = sample_weight, None
    own = objectives.with_fresh_metrics(objectives.of_model(ensemble))
    share = label_weight if labels is not None and objectives.has_loss(ensemble) else 0.0
    distiller = Distiller(student, ensemble, known, temperature, share, labels if y is None else y)
    kept = own if labels is not None else ("run_eagerly", "jit_compile")
    distiller.compile(
        optimizer or _default_optimizer(epochs * count), **{k: own[k] for k in kept if k in own}
    )
    with (
        _guarded(distiller, first) as guard,
        batch_statistics.held_on_small_batches(student),
    ):
        distiller.fit(
            packed if batches.are_arrays(x) else x,
            y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            epochs=epochs,
            steps_per_epoch=steps,
            shuffle=batches.are_arrays(x),
            validation_data=validation_data,
            callbacks=[guard, *keras.tree.flatten(callbacks or [])],
            verbose=verbose,
        )
    return networks.as_drop_in(student, ensemble, known)


def _refuse_nan(outputs: list[Any]) -> None:
    for values in (one for one in outputs if "float" in one.dtype.name):
        if len(rows := np.flatnonzero(np.isnan(values).reshape(len(values), -1).any(axis=1))):
            raise networks.not_finite("distill", f"the ensemble gives NaN for sample {rows[0]}")


def _looked_at(x: Any, y: Any, weights: Any, batch_size: Any, steps: Any) -> tuple[Any, Any, int]:
    """The data, still whole; its first batch; and the batches of an epoch."""
    source = x
    if inspect.isgenerator(x):
        if steps is None:
            raise ValueError("`distill` cannot tell how long a generator is. Pass `steps`.")
        head = list(itertools.islice(x, 1))
        source, x = (one for one in head), (one for one in itertools.chain(head, x))
    first_pass = batches.read_batches(source, y, weights, batch_size, steps)
    first = next(first_pass)
    count = steps or trainer_utils.data_adapter(x, y, weights, batch_size, None).num_batches
    return x, first, count or 1 + sum(1 for _ in first_pass)


def _student(
    ensemble: SnapshotEnsemble, given: Any, known: Signature, inputs: Any, taught: Any
) -> keras.Model:
    arguments.refuse_keras_2("student", given)
    student = ensemble.core.newest if given is None else given
    if not isinstance(student, keras.Model):
        raise ValueError(f"`student` must be a Keras model. Received: {given!r}.")
    if origins.overrides(ensemble, "predict_step") and not origins.overrides(
        student, "predict_step"
    ):
        raise ValueError(
            "The members have a `predict_step` of their own, and `student` has none, so it would "
            "predict something else. Give its class the same method."
        )
    tensors = input_specs.map_inputs(keras.ops.convert_to_tensor, inputs)
    answer = student(tensors, **layer_utils.call_arguments(student))
    shapes = [[tuple(one.shape[1:]) for one in keras.tree.flatten(own)] for own in (answer, taught)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"`student` must give outputs of the ensemble's shapes, {shapes[1]}, not {shapes[0]}."
        )
    if given is not None and layer_utils.is_graph(student):
        for own, theirs in zip(Signature.of_graph(student).outputs, known.outputs, strict=True):
            if _activation(own.kind) != _activation(theirs.kind):
                raise ValueError(
                    f"The final activation of `student` is {_activation(own.kind)}, and that of "
                    f"the ensemble's output '{theirs.name}' is {_activation(theirs.kind)}. Give "
                    "the student the same."
                )
    # Training must not reach the ensemble's weights.
    theirs_too = set(map(id, ensemble.weights)) & set(map(id, student.trainable_weights))
    if given is None or theirs_too:
        student = networks.copy_of(student, known, "Pass a new model as `student`.")
        networks.fold_temperatures(
            student, known, networks.temperatures_of(ensemble, known), inputs
        )
    lora.redraw_zero_factors(student)
    if not student.trainable_weights:
        raise ValueError("The student has no trainable weights. Unfreeze the layers to train.")
    return student


def _activation(kind: str | None) -> str | None:
    return kind if kind in ("softmax", "sigmoid") else None


def _default_optimizer(steps: int) -> keras.Optimizer:
    warmup = steps // 20
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=_PEAK_RATE, warmup_steps=warmup
    )
    return keras.optimizers.Adam(schedule if warmup else _PEAK_RATE)


@contextlib.contextmanager
def _guarded(distiller: Distiller, batch: Batch) -> Iterator[keras.callbacks.Callback]:
    """Yield a callback that stops `fit` once a weight is not finite, and puts the first ones back.

    Afterwards, warn if the student does far worse on `batch` than it did at first.
    """
    student = distiller.members[0]
    first_weights, judged = student.get_weights(), rows_in(batch.inputs) >= _LEAST_ROWS

    def check(epoch: int, _: Any) -> None:
        if broken := comparing.inspect_weights(student)[1]:
            student.set_weights(first_weights)
            raise ValueError(
                f"`distill` stopped in epoch {epoch + 1}: the weight '{broken}' is not finite. "
                "Check the inputs, labels and sample weights for NaN and infinity, or pass an "
                "`optimizer` with a lower rate. The student has its first weights again."
            )

    before, by_chance = _losses(distiller, batch, shifts=(0, 1)) if judged else (0, 0)
    yield keras.callbacks.LambdaCallback(on_epoch_end=check)
    if by_chance > 2 * before > 0 and (after := _losses(distiller, batch, (0,))[0]) > by_chance / 2:
        warnings.warn(
            f"`distill` has made the student worse: its loss on the first batch went from "
            f"{before:.3g} to {after:.3g}. Pass an `optimizer` with a lower rate.",
            stacklevel=4,
        )


def _losses(distiller: Distiller, batch: Batch, shifts: tuple[int, ...]) -> list[float]:
    """The loss in inference, with the student's answers moved down by so many rows."""
    x, y, sample_weight = input_specs.map_inputs(ops.convert_to_tensor, tuple(batch))
    with stateless_scope([distiller], {}, distiller.metrics_variables):
        answers = distiller(x, training=False)
        shifted = (
            input_specs.map_inputs(functools.partial(ops.roll, shift=n, axis=0), answers)
            for n in shifts
        )
        losses = [distiller.compute_loss(x, y, one, sample_weight, False) for one in shifted]
    return list(map(float, trials.arrays(losses)))
