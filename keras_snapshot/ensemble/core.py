"""An ensemble's members and all that it knows of them, apart from its being a Keras model."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, private, trainer_utils
from keras_snapshot.ensemble import combining, weight_sharing
from keras_snapshot.ensemble.execution import Runner, lined_up
from keras_snapshot.ensemble.weight_sharing import PreparedMembers
from keras_snapshot.ensemble.wrappers import MemberPredictor
from keras_snapshot.scoring.labels import IgnoredLabels
from keras_snapshot.scoring.signature import (
    Activations,
    Output,
    Signature,
    check_kinds,
    traced_activations,
)
from keras_snapshot.utils import arguments, comparing, image_tasks, input_specs, text, trials
from keras_snapshot.utils.settings import Settings


class EnsembleCore:
    """What the rest of the package uses of an ensemble or a cascade, as `model.core`.

    It is no Keras object, so Keras neither tracks nor saves what it holds.

    Attributes:
        members, shares, views: An entry for each member, oldest first.
        names: What the members' files call them, if they came from files.
        signature: The inputs and outputs. Subclassed members show them only in a call.
        temperatures: By output name.
        run: The plan and the records of the members' run, if they are of one.
        loss: What the model is compiled with.
        loss_problem: Why it is not compiled, if its run's loss could not be rebuilt.
        execution: How to run the members in inference.
        cache: What is made when first needed, until the model is compiled again.
    """

    def __init__(self, members: Any, member_weights: Any, views: Any, output_kinds: Any) -> None:
        private.check("models")
        models = checked_members(members, kinds_stated=output_kinds is not None)
        if not isinstance(members, PreparedMembers):
            models = [
                weight_sharing.share_layers(one, models[-1], are_loaded=False) for one in models
            ]
        self.members = models
        self.shares = tuple(checked_shares(member_weights, len(models)))
        self.views = checked_views(views, len(models))
        self.output_kinds = check_kinds(output_kinds)
        self.active = [index for index, share in enumerate(self.shares) if share]  # Those that run.
        self.active_shares = [self.shares[index] for index in self.active]
        self.names: list[str] | None = None
        self.signature: Signature | None = None
        self.temperatures: dict[str, float] = {}
        self.run: dict[str, Any] | None = None
        self.loss: Any = None
        self.loss_problem: str | None = None
        self.execution = "auto"
        self.cache: dict[Any, Any] = {}
        self.symbolic_call: tuple[Any, Any] | None = None
        self.member_settings: list[Settings] | None = None  # From a config, until it is built.
        self._activations: Activations | None = None
        if any(map(trials.may_be_random, models)):
            weight_sharing.programs_of(models)  # So that the trials are over before the first call.
        if models[-1].built and not layer_utils.is_graph(models[-1]):
            # The rest shows at the first call, but tracing inside that is not safe.
            inputs = input_specs.guessed_inputs(models[-1])
            self._activations = traced_activations(models[-1], inputs)

    @property
    def newest(self) -> keras.Model:
        """The newest of the members that run."""
        return self.members[self.active[-1]]

    @property
    def layers(self) -> list[keras.Layer]:
        return [*self.members, *(view for view in self.views if view is not None)]

    def tokenized(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """These three as a call takes them, if the members are tasks that tokenize raw text."""
        return text.tokenized(self.members[-1], x, y, sample_weight)

    def temperature_of(self, output: Output) -> float:
        return self.temperatures.get(output.name, 1.0)

    def set_temperature(self, temperature: Any) -> None:
        """Take a user's `temperature` argument: one for each output with classes, or a dict."""
        names = [
            one.name
            for one in (self.signature.outputs if self.signature else ())
            if one.has_classes
        ]
        given = (
            temperature
            if isinstance(temperature, Mapping)
            else dict.fromkeys(names or [""], temperature)
        )
        each = {name: arguments.non_negative("temperature", one) for name, one in given.items()}
        self.temperatures = {name: one for name, one in each.items() if one != 1}
        if not (all(each.values()) and set(self.temperatures) <= set(names)):
            raise ValueError(
                f"`temperature` must be above 0, and is for the outputs with classes: {names}. "
                f"Received: {temperature!r}."
            )

    def set_loss(self, loss: Any) -> None:
        """Outputs of unknown kind take theirs from `loss`."""
        self.loss, newest = loss, self.members[-1]
        self.cache.clear()
        if known := self.signature or (layer_utils.is_graph(newest) and Signature.of_graph(newest)):
            self._adopt(known)

    def restore_signature(self, data: dict[str, Any] | None) -> None:
        """Take the signature that a run or a saved model has recorded."""
        if data:
            stored, newest = Signature.from_json(data), self.members[-1]
            # A task's own preprocessing has been put before the inputs that its run recorded.
            found = Signature.of_graph(newest) if layer_utils.is_graph(newest) else stored
            pairs = zip(stored.outputs, found.outputs, strict=True)
            outputs = [dataclasses.replace(one, shape=own.shape) for one, own in pairs]
            self._adopt(Signature(found.inputs, outputs))

    def take_over(self, other: "EnsembleCore", indices: Sequence[int]) -> None:
        """Take what `other` knows of its members at `indices`, which are this one's."""
        self._activations, self.loss_problem = other._activations, other.loss_problem
        self.temperatures = dict(other.temperatures)
        self.names = other.names and [other.names[index] for index in indices]
        if other.run:
            self.run = {**other.run, "snapshots": [other.run["snapshots"][i] for i in indices]}
        self.restore_signature(other.signature.to_json() if other.signature else None)

    def signature_for(self, inputs: Any) -> Signature:
        """The signature. If that is not known yet, the members are called on `inputs`."""
        if self.signature is None:
            tensors = input_specs.map_inputs(keras.ops.convert_to_tensor, inputs)
            return self.signature_of_call(tensors, self.results(tensors)[-1])
        return self.signature

    def signature_of_call(self, inputs: Any, result: Any) -> Signature:
        """The signature, given the `result` of a member's call."""
        return self.signature or self._adopt(
            Signature.of_call(inputs, result).with_activations(self._activations)
        )

    def signature_to_export(self, input_signature: list[Any] | None = None) -> Signature:
        if self.signature:
            return self.signature
        if input_signature:
            inputs = input_specs.describe_inputs(input_signature[0])
        elif (inputs := input_specs.guessed_inputs(self.members[-1])) is None:
            raise ValueError("The members' inputs are unknown. Call the ensemble on data first.")
        return self.signature_for(input_specs.example(inputs))

    def ignored_labels(self, index: int) -> IgnoredLabels:
        """What tells the labels that the loss of an output leaves out."""
        assert self.signature is not None
        losses = self.signature.losses(self.newest, self.loss)[index]
        return IgnoredLabels(losses, self.signature.outputs[index])

    def runner(self, order: Sequence[int] | None = None, shares_trunk: bool = True) -> Runner:
        """What runs the members in `order`, or else the active ones, in inference."""
        order = tuple(order or self.active)
        runner: Runner | None = self.cache.get((order, shares_trunk))
        if runner is None:
            members, views = ([own[i] for i in order] for own in (self.members, self.views))
            runner = self.cache[order, shares_trunk] = Runner(members, views, shares_trunk)
        return runner

    def predictor(self, model: keras.Model) -> MemberPredictor:
        """What gives the outputs of every member, also of weight 0, compiled as `model` is."""
        predictor: MemberPredictor | None = self.cache.get("predictor")
        if predictor is None:
            results = self.runner(range(len(self.members))).results
            predictor = MemberPredictor(model, lambda one: results(one, None, self.execution))
            self.cache["predictor"] = predictor
        return predictor

    def results(self, inputs: Any, training: Any = False, mask: Any = None) -> list[Any]:
        """The outputs of the active members."""
        if not training:
            return self.runner().results(inputs, mask, self.execution)
        results = []
        for member, view in ((self.members[i], self.views[i]) for i in self.active):
            options = layer_utils.call_arguments(member, training, mask)
            outputs = member(inputs if view is None else view(inputs), **options)
            results.append(lined_up(outputs, view, inputs))
        return results

    def combine(self, inputs: Any, results: list[Any]) -> Any:
        """The ensemble's outputs, from its `results`."""
        if keras.tree.is_nested(results[-1]):
            for result in results[:-1]:
                keras.tree.assert_same_paths(result, results[-1])
        outputs = self.signature_of_call(inputs, results[-1]).outputs
        by_output = zip(*map(keras.tree.flatten, results), strict=True)
        combined = [
            combining.combined(
                list(values), self.active_shares, output, self.temperature_of(output)
            )
            for values, output in zip(by_output, outputs, strict=True)
        ]
        return keras.tree.pack_sequence_as(results[-1], combined)

    def member_prediction(self, index: int, data: Any) -> Any:
        """What one member's `predict_step` gives, through its view."""
        member, view = self.members[index], self.views[index]
        if view is None:
            return trainer_utils.run_step(member, "predict_step", data)
        x, *rest = keras.utils.unpack_x_y_sample_weight(data)
        viewed = keras.utils.pack_x_y_sample_weight(view(x), *rest)
        return lined_up(trainer_utils.run_step(member, "predict_step", viewed), view, x)

    def _adopt(self, found: Signature) -> Signature:
        self.signature = found.with_kinds(self.newest, self.loss, self.output_kinds)
        return self.signature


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
    models = list(map(image_tasks.self_contained, models))
    preprocessors = {id(one := layer_utils.text_preprocessor(model)): one for model in models}
    if len(preprocessors) > 1:
        each = {one and comparing.describe_preprocessor(one) for one in preprocessors.values()}
        if len(each) > 1:
            raise ValueError(
                "The text is tokenized once for all members, but their preprocessors differ. Give "
                "them all the same vocabulary and `sequence_length`."
            )
    graphs = [(index, model) for index, model in enumerate(models) if layer_utils.is_graph(model)]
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
    signatures = [Signature.of_graph(model) for model in (one, other)]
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
    tensors = keras.tree.lists_to_tuples(getattr(layer_utils.graph_of(model), side))
    return tensors[0] if isinstance(tensors, tuple) and len(tensors) == 1 else tensors
