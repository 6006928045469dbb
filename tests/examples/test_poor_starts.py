import json

import keras
import numpy as np
import pytest

import keras_snapshot as ks

pytest.importorskip("matplotlib")

from examples.poor_starts import appendix, convnet, images, network


def test_a_stage_is_the_pooled_modulus_of_a_complex_convolution():
    model = network.build((48, 48, 3), 2, (2, 2, 2, 2))
    pool = next(one for one in model.layers if isinstance(one, keras.layers.AveragePooling2D))
    image = np.random.default_rng(0).random((1, 48, 48, 3), "float32")
    parts = model.get_weights()[0]
    patches = np.lib.stride_tricks.sliding_window_view(image[0] - image.mean(), (5, 5), (0, 1))
    found = np.abs(np.einsum("hwcij,ijco->hwo", patches, parts[..., :2] + 1j * parts[..., 2:]))
    expected = found.reshape(22, 2, 22, 2, 2).mean(axis=(1, 3))
    stage = keras.Model(model.input, pool.output)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(stage(image))[0], expected, atol=1e-5)


def test_the_network_has_the_papers_size():
    model = network.build((128, 128, 3), 10, network.PAPER_WIDTHS)
    filters = 25 * 3 * 16 + 9 * (16 * 64 + 64 * 256 + 256 * 256)
    assert model.count_params() == 2 * filters + (6 * 6 * 256 + 2) * 10


def test_the_convnet_command_reads_folders_and_draws(tmp_path, monkeypatch):
    pytest.importorskip("PIL")
    for part in ("train", "val"):
        for name, stripe in (("flat", 100), ("striped", 255)):
            (folder := tmp_path / part / name).mkdir(parents=True)
            pixels = np.resize(np.uint8([100] * 12 + [stripe] * 12), (70, 80, 3))
            keras.utils.save_img(folder / "one.PNG", pixels, scale=False)
            (folder / ".DS_Store").touch()
    (x, y), _ = images.load(tmp_path, 64)
    assert (x.shape, list(y)) == ((2, 64, 64, 3), [0, 1])
    np.testing.assert_allclose(x[0], 100 / 255)
    monkeypatch.setattr(convnet, "RATES", {100: (0.1,), 1: (0.1,)})
    monkeypatch.setattr(convnet, "MOMENTA", {"roll-off": {}})
    convnet.main(f"--data {tmp_path} --out {tmp_path}/out --narrow --epochs 4 0".split())
    (result,) = json.loads((tmp_path / "out/convnet.json").read_text())
    assert result["loss"] < np.log(2)
    drawn = {path.name for path in (tmp_path / "out").glob("*.png")}
    assert drawn == {"convnet_batch_100.png", "convnet_cv.png"}
    with pytest.raises(SystemExit, match="train/CLASS"):
        images.load(tmp_path / "out", 64)


def test_an_npz_is_scaled_and_resized(tmp_path):
    grey, labels = np.full((4, 96, 96), 51, "uint8"), np.arange(4)[:, None]
    np.savez(tmp_path / "d.npz", x_train=grey, y_train=labels, x_test=grey, y_test=labels)
    (x, y), (_, held) = images.load(tmp_path / "d.npz", 48, validation=1)
    np.testing.assert_allclose(x, np.full((3, 48, 48, 1), 0.2), rtol=1e-5)
    assert sorted([*y, *held]) == [0, 1, 2, 3]


def test_measured_cv_is_the_appendixs():
    thetas = np.array([0.1, 1, 30])
    found = appendix.measured_cv(thetas, 10_000, seed=0)
    np.testing.assert_allclose(found, 2 * thetas / (thetas**2 + 1), rtol=0.03)


def test_the_handover_beats_both_of_its_parts():
    flips = appendix.coin_flips(0, 500, 50)
    robbins_monro, secant, both = (
        np.median(np.abs(appendix.iterate(1e6, flips, size)[-1])) for size in (np.inf, -1, 2)
    )
    assert robbins_monro > 1000
    assert secant > 0.5
    assert both < 0.1


def test_rolloff_arrives_with_momentum_and_stays_without():
    thetas, momenta = appendix.descend(ks.RolloffSGD(appendix.RATE), 200, seed=0)
    assert np.abs(thetas[:110]).min() < 3 < 100 < appendix.START * (1 - 2 * appendix.RATE) ** 110
    assert momenta[-1] == 0


def test_the_appendix_command_draws(tmp_path):
    appendix.main(["--out", str(tmp_path), "--steps", "10"])
    assert (tmp_path / "appendix.png").read_bytes().startswith(b"\x89PNG")
