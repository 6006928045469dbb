"""Loading the snapshots of a run directory, which may be damaged or still be changing."""

import dataclasses
import functools
import warnings
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_snapshot.ground import arguments, copying, pipelines, settings
from keras_snapshot.ground.signature import Signature
from keras_snapshot.models import rebuilding, tying
from keras_snapshot.models.rebuilding import ModelSource
from keras_snapshot.store.manifest import Manifest, ManifestError
from keras_snapshot.store.plain_data import fields_of
from keras_snapshot.store.run_directory import DamagedSnapshotError, RunDirectory

_ATTEMPTS = 5


@dataclasses.dataclass
class LoadedRun:
    """The snapshots that could be loaded. There is no manifest where that was damaged."""

    manifest: Manifest | None
    files: dict[str, str | None]  # Those that were asked for, with their checksums.
    members: dict[str, keras.Model] = dataclasses.field(default_factory=dict)  # By file.
    is_pooled: bool = False  # Whether they are of several runs. The manifest is the last one's.

    @functools.cached_property
    def changed_settings(self) -> dict[str, settings.Settings]:
        """By file, for the snapshots whose settings are not the run's first."""
        snapshots = self.manifest.snapshots if self.manifest else []
        return {one.file: one.settings for one in snapshots if one.settings}

    @property
    def first_settings(self) -> settings.Settings:
        return (self.manifest.settings if self.manifest else None) or {}

    def rewind(self, member: keras.Model) -> None:
        """Give `member` the run's first settings, where it may have been left with others."""
        first, varied = self.first_settings, set[str]().union(*self.changed_settings.values())
        wanted = {key: text for key, text in first.items() if key in varied}
        settings.apply(member, {**settings.of_users_layers(first, member), **wanted})

    def of_members(self, entries: Sequence[Any] | None) -> list[Any] | None:
        """Of one entry for each file, those of the files that were loaded."""
        if entries is None:
            return None
        pairs = zip(self.files, entries, strict=True)
        return [entry for file, entry in pairs if file in self.members]

    def history(self) -> dict[str, Any] | None:
        """What an ensemble of the members remembers of its run."""
        if (run := self.manifest) is None or self.is_pooled:
            return None
        return {
            "id": run.run_id,
            "plan": fields_of(run.plan),
            "earlier_plans": list(map(fields_of, run.earlier_plans)),
            "snapshots": [fields_of(one) for one in run.snapshots if one.file in self.members],
        }


def pooled(runs: list[LoadedRun]) -> LoadedRun:
    """The snapshots of several runs, as those of one."""
    if len(runs) == 1:
        return runs[0]
    recorded = [run.manifest.signature for run in runs if run.manifest and run.manifest.signature]
    kinds = [[one.kind or "values" for one in Signature.from_json(own).outputs] for own in recorded]
    if any(own != kinds[0] for own in kinds):
        raise ValueError(f"Runs must have outputs of the same kinds to be pooled. Found: {kinds}.")
    files = {file: checksum for run in runs for file, checksum in run.files.items()}
    members = {file: member for run in runs for file, member in run.members.items()}
    newest = list(members.values())[-1]
    members = {file: tying.tied_to(member, newest) for file, member in members.items()}
    return LoadedRun(runs[-1].manifest, files, members, is_pooled=True)


@dataclasses.dataclass(frozen=True)
class Loader:
    """The arguments of `SnapshotEnsemble.from_directory` that say what to load, and how."""

    store: RunDirectory
    last: int | None
    model: ModelSource | None
    safe_mode: bool
    skip_damaged: bool

    def load(self, check_count: Callable[[int], None] | None) -> LoadedRun:
        """Load the run. `check_count` hears how many snapshots that means, before the wait."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            run = self._listing()
            if check_count:
                check_count(len(run.files))
            failures = self._load_members(run)
            # A run in progress deletes a snapshot once it has listed the one that replaces it.
            if not (failures and attempts_left and run.manifest) or (
                self.store.read() == run.manifest
            ):
                break
        if failures and not (self.skip_damaged and run.members):
            raise next(iter(failures.values()))
        if failures:
            skipped = ", ".join(map(self.store.shown, failures))
            warnings.warn(f"Left out as missing or damaged: {skipped}.", stacklevel=3)
        return run

    def _listing(self) -> LoadedRun:
        store = self.store
        try:
            manifest = store.read()
            if manifest is None:
                raise FileNotFoundError(
                    f"'{store}' holds no run: it has no manifest.json. Pass the directory that "
                    "SnapshotCheckpoint was given."
                )
        except (ManifestError, FileNotFoundError) as error:
            if not (found := store.snapshot_files()):
                raise
            if not self.skip_damaged:
                advice = "To load the snapshots' files without it, pass skip_damaged=True."
                raise type(error)(f"{error} {advice}") from error
            warnings.warn(
                f"{store.shown('manifest.json')} cannot be read, so the ensemble has no loss or "
                "metrics: call `compile` with them, which also says whether outputs are logits.",
                stacklevel=4,
            )
            return LoadedRun(None, dict.fromkeys(self._newest(found)))
        if not manifest.snapshots:
            raise ValueError(
                f"The run in '{store}' has no snapshot: it has not reached step "
                f"{manifest.plan.snapshot_steps[0]} with finite weights. Train it further."
            )
        return LoadedRun(manifest, {s.file: s.sha256 for s in self._newest(manifest.snapshots)})

    def _newest(self, snapshots: list[Any]) -> list[Any]:
        if self.last is None:
            return snapshots
        if arguments.whole_number("last", self.last) > len(snapshots):
            raise ValueError(
                f"last={self.last}, but the run in '{self.store}' has {len(snapshots)} snapshots."
            )
        return snapshots[-int(self.last) :]

    def _load_members(self, run: LoadedRun) -> dict[str, Exception]:
        """Fill in `run.members`, and return the error of each file that is missing or damaged."""
        if self.model is None and any(file.endswith(".weights.h5") for file in run.files):
            raise ValueError(
                f"The run in '{self.store}' was saved as weights alone. Pass `model=`: a model of "
                "the same architecture, or a function that builds one."
            )
        damage: tuple[type[Exception], ...] = (FileNotFoundError, DamagedSnapshotError)
        if run.manifest is None:  # With no checksum, damage shows only when Keras opens the file.
            damage = (OSError, ValueError, KeyError, zipfile.BadZipFile)
        failures: dict[str, Exception] = {}
        for file in run.files:
            try:
                member = pipelines.self_contained(self._member(run, file))
                first = next(iter(run.members.values()), member)
                run.members[file] = tying.tied_to(member, first, is_ours=True)
            except damage as error:
                failures[file] = error
                if not self.skip_damaged:
                    break
        return failures

    def _member(self, run: LoadedRun, file: str) -> keras.Model:
        """A snapshot as a model: from its file alone, or its weights in a copy of `model`."""
        manifest, shown = run.manifest, self.store.shown(file)
        known = manifest.signature if manifest else None
        inputs = known and Signature.from_json(known).inputs
        expected = (manifest.architecture if manifest else None) or []
        with self.store.local_file(file, run.files[file]) as path:
            if self.model is None:
                with copying.under_policy(manifest.dtype_policy if manifest else None):
                    member = rebuilding.from_file(
                        path, shown, inputs, self.safe_mode, run.first_settings
                    )
                run.rewind(member)
                rebuilding.check_rebuilt(member, shown, expected)
            else:
                member = rebuilding.new_member(self.model, inputs)
                run.rewind(member)
                rebuilding.check_is_model_of_run(member, self.model, expected)
                rebuilding.load_weights(member, path, list(run.members.values())[-1:])
        settings.apply(member, run.changed_settings.get(file, {}))
        return member
