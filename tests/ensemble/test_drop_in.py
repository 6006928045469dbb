"""An ensemble stands in for its model, whatever the model's style."""

import keras
import numpy as np
import pytest

import keras_snapshot as ks
from tests.ensemble.zoo import CASES, SPARSE, TEXTS, X, Y, adapted, every_case, sequential
from tests.helpers import assert_close, classifier, predictions, train

load = ks.SnapshotEnsemble.from_directory


def mean(members):
    return keras.tree.map_structure(lambda stacked: stacked.mean(axis=0), members)


@every_case
def test_from_training_to_a_saved_ensemble(case, run, tmp_path):
    model = case.build()
    members = predictions(model, train(model, run, case.x, case.y, case.loss, case.metrics), case.x)
    assert not np.allclose(*keras.tree.flatten(members)[0])

    ensemble = load(run)
    assert_close(ensemble.predict(case.x, batch_size=7, verbose=0), mean(members))
    assert_close(ensemble(case.x), mean(members))
    assert_close(ensemble.predict_members(case.x, batch_size=7, verbose=0), members)
    assert_close(load(run, model=model).predict(case.x, verbose=0), mean(members))

    options = {"x": case.x, "y": case.y, "verbose": 0, "return_dict": True}
    twice_the_last = ks.SnapshotEnsemble([model, load(run, last=1).members[0]])
    assert load(run, last=1).evaluate(**options) == pytest.approx(model.evaluate(**options))
    assert_close(twice_the_last.predict(case.x, verbose=0), model.predict(case.x, verbose=0))

    load(run).save(tmp_path / "ensemble.keras")
    reloaded = keras.saving.load_model(tmp_path / "ensemble.keras", safe_mode=True)
    assert_close(reloaded.predict(case.x, verbose=0), mean(members))
    assert reloaded.evaluate(**options) == pytest.approx(ensemble.evaluate(**options))
    assert reloaded.run == ensemble.run


def test_it_has_its_models_shapes_and_names():
    model = CASES["lists"].build()
    ensemble = ks.SnapshotEnsemble([CASES["lists"].build(), model])
    assert ensemble.output_names == ["label", "amount"]
    assert [tensor.name for tensor in ensemble.inputs] == ["left", "Right"]
    assert ensemble.input_shape == [(None, 4), (None, 4)]
    assert ensemble.output_shape == [(None, 3), (None, 1)]
    assert ensemble.count_params() == 2 * model.count_params()
    lines = []
    ensemble.summary(print_fn=lines.append)
    assert model.name in "".join(lines)


def test_inputs_are_as_forgiving_as_the_models():
    model = classifier()
    ensemble, expected = ks.SnapshotEnsemble([model]), model.predict(X, verbose=0)
    assert_close(ensemble.predict(X.astype("float64"), verbose=0), expected)
    assert_close(ensemble(X.astype("float64")), expected)


def test_it_is_a_layer_of_a_larger_model(tmp_path):
    members = [classifier(), classifier()]
    model = sequential((4,), keras.layers.Rescaling(2.0), ks.SnapshotEnsemble(members))
    model.save(tmp_path / "model.keras")
    expected = np.mean([member.predict(2 * X, verbose=0) for member in members], axis=0)
    assert_close(keras.saving.load_model(tmp_path / "model.keras").predict(X, verbose=0), expected)


def test_its_symbolic_output_is_the_ensembles():
    ensemble = ks.SnapshotEnsemble([classifier(), classifier()])
    doubled = keras.Model(ensemble.input, ensemble.output * 2)
    assert_close(doubled.predict(X, verbose=0), 2 * ensemble.predict(X, verbose=0))


def test_ensembles_can_be_pooled(tmp_path):
    members = [classifier() for _ in range(4)]
    pooled = ks.SnapshotEnsemble(
        [ks.SnapshotEnsemble(members[:2]), ks.SnapshotEnsemble(members[2:])]
    )
    pooled.save(tmp_path / "pooled.keras")
    expected = ks.SnapshotEnsemble(members).predict(X, verbose=0)
    assert_close(keras.saving.load_model(tmp_path / "pooled.keras").predict(X, verbose=0), expected)


def two_heads(*names, keyed=False):
    inputs = keras.Input((4,))
    heads = {name: keras.layers.Dense(1, name=name)(inputs) for name in names}
    return keras.Model(inputs, heads if keyed else list(heads.values()))


def test_penalties_are_averaged_and_not_summed():
    case = CASES["custom, adapted and regularized"]
    model = case.build()
    model.compile(loss=SPARSE)
    expected = model.evaluate(case.x, case.y, verbose=0)
    twin = case.build()
    twin.set_weights(model.get_weights())
    found = ks.SnapshotEnsemble([twin, model]).evaluate(case.x, case.y, verbose=0)
    assert found == pytest.approx(expected, rel=1e-5)


def test_members_in_memory_are_left_as_they_were(tmp_path):
    members = [classifier(), classifier()]
    for member in members:
        member.name = "same"
        member.compile("adam", SPARSE, metrics=[keras.metrics.SparseCategoricalAccuracy()])
        member.fit(X, Y, verbose=0)
    before = members[-1].get_metrics_result()
    ensemble = ks.SnapshotEnsemble(members)
    probabilities = np.mean([member.predict(X, verbose=0) for member in members], axis=0)
    loss, accuracy = ensemble.evaluate(X, Y, verbose=0)
    assert loss == pytest.approx(-np.log(probabilities[np.arange(24), Y]).mean(), rel=1e-5)
    assert accuracy == pytest.approx((probabilities.argmax(axis=1) == Y).mean())

    ensemble.save(tmp_path / "ensemble.keras")
    reloaded = keras.saving.load_model(tmp_path / "ensemble.keras")
    assert_close(reloaded.predict(X, verbose=0), probabilities)
    assert not any(member.compiled for member in reloaded.members)
    assert list(ensemble.members) == members
    assert members[-1].get_metrics_result() == before
    assert members[-1].optimizer.built


@pytest.mark.parametrize(
    "strings", [False, pytest.param(True, marks=pytest.mark.backends("tensorflow"))]
)
def test_members_that_share_layers_save_and_reload(tmp_path, strings):
    x = TEXTS if strings else X
    vectorizer = keras.layers.TextVectorization(output_mode="count") if strings else None
    first = adapted(vectorizer or keras.layers.Normalization(), x)
    trunk = keras.layers.Dense(4)
    members = []
    for _ in range(3):
        inputs = keras.Input(x.shape[1:], dtype="string" if strings else None)
        members.append(keras.Model(inputs, keras.layers.Dense(2)(trunk(first(inputs)))))
    ensemble = ks.SnapshotEnsemble(members)
    ensemble.save(tmp_path / "ensemble.keras")
    reloaded = keras.saving.load_model(tmp_path / "ensemble.keras")
    assert_close(reloaded.predict_members(x, verbose=0), ensemble.predict_members(x, verbose=0))
    assert reloaded.count_params() == ensemble.count_params()


@keras.saving.register_keras_serializable("tests")
class OnTrunk(keras.Model):
    def __init__(self, trunk, **kwargs):
        super().__init__(**kwargs)
        self.trunk, self.head = trunk, keras.layers.Dense(2)

    def call(self, inputs):
        return self.head(self.trunk(inputs))

    def get_config(self):
        return {"trunk": self.trunk}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["trunk"]))


@pytest.mark.parametrize(
    "on", [OnTrunk, lambda trunk: sequential((4,), trunk, keras.layers.Dense(2)), lambda same: same]
)
def test_members_that_share_a_model_save_and_reload_twice(tmp_path, on):
    trunk = classifier()
    ensemble = reloaded = ks.SnapshotEnsemble([on(trunk) for _ in range(3)])
    expected = ensemble.predict(X, verbose=0)
    for _ in range(2):
        reloaded.save(tmp_path / "ensemble.keras")
        reloaded = keras.saving.load_model(tmp_path / "ensemble.keras")
        assert_close(reloaded.predict(X, verbose=0), expected)
        assert reloaded.count_params() == ensemble.count_params()


def test_member_weights_are_scaled_and_saved(tmp_path):
    members = [classifier() for _ in range(3)]
    members[1].set_weights([weight * np.nan for weight in members[1].get_weights()])
    ks.SnapshotEnsemble(members, member_weights=np.array([1, 0, 3])).save(tmp_path / "e.keras")
    ensemble = keras.saving.load_model(tmp_path / "e.keras")
    first, _, last = (member.predict(X, verbose=0) for member in members)
    assert list(ensemble.member_weights) == [0.25, 0, 0.75]
    assert_close(ensemble.predict(X, verbose=0), 0.25 * first + 0.75 * last)


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        (list, {}, "from 1 to 10,000 entries"),
        (classifier, {}, "must be a list of Keras models"),
        (lambda: "run", {}, "from_directory"),
        (lambda: ["a.keras"], {}, "Member 0 must be a Keras model"),
        (lambda: [classifier(units=1), classifier()], {}, "same inputs and outputs"),
        (lambda: [classifier(None), classifier()], {}, "final activations"),
        (lambda: [two_heads("a", "b"), two_heads("b", "a")], {}, "the orders"),
        (lambda: [two_heads("a", "b", keyed=True), two_heads("b", "c", keyed=True)], {}, "'c'"),
        (lambda: [classifier()], {"member_weights": [1, 1]}, "each of the 1 members"),
        (lambda: [classifier()], {"member_weights": [0]}, "not all of them zero"),
        (lambda: [classifier()], {"member_weights": [-1]}, "zero or more"),
        (lambda: [classifier()], {"output_kinds": ["values"] * 2}, r"outputs are \['label'\]"),
    ],
)
def test_bad_arguments_are_named(members, options, message):
    with pytest.raises(ValueError, match=message):
        ks.SnapshotEnsemble(members(), **options)
