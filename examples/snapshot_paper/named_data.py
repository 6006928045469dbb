"""The data sets that come from tensorflow-datasets."""

import dataclasses
import functools

import keras
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from examples.snapshot_paper.arrays import Arrays

# The builder, the split to train on and the split to judge on.
SOURCES = {
    "cifar10": ("cifar10", "train", "test"),
    "cifar100": ("cifar100", "train", "test"),
    "svhn": ("svhn_cropped", "train+extra", "test"),
    "imagenet": ("imagenet2012", "train", "validation"),
}
SIDE, CROP = 256, 224


def load(name, data_dir):
    if keras.backend.backend() != "tensorflow":
        tf.config.set_visible_devices([], "GPU")  # TensorFlow would take the memory of them all.
    builder_name, *splits = SOURCES[name]
    builder = tfds.builder(builder_name, data_dir=data_dir)
    builder.download_and_prepare()
    if name == "imagenet":
        parts = [
            Photos(builder, one, range(builder.info.splits[one].num_examples)) for one in splits
        ]
    else:
        parts = [_in_memory(builder.as_dataset(split=one)) for one in splits]
    return *parts, builder.info.features["label"].num_classes


def _in_memory(examples):
    batches = examples.map(lambda one: (one["image"], tf.cast(one["label"], "int32"))).batch(1000)
    return Arrays(*map(np.concatenate, zip(*batches.as_numpy_iterator(), strict=True)))


@dataclasses.dataclass
class Photos:
    """Like `Arrays`, for images too many for memory. Each becomes its central square of 256."""

    builder: tfds.core.DatasetBuilder
    split: str
    rows: range
    margin = (SIDE - CROP) // 2

    def __len__(self):
        return len(self.rows)

    def checksum(self):
        return f"{self.builder.info.full_name}: {len(self)}"  # Reading them all takes too long.

    def sample(self):
        return next(self._encoded().map(self._decoded).batch(500).as_numpy_iterator())[0]

    def divided(self, held_out, kept):
        parts = self.rows[held_out : held_out + kept], self.rows[:held_out]
        return tuple(dataclasses.replace(self, rows=rows) for rows in parts)

    def for_training(self, batch_size, seed, epochs):
        def one_epoch(epoch):
            own = int(np.random.default_rng([seed, epoch]).integers(1, 2**31))
            order = tfds.ReadConfig(shuffle_seed=own, shuffle_reshuffle_each_iteration=False)
            examples = self._encoded(shuffle_files=True, read_config=order)
            examples = examples.shuffle(10_000, own, reshuffle_each_iteration=False)
            return examples.take(len(self) // batch_size * batch_size)

        examples = functools.reduce(tf.data.Dataset.concatenate, map(one_epoch, epochs)).repeat()
        examples = examples.map(self._decoded, num_parallel_calls=tf.data.AUTOTUNE)
        return examples.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)

    def for_validation(self, batch_size):
        return {"validation_data": self.for_judging(batch_size)["x"]}

    def for_judging(self, batch_size):
        examples = self._encoded().map(self._decoded, num_parallel_calls=tf.data.AUTOTUNE)
        return {"x": examples.batch(batch_size).prefetch(tf.data.AUTOTUNE)}

    def _encoded(self, **options):
        return self.builder.as_dataset(
            split=f"{self.split}[{self.rows.start}:{self.rows.stop}]",
            decoders={"image": tfds.decode.SkipDecoding()},
            **options,
        )

    def _decoded(self, example):
        image = self.builder.info.features["image"].decode_example(example["image"])
        side = tf.reduce_min(tf.shape(image)[:2])
        image = tf.image.resize_with_crop_or_pad(image, side, side)
        image = tf.image.resize(image, (SIDE, SIDE), antialias=True)
        return tf.saturate_cast(tf.round(image), "uint8"), tf.cast(example["label"], "int32")
