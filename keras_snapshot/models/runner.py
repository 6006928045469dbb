"""Running members for inference: their trunk once, and the rest one by one or stacked."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.backend import execution
from keras_snapshot.models import dataflow
from keras_snapshot.models.dataflow import INPUTS, MASK, Path, Slot, Values
from keras_snapshot.models.stacking import CannotStackError, Stack

EXECUTIONS = ("auto", "stacked", "sequential")


class Runner:
    """Runs `members`, each through its view. It is no Keras object, so it is never saved."""

    def __init__(
        self,
        members: Sequence[keras.Model],
        views: Sequence[keras.Layer | None],
        shares_trunk: bool = True,
    ) -> None:
        self._views = list(views)
        self._has_views = any(view is not None for view in views)
        self._trunk = Path([], {INPUTS: Slot(INPUTS), MASK: Slot(MASK)})
        self._heads = dataflow.paths_of(members)
        if shares_trunk and not self._has_views:
            self._trunk, self._heads = dataflow.split(self._heads)
        self._is_subclassed = any(step.is_whole for step in self._heads[-1].steps)
        self._layers = [layer for member in members for layer in internals.all_layers(member)]
        self._stacked: tuple[list[keras.Variable], Stack | str] | None = None

    def trunk(self, inputs: Any, mask: Any = None) -> Values:
        """What the members' own layers start from."""
        values: Values = self._trunk.run({INPUTS: inputs, MASK: mask})
        return values

    def head(self, index: int, values: Values) -> Any:
        """One member's outputs."""
        outputs = self._heads[index].run(self._viewed(index, values))
        return lined_up(outputs, self._views[index], values.get(INPUTS))

    def results(self, inputs: Any, mask: Any, choice: str, stacks: Any = None) -> list[Any]:
        """Every member's outputs. `stacks` are the stacked weights, if they are at hand."""
        values, places = self.trunk(inputs, mask), range(len(self._heads))
        first = next((one for one in keras.tree.flatten(inputs) if one is not None), None)
        rows = next(iter(getattr(first, "shape", ())), None)
        rows = rows if isinstance(rows, int) else None
        stack = self.stack_for(choice, rows, execution.is_traced(values))
        if stack is None:
            return [self.head(index, values) for index in places]
        if not self._has_views:
            return stack.run(values, [], stacks)
        viewed = [{INPUTS: self._viewed(index, values)[INPUTS]} for index in places]
        results = zip(stack.run(values, viewed, stacks), self._views, strict=True)
        return [lined_up(outputs, view, inputs) for outputs, view in results]

    def stack_for(
        self, choice: str, rows: int | None = None, is_traced: bool = True
    ) -> Stack | None:
        """The `Stack` to run a batch of `rows` with, or `None` to run the members one by one."""
        if choice == "sequential" or len(self._heads) == 1:
            return None
        if choice == "stacked":
            if isinstance(stack := self._stack, Stack):
                return None if stack.is_random else stack
            raise ValueError(f'The members cannot be stacked: {stack}. Use execution="auto".')
        limits = None if self._is_subclassed else execution.stacking_limits(is_traced)
        if limits and isinstance(stack := self._stack, Stack) and stack.wins(rows, limits):
            return stack
        return None

    @property
    def _stack(self) -> Stack | str:
        # `enable_lora` and `quantize` give a member other weights.
        weights = [one for layer in self._layers for one in internals.own_weights(layer)]
        if self._stacked is None or list(map(id, weights)) != list(map(id, self._stacked[0])):
            try:
                self._stacked = weights, Stack(self._heads)
            except CannotStackError as error:
                self._stacked = weights, str(error)
        return self._stacked[1]

    def _viewed(self, index: int, values: Values) -> Values:
        view = self._views[index]
        return values if view is None else {**values, INPUTS: view(values[INPUTS])}


def checked_execution(choice: Any) -> str:
    if choice not in EXECUTIONS:
        raise ValueError(f"`execution` must be one of {EXECUTIONS}. Received: {choice!r}.")
    return str(choice)


def lined_up(outputs: Any, view: keras.Layer | None, inputs: Any) -> Any:
    """A member's outputs for its view of `inputs`, lined up with `inputs` themselves."""

    def undone(output: Any) -> Any:
        if view is None or len(output.shape) < 3:
            return output
        if not hasattr(view, "undo"):
            raise ValueError(
                f"An output of shape {tuple(output.shape)} has spatial axes, which the view "
                f"'{view.name}' may have moved. Give the view an `undo(output, inputs)` method."
            )
        return view.undo(output, inputs)

    return outputs if view is None else keras.tree.map_structure(undone, outputs)
