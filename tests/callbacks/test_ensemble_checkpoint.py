"""One added line changes nothing in the training, and keeps an ensemble that is no worse."""

import math

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import keras_snapshot as ks
from keras_snapshot.scoring import held_batches
from keras_snapshot.scoring.search import Search, alone
from tests.helpers import (
    assert_close,
    cosines,
    distance,
    drive,
    fit_noisy,
    keeper,
    manifest,
    noisy,
    noisy_model,
    odometer,
    ones,
    opened,
    saved,
)

VAL = noisy(1000, seed=1)


def load(run, **options):
    return ks.SnapshotEnsemble.from_directory(run, **options)


def scores(model, data=VAL, **options):
    return model.evaluate(*data, **{"batch_size": 500, **options}, verbose=0, return_dict=True)


class Shuffling(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return len(self.x) // 40

    def __getitem__(self, index):
        rows = self.order[40 * index : 40 * index + 40]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.parametrize("ignored", [None, 0])
def test_of_a_vocabulary_only_each_labels_probability_is_held(run, monkeypatch, ignored):
    monkeypatch.setattr(held_batches, "MAX_BYTES", 2**16)  # One batch's outputs would not fit.
    tokens = np.random.default_rng(0).integers(0, 6, (32, 4))
    data = tokens[:, :-1], tokens[:, 1:]
    head = layers.Dense(4096)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(6, 4), head])
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignored)
    model.compile(keras.optimizers.Adam(0.5), loss)
    history = model.fit(*data, 8, 3, 0, [keeper(run)], validation_data=data)
    found = load(run).evaluate(*data, 8, verbose=0)
    assert manifest(run)["selection"]["score"] == pytest.approx(found, rel=1e-4)
    assert found <= min(history.history["val_loss"]) + 1e-5


@pytest.mark.parametrize("by_batch", [False, True])
def test_many_small_batches_run_together_only_if_that_gives_the_same(run, by_batch):
    class Centred(keras.Layer):
        def call(self, inputs):
            return inputs - by_batch * keras.ops.mean(inputs, axis=0)

    model = keras.Sequential([keras.Input((4,)), Centred(), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    data = noisy(64 * 66 + 5, seed=1)
    fit_noisy(model, 2, keeper(run), validation_data=data, validation_batch_size=64)
    found = load(run, model=model).evaluate(*data, 64, verbose=0)
    assert manifest(run)["selection"]["score"] == pytest.approx(found, rel=1e-5)


def endless(seed):
    while True:
        yield noisy(40, seed := seed + 1)


def with_plateau(*ours):
    model = noisy_model(keras.optimizers.Adam(0.05), stateful=True)
    theirs = [
        callbacks.ReduceLROnPlateau(patience=1),
        callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    options = {"validation_data": None, "validation_split": 0.4, "shuffle": True}
    return fit_noisy(model, 30, *theirs, *ours, **options)


def with_generators(*ours):
    rate = keras.optimizers.schedules.CosineDecay(0.05, 30)
    model = noisy_model(keras.optimizers.Adam(rate, use_ema=True), steps_per_execution=2)
    options = {"validation_data": endless(100), "validation_steps": 4, "shuffle": False}
    return model.fit(
        endless(0), epochs=5, steps_per_epoch=6, verbose=0, callbacks=list(ours), **options
    )


def with_shuffled_datasets(*ours):
    data = {"x": Shuffling(*noisy(200)), "validation_data": Shuffling(*noisy(120, 1))}
    return noisy_model().fit(**data, epochs=4, validation_freq=2, verbose=0, callbacks=list(ours))


def with_unknown_length(*ours):
    import tensorflow as tf

    def of(rows, seed):
        data = tf.data.Dataset.from_tensor_slices(noisy(rows, seed)).shuffle(rows)
        return data.filter(lambda *_: True).batch(20)

    data = {"x": of(200, 0), "validation_data": of(110, 1), "shuffle": False}
    return noisy_model().fit(**data, epochs=4, verbose=0, callbacks=list(ours))


@pytest.mark.parametrize(
    "script",
    [
        with_plateau,
        # TensorFlow reads ahead, so there two plain runs differ too.
        pytest.param(with_generators, marks=pytest.mark.backends("jax", "torch")),
        with_shuffled_datasets,
        pytest.param(with_unknown_length, marks=pytest.mark.backends("tensorflow")),
    ],
)
def test_a_seeded_run_is_the_same_bit_for_bit(run, script):
    histories = []
    for ours in ([], [keeper(run)]):
        keras.utils.set_random_seed(0)
        histories.append(script(*ours))
    assert histories[0].history == histories[1].history
    for one, other in zip(*(history.model.variables for history in histories), strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())
    selection = manifest(run)["selection"]
    assert selection["score"] < selection["model_score"]


def test_the_ensemble_beats_the_model_and_its_best_epoch_and_says_so(run, capsys):
    history = fit_noisy(model := noisy_model(stateful=True), 12, ks.EnsembleCheckpoint(run))
    ensemble, own = load(run), scores(model)["loss"]
    found = scores(ensemble)["loss"]
    assert found < 0.99 * min(history.history["val_loss"])
    count = len(ensemble.members)
    line = f"val_loss: {own:#.4g} for your model, {found:#.4g} for the ensemble of {count} in "
    assert capsys.readouterr().out == f"{line}'{run}'.\n"
    assert count <= 5
    assert ensemble.temperature != 1
    assert ensemble.member_weights == pytest.approx(saved(run, "weight"))
    assert {path.name for path in run.iterdir()} == {"manifest.json", *saved(run, "file")}

    assert load(run, member_weights="equal").member_weights == pytest.approx([1 / count] * count)
    assert load(run, member_weights="equal").temperature == 1
    assert load(run, temperature=2).temperature == 2
    with pytest.raises(ValueError, match="`temperature` must be above 0"):
        load(run, temperature=0)


def test_a_window_is_the_mean_of_the_weights_within_it(run):
    model = odometer(keras.optimizers.SGD(1.0))
    # The validation loss is the distance, so the earliest candidate wins.
    drive(model, 4, 8, keeper(run, max_members=1), validation_data=(ones(200), -ones(200)))
    assert saved(run, "kind") == ["mean"]
    assert distance(opened(run)[0]) == (1 + 2 + 3 + 4) / 4


@pytest.mark.parametrize(
    ("rows", "constraint", "kind", "expected"),
    [
        (900, None, "extrapolated", 30.5 + (30.5 - 16.5) / 2),
        (900, keras.constraints.MaxNorm(35), "extrapolated", 35),
        (899, None, "epoch", 32),
    ],
)
def test_enough_samples_may_choose_a_step_beyond_the_best_window(
    run, rows, constraint, kind, expected
):
    model = odometer(1.0)
    model.weights[0].constraint = constraint
    validation = {"validation_data": (ones(rows), ones(rows)), "validation_batch_size": rows}
    drive(model, 4, 8, keeper(run, max_members=1), **validation)
    assert saved(run, "kind") == [kind]
    assert distance(opened(run)[0]) == pytest.approx(expected)
    assert distance(model) == pytest.approx(32)


RESTARTS = keras.optimizers.schedules.CosineDecayRestarts


@pytest.mark.parametrize(
    "rate", [lambda: ks.CosineCycles(1.0, 35, 5), lambda: RESTARTS(1.0, 7, t_mul=1.0)]
)
def test_the_end_of_a_cycle_is_a_candidate(run, rate):
    class Nearness(keras.metrics.MeanAbsoluteError):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true * -sum(cosines(1.0, [7, 7])), y_pred, sample_weight)

    model = odometer(keras.optimizers.SGD(rate()), metrics=[Nearness("gap")])
    ours = keeper(run, max_members=1, monitor="gap", mode="min")
    drive(model, 4, 9, ours, validation_data=(ones(1000), ones(1000)), validation_batch_size=1000)
    assert (saved(run, "kind"), saved(run, "step")) == (["cycle"], [14])


def test_the_weights_that_fit_ends_with_are_a_candidate(run):
    def improve(logs):
        model.set_weights([np.full((1, 1), -100.0)])

    model, last = odometer(), callbacks.LambdaCallback(on_train_end=improve)
    drive(model, 2, 3, keeper(run), last, validation_data=(ones(4), ones(4)))
    assert load(run).predict(ones(1), verbose=0) == -100


def hits(y_true, y_pred):
    right = keras.ops.argmax(y_pred, -1) == keras.ops.cast(keras.ops.ravel(y_true), "int32")
    return keras.ops.cast(right, "float32")


@pytest.mark.parametrize("monitor", ["val_accuracy", "hits"])
def test_a_metric_is_monitored_in_its_own_direction(run, monitor):
    history = fit_noisy(noisy_model(metrics=["accuracy", hits]), 8, keeper(run, monitor=monitor))
    found = scores(load(run, custom_objects={"hits": hits}))["accuracy"]
    assert found >= max(history.history["val_accuracy"])
    assert manifest(run)["selection"]["score"] == pytest.approx(found)


def test_a_metric_that_is_named_like_a_loss_may_yet_be_better_when_higher(run):
    def negative_loss(y_true, y_pred):
        return -keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

    history = fit_noisy(
        noisy_model(metrics=[negative_loss]), 4, keeper(run, monitor="negative_loss")
    )
    assert manifest(run)["selection"]["score"] >= max(history.history["val_negative_loss"]) - 1e-6


def test_a_typo_is_refused_at_once_beside_a_metric_with_its_own_result(run):
    class Own(keras.metrics.SparseCategoricalAccuracy):
        def result(self):
            return 100 * super().result()

    model = noisy_model(metrics=[Own(name="percent")])
    with pytest.raises(ValueError, match="cannot monitor 'per_cent'"):
        fit_noisy(model, 1, keeper(run, monitor="val_per_cent"))
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize("restart", [None, 1])
def test_frozen_weights_that_a_callback_moves_are_part_of_each_candidate(run, monkeypatch, restart):
    # So that each candidate is saved only after they have moved on.
    monkeypatch.setattr("keras_snapshot.callbacks.best_ensemble.Allowance.allows", lambda *_: False)
    model, scale = noisy_model(), layers.Dense(4, use_bias=False, trainable=False)
    model = keras.Sequential([keras.Input((4,)), scale, *model.layers])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")

    def move(epoch, _):  # The last epoch is ruined, through the frozen layer alone.
        scale.kernel.assign(np.eye(4) * [1, 0.9, 1, 1.1, -1][epoch])

    mover = keras.callbacks.LambdaCallback(on_epoch_begin=move)
    history = fit_noisy(model, 5, mover, keeper(run, restart=restart))
    found = scores(load(run))["loss"]
    assert found <= min(history.history["val_loss"][1:]) + 1e-6
    assert manifest(run)["selection"]["score"] == pytest.approx(found, abs=1e-5)


def test_a_metric_of_each_class_is_monitored_by_its_mean_also_on_one_class(run):
    model, (x, y) = noisy_model(), noisy(100)
    model.compile("adam", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
    data = x[y == 0], np.eye(3, dtype="float32")[y[y == 0]]
    ours = keeper(run, monitor="val_f1_score")
    model.fit(x, np.eye(3)[y], epochs=2, validation_data=data, callbacks=[ours], verbose=0)
    own = keras.ops.convert_to_numpy(scores(model, data)["f1_score"]).mean()
    selection = manifest(run)["selection"]
    assert selection["score"] >= selection["model_score"] == pytest.approx(own)


def two_outputs():
    inputs = keras.Input((4,))
    hidden = layers.Dense(16, "relu", kernel_regularizer="l2", activity_regularizer="l1")(inputs)
    outputs = {"flag": layers.Dense(1)(hidden), "size": layers.Dense(1)(hidden)}
    model = keras.Model(inputs, outputs)
    losses = {"flag": keras.losses.BinaryCrossentropy(from_logits=True), "size": "mae"}
    model.compile(keras.optimizers.Adam(0.05), losses, loss_weights={"flag": 3, "size": 1})
    return model, lambda x, y: (x, {"flag": y[:, None] % 2, "size": x[:, :1] ** 2}, 1.0 + y)


def masked_tokens():
    body = [layers.Embedding(4, 4, mask_zero=True), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *body])
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    return model, lambda x, y: (abs(x).astype("int32").clip(0, 3), np.tile(y[:, None], 4))


def summed_sigmoid():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.3), keras.losses.BinaryCrossentropy(reduction="sum"))
    return model, lambda x, y: (x, (y > 0)[:, None].astype("float32"))


@keras.saving.register_keras_serializable("tests")
class Pinball(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = layers.Dense(1)

    def call(self, inputs):
        return self.dense(inputs)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        gap = x[:, :1] + y - y_pred
        return keras.ops.mean(keras.ops.maximum(0.9 * gap, -0.1 * gap))


def own_loss():
    (model := Pinball()).compile(keras.optimizers.Adam(0.3))
    return model, lambda x, y: (x, y[:, None].astype("float32"))


@keras.saving.register_keras_serializable("tests")
class OwnStep(Pinball):
    def test_step(self, *arguments):
        return super().test_step(*arguments)


def own_step():
    (model := OwnStep()).compile(keras.optimizers.Adam(0.3))
    return model, own_loss()[1]


@pytest.mark.parametrize("make", [two_outputs, masked_tokens, summed_sigmoid, own_loss, own_step])
def test_the_score_is_the_loss_that_evaluate_gives(run, make):
    model, encode = make()
    (x, y, *_), data = encode(*noisy(100)), encode(*noisy(130, 1))
    model.fit(x, y, 20, 6, validation_data=data, callbacks=[keeper(run)], verbose=0)
    options = {"batch_size": 20, "sample_weight": data[2] if data[2:] else None}
    own, found = (scores(one, data[:2], **options)["loss"] for one in (model, load(run)))
    selection = manifest(run)["selection"]
    assert (selection["model_score"], selection["score"]) == pytest.approx((own, found), rel=1e-4)
    assert found <= own * (1 + 1e-6)


@pytest.mark.parametrize(("penalty", "expected"), [(0.5, 2), (1.5, 1)])
def test_the_best_predictions_win_unless_their_penalty_makes_them_lose_to_the_model(
    penalty, expected
):
    losses, penalties = {1: 1.7, 2: 1.5, 3: 2.0}, {1: 0.1, 2: penalty, 3: 0.2}

    def score(mixture, weight=1):
        loss = sum(share * (losses[i] + weight * penalties[i]) for i, share in mixture.shares)
        return loss, loss

    search = Search(score, None, 10_000, [], lambda mixture: score(mixture, 0))
    assert search.choose([1, 2, 3], own=3, near=3, best=3, limit=1) == alone(expected)


def test_members_are_proposed_without_the_penalty_of_their_weights(run, monkeypatch):
    searches, choose = [], Search.choose

    def noting(search, candidates, own, *rest):
        searches.append([one(alone(own))[1] for one in (search.score, search.unpenalized)])
        return choose(search, candidates, own, *rest)

    monkeypatch.setattr(Search, "choose", noting)
    model, encode = two_outputs()
    (x, y, _), data = encode(*noisy(100)), encode(*noisy(130, 1))
    model.fit(x, y, 20, 2, validation_data=data, callbacks=[keeper(run)], verbose=0)
    kernel = model.layers[1].get_weights()[0]
    assert np.subtract(*searches[-1]) == pytest.approx(0.01 * (kernel**2).sum(), abs=1e-4)


def test_one_member_is_one_network_that_is_no_worse(run):
    history = fit_noisy(noisy_model(), 12, keeper(run, max_members=1))
    assert len(load(run).members) == 1
    assert scores(load(run))["loss"] < min(history.history["val_loss"])


def test_its_own_validation_data_counts_in_place_of_fits(run):
    own = noisy(300, seed=2)
    history = fit_noisy(model := noisy_model(), 5, keeper(run, validation_data=own))
    selection = manifest(run)["selection"]
    assert selection["model_score"] == pytest.approx(scores(model, own)["loss"], rel=1e-5)
    assert selection["score"] == pytest.approx(scores(load(run), own)["loss"], rel=1e-5)
    assert set(history.history) == {"loss", "val_loss"}


def test_a_few_easy_samples_do_not_make_it_overconfident(run):
    x, y = VAL
    easy = np.argsort(x[np.arange(len(y)), y] - x[:, :3].mean(axis=1))[-12:]
    fit_noisy(model := noisy_model(), 10, keeper(run), validation_data=(x[easy], y[easy]))
    assert scores(load(run))["loss"] < 1.02 * scores(model)["loss"]


def test_without_validation_data_it_is_cautious_and_says_so(run, tmp_path, capsys):
    fit_noisy(model := noisy_model(), 30, ks.EnsembleCheckpoint(run), validation_data=None)
    assert "no validation data" in capsys.readouterr().out
    assert min(saved(run, "epoch")) >= 20
    assert scores(load(run))["loss"] < scores(model)["loss"]

    falling = odometer()  # Its loss never settles.
    drive(falling, 4, 4, keeper(tmp_path / "falling"))
    assert_close(load(tmp_path / "falling").get_weights(), falling.get_weights())


def test_the_directory_is_never_behind_the_best_epoch_and_does_not_grow(run, monkeypatch):
    monkeypatch.setattr("keras_snapshot.callbacks.best_ensemble.Allowance.allows", lambda *_: True)
    ours, losses, held = keeper(run, max_members=2), [], []

    def look(epoch, logs):
        losses.append(logs["val_loss"])
        held.append(len(list(ours._watch._best.pool)))
        if epoch < 29:
            assert manifest(run)["selection"]["score"] <= min(losses)
            assert len(list(run.glob("snapshot*"))) <= 2
        if epoch == 10:
            assert scores(load(run))["loss"] < min(losses) - 1e-3

    model = noisy_model(keras.optimizers.Adam(0.2))  # It overfits within an epoch or two.
    fit_noisy(model, 30, ours, callbacks.LambdaCallback(on_epoch_end=look), rows=40)
    assert max(held) == 8


def test_the_final_choice_does_not_depend_on_the_clock(run, tmp_path, monkeypatch):
    for directory, has_time in ((run, True), (tmp_path / "rushed", False)):
        target = "keras_snapshot.callbacks.best_ensemble.Allowance.allows"
        monkeypatch.setattr(target, lambda *_, has_time=has_time: has_time)
        keras.utils.set_random_seed(0)
        fit_noisy(noisy_model(), 10, keeper(directory))
    for field in ("step", "weight", "fingerprint"):
        assert saved(run, field) == saved(tmp_path / "rushed", field)


def test_a_run_that_diverges_keeps_what_it_had(run):
    def ruin(epoch, logs):
        if epoch == 4:
            model.set_weights([one * math.nan for one in model.get_weights()])

    model = noisy_model()
    history = fit_noisy(model, 7, keeper(run), callbacks.LambdaCallback(on_epoch_begin=ruin))
    assert scores(load(run))["loss"] <= min(history.history["val_loss"][:4])
    assert manifest(run)["selection"]["model_score"] is None


def test_too_much_validation_data_is_thinned_evenly(monkeypatch):
    monkeypatch.setattr(held_batches, "MAX_BYTES", 5 * 8)
    batches = held_batches.Batches()
    for index in range(17):
        batches.add((np.array([index], "int64"),))
    assert [x.item() for x, _, _ in batches.kept] == [0, 4, 8, 12, 16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_auc"}, "cannot monitor 'auc'.*loss"),
        ({"monitor": "val_binary_loss"}, "cannot monitor 'binary_loss'"),
        ({"validation_data": (VAL[0], np.eye(3)[VAL[1]])}, "does not fit"),
        ({"monitor": 3}, "`monitor` is a name"),
        ({"mode": "best"}, "`mode` must be one of"),
        ({"max_members": 0}, "`max_members` must be a whole number"),
        ({"restart": True}, "`restart` must be"),
        ({"restart": "nowhere"}, "`restart` names 'nowhere'"),
        ({"validation_data": (VAL[0], VAL[1][:5])}, "cardinality"),
        ({"validation_data": VAL[0]}, "no labels"),
        ({"validation_data": (VAL[0][:, :2], VAL[1])}, "does not fit"),
        ({"validation_data": endless(0)}, "without end"),
    ],
)
def test_a_bad_argument_fails_before_the_first_step(run, options, message):
    model = noisy_model()
    with pytest.raises(ValueError, match=message):
        fit_noisy(model, 2, keeper(run, **options))
    assert int(model.optimizer.iterations.numpy()) == 0
    assert not run.exists()


def test_a_fit_has_one_of_the_two_callbacks(run, tmp_path):
    with pytest.raises(ValueError, match="only one"):
        fit_noisy(noisy_model(), 2, keeper(run), ks.SnapshotCheckpoint(tmp_path / "other"))


def test_where_mixtures_cannot_be_scored_the_best_epoch_is_kept(run, monkeypatch):
    monkeypatch.setattr("keras_snapshot.scoring.validation.Validation.score", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="keeps the best epoch alone"):
        losses = fit_noisy(noisy_model(), 8, keeper(run)).history["val_loss"]
    assert scores(load(run))["loss"] == pytest.approx(min(losses))
    assert manifest(run)["selection"]["model_score"] == losses[-1]
