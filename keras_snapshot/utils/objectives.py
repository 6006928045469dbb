"""A model's loss and metrics, carried over to its ensemble."""

import contextlib
import json
import warnings
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.compat import origins, trainer_utils

METRICS = ("metrics", "weighted_metrics")
_ARGUMENTS = ("loss", "loss_weights", *METRICS, "run_eagerly", "jit_compile")


class LossUnavailableError(ValueError):
    """The loss that a model was trained with cannot be rebuilt."""


class _Missing(str):
    """The name of a loss or metric that cannot be rebuilt."""


def of_model(model: keras.Model) -> dict[str, Any]:
    """The arguments of `compile` that `evaluate` depends on; empty for an uncompiled model."""
    arguments = trainer_utils.compile_arguments(model)
    return {name: arguments[name] for name in _ARGUMENTS if name in arguments}


def has_loss(model: keras.Model) -> bool:
    """Whether `model` was compiled with a loss, or computes one in a method of its own."""
    return model.compiled and (model.loss is not None or origins.overrides(model, "compute_loss"))


def as_function(loss: Any) -> Any:
    """One output's loss as Keras would call it, or `None` if there is none."""
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
        return _any_crossentropy
    try:
        return None if loss is None else keras.losses.get(loss)
    except (TypeError, ValueError):  # Keras says so at the first step.
        return None


def _any_crossentropy(y_true: Any, y_pred: Any) -> Any:
    if y_pred.shape[-1] == 1:
        return keras.losses.binary_crossentropy(y_true, y_pred)
    return keras.losses.categorical_crossentropy(y_true, y_pred)


def with_fresh_metrics(objectives: dict[str, Any]) -> dict[str, Any]:
    """`objectives` with metric objects of its own, so that two models do not share totals."""

    def fresh(leaf: Any) -> Any:
        try:
            return leaf.from_config(leaf.get_config()) if isinstance(leaf, keras.Metric) else leaf
        except Exception:  # Sharing is still right, since `evaluate` resets a metric first.
            return leaf

    return {name: keras.tree.map_structure(fresh, value) for name, value in objectives.items()}


def to_json(objectives: dict[str, Any]) -> dict[str, Any]:
    """`objectives` as plain data. Of what Keras cannot describe, only the name is kept."""
    return {name: nest_to_json(value, _encode) for name, value in objectives.items()}


def json_of_keras_config(config: dict[str, Any]) -> dict[str, Any]:
    """What `to_json` gives, from the `compile_config` of a file that Keras has saved."""

    def nest(value: Any) -> dict[str, Any]:
        if isinstance(value, str) and not _is_built_in(value):  # A function, in an `.h5` file.
            return {"leaf": {"name": value}}
        if isinstance(value, list):
            return {"list": list(map(nest, value))}
        if not isinstance(value, dict):
            return nest_to_json(value, _encode)
        if "class_name" not in value:
            return {"dict": {key: nest(entry) for key, entry in value.items()}}
        kind, inner = value["class_name"], value.get("config", {})
        if kind == "__tuple__":
            return {"tuple": list(map(nest, value.get("items") or inner["value"]))}
        name = inner.split(">")[-1] if isinstance(inner, str) else kind
        return {"leaf": {"name": name, "keras": _with_module(value)}}

    return {name: nest(config.get(name)) for name in ("loss", "loss_weights", *METRICS) if config}


def from_json(data: dict[str, Any], model: Any, several_outputs: bool) -> dict[str, Any]:
    """Undo `to_json`. A metric that cannot be rebuilt is left out, with a warning.

    Where Keras cannot rebuild an argument, that of `model` serves, if it was compiled alike.
    """
    objectives = {name: nest_from_json(data[name], _decode) for name in _ARGUMENTS if name in data}
    live = with_fresh_metrics(of_model(model)) if isinstance(model, keras.Model) else {}
    for name, described in to_json(live).items():
        if _missing(objectives.get(name)) and described == data.get(name):
            objectives[name] = live[name]
    advice = "Pass it in `custom_objects` when loading, or call `compile` on the ensemble."
    if lost := _missing(objectives.get("loss")):
        raise LossUnavailableError(f"Keras cannot rebuild the loss {lost}. {advice}")
    for name in METRICS:
        if lost := _missing(objectives.get(name)):
            message = f"Keras cannot rebuild the metric {lost}, so `evaluate` omits it. {advice}"
            warnings.warn(message, stacklevel=2)
            objectives[name] = _without_missing(objectives[name], keep_places=several_outputs)
    return objectives


def _encode(leaf: Any) -> Any:
    name = getattr(leaf, "__name__", None) or getattr(leaf, "name", type(leaf).__name__)
    try:
        with warnings.catch_warnings(action="ignore"):
            text = json.dumps(keras.saving.serialize_keras_object(leaf), allow_nan=False)
    except Exception:  # A user's `get_config` can fail in any way, and must not stop training.
        return {"name": name}
    # Keras would describe a lambda by its bytecode, and a run directory holds no code.
    return {"name": name} if '"__lambda__"' in text else {"name": name, "keras": json.loads(text)}


def _decode(leaf: dict[str, Any]) -> Any:
    try:
        return keras.saving.deserialize_keras_object(leaf["keras"])
    except Exception:
        return keras.saving.get_registered_object(leaf["name"]) or _Missing(leaf["name"])


def _is_built_in(name: str) -> bool:
    if keras.saving.get_registered_object(name):
        return False
    with contextlib.suppress(ValueError):
        return name in ("accuracy", "acc") or bool(as_function(name) or keras.metrics.get(name))
    return False


def _with_module(config: dict[str, Any]) -> dict[str, Any]:
    """An `.h5` file names a class without saying where it is."""
    if "module" in config:
        return config
    name = config["class_name"]
    modules = (f"keras.{one}" for one in ("losses", "metrics") if name in vars(getattr(keras, one)))
    return {**config, "module": next(modules, None), "registered_name": name}


def _missing(nest: Any) -> str:
    return ", ".join(f"'{leaf}'" for leaf in keras.tree.flatten(nest) if isinstance(leaf, _Missing))


def _without_missing(nest: Any, keep_places: bool = False) -> Any:
    if isinstance(nest, dict):
        return {key: _without_missing(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        # The outermost list may have one entry for each output, so its places are kept.
        kept = [entry for entry in nest if keep_places or not isinstance(entry, _Missing)]
        return [_without_missing(entry) for entry in kept]
    return [] if isinstance(nest, _Missing) else nest


def nest_to_json(nest: Any, encode: Callable[[Any], Any]) -> dict[str, Any]:
    """Return `nest` as plain data, with `encode` applied to each leaf."""
    if isinstance(nest, dict):
        return {"dict": {key: nest_to_json(value, encode) for key, value in nest.items()}}
    if isinstance(nest, list | tuple):
        container = "list" if isinstance(nest, list) else "tuple"
        return {container: [nest_to_json(value, encode) for value in nest]}
    return {"leaf": None if nest is None else encode(nest)}


def nest_from_json(data: dict[str, Any], decode: Callable[[Any], Any]) -> Any:
    """Undo `to_json`, with `decode` applied to each leaf."""
    ((container, content),) = data.items()
    if container == "dict":
        return {key: nest_from_json(value, decode) for key, value in content.items()}
    if container == "leaf":
        return None if content is None else decode(content)
    values = [nest_from_json(value, decode) for value in content]
    return values if container == "list" else tuple(values)
