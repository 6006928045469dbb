"""A cascade stops where its thresholds say, saves real work, and keeps to its tolerance."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special

import keras_snapshot as ks
from keras_snapshot.scoring.predictions import Predictions
from keras_snapshot.scoring.signature import Output
from keras_snapshot.scoring.thresholds import fit_stages
from tests.ensemble.test_execution import convnet, transformer
from tests.ensemble.test_trunk import calls_of, transfer
from tests.ensemble.zoo import CASES, PIXELS, TOKENS, X, sequential
from tests.helpers import CAN_EXPORT, assert_close, blobs, classifier, train
from tests.replay import noisy_probabilities


def by_definition(probabilities, shares, order, thresholds):
    """Each row's answer and its count of members, one row at a time."""
    answers, counts = [], []
    for row in np.moveaxis(probabilities, 1, 0):
        for count, threshold in enumerate([*thresholds, -1], 1):
            mean = np.average(row[order[:count]], axis=0, weights=np.take(shares, order[:count]))
            pairs = np.sort(np.append(mean, 1 - mean) if mean.size == 1 else mean)
            if (pairs[..., -1] - pairs[..., -2]).min() >= threshold:
                break
        answers.append(mean)
        counts.append(count)
    return np.array(answers), np.array(counts)


def halving(members, x, to_probabilities=np.asarray, **options):
    """A cascade at whose stages some rows stop and some do not, and what it should give."""
    shares, order = [1, 2, 3], [1, 2, 0]
    ensemble = ks.SnapshotEnsemble(members, **options)
    each = to_probabilities(ensemble.predict_members(x, verbose=0))
    first = np.sort(np.concatenate([each[1], 1 - each[1]], -1) if each.shape[-1] == 1 else each[1])
    leads = np.sort((first[..., -1] - first[..., -2]).reshape(len(first), -1).min(axis=1))
    thresholds = [leads[15:17].mean(), leads[5:7].mean()]
    cascade = ks.SnapshotCascade(
        members, order=order, thresholds=thresholds, member_weights=shares, **options
    )
    answers, counts = by_definition(each, shares, order, thresholds)
    assert len(set(counts)) > 1
    return cascade, answers, counts


def softmax(logits):
    return special.softmax(logits, axis=-1)


KINDS = {
    "softmax": (classifier, X, {}, np.asarray),
    "logits": (lambda: classifier(None), X, {"output_kinds": "softmax_logits"}, softmax),
    "sigmoid": (lambda: classifier("sigmoid", 1), X, {}, np.asarray),
    "its logits": (
        lambda: classifier(None, 1),
        X,
        {"output_kinds": "sigmoid_logits"},
        special.expit,
    ),
    "views": (convnet, PIXELS, {"views": ks.ImageView.spread(3)}, np.asarray),
    "masks": (transformer, TOKENS, {}, np.asarray),
    "pixels": (CASES["pixels"].build, PIXELS, {}, np.asarray),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_stops_by_the_definition_whatever_its_batch(kind):
    build, x, options, read = KINDS[kind]
    cascade, answers, counts = halving([build() for _ in range(3)], x, read, **options)
    assert_close(read(keras.ops.convert_to_numpy(cascade(x))), answers)
    for batch_size in (1, 24):
        assert_close(read(cascade.predict(x, batch_size, verbose=0)), answers)
    assert list(cascade.count_members(x, verbose=0)) == list(counts)


def test_it_evaluates_saves_and_exports(tmp_path):
    members, y = [classifier() for _ in range(3)], blobs()[1]
    members[-1].compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    cascade, answers, _ = halving(members, X)
    cascade.save(tmp_path / "c.keras")
    reloaded = keras.saving.load_model(tmp_path / "c.keras")
    expected = [-np.log(answers[range(24), y]).mean(), (answers.argmax(axis=1) == y).mean()]
    assert reloaded.evaluate(X, y, batch_size=8, verbose=0) == pytest.approx(expected, rel=1e-5)
    if CAN_EXPORT:
        import tensorflow as tf

        reloaded.export(tmp_path / "served", verbose=False)
        serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
        for rows in (1, 24):
            assert_close(serve(features=tf.constant(X[:rows]))["label"].numpy(), answers[:rows])


class Tally(layers.Layer):
    """Counts the rows that really reach it, in compiled code too."""

    rows = 0

    def call(self, inputs):
        def count(values):
            Tally.rows += len(values)

        if keras.backend.backend() == "jax":
            __import__("jax").debug.callback(count, inputs)
        elif keras.backend.backend() == "tensorflow":
            __import__("tensorflow").numpy_function(count, [inputs], [])
        else:
            count(inputs)
        return inputs

    def compute_output_shape(self, input_shape):
        return input_shape


def test_rows_that_have_stopped_cost_nothing():
    x = blobs(256)[0]
    members = [sequential((4,), classifier(), Tally()) for _ in range(3)]
    cascade = ks.SnapshotCascade(
        members, order=[0, 1, 2], thresholds=[0.05, 0.02], output_kinds="softmax"
    )
    needed, Tally.rows = cascade.count_members(x, verbose=0).sum(), 0
    cascade.predict(x, 256, verbose=0)
    assert 256 < needed <= Tally.rows < needed + 2 * 16 < 2 * 256


def test_a_shared_trunk_runs_once():
    ensemble = ks.SnapshotEnsemble([transfer() for _ in range(3)])
    x = blobs(2000)[0]
    cascade = ks.build_cascade(ensemble, x, tolerance=0.01, batch_size=500)
    assert calls_of(cascade) == 2
    classes = (one.predict(x, 500, verbose=0).argmax(axis=1) for one in (cascade, ensemble))
    assert 0 < np.not_equal(*classes).mean() <= 0.01


@pytest.mark.parametrize("labelled", [True, False])
def test_a_built_cascade_runs_as_it_was_fitted(run, labelled):
    x, y = blobs(3000)
    y = np.where(np.arange(3000) % 10, y, (y + 1) % 3)
    train(classifier(), run, x[:200], y[:200], metrics=["accuracy"])
    ensemble = ks.calibrate(ks.SnapshotEnsemble.from_directory(run), x, y, batch_size=500)
    cascade = ks.build_cascade(ensemble, x, y if labelled else None, batch_size=500)
    counts = cascade.count_members(x, batch_size=500, verbose=0)
    assert 1 < cascade.mean_members == pytest.approx(counts.mean(), abs=1e-3)
    assert cascade.mean_members < 1.75
    full, fast = (one.predict(x, 500, verbose=0) for one in (ensemble, cascade))
    assert_close(fast[counts == 2], full[counts == 2])
    assert (full.argmax(axis=1) == y).mean() - (fast.argmax(axis=1) == y).mean() < 0.00201


@pytest.mark.parametrize("name", ["dicts", "subclassed", "masked tokens"])
def test_with_too_little_data_it_is_the_ensemble(run, name):
    case = CASES[name]
    train(case.build(), run, case.x, case.y, case.loss)
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    with pytest.warns(UserWarning, match="24 samples|runs every member"):
        cascade = ks.build_cascade(ensemble, case.x, case.y)
    assert cascade.mean_members == 2
    assert_close(cascade.predict(case.x, verbose=0), ensemble.predict(case.x, verbose=0))
    assert_close(*(one.evaluate(case.x, case.y, verbose=0) for one in (cascade, ensemble)))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("size", [1000, 4000])
def test_the_tolerance_holds_on_new_data(size, labelled):
    generator, output = np.random.default_rng(0), Output("label", "softmax")
    truth = 4 * generator.normal(size=(60_000, 10))
    labels = (truth + generator.gumbel(size=truth.shape)).argmax(axis=1)
    values = softmax(truth + generator.normal(size=(5, *truth.shape)))
    full = values[:, 40_000:].mean(axis=0).argmax(axis=1)
    costs, counts = [], []
    for start in range(0, 40_000, size):
        rows = slice(start, start + size)
        targets = np.eye(10)[labels[rows], None] if labelled else None
        part = Predictions(output, values[:, rows, None], targets, np.ones((size, 1)))
        stages = fit_stages([part], [0.2] * 5, 0.005)
        means = np.cumsum(values[stages.order, 40_000:], axis=0) / np.arange(1, 6)[:, None, None]
        leads = np.diff(np.sort(means)[..., -2:])[..., 0]
        exits = (leads >= np.array([*stages.thresholds, -1])[:, None]).argmax(axis=0)
        answers = means[exits, np.arange(20_000)].argmax(axis=1)
        lost = (full == labels[40_000:]).mean() - (answers == labels[40_000:]).mean()
        costs.append(lost if labelled else (answers != full).mean())
        counts.append(exits.mean() + 1)
    assert np.quantile(costs, 0.9) <= 0.005
    assert np.mean(counts) < 3.5


def test_sample_weights_count_without_labels():
    x, ensemble = blobs(2000)[0], ks.SnapshotEnsemble([classifier(), classifier()])
    options = {"tolerance": 0.02, "batch_size": 500}
    weighted = ks.build_cascade(ensemble, x, sample_weight=np.arange(2000) < 500, **options)
    assert weighted.thresholds == ks.build_cascade(ensemble, x[:500], **options).thresholds


def test_bad_arguments_name_their_fix():
    with pytest.raises(ValueError, match=r"for 0\.2 points, pass 0\.002"):
        ks.build_cascade(ks.SnapshotEnsemble([classifier()]), X, tolerance=0.2)
    with pytest.raises(ValueError, match="needs class probabilities"):
        ks.build_cascade(ks.SnapshotEnsemble([classifier(None)]), X)


def rare_classes(form, rows, generator):
    """Five members' probabilities and the labels. The best member shies from what is rare."""
    bias = np.array([0.6, 0.3, 0.3, 0.0, -1.0])[:, None, None]
    if form == "softmax":
        truth = 2.5 * generator.normal(size=(rows, 3)) - [0, 0, 7]
        labels = (truth + generator.gumbel(size=truth.shape)).argmax(axis=1)[:, None]
        noise = generator.normal(size=(5, rows, 3)) * (0.5 + 0.5 * (bias > -1))
        return softmax(truth + noise + bias * [0, 0, 1])[:, :, None], labels
    truth = 2.5 * generator.normal(size=(rows, 2)) - [0, 7]
    labels = (truth + generator.logistic(size=truth.shape) > 0).astype(int)
    noise = generator.normal(size=(5, rows, 2)) * (0.5 + 0.5 * (bias > -1))
    yes = special.expit(truth + noise + bias * [0, 1])
    units = slice(1 if form == "sigmoid" else 0, 2)
    return np.stack([1 - yes, yes], axis=-1)[:, :, units], labels[:, units]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("form", ["softmax", "sigmoid", "several sigmoids"])
def test_the_tolerance_holds_for_a_rare_class(form, labelled):
    generator = np.random.default_rng(0)
    values, labels = rare_classes(form, 10_000, generator)
    unseen, truth = rare_classes(form, 200_000, generator)
    rare, full = values.shape[-1] - 1, unseen.mean(axis=0).argmax(axis=-1)[:, -1]
    targets = np.eye(rare + 1)[labels] if labelled else None
    part = Predictions(Output("label", "softmax"), values, targets, np.ones(labels.shape))

    def recall_lost_and_members(per_class):
        stages = fit_stages([part], [0.2] * 5, 0.01, per_class, units=labels.shape[1])
        means = np.cumsum(unseen[stages.order], axis=0) / np.arange(1, 6)[:, None, None, None]
        leads = np.diff(np.sort(means)[..., -2:])[..., 0].min(axis=-1)
        exits = (leads >= np.array([*stages.thresholds, -1])[:, None]).argmax(axis=0)
        answers = means[exits, np.arange(len(exits)), -1].argmax(axis=-1)
        rows = (truth[:, -1] if labelled else full) == rare
        return (full[rows] == rare).mean() - (answers[rows] == rare).mean(), exits.mean() + 1

    lost, members = recall_lost_and_members(per_class=True)
    assert lost <= 0.01 < recall_lost_and_members(per_class=False)[0]
    assert members < 4


def test_a_row_stops_once_no_member_could_overturn_it():
    members, x = [classifier() for _ in range(3)], X * 4
    ensemble = ks.SnapshotEnsemble(members, member_weights=[1, 1, 8])
    with pytest.warns(UserWarning, match="that could change an answer"):
        cascade = ks.build_cascade(ensemble, x)
    assert cascade.mean_members < 2
    x = blobs(2000)[0]
    classes = (one.predict(x, 500, verbose=0).argmax(axis=1) for one in (cascade, ensemble))
    np.testing.assert_array_equal(*classes)


def test_fitting_takes_little_more_memory_than_the_predictions_that_it_holds():
    values, y = noisy_probabilities((100,), classes=200, noise=(1,) * 5)
    part = Predictions(
        Output("", "softmax"), values[:, :, None], np.eye(200)[y, None], np.ones((100, 1))
    )
    fit_stages([part], [0.2] * 5, 0.05)
    tracemalloc.start()
    fit_stages([part] * 40, [0.2] * 5, 0.05)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 40 * values.nbytes
