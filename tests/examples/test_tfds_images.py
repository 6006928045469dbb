"""The example runs on real local data sets of tensorflow-datasets."""

import re
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.backends("tensorflow")


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Stores a data set and runs the example on it, with cloud look-ups off."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    from examples import tfds_images

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def run(name, shape, splits, label=None):
        features = {
            "picture": tfds.features.Image(shape=shape),
            "shade": label or tfds.features.ClassLabel(num_classes=2),
        }
        tfds.dataset_builders.store_as_tfds_dataset(
            name,
            "1.0.0",
            tfds.features.FeaturesDict(features),
            {split: list(enumerate(examples)) for split, examples in splits.items()},
            data_dir=tmp_path,
            disable_shuffling=True,
        )
        options = f"--data-dir {tmp_path} --out {tmp_path}/out --epochs 6 --batch-size 8 --size 8"
        monkeypatch.setattr(sys, "argv", ["tfds_images.py", name, *options.split()])
        tfds_images.main()
        assert (tmp_path / "out/serving/saved_model.pb").exists()
        return re.search(r"Ensemble accuracy on (\S+): (\S+)", capsys.readouterr().out).groups()

    return run


def shades(count, channels, side=None, labelled=True):
    """Dark and light pictures."""
    generator = np.random.default_rng(0)
    return [
        {
            "picture": generator.integers(
                0, 100, (side or 8 + i % 5, side or 12, channels), "uint8"
            )
            + 150 * (i % 2),
            "shade": i % 2 if labelled else -1,
        }
        for i in range(count)
    ]


def test_a_set_with_a_test_split(example):
    splits = {"train": shades(80, 1, side=6), "test": shades(10, 1, side=6)}
    assert example("grey_shades", (6, 6, 1), splits) == ("test", "1.0000")


def test_a_set_of_mixed_sizes_whose_test_split_has_no_labels(example):
    splits = {"train": shades(100, 3), "test": shades(4, 3, labelled=False)}
    assert example("mixed_shades", (None, None, 3), splits) == ("train[:10%]", "1.0000")


def test_a_set_without_classes_is_refused(example):
    with pytest.raises(SystemExit, match="does not give an image and one class"):
        example("no_classes", (6, 6, 1), {"train": shades(4, 1, side=6)}, label=np.int64)
