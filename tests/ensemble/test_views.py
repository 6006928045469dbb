"""Each member sees the input in its own fixed way."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.test_export import exports
from tests.ensemble.zoo import PIXELS, X, sequential
from tests.helpers import assert_close, classifier


def image_classifier():
    return sequential((5, 5, 4), layers.Flatten(), layers.Dense(3, "softmax"))


def down_and_left(images):
    return np.pad(images, [(0, 0), (1, 0), (0, 2), (0, 0)], mode="edge")[:, :-1, 2:]


@pytest.fixture
def viewed():
    """An ensemble with views, and what its members should predict."""
    members = [image_classifier() for _ in range(3)]
    views = [ks.ImageView(flip=True, shift=(1, -2)), layers.Rescaling(2.0), None]
    seen = [down_and_left(PIXELS[:, :, ::-1]), 2 * PIXELS, PIXELS]
    expected = np.stack([one.predict(x, verbose=0) for one, x in zip(members, seen, strict=True)])
    return ks.SnapshotEnsemble(members, views=views), expected


def test_views_apply_and_are_saved(viewed, tmp_path):
    ensemble, expected = viewed
    ensemble.save(tmp_path / "ensemble.keras")
    for model in ensemble, keras.saving.load_model(tmp_path / "ensemble.keras"):
        assert_close(model(PIXELS), expected.mean(axis=0))
        assert_close(model.predict_members(PIXELS, verbose=0), expected)


@exports
def test_views_are_exported(viewed, tmp_path):
    import tensorflow as tf

    ensemble, expected = viewed
    ensemble.export(tmp_path / "model", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "model"))
    assert_close(served.serve(PIXELS).numpy(), expected.mean(axis=0))


def test_a_view_is_undone_on_an_output_for_each_pixel():
    model = sequential((None, None, 4), layers.Conv2D(2, 1))
    ensemble = ks.SnapshotEnsemble([model] * 5, views=ks.ImageView.spread(5))
    inner = np.s_[:, 1:-1, 1:-1]
    assert_close(
        ensemble.predict(PIXELS, verbose=0)[inner], model.predict(PIXELS, verbose=0)[inner]
    )


def test_other_inputs_pass_and_channels_may_come_first():
    view = ks.ImageView(shift=(1, -2), data_format="channels_first")
    found = view({"image": np.moveaxis(PIXELS, 3, 1), "numbers": X})
    assert_close(found, {"image": np.moveaxis(down_and_left(PIXELS), 3, 1), "numbers": X})


@pytest.mark.parametrize("flip", [False, True])
def test_spread_views_all_differ_and_the_newest_is_plain(flip):
    views = [(view.flip, tuple(view.shift)) for view in ks.ImageView.spread(12, flip=flip)]
    assert len(set(views)) == 12
    assert views[-1] == (False, (0, 0))
    assert sum(flipped for flipped, _ in views) == 6 * flip


@pytest.mark.parametrize(
    ("model", "views", "x", "message"),
    [
        (
            lambda: sequential((5, 5, 4), layers.Conv2D(2, 1)),
            [layers.Rescaling(2.0)],
            PIXELS,
            "undo",
        ),
        (
            lambda: sequential((5, 5, 4), layers.Conv2D(2, 3)),
            [ks.ImageView(shift=(1, 0))],
            PIXELS,
            "cannot be undone",
        ),
        (classifier, [ks.ImageView(flip=True)], X, "needs a batch of images"),
        (image_classifier, [None, None], PIXELS, "for each of the 1 members"),
    ],
)
def test_views_that_cannot_work_are_errors(model, views, x, message):
    with pytest.raises(ValueError, match=message):
        ks.SnapshotEnsemble([model()], views=views)(x)
