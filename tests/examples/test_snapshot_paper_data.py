"""Each loader, on a small set in the true layout."""

import itertools

import numpy as np
import pytest

from examples.snapshot_paper import data, networks
from tests.examples.paper_runs import npz, shades, train
from tests.helpers import saved

X, Y = shades(82)
X_TEST, Y_TEST = shades(20)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x, y[:, None]),
        lambda x, y: (x, np.eye(2)[y]),
        lambda x, y: (x, y + 1.0),
        lambda x, y: (x, np.array(["dark", "light"])[y]),
        lambda x, y: (x.transpose(0, 3, 1, 2), y),
        lambda x, y: (x.astype("float64"), y),
    ],
    ids=["column", "one-hot", "from one", "names", "channels first", "float64"],
)
def test_an_npz_in_any_usual_form_gives_the_same_data(tmp_path, change):
    arrays = dict(zip(data.NPZ_KEYS, [*change(X, Y), *change(X_TEST, Y_TEST)], strict=True))
    training, test, classes = data.load(npz(tmp_path / "d.npz", **arrays))
    assert classes == 2
    for found, (x, y) in [(training, (X, Y)), (test, (X_TEST, Y_TEST))]:
        np.testing.assert_array_equal(found.images, x)
        np.testing.assert_array_equal(found.labels, y)


@pytest.mark.parametrize(
    ("part", "shape"), [(np.s_[..., 0], (8, 8, 1)), (np.s_[:, 0, 0], (1, 1, 3))]
)
def test_grey_images_and_tables_get_channels(tmp_path, part, shape):
    training, *_ = data.load(npz(tmp_path / "d.npz", x_train=X[part], x_test=X_TEST[part]))
    assert training.images.shape[1:] == shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"y_train": Y[1:]}, "a label for each"),
        ({"x_test": X_TEST[:, 1:]}, "of one shape"),
        ({"x_test": X_TEST / 255}, "same scale"),
        ({"x_train": X * np.nan}, "not finite"),
        ({"y_train": np.ones((82, 2))}, "one class for each"),
        ({"y_train": Y / 3}, "one class for each"),
        ({"y_test": Y_TEST * 0 - 1}, "no training image has"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        data.load(npz(tmp_path / "d.npz", **changes))


def test_a_source_is_named_or_refused(tmp_path):
    assert data.name_of(npz(tmp_path / "CIFAR-100.npz")) == "cifar100"
    assert data.name_of(npz(tmp_path / "My-set.npz")) == "My-set"
    for source in ("cifar1000", str(tmp_path)):
        with pytest.raises(SystemExit, match="none of these"):
            data.name_of(source)
    (tmp_path / "text.npz").write_text("text")
    with pytest.raises(SystemExit, match=r"no \.npz file"):
        data.load(str(tmp_path / "text.npz"))


def test_validation_images_are_training_images_that_are_not_trained_on(tmp_path):
    path = npz(tmp_path / "d.npz")
    parts = data.load(path, validation=30, train_size=40)[:2]
    assert [len(part) for part in parts] == [40, 30]
    found = {
        (x.tobytes(), y) for part in parts for x, y in zip(part.images, part.labels, strict=True)
    }
    assert len(found) == 70
    assert found < {(x.tobytes(), y) for x, y in zip(X, Y, strict=True)}
    with pytest.raises(SystemExit, match="too few"):
        data.load(path, validation=30, train_size=60)


def test_an_epoch_has_its_own_order_and_no_image_twice(tmp_path):
    training, *_ = data.load(npz(tmp_path / "d.npz"))

    def images(seed, first_epoch, batches):
        source = training.for_training(16, seed, range(first_epoch, 9))
        return [x.tobytes() for batch in batches for x in source[batch][0]]

    second = images(0, 0, range(5, 10))
    assert len(set(second)) == 80
    assert second == images(0, 1, range(5))
    assert second != images(0, 0, range(5))
    assert second != images(1, 1, range(5))


def test_tiny_imagenet(tmp_path, run):
    pillow = pytest.importorskip("PIL.Image")
    folder, names = tmp_path / "tiny-imagenet-200", ["n01443537", "n02124075"]

    def write(path, image, grey):
        path.parent.mkdir(parents=True, exist_ok=True)
        pillow.fromarray(image[..., 0] if grey else image).save(path, "JPEG")

    for i, (image, label) in enumerate(zip(*shades(32, 64), strict=True)):
        write(folder / f"train/{names[label]}/images/{names[label]}_{i}.JPEG", image, i == 3)
    lines = []
    for i, (image, label) in enumerate(zip(*shades(12, 64), strict=True)):
        write(folder / f"val/images/val_{i}.JPEG", image, i == 3)
        lines.append(f"val_{i}.JPEG\t{names[label]}\t0\t32\t44\t62\n")
    (folder / "wnids.txt").write_text("\n".join(names[::-1]) + "\n")
    (folder / f"train/{names[0]}/{names[0]}_boxes.txt").write_text("boxes")
    with pytest.raises(SystemExit, match=r"val_annotations\.txt"):
        data.load(str(folder))
    (folder / "val/val_annotations.txt").write_text("".join(lines))

    training, test, classes = data.load(str(folder))
    assert (training.images.shape, test.images.shape, classes) == (
        (32, 64, 64, 3),
        (12, 64, 64, 3),
        2,
    )
    for part in training, test:
        np.testing.assert_array_equal(part.images.mean(axis=(1, 2, 3)) > 125, part.labels)
    assert data.name_of(str(folder)) == "tiny_imagenet"


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Stores examples where a real builder finds them prepared, with cloud look-ups off."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def no_download(*args, **kwargs):
        raise AssertionError("The stored data set was not found.")

    def store(name, splits, **other_fields):
        builder = tfds.builder(name, data_dir=tmp_path)
        examples = {
            split: [
                (i, {"image": image, "label": label, **other_fields})
                for i, (image, label) in enumerate(zip(*pairs, strict=True))
            ]
            for split, pairs in splits.items()
        }
        tfds.dataset_builders.store_as_tfds_dataset(
            name, str(builder.version), builder.info.features, examples, data_dir=tmp_path
        )
        monkeypatch.setattr(type(builder), "_download_and_prepare", no_download)

    return store


@pytest.mark.parametrize(
    ("name", "builder", "fields", "expected"),
    [
        ("cifar10", "cifar10", {"id": "a"}, (10, 4, 10)),
        ("cifar100", "cifar100", {"id": "a", "coarse_label": 7}, (10, 4, 100)),
        ("svhn", "svhn_cropped", {"id": "a"}, (16, 4, 10)),
    ],
)
@pytest.mark.backends("tensorflow")
def test_a_data_set_by_name(prepare, tmp_path, name, builder, fields, expected):
    sizes = {"train": 10, "test": 4, **({"extra": 6} if name == "svhn" else {})}
    prepare(builder, {split: shades(count, 32) for split, count in sizes.items()}, **fields)
    training, test, classes = data.load(name, tmp_path)
    assert (len(training), len(test), classes) == expected
    assert {one.tobytes() for one in test.images} == {one.tobytes() for one in shades(4, 32)[0]}
    for part in training, test:
        np.testing.assert_array_equal(part.images.mean(axis=(1, 2, 3)) > 125, part.labels)


@pytest.mark.backends("tensorflow")
def test_imagenet_is_streamed(prepare, tmp_path, run, monkeypatch):
    def photos(count):
        images, labels = shades(count, 60)
        return [image[: 30 + i, :45] for i, image in enumerate(images)], labels

    prepare("imagenet2012", {"train": photos(26), "validation": photos(6)}, file_name="a.JPEG")
    training, held_out, classes = data.load("imagenet", tmp_path, validation=8)
    assert (len(training), len(held_out), classes) == (18, 8, 1000)

    def images(first_epoch, batches):
        source = training.for_training(4, 0, range(first_epoch, 2)).as_numpy_iterator()
        return [one.tobytes() for x, _ in itertools.islice(source, batches) for one in x]

    both = images(0, 8)
    assert len(set(both[:16])) == 16
    assert both[:16] != both[16:] == images(1, 4)
    assert not {one.tobytes() for one in held_out.sample()} & set(both)

    def brightness(x, dropout):  # ResNet-50 would take minutes.
        assert x.shape[1:] == (224, 224, 3)
        return networks.layers.GlobalAveragePooling2D()(x)

    monkeypatch.setitem(networks.NETWORKS, "convnet", brightness)
    text = f"--method snapshot --batch-size 4 --learning-rate 1 --data-dir {tmp_path}"
    result = train("imagenet", run, text)
    assert saved(run / "run", "step") == [12, 24]
    assert (result["error"], result["with_views"]["error"], result["judged_images"]) == (0, 0, 6)
