"""One network learns what the ensemble gives, and the ensemble is left alone."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special

import keras_snapshot as ks
from tests.ensemble.test_trunk import transfer
from tests.ensemble.zoo import SPARSE, SubclassedOnDicts, every_case, sequential
from tests.helpers import CAN_EXPORT, assert_close, blobs, classifier, train

X, Y = blobs(256)


def gap(one, other, x=X):
    pairs = zip(*(keras.tree.flatten(m.predict(x, verbose=0)) for m in (one, other)), strict=True)
    return sum(np.square(a - b).mean() for a, b in pairs)


def first_loss(ensemble, *data, **options):
    history = keras.callbacks.History()
    frozen = keras.optimizers.SGD(0.0)
    ks.distill(
        ensemble, *data, epochs=1, optimizer=frozen, callbacks=[history], verbose=0, **options
    )
    return history.history["loss"][0]


@every_case
def test_every_kind_of_model_comes_closer_and_is_a_drop_in(run, tmp_path, case):
    train(case.build(), run, case.x, case.y, case.loss, case.metrics)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    before = ensemble.get_weights()
    optimizer = keras.optimizers.Adam(0.01)
    network = ks.distill(
        ensemble, case.x, case.y, optimizer=optimizer, label_weight=1e-3, epochs=8, verbose=0
    )
    assert_close(ensemble.get_weights(), before, atol=0)
    assert type(network) is type(ensemble.members[-1])
    assert gap(network, ensemble, case.x) < gap(ensemble.members[-1], ensemble, case.x)
    network.save(tmp_path / "n.keras")
    scores = [
        one.evaluate(case.x, case.y, verbose=0, return_dict=True) for one in (network, ensemble)
    ]
    assert scores[0].keys() == scores[1].keys()
    if case.build is not SubclassedOnDicts:  # Keras rebuilds a subclass on floats alone.
        assert gap(network, keras.saving.load_model(tmp_path / "n.keras"), case.x) == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_the_loss_is_hintons_with_labels_and_sample_weights(streamed):
    members, weights = [classifier(), classifier()], np.linspace(0, 2, 256, dtype="float32")
    members[-1].compile("sgd", SPARSE)
    old, new = (member.predict(X, verbose=0) for member in members)
    teacher, student = (special.softmax(np.log(p) / 3, axis=1) for p in ((old + new) / 2, new))
    soft = 9 * special.rel_entr(teacher, student).sum(axis=1)
    expected = (weights * (0.75 * soft - 0.25 * np.log(new[range(256), Y]))).mean()
    data = {"y": Y, "sample_weight": weights}
    x, data = (((X, Y, weights) for _ in range(9)), {"steps": 2}) if streamed else (X, data)
    found = first_loss(ks.SnapshotEnsemble(members), x, temperature=3, label_weight=0.25, **data)
    assert found == pytest.approx(expected, rel=1e-4)


def test_sample_weights_count_without_labels():
    ensemble = ks.SnapshotEnsemble([classifier(), classifier()])
    doubled = first_loss(ensemble, X, sample_weight=np.full(256, 2.0))
    assert doubled == pytest.approx(2 * first_loss(ensemble, X), rel=1e-4)


class Inputs(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (X[32 * index : 32 * index + 32],)


@pytest.mark.slow
@pytest.mark.parametrize("data", [X, Inputs()], ids=["array", "dataset"])
def test_without_labels_and_with_a_frozen_backbone(data):
    ensemble = ks.SnapshotEnsemble([transfer() for _ in range(3)])
    before = ensemble.get_weights()
    network = ks.distill(ensemble, data, epochs=30, verbose=0)
    assert gap(network, ensemble) < gap(ensemble.members[-1], ensemble) / 2
    assert_close(ensemble.get_weights(), before, atol=0)
    assert_close(network.get_weights()[:4], before[:4], atol=0)
    assert all(member.trainable_weights for member in ensemble.members)


@pytest.mark.slow
def test_a_smaller_student_is_trained_and_exported_with_the_ensembles_names(tmp_path):
    ensemble = ks.SnapshotEnsemble([classifier(), classifier()])
    student = sequential((4,), layers.Dense(3, "softmax"))
    before = gap(student, ensemble)
    optimizer = keras.optimizers.Adam(0.05)
    assert ks.distill(ensemble, X, student=student, optimizer=optimizer, verbose=0) is student
    assert gap(student, ensemble) < before / 5
    if CAN_EXPORT:
        import tensorflow as tf

        student.export(tmp_path, verbose=False)
        serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
        assert_close(serve(features=tf.constant(X))["label"].numpy(), student.predict(X, verbose=0))


def test_a_member_given_as_the_student_is_copied():
    ensemble = ks.SnapshotEnsemble([classifier(), classifier()])
    before = ensemble.get_weights()
    ks.distill(ensemble, X, student=ensemble.members[0], epochs=1, verbose=0)
    assert_close(ensemble.get_weights(), before, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"student": classifier(units=2)}, "the ensemble's shapes"),
        (lambda: {"student": classifier(None)}, "Give the student the same"),
        (lambda: {"temperature": 0}, "above 0"),
        (lambda: {"x": (X for _ in range(2))}, "Pass `steps`"),
    ],
)
def test_bad_arguments_name_their_fix(options, message):
    with pytest.raises(ValueError, match=message):
        ks.distill(ks.SnapshotEnsemble([classifier()]), **{"x": X, **options()})


def test_callbacks_see_validation_metrics_and_save_the_student(tmp_path):
    members = [classifier(), classifier()]
    members[-1].compile("sgd", SPARSE, metrics=["accuracy"])
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "{val_accuracy:.4f}.keras")
    options = {"validation_data": (X, Y), "callbacks": [saver], "epochs": 1, "verbose": 0}
    network = ks.distill(ks.SnapshotEnsemble(members), X, Y, **options)
    (path,) = tmp_path.iterdir()
    assert path.stem == f"{network.evaluate(X, Y, verbose=0)[1]:.4f}"
    assert gap(keras.saving.load_model(path), network) == 0


def test_what_is_frozen_inside_a_layer_stays_frozen():
    x = keras.Input((3, 4))
    attention = layers.MultiHeadAttention(1, 2)
    model = keras.Model(x, attention(x, x))
    attention.query_dense.trainable = False
    network = ks.distill(ks.SnapshotEnsemble([model]), np.ones((2, 3, 4)), epochs=1, verbose=0)
    assert len(network.trainable_weights) == 6
