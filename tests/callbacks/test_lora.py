"""LoRA and quantized weights survive a snapshot, a resume, an extension and tuning."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_snapshot as ks
from tests.ensemble.zoo import sequential
from tests.helpers import CrashError, assert_close, blobs, checkpoint, crash_after, opened

load = ks.SnapshotEnsemble.from_directory
X, _ = blobs(32)
TARGETS = X[:, :2] * 3
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
modes = pytest.mark.parametrize("mode", [None, "int8", "int4"])


def adapted(mode=None, seed=0, rank=2):
    keras.utils.set_random_seed(seed)
    model = sequential((4,), layers.Dense(2, use_bias=False))
    if mode:
        model.quantize(mode)
    if rank:
        model.layers[0].enable_lora(rank)
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse")
    return model


def fit(model, *callbacks, epochs=4, **options):
    return model.fit(X, TARGETS, 8, epochs, 0, list(callbacks), shuffle=False, **options)


def out(model):
    return model.predict(X, verbose=0)


def loss(model):
    return np.square(out(model) - TARGETS).mean()


@modes
@pytest.mark.parametrize("order", [1, -1])
def test_a_resume_repeats_an_unbroken_run(run, tmp_path, mode, order):
    def script(*more):
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "b"), checkpoint(run, 2)]
        fit(model := adapted(mode), *callbacks[::order], *more)
        return model

    fit(unbroken := adapted(mode), checkpoint(tmp_path / "unbroken", 2))
    with pytest.raises(CrashError):
        script(crash_after(6))
    assert_close(script().get_weights(), unbroken.get_weights())


@modes
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_member_has_the_very_weights(run, tmp_path, mode, weights_only):
    fit(model := adapted(mode), checkpoint(run, 2, save_weights_only=weights_only))
    ensemble = load(run, **({"model": model} if weights_only else {}))
    ensemble.save(tmp_path / "e.keras")
    for found in ensemble, keras.saving.load_model(tmp_path / "e.keras"):
        assert_close(found.predict_members(X, verbose=0)[-1], out(model))
        assert_close(
            found.members[-1].layers[0].lora_kernel_b, model.layers[0].lora_kernel_b.numpy()
        )


@modes
def test_a_resume_by_hand_from_a_merged_file_goes_on_learning(run, tmp_path, mode):
    latest = keras.callbacks.ModelCheckpoint(tmp_path / "latest.keras")
    with pytest.raises(CrashError):
        fit(adapted(mode), checkpoint(run, 2), latest, crash_after(5))
    before = loss(model := keras.saving.load_model(tmp_path / "latest.keras"))
    fit(model, checkpoint(run, 2), initial_epoch=1)
    assert loss(load(run, last=1)) < 0.85 * before


@modes
@pytest.mark.parametrize("source", ["memory", "member", "keras"])
def test_an_extension_goes_on_learning(run, mode, source):
    fit(model := adapted(mode), checkpoint(run, 1), epochs=1)
    model = {"memory": model, "member": load(run).members[0], "keras": opened(run)[0]}[source]
    before = loss(model)
    model.compile(keras.optimizers.SGD(0.03), "mse")
    fit(model, checkpoint(run, 2))
    assert len(load(run).members) == 2
    assert loss(load(run, last=1)) < 0.85 * before


@modes
def test_a_redraw_leaves_the_base_alone(run, mode):
    base = (model := adapted(mode)).layers[0]._kernel.numpy().copy()
    fit(model, checkpoint(run, 2, reinitialize="all"))
    np.testing.assert_array_equal(model.layers[0]._kernel.numpy(), base)


def neighbours(mode):
    members = [adapted(mode) for _ in range(2)]
    for seed, layer in enumerate(member.layers[0] for member in members):
        for factor in layer.lora_kernel_a, layer.lora_kernel_b:
            factor.assign(
                np.random.default_rng([seed, factor.shape[0]]).normal(0, 0.3, factor.shape)
            )
    return ks.SnapshotEnsemble(members, member_weights=[1, 3])


@modes
def test_the_average_is_of_the_kernels(mode):
    ensemble = neighbours(mode)
    assert_close(out(ks.average_weights(ensemble, X)), out(ensemble))


def attending():
    inputs, attention = keras.Input((2, 2)), layers.MultiHeadAttention(1, 2)
    return keras.Model(inputs, layers.Flatten()(attention(inputs, inputs))), attention


def test_an_adapter_that_no_config_holds_comes_back(run, tmp_path):
    (model, attention), x = attending(), X.reshape(-1, 2, 2)
    attention.key_dense.trainable = False
    attention.value_dense.enable_lora(1)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(x, X, 8, 2, 0, [checkpoint(run, 2)])
    load(run).save(tmp_path / "e.keras")
    for ensemble in (
        load(run),
        load(run, model=model),
        keras.saving.load_model(tmp_path / "e.keras"),
    ):
        found = ensemble.members[-1]
        assert_close(
            [w.numpy() for w in found.trainable_weights],
            [w.numpy() for w in model.trainable_weights],
        )
    assert len(ks.distill(load(run), x, epochs=1, verbose=0).trainable_weights) == 7


@pytest.mark.filterwarnings("ignore:.*do not support quantization")
def test_a_quantized_layer_that_keras_cannot_reload_is_refused_at_the_start(run):
    (model, _), x = attending(), X.reshape(-1, 2, 2)
    model.quantize("int8")
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="save_weights_only=True"):
        model.fit(x, X, 8, 2, 0, [checkpoint(run, 2)])
    assert int(model.optimizer.iterations) == 0


def test_convolutions_and_embeddings(run):
    tokens = np.random.default_rng(0).integers(0, 5, (32, 3))
    stack = [layers.Embedding(5, 4), layers.Conv1D(2, 3), layers.Flatten()]
    model = sequential((3,), *stack, dtype="int32")
    for layer in stack[:2]:
        layer.enable_lora(2)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(tokens, TARGETS, 8, 4, 0, [checkpoint(run, 2)])
    ensemble = load(run)
    assert_close(ensemble.members[-1].get_weights(), model.get_weights())
    network = ks.average_weights(ensemble, tokens)
    for place, name in enumerate(["embeddings", "kernel"]):
        each = [
            keras.ops.convert_to_numpy(getattr(m.layers[place], name)) for m in ensemble.members
        ]
        assert_close(getattr(network.layers[place], name), np.mean(each, axis=0))


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_members_that_were_quantized_one_by_one(mode):
    members = [adapted(rank=None) for _ in range(2)]
    members[0].set_weights([members[1].get_weights()[0] * [[2], [1], [0.3], [1]]])
    for member in members:
        member.quantize(mode)
    ensemble = ks.SnapshotEnsemble(members)
    if not hasattr(members[0].layers[0], "_quantized_weight"):
        with pytest.raises(ValueError, match="quantize the result"):
            ks.average_weights(ensemble, X)
        return
    gaps = [
        np.square(out(one) - out(ensemble)).mean()
        for one in (ks.average_weights(ensemble, X), members[1])
    ]
    assert gaps[0] < gaps[1] / (100 if mode == "int8" else 4)
    with pytest.raises(ValueError, match="is quantized and differs"):
        ks.report(ensemble, X, TARGETS).plot_interpolation(X, TARGETS)


def test_the_line_between_members_joins_their_kernels():
    ensemble = neighbours(None)
    axis = ks.report(ensemble, X, TARGETS).plot_interpolation(X, TARGETS, num_points=3)
    middle = np.square(ensemble.predict_members(X, verbose=0).mean(axis=0) - TARGETS).mean()
    assert axis.lines[0].get_ydata()[1] == pytest.approx(middle, rel=1e-4)


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_student_from_merged_files_learns(tmp_path, mode):
    paths = [tmp_path / "a.keras", tmp_path / "b.keras"]
    for member, path in zip(neighbours(mode).members, paths, strict=True):
        member.save(path)
    ensemble = ks.SnapshotEnsemble.from_files(paths)
    student = ks.distill(ensemble, X, epochs=40, optimizer=keras.optimizers.Adam(0.01), verbose=0)
    gaps = [np.square(out(one) - out(ensemble)).mean() for one in (student, ensemble.members[-1])]
    assert gaps[0] < gaps[1] / 2


def test_adapters_that_come_after_a_first_call_are_stacked_too():
    members = [adapted(seed=seed, rank=0) for seed in (0, 1)]
    (ensemble := ks.SnapshotEnsemble(members, execution="stacked"))(X)
    for member in members:
        member.layers[0].enable_lora(2)
        member.layers[0].lora_kernel_b.assign(np.ones((2, 2), "float32"))
    assert_close(ensemble(X), np.mean(list(map(out, members)), axis=0))
