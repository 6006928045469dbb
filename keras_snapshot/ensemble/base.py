"""What an ensemble and a cascade have in common."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras

from keras_snapshot.compat import files, layer_utils, origins, trainer_utils
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.compat.private import patched
from keras_snapshot.ensemble import combining, saving, ties
from keras_snapshot.ensemble.core import EnsembleCore
from keras_snapshot.ensemble.saving import SavesMembers
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.utils import lora, model_files, objectives
from keras_snapshot.utils.objectives import LossUnavailableError


def _as_newest_member(name: str) -> property:
    return property(lambda self: getattr(self.members[-1], name), doc=f"The members' `{name}`.")


class MemberModel(SavesMembers):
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
        core = EnsembleCore(members, member_weights, views, output_kinds)
        super().__init__(**kwargs)
        self.core, self.members, self.views = core, list(core.members), list(core.views)
        self.built = all(model.built for model in core.members)
        self._compile_as(core.members[-1])
        if not self.compiled:
            core.set_loss(None)

    @property
    def member_weights(self) -> tuple[float, ...]:
        return self.core.shares

    @property
    def temperature(self) -> float | dict[str, float]:
        known = self.core.signature
        each = {one.name: self.core.temperature_of(one) for one in (known.outputs if known else [])}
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
        return copy.deepcopy(self.core.run)

    def _predict_step(self, *args: Any) -> Any:
        if not origins.overrides(self, "predict_step"):
            return super()._predict_step(*args)
        return trainer_utils.as_step(self, "predict_step", self._own_prediction, *args)

    def test_step(self, *args: Any) -> Any:
        def own_step(data: Any) -> Any:
            if self._is_called_by("test_step", data):
                return _run_members_step(self.core.newest, self, "test_step", data)[0]
            if not objectives.has_loss(self):
                raise ValueError(
                    "The members' `test_step` never calls the model, so it cannot score their "
                    "mean. Call `compile` on the ensemble with a loss."
                )
            return trainer_utils.run_step(self, "test_step", data, keras.Model.test_step)

        if not origins.overrides(self, "test_step"):
            return super().test_step(*args)
        return trainer_utils.as_step(self, "test_step", own_step, *args)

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
        with _redirected(member, self), trainer_utils.with_penalties(member, penalties):
            return trainer_utils.compute_loss(member, x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not origins.overrides(self, "compute_metrics"):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        with _redirected(self.core.newest, self):
            return self.core.newest.compute_metrics(x, y, y_pred, sample_weight)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *trainer_utils.own_metrics(self.core.newest)]

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return self.members[-1].compute_output_spec(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.members[-1].compute_output_shape(input_shape)

    @property
    def losses(self) -> list[Any]:
        """The mean of the members' penalties, so that the loss compares with one member's."""
        return trainer_utils.collected_losses(self) or [
            loss * share
            for member, share in zip(self.members, self.member_weights, strict=True)
            if share
            for loss in member.losses
        ]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As for any model. Outputs of unknown kind take theirs from the loss."""
        super().compile(*args, **kwargs)
        self.core.set_loss(self.loss)

    def _compile_as(self, model: keras.Model) -> None:
        """Take the loss and the metrics of `model`, if it is compiled."""
        if found := objectives.of_model(model):
            self.compile(optimizer=None, **objectives.with_fresh_metrics(found))

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As for any model, once it has been compiled with an optimizer."""
        if self.compiled and self.optimizer is None:
            raise ValueError("The ensemble has no optimizer. To train it, `compile` it with one.")
        return super().fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As for any model."""
        if self.core.loss_problem and not self.compiled:
            raise ValueError(self.core.loss_problem)
        return super().evaluate(*args, **kwargs)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As for any model. Members that came from files have the files' names."""
        with contextlib.ExitStack() as stack:
            for member, name in zip(self.members, self.core.names or (), strict=False):
                stack.enter_context(patched(member, name=name))
            super().summary(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        known = self.core.signature
        return {
            "name": self.name,
            "members": saving.members_to_config(list(self.members), known and known.inputs),
            "member_weights": list(self.member_weights),
            "views": keras.saving.serialize_keras_object(list(self.views)),
            "output_kinds": self.core.output_kinds,
            "signature": known and known.to_json(),
            "temperatures": dict(self.core.temperatures),
            "run": self.run,
            "names": self.core.names,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        described, known = config.pop("members"), config.pop("signature")
        facts = config.pop("run"), config.pop("names", None), dict(config.pop("temperatures"))
        config["views"] = keras.saving.deserialize_keras_object(config["views"])
        inputs = known and Signature.from_json(known).inputs
        model = cls(saving.members_from_config(described, inputs), **config)
        model.core.run, model.core.names, model.core.temperatures = facts
        model.core.restore_signature(known)
        model.core.member_settings = described.get("settings")
        model.built = False  # So that Keras calls `build_from_config`, once it has built layers.
        return model

    def get_build_config(self) -> dict[str, Any]:
        return {"inputs": "in the signature"}

    def build_from_config(self, config: dict[str, Any]) -> None:
        core = self.core
        own, core.member_settings = core.member_settings, None
        saving.build_members(core.members, own, core.signature and core.signature.inputs)
        for member in core.members:
            lora.keep_factors_once(member)
        if model_files.is_large(self):
            files.load_from_disk()
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        ties.save_overlapping(self.core.members, store)

    def load_own_variables(self, store: Any) -> None:
        ties.load_overlapping(self.core.members, store)

    def get_compile_config(self) -> dict[str, Any]:
        return objectives.to_json(objectives.of_model(self))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self._compile_from_json(config, fallback=None)

    def _compile_from_json(self, data: dict[str, Any], fallback: Any) -> None:
        """Where Keras cannot rebuild a loss or a metric, that of the model `fallback` serves."""
        known = self.core.signature
        several_outputs = known is None or len(known.outputs) > 1
        try:
            self.compile(optimizer=None, **objectives.from_json(data, fallback, several_outputs))
        except LossUnavailableError as error:
            self.core.loss_problem = str(error)

    def _owner_of_loss(self) -> keras.Model:
        """The model whose `compute_loss` counts."""
        return self.core.newest

    def _is_called_by(self, step: str, data: Any) -> bool:
        """Whether the members' own `step` calls the model, and not just its layers."""
        if step not in self.core.cache:
            with stateless_scope([self], {}, self.metrics_variables):
                self.core.cache[step] = _run_members_step(self.core.newest, self, step, data)[1]
        return bool(self.core.cache[step])

    def _own_prediction(self, data: Any) -> Any:
        """What the members' own `predict_step` makes of the ensemble.

        For classes it runs around the ensemble, so that it gets the tuned probabilities. Otherwise
        each member runs it, and the results are averaged.
        """
        if self._is_called_by("predict_step", data):
            assert self.core.signature is not None
            if any(output.has_classes for output in self.core.signature.outputs):
                return _run_members_step(self.core.newest, self, "predict_step", data)[0]
        each = [self.core.member_prediction(index, data) for index in self.core.active]
        return combining.plain_mean(each, self.core.active_shares)

    def _symbolic_call(self) -> tuple[Any, Any]:
        """The ensemble's symbolic inputs and outputs, to build a larger model from."""
        graph = layer_utils.graph_of(self.members[-1])
        if graph is None:
            return super().input, super().output
        self.core.symbolic_call = self.core.symbolic_call or (graph.input, self(graph.input))
        return self.core.symbolic_call


@contextlib.contextmanager
def _redirected(
    member: keras.Model, ensemble: keras.Model, call: Callable[..., Any] | None = None
) -> Iterator[list[None]]:
    """A scope in which a method of the members' own class, such as `test_step`, serves `ensemble`.

    In it, calling `member` calls the ensemble, and its loss and metrics are the ensemble's. It
    gives a list with an entry for each such call.
    """
    own, calls = member.call, list[None]()

    @functools.wraps(own)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        with patched(member, call=own):
            inputs = [*args, *kwargs.values()][0]
            return (call or ensemble.call)(inputs, kwargs.get("training"), kwargs.get("mask"))

    with trainer_utils.compiled_as(member, ensemble), patched(member, call=redirected):
        yield calls


def _run_members_step(
    member: keras.Model, ensemble: keras.Model, name: str, data: Any
) -> tuple[Any, bool]:
    """The result of the member's step around the ensemble, and whether it called that at all."""
    own = set(map(id, member.variables))
    others = [variable for variable in ensemble.variables if id(variable) not in own]
    call, take_back = trainer_utils.with_variables(others, ensemble.call)
    with _redirected(member, ensemble, call) as calls:
        result = trainer_utils.run_step(member, name, data)
    take_back()
    return result, bool(calls)
