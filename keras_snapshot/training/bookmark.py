"""Which run a backup, or an interrupted optimizer, belongs to, and where in it that stands."""

import dataclasses

import keras

_ATTRIBUTE = "_snapshot_bookmark"


@dataclasses.dataclass
class Bookmark:
    """A place in a run. Under loss scaling the optimizer's count does not tell it."""

    run_id: str
    directory: str
    epoch: int
    executions: int  # Those of `epoch` that have run.
    is_interrupted: bool = True  # If not, its `fit` returned, with snapshots still to come.


def of_optimizer(optimizer: keras.Optimizer) -> Bookmark | None:
    """The bookmark of a `fit` that did not finish its run."""
    return vars(optimizer).get(_ATTRIBUTE)  # type: ignore[no-any-return]


def put_on(optimizer: keras.Optimizer, bookmark: Bookmark | None) -> None:
    vars(optimizer)[_ATTRIBUTE] = bookmark
