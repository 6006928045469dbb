"""An ensemble that stops, row by row, once the answer is clear."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_snapshot.compat import backend, layer_utils
from keras_snapshot.compat.backend import Take
from keras_snapshot.compat.layer_utils import stateless_scope
from keras_snapshot.compat.private import patched
from keras_snapshot.ensemble import combining
from keras_snapshot.ensemble.base import MemberModel
from keras_snapshot.ensemble.execution import Runner
from keras_snapshot.ensemble.weight_sharing import Values
from keras_snapshot.ensemble.wrappers import FunctionModel
from keras_snapshot.scoring.signature import Output
from keras_snapshot.utils import arguments, input_specs


@keras.saving.register_keras_serializable("keras_snapshot")
class SnapshotCascade(MemberModel):
    """Runs members in turn, and stops for each row once their mean is clear enough.

    `build_cascade` makes one. It predicts, evaluates, saves and exports as an ensemble does.

    Attributes:
        members: The models, oldest first.
        order: Their indices, in the order that they run.
        thresholds: For each stage but the last, the lead of the likeliest class over the next at
            which a row stops. Above 1, none does.
        mean_members: The mean number of members run on the data that it was fitted to.

    Raises:
        ValueError: If `order` does not name each member once, with a threshold for each but the
            last.

    Example:
        ```python
        cascade = ks.build_cascade(ensemble, x_val, y_val)
        cascade.predict(x_test)
        ```
    """

    _may_branch = True

    def __init__(
        self,
        members: Sequence[keras.Model],
        *,
        order: Sequence[int],
        thresholds: Sequence[float],
        deciding_output: int = 0,
        mean_members: float | None = None,
        shares_trunk: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(members, **kwargs)
        self.order = tuple(map(int, order))
        self.thresholds = tuple(arguments.non_negative("thresholds", one) for one in thresholds)
        counted = self.core.active
        if sorted(self.order) != counted or len(self.thresholds) != len(counted) - 1:
            raise ValueError(
                f"`order` must name each of the members {counted} once, with a threshold "
                f"for each but the last. Received: {order} and {thresholds}."
            )
        self.mean_members = mean_members
        self._deciding_output, self._shares_trunk = deciding_output, shares_trunk
        if not backend.compiles_some_rows():
            self.supports_jit = self.jit_compile = False

    def call(self, inputs: Any, training: bool = False, mask: Any = None) -> Any:
        return self._outputs_and_counts(inputs, mask)[0]

    def count_members(
        self,
        x: Any,
        *,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
    ) -> Any:
        """How many members run for each row of `x`.

        Args:
            x, batch_size, verbose, steps: As for `predict`.

        Returns:
            An array of whole numbers, one for each row.

        Example:
            ```python
            cascade.count_members(x_test).mean()
            ```
        """
        counter = FunctionModel(
            self, lambda one: self._outputs_and_counts(one, None)[1], self.core.layers
        )
        return counter.predict(
            self.core.tokenized(x)[0], batch_size=batch_size, verbose=verbose, steps=steps
        )

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """A cascade does not train."""
        raise ValueError("A cascade cannot be trained. Train its ensemble, and build it again.")

    def export(
        self, filepath: Any, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> None:
        """As for an ensemble."""
        # Within a branch, the converter to ONNX loses the shapes of a convolution's weights.
        with patched(self, _may_branch=format != "onnx"):
            super().export(filepath, format, *args, **backend.without_gradients(kwargs))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "order": list(self.order),
            "thresholds": list(self.thresholds),
            "deciding_output": self._deciding_output,
            "mean_members": self.mean_members,
            "shares_trunk": self._shares_trunk,
        }

    def _runner(self) -> Runner:
        return self.core.runner(self.order, self._shares_trunk)

    def _outputs_and_counts(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        runner = self._runner()
        values = input_specs.map_inputs(_as_tensor, runner.trunk(inputs, mask))
        nest = runner.head(0, values)
        firsts, outputs = (
            keras.tree.flatten(nest),
            self.core.signature_of_call(inputs, nest).outputs,
        )
        means = [
            combining.mean_of([combining.widened(first)], [1.0], output, with_logits=False)
            for first, output in zip(firsts, outputs, strict=True)
        ]
        unclear = self._is_unclear(means, outputs, 0)
        state = [*means, unclear, ops.ones_like(unclear, "int32")]
        for stage in range(1, len(self.order)):
            compute = functools.partial(self._stage, stage, values, state, outputs)
            state = backend.update_rows(state, state[-2], compute, self._may_branch)
        answers = [
            combining.tempered(
                ops.cast(mean, first.dtype), output, self.core.temperature_of(output)
            )
            for mean, first, output in zip(state, firsts, outputs, strict=False)
        ]
        masked = list(map(layer_utils.with_mask, answers, map(layer_utils.mask_of, firsts)))
        return keras.tree.pack_sequence_as(nest, masked), state[-1]

    def _stage(
        self,
        stage: int,
        values: Values,
        state: list[Any],
        outputs: list[Output],
        take: Take,
    ) -> list[Any]:
        """The state of the rows that `take` takes, once one more member has joined their mean."""

        def rows_of(tensor: Any) -> Any:
            mask = layer_utils.mask_of(tensor)
            return layer_utils.with_mask(take(tensor), None if mask is None else take(mask))

        values, index = input_specs.map_inputs(rows_of, values), self.order[stage]
        if backend.is_traced(values):
            with stateless_scope([self.members[index], *filter(None, [self.views[index]])], {}):
                results = self._runner().head(stage, values)
        else:
            results = self._runner().head(stage, values)
        totals = list(itertools.accumulate(self.member_weights[i] for i in self.order))
        shares = [totals[stage - 1] / totals[stage], self.member_weights[index] / totals[stage]]
        means = [
            combining.mean_of([take(mean), combining.widened(new)], shares, output, False)
            for mean, new, output in zip(state, keras.tree.flatten(results), outputs, strict=False)
        ]
        return [*means, self._is_unclear(means, outputs, stage), take(state[-1]) + 1]

    def _is_unclear(self, means: list[Any], outputs: list[Output], stage: int) -> Any:
        """For each row, whether any of its predictions is too close to call after `stage`."""
        mean, output = means[self._deciding_output], outputs[self._deciding_output]
        if output.is_sigmoid:
            lead = ops.abs(2 * (ops.sigmoid(mean) if output.is_logits else mean) - 1)
        else:
            classes_last = mean if output.axis == -1 else ops.moveaxis(mean, output.axis, -1)
            first, second = _top_two(classes_last)
            is_logs = output.is_logits
            lead = ops.exp(first) - ops.exp(second) if is_logs else first - second
        if len(lead.shape) > 1:
            lead = ops.min(lead, axis=tuple(range(1, len(lead.shape))))
        return lead < (*self.thresholds, 0.0)[stage]


def _top_two(scores: Any) -> tuple[Any, Any]:
    # `top_k` sorts the whole row under XLA, and ONNX cannot take Keras's `argmax`.
    first = ops.max(scores, axis=-1)
    is_first = scores == ops.expand_dims(first, -1)
    is_tied = ops.sum(ops.cast(is_first, "int32"), axis=-1) > 1
    return first, ops.where(is_tied, first, ops.max(ops.where(is_first, -1e30, scores), axis=-1))


def _as_tensor(value: Any) -> Any:
    return value if ops.is_tensor(value) else ops.convert_to_tensor(value)
