"""Writing a run directory, so that it only ever lists whole snapshots of one run."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras

from keras_snapshot.compat import private, trainer_utils
from keras_snapshot.compat.distribution import Processes
from keras_snapshot.scoring.signature import check_kinds
from keras_snapshot.store import shared_weights
from keras_snapshot.store.directory import MANIFEST, RunDirectory, sha256
from keras_snapshot.store.locks import Lock
from keras_snapshot.store.manifest import (
    MAX_CHECKPOINTS,
    Manifest,
    Plan,
    Selection,
    Snapshot,
    Status,
    files_of,
)
from keras_snapshot.store.model_saver import ModelSaver, inspect_changing
from keras_snapshot.store.shared_weights import Changes, Comparison, SharedFile
from keras_snapshot.utils import arguments, comparing, copying, objectives, settings
from keras_snapshot.utils.arguments import MAX_SNAPSHOTS
from keras_snapshot.utils.comparing import Inspection

_NOT_SAVED = (
    "Snapshot {} could not be saved in '{}'. The earlier ones are whole. Mend the cause, and "
    "resume the run."
)


class SnapshotWriter:
    """Saves snapshots from a training loop of your own.

    It holds the directory's lock from the start of its `with` block to the end. The directory can
    be loaded at any time, also after a kill. Under a TensorFlow strategy of several workers, enter
    the block inside `strategy.scope()`. With several processes, each makes the same calls.

    Args:
        directory: Where the run is kept: a path, or a URL such as `"gs://bucket/run"`.
        overwrite: Whether the first `save` deletes the snapshots that `directory` already holds.
        resume: Whether to keep those snapshots, and add to them. See `last_step`.
        save_weights_only: Whether to save weights alone. Loading then needs `model=`.
        output_kinds: What the model's outputs are. See `SnapshotEnsemble`. Give it for logits,
            unless the model is compiled with its loss.

    Raises:
        ValueError: If `directory` holds snapshots, and neither `overwrite` nor `resume` is set.
        BlockingIOError: If another run is writing to `directory`.
        OSError: If `directory` cannot be written.

    Example:
        ```python
        with ks.SnapshotWriter("run") as writer:
            for step, (x, y) in enumerate(dataset, 1):
                model.train_on_batch(x, y)
                if step % 1000 == 0:
                    writer.save(model, step)
        ensemble = ks.SnapshotEnsemble.from_directory("run")
        ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | RunDirectory,
        *,
        overwrite: bool = False,
        resume: bool = False,
        save_weights_only: bool = False,
        output_kinds: Any = None,
    ) -> None:
        private.check("models")
        if overwrite and resume:
            raise ValueError("`overwrite` deletes the snapshots that `resume` keeps. Pass one.")
        self.directory = (
            directory if isinstance(directory, RunDirectory) else RunDirectory(directory)
        )
        self._overwrite, self._resume = overwrite, resume
        self._weights_only, self._output_kinds = save_weights_only, check_kinds(output_kinds)
        self._lock: Lock | None = None
        self._text: bytes | None = None  # The manifest as this writer last saw it.
        self._is_in_block = self._has_begun = self._is_saving = False
        self._checked: keras.Model | None = None
        self._digest: int | None = None  # Of all the weights that `save` was last given.
        self._shared: SharedFile | None = None  # The newest that the directory has.
        self.manifest: Manifest | None = None

    def __enter__(self) -> Self:
        if self._is_in_block:
            raise BlockingIOError(f"This writer has '{self.directory}' open already.")
        try:
            self.open(Processes(), threading.current_thread().is_alive)
            if self.earlier and self.earlier.snapshots and not self._overwrite:
                self._go_on_with(self.earlier)
            self.lock()
        except BaseException:
            self.close()
            raise
        self._is_in_block = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_in_block = False
        try:
            if kind is None:
                self.set_status("finished")
            elif not self.processes.are_several:  # The others may not have got here.
                with contextlib.suppress(Exception):  # The loop's own error matters more.
                    self.set_status("stopped")
        finally:
            self.close()

    @property
    def last_step(self) -> int | None:
        """The step of the newest snapshot, or `None`. A resumed loop saves only after it."""
        return (
            self.manifest.snapshots[-1].step if self.manifest and self.manifest.snapshots else None
        )

    def check(self, model: keras.Model, *, inputs: Any = None) -> None:
        """Raise now whatever the first `save` of `model` would. Call this before a long loop.

        Args:
            model: A built Keras model.
            inputs: As for `save`.

        Raises:
            ValueError: If no file can rebuild `model`, or it is not the model of this run.
        """
        if not self._is_in_block:
            raise ValueError(
                "Use the writer in a `with` block: `with ks.SnapshotWriter(...) as w`."
            )
        arguments.refuse_keras_2("model", model)
        if not (isinstance(model, keras.Model) and model.built):
            raise ValueError(
                f"`model` must be a Keras model that is built. Call it once. Received: {model!r}."
            )
        expected = (self.manifest and self.manifest.architecture) or []
        if found := comparing.difference(expected, model, may_vary=True):
            raise ValueError(
                f"This is not the model of the run in '{self.directory}': {found}. Give each "
                "architecture a directory of its own."
            )
        if self.manifest is None and model is not self._checked:  # Nothing is settled yet.
            self.saver, self._checked = ModelSaver(self._weights_only, self._output_kinds), model
        model = trainer_utils.synced(model)
        self.saver.observe(model, inputs)
        self.saver.check(model, self.manifest, self.processes)

    def save(
        self,
        model: keras.Model,
        step: int,
        *,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        variables: tuple[Sequence[Any], Sequence[Any]] | None = None,
        inputs: Any = None,
    ) -> str | None:
        """Save `model` as the run's next snapshot.

        Args:
            model: A built Keras model. If it is compiled, the ensemble gets its loss and metrics.
            step: How far training has come. It must be later than the last snapshot's.
            epoch: The epoch to record, counted from 1.
            metrics: Numbers to record, by name, as `return_dict=True` gives them.
            variables: For a stateless loop, as on JAX: the values of the trainable and of the
                non-trainable variables, as for `stateless_call`. They are copied into `model`.
            inputs: A batch of inputs, for a subclassed model that takes anything but floats.

        Returns:
            The path of the file, or `None`, with a warning, if a weight is not finite.

        Raises:
            ValueError: As `check` does, or if `step` is not later than the last, or on JAX if the
                weights have not changed and `variables` is missing.
        """
        step = arguments.whole_number("step", _number(step), minimum=0, maximum=2**63 - 1)
        epoch = epoch if epoch is None else arguments.whole_number("epoch", _number(epoch), 0)
        metrics = _checked_metrics(metrics)
        if variables is not None:
            _assign(model, variables)
        self.check(model, inputs=inputs)
        is_jax = keras.backend.backend() == "jax"
        found = self.inspect(model, with_digest=is_jax)
        if broken := found.not_finite:  # Before anything is overwritten.
            _warn_not_finite((self.manifest.num_cycles if self.manifest else 0) + 1, step, broken)
            return None
        manifest = self.manifest = self.manifest or self.new_manifest(model, None, seed=0)
        if (last := self.last_step) is not None and step <= last:
            if step < last or manifest.snapshots[-1].fingerprint != found.fingerprint:
                raise ValueError(
                    f"`step` must be later than that of the last snapshot, {last}. Received: "
                    f"{step}. In a resumed loop, save only after `writer.last_step`."
                )
            self.repair(model)  # It is that snapshot once more.
            return self.directory.shown(manifest.snapshots[-1].file)
        if is_jax and found.digest == self._digest and variables is None:
            raise ValueError(
                f"The model's weights are still those of step {last}. A stateless loop never "
                "changes them, so that snapshot is untrained too. Pass `variables=(trainable, "
                "non_trainable)` to each save, and begin again with overwrite=True."
            )
        number = arguments.whole_number("snapshots", manifest.num_cycles + 1, 1, MAX_SNAPSHOTS)
        self.add(model, found, number, step, epoch, metrics)
        self._digest = found.digest
        return self.directory.shown(manifest.snapshots[-1].file)

    # The rest is for the package's callbacks. They call `open`, set `manifest`, and `lock`.

    def open(
        self,
        processes: Processes,
        is_needed: Callable[[], bool],
        copy: tuple[str, str] | None = None,
    ) -> None:
        """Read what the directory holds into `earlier`, completed from a backup's `copy`.

        `copy` is as for `RunDirectory.recover`. A run that is there is locked until `close`, or
        until `is_needed` turns false.
        """
        self.processes, self._is_needed = processes, is_needed
        self.saver = ModelSaver(self._weights_only, self._output_kinds)
        self.manifest = self._text = self._lock = None
        self._has_begun = self._is_saving = False
        self._checked = self._digest = self._shared = None
        self.retakes_after = math.inf  # The run will take the snapshots after this step again.

        def look() -> tuple[str | None, list[str]]:
            # A directory that holds no run is not created until the run has passed its checks.
            if self.directory.manifest_text() is not None:
                self._take_lock()
                self._text = self.directory.manifest_text()
            return self._decoded_text(), self.directory.names()

        self.earlier = self.directory.recover(*processes.on_chief(look), copy)

    def new_manifest(self, model: keras.Model, plan: Plan | None, seed: int) -> Manifest:
        run_id, seed = self.processes.on_chief(lambda: (uuid.uuid4().hex[:12], seed))
        return Manifest.new(run_id, seed, plan, objectives.to_json(objectives.of_model(model)))

    def lock(self) -> None:
        """Create and lock the directory, or fail now if it cannot be written."""
        self.processes.on_chief(self._take_lock)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def begin(self, model: keras.Model, repairing: int | None = None) -> None:
        """Put `manifest` in the place of `earlier`, and delete the files that only that needed.

        Until then the directory is left alone. `repairing` is a cycle about to be saved again.
        """
        if self._has_begun:
            return
        if not model.built:
            raise ValueError(
                "A callback cannot save a model that training never calls. Give the model a `call` "
                "method, and build it before `fit`."
            )
        manifest, directory = self._run, self.directory
        self.saver.check(model, manifest, self.processes)
        self.saver.describe(model, manifest)
        manifest.writer = self.processes.on_chief(lambda: uuid.uuid4().hex[:6])
        others = [one for one in manifest.snapshots if one.cycle != repairing]
        lost = set(self.processes.on_chief(lambda: directory.lost_files(others)))
        ahead = [one for one in manifest.snapshots_of_plan if one.step > self.retakes_after]
        manifest.snapshots = [
            one
            for one in manifest.snapshots
            if lost.isdisjoint(one.files) or (one.ends_cycle and one not in ahead)
        ]
        kept = set(files_of(manifest.snapshots))

        def replace() -> None:
            self._take_up_shared([one for one in others if one in manifest.snapshots], lost)
            self._write()
            for name in directory.names():
                if self.earlier and self.earlier.owns(name) and name not in kept:
                    directory.remove(name)

        self.processes.on_chief(replace)
        self._has_begun = True
        if missing := sorted(kept.intersection(lost)):
            warnings.warn(
                f"The run in '{directory}' has lost {missing}. Restore them from a copy, or load "
                "it with skip_damaged=True.",
                stacklevel=2,
            )

    def add(
        self,
        model: keras.Model,
        found: Inspection,
        cycle: int,
        step: int,
        epoch: int | None,
        metrics: Mapping[str, Any],
        ends_cycle: bool = True,
    ) -> Snapshot | None:
        """Save a snapshot in place of its cycle and later ones, unless a weight is not finite."""
        self.begin(model)
        if found.not_finite:
            if ends_cycle:
                _warn_not_finite(cycle, step, found.not_finite)
            return None
        manifest = self._run
        kept = [one for one in manifest.snapshots if one.cycle < cycle and one.ends_cycle]

        def add() -> dict[str, Any]:
            written = self.write_file(model, cycle, step, epoch, found.fingerprint)
            snapshot = dataclasses.replace(
                written, metrics=_scalars(metrics), ends_cycle=ends_cycle
            )
            self.list_only([*kept, snapshot])
            return vars(snapshot)

        added = Snapshot(**self.processes.on_chief(add, reads=model.variables))
        manifest.snapshots = [*kept, added]  # On the other processes too.
        return added

    def write_file(
        self, model: keras.Model, number: int, step: int, epoch: int | None, fingerprint: int
    ) -> Snapshot:
        """On the chief, write a snapshot that the manifest does not list yet."""
        changed = settings.changes(self._run.settings or {}, settings.of(model)) or None
        files = self._write_model(model, number)
        return Snapshot(
            number, step, epoch, fingerprint=fingerprint, metrics={}, settings=changed, **files
        )

    def list_only(self, snapshots: list[Snapshot], selection: Selection | None = None) -> None:
        """On the chief, make these the run's snapshots, and then delete the files of the others."""
        manifest, before = self._run, (self._run.snapshots, self._run.selection)
        manifest.snapshots, manifest.selection = sorted(snapshots, key=lambda s: s.cycle), selection
        try:
            self._write()
        except BaseException as error:
            manifest.snapshots, manifest.selection = before
            for new in (one for one in snapshots if one.file not in [s.file for s in before[0]]):
                error.add_note(_NOT_SAVED.format(new.cycle, self.directory))
            raise
        for file in files_of(before[0]).keys() - files_of(snapshots).keys():
            self.directory.remove(file)
            if self._shared and self._shared.file == file:
                self._shared = None

    def repair(self, model: keras.Model) -> None:
        """Save again a snapshot whose file is lost, if `model` has its very weights."""
        manifest, fingerprint = self._run, self.inspect(model).fingerprint
        same = [one for one in manifest.snapshots if one.fingerprint == fingerprint]
        files = set(self.processes.on_chief(lambda: self.directory.lost_files(same)))
        if not files:
            return
        lost = next(one for one in same if files.intersection(one.files))
        self.begin(model, repairing=lost.cycle)
        if self._shared and self._shared.file in files:
            self._shared = None
        others = [one for one in manifest.snapshots if one != lost]

        def save_again() -> None:
            again = dataclasses.replace(lost, **self._write_model(model, lost.cycle))
            self.list_only([*others, again])

        self.processes.on_chief(save_again, model.variables)

    def inspect(self, model: keras.Model, with_digest: bool = False) -> Inspection:
        read = functools.partial(inspect_changing, model, with_digest)
        return Inspection(*self.processes.on_chief(read, model.weights))

    def note_weights(self, model: keras.Model, fingerprint: int | None = None) -> None:
        """Record that the run's model has had these weights. No other process need call this."""
        if self._is_saving or not self._has_begun:
            return
        with self.saving():
            found = fingerprint or inspect_changing(model).fingerprint
        if self.processes.is_chief and not self._run.has_had(found):
            self._run.checkpoints = [*(self._run.checkpoints or ()), found][-MAX_CHECKPOINTS:]
            with contextlib.ExitStack() as stack:
                if not self._is_needed():  # After an interruption the lock has been let go.
                    stack.callback(Lock(self.directory, lambda: True).release)
                self._write()

    def note_extra_steps(self) -> None:
        if self._has_begun and not self._run.has_extra_steps:
            self._run.has_extra_steps = True
            self.processes.on_chief(self._write)

    def set_last_metrics(self, metrics: Mapping[str, Any]) -> None:
        def update() -> None:
            snapshots = self._run.snapshots
            if (scalars := _scalars(metrics)) != snapshots[-1].metrics:
                snapshots[-1] = dataclasses.replace(snapshots[-1], metrics=scalars)
                self._write()

        self.processes.on_chief(update)

    def set_status(self, status: Status) -> None:
        if self._has_begun or (self._resume and self.last_step is not None):
            self.processes.on_chief(lambda: self._write(status))

    @contextlib.contextmanager
    def saving(self) -> Iterator[str | None]:
        """A scope for the package's own saves. It gives the manifest's text, for a backup."""
        before, self._is_saving = self._is_saving, True
        try:
            yield self._decoded_text() if self._has_begun else None
        finally:
            self._is_saving = before

    def occupied(self, cause: str = "", advice: str = "") -> ValueError:
        """The error for a directory that holds another run's snapshots."""
        cause = cause and f", which this fit does not resume: {cause}"
        return ValueError(
            f"'{self.directory}' holds snapshots of another run{cause}. Use a new directory, or "
            f"pass overwrite=True to delete them.{advice}"
        )

    def _go_on_with(self, earlier: Manifest) -> None:
        if earlier.plan or earlier.selection:
            raise self.occupied()
        if not self._resume:
            raise self.occupied(advice=" To add to them, pass resume=True.")
        if (before := earlier.snapshots[-1].is_weights_only) != self._weights_only:
            raise ValueError(
                f"The run in '{self.directory}' has save_weights_only={before}. To resume it, pass "
                "the same."
            )
        self.manifest = dataclasses.replace(earlier)
        self.set_status("running")

    @property
    def _run(self) -> Manifest:
        assert self.manifest is not None
        return self.manifest

    def _decoded_text(self) -> str | None:
        return None if self._text is None else self._text.decode("latin-1")

    def _take_lock(self) -> None:
        if self._lock is None:
            self.directory.check_writable()
            self._lock = Lock(self.directory, self._is_needed)

    def _take_up_shared(self, snapshots: list[Snapshot], lost: set[str]) -> None:
        """Go on with the shared file of the newest of these that has one, and is whole."""
        whole = [one for one in snapshots if one.shared_file and lost.isdisjoint(one.files)]
        for snapshot in whole[-1:]:
            with self.directory.fetched(snapshot.file) as path:
                self._shared = Changes.read(str(path)).header.shared

    def _write_model(self, model: keras.Model, number: int) -> dict[str, Any]:
        """Return the fields of a `Snapshot` that name its files."""
        run, saver = self._run, self.saver
        write: Callable[[str], None] = functools.partial(saver.save, model)
        suffix, shared = saver.suffix, None
        if shared_weights.is_worth_it(model):
            with self.saving():
                comparison, shared = Comparison(model), self._shared
            if not (shared and shared.file.endswith(suffix) and comparison.fits(shared)):
                name = run.new_shared_name(saver.suffix)
                checksum = self._publish(name, functools.partial(saver.save_shared, model), number)
                shared = self._shared = comparison.as_shared(name, checksum)
            suffix, write = shared_weights.SUFFIX, comparison.changes_from(shared).write
        return {
            "file": (file := run.file_name(number, suffix)),
            "sha256": self._publish(file, write, number),
            "shared_file": shared and shared.file,
            "shared_sha256": shared and shared.sha256,
        }

    def _publish(self, file: str, write: Callable[[str], None], number: int) -> str:
        """Return the checksum of the file, which is for the snapshot `number`."""
        try:
            with self.directory.publishing(file) as draft, self.saving():
                write(str(draft))
                self._check_unchanged()
                return sha256(draft)
        except BaseException as error:
            error.add_note(_NOT_SAVED.format(number, self.directory))
            raise

    def _write(self, status: Status = "running") -> None:
        self._run.status = "finished" if self._run.has_met_plan else status
        text = self._run.dumps()
        if text != self._text:
            self._check_unchanged()
            self.directory.write_bytes(MANIFEST, text)
            self._text = text

    def _check_unchanged(self) -> None:
        # A lock does not reach across every shared mount, and a lease can lapse.
        if self.directory.manifest_text() != self._text:
            raise BlockingIOError(
                f"{self.directory.shown(MANIFEST)} was changed or deleted during this run, as when "
                "another run takes the directory over. This run stops, and writes no more."
            )


def _warn_not_finite(cycle: int, step: int, weight: str) -> None:
    warnings.warn(
        f"Snapshot {cycle} was not saved: at step {step} the weight '{weight}' is not finite. "
        "Lower the learning rate, clip gradients, or check the data.",
        stacklevel=3,
    )


def _checked_metrics(metrics: Any) -> Mapping[str, Any]:
    if not isinstance(metrics := {} if metrics is None else metrics, Mapping):
        raise ValueError(
            "`metrics` must be a dict of numbers, as `return_dict=True` makes Keras give. "
            f"Received: {metrics!r}."
        )
    if others := sorted(set(map(str, metrics)) - set(_scalars(metrics))):
        warnings.warn(
            f"The metrics {others} are not single numbers, and are left out.", stacklevel=3
        )
    return metrics


def _assign(model: keras.Model, variables: Any) -> None:
    groups = [model.trainable_variables, model.non_trainable_variables]
    expected = [len(group) for group in groups]
    given = [len(own) if isinstance(own, list | tuple) else type(own).__name__ for own in variables]
    if given != expected:
        raise ValueError(
            "`variables` must be two lists, of the model's trainable and non-trainable values, "
            f"with {expected} entries. Received: {given}."
        )
    copying.set_weights(
        model, zip(itertools.chain(*groups), itertools.chain(*variables), strict=True)
    )


def _number(value: Any) -> Any:
    """`value`, as a Python number if it is a variable or a tensor that holds one."""
    if isinstance(value, keras.Variable) or keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _scalars(logs: Mapping[str, Any]) -> dict[str, float | None]:
    """The logs that are single numbers. JSON has no NaN, so that becomes `None`."""
    found = {str(name): _number(value) for name, value in logs.items()}
    return {
        name: float(value) if math.isfinite(value) else None
        for name, value in found.items()
        if isinstance(value, float | int)
    }
