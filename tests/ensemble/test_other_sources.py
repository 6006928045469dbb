"""Ensembles of files that Keras wrote, and of several runs."""

import keras
import numpy as np
import pytest
from scipy import special

import keras_snapshot as ks
from tests.ensemble.test_trunk import calls_of, transfer
from tests.ensemble.zoo import Subclassed
from tests.helpers import assert_close, blobs, classifier, predictions, train

X, Y = blobs()
FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def assert_is_the_mean(ensemble, logits):
    mean = special.softmax(logits, axis=-1).mean(axis=0)
    assert_close(special.softmax(ensemble.predict(X, verbose=0), axis=-1), mean)
    assert_close(ensemble.evaluate(X, Y, verbose=0), -np.log(mean[range(24), Y]).mean())


@pytest.mark.parametrize("build", [classifier, Subclassed])
@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
def test_the_files_of_model_checkpoint(tmp_path, build, suffix):
    model, logits, alone = build(None), [], suffix != "keras"
    model.compile("adam", FROM_LOGITS)
    for epoch in range(3):
        saver = keras.callbacks.ModelCheckpoint(
            tmp_path / f"{epoch}.{suffix}", save_weights_only=alone
        )
        model.fit(X, Y, 4, verbose=0, callbacks=[saver])
        logits.append(model.predict(X, verbose=0))
    paths = sorted(tmp_path.iterdir())
    assert_is_the_mean(
        ks.SnapshotEnsemble.from_files(paths, model=model if alone else None), logits
    )


@pytest.mark.parametrize(
    ("paths", "message"),
    [([], "from 1 to"), ("a.keras", "must be a list"), (["b.keras"], "no file b.keras")],
)
def test_bad_files_are_named(paths, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ks.SnapshotEnsemble.from_files(paths)


def test_several_runs_are_pooled(tmp_path):
    logits = []
    for name in "ab":
        model = classifier(None)
        logits.append(predictions(model, train(model, tmp_path / name, X, Y, FROM_LOGITS), X)[-1])
    pooled = ks.SnapshotEnsemble.from_directory([tmp_path / "a", tmp_path / "b"], last=1)
    assert_is_the_mean(pooled, logits)
    train(classifier(None), tmp_path / "c", X, X[:, :3], "mse")
    with pytest.raises(ValueError, match="outputs of the same kinds"):
        ks.SnapshotEnsemble.from_directory([tmp_path / "a", tmp_path / "c"])


def test_pooled_runs_share_a_frozen_backbone(tmp_path):
    for name in "ab":
        train(transfer(), tmp_path / name, X, Y)
    assert calls_of(ks.SnapshotEnsemble.from_directory(sorted(tmp_path.iterdir()))) == 2


def test_a_builder_takes_the_loss_of_the_last_file(tmp_path):
    models, paths = (
        [classifier(None), classifier(None)],
        [tmp_path / "a.keras", tmp_path / "b.keras"],
    )
    for model, path in zip(models, paths, strict=True):
        model.compile("sgd", FROM_LOGITS)
        model.save(path)
    ensemble = ks.SnapshotEnsemble.from_files(paths, model=lambda: classifier(None))
    assert_is_the_mean(ensemble, [model.predict(X, verbose=0) for model in models])


def test_a_loss_that_keras_cannot_rebuild_does_not_stop_a_file_from_loading(tmp_path):
    def doubled(y_true, y_pred):
        return 2 * keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    model, path = classifier(), tmp_path / "a.keras"
    model.compile("sgd", doubled, metrics=("accuracy",))
    model.save(path)
    with pytest.raises(ValueError, match="cannot rebuild the loss 'doubled'"):
        ks.SnapshotEnsemble.from_files([path]).evaluate(X, Y)
    ensemble = ks.SnapshotEnsemble.from_files([path], custom_objects={"doubled": doubled})
    assert_close(ensemble.evaluate(X, Y, verbose=0), model.evaluate(X, Y, verbose=0))


def test_a_task_whose_preprocessor_no_ensemble_can_hold_is_refused_before_training(run):
    model = classifier()
    model.preprocess_samples, model.preprocessor = print, object()
    with pytest.raises(ValueError, match="preprocessor=None"):
        train(model, run, X, Y)
    assert int(model.optimizer.iterations) == 0
