"""A model's inputs and outputs: their structure, names, shapes, types and kinds."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np

from keras_snapshot.ground import internals, nests, objectives, origins
from keras_snapshot.ground.loss_probes import Loss
from keras_snapshot.ground.output_kinds import (
    Output,
    for_each_output,
    kind_of_activation,
    name_of_path,
    with_kinds_of_loss,
    with_stated_kinds,
)

Activations = list[tuple[str | None, int]]  # For each output, its kind and the axis of its classes.

ANY_LENGTH = 32


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model, for any batch size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Signature:
    """`inputs` is nested as the model takes them; `outputs` is in flattened order."""

    inputs: Any
    outputs: list[Output]

    @classmethod
    def of_graph(cls, model: keras.Model) -> Self:
        """Describe a model for which `is_graph` holds."""
        graph = internals.graph_of(model)
        inputs = _describe(graph.input, _names(graph.input, _layer_name))
        outputs = _outputs(graph.output, _layer_name)
        return cls(inputs, outputs).with_activations(_activations(graph.output))

    @classmethod
    def of_call(cls, inputs: Any, outputs: Any) -> Self:
        """Describe a subclassed model by the tensors of one call."""
        return cls(describe_inputs(inputs), _outputs(outputs, lambda index, _: f"output_{index}"))

    def with_activations(self, activations: Activations | None) -> Self:
        if activations is None or len(activations) != len(self.outputs):
            return self
        pairs = zip(self.outputs, activations, strict=True)
        outputs = [dataclasses.replace(one, kind=kind, axis=axis) for one, (kind, axis) in pairs]
        return type(self)(self.inputs, outputs)

    def with_kinds(self, model: Any = None, loss: Any = None, output_kinds: Any = None) -> Self:
        """Take the kinds of `output_kinds`, and settle the others by `loss`.

        If `model` has a `compute_loss` of its own, that comes first.
        """
        stated = with_stated_kinds(self.outputs, output_kinds)
        # Where an output has several axes, only the loss can say which holds the classes.
        asked = [
            one if one.shape[2:] else own for one, own in zip(self.outputs, stated, strict=True)
        ]
        outputs = with_kinds_of_loss(asked, self.losses(model, loss))
        return type(self)(self.inputs, with_stated_kinds(outputs, output_kinds))

    def losses(self, model: Any, loss: Any) -> list[list[Loss]]:
        """For each output, the functions of labels and predictions that may be its loss."""
        each = for_each_output(loss, [output.name for output in self.outputs])
        given = [objectives.as_function(one) for one in each]
        found = [[] if one is None else [one] for one in given]

        def own_method(y: Any, y_pred: Any) -> Any:
            with internals.with_loss(model, given[0]):
                x = example(self.inputs, len(y_pred))
                return internals.compute_loss(model, x, y, y_pred, None, False)

        if len(found) == 1 and origins.overrides(model, "compute_loss"):
            found[0].insert(0, own_method)
        return found

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": nests.to_json(self.inputs, dataclasses.asdict),
            "outputs": [{"name": o.name, "kind": o.kind, "axis": o.axis} for o in self.outputs],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        inputs = nests.from_json(
            data["inputs"], lambda leaf: Input(leaf["name"], tuple(leaf["shape"]), leaf["dtype"])
        )
        outputs = [Output(**one, is_settled=bool(one["kind"])) for one in data["outputs"]]
        return cls(inputs, outputs)


def is_graph(model: keras.Model) -> bool:
    """Whether the model knows its own inputs: a functional model, or a built Sequential one."""
    return internals.graph_of(model) is not None


def describe_inputs(tensors: Any) -> Any:
    """The inputs of a subclassed model, from one batch of them."""

    def served_as(dtype: Any) -> str:
        # Data arrives in whatever precision the pipeline or the model's policy left it.
        name: str = keras.backend.standardize_dtype(dtype)
        return str(keras.config.floatx()) if keras.backend.is_float_dtype(name) else name

    return _describe(tensors, _names(tensors, lambda index, _: f"input_{index}"), served_as)


def guessed_inputs(model: keras.Model) -> Any:
    """A model's inputs. Of a subclass, Keras remembers shapes alone, which are taken for floats."""
    if is_graph(model):
        return Signature.of_graph(model).inputs
    if hasattr(model, "inputs"):  # As an ensemble of ensembles has.
        return describe_inputs(model.input)
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        return None
    return describe_inputs(keras.tree.map_shape_structure(keras.KerasTensor, shapes))


def traced_activations(model: keras.Model, inputs: Any) -> Activations | None:
    """The final activations of a subclassed model, if its `call` can run on symbolic tensors."""
    try:
        tensors = placeholders(inputs)
        with keras.StatelessScope():
            return _activations(model.call(tensors, **internals.call_arguments(model)))
    except Exception:  # It may need real tensors. Then the loss says what the outputs are.
        return None


def placeholders(inputs: Any) -> Any:
    """Symbolic tensors for `inputs`."""
    return map_inputs(lambda one: keras.Input(batch_shape=one.shape, dtype=one.dtype), inputs)


def example(inputs: Any, rows: int = 2) -> Any:
    """A batch for `inputs`, the same at each call: numbers from 0 to 1, or empty strings."""
    generator = np.random.default_rng(0)

    def made_up(one: Any) -> Any:
        shape = (rows, *(side or ANY_LENGTH for side in one.shape[1:]))
        if one.dtype == "string":
            return keras.ops.convert_to_tensor(np.full(shape, ""), one.dtype)
        values = generator.random(shape, np.float32)
        is_real = keras.backend.is_float_dtype(one.dtype)
        return keras.ops.cast(values if is_real else values.round(), one.dtype)

    return map_inputs(made_up, inputs)


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` to each input that is present."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), inputs)


@contextlib.contextmanager
def watching_calls(model: keras.Model, report: Callable[[Signature], None]) -> Iterator[None]:
    """Report the signature of each call of a subclassed model."""
    call = model.call

    @functools.wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        report(Signature.of_call([*args, *kwargs.values()][0], outputs))
        return outputs

    with internals.shadowed(model, call=watched):
        yield


def _activations(tensors: Any) -> Activations:
    return [kind_of_activation(tensor) for tensor in keras.tree.flatten(tensors)]


def _outputs(tensors: Any, default: Callable[[int, Any], str]) -> list[Output]:
    shapes = [getattr(one, "shape", ()) for one in keras.tree.flatten(tensors)]
    known = [tuple(side if isinstance(side, int) else None for side in one or ()) for one in shapes]
    return [
        Output(name, shape=one) for name, one in zip(_names(tensors, default), known, strict=True)
    ]


def _layer_name(_: int, tensor: keras.KerasTensor) -> str:
    return str(internals.producer(tensor)[0].name)


def _names(tensors: Any, default: Callable[[int, Any], str]) -> list[str]:
    """A distinct name for each tensor: its key where it is in a dict, else `default`."""
    names: list[str] = []
    for index, (path, tensor) in enumerate(keras.tree.flatten_with_path(tensors)):
        keyed = any(isinstance(key, str) for key in path)
        name = name_of_path(path) if keyed else default(index, tensor)
        names.append(f"{name}_{index}" if name in names else name)
    return names


def _describe(tensors: Any, names: list[str], dtype_of: Callable[[Any], str] = str) -> Any:
    inputs = [
        None if tensor is None else Input(name, (None, *tensor.shape[1:]), dtype_of(tensor.dtype))
        for name, tensor in zip(names, keras.tree.flatten(tensors), strict=True)
    ]
    return keras.tree.pack_sequence_as(tensors, inputs)
