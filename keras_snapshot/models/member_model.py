"""What an ensemble and a cascade have in common."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_snapshot.ground import internals, labels, objectives, origins, probabilities, signature
from keras_snapshot.ground.backend import steps
from keras_snapshot.ground.backend.distribution import readable_everywhere
from keras_snapshot.ground.output_kinds import Output, check_kinds
from keras_snapshot.ground.signature import Activations, Signature
from keras_snapshot.models import (
    combining,
    dataflow,
    export,
    member_configs,
    randomness,
    saving,
    stand_in,
    tying,
)
from keras_snapshot.models.members import checked_members, checked_shares, checked_views
from keras_snapshot.models.runner import Runner, lined_up
from keras_snapshot.models.stacking import isolated


def _as_newest_member(name: str) -> property:
    return property(lambda self: getattr(self.members[-1], name), doc=f"The members' `{name}`.")


class MemberModel(saving.SavesMembers):
    """A drop-in for its members, with their inputs, outputs, loss and metrics.

    A subclass says how they are run. See `SnapshotEnsemble` for the arguments.
    """

    input_shape = _as_newest_member("input_shape")
    output_shape = _as_newest_member("output_shape")
    output_names = _as_newest_member("output_names")

    def __init__(
        self,
        members: Sequence[keras.Model],
        *,
        member_weights: Sequence[float] | None = None,
        views: Sequence[keras.Layer | None] | None = None,
        output_kinds: Any = None,
        **kwargs: Any,
    ) -> None:
        models = checked_members(members, kinds_stated=output_kinds is not None)
        if not isinstance(members, tying.AsTheyAre):
            models = [tying.tied_to(model, models[-1]) for model in models]
        super().__init__(autocast=False, **kwargs)
        internals.pass_inputs_through(self)
        self.members = models
        self._shares = tuple(checked_shares(member_weights, len(models)))
        self.views = checked_views(views, len(models))
        self._notes = _Notes(check_kinds(output_kinds))
        self.supports_masking = True
        self.built = all(model.built for model in models)
        if any(map(randomness.may_be_random, models)):
            dataflow.paths_of(models)  # So that the trials are over before the first call.
        newest = models[-1]
        if found := objectives.of_model(newest):
            self.compile(optimizer=None, **objectives.with_fresh_metrics(found))
        if signature.is_graph(newest):
            self._adopt(Signature.of_graph(newest))
        elif newest.built:  # The rest shows at the first call, but tracing inside that is not safe.
            inputs = signature.guessed_inputs(newest)
            self._notes.activations = signature.traced_activations(newest, inputs)

    @property
    def member_weights(self) -> tuple[float, ...]:
        return self._shares

    @property
    def temperature(self) -> float | dict[str, float]:
        known = self._notes.signature
        each = {one.name: self._temperature_of(one) for one in (known.outputs if known else [])}
        return each if len(each) > 1 else next(iter(each.values()), 1.0)

    @property
    def input(self) -> Any:
        return self._symbolic_call()[0]

    @property
    def output(self) -> Any:
        return self._symbolic_call()[1]

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.input))

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self.output))

    @property
    def run(self) -> dict[str, Any] | None:
        """For an ensemble from a directory, its run's plan and its members' records."""
        history: dict[str, Any] | None = json.loads(self._notes.history)
        return history

    def predict_step(self, *args: Any) -> Any:
        if not origins.overrides(self, "predict_step"):
            return readable_everywhere(super().predict_step(*args))
        return readable_everywhere(steps.answer(self, "predict_step", self._own_prediction, *args))

    def test_step(self, *args: Any) -> Any:
        def own_step(data: Any) -> Any:
            if self._is_called_by("test_step", data):
                return stand_in.run_step(self._newest(), self, "test_step", data)[0]
            if not objectives.has_loss(self):
                raise ValueError(
                    "The members' `test_step` never calls the model, so it cannot score their "
                    "mean. Call `compile` on the ensemble with a loss."
                )
            return steps.run(self, "test_step", data, keras.Model.test_step)

        if not origins.overrides(self, "test_step"):
            return super().test_step(*args)
        return steps.answer(self, "test_step", own_step, *args)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if not origins.overrides(member := self._owner_of_loss(), "compute_loss"):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        penalties = self.losses
        with stand_in.standing_in(member, self), internals.with_penalties(member, penalties):
            return internals.compute_loss(member, x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not origins.overrides(self, "compute_metrics"):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        with stand_in.standing_in(self._newest(), self):
            return self._newest().compute_metrics(x, y, y_pred, sample_weight)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *internals.own_metrics(self._newest())]

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return self.members[-1].compute_output_spec(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.members[-1].compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None  # The outputs already have the masks that the members gave them.

    @property
    def losses(self) -> list[Any]:
        """The mean of the members' penalties, so that the loss compares with one member's."""
        return internals.collected_losses(self) or [
            loss * share
            for member, share in zip(self.members, self.member_weights, strict=True)
            if share
            for loss in member.losses
        ]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As for any model. Outputs of unknown kind take theirs from the loss."""
        super().compile(*args, **kwargs)
        if known := self._notes.signature:
            self._adopt(known)
        self._notes.helpers.clear()

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As for any model, once it has been compiled with an optimizer."""
        if self.compiled and self.optimizer is None:
            raise ValueError("The ensemble has no optimizer. To train it, `compile` it with one.")
        return super().fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As for any model."""
        if self._notes.loss_problem and not self.compiled:
            raise ValueError(self._notes.loss_problem)
        return super().evaluate(*args, **kwargs)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: list[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """As for any model, but with the members' input and output names, for any batch size."""
        known = self._signature_to_export(input_signature)
        export.write(self, known, filepath, format, verbose, input_signature, kwargs)

    def get_config(self) -> dict[str, Any]:
        known = self._notes.signature
        return {
            "name": self.name,
            "members": member_configs.to_config(list(self.members), known and known.inputs),
            "member_weights": list(self.member_weights),
            "views": keras.saving.serialize_keras_object(list(self.views)),
            "output_kinds": self._notes.output_kinds,
            "signature": known and known.to_json(),
            "temperatures": dict(self._notes.temperatures),
            "run": self.run,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        known, run = config.pop("signature"), config.pop("run")
        temperatures = config.pop("temperatures")
        config["views"] = keras.saving.deserialize_keras_object(config["views"])
        described = config.pop("members")
        ensemble = cls(member_configs.from_config(described), **config)
        ensemble._notes.described = described
        ensemble.built = False  # So that Keras calls `build_from_config`, once it has built layers.
        ensemble._notes.temperatures = dict(temperatures)
        ensemble._restore(known, run)
        return ensemble

    def get_build_config(self) -> dict[str, Any]:
        return {"inputs": "in the signature"}

    def build_from_config(self, config: dict[str, Any]) -> None:
        known = self._notes.signature
        described, self._notes.described = self._notes.described, {}
        member_configs.build(list(self.members), described, known and known.inputs)
        self.built = True

    def get_compile_config(self) -> dict[str, Any]:
        return objectives.to_json(objectives.of_model(self))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self._compile_from_json(config, fallback=None)

    def _compile_from_json(self, data: dict[str, Any], fallback: Any) -> None:
        known = self._notes.signature
        several_outputs = known is None or len(known.outputs) > 1
        try:
            self.compile(optimizer=None, **objectives.from_json(data, fallback, several_outputs))
        except objectives.LossUnavailableError as error:
            self._notes.loss_problem = str(error)

    def _restore(self, known: dict[str, Any] | None, history: dict[str, Any] | None) -> None:
        self._notes.history = json.dumps(history)
        if known:
            stored, newest = Signature.from_json(known), self.members[-1]
            # A task's own preprocessing has been put before the inputs that its run recorded.
            inputs = Signature.of_graph(newest) if signature.is_graph(newest) else stored
            pairs = zip(stored.outputs, inputs.outputs, strict=True)
            outputs = [dataclasses.replace(one, shape=own.shape) for one, own in pairs]
            self._adopt(Signature(inputs.inputs, outputs))

    def _adopt(self, found: Signature) -> Signature:
        loss = self.loss if self.compiled else None
        self._notes.signature = found.with_kinds(self._newest(), loss, self._notes.output_kinds)
        return self._notes.signature

    def _newest(self) -> keras.Model:
        """The newest of the members that run."""
        return self.members[self._counted()[-1]]

    def _blanks(self, index: int) -> labels.Blanks:
        """What tells the labels that the loss of an output leaves out."""
        known = self._notes.signature
        assert known is not None
        losses = known.losses(self._newest(), self.loss if self.compiled else None)[index]
        return labels.Blanks(losses, known.outputs[index])

    def _owner_of_loss(self) -> keras.Model:
        """The model whose `compute_loss` counts."""
        return self._newest()

    def _is_called_by(self, step: str, data: Any) -> bool:
        """Whether the members' own `step` calls the model, and not just its layers."""
        if step not in self._notes.helpers:
            with isolated([self], {}, self.metrics_variables):
                self._notes.helpers[step] = stand_in.run_step(self._newest(), self, step, data)[1]
        return bool(self._notes.helpers[step])

    def _own_prediction(self, data: Any) -> Any:
        """What the members' own `predict_step` makes of the ensemble.

        For classes it runs around the ensemble, so that it gets the tuned probabilities. Otherwise
        each member runs it, and the results are averaged.
        """
        if self._is_called_by("predict_step", data):
            assert self._notes.signature is not None
            if any(map(probabilities.has_classes, self._notes.signature.outputs)):
                return stand_in.run_step(self._newest(), self, "predict_step", data)[0]
        each = [self._prediction_of(index, data) for index in self._counted()]
        return combining.plain_mean(each, self._counted_shares())

    def _prediction_of(self, index: int, data: Any) -> Any:
        """What one member's `predict_step` gives, through its view."""
        member, view = self.members[index], self.views[index]
        if view is None:
            return steps.run(member, "predict_step", data)
        x, *rest = keras.utils.unpack_x_y_sample_weight(data)
        viewed = keras.utils.pack_x_y_sample_weight(view(x), *rest)
        return lined_up(steps.run(member, "predict_step", viewed), view, x)

    def _outputs_of(self, inputs: Any, result: Any) -> list[Output]:
        """The outputs, which subclassed members show only in the `result` of a call."""
        known = self._notes.signature or self._adopt(
            Signature.of_call(inputs, result).with_activations(self._notes.activations)
        )
        return known.outputs

    def _counted(self) -> list[int]:
        """The indices of the members that run: those whose weight is not 0."""
        return [index for index, share in enumerate(self.member_weights) if share]

    def _counted_shares(self) -> list[float]:
        return [self.member_weights[index] for index in self._counted()]

    def _parts(self) -> list[keras.Layer]:
        return [*self.members, *(view for view in self.views if view is not None)]

    def _runner(self) -> Runner:
        helpers = self._notes.helpers
        runner: Runner = helpers.get("runner") or helpers.setdefault("runner", self._new_runner())
        return runner

    def _new_runner(self) -> Runner:
        raise NotImplementedError

    def _temperature_of(self, output: Output) -> float:
        return self._notes.temperatures.get(output.name, 1.0)

    def _holder(self) -> "MemberModel":
        return self

    def _signature_for(self, inputs: Any) -> Signature:
        """The signature, which subclassed members show only once they are called on `inputs`."""
        if self._notes.signature is None:
            self(signature.map_inputs(keras.ops.convert_to_tensor, inputs))
        assert self._notes.signature is not None
        return self._notes.signature

    def _signature_to_export(self, input_signature: list[Any] | None) -> Signature:
        if self._notes.signature:
            return self._notes.signature
        if input_signature:
            inputs = signature.describe_inputs(input_signature[0])
        elif (inputs := signature.guessed_inputs(self.members[-1])) is None:
            raise ValueError("The members' inputs are unknown. Call the ensemble on data first.")
        return self._signature_for(signature.example(inputs))

    def _symbolic_call(self) -> tuple[Any, Any]:
        """The ensemble's symbolic inputs and outputs, to build a larger model from."""
        graph = internals.graph_of(self.members[-1])
        if graph is None:
            return super().input, super().output
        self._notes.symbolic_call = self._notes.symbolic_call or (graph.input, self(graph.input))
        return self._notes.symbolic_call


@dataclasses.dataclass
class _Notes:
    """What an ensemble knows besides its layers, kept where Keras does not track or save it."""

    output_kinds: Any
    signature: Signature | None = None
    activations: Activations | None = None
    symbolic_call: tuple[Any, Any] | None = None
    temperatures: dict[str, float] = dataclasses.field(default_factory=dict)  # By output name.
    described: dict[str, Any] = dataclasses.field(default_factory=dict)  # Until it is built.
    history: str = "null"
    loss_problem: str | None = None
    helpers: dict[str, Any] = dataclasses.field(default_factory=dict)  # Made when first needed.
