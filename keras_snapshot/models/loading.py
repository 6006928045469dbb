"""Turning the snapshots of a run directory back into models."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from keras_snapshot.ground import architecture, arguments, copying, internals
from keras_snapshot.ground.signature import Signature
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
    members: list[keras.Model] = []
    for snapshot in snapshots:
        with store.local_file(snapshot) as path:
            if model is None:
                members.append(_open(path, store.shown(snapshot.file), manifest, safe_mode))
                continue
            member = _new_member(model, manifest)
            if members:
                _check_apart(member, members[-1])
            member.load_weights(path)
            members.append(member)
    return members


def _open(path: str, shown: str, manifest: Manifest, safe_mode: bool) -> keras.Model:
    try:
        member = keras.saving.load_model(path, compile=False, safe_mode=safe_mode)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Keras cannot rebuild the model in {shown}. Pass `model=` with a model of the same "
            "architecture; or `custom_objects=` for custom layers; or safe_mode=False for Lambda "
            f"layers in a run that you trust. Keras said: {error}"
        ) from error
    doubtful = any(map(architecture.is_described_by_defaults, internals.all_layers(member)))
    if doubtful and (found := architecture.difference(manifest.architecture or [], member)):
        raise ValueError(
            f"Keras rebuilt the model in {shown} wrongly, because its class has no `get_config`: "
            f"{found}. Pass `model=`, built as it was for training."
        )
    return member


def _check_apart(member: keras.Model, other: keras.Model) -> None:
    """Refuse two members that would be loaded into the same trainable weights."""
    others = {id(weight) for weight in other.trainable_weights}
    for weight in member.trainable_weights:
        if id(weight) in others:
            raise ValueError(
                f"The function passed as `model` gives models that share '{weight.path}', so each "
                "snapshot would overwrite the last. Create the layers inside the function."
            )


def _new_member(source: ModelSource, manifest: Manifest) -> keras.Model:
    inputs = manifest.signature and Signature.from_json(manifest.signature).inputs
    member: Any = None
    if isinstance(source, keras.Model):
        try:
            member = copying.copy_architecture(source)
        except Exception as error:
            raise ValueError(
                "Keras cannot copy `model`, and each member needs a copy. Pass a function that "
                f"builds the model instead, as in `model=build_model`. Keras said: {error}"
            ) from error
    elif callable(source):
        member = source()
    if not isinstance(member, keras.Model):
        raise ValueError(
            f"`model` must be a Keras model, or a function that returns one. Received: {source!r}."
        )
    copying.build(member, inputs)
    if found := architecture.difference(manifest.architecture or [], member):
        raise ValueError(
            f"`model` is not the model of this run: {found}. Build it, and adapt its preprocessing "
            "layers, exactly as for training."
        )
    return member
