"""Turning the snapshots of a run directory back into models."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_snapshot.ground import architecture, arguments, copying, internals
from keras_snapshot.ground.architecture import Description
from keras_snapshot.ground.signature import Signature, is_graph
from keras_snapshot.store.manifest import Manifest, Snapshot
from keras_snapshot.store.run_directory import RunDirectory

ModelSource: TypeAlias = keras.Model | Callable[[], keras.Model]


def read_run(store: RunDirectory, last: int | None) -> tuple[Manifest, list[Snapshot]]:
    """The manifest of a run, and its `last` snapshots."""
    manifest = store.read()
    if manifest is None:
        raise FileNotFoundError(
            f"'{store}' holds no run: it has no manifest.json. Pass the directory that "
            "SnapshotCheckpoint was given."
        )
    snapshots = manifest.snapshots
    if not snapshots:
        raise ValueError(
            f"The run in '{store}' has no snapshot: it has not reached step "
            f"{manifest.plan.snapshot_steps[0]} with finite weights. Train it further."
        )
    if last is not None and arguments.whole_number("last", last) > len(snapshots):
        raise ValueError(f"last={last}, but the run in '{store}' has {len(snapshots)} snapshots.")
    return manifest, snapshots[-int(last or len(snapshots)) :]


def history(manifest: Manifest, snapshots: list[Snapshot]) -> dict[str, Any]:
    """What an ensemble of `snapshots` remembers of its run."""
    records = [dataclasses.asdict(snapshot) for snapshot in snapshots]
    return {"id": manifest.run_id, "plan": dataclasses.asdict(manifest.plan), "snapshots": records}


def load_members(
    store: RunDirectory,
    manifest: Manifest,
    snapshots: list[Snapshot],
    model: ModelSource | None,
    safe_mode: bool,
) -> list[keras.Model]:
    """Each snapshot as a model: from its file alone, or its weights in a copy of `model`."""
    if model is None and any(snapshot.weights_only for snapshot in snapshots):
        raise ValueError(
            f"The run in '{store}' was saved as weights alone. Pass `model=`: a model of the same "
            "architecture, or a function that builds one."
        )
    inputs = manifest.signature and Signature.from_json(manifest.signature).inputs
    expected = manifest.architecture or []
    members: list[keras.Model] = []
    for snapshot in snapshots:
        with store.local_file(snapshot) as path:
            if model is None:
                member = _open(path, store.shown(snapshot.file), inputs, expected, safe_mode)
            else:
                member = _new_member(model, inputs, expected)
                _load_weights(member, path, members[-1:])
        members.append(member)
    return members


def _open(
    path: str, shown: str, inputs: Any, expected: Description, safe_mode: bool
) -> keras.Model:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*cannot be built automatically")
            member = keras.saving.load_model(path, compile=False, safe_mode=safe_mode)
        # Keras builds a subclassed model on floats, and if that fails, loads nothing into it.
        if copying.build(member, inputs):
            member.load_weights(path)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Keras cannot rebuild the model in {shown}. Pass `model=` with a model of the same "
            "architecture; or `custom_objects=` for custom layers; or safe_mode=False for Lambda "
            f"layers in a run that you trust. Keras said: {error}"
        ) from error
    # Keras's own classes are trusted, so that a new release of it cannot make a run unreadable.
    models = [layer for layer in internals.all_layers(member) if isinstance(layer, keras.Model)]
    if not all(map(is_graph, models)) and (found := architecture.difference(expected, member)):
        raise ValueError(
            f"Keras rebuilt the model in {shown} wrongly: {found}. Pass `model=`, built as it was "
            "for training. A subclassed model with arguments needs `get_config` to load without it."
        )
    return member


def _new_member(source: ModelSource, inputs: Any, expected: Description) -> keras.Model:
    cannot_copy = (
        "Keras cannot copy `model`, and each member needs a copy. Pass a function that builds the "
        "model instead, as in `model=build_model`."
    )
    member: Any = None
    if isinstance(source, keras.Model):
        try:
            member = copying.copy_architecture(source)
        except Exception as error:
            raise ValueError(f"{cannot_copy} Keras said: {error}") from error
    elif callable(source):
        member = source()
    if not isinstance(member, keras.Model):
        raise ValueError(
            f"`model` must be a Keras model, or a function that returns one. Received: {source!r}."
        )
    copying.build(member, inputs)
    if found := architecture.difference(expected, member):
        if isinstance(source, keras.Model) and not architecture.difference(expected, source):
            raise ValueError(cannot_copy)
        raise ValueError(
            f"`model` is not the model of this run: {found}. Build it, and adapt its preprocessing "
            "layers, exactly as for training."
        )
    return member


def _load_weights(member: keras.Model, path: str, others: list[keras.Model]) -> None:
    """Load `member`, unless that changes a weight that it shares with `others`."""
    theirs = {id(weight) for other in others for weight in other.weights}
    shared = [(one, np.array(one.numpy())) for one in member.weights if id(one) in theirs]
    member.load_weights(path)
    for weight, before in shared:
        if not np.array_equal(weight.numpy(), before):
            raise ValueError(
                f"The function passed as `model` gives models that share '{weight.path}', so each "
                "snapshot would overwrite the last. Create the layers inside the function."
            )
