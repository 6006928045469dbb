"""One model as a `.keras` file."""

import contextlib
import functools
import json
import math
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, trainer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.compat.private import patched
from keras_snapshot.utils import (
    copying,
    frozen,
    lora,
    serialization,
    settings,
)
from keras_snapshot.utils.serialization import InFull
from keras_snapshot.utils.settings import Settings

LARGE_WEIGHTS = 2**22

_NO_OPTIMIZER = "Skipping variable loading for optimizer"  # Some models compile themselves.


def save(model: keras.Model, path: str, in_full: bool) -> None:
    """Write `model`: as Keras does, or `in_full` in a form that needs this package to open."""
    with lora.keeping_factors(model), _copying_less(model):
        if not in_full:
            write_archive(path, model.save, is_large(model))
            return
        own = settings.of_users_layers(settings.of(model), model)
        described = {**serialization.to_config([model], [True]), "settings": own}
        config = serialization.config_entry(InFull, described)
        if model.compiled:
            config["compile_config"] = keras.saving.serialize_keras_object(
                model.get_compile_config()
            )

        def write(folder: str, zipped: bool) -> None:
            with serialization.described_by_attributes(model):
                keras.saving.save_model(model, folder, zipped=zipped)
            Path(folder, "config.json").write_text(json.dumps(config))

        write_archive(path, write, by_folder=True)


@contextlib.contextmanager
def _copying_less(model: keras.Model) -> Iterator[None]:
    """Keras copies a weight twice to write it, and an array once. That shows for an embedding."""

    def write(own: Callable[[Any], None], store: Any) -> None:
        own(values := dict[str, Any]())
        for key, value in values.items():
            store[key] = host_view(value)

    with contextlib.ExitStack() as stack:
        for layer in layer_utils.all_layers(model):
            sizes = (math.prod(one.shape) for one in layer_utils.own_weights(layer))
            if max(sizes, default=0) > LARGE_WEIGHTS and not frozen.saves_itself(layer):
                hook = functools.partial(write, layer.save_own_variables)
                stack.enter_context(patched(layer, save_own_variables=hook))
        yield


def is_large(model: keras.Model) -> bool:
    return count_weights([model]) > LARGE_WEIGHTS


def write_archive(path: str, write: Callable[..., None], by_folder: bool) -> None:
    """Have `write` save a `.keras` file. Unless that goes `by_folder`, it is in memory twice."""
    if not by_folder:
        write(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        write(folder, zipped=False)
        with zipfile.ZipFile(path, "w") as archive:
            for file in filter(Path.is_file, Path(folder).rglob("*")):
                archive.write(file, file.relative_to(folder))


def load(path: str, inputs: Any, safe_mode: bool, own: Settings | None) -> keras.Model:
    """The model in a file, uncompiled. `inputs` and `own` settings are its, as far as known.

    `own` is `None` for a file that has no LoRA factors.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*cannot be built automatically")
        warnings.filterwarnings("ignore", message=_NO_OPTIMIZER)
        model = keras.saving.load_model(path, compile=False, safe_mode=safe_mode)
    # Keras builds a subclassed model on floats, and if that fails, loads nothing into it.
    was_empty = copying.build(model, inputs)
    settings.apply(model, settings.of_lora(own or {}))
    if was_empty or (own is not None and lora.adapters(model)):
        load_weights(model, path)
    return model


def load_weights(model: keras.Model, path: str, but: Sequence[keras.Layer] = ()) -> None:
    """Load a file's weights into `model`, `but` for those that these layers own."""
    with contextlib.ExitStack() as stack:
        for layer in but:
            stack.enter_context(patched(layer, load_own_variables=lambda _: None))
        with trainer_utils.uncompiled(model), lora.keeping_factors(model, but):
            model.load_weights(path)


def count_weights(models: list[keras.Model]) -> int:
    return sum(math.prod(w.shape) for w in {id(w): w for m in models for w in m.weights}.values())
