"""What `EnsembleCheckpoint` judges by, and in which direction."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_snapshot.compat import layer_utils, origins
from keras_snapshot.compat.evaluation import on_host
from keras_snapshot.scoring.criteria import sign_of
from keras_snapshot.scoring.search import Score
from keras_snapshot.scoring.signature import Signature
from keras_snapshot.utils import objectives


class Monitor:
    """A name in the logs of `evaluate`.

    Attributes:
        sign: 1 if lower is better, -1 if higher is, and 0 until that is known.
    """

    def __init__(self, name: str | None, mode: str) -> None:
        if not isinstance(name, str | None):
            raise ValueError(f'`monitor` is a name, such as "val_loss". Received: {name!r}.')
        self._is_default = name is None
        self.name = (name or "loss").removeprefix("val_")
        self.sign = sign_of(mode) or int(self.name == "loss")

    def check_compiled(self, model: keras.Model) -> None:
        """Refuse a name that cannot be in the logs, which Keras settles only in the first step."""
        if any(origins.overrides(model, name) for name in ("test_step", "compute_metrics")):
            return
        given = _compiled_metrics(model)
        names = set(map(_logged_name, given))
        prefix = (
            "(.+_)?"  # Keras adds an output's name, "weighted" or a number, to tell them apart.
        )
        if layer_utils.is_graph(model):
            outputs = [one.name for one in Signature.of_graph(model).outputs]
            if outputs[1:]:
                outputs += model.output_names
                names = {f"{output}_{name}" for output in outputs for name in (*names, "loss")}
                names |= {f"{o}_weighted_{_logged_name(m)}" for o in outputs for m in given}
            prefix = "(weighted_)?"
        names |= {"loss", *(one.name for one in model.metrics if one.name != "compile_metrics")}
        is_known = any(
            re.fullmatch(rf"{prefix}{re.escape(one)}(_\d+)?", self.name) for one in names
        )
        if not (is_known or any(map(_gives_dict, given))):
            raise self._unknown(sorted(one for one in names if "_weighted_" not in one))

    def settle(
        self,
        model: keras.Model,
        logs: Mapping[str, Any],
        probe: Callable[[], list[dict[str, float]]],
    ) -> bool:
        """Check the name, find the direction, and return whether there is anything to judge by.

        `probe` gives the logs of ideal outputs and of random ones.
        """
        if self._is_default and self.name not in logs:  # A `test_step` of the user's names its own.
            losses = [name for name in logs if name.endswith("loss")]
            if not (found := ["total_loss"] if "total_loss" in logs else losses) or found[1:]:
                return False
            self.name = found[0]
        if self.name not in logs:
            raise self._unknown(list(logs))
        if not any(self.name.endswith(_logged_name(one)) for one in _compiled_metrics(model)):
            self.sign = self.sign or int(self.name.endswith("_loss"))  # An output's, or a step's.
        with contextlib.suppress(ValueError):
            self.sign = self.sign or _sign_known_to_keras(model, self.name)
        with contextlib.suppress(Exception):  # The labels may have any form.
            if not self.sign:
                ideal, random = (one[self.name] for one in probe())
                self.sign = (ideal < random) - (ideal > random)
        self.sign = self.sign or int(self.name.endswith("_loss"))
        if not self.sign:
            raise ValueError(
                f"Nothing shows whether a lower or a higher '{self.name}' is better. Pass "
                'mode="min" or mode="max".'
            )
        return True

    def score(self, logs: Mapping[str, Any]) -> Score:
        monitored = self.sign * float(
            np.mean(on_host(logs[self.name]))
        )  # F1 has one for each class.
        loss = float(logs.get("loss", monitored))
        return (monitored, loss) if math.isfinite(monitored + loss) else (math.inf, math.inf)

    def value(self, score: Score | None) -> float | None:
        return self.sign * score[0] if score and math.isfinite(score[0]) else None

    def _unknown(self, names: list[str]) -> ValueError:
        return ValueError(
            f"EnsembleCheckpoint cannot monitor '{self.name}': the model has {names}. Pass one of "
            "those as `monitor`, or add the metric to `compile`."
        )


def _compiled_metrics(model: keras.Model) -> list[Any]:
    compiled = objectives.of_model(model)
    return list(filter(None, keras.tree.flatten([compiled.get(key) for key in objectives.METRICS])))


def _logged_name(metric: Any) -> str:
    name = metric if isinstance(metric, str) else getattr(metric, "name", None)
    return str(name or getattr(metric, "__name__", type(metric).__name__))


def _gives_dict(metric: Any) -> bool:
    """Whether it may log under other names than its own."""
    if not isinstance(metric, keras.Metric) or origins.is_stock(type(metric).result):
        return False
    try:
        return isinstance(metric.result(), dict)
    except Exception:  # It may have no result before its first batch.
        return True


def _sign_known_to_keras(model: keras.Model, name: str) -> int:
    judge = keras.callbacks.EarlyStopping(name)
    judge.set_model(model)
    judge.on_epoch_end(0, {name: 0.0})
    return 1 if judge.monitor_op(0.0, 1.0) else -1
