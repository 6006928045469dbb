"""Loading members: from a run directory, which may be damaged or still changing, or from files."""

import contextlib
import dataclasses
import json
import os
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import h5py
import keras
import numpy as np

from keras_snapshot.compat import files, layer_utils, origins, private
from keras_snapshot.compat.layer_copies import CannotCopyError
from keras_snapshot.ensemble import weight_sharing
from keras_snapshot.ensemble.shared_loading import SharedModel
from keras_snapshot.scoring.signature import Output, Signature, with_kinds_of_loss
from keras_snapshot.store import shared_weights
from keras_snapshot.store.directory import MANIFEST, DamagedSnapshotError, RunDirectory
from keras_snapshot.store.manifest import SHARED_NAME, Manifest, ManifestError, short_name
from keras_snapshot.store.shared_weights import Changes
from keras_snapshot.store.shares import default_shares
from keras_snapshot.utils import (
    arguments,
    comparing,
    copying,
    image_tasks,
    input_specs,
    lora,
    model_files,
    objectives,
    settings,
)
from keras_snapshot.utils.comparing import Description
from keras_snapshot.utils.settings import Settings

type ModelSource = keras.Model | Callable[[], keras.Model]

_ATTEMPTS = 5
_CANNOT_COPY = (
    "Keras cannot copy `model`, and each member needs a copy. Pass a function that builds the "
    "model instead, as in `model=build_model`."
)


@dataclasses.dataclass(frozen=True)
class _Expected:
    """What is known of the models in some files, before any is opened."""

    inputs: Any = None
    architecture: Description = dataclasses.field(default_factory=list)
    dtype_policy: str | None = None
    first_settings: Settings = dataclasses.field(default_factory=dict)
    changes: dict[str, Settings] = dataclasses.field(default_factory=dict)  # From those, by file.

    @classmethod
    def of_run(cls, run: Manifest | None) -> Self:
        if run is None:
            return cls()
        inputs = run.signature and Signature.from_json(run.signature).inputs
        changes = {one.file: one.settings for one in run.snapshots if one.settings}
        return cls(inputs, run.architecture or [], run.dtype_policy, run.settings or {}, changes)

    @property
    def varied_settings(self) -> Settings:
        """The first of those settings that any snapshot has otherwise."""
        varied = set[str]().union(*self.changes.values())
        return {key: text for key, text in self.first_settings.items() if key in varied}

    def rewind(self, member: keras.Model) -> None:
        """Give `member` the first settings, where it may have been left with others."""
        own = settings.of_users_layers(self.first_settings, member)
        settings.apply(member, {**own, **self.varied_settings})

    def finished(self, member: keras.Model, path: str) -> keras.Model:
        """`member` as an ensemble holds it, with the settings that it had in the file `path`."""
        settings.apply(member, self.changes.get(posixpath.basename(path), {}))
        return image_tasks.self_contained(member)


@dataclasses.dataclass(frozen=True)
class MemberLoader:
    """Turns a file into a model: from the file alone, or as weights in a copy of `source`."""

    source: ModelSource | None
    safe_mode: bool
    announce: Callable[[str], None]

    def check(self, paths: Iterable[str]) -> None:
        private.check("models")
        for file in paths if self.source is None else ():
            if file.endswith((".weights.h5", ".weights.json")):
                raise ValueError(
                    f"{file} was saved as weights alone. Pass `model=`: a model of the same "
                    "architecture, or a function that builds one."
                )

    def load(
        self, path: str, shown: str, expected: _Expected, others: list[keras.Model], is_run: bool
    ) -> keras.Model:
        """The model at `path`, which the user knows as `shown`, sharing layers with `others`."""
        member = self._open(path, shown, expected, others, expected.first_settings)
        if not (member.weights or is_run):
            raise ValueError(f"Keras did not build the model in {shown}. Pass a built `model=`.")
        member = expected.finished(member, shown)
        return weight_sharing.share_layers(member, others[0], is_run) if others else member

    def load_changes(
        self,
        store: RunDirectory,
        file: str,
        changes: Changes,
        expected: _Expected,
        others: list[keras.Model],
        opened: dict[str, SharedModel],
    ) -> keras.Model:
        """The member of a snapshot that leans on a shared file, which may have been `opened`."""
        shared, varied = changes.header.shared, expected.varied_settings
        if model := opened.get(shared.file):
            with contextlib.suppress(CannotCopyError):
                member = model.copy_for(changes, settings.places(varied))
                settings.apply(member, varied)
                return expected.finished(member, file)
        self.check([shown := store.shown(shared.file)])
        with store.shared_file(shared) as path:
            member = self._open(path, shown, expected, others, None, changes.header.layouts)
        opened[shared.file] = SharedModel(member, shown, changes)
        member = expected.finished(member, file)
        return weight_sharing.share_layers(member, others[0], True) if others else member

    def _open(
        self,
        path: str,
        shown: str,
        expected: _Expected,
        others: list[keras.Model],
        own: Settings | None,
        layouts: Sequence[Any] = (),
    ) -> keras.Model:
        if self.source is None:
            return self._from_file(path, shown, expected, own, layouts)
        member = self._from_source(expected)
        _load_weights(member, path, others[-1:])
        lora.set_layouts(member, layouts)
        return member

    def _from_file(
        self, path: str, shown: str, expected: _Expected, own: Settings | None, layouts: Any
    ) -> keras.Model:
        try:
            with copying.under_policy(expected.dtype_policy):
                member = model_files.load(path, expected.inputs, self.safe_mode, own)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Keras cannot rebuild the model in {shown}. Pass `model=` with a model of the "
                "same architecture; or `custom_objects=` for custom layers; or safe_mode=False for "
                f"Lambda layers in a run that you trust. Keras said: {error}"
            ) from error
        expected.rewind(member)
        lora.set_layouts(member, layouts)
        # Keras's own classes are trusted, so that a new release of it cannot make a run unreadable.
        models = [one for one in layer_utils.all_layers(member) if isinstance(one, keras.Model)]
        is_trusted = all(map(layer_utils.is_graph, models))
        if not is_trusted and (found := comparing.difference(expected.architecture, member)):
            raise ValueError(
                f"Keras rebuilt the model in {shown} wrongly: {found}. Pass `model=`, built as it "
                "was for training. A subclassed model with arguments needs `get_config` to load "
                "without it."
            )
        return member

    def _from_source(self, expected: _Expected) -> keras.Model:
        source, member = self.source, None
        arguments.refuse_keras_2("model", source)
        if is_model := isinstance(source, keras.Model):
            try:
                member = copying.copy_architecture(source)
            except Exception as error:
                raise ValueError(f"{_CANNOT_COPY} Keras said: {error}") from error
        elif callable(source):
            arguments.refuse_keras_2("model", member := source())
        if not isinstance(member, keras.Model):
            raise ValueError(
                "`model` must be a Keras model, or a function that returns one. Received: "
                f"{source!r}."
            )
        copying.build(member, expected.inputs)
        if is_model:
            settings.apply(member, settings.of_lora(settings.of(source)))
        expected.rewind(member)
        if found := comparing.difference(expected.architecture, member):
            if is_model and not comparing.difference(expected.architecture, source):
                raise ValueError(_CANNOT_COPY)
            raise ValueError(
                f"`model` is not the model of this run: {found}. Build it, and adapt its "
                "preprocessing layers, exactly as for training."
            )
        return member


@dataclasses.dataclass
class LoadedRun:
    """The snapshots that could be loaded. There is no manifest where that was damaged."""

    manifest: Manifest | None
    files: dict[str, str | None]  # Those that were asked for, with their checksums.
    members: dict[str, keras.Model] = dataclasses.field(default_factory=dict)  # By file.
    is_pooled: bool = False  # Whether they are of several runs. The manifest is the last one's.
    shares: dict[str, float] = dataclasses.field(default_factory=dict)  # The run's own, by file.

    @property
    def temperatures(self) -> dict[str, float]:
        """The run's own, which hold only for the very members that they were fitted to."""
        run = self.manifest
        is_whole = run and not self.is_pooled and len(self.members) == len(run.members)
        return dict(run.selection.temperatures) if run and run.selection and is_whole else {}

    def of_members(self, entries: Sequence[Any] | None) -> list[Any] | None:
        """Of one entry for each file, those of the files that were loaded."""
        if entries is None:
            return None
        pairs = zip(self.files, entries, strict=True)
        return [entry for file, entry in pairs if file in self.members]

    def names(self) -> list[str]:
        return [short_name(file, with_run=self.is_pooled) for file in self.members]

    def history(self) -> dict[str, Any] | None:
        """What an ensemble of the members remembers of its run."""
        if (run := self.manifest) is None or self.is_pooled:
            return None
        return {
            "id": run.run_id,
            "plan": run.plan and vars(run.plan),
            "earlier_plans": list(map(vars, run.earlier_plans)),
            "snapshots": [vars(one) for one in run.snapshots if one.file in self.members],
            "selection": run.selection and vars(run.selection),
            "has_restarts": run.budget is not None,
            "last_cycle": max((one.cycle for one in run.snapshots), default=None),
        }


def load_runs(
    directory: Any,
    loader: MemberLoader,
    last: int | None,
    skip_damaged: bool,
    check_count: Callable[[int], None],
) -> LoadedRun:
    """Load one run, or pool several. `check_count` hears how many snapshots that means."""
    names = arguments.sequence("directory", directory) if arguments.is_sequence(directory) else []
    stores = list(map(RunDirectory, names or [directory]))
    # For one run, before the wait.
    runs = [
        _load_run(one, loader, last, skip_damaged, int if names else check_count) for one in stores
    ]
    run = _pooled(runs) if runs[1:] else runs[0]
    check_count(len(run.files))
    return run


def load_files(paths: list[str], loader: MemberLoader) -> tuple[list[keras.Model], dict[str, Any]]:
    """The models, and as plain data the loss and metrics of the source or of the last file."""
    for path in paths:
        if not files.is_url(path) and not os.path.exists(path):
            raise FileNotFoundError(f"There is no file {path}.")
        if path.endswith(shared_weights.SUFFIX) or SHARED_NAME.fullmatch(os.path.basename(path)):
            raise ValueError(
                f"{path} holds only a part of a member, since its run keeps the frozen weights "
                "apart: load the run with from_directory."
            )
    loader.check(paths)
    source, expected = loader.source, _Expected()
    if isinstance(source, keras.Model):
        expected = _Expected(input_specs.guessed_inputs(source), comparing.describe(source))
    members: list[keras.Model] = []
    for number, path in enumerate(paths, 1):
        loader.announce(f"Loading file {number} of {len(paths)}")
        with files.readable(path) if _is_file(path) else contextlib.nullcontext(path) as local:
            members.append(loader.load(local, path, expected, members, is_run=False))
            in_file = _objectives_in(local)
    compiled = source if isinstance(source, keras.Model) else members[0]
    found = {} if source is None else objectives.of_model(compiled)
    return members, objectives.to_json(found) or in_file


def names_of_files(paths: list[str]) -> list[str]:
    """Each file's name without its suffix, and with its folder's if that tells them apart."""
    stems = [Path(re.sub(r"(\.weights)?\.(keras|h5|hdf5|json)$", "", path)) for path in paths]
    names = [stem.name for stem in stems]
    return names if len(set(names)) == len(names) else [f"{s.parent.name}/{s.name}" for s in stems]


def with_mended_kinds(known: Signature, model: keras.Model, loss: Any) -> Signature:
    """The first release went by the name of a user's loss, and so missed or misread logits."""
    outputs = []
    for output, losses in zip(known.outputs, known.losses(model, loss), strict=True):
        own = [one for one in losses if not origins.is_stock(one)]
        if own and output.kind in ("values", "softmax_logits"):
            (found,) = with_kinds_of_loss([Output(output.name, shape=output.shape)], [own])
            output = found if found.is_logits else output
        outputs.append(output)
    return Signature(known.inputs, outputs)


def _load_run(
    store: RunDirectory,
    loader: MemberLoader,
    last: int | None,
    skip_damaged: bool,
    check_count: Callable[[int], Any],
) -> LoadedRun:
    for attempts_left in reversed(range(_ATTEMPTS)):
        run = _listing(store, last, skip_damaged)
        check_count(len(run.files))
        loader.check(map(store.shown, run.files))
        failures = _load_members(store, run, loader, skip_damaged)
        # A run in progress deletes a snapshot once it has listed the one that replaces it.
        if not (failures and attempts_left and run.manifest) or store.read() == run.manifest:
            break
    if failures and not (skip_damaged and run.members):
        raise next(iter(failures.values()))
    if failures:
        skipped = ", ".join(map(store.shown, failures))
        warnings.warn(f"Left out as missing or damaged: {skipped}.", stacklevel=5)
    return run


def _listing(store: RunDirectory, last: int | None, skip_damaged: bool) -> LoadedRun:
    """The files to load."""
    manifest: Manifest | None
    checksums: dict[str, str | None]
    try:
        manifest = run = store.read_run()
    except (ManifestError, FileNotFoundError) as error:
        if not (found := store.snapshot_files()):
            raise
        if not skip_damaged:
            advice = "To load the snapshots' files without it, pass skip_damaged=True."
            raise type(error)(f"{error} {advice}") from error
        warnings.warn(
            f"{store.shown(MANIFEST)} cannot be read, so the ensemble has no loss or metrics: call "
            "`compile` with them, which also says whether outputs are logits.",
            stacklevel=6,
        )
        manifest, checksums = None, dict.fromkeys(found)
    else:
        checksums = {one.file: one.sha256 for one in run.members}
        if not checksums:
            due = f"reached step {run.plan.snapshot_steps[0]}" if run.plan else "saved any"
            raise ValueError(
                f"The run in '{store}' has no snapshot: it has not {due} with finite weights. "
                "Train it further."
            )
    count = len(checksums) if last is None else arguments.whole_number("last", last)
    if count > len(checksums):
        raise ValueError(f"last={last}, but the run in '{store}' has {len(checksums)} snapshots.")
    checksums = dict(list(checksums.items())[-count:])
    shares = default_shares(manifest, list(checksums)) if manifest else [1.0] * count
    return LoadedRun(manifest, checksums, shares=dict(zip(checksums, shares, strict=True)))


def _load_members(
    store: RunDirectory, run: LoadedRun, loader: MemberLoader, skip_damaged: bool
) -> dict[str, Exception]:
    """Fill in `run.members`, and return the error of each file that is missing or damaged."""
    damage: tuple[type[Exception], ...] = (FileNotFoundError, DamagedSnapshotError)
    if run.manifest is None:  # With no checksum, damage shows only when Keras opens the file.
        damage = (OSError, ValueError, KeyError, zipfile.BadZipFile)
    expected, failures, opened = _Expected.of_run(run.manifest), {}, dict[str, SharedModel]()
    for number, (file, checksum) in enumerate(run.files.items(), 1):
        loader.announce(f"Loading snapshot {number} of {len(run.files)} from '{store}'")
        try:
            with store.local_file(file, checksum) as path:
                others = list(run.members.values())
                if file.endswith(shared_weights.SUFFIX):
                    changes = Changes.read(path)
                    member = loader.load_changes(store, file, changes, expected, others, opened)
                else:
                    member = loader.load(path, store.shown(file), expected, others, True)
                run.members[file] = member
        except damage as error:
            failures[file] = error
            if not skip_damaged:
                break
    return failures


def _pooled(runs: list[LoadedRun]) -> LoadedRun:
    """The snapshots of several runs, as those of one."""
    recorded = [run.manifest.signature for run in runs if run.manifest and run.manifest.signature]
    kinds = [[one.kind or "values" for one in Signature.from_json(own).outputs] for own in recorded]
    if any(own != kinds[0] for own in kinds):
        raise ValueError(f"Runs must have outputs of the same kinds to be pooled. Found: {kinds}.")
    checksums = {file: checksum for run in runs for file, checksum in run.files.items()}
    members = {file: member for run in runs for file, member in run.members.items()}
    newest = list(members.values())[-1]
    members = {
        file: weight_sharing.share_layers(member, newest) for file, member in members.items()
    }
    shares = {}
    is_selected = any(run.manifest and run.manifest.selection for run in runs)
    for run in runs:  # How many members a run has selected says nothing of its worth.
        scale = (1 if is_selected else len(run.files)) / sum(run.shares.values())
        shares.update({file: scale * share for file, share in run.shares.items()})
    return LoadedRun(runs[-1].manifest, checksums, members, True, shares)


def _load_weights(member: keras.Model, path: str, others: list[keras.Model]) -> None:
    """Load `member`, unless that changes a weight that it shares with `others`."""
    theirs = {id(weight) for other in others for weight in other.weights}
    shared = [(one, np.array(one.numpy())) for one in member.weights if id(one) in theirs]
    model_files.load_weights(member, path)
    for weight, before in shared:
        if not np.array_equal(weight.numpy(), before):
            raise ValueError(
                f"The function passed as `model` gives models that share '{weight.path}', so each "
                "snapshot would overwrite the last. Create the layers inside the function."
            )


def _is_file(path: str) -> bool:
    """Whether it is the whole model, and not a directory or the index of several shards."""
    return path.endswith((".keras", ".h5", ".hdf5"))


def _objectives_in(path: str) -> dict[str, Any]:
    if os.path.isdir(path):
        config = json.loads(Path(path, "config.json").read_bytes()).get("compile_config")
    elif path.endswith(".keras"):
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json")).get("compile_config")
    elif _is_file(path):
        with h5py.File(path) as file:
            config = json.loads(file.attrs.get("training_config", "null"))
    else:
        config = None
    return objectives.json_of_keras_config(config or {})
