"""Checking that models can be members of one ensemble, and running them side by side."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import arguments, internals, signature

# For each output in flattened order, an array of shape `(members, samples, ...)` and its mask.
Stacks = list[tuple[Any, Any]]


def checked_members(members: Any, kinds_stated: bool) -> list[keras.Model]:
    """Return `members` as a list of models that take and give the same things."""
    if isinstance(members, keras.Model) or not arguments.is_sequence(members):
        raise ValueError(
            f"`members` must be a list of Keras models. Received: {members!r}. For a run "
            "directory, use SnapshotEnsemble.from_directory."
        )
    models = arguments.sequence("members", members)
    for index, model in enumerate(models):
        if not isinstance(model, keras.Model):
            raise ValueError(f"Member {index} must be a Keras model. Received: {model!r}.")
    graphs = [(index, model) for index, model in enumerate(models) if signature.is_graph(model)]
    for (index, model), (other_index, other) in itertools.pairwise(graphs):
        if found := _mismatch(model, other, kinds_stated):
            raise ValueError(
                f"Members must have the same inputs and outputs, but members {index} and "
                f"{other_index} have {found}."
            )
    return models


def checked_shares(member_weights: Any, count: int) -> list[float]:
    """Return `member_weights` scaled to sum to 1."""
    if member_weights is None:
        return [1 / count] * count
    if keras.ops.is_tensor(member_weights):
        member_weights = keras.ops.convert_to_numpy(member_weights)
    entries = arguments.sequence("member_weights", member_weights)
    weights = [arguments.non_negative("member_weights", entry) for entry in entries]
    if len(weights) != count or not any(weights):
        raise ValueError(
            f"`member_weights` must have a number for each of the {count} members, not all of them "
            f"zero. Received: {weights}."
        )
    total = sum(weights)
    return [weight / total for weight in weights]


def checked_views(views: Any, count: int) -> list[keras.Layer | None]:
    """Return `views` with an entry for each member."""
    entries = [None] * count if views is None else views
    if (
        not isinstance(entries, list | tuple)
        or len(entries) != count
        or not all(view is None or isinstance(view, keras.Layer) for view in entries)
    ):
        raise ValueError(
            f"`views` must be a list with a Keras layer, or None, for each of the {count} members, "
            f"such as ImageView.spread({count}). Received: {views!r}."
        )
    return list(entries)


def run_member(
    member: keras.Model,
    view: keras.Layer | None,
    inputs: Any,
    training: bool | None,
    mask: Any = None,
) -> Any:
    """A member's outputs for its view of `inputs`, lined up with `inputs` themselves."""
    options = internals.call_arguments(member, training, mask)
    outputs = member(inputs if view is None else view(inputs), **options)
    if view is None:
        return outputs

    def lined_up(output: Any) -> Any:
        if len(output.shape) < 3:
            return output
        if not hasattr(view, "undo"):
            raise ValueError(
                f"An output of shape {tuple(output.shape)} has spatial axes, which the view "
                f"'{view.name}' may have moved. Give the view an `undo(output, inputs)` method."
            )
        return view.undo(output, inputs)

    return keras.tree.map_structure(lined_up, outputs)


class MemberPredictor:
    """Runs every member in one pass over the data.

    This is not itself a Keras object, so an ensemble that holds one does not save it.
    """

    def __init__(self, ensemble: keras.Model) -> None:
        self._model = SideBySide(ensemble, list(ensemble.members), list(ensemble.views))

    def predict(self, x: Any, **options: Any) -> Any:
        outputs = self._model.predict(x, **options)["outputs"]
        return keras.tree.map_structure(lambda output: np.moveaxis(output, 1, 0), outputs)

    def on_batch(self, inputs: Any) -> Stacks:
        return self._model.stacks(inputs)


class SideBySide(keras.Model):
    """Members whose outputs are stacked and not combined. It is compiled as `ensemble` is."""

    def __init__(self, ensemble: keras.Model, members: list[keras.Model], views: list[Any]) -> None:
        super().__init__(name="members", autocast=False)
        internals.pass_inputs_through(self)
        self.members, self.views = members, views
        self._masks = _Masks()
        self.built = True
        self.run_eagerly, self.jit_compile = ensemble.run_eagerly, ensemble.jit_compile

    def results(self, inputs: Any) -> list[Any]:
        pairs = zip(self.members, self.views, strict=True)
        return [run_member(*pair, inputs, training=False) for pair in pairs]

    def call(self, inputs: Any) -> dict[str, Any]:
        results = self.results(inputs)
        return {
            "outputs": keras.tree.map_structure(lambda *own: keras.ops.stack(own, 1), *results),
            **self._masks(keras.tree.flatten(results[-1])),
        }

    def stacks(self, inputs: Any) -> Stacks:
        answer = self.predict_on_batch(inputs)
        return [
            (np.moveaxis(output, 1, 0), answer.get(f"mask_{index}"))
            for index, output in enumerate(keras.tree.flatten(answer["outputs"]))
        ]


class _Masks(keras.layers.Layer):
    """Makes outputs of the masks that Keras keeps behind a list of tensors."""

    def __init__(self) -> None:
        super().__init__(autocast=False, name="masks")
        self.built = True

    def call(self, tensors: list[Any], mask: Any = None) -> dict[str, Any]:
        return {f"mask_{index}": one for index, one in enumerate(mask or []) if one is not None}

    def compute_mask(self, tensors: list[Any], mask: Any = None) -> None:
        return None


def _mismatch(one: keras.Model, other: keras.Model, kinds_stated: bool) -> str | None:
    for side in ("input", "output"):
        first, second = (
            keras.tree.map_structure(lambda tensor: str(tensor.shape[1:]), _unwrapped(model, side))
            for model in (one, other)
        )
        if first != second:
            return f"the {side} shapes {first} and {second}"
    signatures = [signature.Signature.of_graph(model) for model in (one, other)]
    for parts in (
        [keras.tree.flatten(s.inputs) for s in signatures],
        [s.outputs for s in signatures],
    ):
        first, second = ([part.name for part in own] for own in parts)
        if first != second and set(first) == set(second):
            return f"the orders {first} and {second}"
    first, second = ([output.kind for output in own.outputs] for own in signatures)
    if first != second and not kinds_stated:
        return f"the final activations {first} and {second}. If they are alike, pass `output_kinds`"
    return None


def _unwrapped(model: keras.Model, side: str) -> Any:
    tensors = keras.tree.lists_to_tuples(getattr(internals.graph_of(model), side))
    return tensors[0] if isinstance(tensors, tuple) and len(tensors) == 1 else tensors
