"""One network with the mean of the members' weights (Izmailov et al., 2018)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.evaluation import rows_of
from keras_snapshot.ensemble.execution import lined_up
from keras_snapshot.ensemble.member_outputs import batches_for, check_is_ensemble
from keras_snapshot.ensemble.snapshot_ensemble import SnapshotEnsemble
from keras_snapshot.ensemble.wrappers import MemberPredictor
from keras_snapshot.scoring import predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.tuning import batch_statistics, networks
from keras_snapshot.utils import comparing, copying, lora, trials
from keras_snapshot.utils.batches import rows_in
from keras_snapshot.utils.lora import Adapter

_CHECKED_ROWS = 512
_CHECKED_TEXTS = 2  # For a language model, whose output for each is millions of values.
_LEEWAY = 0.1


def average_weights(
    ensemble: SnapshotEnsemble,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: Any = "auto",
) -> keras.Model:
    """Return one network with the members' mean weights, and batch statistics that fit them.

    This works for members in one basin of the loss. If the result has collapsed, as it does for
    others, it raises. `ensemble` is left unchanged.

    Args:
        ensemble: Members of one architecture. Their weights and its temperature count. The
            network has no view.
        x, y, batch_size, steps: Training data, as for `evaluate`. Labels are not needed.
        verbose: `"auto"` shows progress on a long pass, 1 always, and 0 never.

    Returns:
        A model of the members' architecture, compiled with the ensemble's loss and metrics.

    Raises:
        ValueError: If the members differ in architecture, the network has collapsed, or `x` has NaN
            or too few samples.

    Example:
        ```python
        network = ks.average_weights(ensemble, x_train)
        ```
    """
    check_is_ensemble(ensemble, "average_weights")
    shares = ensemble.core.active_shares
    members = [ensemble.members[index] for index in ensemble.core.active]
    views = [ensemble.views[index] for index in ensemble.core.active]
    # Shuffled, since `steps` may read only the first rows.
    batches = batches_for(ensemble, x, y, None, batch_size, steps, verbose, shuffle=True)
    first = list(_first_rows(batches, lambda batch: batch.inputs))
    known = ensemble.core.signature_for(first[0].inputs)
    expected = comparing.describe(members[-1])
    for member in members[:-1]:
        if found := comparing.difference(expected, member, may_vary=True):
            raise ValueError(
                f"`average_weights` needs members of one architecture, but in '{member.name}', "
                f"{found}. Use `distill`."
            )
    network = networks.copy_of(members[-1], known, "Give its custom layers `get_config`.")
    _assign_mean(network, members, shares)
    places = batch_statistics.learning_places(network, first[0].inputs)
    sample = batch_statistics.mixed_batches(itertools.chain(first, batches if places else ()))
    rows, least = sum(map(rows_in, sample)), batch_statistics.least_rows(network, places)
    if rows < least:
        raise ValueError(
            f"`average_weights` cannot measure the network on {rows} samples. Pass at least "
            f"{least}, and some thousands if you have them."
        )
    batch_statistics.recompute(network, places, ensemble, sample)

    def result(model: keras.Model, view: Any, inputs: Any) -> Any:
        # By each batch's statistics, since those of members may lag behind their weights.
        viewed = inputs if view is None else view(inputs)
        return lined_up(batch_statistics.run_by_batch(model, places, viewed)[0], view, inputs)

    pairs = [*zip(members, views, strict=True), (network, None)]
    predictor = MemberPredictor(
        ensemble, lambda one: [result(*pair, one) for pair in pairs], network
    )
    checked = _first_rows(iter(sample), lambda inputs: inputs)
    if any(output.is_vocabulary for output in known.outputs):
        checked = iter([rows_of(sample[0], slice(_CHECKED_TEXTS))])
    stacks = list(map(predictor.on_batch, checked))
    is_random = trials.is_random(network, [known.inputs], {})
    for output, each in zip(known.outputs, zip(*stacks, strict=True), strict=True):
        _check_has_not_collapsed(output, [values for values, _ in each], shares, is_random)
    temperatures = networks.temperatures_of(ensemble, known)
    left = networks.fold_temperatures(network, known, temperatures, sample[0])
    return networks.as_drop_in(networks.with_temperatures(network, known, left), ensemble, known)


def _first_rows(batches: Iterator[Any], inputs_of: Callable[[Any], Any]) -> Iterator[Any]:
    rows = 0
    while rows < _CHECKED_ROWS and (batch := next(batches, None)) is not None:
        rows += rows_in(inputs_of(batch))
        yield batch


def _check_has_not_collapsed(
    output: Output, batches: list[Any], shares: list[float], is_random: bool
) -> None:
    """Raise if the network, which is the last in `batches`, strays further than members do.

    Within one basin it lies nearer to the ensemble than they. The unit is the variance of the
    ensemble's output, so a network that gives a constant scores 1.
    """
    if "float" not in batches[0].dtype.name:
        return
    if output.has_classes:
        batches = [predictions.probabilities_of(values, output) for values in batches]
    width = batches[0].shape[-1] if len({one.shape[-1] for one in batches}) == 1 else 1
    width = width if batches[0].ndim > 2 else 1
    values = np.concatenate([one.reshape(len(one), -1, width) for one in batches], 1, dtype=float)
    if np.isnan(values[:-1]).any():
        raise networks.not_finite("average_weights", f"the members' output '{output.name}' is NaN")
    values = np.where(np.isinf(values) & (values == values[0]), 0, values)  # As a mask gives.
    pooled = predictions.pooled(values[:-1], shares)
    *members, network = (float(np.mean((own - pooled) ** 2)) for own in values)
    usual, variance = float(np.dot(shares, members)), float(pooled.var(axis=0).mean())
    if is_random:  # Its draws are its own, and those of the members are part of their mean.
        usual = usual * 4 if len(shares) > 1 else network
    if not network <= usual + _LEEWAY * variance + 1e-12:
        unit = variance or 1.0
        raise ValueError(
            f"The averaged network has collapsed: its output '{output.name}' is off the ensemble's "
            f"by {network / unit:.0%} of that one's variance, and a member by {usual / unit:.0%}. "
            "The members lie in different basins, as after `reinitialize` or separate runs, or "
            "need their views. Average fewer, newer snapshots, or use `distill`."
        )


def _assign_mean(network: keras.Model, members: list[keras.Model], shares: list[float]) -> None:
    """Give `network`, a copy of the last member, the mean of what the members compute with."""
    columns = comparing.matched_weights([network, *members])
    copying.set_weights(network, ((own, _mean(theirs, shares)) for own, *theirs in columns))
    for layer, *theirs in zip(*map(layer_utils.all_layers, [network, *members]), strict=False):
        if comparing.differ_in_integers(theirs):
            _requantize(layer, theirs, shares)
        if adapter := lora.adapter_of(layer):
            _mix_adapters(adapter, [one for one in map(lora.adapter_of, theirs) if one], shares)


def _mean(column: Sequence[Any], shares: list[float]) -> Any:
    values = [np.asarray(keras.ops.convert_to_numpy(weight)) for weight in column]
    is_real = "float" in values[-1].dtype.name
    if all(np.array_equal(one, values[-1]) for one in values) or not is_real:
        return values[-1]
    mean = sum(share * one.astype(np.float64) for share, one in zip(shares, values, strict=True))
    return np.asarray(mean).astype(values[-1].dtype)


def _mix_adapters(own: Adapter, theirs: list[Adapter], shares: list[float]) -> None:
    """The mean of the products is the product of the factors laid side by side."""
    a = np.concatenate([one.a.numpy() for one in theirs], axis=-1)
    b = np.concatenate(
        [s * one.scale * one.b.numpy() for s, one in zip(shares, theirs, strict=True)]
    )
    if own.base.dtype in ("float32", "float64"):
        own.base.assign(own.base.numpy() + a @ b)
        own.a.assign(theirs[-1].a.numpy())
        own.b.assign(np.zeros(own.b.shape, "float32"))
        return
    # Merging would round most of it away, so the rank grows instead.
    layer = own.layer
    for factor in "ab":
        delattr(layer, f"lora_{own.name}_{factor}")
    layer.lora_enabled = False
    layer.enable_lora(len(b), lora_alpha=len(b))
    for factor, value in (("a", a), ("b", b)):
        getattr(layer, f"lora_{own.name}_{factor}").assign(value)


def _requantize(layer: keras.Layer, theirs: list[keras.Layer], shares: list[float]) -> None:
    """Quantize the mean of the real kernels that the members' integers stand for."""
    kernels = list(map(layer_utils.dequantized, theirs))
    if kernels[0] is None or layer.quantization_mode not in ("int8", "int4"):
        raise ValueError(
            f"`average_weights` cannot read the quantized weights of '{layer.name}', which differ "
            "between the members. Average the members first, and quantize the result."
        )
    plain = {"dtype": "float32", "quantization_config": None, "lora_rank": None}
    twin = layer.from_config({**layer.get_config(), **plain})
    twin.build_from_config(layer.get_build_config())
    twin.weights[0].assign(_mean(kernels, shares))
    twin.quantize(layer.quantization_mode, config=layer.quantization_config)
    quantized = {weight.name: weight for weight in twin.non_trainable_weights}
    for weight in layer.weights:
        if weight.name in quantized and weight.name != "bias":
            weight.assign(quantized[weight.name].value)
