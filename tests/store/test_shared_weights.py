"""What never changes is held once: in the directory, in memory, in a file and in an export."""

import gc
import shutil

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from keras_snapshot.__main__ import describe_run
from keras_snapshot.store.directory import RunDirectory
from keras_snapshot.utils import frozen, model_files, progress, reloading
from tests.helpers import (
    CAN_EXPORT,
    CrashError,
    assert_close,
    checkpoint,
    crash_after,
    keeper,
    manifest,
    noisy,
    saved,
)

load = ks.SnapshotEnsemble.from_directory
X, Y = noisy(16)
WIDE = 700
BASE_BYTES = 4 * WIDE**2


@keras.saving.register_keras_serializable("tests")
class Encoder(keras.Layer):
    """Its layers are in no graph and in no config, as a transformer's are."""

    def build(self, shape):
        self._self_attention, self.scale = layers.Dense(WIDE, "tanh"), 1.0
        self._self_attention.build(shape)

    def call(self, inputs):
        return self.scale * self._self_attention(inputs)


@keras.saving.register_keras_serializable("tests")
class Chain(keras.Model):
    def __init__(self, stack, **kwargs):
        super().__init__(**kwargs)
        self.stack = stack

    def call(self, inputs):
        for layer in self.stack:
            inputs = layer(inputs)
        return inputs


def pretrained(kind="lora", dtype=None, rank=2):
    keras.utils.set_random_seed(0)
    first, block = layers.Dense(WIDE, trainable=False, dtype=dtype), Encoder()
    stack = [first, block, layers.Dense(3, "softmax")]
    model = Chain(stack) if kind == "subclass" else keras.Sequential([keras.Input((4,)), *stack])
    model(X)
    if kind == "frozen":
        block.trainable = False
    elif kind == "one weight":
        block._self_attention.kernel.trainable = False
    else:
        block._self_attention.enable_lora(rank)
    return compiled(model)


def compiled(model):
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    return model


def fit(model, *callbacks, epochs=3, **options):
    """Return what `model` predicted after each epoch."""
    seen = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(out(note.model)))
    model.fit(X, Y, 8, epochs, 0, [*callbacks, note], shuffle=False, **options)
    return np.array(seen)


def out(model):
    return keras.ops.convert_to_numpy(model(X))


def members(ensemble):
    return np.array(list(map(out, ensemble.members)))


def size(path):
    return sum(one.stat().st_size for one in [path, *path.rglob("*")] if one.is_file())


def assert_holds_one_base(ensemble):
    assert 4 * ensemble.count_params() < 1.15 * BASE_BYTES


@pytest.mark.parametrize("kind", ["lora", "frozen", "one weight", "subclass"])
def test_each_place_holds_the_base_once(run, tmp_path, kind):
    expected = fit(pretrained(kind), checkpoint(run, 3))
    (ensemble := load(run)).save(tmp_path / "e.keras")
    for found in ensemble, keras.saving.load_model(tmp_path / "e.keras"):
        assert_close(members(found), expected)
        assert_holds_one_base(found)
    assert_close(ensemble.predict(X, verbose=0), expected.mean(axis=0))
    assert max(size(run), size(tmp_path / "e.keras")) < 1.15 * BASE_BYTES
    assert max(size(run / name) for name in saved(run, "file")) < 0.03 * BASE_BYTES
    ensemble.save_member(0, tmp_path / "m.keras")
    assert_close(out(keras.saving.load_model(tmp_path / "m.keras")), expected[0])
    if CAN_EXPORT and kind == "lora":
        import tensorflow as tf

        ensemble.export(tmp_path / "served", verbose=False)
        assert size(tmp_path / "served") < 1.15 * BASE_BYTES
        served = tf.saved_model.load(str(tmp_path / "served"))
        assert_close(served.serve(X), expected.mean(axis=0))


def test_adapters_keep_their_base_in_any_file_that_holds_the_ensemble(run, tmp_path):
    fit(pretrained(), checkpoint(run, 3))
    ensemble, inputs = load(run), keras.Input((4,))
    expected = out(ensemble)
    keras.Model(inputs, ensemble(inputs)).save(tmp_path / "outer.keras")
    assert_close(out(keras.saving.load_model(tmp_path / "outer.keras")), expected)
    ensemble.save_weights(tmp_path / "e.weights.h5")
    ensemble.set_weights([one * 0 for one in ensemble.get_weights()])
    ensemble.load_weights(tmp_path / "e.weights.h5")
    assert_close(out(ensemble), expected)
    ensemble.members[0].save(tmp_path / "m.keras")  # Nothing of those saves lingers.
    assert_close(out(keras.saving.load_model(tmp_path / "m.keras")), out(ensemble.members[0]))


def test_pooled_runs_share_their_base_whatever_their_ranks(tmp_path):
    runs, ranks = [tmp_path / "2", tmp_path / "4"], [2, 4]
    expected = [
        fit(pretrained(rank=r), checkpoint(run, 1), epochs=1)[0]
        for run, r in zip(runs, ranks, strict=True)
    ]
    (pooled := load(runs)).save(tmp_path / "e.keras")
    for found in pooled, keras.saving.load_model(tmp_path / "e.keras"):
        assert_close(members(found), np.array(expected))
        assert_holds_one_base(found)
    for pattern in "*.npz", "*.keras":
        with pytest.raises(ValueError, match="load the run with from_directory"):
            ks.SnapshotEnsemble.from_files(list(runs[0].glob(pattern)))


def test_a_users_model_keeps_its_own_base_which_keras_may_merge_into(tmp_path):
    fit(model := pretrained(), epochs=1)
    before = out(ensemble := ks.SnapshotEnsemble([pretrained(), model]))
    model.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert_close(out(ensemble), before)


@keras.saving.register_keras_serializable("tests")
class Tallied(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight((), "ones", "int32", trainable=False)  # It has no name.
        self.factor = self.add_weight((), "ones")

    def call(self, inputs):
        return inputs * self.factor * keras.ops.cast(self.count, inputs.dtype)


def test_a_layer_that_is_called_twice_and_weights_without_names(run, tmp_path):
    inputs, wide = keras.Input((4,)), layers.Dense(20_000, trainable=False)
    both = layers.Subtract()([wide(layers.Dense(4)(inputs)), wide(Tallied()(inputs))])
    model = compiled(keras.Model(inputs, layers.Dense(3, "softmax")(both[:, :9])))
    expected = fit(model, checkpoint(run, 2), epochs=2)
    (ensemble := load(run)).save(tmp_path / "e.keras")
    assert_close(members(keras.saving.load_model(tmp_path / "e.keras")), expected)
    assert [len(one.trainable_weights) for one in ensemble.members] == [5, 5]
    assert_close(out(ks.average_weights(ensemble, X)), expected.mean(axis=0), atol=0.01)


@keras.saving.register_keras_serializable("tests")
class Lazy(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = layers.Dense(3)

    def build(self, shape):
        pass  # So Keras loads nothing into its head.

    def call(self, inputs):
        return self.head(inputs)


def test_a_member_that_keras_would_leave_empty_is_written_in_full(tmp_path):
    expected = out(model := Lazy())
    ks.SnapshotEnsemble([model]).save_member(0, tmp_path / "m.keras")
    assert_close(out(keras.saving.load_model(tmp_path / "m.keras")), expected)


def test_whatever_changes_between_snapshots_comes_back(run):
    model, expected = pretrained("frozen", dtype="bfloat16"), []
    first, block, _ = model.layers
    kernel = block.weights[0]
    edited = kernel.numpy().copy()
    edited[1, 1] = 50  # One value, which no sample of them has.
    with ks.SnapshotWriter(run) as writer:
        for step, change in enumerate(
            [
                lambda: None,
                lambda: first.bias.assign(first.bias + 1),
                lambda: setattr(block, "scale", 2.0),
                lambda: setattr(first, "trainable", True),
                lambda: kernel.assign(edited),
                lambda: setattr(block, "trainable", True),
            ]
        ):
            change()
            writer.save(
                model, step, variables=(model.trainable_variables, model.non_trainable_variables)
            )
            expected.append(out(model))
    ensemble = load(run)
    assert_close(members(ensemble), np.array(expected))
    assert [one.layers[0].trainable for one in ensemble.members] == [False] * 3 + [True] * 3
    assert (len(list(run.glob("shared-*"))), saved(run, "file")[-1][-6:]) == (2, ".keras")


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_resume_goes_on_with_the_same_shared_file(run, tmp_path, weights_only):
    def script(*more):
        ours = checkpoint(run, 3, save_weights_only=weights_only)
        fit(pretrained(), keras.callbacks.BackupAndRestore(tmp_path / "backup"), ours, *more)

    with pytest.raises(CrashError):
        script(crash_after(5))
    script()
    ensemble = load(run, model=pretrained if weights_only else None)
    assert_close(members(ensemble), fit(pretrained(), checkpoint(tmp_path / "unbroken", 3)))
    assert len(list(run.glob("shared-*"))) == 1
    fit(pretrained("frozen"), checkpoint(run, 1, overwrite=True), epochs=1)
    assert len(list(run.glob("shared-*"))) == 1


def test_the_best_ensemble_is_taken_up_again_from_its_changes(run):
    model, data = (
        pretrained(),
        {"validation_data": noisy(1000, seed=1), "validation_batch_size": 500},
    )
    fit(model, keeper(run), epochs=2, **data)
    before = load(run).evaluate(*data["validation_data"], 500, verbose=0)
    model.optimizer.learning_rate = 30.0  # So that nothing later is of any use.
    fit(model, keeper(run), epochs=3, initial_epoch=2, **data)
    assert load(run).evaluate(*data["validation_data"], 500, verbose=0) <= before + 1e-5
    assert size(run) < 1.15 * BASE_BYTES


@pytest.mark.parametrize("kind", ["frozen", "lora"])
def test_a_second_stage_reads_only_the_layers_that_it_has_thawed(run, monkeypatch, kind):
    model, data = pretrained(kind), {"validation_data": noisy(200, seed=1)}
    fit(model, keeper(run), epochs=2, **data)
    before, loaded, load_own = load(run), [], layers.Dense.load_own_variables

    def noting(layer, store):
        loaded.append(layer)
        load_own(layer, store)

    model.layers[0].trainable = True
    compiled(model).optimizer.learning_rate = 30.0  # So that the first stage's members stay.
    with monkeypatch.context() as patch:
        patch.setattr(layers.Dense, "load_own_variables", noting)
        fit(model, keeper(run), epochs=3, initial_epoch=2, **data)
    assert loaded.count(model.layers[0]) == 1
    assert model.layers[1]._self_attention not in loaded
    losses = [one.evaluate(*data["validation_data"], verbose=0) for one in (before, load(run))]
    assert losses[1] <= losses[0] + 1e-5


def test_a_thawed_base_under_lora_is_part_of_each_candidate(run):
    model, data = pretrained(), noisy(1000, seed=1)
    model.layers[1].trainable = True
    assert set(map(id, frozen.changing_weights(model))) == set(map(id, model.trainable_weights))
    compiled(model).optimizer.learning_rate = 0.5
    fit(model, keeper(run), epochs=8, validation_data=data, validation_batch_size=500)
    loss = load(run).evaluate(*data, 500, verbose=0)
    assert loss == pytest.approx(manifest(run)["selection"]["score"], abs=1e-5)


def test_a_stage_of_whole_files_has_a_shared_file_of_that_kind(run):
    model = pretrained("frozen")
    for weights_only in True, False:
        fit(model, keeper(run, save_weights_only=weights_only), validation_data=(X, Y))
    assert saved(run, "shared_file")[-1].endswith(".keras")


def test_damage_to_the_shared_file_is_named(run, tmp_path):
    expected = fit(pretrained(), checkpoint(run, 3))
    (shared,) = run.glob("shared-*")
    assert f"{shared.name} (2.0 MB)" in describe_run(RunDirectory(run))
    shutil.copytree(run, other := tmp_path / "other")
    (other / "manifest.json").unlink()
    (other / saved(run, "file")[0]).write_bytes(b"PK")
    with pytest.warns(UserWarning, match="cannot be read|Left out"):
        assert_close(members(load(other, skip_damaged=True)), expected[1:])
    shared.write_bytes(shared.read_bytes()[:-1])
    for skip in False, True:
        with pytest.raises(ValueError, match=f"The shared file .*{shared.name} has changed"):
            load(run, skip_damaged=skip)
    shared.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shared.name} is missing"):
        load(run)


def test_a_layer_that_no_copy_can_follow_is_loaded_for_each_member(run):
    def build():
        model = pretrained()
        block, inner = model.layers[1], model.layers[1]._self_attention
        block.call = lambda inputs: inner(inputs)
        return model

    expected = fit(build(), checkpoint(run, 3, save_weights_only=True))
    assert_close(members(load(run, model=build)), expected)


@pytest.mark.parametrize("kind", ["lora", "subclass"])
def test_the_check_that_a_model_reloads_copies_no_large_base(run, monkeypatch, kind):
    def count_bases(*_):
        gc.collect()
        weights = (one for one in gc.get_objects() if issubclass(type(one), keras.Variable))
        return sum(one.shape == (WIDE, WIDE) and one._value is not None for one in weights)

    monkeypatch.setattr(model_files, "LARGE_WEIGHTS", WIDE)
    model, counts, compare = pretrained(kind), [], reloading._compare
    monkeypatch.setattr(
        reloading, "_compare", lambda *a: [counts.append(count_bases()), compare(*a)]
    )
    before = count_bases()
    expected = fit(model, checkpoint(run, 1), epochs=1)
    assert set(counts) == {before}
    assert_close(members(load(run)), expected)


def test_a_long_load_shows_its_progress(run, capsys, monkeypatch):
    fit(pretrained(), checkpoint(run, 2), epochs=2)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e6)
    load(run)
    assert "Loading" not in capsys.readouterr().err
    load(run, verbose=1)
    assert "Loading snapshot 2 of 2" in capsys.readouterr().err
