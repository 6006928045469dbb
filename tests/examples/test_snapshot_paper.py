import json
import sys

import keras
import numpy as np
import pytest

from examples.snapshot_paper import __main__ as runner
from examples.snapshot_paper import data, networks, table
from tests.helpers import manifest, saved


@pytest.mark.parametrize(
    ("method", "steps"),
    [
        ("single", [20]),
        ("nocycle", [10, 20]),
        ("best --first-cycle 0.6 --reinitialize 1", [12, 20]),
        ("best --first-cycle 0.6 --reinitialize 0 --triangular", [12, 20]),
    ],
)
def test_a_method_learns_and_writes_its_result(tmp_path, monkeypatch, method, steps):
    labels = np.arange(80) % 2
    images = np.random.default_rng(0).integers(0, 100, (80, 8, 8)) + 150 * labels[:, None, None]
    images = images.astype("uint8")
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    command = (
        f"run --network convnet --data {tmp_path}/d.npz --out {tmp_path} --method {method} "
        "--epochs 4 --batch-size 16 --num-snapshots 2 --learning-rate 0.02 --no-augment"
    )
    monkeypatch.setattr(sys, "argv", command.split())
    runner.main()
    result = json.loads((tmp_path / "result.json").read_text())
    assert manifest(tmp_path / "run")["plan"]["snapshot_steps"] == steps
    assert saved(tmp_path / "run", "step") == steps
    assert (result["error"], len(result["members"])) == (0, len(steps))
    assert "| 2 | 0.00 ± 0.00 |" in table.table([tmp_path / "result.json"] * 2)


def test_wide_resnet_has_its_published_size():
    def block(inputs, outputs):
        shortcut = inputs * outputs if inputs != outputs else 0
        return 2 * inputs + 9 * inputs * outputs + 2 * outputs + 9 * outputs**2 + shortcut

    stages = sum(block(a, b) + block(b, b) for a, b in [(16, 64), (64, 128), (128, 256)])
    images = np.random.default_rng(0).integers(0, 255, (2, 32, 32, 3), "uint8")
    model = networks.build("wide_resnet16_4", images, 100, augment=True, dropout=0, l2=0)
    count = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert count == 9 * 3 * 16 + stages + 2 * 256 + 257 * 100


def test_each_image_gets_its_own_crop_and_flip():
    image = np.arange(1, 10, dtype="float32").reshape(3, 3)
    padded = np.pad(image, 1)
    crops = [padded[i : i + 3, j : j + 3] for i in range(3) for j in range(3)]
    possible = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    batch = np.tile(image[None, :, :, None], (400, 1, 1, 1))
    found = keras.ops.convert_to_numpy(data.CropAndFlip(1)(batch, training=True))
    assert {one.tobytes() for one in found} == possible
