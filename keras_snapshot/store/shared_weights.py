"""Snapshots that hold only what differs from one shared file. `docs/store.md` has the format."""

import dataclasses
import math
from typing import Any, Self

import keras
import msgspec
import numpy as np
import xxhash

from keras_snapshot.compat import layer_utils
from keras_snapshot.compat.backend import host_view
from keras_snapshot.store.manifest import check_shared_name
from keras_snapshot.utils import comparing, frozen, lora

SUFFIX = ".npz"
LEAST_BYTES, _LEAST_SHARE = 2**18, 0.25  # Of frozen weights, below which each file is whole.


@dataclasses.dataclass(frozen=True)
class SharedFile:
    """An ordinary Keras file of the model, with no LoRA factor merged into it."""

    file: str
    sha256: str
    model: str  # A digest of its layers and their settings.
    order: int  # The `order_of` its weights.
    checksums: list[int | None]  # Of each weight. The file has no LoRA factor.

    def __post_init__(self) -> None:
        check_shared_name(self.file)


@dataclasses.dataclass(frozen=True)
class Header:
    shared: SharedFile
    layouts: list[list[Any]]  # The `lora.layout_of` each layer.


@dataclasses.dataclass(frozen=True)
class Changes:
    """What a snapshot's file holds: a header, and the values of weights by their place."""

    header: Header
    arrays: dict[int, Any]

    @classmethod
    def read(cls, path: str) -> Self:
        with open(path, "rb") as opened, np.load(opened) as file:
            header = msgspec.json.decode(file["header"].tobytes(), type=Header)
            return cls(header, {int(key): file[key] for key in file if key != "header"})

    def write(self, path: str) -> None:
        header = np.frombuffer(msgspec.json.encode(self.header), "uint8")
        with open(path, "wb") as file:
            np.savez(file, header=header, **{str(key): one for key, one in self.arrays.items()})

    def values_for(self, weights: list[keras.Variable]) -> dict[int, Any]:
        """By the `id` of each of a model's `weights_in_order` that the file has."""
        pairs = ((weights[place], array) for place, array in self.arrays.items())
        # NumPy's format has no name for a type such as bfloat16.
        return {
            id(one): own.view(one.dtype) if own.dtype.kind == "V" else own for one, own in pairs
        }


class Comparison:
    """One reading of a model's weights, to hold against a shared file."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._weights = model, frozen.weights_in_order(model)
        factors, self._frozen = lora.factor_ids(model), frozen.frozen_ids(model)
        self._checksums = [None if id(one) in factors else checksum(one) for one in self._weights]
        policies = [layer.dtype_policy.name for layer in layer_utils.all_layers(model)]
        self._digest = comparing.digest_of([comparing.describe(model), policies])

    def fits(self, shared: SharedFile) -> bool:
        """Whether that is a file of this model, with at least half of its frozen weights."""
        if shared.model != self._digest:
            return False
        own = [one for one in self._weights if id(one) in self._frozen]
        lost = [one for one in self._changed(shared).values() if id(one) in self._frozen]
        return 2 * bytes_of(lost) <= bytes_of(own)

    def as_shared(self, file: str, sha256: str) -> SharedFile:
        return SharedFile(file, sha256, self._digest, order_of(self._model), self._checksums)

    def changes_from(self, shared: SharedFile) -> Changes:
        header = Header(shared, list(map(lora.layout_of, layer_utils.wired_layers(self._model))))
        return Changes(header, {key: host_view(one) for key, one in self._changed(shared).items()})

    def _changed(self, shared: SharedFile) -> dict[int, keras.Variable]:
        each = enumerate(zip(self._weights, self._checksums, shared.checksums, strict=True))
        return {place: one for place, (one, own, theirs) in each if own is None or own != theirs}


def is_worth_it(model: keras.Model) -> bool:
    """Whether much of `model` is frozen, and its weights are all that training can change."""
    ids = frozen.frozen_ids(model)
    size = bytes_of([one for one in model.weights if id(one) in ids])
    is_much = bool(ids) and size >= max(LEAST_BYTES, _LEAST_SHARE * bytes_of(model.weights))
    return is_much and not any(map(frozen.saves_itself, layer_utils.all_layers(model)))


def order_of(model: keras.Model) -> int:
    """A number that tells whether a model from the shared file has its weights in their places."""
    factors = lora.factor_ids(model)
    weights = (one for one in frozen.weights_in_order(model) if id(one) not in factors)
    return xxhash.xxh3_64_intdigest(b"".join(comparing.sample_of(host_view(w)) for w in weights))


def checksum(weight: keras.Variable) -> int:
    return xxhash.xxh3_64_intdigest(host_view(weight).ravel().view("uint8"))


def bytes_of(weights: list[keras.Variable]) -> int:
    return sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in weights)
