"""One network made from an ensemble is right, or there is a message."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import expit, logit, softmax

import keras_snapshot as ks
from keras_snapshot.tuning import batch_statistics
from tests.ensemble.zoo import SPARSE, Subclassed, sequential
from tests.helpers import assert_close, blobs, classifier
from tests.tuning.test_average_weights import neighbours
from tests.tuning.test_distill import first_loss

X, Y = blobs(640)


def normalized():
    blocks = [[layers.Dense(6), layers.BatchNormalization(), layers.ReLU()] for _ in range(2)]
    return sequential((4,), *blocks[0], *blocks[1], layers.Dense(3, "softmax"))


def ensemble_of(build, loss=SPARSE, **options):
    members = neighbours(build, 2)
    members[-1].compile("sgd", loss, **options)
    return ks.SnapshotEnsemble(members)


def streamed(*arrays, size=32):
    return (tuple(one[at : at + size] for one in arrays) for at in range(0, len(arrays[0]), size))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_value_in_the_inputs_is_named(value):
    ensemble, x = ensemble_of(normalized), X.copy()
    x[600, 0] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        ks.average_weights(ensemble, x)
    with pytest.raises(ValueError, match=r"NaN (or|and) infinity"):
        ks.distill(ensemble, x, epochs=1, verbose=0)


@pytest.mark.parametrize("where", ["inputs", "labels"])
def test_a_student_of_ones_own_gets_its_weights_back(where):
    ensemble, student = ensemble_of(lambda: classifier(None, 1), "mse"), classifier(None, 1)
    data, before = {"inputs": X.copy(), "labels": X[:, :1].copy()}, student.get_weights()
    data[where][300] = np.nan
    with pytest.raises(ValueError, match=r"stopped in epoch 1.*first weights again"):
        ks.distill(ensemble, streamed(*data.values()), student=student, steps=20, verbose=0)
    assert_close(student.get_weights(), before, atol=0)


def test_a_rate_that_ruins_the_student_is_named():
    members = neighbours(lambda: classifier(None, 1), 2)
    with pytest.warns(UserWarning, match="made the student worse"):
        ks.distill(
            ks.SnapshotEnsemble(members),
            X,
            optimizer=keras.optimizers.Adam(9.0),
            epochs=1,
            verbose=0,
        )


@pytest.mark.parametrize("size", [1, 3, 32])
def test_statistics_depend_on_neither_the_size_nor_the_order_of_batches(size):
    ensemble, x = ensemble_of(normalized), X[np.argsort(X[:, 0])]
    network = ks.average_weights(ensemble, streamed(x, size=size))
    hidden = x
    for layer in network.layers[:4]:
        hidden = ops.convert_to_numpy(layer(hidden))
    assert_close(network.layers[4].moving_mean, hidden.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(network.layers[4].moving_variance.numpy(), hidden.var(axis=0), 0.1)


def test_a_long_pass_is_sampled_evenly_without_its_samples_of_no_weight(monkeypatch):
    monkeypatch.setattr(batch_statistics, "MAX_ROWS", 500)
    numbers = np.arange(20_000)
    batches = (batch_statistics.Batch(x, None, x % 2) for (x,) in streamed(numbers, size=50))
    kept = np.concatenate(batch_statistics.mixed_batches(batches))
    assert 400 <= len(set(kept)) == len(kept) <= 750
    assert (kept % 2).all()
    assert np.histogram(kept, 4, (0, 20_000))[0].min() > len(kept) / 6


def test_too_few_samples_for_statistics_are_refused():
    with pytest.raises(ValueError, match="on 1 samples"):
        ks.average_weights(ensemble_of(normalized), X[:1])


@pytest.mark.slow
def test_distilling_on_batches_of_one_keeps_the_statistics():
    ensemble = ensemble_of(normalized)
    student = ks.distill(ensemble, X[:200], batch_size=1, epochs=1, verbose=0)
    assert_close(student.predict(X, verbose=0), ensemble.predict(X, verbose=0), atol=0.05)


def test_a_few_images_have_statistics_enough():
    def convnet():
        return sequential((4, 4, 1), layers.BatchNormalization(momentum=0), layers.Conv2D(1, 1))

    ensemble, x = ensemble_of(convnet, "mse"), X[:32].reshape(8, 4, 4, 1) + 50
    student = ks.distill(ensemble, x[:2], student=convnet(), epochs=1, verbose=0)
    assert_close(student.layers[0].moving_mean.numpy()[0], x[:2].mean(), atol=1e-3)
    averaged = ks.average_weights(ensemble, x)
    assert_close(averaged.layers[0].moving_mean.numpy()[0], x.mean(), atol=1e-3)


def test_a_last_batch_of_one_leaves_the_statistics_alone():
    ensemble, still = ensemble_of(normalized), keras.optimizers.SGD(0.0)

    def statistics(rows):
        batches = streamed(X[:rows])
        options = {"optimizer": still.from_config(still.get_config()), "steps": -(-rows // 32)}
        return ks.distill(ensemble, batches, epochs=1, verbose=0, **options).get_weights()

    assert_close(statistics(65), statistics(64), atol=1e-6)
    assert not np.allclose(statistics(64)[4], ensemble.members[-1].get_weights()[4], atol=1e-5)


def test_members_that_need_their_view_are_not_averaged():
    ensemble = ks.SnapshotEnsemble(neighbours(classifier, 2), views=[layers.Rescaling(-3.0)] * 2)
    with pytest.raises(ValueError, match="need their views"):
        ks.average_weights(ensemble, X)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_a_class_that_is_ruled_out_stays_so(kind, labelled):
    def build():
        inputs = keras.Input((4,))
        logits = ops.where(np.array([True, True, False]), layers.Dense(3)(inputs), -np.inf)
        return keras.Model(inputs, logits if kind == "logits" else layers.Softmax()(logits))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=kind == "logits")
    ensemble = ensemble_of(build, loss)
    networks = (
        ks.distill(ensemble, X, Y % 2 if labelled else None, epochs=1, verbose=0),
        ks.average_weights(ensemble, X),
    )
    read = (lambda z: softmax(z, -1)) if kind == "logits" else np.asarray
    for network in networks:
        found = read(network.predict(X, verbose=0))
        assert_close(found, read(ensemble.predict(X, verbose=0)), atol=0.05)
        assert not found[:, 2].any()


def ignoring_negatives(y, p):
    each = keras.losses.sparse_categorical_crossentropy(ops.maximum(y, 0), p)
    return ops.where(y < 0, 0.0, each)


def ignoring_nan(y, z):
    return ops.square(ops.where(ops.isnan(y), 0.0, ops.nan_to_num(y) - z))


BLANKS = {
    "ignore_class": (keras.losses.SparseCategoricalCrossentropy(ignore_class=7), Y, 7, classifier),
    "a loss of one's own": (ignoring_negatives, Y, -100, classifier),
    "a padding of 1": (
        lambda y, p: ops.where(y == 1, 0.0, keras.losses.sparse_categorical_crossentropy(y, p)),
        Y + 2,
        1,
        lambda: classifier(units=5),
    ),
    "a mark of one's own": (
        lambda y, z: ops.where(y == -999, 0.0, (y - z) ** 2),
        X[:, :3],
        -999,
        lambda: classifier(None),
    ),
    "rows of zeros": ("categorical_crossentropy", np.eye(3)[Y], 0, classifier),
    "missing values": (ignoring_nan, X[:, :3], np.nan, lambda: classifier(None)),
}


@pytest.mark.parametrize(("loss", "y", "blank", "build"), BLANKS.values(), ids=BLANKS)
def test_what_the_loss_leaves_out_is_left_out(loss, y, blank, build):
    ensemble, y = ensemble_of(build, loss), y[:64].astype("float32")
    x = X[:64].copy()
    x[32:], y[32:] = 30 * x[32:], blank
    half = first_loss(ensemble, x[:32], y[:32], label_weight=0) / 2
    assert first_loss(ensemble, x, y, label_weight=0, batch_size=64) == pytest.approx(half, 1e-2)
    whole, part = (ks.report(ensemble, x[:n], y[:n]).to_dict()["ensemble"] for n in (64, 32))
    assert whole == pytest.approx(part, 1e-5)


@pytest.mark.parametrize(
    "options", [{"loss": ["mse", None]}, {"loss": "mse", "loss_weights": [1, 0]}]
)
def test_an_output_without_a_loss_is_left_out(options):
    def build():
        inputs = keras.Input((4,))
        return keras.Model(inputs, [layers.Dense(1)(inputs), layers.Dense(1)(inputs)])

    members = [build(), build()]
    members[-1].compile("sgd", **options)
    ensemble = ks.SnapshotEnsemble(members)
    each = ensemble.predict_members(X, verbose=0)[0]
    assert first_loss(ensemble, X) == pytest.approx(np.square(each[1] - each.mean(0)).mean(), 1e-4)


def ends_in_a_product():
    inputs = keras.Input((4,), name="features")
    return keras.Model(inputs, layers.Softmax(name="label")(3 * ops.tanh(layers.Dense(3)(inputs))))


def built_subclass():
    (model := Subclassed())(X)
    return model


@pytest.mark.parametrize(
    "build", [classifier, built_subclass, ends_in_a_product, lambda: classifier("sigmoid", 1)]
)
def test_the_temperature_is_kept(build, tmp_path):
    model = build()
    plain = model.predict(X, verbose=0)
    expected = softmax(np.log(plain) / 2.5, -1) if plain.shape[1] > 1 else expit(logit(plain) / 2.5)
    ensemble = ks.SnapshotEnsemble([model])
    name = ensemble.core.signature_for(X).outputs[0].name
    tuned = ensemble.derive(temperatures={name: 2.5})
    (network := ks.average_weights(tuned, X)).save(tmp_path / "n.keras")
    assert_close(keras.saving.load_model(tmp_path / "n.keras").predict(X, verbose=0), expected)
    assert (len(network.layers) == len(model.layers)) or build is ends_in_a_product
    assert_close(model.predict(X, verbose=0), plain, atol=0)


@pytest.mark.slow
def test_labels_do_not_undo_the_calibration_of_a_student():
    model = sequential((4,), layers.Dense(3, "softmax", name="label"))
    model.set_weights([20 * np.eye(4, 3), np.zeros(3)])
    model.compile("sgd", SPARSE)
    tuned = ks.SnapshotEnsemble([model]).derive(temperatures={"label": 10.0})
    student = ks.distill(tuned, X, Y, optimizer=keras.optimizers.Adam(0.01), verbose=0)
    sureness = [one.predict(X, verbose=0).max(axis=1).mean() for one in (student, tuned)]
    assert sureness[0] == pytest.approx(sureness[1], abs=0.03)


def test_the_student_starts_from_a_member_that_counts():
    members = [classifier(), classifier()]
    members[1].set_weights([weight * np.nan for weight in members[1].get_weights()])
    student = ks.distill(
        ks.SnapshotEnsemble(members, member_weights=[1, 0]), X, epochs=1, verbose=0
    )
    assert_close(student.predict(X, verbose=0), members[0].predict(X, verbose=0), atol=0.01)
