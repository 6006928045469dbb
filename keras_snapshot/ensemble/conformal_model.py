"""An ensemble with an interval or a set of classes as further outputs."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_snapshot.ensemble import combining
from keras_snapshot.ensemble.uncertainty import WithMeasures, spread_of
from keras_snapshot.scoring import labels
from keras_snapshot.scoring.signature import Output, Signature
from keras_snapshot.scoring.widths import Scale

# A sample whose score is the threshold itself must not fall out by rounding in single precision.
_ROUNDING = 2.0**-22


@keras.saving.register_keras_serializable("keras_snapshot")
class ConformalModel(WithMeasures):
    """What `conformalize` returns.

    Args:
        output_name: Of the output that gets an interval or a set.
        coverage: The goal, for the record.
        thresholds: For real values, a half-width for each unit. For classes, the greatest minus
            log probability in a set, by unit and by class. An axis of 1 stands for all.
        scales: For real values, what `Scale.to_json` gave for each unit.
        input_names: The inputs that the scales read.
    """

    def __init__(
        self,
        ensemble: keras.Model,
        *,
        output_name: str,
        coverage: float,
        thresholds: Any,
        scales: Sequence[dict[str, Any]] = (),
        input_names: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(ensemble, **kwargs)
        self.coverage, self._output_name = coverage, output_name
        self._thresholds, self._input_names = np.array(thresholds), tuple(input_names)
        self._scales = tuple(map(Scale.from_json, scales))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "output_name": self._output_name,
            "coverage": self.coverage,
            "thresholds": self._thresholds.tolist(),
            "scales": [one.to_json() for one in self._scales],
            "input_names": list(self._input_names),
        }

    def _measures(self, values: list[Any], combined: Any, output: Output, inputs: Any) -> Any:
        if output.name != self._output_name:
            return {}
        if output.has_classes:
            return {"set": self._set(values, output)}
        shares = self.core.active_shares
        mean = combining.mean_of(list(map(combining.widened, values)), shares, output)
        half_width = ops.convert_to_tensor(self._thresholds, mean.dtype)
        if any(one.of_members or one.of_inputs for one in self._scales):
            half_width = half_width * self._scale(mean, spread_of(values, shares), inputs)
        half_width = half_width + _ROUNDING * (8 * half_width + ops.abs(mean))
        return {"lower": mean - half_width, "upper": mean + half_width}

    def _scale(self, mean: Any, spread: Any, inputs: Any) -> Any:
        table = table_of(inputs, self.core.signature_for(inputs), self._input_names)
        units = len(self._scales)
        means, spreads = (ops.reshape(one, (-1, units)) for one in (mean, spread))
        each = [one(means[:, i], spreads[:, i], table, ops) for i, one in enumerate(self._scales)]
        return ops.reshape(ops.cast(ops.stack(each, axis=-1), mean.dtype), ops.shape(mean))

    def _set(self, values: list[Any], output: Output) -> Any:
        each = ops.stack([combining.log_probabilities(value, output) for value in values])
        logs = combining.log_mean(each, self.core.active_shares) / self.core.temperature_of(output)
        logs = ops.log_softmax(logs, axis=-1)
        limits = self._thresholds + 40 * _ROUNDING * (1 + self._thresholds)
        limits = ops.convert_to_tensor(limits if len(limits) > 1 else limits[0], logs.dtype)
        # Put so that NaN gives every class, and not none.
        is_in = ~((-logs > limits) & (logs < ops.max(logs, axis=-1, keepdims=True)))
        if not output.is_sigmoid:
            return ops.moveaxis(is_in, -1, output.axis)
        return ops.squeeze(is_in, -2) if is_in.shape[-2] == 1 < len(values[0].shape) else is_in


def table_of(inputs: Any, known: Signature, names: Sequence[str], ops: ModuleType = ops) -> Any:
    """These inputs side by side, as a row of finite numbers for each sample."""
    specs = [one for one in keras.tree.flatten(known.inputs) if one is not None]
    columns = []
    for index, spec in enumerate(specs):
        if spec.name in names:
            tensor = labels.of_output("inputs", inputs, [one.name for one in specs], index)
            tensor = tensor if ops is np else ops.convert_to_tensor(tensor, sparse=False)
            tensor = ops.reshape(
                ops.array(tensor, dtype="float32"), (-1, math.prod(spec.shape[1:]))
            )
            columns.append(ops.where(ops.isfinite(tensor), tensor, 0))
    return ops.concatenate(columns, axis=-1) if columns else None
