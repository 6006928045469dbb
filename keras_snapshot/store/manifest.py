"""The contents of `manifest.json`, format 1. See `docs/store.md`."""

import dataclasses
import json
import re
import uuid
from typing import Any, Self

FORMAT = 1

_FILE_NAME = re.compile(r"snapshot-\d+-[0-9a-f]+\.(keras|weights\.h5)")


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where a run began and where it saves. Two fits of one run have equal plans."""

    first_epoch: int  # Counted from 0, as `initial_epoch` is.
    first_batch: int  # The batches that the optimizer had seen before the run.
    snapshot_steps: list[int]  # Values of `optimizer.iterations`.
    schedules: list[Any]  # For each optimizer, its schedule's class and config.
    reinitialize: str | int | list[str] | None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One saved model."""

    cycle: int  # Counted from 1.
    step: int
    epoch: int  # Counted from 1, as Keras prints it.
    file: str
    sha256: str
    metrics: dict[str, float | None]

    def __post_init__(self) -> None:
        # The name is later opened and deleted, so it must not lead out of the directory.
        if not _FILE_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not the name of a snapshot file")

    @property
    def weights_only(self) -> bool:
        return self.file.endswith(".weights.h5")


@dataclasses.dataclass
class Manifest:
    """One run. `signature` and `architecture` are filled in once the model has taken a step."""

    plan: Plan
    objectives: dict[str, Any]
    seed: int  # Of the weights that restarts draw.
    signature: dict[str, Any] | None = None
    architecture: list[dict[str, Any]] | None = None
    snapshots: list[Snapshot] = dataclasses.field(default_factory=list)
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])

    def file_name(self, cycle: int, weights_only: bool) -> str:
        # With the run's identity in it, a name is never that of someone else's file.
        return f"snapshot-{cycle:02d}-{self.run_id}.{'weights.h5' if weights_only else 'keras'}"

    def owns(self, name: str) -> bool:
        """Whether this run wrote the file `name`, listed or not."""
        return f"-{self.run_id}." in name and bool(_FILE_NAME.search(name))

    def dumps(self) -> str:
        fields = {**vars(self), "plan": vars(self.plan)}
        fields["snapshots"] = [vars(snapshot) for snapshot in self.snapshots]
        leading = {"format": FORMAT, "run_id": None, "snapshots": None}  # What people look for.
        return json.dumps({**leading, **fields}, indent=1, allow_nan=False)

    @classmethod
    def loads(cls, text: bytes, source: str) -> Self:
        """Parse a manifest. `source` is its path, for messages."""
        try:
            fields = json.loads(text)
            version = fields.pop("format")
            if version <= FORMAT:
                snapshots = [Snapshot(**snapshot) for snapshot in fields.pop("snapshots")]
                return cls(plan=Plan(**fields.pop("plan")), snapshots=snapshots, **fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"{source} is damaged, or is not the manifest of a snapshot run ({error!r}). "
                "Restore it from a copy, or use another directory."
            ) from error
        raise ValueError(
            f"{source} has format {version}, and this release reads formats up to {FORMAT}. "
            "Upgrade keras-snapshot."
        )
