"""Running code inside a model's training step: at its loss, and at its optimizer's update."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras
from keras import ops

from keras_snapshot.compat import layer_utils, private, running_fit
from keras_snapshot.compat.private import patched

_TORCH: bool = keras.backend.backend() == "torch"


@dataclasses.dataclass
class LossTerm:
    """One output's part in the loss of a batch."""

    name: str
    values: Any  # `None` if the loss never ran its `call` method.
    sample_weight: Any = None
    masks: tuple[Any, ...] = ()
    loss_weight: Any = None
    is_sum: bool = False  # Whether the loss adds its values up, rather than averages them.


class LossTaps:
    """Hands the terms of the compiled loss to `local.listener`, in threads that have set one.

    Each replica of a TensorFlow strategy runs the step in a thread of its own.
    """

    def __init__(self, model: keras.Model, changes: contextlib.ExitStack) -> None:
        self.local = threading.local()
        self._changes = changes
        self._compiled = compiled = model._compile_loss
        call, build = compiled.call, compiled.build

        def call_and_tell(*arguments: Any, **options: Any) -> Any:
            self.local.terms = []
            total = call(*arguments, **options)
            terms, self.local.terms, self.local.values = self.local.terms, None, None
            if listener := getattr(self.local, "listener", None):
                listener(terms)
            return total

        def build_and_tap(*arguments: Any) -> None:
            build(*arguments)
            self._tap_all()

        changes.enter_context(patched(compiled, call=call_and_tell, build=build_and_tap))
        if compiled.built:
            self._tap_all()

    def _tap_all(self) -> None:
        taps = [entry._replace(loss=self._tap(entry)) for entry in self._compiled._flat_losses]
        self._changes.enter_context(patched(self._compiled, _flat_losses=taps))

    def _tap(self, entry: Any) -> Callable[..., Any]:
        loss, call, local = entry.loss, entry.loss.call, self.local
        is_sum = loss.reduction in ("sum", "none", None)

        def call_and_keep(*arguments: Any, **options: Any) -> Any:
            local.values = call(*arguments, **options)
            return local.values

        def tap(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            local.values = None
            result = loss(y_true, y_pred, sample_weight)
            found = (layer_utils.mask_of(y_pred), layer_utils.mask_of(local.values))
            masks = tuple(mask for mask in found if mask is not None)
            local.terms.append(
                LossTerm(entry.name, local.values, sample_weight, masks, entry.loss_weights, is_sum)
            )
            return result

        self._changes.enter_context(patched(loss, call=call_and_keep))
        return tap


def has_compiled_loss(model: keras.Model) -> bool:
    private.check("momentum")
    return model._compile_loss is not None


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
            patched(model, train_step=step, _get_metrics_result_or_logs=self._epoch_logs)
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
                patched(model, compute_loss_and_updates=loss_and_updates),
                patched(optimizer, stateless_apply=observe_and_apply),
            ):
                logs, state = self._run(lambda terms: self._summarize(terms, inside), state, data)
            logs, values = statelessly(
                lambda: self._with_own_logs(logs, outside),
                optimizer.variables + model.metrics_variables,
                [*state[2], *state[3]],
            )
        except Exception:
            running_fit.keep_weights_on_error()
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


class _StateHolder(keras.Metric):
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
        with patched(model, _metrics=[*model._metrics, _StateHolder(variables)]):
            yield
    finally:
        model.test_function = None


class HeavyBall(keras.Optimizer):
    """`v = momentum * v + gradient + l2 * weight`, and then `weight -= rate * v`.

    Keras has no public hook that runs once for each update, and none for PyTorch's fused loops.
    """

    nesterov: bool
    l2: float

    def __init__(self, **kwargs: Any) -> None:
        private.check("fit", "momentum")
        super().__init__(**kwargs)

    def momentum_for_update(self, learning_rate: Any) -> Any:
        """Called once for each update, after any accumulation."""
        raise NotImplementedError

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        rate = ops.convert_to_tensor(learning_rate)
        momentum = self.momentum_for_update(rate)
        if _TORCH:
            self._update_all_at_once(grads, variables, rate, momentum)
        else:  # Keras hands the last argument to each `update_step`, on every replica.
            super()._backend_update_step(grads, variables, (rate, momentum))

    def update_step(self, gradient: Any, variable: Any, rate_and_momentum: Any) -> None:
        rate, momentum = (ops.convert_to_tensor(one, variable.dtype) for one in rate_and_momentum)
        gradient = ops.cast(gradient, variable.dtype)
        if self._decays(variable):
            gradient = ops.add(ops.multiply(variable, self.l2), gradient)
        velocity = self.velocities[self._get_variable_index(variable)]
        step = ops.add(ops.multiply(velocity, momentum), gradient)
        self.assign(velocity, step)
        if self.nesterov:
            step = ops.add(ops.multiply(step, momentum), gradient)
        self.assign_sub(variable, ops.multiply(step, rate))

    def _update_all_at_once(self, grads: Any, variables: Any, rate: Any, momentum: Any) -> None:
        torch = sys.modules["torch"]
        weights = [variable.value for variable in variables]
        velocities = [self.velocities[self._get_variable_index(one)].value for one in variables]
        with torch.no_grad():
            grads = [
                grad.add(weight, alpha=self.l2) if self._decays(variable) else grad
                for grad, weight, variable in zip(grads, weights, variables, strict=True)
            ]
            torch._foreach_mul_(velocities, momentum)
            torch._foreach_add_(velocities, grads)
            steps = velocities
            if self.nesterov:
                steps = torch._foreach_mul(velocities, momentum)
                torch._foreach_add_(steps, grads)
            torch._foreach_sub_(weights, torch._foreach_mul(steps, rate))

    def _decays(self, variable: Any) -> bool:
        return bool(self.l2 and self._use_weight_decay(variable))
