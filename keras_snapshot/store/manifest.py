"""The contents of `manifest.json`. `docs/store.md` describes the format."""

import dataclasses
import itertools
import json
import math
import re
import uuid
from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec

from keras_snapshot.compat.files import DRAFT_PREFIX
from keras_snapshot.scoring.signature import Signature, check_kinds
from keras_snapshot.utils import objectives
from keras_snapshot.utils.settings import Settings

FORMAT = 2
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_CHECKPOINTS = 2000

FILE_NAME = re.compile(
    r"snapshot-(?P<cycle>\d+)-(?P<run_id>[0-9a-f]+)-[0-9a-f]+\.(keras|weights\.h5|npz)", re.ASCII
)
SHARED_NAME = re.compile(r"shared-(?P<run_id>[0-9a-f]+)-[0-9a-f]+\.(keras|weights\.h5)", re.ASCII)

type Kind = Literal["mean", "extrapolated", "epoch", "cycle", "last", "start"]
type Status = Literal["running", "stopped", "finished"]


class ManifestError(ValueError):
    """A manifest that this release cannot read."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where a run, or an extension of it, began and where it saves. A resume has an equal plan."""

    first_epoch: int  # Counted from 0, as `initial_epoch` is.
    first_batch: int  # The batches that the optimizer had seen before.
    snapshot_steps: list[int]  # Values of `optimizer.iterations`.
    schedules: list[dict[str, Any] | None]  # For each optimizer, its schedule's class and config.
    reinitialize: str | int | list[str] | None
    batches_per_update: int = dataclasses.field(default=1, compare=False)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One saved model."""

    cycle: int  # Counted from 1. Without a plan, the snapshot's number.
    step: int
    epoch: int | None  # Counted from 1, as Keras prints it.
    file: str
    sha256: str
    fingerprint: int  # Of the weights, to recognise the model in memory.
    metrics: dict[str, float | None]
    ends_cycle: bool = True  # If not, `fit` ended there, and a resume replaces it.
    settings: Settings | None = None  # Those that differ from the run's.
    # These are for a run that has a `Selection`.
    weight: float | None = None  # If it is 0, the snapshot is kept only for a resume.
    kind: Kind | None = None
    round: int = 0
    # The file with the weights that `file` leaves out, if there are any.
    shared_file: str | None = None
    shared_sha256: str | None = None

    def __post_init__(self) -> None:
        # The name is later opened and deleted, so it must not lead out of the directory.
        if not FILE_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not the name of a snapshot file")
        if self.shared_file is not None:
            check_shared_name(self.shared_file)

    @property
    def files(self) -> dict[str, str | None]:
        """Those that it needs, with their checksums."""
        shared = {self.shared_file: self.shared_sha256} if self.shared_file else {}
        return {self.file: self.sha256, **shared}

    @property
    def is_weights_only(self) -> bool:
        return (self.shared_file or self.file).endswith(".weights.h5")


@dataclasses.dataclass(frozen=True)
class Selection:
    """How `EnsembleCheckpoint` came by its members. Without validation data there are no scores."""

    monitor: str | None = None
    score: float | None = None
    model_score: float | None = None  # That of the user's own model.
    temperatures: dict[str, float] = dataclasses.field(default_factory=dict)
    model_cycle: int | None = None  # The number of the weights that `fit` left the model with.


@dataclasses.dataclass(frozen=True)
class Budget:
    """How a `fit` with `restart` began, which a checkpoint of the model does not say."""

    rates: list[float]
    first_epoch: int


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """One run. `signature` and `architecture` are filled in once the model has taken a step."""

    run_id: str
    snapshots: list[Snapshot]
    status: Status = "running"  # A run that was killed still says so.
    plan: Plan | None  # A loop of the user's has none.
    earlier_plans: list[Plan]  # Of an extended run.
    objectives: dict[str, Any]
    seed: int  # Of the weights that restarts draw.
    signature: dict[str, Any] | None
    architecture: list[dict[str, Any]] | None
    writer: str  # The writer that wrote last.
    dtype_policy: str | None = None
    settings: Settings | None = None  # After the first step.
    checkpoints: list[int] | None = None  # Fingerprints of other weights that it has had.
    has_extra_steps: bool = False  # If so, the count does not tell the epoch.
    selection: Selection | None = None
    budget: Budget | None = None
    weighs_by_loss: bool = False  # Otherwise, without a selection, it has the plain mean.

    @classmethod
    def new(cls, run_id: str, seed: int, plan: Plan | None, objectives: dict[str, Any]) -> Self:
        unknown: dict[str, Any] = {"signature": None, "architecture": None, "writer": "0"}
        empty: dict[str, Any] = {"snapshots": [], "earlier_plans": [], "checkpoints": []}
        return cls(run_id=run_id, seed=seed, plan=plan, objectives=objectives, **unknown, **empty)

    @property
    def cycles_before(self) -> int:
        """The cycles that came before those of `plan`."""
        return sum(len(plan.snapshot_steps) for plan in self.earlier_plans)

    @property
    def num_cycles(self) -> int:
        """The snapshots that are planned in all. Without a plan, those that there have been."""
        if self.plan is None:
            return max((one.cycle for one in self.snapshots), default=0)
        return self.cycles_before + len(self.plan.snapshot_steps)

    @property
    def members(self) -> list[Snapshot]:
        """The snapshots that its ensemble is made of."""
        return [one for one in self.snapshots if one.weight != 0]

    @property
    def snapshots_of_plan(self) -> list[Snapshot]:
        """Those at the ends of its cycles."""
        return [one for one in self.snapshots if one.cycle > self.cycles_before and one.ends_cycle]

    @property
    def has_met_plan(self) -> bool:
        ends = [one.cycle for one in self.snapshots[-1:] if one.ends_cycle]
        return self.plan is not None and ends == [self.num_cycles]

    def has_had(self, fingerprint: int) -> bool:
        """Whether the run's model has had the weights with this fingerprint."""
        return fingerprint in [
            *(one.fingerprint for one in self.snapshots if one.kind != "start"),
            *(self.checkpoints or ()),
        ]

    def completed_from(self, copy: "Manifest", names: list[str]) -> "Manifest":
        """With what a `copy` of it has, and an upload that was lost did not bring.

        `names` are the files in the directory.
        """
        if self.selection:  # Its members go together, or not at all.
            return self
        newer = copy if len(copy.earlier_plans) > len(self.earlier_plans) else self
        by_cycle = {one.cycle: one for one in self.snapshots}
        for one in copy.snapshots:
            own = by_cycle.get(one.cycle)
            is_there = own and own.ends_cycle and set(own.files) <= set(names)
            if set(one.files) <= set(names) and not is_there:
                by_cycle[one.cycle] = one
        ordered = [by_cycle[cycle] for cycle in sorted(by_cycle) if cycle <= newer.num_cycles]
        kept = [one for one in ordered if one.ends_cycle or one is ordered[-1]]
        return dataclasses.replace(newer, snapshots=kept)

    def file_name(self, cycle: int, suffix: str) -> str:
        # With these identities in it, a name is never that of a file that is already there.
        return f"snapshot-{cycle:02d}-{self.run_id}-{self.writer}{suffix}"

    def new_shared_name(self, suffix: str) -> str:
        return f"shared-{self.run_id}-{uuid.uuid4().hex[:6]}{suffix}"

    def owns(self, name: str) -> bool:
        """Whether this run wrote the file `name`, whole or in part, listed or not."""
        name = name.removeprefix(DRAFT_PREFIX)
        match = FILE_NAME.fullmatch(name) or SHARED_NAME.fullmatch(name)
        return match is not None and match["run_id"] == self.run_id

    def dumps(self) -> bytes:
        compact = json.dumps({"format": FORMAT, **vars(self)}, allow_nan=False, default=vars)
        text: bytes = msgspec.json.format(compact.encode(), indent=1)
        if len(text) > MAX_BYTES:
            raise ValueError(f"The manifest would pass {MAX_BYTES:,} bytes. Log fewer metrics.")
        return text

    @classmethod
    def loads(cls, text: bytes, source: str) -> Self:
        """Parse a manifest of any format so far. `source` is its path, for messages."""
        try:
            if len(text) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            fields = _parse(text)
            if (version := msgspec.convert(fields["format"], int)) < 1:
                raise ValueError(f"there is no format {version}")
            if version <= FORMAT:
                manifest: Self = msgspec.convert(fields, cls)
                manifest._check()
                if manifest.has_met_plan:  # Format 1 has no status.
                    manifest.status = "finished"
                return manifest
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ManifestError(
                f"{source} is damaged, or is not the manifest of a snapshot run ({error!r}). "
                "Restore it from a copy, or use another directory."
            ) from error
        raise ManifestError(
            f"{source} has format {version}, and this release reads formats up to {FORMAT}. "
            "Upgrade keras-snapshot."
        )

    def _check(self) -> None:
        """Raise now at whatever would otherwise fail later, with no word of the manifest."""
        if not re.fullmatch("[0-9a-f]+", self.run_id):
            raise ValueError(f"{self.run_id!r} is not a run's identity")
        if self.plan and not self.plan.snapshot_steps:
            raise ValueError("its plan has no step")
        cycles = [0, *(snapshot.cycle for snapshot in self.snapshots), self.num_cycles + 1]
        if any(earlier >= later for earlier, later in itertools.pairwise(cycles)):
            raise ValueError("its snapshots are not those of its plan, once each and in order")
        if len({snapshot.file for snapshot in self.snapshots}) < len(self.snapshots):
            raise ValueError("it lists a file twice")
        if selection := self.selection:
            numbers = [*(one.weight for one in self.members), *selection.temperatures.values()]
            if not all(0 < (number or 0) < math.inf for number in numbers):
                raise ValueError("a weight or a temperature is not a number above 0")
        if self.signature is not None:
            check_kinds([output.kind for output in Signature.from_json(self.signature).outputs])
        for settings in (self.settings, *(one.settings for one in self.snapshots)):
            list(map(json.loads, (settings or {}).values()))
        for argument in self.objectives.values():
            objectives.nest_from_json(argument, lambda leaf: leaf["name"])


def check_shared_name(name: str) -> None:
    if not SHARED_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a shared file")


def files_of(snapshots: Iterable[Snapshot]) -> dict[str, str | None]:
    """All that these snapshots need, with their checksums."""
    return {name: checksum for one in snapshots for name, checksum in one.files.items()}


def short_name(file: str, with_run: bool = False) -> str:
    """The name of the member from a snapshot's file, such as `"snapshot-03"`."""
    return "-".join(file.split("-")[: 2 + with_run])


def is_cut_short(text: str, copy: str) -> bool:
    """Whether `text` is only the beginning of a manifest, and of the same run as `copy`."""
    return copy.startswith(text.partition('"snapshots"')[0]) and not text.endswith("\n}")


def _parse(text: bytes) -> Any:
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = [one for one in level if isinstance(one, dict | list)]
        level = [inner for one in nested for inner in (one.values() if type(one) is dict else one)]
    if level:
        raise too_deep
    return value
