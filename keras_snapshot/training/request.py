"""The arguments of `SnapshotCheckpoint`, checked."""

import dataclasses
from typing import Any

from keras_snapshot.ground import arguments
from keras_snapshot.ground.output_kinds import check_kinds
from keras_snapshot.training import restarts


@dataclasses.dataclass
class Request:
    """What the user asked for."""

    num_snapshots: int | None
    overwrite: bool
    save_weights_only: bool
    save_at_steps: Any
    output_kinds: Any
    reinitialize: Any
    first_cycle: float | None

    def __post_init__(self) -> None:
        check_kinds(self.output_kinds)
        if self.reinitialize is not None:
            self.reinitialize = restarts.checked_choice(self.reinitialize)
        if self.first_cycle is not None:
            self.first_cycle = arguments.non_negative("first_cycle", self.first_cycle)
            if not 0 < self.first_cycle < 1 or self.num_snapshots == 1:
                raise ValueError(
                    "`first_cycle` is the share of the run that the first of several cycles takes, "
                    f"between 0 and 1. Received: {self.first_cycle}."
                )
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
