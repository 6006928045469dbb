"""Checking that models can be members of one ensemble."""

import itertools
from typing import Any

import keras

from keras_snapshot.ground import arguments, internals, pipelines, signature


def checked_members(members: Any, kinds_stated: bool) -> list[keras.Model]:
    """Return `members` as a list of models that take and give the same things."""
    arguments.refuse_keras_2("members", members)
    if isinstance(members, keras.Model) or not arguments.is_sequence(members):
        raise ValueError(
            f"`members` must be a list of Keras models. Received: {members!r}. For a run "
            "directory, use SnapshotEnsemble.from_directory, and for files, from_files."
        )
    models = arguments.sequence("members", members)
    for index, model in enumerate(models):
        arguments.refuse_keras_2(f"members[{index}]", model)
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"Member {index} must be a Keras model. Received: {model!r}. For files, use "
                "SnapshotEnsemble.from_files."
            )
    models = list(map(pipelines.self_contained, models))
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
