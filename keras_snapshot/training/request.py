"""The arguments of `SnapshotCheckpoint`, checked."""

import dataclasses
from typing import Any

from keras_snapshot.ground import arguments
from keras_snapshot.ground.output_kinds import check_kinds


@dataclasses.dataclass
class Request:
    """What the user asked for."""

    num_snapshots: int | None
    overwrite: bool
    save_weights_only: bool
    save_at_steps: Any
    output_kinds: Any

    def __post_init__(self) -> None:
        check_kinds(self.output_kinds)
        if self.num_snapshots is not None:
            self.num_snapshots = arguments.whole_number(
                "num_snapshots", self.num_snapshots, maximum=arguments.MAX_SNAPSHOTS
            )
        if self.save_at_steps is not None:
            entries = arguments.sequence("save_at_steps", self.save_at_steps)
            steps = sorted(arguments.whole_number("save_at_steps", entry) for entry in entries)
            if len(set(steps)) < len(steps):
                raise ValueError(f"`save_at_steps` must name each step once. Received: {steps}.")
            if self.num_snapshots not in (None, len(steps)):
                raise ValueError(
                    f"num_snapshots={self.num_snapshots}, but `save_at_steps` names {len(steps)} "
                    "steps. Leave num_snapshots out."
                )
            self.save_at_steps = steps
