"""Loading a run, with and without the user's help."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.zoo import (
    CASES,
    SPARSE,
    TEXTS,
    Subclassed,
    X,
    Y,
    adapted,
    sequential,
    strings,
    text_model,
)
from tests.helpers import (
    CrashError,
    assert_close,
    checkpoint,
    classifier,
    crash_after,
    distance,
    drive,
    odometer,
    predictions,
    train,
)

load = ks.SnapshotEnsemble.from_directory
FACTOR = 2


class Unregistered(layers.Dense):
    pass


class NoConfig(keras.Model):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def call(self, inputs):
        return self.head(inputs)


class NoConfigLayer(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.parts = {"inner": inner}

    def build(self, input_shape):
        self.parts["inner"].build(input_shape)
        self.shift = self.add_weight(shape=(4,))

    def call(self, inputs):
        return self.parts["inner"](inputs) + self.shift


@keras.saving.register_keras_serializable("tests")
class HasDefaults(keras.Model):
    def __init__(self, activation="relu", temperature=1.0, **kwargs):
        super().__init__(**kwargs)
        self.temperature = temperature
        self.head = layers.Dense(3, activation)

    def call(self, inputs):
        return keras.ops.softmax(self.head(inputs) / self.temperature)


class ReadsText(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.vectorizer = layers.TextVectorization()
        self.embedding = layers.Embedding(10, 2)
        self.head = layers.Dense(3, "softmax")

    def call(self, inputs):
        return self.head(keras.ops.mean(self.embedding(self.vectorizer(inputs)), axis=1))


def my_loss(y, probabilities):
    return 2 * keras.losses.sparse_categorical_crossentropy(y, probabilities)


def my_activation(x):
    return x * x


def expected_mean(model, run, x=X, **options):
    return predictions(model, train(model, run, x, Y, **options), x).mean(axis=0)


def test_last_takes_the_newest_snapshots_oldest_first(run):
    drive(odometer(), 2, 3, checkpoint(run, 3))
    ensemble = load(run, last=2, member_weights=[1, 3])
    assert [distance(member) for member in ensemble.members] == pytest.approx([0.3, 0.45])
    assert_close(ensemble(np.ones((1, 1))), np.array([[-0.4125]]))
    for last, message in [(4, "has 3 snapshots"), (0, "whole number")]:
        with pytest.raises(ValueError, match=message):
            load(run, last=last)


def test_a_directory_with_nothing_to_load_says_why(run):
    with pytest.raises(FileNotFoundError, match="holds no run"):
        load(run)
    with pytest.raises(CrashError):
        drive(odometer(), 10, 1, checkpoint(run, 2), crash_after(2))
    with pytest.raises(ValueError, match="has not reached step 5"):
        load(run)


def test_custom_layers_load_with_custom_objects_or_a_model(run):
    model = sequential((4,), layers.Dense(4, my_activation), Unregistered(3, "softmax"))
    expected = expected_mean(model, run)
    with pytest.raises(ValueError, match="`custom_objects=`"):
        load(run)
    objects = {"Unregistered": Unregistered, "my_activation": my_activation}
    assert_close(load(run, custom_objects=objects)(X), expected)
    assert_close(load(run, model=model)(X), expected)


def test_a_lambda_layer_loads_with_a_model_or_out_of_safe_mode(run):
    def build(function):
        return sequential((4,), layers.Lambda(function, (4,)), layers.Dense(3, "softmax"))

    expected = expected_mean(build(lambda x: 2 * x), run)
    with pytest.raises(ValueError, match="safe_mode=False"):
        load(run)
    assert_close(load(run, safe_mode=False)(X), expected)
    assert_close(load(run, model=build(lambda x: FACTOR * x))(X), expected)


@pytest.mark.parametrize("build", [classifier, Subclassed])
def test_weights_alone_load_into_a_model_that_stays_unchanged(run, build):
    expected = expected_mean(build(), run, save_weights_only=True)
    with pytest.raises(ValueError, match="Pass `model=`"):
        load(run)
    model = build()
    before = model.get_weights()
    assert_close(load(run, model=model)(X), expected)
    assert_close(model.get_weights(), before)


def test_a_model_with_no_config_is_saved_whole_or_as_weights(run):
    def build():
        return NoConfig(
            keras.Sequential([NoConfigLayer(layers.Dense(4)), layers.Dense(3, "softmax")])
        )

    expected = expected_mean(build(), whole := run.with_name("whole"))
    objects = {"NoConfig": NoConfig, "NoConfigLayer": NoConfigLayer}
    assert_close(load(whole, custom_objects=objects)(X), expected)
    trained = build()
    expected = expected_mean(trained, run, save_weights_only=True)
    before = trained.get_weights()
    for model in trained, build(), build:
        assert_close(load(run, model=model)(X), expected)
    assert_close(trained.get_weights(), before)
    head = build().head
    head.trainable = False
    with pytest.raises(ValueError, match="would overwrite the last"):
        load(run, model=lambda: NoConfig(head))


def test_a_model_that_cannot_be_copied_asks_for_a_function(run):
    model = NoConfig(layers.Dense(3, "softmax"))
    train(model, run, X, Y, save_weights_only=True)
    model.shortcut = lambda x: model.head(x)
    with pytest.raises(ValueError, match="Pass a function that builds the model"):
        load(run, model=model)


@pytest.mark.parametrize("arguments", [{"activation": "tanh"}, {"temperature": 3.0}])
def test_a_model_that_keras_rebuilds_from_its_defaults_keeps_its_arguments(
    run, tmp_path, arguments
):
    expected = expected_mean(HasDefaults(**arguments), run)
    for options in {}, {"model": HasDefaults(**arguments)}:
        load(run, **options).save(tmp_path / "ensemble.keras")
        assert_close(keras.saving.load_model(tmp_path / "ensemble.keras")(X), expected)


def skip_connection(join):
    inputs = keras.Input((4,))
    hidden = layers.Dense(4)(inputs)
    return keras.Model(inputs, layers.Dense(3, "softmax")(join(inputs, hidden)))


@pytest.mark.parametrize(
    ("build", "other", "message"),
    [
        (classifier, lambda: classifier(units=4), "units of 'label' is 4, not 3"),
        (classifier, lambda: classifier(hidden="tanh"), "is 'tanh', not 'relu'"),
        (classifier, lambda: sequential((4,), layers.Dense(3)), "1 layers, not 2"),
        (
            lambda: skip_connection(lambda a, b: a - b),
            lambda: skip_connection(lambda a, b: b - a),
            "differs in its wiring",
        ),
    ],
)
def test_another_architecture_is_refused(run, build, other, message):
    train(build(), run, X, Y, save_weights_only=True)
    assert len(load(run, model=build()).members) == 2
    with pytest.raises(ValueError, match=message):
        load(run, model=other())


@pytest.mark.backends("tensorflow")
def test_another_vocabulary_is_refused(run):
    expected = expected_mean(text_model(output_mode="count"), run, TEXTS, save_weights_only=True)
    assert_close(load(run, model=text_model(output_mode="count"))(TEXTS), expected)
    other = strings(["red owl", "blue whale dives", "red whale"])
    with pytest.raises(ValueError, match="differs in its vocabulary"):
        load(run, model=text_model(other, output_mode="count"))


@pytest.mark.backends("tensorflow")
@pytest.mark.filterwarnings("ignore:.*cannot be built automatically", "ignore:`build..` was called")
def test_a_subclassed_model_of_strings(run, tmp_path):
    model = ReadsText()
    adapted(model.vectorizer, TEXTS)
    expected = expected_mean(model, run, TEXTS)
    assert_close(load(run, custom_objects={"ReadsText": ReadsText})(TEXTS), expected)
    ensemble = load(run, model=model)
    assert_close(ensemble.predict(TEXTS, verbose=0), expected)
    ensemble.save(tmp_path / "ensemble.keras")
    reloaded = keras.saving.load_model(tmp_path / "ensemble.keras", {"ReadsText": ReadsText})
    assert_close(reloaded.predict(TEXTS, verbose=0), expected)


@pytest.mark.parametrize("loss", [my_loss, lambda y, p: my_loss(y, p)], ids=["named", "lambda"])
def test_a_loss_that_cannot_be_rebuilt_stops_only_evaluate(run, loss):
    model = classifier()
    expected = expected_mean(model, run, loss=loss)
    ensemble = load(run)
    assert_close(ensemble.predict(X, verbose=0), expected)
    with pytest.raises(ValueError, match=f"cannot rebuild the loss '{loss.__name__}'"):
        ensemble.evaluate(X, Y)
    assert "__lambda__" not in (run / "manifest.json").read_text()

    log_loss = -np.log(expected[np.arange(24), Y]).mean()
    ensemble.compile(loss=SPARSE)
    assert ensemble.evaluate(X, Y, verbose=0) == pytest.approx(log_loss, rel=1e-5)
    for options in {"custom_objects": {loss.__name__: loss}}, {"model": model}:
        found = load(run, **options).evaluate(X, Y, verbose=0)
        assert found == pytest.approx(2 * log_loss, rel=1e-5)


def test_a_saved_ensemble_opens_without_its_custom_loss(run, tmp_path):
    expected = expected_mean(classifier(), run, loss=my_loss)
    load(run, custom_objects={"my_loss": my_loss}).save(tmp_path / "ensemble.keras")
    assert_close(keras.saving.load_model(tmp_path / "ensemble.keras")(X), expected)


def test_a_metric_that_cannot_be_rebuilt_is_left_out(run):
    train(classifier(), run, X, Y, metrics=[my_loss, "accuracy"])
    with pytest.warns(UserWarning, match="cannot rebuild the metric 'my_loss'"):
        ensemble = load(run)
    assert set(ensemble.evaluate(X, Y, verbose=0, return_dict=True)) == {"loss", "accuracy"}


def test_a_lost_metric_leaves_the_other_outputs_metrics_in_place(run):
    case = CASES["lists"]
    train(case.build(), run, case.x, case.y, case.loss, metrics=[my_loss, "mae"])
    with pytest.warns(UserWarning, match="'my_loss'"):
        found = load(run).evaluate(case.x, case.y, verbose=0, return_dict=True)
    assert set(found) == {"loss", "label_loss", "amount_loss", "amount_mae"}
