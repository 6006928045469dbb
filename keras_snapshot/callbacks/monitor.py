"""What `EnsembleCheckpoint` judges by, and in which direction."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_snapshot.compat import origins
from keras_snapshot.scoring.search import Score
from keras_snapshot.utils import objectives

_SIGNS = {"min": 1, "max": -1, "auto": 0}


class Monitor:
    """A name in the logs of `evaluate`.

    Attributes:
        sign: 1 if lower is better, -1 if higher is, and 0 until that is known.
    """

    def __init__(self, name: str | None, mode: str) -> None:
        if not isinstance(name, str | None):
            raise ValueError(f'`monitor` is a name, such as "val_loss". Received: {name!r}.')
        if mode not in _SIGNS:
            raise ValueError(f"`mode` must be one of {list(_SIGNS)}. Received: {mode!r}.")
        self.name = (name or "loss").removeprefix("val_")
        self.sign = _SIGNS[mode] or int(self.name == "loss" or self.name.endswith("_loss"))

    def check_compiled(self, model: keras.Model) -> None:
        """Refuse a name that cannot be in the logs, which Keras settles only in the first step."""
        if any(origins.overrides(model, name) for name in ("test_step", "compute_metrics")):
            return
        compiled = objectives.of_model(model)
        given = keras.tree.flatten([compiled["metrics"], compiled["weighted_metrics"]])
        names = {"loss", *(one.name for one in model.metrics if one.name != "compile_metrics")}
        names.update(_logged_name(one) for one in given if one is not None)
        has_parts = any(_gives_dict(one) for one in given)
        # Keras adds the name of an output, "weighted" or a number, to tell two metrics apart.
        if not (has_parts or any(f"_{name}_" in f"_{self.name}_" for name in names)):
            raise self._unknown(sorted(names))

    def settle(self, logs: Mapping[str, Any], probe: Callable[[], list[dict[str, float]]]) -> None:
        """Check the name, and find the direction. `probe` gives ideal logs and random ones."""
        if self.name not in logs:
            raise self._unknown(list(logs))
        if self.sign:
            return
        advice = (
            f"Nothing shows whether a lower or a higher '{self.name}' is better. "
            'Pass mode="min" or mode="max".'
        )
        try:
            ideal, random = (one[self.name] for one in probe())
        except Exception as error:  # The labels may have any form.
            raise ValueError(advice) from error
        if not (sign := (ideal < random) - (ideal > random)):
            raise ValueError(advice)
        self.sign = sign

    def score(self, logs: Mapping[str, Any]) -> Score:
        monitored = self.sign * float(logs[self.name])
        loss = float(logs.get("loss", monitored))
        return (monitored, loss) if math.isfinite(monitored + loss) else (math.inf, math.inf)

    def value(self, score: Score | None) -> float | None:
        return self.sign * score[0] if score and math.isfinite(score[0]) else None

    def _unknown(self, names: list[str]) -> ValueError:
        return ValueError(
            f"EnsembleCheckpoint cannot monitor '{self.name}': the model has {names}. Pass one of "
            "those as `monitor`, or add the metric to `compile`."
        )


def _logged_name(metric: Any) -> str:
    name = metric if isinstance(metric, str) else getattr(metric, "name", None)
    return str(name or getattr(metric, "__name__", type(metric).__name__))


def _gives_dict(metric: Any) -> bool:
    """Whether it may log under other names than its own."""
    return isinstance(metric, keras.Metric) and not origins.is_stock(type(metric).result)
