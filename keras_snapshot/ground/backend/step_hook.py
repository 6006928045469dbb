"""Running code inside a model's own training step, between its loss and its update."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras

from keras_snapshot.ground import internals
from keras_snapshot.ground.backend import failed_step
from keras_snapshot.ground.backend.loss_taps import LossTaps, LossTerm


class Observer(Protocol):
    """What runs in the step, in this order. All but `epoch_logs` may be traced."""

    variables: list[keras.Variable]

    def summarize(self, terms: list[LossTerm]) -> Any:
        """Reduce the terms of the loss to a nest of tensors. This changes no variable."""

    def before_update(self, summary: Any) -> None:
        """This may change the optimizer's variables."""

    def after_update(self, summary: Any) -> dict[str, Any]:
        """This may change `variables`. It returns what to add to the batch's logs."""

    def epoch_logs(self) -> dict[str, float]:
        """What stands for those logs at the end of an epoch."""


class UnmeasuredError(ValueError):
    """A step needed per-sample losses and got none."""


def unmeasurable(cause: str) -> ValueError:
    return ValueError(
        f"LossVariation cannot measure this model: {cause}. It needs a `train_step` that computes "
        "the loss given to `compile` once, through `self.compute_loss` (on JAX, in a method "
        "`compute_loss_and_updates` that the step differentiates). Or leave the callback out, and "
        "call `RolloffSGD.observe_losses` in your own step."
    )


class StepHook:
    """Has `observer` take part in each step that is traced before `changes` is closed."""

    def __init__(
        self, model: keras.Model, observer: Observer, changes: contextlib.ExitStack
    ) -> None:
        self.has_run = False
        self._model = model
        self._observer = observer
        self._taps = LossTaps(model, changes)
        self._train_step = model.train_step
        self._results_or_logs = model._get_metrics_result_or_logs
        self._log_names: list[str] = []
        step: Callable[..., Any] = self._stateful_step
        if keras.backend.backend() == "jax":
            step = self._stateless_step
            changes.enter_context(_threaded_through_steps(model, observer.variables))
        changes.enter_context(
            internals.shadowed(model, train_step=step, _get_metrics_result_or_logs=self._epoch_logs)
        )

    def _stateful_step(self, data: Any) -> Any:
        summaries: list[Any] = []

        def listener(terms: list[LossTerm]) -> None:
            self._summarize(terms, summaries)
            self._observer.before_update(summaries[0])

        logs = self._run(listener, data)
        return self._with_own_logs(logs, summaries)

    def _stateless_step(self, state: Any, data: Any) -> Any:
        model, optimizer = self._model, self._model.optimizer
        differentiated, apply = model.compute_loss_and_updates, optimizer.stateless_apply
        inside: list[Any] = []  # These tensors are void once the differentiation is over.
        outside: list[Any] = []

        def loss_and_updates(*arguments: Any, **options: Any) -> Any:
            result = differentiated(*arguments, **options)
            if not (isinstance(result, tuple) and len(result) == 2):
                return result
            return result[0], _carrier()(result[1], inside, outside)

        def observe_and_apply(optimizer_variables: Any, *arguments: Any, **options: Any) -> Any:
            values = optimizer_variables
            if outside:
                _, values = statelessly(
                    lambda: self._observer.before_update(outside[0]), optimizer.variables, values
                )
            return apply(values, *arguments, **options)

        try:
            with (
                internals.shadowed(model, compute_loss_and_updates=loss_and_updates),
                internals.shadowed(optimizer, stateless_apply=observe_and_apply),
            ):
                logs, state = self._run(lambda terms: self._summarize(terms, inside), state, data)
            logs, values = statelessly(
                lambda: self._with_own_logs(logs, outside),
                optimizer.variables + model.metrics_variables,
                [*state[2], *state[3]],
            )
        except Exception:
            failed_step.keep_weights()
            raise
        return logs, (*state[:3], values[len(state[2]) :])

    def _run(self, listener: Callable[[list[LossTerm]], None], *arguments: Any) -> Any:
        self._taps.local.listener = listener
        try:
            return self._train_step(*arguments)
        except UnmeasuredError:
            raise unmeasurable("its `train_step` updates before any loss was seen") from None
        finally:
            self._taps.local.listener = None

    def _summarize(self, terms: list[LossTerm], summaries: list[Any]) -> None:
        if summaries:
            raise unmeasurable("its `train_step` computes the loss more than once")
        summaries.append(self._observer.summarize(terms))

    def _with_own_logs(self, logs: Any, summaries: list[Any]) -> dict[str, Any]:
        if not summaries:
            raise unmeasurable("its `train_step` goes round the compiled loss")
        own = self._observer.after_update(summaries[0])
        self.has_run, self._log_names = True, list(own)
        return {**(logs or {}), **own}

    def _epoch_logs(self, logs: Any) -> Any:
        # With names in the logs that are no metrics, Keras would take the last batch's logs for
        # the epoch's. Doing it here also puts the values before every callback, in any order.
        if not (self.has_run and isinstance(logs, dict) and self._log_names[0] in logs):
            return self._results_or_logs(logs)
        others = {name: value for name, value in logs.items() if name not in self._log_names}
        return {**self._results_or_logs(others), **self._observer.epoch_logs()}


def statelessly(
    function: Callable[[], Any], variables: list[keras.Variable], values: Any
) -> tuple[Any, list[Any]]:
    """Run `function` as if `variables` held `values`. Return its result and their new values."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        result = function()
    return result, [scope.get_current_value(variable) for variable in variables]


@functools.cache
def _carrier() -> Any:
    """A class that takes `inside` out of `jax.grad` with the auxiliary results, into `outside`.

    JAX rebuilds those results once it has differentiated, and then gets them without the extra.
    """

    @sys.modules["jax"].tree_util.register_pytree_node_class
    class Carrier:
        def __init__(self, results: Any, inside: list[Any], outside: list[Any]) -> None:
            self.results, self.inside, self.outside = results, inside, outside

        def __iter__(self) -> Iterator[Any]:  # For a step that unpacks the results by itself.
            yield from self.results

        def tree_flatten(self) -> Any:
            return (self.results, self.inside), self

        @classmethod
        def tree_unflatten(cls, carrier: Any, children: Any) -> Any:
            results, carrier.outside[:] = children
            return results

    return Carrier


class _Stowaway(keras.Metric):
    """A metric that reports nothing. Metrics are the one part of JAX's state that is not saved."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        super().__init__(name="loss_variation")
        self.carried = variables

    def update_state(self, *arguments: Any, **options: Any) -> None:
        pass

    def reset_state(self) -> None:
        pass

    def result(self) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def _threaded_through_steps(model: keras.Model, variables: list[keras.Variable]) -> Iterator[None]:
    model.test_function = None  # Under a distribution it is tied to the list of metrics.
    try:
        with internals.shadowed(model, _metrics=[*model._metrics, _Stowaway(variables)]):
            yield
    finally:
        model.test_function = None
