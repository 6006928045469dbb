"""Which run a backup, or an interrupted optimizer, belongs to, and where in it that stands."""

import dataclasses
from typing import Any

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
    is_reloaded: bool = False  # Whether a file has been loaded over the model since.


def of_optimizer(optimizer: keras.Optimizer) -> Bookmark | None:
    """The bookmark of a `fit` that did not finish its run."""
    return vars(optimizer).get(_ATTRIBUTE)  # type: ignore[no-any-return]


def put_on(optimizer: keras.Optimizer, bookmark: Bookmark | None) -> None:
    def load_own_variables(store: Any) -> None:
        if (own := of_optimizer(optimizer)) is not None:
            own.is_reloaded = True
        type(optimizer).load_own_variables(optimizer, store)

    vars(optimizer).update({_ATTRIBUTE: bookmark, "load_own_variables": load_own_variables})
    if bookmark is None:
        del vars(optimizer)["load_own_variables"]
