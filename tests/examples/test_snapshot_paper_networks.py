"""The networks have their published sizes, and each image is augmented in its own way."""

import keras
import numpy as np
import pytest

from examples.snapshot_paper import methods, networks
from examples.snapshot_paper.augmentation import CropAndFlip
from keras_snapshot.utils import trials
from tests.examples.paper_runs import shades


def build(name, side=32, classes=10, **options):
    options = {"augment": True, "dropout": 0, "l2": 0, **options}
    return networks.build(name, shades(4, side)[0], classes, **options)


def undrawn_weights(name):
    """Drawing them takes long. Keras would still do so at the end of this thread's next scope."""

    def weights():
        with keras.StatelessScope(initialize_variables=False):
            return build(name).trainable_weights

    return trials.run_isolated(weights)


def resnet(blocks, w):
    """3×3 kernels, and a scale and an offset after each. The shortcuts have no weights."""
    per_stage = 2 * blocks
    kernels = 3 * w + per_stage * w * w
    kernels += sum(n // 2 * n + (per_stage - 1) * n * n for n in (2 * w, 4 * w))
    return 9 * kernels + 2 * (w + per_stage * 7 * w) + (4 * w + 1) * 10


def densenet(layers, k):
    """Each layer normalizes all the channels before it, and adds `k`."""
    ends = [16 + block * layers * k for block in (1, 2, 3)]
    dense = sum(range(16, ends[2], k)) * (2 + 9 * k)
    transitions = sum(2 * n + n * n for n in ends[:2])
    return 9 * 3 * 16 + dense + transitions + 2 * ends[2] + (ends[2] + 1) * 10


def wide_resnet16_4():
    def block(inputs, outputs):
        shortcut = inputs * outputs if inputs != outputs else 0
        return 2 * inputs + 9 * inputs * outputs + 2 * outputs + 9 * outputs**2 + shortcut

    stages = sum(block(a, b) + block(b, b) for a, b in [(16, 64), (64, 128), (128, 256)])
    return 9 * 3 * 16 + stages + 2 * 256 + 257 * 10


@pytest.mark.parametrize(
    ("name", "by_hand", "millions"),
    [
        ("resnet20", resnet(3, 16), 0.3),
        ("resnet110", resnet(18, 16), 1.7),
        ("wide_resnet32", resnet(5, 64), 7.4),
        ("densenet40", densenet(12, 12), 1.0),
        ("densenet100", densenet(32, 24), 27.2),
        ("wide_resnet16_4", wide_resnet16_4(), 2.7),
    ],
)
def test_a_network_has_its_published_size(name, by_hand, millions):
    count = sum(np.prod(weight.shape) for weight in undrawn_weights(name))
    assert count == by_hand
    assert round(count / 1e6, 1) == millions


def test_a_shortcut_keeps_every_other_pixel_and_adds_zeros():
    model = build("resnet20", augment=False)
    add = [layer for layer in model.layers if isinstance(layer, keras.layers.Add)][3]
    pool = next(layer for layer in model.layers if isinstance(layer, keras.layers.MaxPooling2D))
    before, shortcut = keras.Model(model.input, [pool.input, add.input[1]]).predict_on_batch(
        shades(2, 32)[0]
    )
    np.testing.assert_array_equal(shortcut[..., :16], before[:, ::2, ::2])
    assert shortcut.shape == (2, 16, 16, 32)
    assert not shortcut[..., 16:].any()


def test_l2_adds_that_share_of_every_weight_to_its_gradient():
    model = build("convnet", 8, l2=0.01)
    squares = sum((weight.numpy() ** 2).sum() for weight in model.trainable_weights)
    found = sum(keras.ops.convert_to_numpy(loss) for loss in model.losses)
    assert found == pytest.approx(0.01 / 2 * squares, rel=1e-4)


def test_a_channel_that_never_varies_does_no_harm():
    images = shades(4)[0]
    images[..., 2] = 255
    model = networks.build("convnet", images, 2, augment=False, dropout=0, l2=0)
    assert np.isfinite(model.predict_on_batch(images)).all()


@pytest.mark.parametrize(
    ("name", "convolutions"),
    [("convnet", 0), ("resnet20", 2), ("small_resnet", 2), ("densenet40", 2), ("resnet50", 3)],
)
def test_the_recipe_redraws_the_last_block_and_the_head(name, convolutions):
    weights = undrawn_weights(name)
    owners = list(dict.fromkeys(weight.path.rpartition("/")[0] for weight in weights))
    last = owners[-methods.redraw_recipe(name)["reinitialize"] :]
    assert (
        sum(len(w.shape) == 4 for w in weights if w.path.rpartition("/")[0] in last) == convolutions
    )
    assert last[-1] == "label"
    assert methods.LAST_BLOCK_AND_HEAD.keys() == networks.NETWORKS.keys()


@pytest.mark.parametrize(("padding", "margin"), [(1, 0), (0, 1)])
def test_each_image_gets_its_own_crop_and_flip(padding, margin):
    image = np.arange(1, 41, dtype="float32").reshape(4, 5, 2)
    padded = np.pad(image, [(padding, padding), (padding, padding), (0, 0)])
    height, width = 4 - 2 * margin, 5 - 2 * margin
    crops = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
    possible = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    signs = np.resize(np.float32([1, -1]), (400, 1, 1, 1))  # To tell an image from its neighbours.
    layer = CropAndFlip(padding, margin)
    found = keras.ops.convert_to_numpy(layer(image * signs, training=True))
    assert {one.tobytes() for one in found * signs + 0} == possible
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(layer(image[None]))[0], crops[4])
