"""Fixed flips and shifts of images, as views for the members of an ensemble."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_snapshot.compat import layer_utils
from keras_snapshot.utils import arguments
from keras_snapshot.utils.arguments import MAX_SNAPSHOTS
from keras_snapshot.utils.input_specs import map_inputs

_DIAGONALS = ((1, 1), (-1, -1), (1, -1), (-1, 1))


@keras.saving.register_keras_serializable("keras_snapshot")
class ImageView(keras.layers.Layer):
    """Flips a batch of images from left to right, shifts it, or both, the same way every time.

    Of several inputs, those of rank 4 are taken for images, and the others pass unchanged.

    Args:
        flip: Whether to mirror the images.
        shift: The pixels to move them down and to the right. The edge fills the gap.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras's setting.

    Raises:
        ValueError: If `shift` is not a pair of whole numbers, or in a call, if no input is of rank
            4.

    Example:
        ```python
        ensemble = ks.SnapshotEnsemble.from_directory("run", views=ks.ImageView.spread(5))
        ```
    """

    def __init__(
        self,
        flip: bool = False,
        shift: Sequence[int] = (0, 0),
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        layer_utils.pass_inputs_through(self)
        if not arguments.is_sequence(shift) or len(shift) != 2:
            raise ValueError(f"`shift` must be a pair: (down, right). Received: {shift!r}.")
        if data_format not in (None, "channels_last", "channels_first"):
            raise ValueError(
                f"`data_format` must be channels_last or channels_first. Received: {data_format!r}."
            )
        self.flip = bool(flip)
        self.shift = tuple(arguments.whole_number("shift", n, -1024, 1024) for n in shift)
        self.data_format = data_format or keras.config.image_data_format()
        self.built = True

    @classmethod
    def spread(cls, num_members: int, *, flip: bool = True) -> list["ImageView"]:
        """A different view for each member, oldest first. The newest sees the image as it is.

        Args:
            num_members: How many views to make.
            flip: Whether every other view is mirrored. Turn it off where that changes the label,
                as with digits or text.

        Returns:
            A list of `num_members` views.
        """
        count = arguments.whole_number("num_members", num_members, maximum=MAX_SNAPSHOTS)
        rings = ((n * down, n * right) for n in itertools.count(1) for down, right in _DIAGONALS)
        shifts = itertools.islice(itertools.chain([(0, 0)] * (1 + flip), rings), count)
        return [cls(flip and age % 2 == 1, shift) for age, shift in enumerate(shifts)][::-1]

    def call(self, inputs: Any) -> Any:
        if not self._images(inputs):
            raise ValueError("ImageView needs a batch of images, of rank 4, among the inputs.")

        def view(tensor: Any) -> Any:
            if len(tensor.shape) != 4:
                return tensor
            return self._shifted(self._flipped(ops.convert_to_tensor(tensor)), 1)

        return map_inputs(view, inputs)

    def undo(self, output: Any, inputs: Any) -> Any:
        """Line up an output that has a value for each pixel with the images in `inputs`."""
        sides = [self._sides(tensor) for tensor in (output, *self._images(inputs))]
        if len(output.shape) != 4 or (any(self.shift) and sides[0] not in sides[1:]):
            raise ValueError(
                f"ImageView cannot be undone on an output of shape {tuple(output.shape)}. It needs "
                "a batch of images and, for a shift, one of the input's height and width."
            )
        return self._flipped(self._shifted(output, -1))

    def get_config(self) -> dict[str, Any]:
        own = {"flip": self.flip, "shift": self.shift, "data_format": self.data_format}
        return {**super().get_config(), **own}

    @property
    def _axes(self) -> tuple[int, int]:
        return (1, 2) if self.data_format == "channels_last" else (2, 3)

    def _images(self, inputs: Any) -> list[Any]:
        return [one for one in keras.tree.flatten(inputs) if len(getattr(one, "shape", ())) == 4]

    def _sides(self, images: Any) -> tuple[Any, ...]:
        return tuple(images.shape)[self._axes[0] : self._axes[1] + 1]

    def _flipped(self, images: Any) -> Any:
        return ops.flip(images, axis=self._axes[1]) if self.flip else images

    def _shifted(self, images: Any, direction: int) -> Any:
        for axis, pixels in zip(self._axes, self.shift, strict=True):
            if pixels:
                side = ops.shape(images)[axis]
                sources = ops.clip(
                    ops.arange(side, dtype="int32") - direction * pixels, 0, side - 1
                )
                images = ops.take(images, sources, axis=axis)
        return images
