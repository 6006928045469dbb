"""Finding out by trial whether a model comes back from its file as it was."""

import contextlib
import functools
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import h5py
import keras

from keras_snapshot.compat import layer_copies, layer_utils, origins, trainer_utils
from keras_snapshot.compat.private import patched
from keras_snapshot.utils import (
    comparing,
    copying,
    frozen,
    image_tasks,
    input_specs,
    model_files,
    serialization,
    settings,
    trials,
)

# A trial holds a second copy of the weights. Beyond this, only the config is tried.
MAX_TRIED_WEIGHTS = 2**28


class ReloadError(ValueError):
    """A model would not come back from its file as it is. The message says how."""


def needs_full_form(model: keras.Model, inputs: Any, for_keras: bool = False) -> bool:
    """Whether `model` must be saved `in_full`. If that fails too, this raises `ReloadError`.

    `inputs` are those of its signature. Without them, only its config is tried. A file that is
    `for_keras` must load without this package's help in building the model.
    """

    def read(path: str) -> list[keras.Model]:
        if for_keras and copying.build(keras.saving.load_model(path, None, False, False), inputs):
            raise ValueError("Keras leaves some of its layers empty")
        return [model_files.load(path, inputs, False, settings.of(model))]

    def write(path: str, in_full: bool) -> None:
        with trainer_utils.uncompiled(model):
            model_files.save(model, path, in_full)

    def decide() -> bool:
        problems = []
        for in_full in (False, True):
            try:
                with trainer_utils.uncompiled(model):
                    text = json.dumps(serialization.to_config([model], [in_full]))
                # Loading refuses a lambda unless it is told how, and Keras loses its globals.
                if in_full or (needs_reload_check(model) and "__lambda__" not in text):
                    is_light = inputs is not None and not for_keras
                    if twin := is_light and _on_same_weights(model, text, in_full, inputs):
                        _compare(model, twin, inputs)
                    else:
                        _reload([model], functools.partial(write, in_full=in_full), inputs, read)
            except Exception as error:
                problems.append(str(error))
            else:
                return in_full
        raise ReloadError(problems[0])

    return trials.run_isolated(decide, model)


def check_members(path: str, members: list[keras.Model], inputs: Any) -> None:
    """Raise `ReloadError` unless the ensemble in the file `path` has members like these."""

    def members_in(_: str) -> list[keras.Model]:
        model = keras.saving.load_model(path, compile=False, safe_mode=False)
        return list(getattr(model, "ensemble", model).members)

    def check() -> None:
        with trainer_utils.uncompiled(*members):
            if "__lambda__" in json.dumps(serialization.to_config(members, [True] * len(members))):
                return
        try:
            _reload(members, lambda _: None, inputs, members_in)
        except Exception as error:
            raise ReloadError(str(error)) from error

    if any(map(needs_reload_check, members)):
        trials.run_isolated(check, *members)


def needs_reload_check(model: keras.Model) -> bool:
    """Whether it has a class of the user's, a layer in two places, or one that is quantized.

    Keras's own layers are known to reload otherwise.
    """
    layers = layer_utils.all_layers(model)
    held = [
        id(inner)
        for layer in layers
        if origins.is_stock(type(layer))
        for inner in layer_utils.inner_layers(layer)
    ]
    is_plain = all(origins.is_library(type(one)) and not one.quantization_mode for one in layers)
    return len(set(held)) < len(held) or not is_plain


def runs_on(model: keras.Model, inputs: Any) -> bool:
    """Whether `model` can be called on made-up values of `inputs`."""

    def call() -> None:
        with keras.StatelessScope():
            _call(model, inputs)

    try:
        trials.run_isolated(call, model)
    except Exception:
        return False
    return True


def _reload(
    models: list[keras.Model],
    write: Callable[[str], None],
    inputs: Any,
    read: Callable[[str], Iterable[keras.Model]],
) -> None:
    """Write and read a file, and raise if that gives other `models`."""
    # Members that share little have each had a trial, and together would double a large ensemble.
    limit = min(
        max(2 * model_files.count_weights(models[-1:]) - 1, model_files.LARGE_WEIGHTS),
        MAX_TRIED_WEIGHTS,
    )
    if (
        model_files.count_weights(models) > limit
        or inputs is None
        or not all(model.built for model in models)
    ):
        return
    known = {name: one for model in models for name, one in copying.own_objects(model).items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        keras.saving.custom_object_scope(known),
        copying.under_policy(copying.policy_of(models[-1])),
    ):
        write(path := f"{folder}/trial.keras")
        try:
            reloaded = read(path)
        except TypeError as error:
            if "Could not locate" in str(error):
                return  # That is for the user's `custom_objects`.
            raise
    for model, other in zip(models, reloaded, strict=True):
        _compare(model, other, inputs)


def _on_same_weights(model: keras.Model, text: str, in_full: bool, inputs: Any) -> Any:
    """What the config `text` builds, on the very weights of `model`, so that they are not copied.

    It is `None` unless much is frozen, and a file would hold the weights and nothing else.
    """
    layers, fixed = layer_utils.all_layers(model), frozen.frozen_ids(model)
    size = sum(math.prod(one.shape) for one in model.weights if id(one) in fixed)
    if (
        size <= model_files.LARGE_WEIGHTS
        or layer_utils.lookups(model)
        or any(map(frozen.saves_itself, layers))
    ):
        return None

    def build() -> Any:  # In a thread of its own, which alone knows what is left to initialize.
        own = settings.of(model)
        with (
            keras.saving.custom_object_scope(copying.own_objects(model)),
            copying.under_policy(copying.policy_of(model)),
            keras.StatelessScope(initialize_variables=False),
        ):
            (built,) = serialization.from_config(json.loads(text))
            settings.apply(built, settings.of_users_layers(own, built) if in_full else {})
            copying.build(built, inputs)
            settings.apply(built, settings.of_lora(own))
        return built

    with contextlib.suppress(Exception):  # A trial of the file will say why.
        if _saves_every_layer(model):
            built = trials.run_isolated(build, model)
            pairs = zip(*map(frozen.weights_in_order, (built, model)), strict=False)
            same = {id(one): other for one, other in pairs if one.shape == other.shape}
            return layer_copies.copy_with(built, same)
    return None


def _saves_every_layer(model: keras.Model) -> bool:
    """Keras passes over a layer that is held in an odd way, such as in a set."""
    missed = {id(one): one for one in layer_utils.all_layers(model) if one.weights}
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        for key, layer in dict(missed).items():
            stack.enter_context(
                patched(layer, save_own_variables=functools.partial(missed.pop, key))
            )
        with trainer_utils.uncompiled(model):
            model.save_weights(f"{folder}/trial.weights.h5")
    return not missed


def _compare(model: keras.Model, reloaded: keras.Model, inputs: Any) -> None:
    if found := comparing.difference(comparing.describe(model), reloaded):
        raise ValueError(f"once it is reloaded, {found}")
    _compare_results(_call, model, reloaded, inputs, "outputs")
    # What only these methods read may come from the settings, which Keras alone does not need.
    settings.apply(reloaded, settings.of_users_layers(settings.of(model), reloaded))
    for name, run in (("predict_step", _predict), ("compute_loss", _loss)):
        if origins.overrides(model, name):
            _compare_results(run, model, reloaded, inputs, f"results from `{name}`")


def _compare_results(
    run: Callable[..., Any], model: keras.Model, reloaded: keras.Model, inputs: Any, what: str
) -> None:
    def result(one: keras.Model) -> list[Any] | None:
        values = [(variable, variable) for variable in (*one.variables, *one.metrics_variables)]
        return trials.steady_result(functools.partial(run, one, inputs), values)

    try:
        expected = result(model)
    except Exception:  # It needs real data.
        return
    if expected is not None and not trials.are_close(expected, result(reloaded) or []):
        raise ValueError(f"once it is reloaded, it gives other {what}")


def _call(model: keras.Model, inputs: Any) -> Any:
    return model(input_specs.example(inputs), **layer_utils.call_arguments(model))


def _predict(model: keras.Model, inputs: Any) -> Any:
    data = keras.utils.pack_x_y_sample_weight(input_specs.example(inputs))
    return trainer_utils.run_step(model, "predict_step", data)


def _loss(model: keras.Model, inputs: Any) -> Any:
    outputs = _call(model, inputs)
    labels = keras.tree.map_structure(lambda one: keras.ops.cast(one > 0.3, one.dtype), outputs)
    with trainer_utils.with_loss(model, None):
        return trainer_utils.compute_loss(
            model, input_specs.example(inputs), labels, outputs, None, False
        )


def check_can_save(model: keras.Model, weights_only: bool, inputs: Any) -> bool:
    """Run the user's own part of a save, and return whether `model` must be saved in full.

    `inputs` are those of its signature. With them, a model that has parts of the user's is
    saved, reloaded and compared.
    """
    image_tasks.image_converter(model)  # It raises if no ensemble could hold the model.
    for layer in _saving_themselves(model):
        try:
            state: dict[str, object] = {}
            layer.save_own_variables(state)
            with h5py.File(io.BytesIO(), "w") as file:
                for key, value in state.items():
                    file[key] = keras.ops.convert_to_numpy(value)
            if hasattr(layer, "save_assets") and not weights_only:
                with tempfile.TemporaryDirectory() as folder:
                    layer.save_assets(folder)
        except Exception as error:
            raise ValueError(
                f"A snapshot cannot hold the state of '{layer.name}'. Mend its "
                f"`save_own_variables` or `save_assets` method, which failed with: {error!r}"
            ) from error
    try:
        return not weights_only and needs_full_form(model, inputs)
    except ReloadError as error:
        raise ValueError(
            "keras_snapshot cannot save this model so that it loads as it is. Give each custom "
            "layer and model a `get_config` method that returns its constructor's arguments, or "
            f"pass save_weights_only=True and load with `model=`. The trial failed with: {error}"
        ) from error


def _saving_themselves(model: keras.Model) -> list[keras.Layer]:
    return [
        layer
        for layer in layer_utils.all_layers(model)
        if layer.built and not all(map(origins.is_stock, frozen.saving_methods(layer)))
    ]
