"""One model as a `.keras` file, and finding out by trial whether it comes back as it was."""

import functools
import json
import math
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras

from keras_snapshot.ground import (
    architecture,
    attribute_configs,
    copying,
    internals,
    lora,
    model_configs,
    origins,
    settings,
    signature,
    trials,
)
from keras_snapshot.ground.backend import steps

# A trial holds a second copy of the weights. Beyond this, only the config is tried.
MAX_TRIED_WEIGHTS = 2**28

_NO_OPTIMIZER = "Skipping variable loading for optimizer"  # Some models compile themselves.


class ReloadError(ValueError):
    """A model would not come back from its file as it is. The message says how."""


def save(model: keras.Model, path: str, in_full: bool) -> None:
    """Write `model`: as Keras does, or `in_full` in a form that needs this package to open."""
    with lora.keeping_factors(model):
        if not in_full:
            model.save(path)
            return
        own = settings.of_users_layers(settings.of(model), model)
        described = {**model_configs.to_config([model], [True]), "settings": own}
        config = attribute_configs.entry(model_configs.InFull, described)
        if model.compiled:
            config["compile_config"] = keras.saving.serialize_keras_object(
                model.get_compile_config()
            )
        with tempfile.TemporaryDirectory() as folder:
            with attribute_configs.described_by_attributes(model):
                keras.saving.save_model(model, folder, zipped=False)
            Path(folder, "config.json").write_text(json.dumps(config))
            with zipfile.ZipFile(path, "w") as archive:
                for file in filter(Path.is_file, Path(folder).rglob("*")):
                    archive.write(file, file.relative_to(folder))


def load(path: str, inputs: Any, safe_mode: bool, own: settings.Settings) -> keras.Model:
    """The model in a file, uncompiled. `inputs` and `own` settings are its, as far as known."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*cannot be built automatically")
        warnings.filterwarnings("ignore", message=_NO_OPTIMIZER)
        model = keras.saving.load_model(path, compile=False, safe_mode=safe_mode)
    # Keras builds a subclassed model on floats, and if that fails, loads nothing into it.
    was_empty = copying.build(model, inputs)
    settings.apply(model, settings.of_lora(own))
    if was_empty or lora.adapters(model):
        load_weights(model, path)
    return model


def load_weights(model: keras.Model, path: str) -> None:
    with internals.uncompiled(model), lora.keeping_factors(model):
        model.load_weights(path)


def needs_full_form(model: keras.Model, inputs: Any) -> bool:
    """Whether `model` must be saved `in_full`. If that fails too, this raises `ReloadError`.

    `inputs` are those of its signature. Without them, only its config is tried.
    """

    def write(path: str, in_full: bool) -> None:
        with internals.uncompiled(model):
            save(model, path, in_full)

    def decide() -> bool:
        problems = []
        for in_full in (False, True):
            try:
                with internals.uncompiled(model):
                    text = json.dumps(model_configs.to_config([model], [in_full]))
                # Loading refuses a lambda unless it is told how, and Keras loses its globals.
                if in_full or (is_doubtful(model) and "__lambda__" not in text):
                    _reload([model], functools.partial(write, in_full=in_full), inputs)
            except Exception as error:
                problems.append(str(error))
            else:
                return in_full
        raise ReloadError(problems[0])

    return trials.apart(decide)


def check_members(path: str, members: list[keras.Model], inputs: Any) -> None:
    """Raise `ReloadError` unless the ensemble in the file `path` has members like these."""

    def members_in(_: str) -> list[keras.Model]:
        model = keras.saving.load_model(path, compile=False, safe_mode=False)
        return list(getattr(model, "ensemble", model).members)

    def check() -> None:
        with internals.uncompiled(*members):
            if "__lambda__" in json.dumps(model_configs.to_config(members, [True] * len(members))):
                return
        try:
            _reload(members, lambda _: None, inputs, members_in)
        except Exception as error:
            raise ReloadError(str(error)) from error

    if any(map(is_doubtful, members)):
        trials.apart(check)


def is_doubtful(model: keras.Model) -> bool:
    """Whether it has a class of the user's, a layer in two places, or one that is quantized.

    Keras's own layers are known to reload otherwise.
    """
    layers = internals.all_layers(model)
    held = [
        id(inner)
        for layer in layers
        if origins.is_stock(type(layer))
        for inner in internals.inner_layers(layer)
    ]
    is_plain = all(origins.is_library(type(one)) and not one.quantization_mode for one in layers)
    return len(set(held)) < len(held) or not is_plain


def runs_on(model: keras.Model, inputs: Any) -> bool:
    """Whether `model` can be called on made-up values of `inputs`."""

    def call() -> None:
        with keras.StatelessScope():
            _call(model, inputs)

    try:
        trials.apart(call)
    except Exception:
        return False
    return True


def _reload(
    models: list[keras.Model],
    write: Callable[[str], None],
    inputs: Any,
    read: Callable[[str], Iterable[keras.Model]] | None = None,
) -> None:
    """Write and read a file, and raise if that gives other `models`."""
    size = sum(math.prod(w.shape) for w in {id(w): w for m in models for w in m.weights}.values())
    if size > MAX_TRIED_WEIGHTS or inputs is None or not all(model.built for model in models):
        return
    known = {name: one for model in models for name, one in copying.own_objects(model).items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        keras.saving.custom_object_scope(known),
        copying.under_policy(copying.policy_of(models[-1])),
    ):
        write(path := f"{folder}/trial.keras")
        try:
            reloaded = read(path) if read else [load(path, inputs, False, settings.of(models[0]))]
        except TypeError as error:
            if "Could not locate" in str(error):
                return  # That is for the user's `custom_objects`.
            raise
    for model, other in zip(models, reloaded, strict=True):
        _compare(model, other, inputs)


def _compare(model: keras.Model, reloaded: keras.Model, inputs: Any) -> None:
    if found := architecture.difference(architecture.describe(model), reloaded):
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
    return model(signature.example(inputs), **internals.call_arguments(model))


def _predict(model: keras.Model, inputs: Any) -> Any:
    data = keras.utils.pack_x_y_sample_weight(signature.example(inputs))
    return steps.run(model, "predict_step", data)


def _loss(model: keras.Model, inputs: Any) -> Any:
    outputs = _call(model, inputs)
    labels = keras.tree.map_structure(lambda one: keras.ops.cast(one > 0.3, one.dtype), outputs)
    with internals.with_loss(model, None):
        return internals.compute_loss(
            model, signature.example(inputs), labels, outputs, None, False
        )
