"""Checking that models can be members of one ensemble, and running them side by side."""

from typing import Any

import keras
import numpy as np

from keras_snapshot.ground import arguments, internals, signature


def checked_members(members: Any) -> list[keras.Model]:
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
    shapes = {
        index: _shapes(model) for index, model in enumerate(models) if signature.is_graph(model)
    }
    for index, found in shapes.items():
        last = max(shapes)
        if found != shapes[last]:
            raise ValueError(
                "Members must have the same inputs and outputs, but member "
                f"{index} maps {found[0]} to {found[1]}, and member {last} maps {shapes[last][0]} "
                f"to {shapes[last][1]}."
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


def run_member(member: keras.Model, view: keras.Layer | None, inputs: Any, mask: Any = None) -> Any:
    """A member's outputs for its view of `inputs`, lined up with `inputs` themselves."""
    # Keras passes `training` on by itself, to the layers whose `call` takes it.
    outputs = member(
        inputs if view is None else view(inputs), **internals.mask_argument(member, mask)
    )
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

    def __init__(self, members: list[keras.Model], views: list[Any], run_eagerly: bool) -> None:
        self._model = _SideBySide(members, views)
        self._model.run_eagerly = run_eagerly

    def predict(self, x: Any, **options: Any) -> Any:
        outputs = self._model.predict(x, **options)
        return keras.tree.map_structure(lambda output: np.moveaxis(output, 1, 0), outputs)


class _SideBySide(keras.Model):
    def __init__(self, members: list[keras.Model], views: list[Any]) -> None:
        super().__init__(name="members", autocast=False)
        internals.pass_inputs_through(self)
        self.members, self.views = members, views
        self.built = True

    def call(self, inputs: Any) -> Any:
        outputs = [run_member(*pair, inputs) for pair in zip(self.members, self.views, strict=True)]
        return keras.tree.map_structure(lambda *values: keras.ops.stack(values, axis=1), *outputs)


def _shapes(model: keras.Model) -> tuple[Any, Any]:
    inputs, outputs = (
        [(None, *tensor.shape[1:]) for tensor in side] for side in (model.inputs, model.outputs)
    )
    return inputs, outputs
