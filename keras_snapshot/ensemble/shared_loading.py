"""Making the members whose snapshots lean on one shared file, which is opened only once."""

import keras

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.compat.evaluation import on_host
from keras_snapshot.store import shared_weights
from keras_snapshot.store.shared_weights import Changes
from keras_snapshot.utils import copying, frozen, lora


class SharedModel:
    """The model of a shared file. It becomes the first member, and the others are copies of it.

    Args:
        model: As it was loaded from the file that the user knows as `shown`.
        changes: The first member's.
    """

    def __init__(self, model: keras.Model, shown: str, changes: Changes) -> None:
        self.first, self._layouts = model, changes.header.layouts
        self._layers = layer_utils.wired_layers(model)
        self._weights = frozen.weights_in_order(model)
        if shared_weights.order_of(model) != changes.header.shared.order:
            raise ValueError(
                f"The model from {shown} has other weights than the run's, or has them in another "
                "order. Load it with the code and the libraries that trained it."
            )
        values = changes.values_for(self._weights)
        self._shared_values = {id(w): on_host(w) for w in self._weights if id(w) in values}
        copying.set_weights(model, [(w, values[id(w)]) for w in self._weights if id(w) in values])
        self._frozen = frozen.frozen_ids(model)
        for layer in self._layers:  # Such as an adapted `Normalization`.
            if not (layer_utils.made_to_train(layer) or getattr(layer, "stateful", False)):
                self._frozen.update(map(id, layer_utils.own_weights(layer)))

    def copy_for(self, changes: Changes, own_places: set[int]) -> keras.Model:
        """A further member. The layers at `own_places` differ in their settings."""
        layouts = changes.header.layouts
        differ = [p for p, layout in enumerate(layouts) if layout != self._layouts[p]]
        stateful = [p for p, one in enumerate(self._layers) if getattr(one, "stateful", False)]
        own = [self._layers[place] for place in {*own_places, *differ, *stateful}]
        thawed = {id(w) for place in differ for w in layer_utils.own_weights(self._layers[place])}
        values = {**self._shared_values, **changes.values_for(self._weights)}
        for weight in self._weights:
            if id(weight) not in values and (
                id(weight) in thawed or id(weight) not in self._frozen
            ):
                values[id(weight)] = host_view(weight)
        # A backend may take an array's memory for its own.
        copies = {key: value.copy() for key, value in values.items()}
        member = frozen.copy_sharing(self.first, copies, set(map(id, own)))
        lora.set_layouts(member, layouts if differ else ())
        return member
