"""The weight update of an optimizer whose momentum changes from step to step."""

import sys
from typing import Any

import keras
from keras import ops

_TORCH: bool = keras.backend.backend() == "torch"


class HeavyBall(keras.Optimizer):
    """`v = momentum * v + gradient + l2 * weight`, and then `weight -= rate * v`.

    Keras has no public hook that runs once for each update, and none for PyTorch's fused loops.
    """

    nesterov: bool
    l2: float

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
