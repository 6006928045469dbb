"""The contents of `manifest.json`, format 1. See `docs/store.md`."""

import dataclasses
import itertools
import json
import re
import uuid
from typing import Any, Self

from keras_snapshot.ground import nests
from keras_snapshot.ground.output_kinds import check_kinds
from keras_snapshot.ground.settings import Settings
from keras_snapshot.ground.signature import Signature
from keras_snapshot.store import plain_data
from keras_snapshot.store.plain_data import optional

FORMAT = 1
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_CHECKPOINTS = 2000

FILE_NAME = re.compile(
    r"snapshot-(?P<cycle>\d+)-(?P<run_id>[0-9a-f]+)-[0-9a-f]+\.(keras|weights\.h5)", re.ASCII
)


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
    batches_per_update: int = optional(1, compare=False)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One saved model."""

    cycle: int  # Counted from 1.
    step: int
    epoch: int  # Counted from 1, as Keras prints it.
    file: str
    sha256: str
    fingerprint: int  # Of the weights, to recognise the model in memory.
    metrics: dict[str, float | None]
    ends_cycle: bool = optional(True)  # If not, `fit` ended there, and a resume replaces it.
    settings: Settings | None = optional()  # Those that differ from the run's.

    def __post_init__(self) -> None:
        # The name is later opened and deleted, so it must not lead out of the directory.
        if not FILE_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not the name of a snapshot file")


@dataclasses.dataclass
class Manifest:
    """One run. `signature` and `architecture` are filled in once the model has taken a step."""

    plan: Plan
    objectives: dict[str, Any]
    seed: int  # Of the weights that restarts draw.
    signature: dict[str, Any] | None = None
    architecture: list[dict[str, Any]] | None = None
    snapshots: list[Snapshot] = dataclasses.field(default_factory=list)
    earlier_plans: list[Plan] = dataclasses.field(default_factory=list)  # Of an extended run.
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])
    writer: str = "0"  # The `fit` call that wrote last.
    dtype_policy: str | None = optional()
    settings: Settings | None = optional()  # After the first step.
    checkpoints: list[int] | None = optional()  # Fingerprints of other weights that it has had.
    has_extra_steps: bool = optional(False)  # If so, the count does not tell the epoch.

    @property
    def cycles_before(self) -> int:
        """The cycles that came before those of `plan`."""
        return sum(len(plan.snapshot_steps) for plan in self.earlier_plans)

    @property
    def num_cycles(self) -> int:
        return self.cycles_before + len(self.plan.snapshot_steps)

    @property
    def snapshots_of_plan(self) -> list[Snapshot]:
        """Those at the ends of its cycles."""
        return [one for one in self.snapshots if one.cycle > self.cycles_before and one.ends_cycle]

    @property
    def is_finished(self) -> bool:
        return any(one.cycle == self.num_cycles and one.ends_cycle for one in self.snapshots[-1:])

    def has_had(self, fingerprint: int) -> bool:
        """Whether the run's model has had the weights with this fingerprint."""
        return fingerprint in [
            *(one.fingerprint for one in self.snapshots),
            *(self.checkpoints or ()),
        ]

    def completed_from(self, copy: "Manifest", names: list[str]) -> "Manifest":
        """With what a `copy` of it has, and an upload that was lost did not bring.

        `names` are the files in the directory.
        """
        newer = copy if len(copy.earlier_plans) > len(self.earlier_plans) else self
        by_cycle = {one.cycle: one for one in self.snapshots}
        for one in copy.snapshots:
            own = by_cycle.get(one.cycle)
            if one.file in names and not (own and own.ends_cycle and own.file in names):
                by_cycle[one.cycle] = one
        ordered = [by_cycle[cycle] for cycle in sorted(by_cycle) if cycle <= newer.num_cycles]
        kept = [one for one in ordered if one.ends_cycle or one is ordered[-1]]
        return dataclasses.replace(newer, snapshots=kept)

    def file_name(self, cycle: int, weights_only: bool) -> str:
        # With these identities in it, a name is never that of a file that is already there.
        suffix = "weights.h5" if weights_only else "keras"
        return f"snapshot-{cycle:02d}-{self.run_id}-{self.writer}.{suffix}"

    def owns(self, name: str) -> bool:
        """Whether this run wrote the file `name`, whole or in part, listed or not."""
        match = FILE_NAME.fullmatch(name.removeprefix(".partial-"))
        return match is not None and match["run_id"] == self.run_id

    def dumps(self) -> bytes:
        leading = {"format": FORMAT, "run_id": None, "snapshots": None}  # What people look for.
        fields = {**leading, **plain_data.fields_of(self)}
        text = json.dumps(fields, indent=1, allow_nan=False, default=plain_data.fields_of).encode()
        if len(text) > MAX_BYTES:
            raise ValueError(f"The manifest would pass {MAX_BYTES:,} bytes. Log fewer metrics.")
        return text

    @classmethod
    def loads(cls, text: bytes, source: str) -> Self:
        """Parse a manifest. `source` is its path, for messages."""
        try:
            if len(text) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            fields = plain_data.parse(text, MAX_DEPTH)
            version = plain_data.convert(int, fields.pop("format"), "format")
            if version < 1:
                raise ValueError(f"there is no format {version}")
            if version <= FORMAT:
                manifest: Self = plain_data.convert(cls, fields, "the manifest")
                manifest._check()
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
        if not self.plan.snapshot_steps:
            raise ValueError("its plan has no step")
        cycles = [0, *(snapshot.cycle for snapshot in self.snapshots), self.num_cycles + 1]
        if any(earlier >= later for earlier, later in itertools.pairwise(cycles)):
            raise ValueError("its snapshots are not those of its plan, once each and in order")
        if len({snapshot.file for snapshot in self.snapshots}) < len(self.snapshots):
            raise ValueError("it lists a file twice")
        if self.signature is not None:
            check_kinds([output.kind for output in Signature.from_json(self.signature).outputs])
        for settings in (self.settings, *(one.settings for one in self.snapshots)):
            list(map(json.loads, (settings or {}).values()))
        for argument in self.objectives.values():
            nests.from_json(argument, lambda leaf: leaf["name"])
