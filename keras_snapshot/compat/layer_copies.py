"""Copies of a model that hold some of its very layers and weights, or those of another model.

Keras copies through a config. That runs every constructor and initializer again, so it takes the
time and the memory of a whole model, and it cannot give two layers one weight. This copies the
attributes instead, and rewires the graphs without calling anything.
"""

import copy
import functools
import gc
import itertools
import types
from typing import Any

import keras

from keras_snapshot.compat import layer_utils, trainer_utils

Replacements = dict[int, Any]  # By the `id` of a layer or a weight, what stands in its place.

_TRACKED = ("_trainable_variables", "_non_trainable_variables", "_layers", "_seed_generators")
_CALL_CONTEXT = ("_call_context_args", "_call_has_context_arg")
_OF_ITS_RUNS = ("history", "train_function", "test_function", "predict_function", "_tracker")


class CannotCopyError(ValueError):
    """A layer reaches a part of the model in a way that a copy cannot follow."""


def copy_with(model: keras.Layer, replacements: Replacements) -> Any:
    """An uncompiled copy of `model`, in which each layer that has no replacement is new.

    A weight that has no replacement is the original's own. A layer may stand for itself.
    """
    with trainer_utils.uncompiled(model):
        return _Copier(model, replacements).value(model)


def weight_like(weight: keras.Variable, value: Any) -> keras.Variable:
    """A new weight that is `weight` in all but its value."""
    options = ("dtype", "trainable", "aggregation", "name")
    new = keras.Variable(
        value, autocast=weight._autocast, **{name: getattr(weight, name) for name in options}
    )
    new._path = weight.path
    for name in ("regularizer", "constraint", "overwrite_with_gradient"):
        setattr(new, name, getattr(weight, name))
    return new


class _Copier:
    def __init__(self, model: keras.Layer, replacements: Replacements) -> None:
        self._copies = dict(replacements)
        kept = {key for key, new in replacements.items() if id(new) == key}
        parts = set(map(id, [*layer_utils.all_layers(model), *model.weights]))
        self._left_behind = (parts | set(replacements)) - kept

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, keras.Variable | keras.KerasTensor):
            return value
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, self.value(value.__self__))
        if isinstance(value, dict):
            return {key: self.value(entry) for key, entry in value.items()}
        if isinstance(value, list | set | tuple):
            entries = list(map(self.value, value))
            if hasattr(value, "_fields"):
                return type(value)(*entries)
            return next(one for one in (list, set, tuple) if isinstance(value, one))(entries)
        if isinstance(value, keras.layers.InputLayer):
            new = self._input(value)
        elif isinstance(value, keras.Layer):
            new = self._layer(value)
        elif isinstance(value, keras.Metric | keras.random.SeedGenerator):
            new = value.from_config(value.get_config())
        elif isinstance(value, keras.Operation):
            layer_utils.forget_calls(new := copy.copy(value))
        else:
            self._check_is_apart(new := value)
        self._copies[id(value)] = new
        return new

    def _input(self, layer: keras.layers.InputLayer) -> keras.layers.InputLayer:
        tensor = layer.output
        new = keras.layers.InputLayer(
            batch_shape=tensor.shape,
            optional=layer_utils.is_optional(tensor),
            name=layer.name,
            **{name: getattr(tensor, name) for name in ("dtype", "sparse", "ragged")},
        )
        self._copies[id(tensor)] = new.output
        return new

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        kind: Any = type(layer)
        new = self._copies[id(layer)] = kind.__new__(kind)
        base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
        if isinstance(layer, keras.Function):
            base = keras.src.models.functional.Functional
            vars(new)["build"] = functools.partial(base.build, new)  # Not the subclass's.
            base.__init__(new, *self._graph(layer), name=layer.name)
            vars(new)["build"] = types.MethodType(kind.build, new)
        else:
            base.__init__(new, name=layer.name)
        # What the constructor has made for this very instance stays.
        made = {name for name, one in vars(new).items() if not _is_setting(one)}
        made = made.union(_OF_ITS_RUNS).difference(_CALL_CONTEXT)
        new._tracker.unlock()
        for name, value in layer_utils.own_attributes(layer).items():
            if name not in made and vars(new).get(name, new) is not value:
                setattr(new, name, None if name == "generate_function" else self.value(value))
        for name in _TRACKED:
            self._track(layer, new, name)
        if layer._tracker.locked:
            new._lock_state()
        return new

    def _track(self, layer: keras.Layer, new: keras.Layer, name: str) -> None:
        """Give `new` the list `name`, in its order, which decides that of the weights."""
        store, entries = name[1:], self.value(getattr(layer, name))
        if getattr(layer, name) is not layer._tracker.config[store][1]:  # Sequential has its own.
            setattr(new, name, entries)
            return
        getattr(new, name)[:] = entries
        new._tracker.stored_ids[store] = set(map(id, entries))

    def _graph(self, model: keras.Model) -> tuple[Any, Any]:
        """The inputs and outputs of a graph that is wired as that of `model`."""
        self.value([layer_utils.producer(tensor)[0] for tensor in model.inputs])
        calls = list(layer_utils.graph_calls(model))
        made_by = {id(tensor): call for call in calls for tensor in call[-1]}
        by_operation: dict[int, list[Any]] = {}
        for call in sorted(calls, key=lambda one: layer_utils.call_number(one[-1][0])):
            by_operation.setdefault(id(call[0]), []).append(call)

        def repeat(call: Any) -> None:
            *given, outputs = call
            if id(outputs[0]) in self._copies:  # Two graphs can have a call in common.
                return
            # A layer's calls keep their order, which its model's config shows.
            for earlier in itertools.takewhile(
                lambda one: one is not call, by_operation[id(call[0])]
            ):
                repeat(earlier)
            for key in made_by.keys() & set(map(id, keras.tree.flatten(given[1:]))):
                repeat(made_by[key])
            tensors = [
                keras.KerasTensor(one.shape, one.dtype, one.sparse, one.ragged, name=one.name)
                for one in outputs
            ]
            keras.src.ops.node.Node(*self.value(given), tensors)
            self._copies.update(zip(map(id, outputs), tensors, strict=True))

        list(map(repeat, calls))
        inputs, outputs = keras.tree.map_structure(self.value, (model.input, model.output))
        return inputs, outputs

    def _check_is_apart(self, value: Any) -> None:
        """Raise if `value`, such as a closure, leads to something that the copy has its own of."""
        seen, waiting = set(), [value]
        ends = type, types.ModuleType, keras.Layer, keras.Variable, keras.KerasTensor
        while waiting:
            if id(one := waiting.pop()) in self._left_behind:
                raise CannotCopyError(f"{value!r} holds on to '{one.name}'.")
            if id(one) not in seen and not isinstance(one, ends):
                seen.add(id(one))
                if isinstance(one, types.FunctionType):
                    named = [one.__globals__.get(name) for name in one.__code__.co_names]
                    waiting += [one.__closure__, one.__defaults__, one.__kwdefaults__]
                    waiting += [own for own in named if id(own) in self._left_behind]
                else:
                    waiting += gc.get_referents(one)


def _is_setting(value: Any) -> bool:
    return not (callable(value) or isinstance(value, list | tuple | dict | set | keras.KerasTensor))
