"""Segment discs and squares in made-up noisy pictures, with a small U-Net and mirrored views."""

import keras
import numpy as np
from keras import layers

import keras_snapshot as ks
from examples.jobs.common import parse_options, served


def pictures(count, side=24):
    generator = np.random.default_rng(0)
    grid = np.stack(np.mgrid[:side, :side])
    disc, square = abs(grid - generator.integers(4, side - 4, (2, count, 2, 1, 1)))
    masks = np.where(square.max(axis=1) < 5, 2, np.hypot(disc[:, 0], disc[:, 1]) < 6)
    images = np.eye(3)[masks] + generator.normal(0, 0.8, (count, side, side, 3))
    return images.astype("float32"), masks


def build_model():
    def convolved(x, filters):
        return layers.Conv2D(filters, 3, padding="same", activation="relu")(x)

    image = keras.Input((None, None, 3), name="image")
    fine = convolved(image, 8)
    coarse = convolved(convolved(layers.MaxPooling2D()(fine), 16), 16)
    x = convolved(layers.Concatenate()([fine, layers.UpSampling2D()(coarse)]), 8)
    return keras.Model(image, layers.Conv2D(3, 1, name="mask")(x))


def main():
    options = parse_options("segmentation", __doc__, epochs=12)
    keras.utils.set_random_seed(0)
    x, y = pictures(400)

    model, loss = build_model(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    snapshots = ks.SnapshotCheckpoint(options.out / "run", num_snapshots=3, member_weights="equal")
    model.fit(x[:320], y[:320], 16, epochs=options.epochs, callbacks=[snapshots], verbose=2)

    views = [None, ks.ImageView(flip=True), None]
    ensemble = ks.SnapshotEnsemble.from_directory(options.out / "run", views=views)
    print(ks.report(ensemble, x[320:], y[320:]))
    masks = served(ensemble, options.out, image=x[320:])["mask"].argmax(axis=-1)
    print(f"Served accuracy {(masks == y[320:]).mean():.3f}")


if __name__ == "__main__":
    main()
