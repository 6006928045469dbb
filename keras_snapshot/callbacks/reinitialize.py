"""Drawing layers afresh when a cycle restarts, so that the snapshots differ more."""

import random
from typing import Any

import keras

from keras_snapshot.compat import layer_utils
from keras_snapshot.utils import arguments, comparing, copying, lora, optimizers
from keras_snapshot.utils.trials import random_state_kept

Choice = str | int | list[str]


def checked_choice(reinitialize: Any, name: str = "reinitialize") -> Choice:
    """Return the argument `name` as `"all"`, a count, or a list of names."""
    if isinstance(reinitialize, str):
        return reinitialize if reinitialize == "all" else [reinitialize]
    if arguments.is_sequence(reinitialize):
        names = arguments.sequence(name, reinitialize)
        if all(isinstance(one, str) for one in names):
            return names
    elif not isinstance(reinitialize, bool):
        return arguments.whole_number(name, reinitialize)
    raise ValueError(
        f'`{name}` must be "all", a number of last layers, or a list of layer names. '
        f"Received: {reinitialize!r}."
    )


def new_seed() -> int:
    """A seed that follows `keras.utils.set_random_seed`, without using up a draw."""
    with random_state_kept():
        return random.getrandbits(31)


def check(model: keras.Model, choice: Choice, argument: str = "reinitialize") -> None:
    """Refuse a choice that names no layer, or one that cannot be drawn afresh."""
    with random_state_kept():
        for layer in _chosen_layers(model, choice, argument):
            _with_fresh_weights(layer, argument)


def redraw(model: keras.Model, choice: Choice, seed: int, cycle: int) -> None:
    """Give the chosen layers new weights, which depend on `seed` and `cycle` alone."""
    redrawn = []
    with random_state_kept():
        random.seed(f"{seed}/{cycle}")  # Keras's initializers take their seeds from here.
        for layer in _chosen_layers(model, choice):
            # A layer's statistics go with its weights, unless some of those are frozen. The kernel
            # under LoRA, or a quantized one, is built frozen too, and is no statistic.
            is_pretrained = lora.adapter_of(layer) or layer.quantization_mode
            for weight, fresh in _with_fresh_weights(layer):
                if weight.trainable or not (fresh.trainable or is_pretrained):
                    weight.assign(fresh.value)
                    redrawn.append(weight)
        optimizers.forget(model.optimizer, redrawn)


def _chosen_layers(
    model: keras.Model, choice: Choice, argument: str = "reinitialize"
) -> list[keras.Layer]:
    """The chosen layers that have trainable weights of their own, from input to output."""

    def learning(outer: keras.Layer) -> list[keras.Layer]:
        owners = {
            id(weight): layer
            for layer in layer_utils.all_layers(outer)
            for weight in layer_utils.own_weights(layer)
        }
        return list({id(one := owners[id(w)]): one for w in outer.trainable_weights}.values())

    layers = learning(model)
    if isinstance(choice, int):
        if choice > len(layers):
            raise ValueError(
                f"{argument}={choice}, but the model has {len(layers)} layers with trainable "
                'weights. Pass a smaller number, or "all".'
            )
        return layers[-choice:]
    if isinstance(choice, str):
        return layers
    chosen: set[int] = set()
    for name in choice:
        named = [layer for layer in layer_utils.all_layers(model) if layer.name == name]
        if not named:
            raise ValueError(
                f"`{argument}` names '{name}', and the model has no such layer. Its last layers "
                f"with trainable weights are {[layer.name for layer in layers[-10:]]}."
            )
        chosen.update(id(inner) for layer in named for inner in learning(layer))
    if not chosen:
        raise ValueError(f"`{argument}` names only layers with nothing to train: {choice}.")
    return [layer for layer in layers if id(layer) in chosen]


def _with_fresh_weights(
    layer: keras.Layer, argument: str = "reinitialize"
) -> list[tuple[keras.Variable, ...]]:
    try:
        with keras.saving.custom_object_scope(copying.own_objects(layer)):
            twin = layer.from_config(_unseeded(layer.get_config()))
            if not twin.built:
                twin.build_from_config(layer.get_build_config())
        pairs = list(zip(*map(comparing.own_in_order, (layer, twin)), strict=True))
        if any(own.shape != fresh.shape for own, fresh in pairs):
            raise ValueError("the layer that its config describes has other weights.")
    except Exception as error:
        raise ValueError(
            f"`{argument}` cannot draw '{layer.name}' afresh. Give it `get_config` and `build` "
            f"methods, or leave it out. Keras said: {error}"
        ) from error
    return pairs


def _unseeded(config: Any) -> Any:
    """`config` without its seeds, which would give every cycle the same weights."""
    if not isinstance(config, dict):
        return config
    return {key: None if key == "seed" else _unseeded(value) for key, value in config.items()}
