"""Seeing the values of a model's compiled losses before Keras reduces them."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import keras

from keras_snapshot.ground import graphs, internals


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

        changes.enter_context(internals.shadowed(compiled, call=call_and_tell, build=build_and_tap))
        if compiled.built:
            self._tap_all()

    def _tap_all(self) -> None:
        taps = [entry._replace(loss=self._tap(entry)) for entry in self._compiled._flat_losses]
        self._changes.enter_context(internals.shadowed(self._compiled, _flat_losses=taps))

    def _tap(self, entry: Any) -> Callable[..., Any]:
        loss, call, local = entry.loss, entry.loss.call, self.local
        is_sum = loss.reduction in ("sum", "none", None)

        def call_and_keep(*arguments: Any, **options: Any) -> Any:
            local.values = call(*arguments, **options)
            return local.values

        def tap(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            local.values = None
            result = loss(y_true, y_pred, sample_weight)
            found = (graphs.mask_of(y_pred), graphs.mask_of(local.values))
            masks = tuple(mask for mask in found if mask is not None)
            local.terms.append(
                LossTerm(entry.name, local.values, sample_weight, masks, entry.loss_weights, is_sum)
            )
            return result

        self._changes.enter_context(internals.shadowed(loss, call=call_and_keep))
        return tap


def has_compiled_loss(model: keras.Model) -> bool:
    return model._compile_loss is not None
