"""Reading a run's snapshots as weights for its model, with no copy of what is frozen."""

import functools

import keras
import numpy as np

from keras_snapshot.callbacks import candidates
from keras_snapshot.compat import evaluation, layer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.scoring.validation import Weights
from keras_snapshot.store import shared_weights
from keras_snapshot.store.directory import RunDirectory
from keras_snapshot.store.manifest import Snapshot
from keras_snapshot.store.shared_weights import Changes
from keras_snapshot.utils import frozen, model_files


class StoredWeights:
    """For use while the weights of `model` stay as they are. It never changes them."""

    def __init__(self, model: keras.Model, directory: RunDirectory, frozen_ids: set[int]) -> None:
        self._model, self._directory = model, directory
        self._weights, self._frozen = frozen.weights_in_order(model), frozen_ids
        self._shared: dict[str, Weights] = {}  # What has been read of each shared file.

    def of(self, snapshot: Snapshot) -> Weights:
        """Those that change, and any that have been frozen since at other values."""
        with self._directory.local_file(snapshot.file, snapshot.sha256) as path:
            if snapshot.shared_file is None:
                found = self._read(path, self._weights)
            else:
                found = self._completed(Changes.read(path))
        fixed = (one for one in self._weights if id(one) in found and id(one) in self._frozen)
        same = {id(one) for one in fixed if np.array_equal(host_view(one), found[id(one)])}
        return {key: value for key, value in found.items() if key not in same}

    @functools.cached_property
    def _checksums(self) -> list[int]:
        return list(map(shared_weights.checksum, self._weights))

    def _completed(self, changes: Changes) -> Weights:
        shared, found = changes.header.shared, changes.values_for(self._weights)
        each = zip(self._weights, self._checksums, shared.checksums, strict=True)
        rest = [(one, own == theirs) for one, own, theirs in each if id(one) not in found]
        found |= candidates.read([w for w, same in rest if same and id(w) not in self._frozen])
        others = [one for one, same in rest if not same]
        known = self._shared.setdefault(shared.file, {})
        if unread := [one for one in others if id(one) not in known]:
            with self._directory.shared_file(shared) as path:
                known |= self._read(path, unread)
        return found | {id(one): known[id(one)] for one in others}

    def _read(self, path: str, variables: list[keras.Variable]) -> Weights:
        """Their values in a Keras file of the model, of which only their layers are loaded."""
        wanted, loaded, skipped = set(map(id, variables)), [], []
        for layer in layer_utils.all_layers(self._model):
            own = layer_utils.own_weights(layer)
            if own and wanted.isdisjoint(map(id, own)):
                skipped.append(layer)
            else:
                loaded += own
        # A wrapped PyTorch module loads in place, so it is given copies to load into.
        copies = candidates.read(loaded)
        with evaluation.holding(loaded, [copies[id(one)] for one in loaded]):
            model_files.load_weights(self._model, path, but=skipped)
            return candidates.read(variables)
