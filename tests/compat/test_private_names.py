"""What each private name of Keras must mean. A failure here says what a new Keras has changed."""

import ast
import inspect
import json
import re
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_snapshot as ks
from keras_snapshot.compat import backend, layer_copies, layer_utils, private, trainer_utils
from keras_snapshot.compat.running_fit import current_fit
from keras_snapshot.utils import model_files
from tests.helpers import ROOT, assert_close, classifier, distance, drive, odometer, ones, python

COVERED = set()
X = np.ones((2, 4), "float32")


def contract(names, *backends):
    COVERED.update(names.split())
    return pytest.mark.backends(*backends) if backends else lambda test: test


def checked_names(backend_name=None):
    tables = [*private.NAMES.values()]
    tables += [own for key, own in private.BACKEND_NAMES.items() if backend_name in (None, key[0])]
    return {name for table in tables for names in table.values() for name in names.split()}


def test_every_private_name_has_a_contract():
    used, own = (
        set(),
        {"_fields", "_replace", "_compile", "_self_", "_modules", "_trackable_children"},
    )
    for path in ROOT.glob("keras_snapshot/compat/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_set = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
                (own if is_set else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.keyword | ast.Constant):
                used.add(str(node.arg if isinstance(node, ast.keyword) else node.value))
    names = {name for name in used - own if re.fullmatch(r"_(?!foreach|variables$)[a-z]\w+", name)}
    assert (names | checked_names()) - COVERED == set()


def test_this_keras_has_them_all():
    assert private.check(*private.NAMES) is None


@pytest.mark.slow
@pytest.mark.backends("jax")  # The check is the same on each.
def test_under_a_keras_that_has_renamed_them_the_import_works_and_each_feature_says_so(tmp_path):
    names = checked_names(keras.backend.backend()) - {"masking", "file_utils"}  # Those are files.
    pattern = re.compile(rf"(?<!trainers\.)\b({'|'.join(names)})\b")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(inspect.getfile(keras)).parent, tmp_path / "keras", ignore=ignored)
    for path in tmp_path.rglob("*.py"):
        path.write_text(pattern.sub(r"\1_renamed", path.read_text("utf-8")), "utf-8")
    program = """if True:
        import keras, numpy, keras_snapshot as ks
        from keras_snapshot.compat import private
        model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), numpy.ones((9, 1))
        model.compile(keras.optimizers.SGD(ks.CosineCycles(0.1, 9, 3)), "mse")
        for task in (
            lambda: ks.SnapshotEnsemble([model]),
            lambda: ks.SnapshotWriter("run"),
            lambda: ks.RolloffSGD(0.1),
            lambda: model.fit(x, x, verbose=0, callbacks=[ks.SnapshotCheckpoint("run")]),
            lambda: model.fit(x, x, verbose=0, callbacks=[ks.LossVariation()]),
            lambda: private.check(*private.NAMES),
        ):
            try:
                task()
            except RuntimeError as error:
                print(error)
        print(int(model.optimizer.iterations))
    """
    *errors, steps = python("-c", program, cwd=tmp_path).splitlines()
    assert (["Upgrade keras-snapshot" in one for one in errors], steps) == ([True] * 6, "0")
    assert names <= set(re.findall(r"\w+", errors[-1]))


@contract(
    "_layers _functional _tracker _trainable_variables _non_trainable_variables _torch_params"
)
def test_layers_and_their_weights():
    first, last, norm = layers.Dense(2), layers.Dense(2), layers.BatchNormalization()
    inner = keras.Sequential([first, norm])
    model = keras.Sequential([keras.Input((4,)), inner, last])
    assert layer_utils.all_layers(model) == [model, inner, norm, first, last]
    assert layer_utils.wired_layers(model) == layer_utils.all_layers(model)
    assert layer_utils.graph_of(model).output is model.outputs[0]
    names = [one.name for one in layer_utils.own_weights(norm)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]
    layer_utils.adopt(holder := keras.Layer(), first)
    layer_utils.replace_inner(holder, first, last)
    assert layer_utils.inner_layers(holder) == [last]
    assert layer_utils.users_attributes(last) == {}


@contract("_seed_generators _call_context_args _call_has_context_arg _lock_state _autocast _path")
def test_a_copy_by_attributes():
    inputs, dropout = keras.Input((4,)), layers.Dropout(0.5)
    dense = layers.Dense(2, kernel_regularizer="l2", dtype="mixed_float16")
    model = keras.Model(inputs, dense(dropout(inputs)) * 2)
    kernel = layer_copies.weight_like(dense.kernel, dense.kernel.numpy() * 3)
    copy = layer_copies.copy_with(model, {id(dense.kernel): kernel})
    assert_close(copy(X), 3 * ops.convert_to_numpy(model(X)), atol=0.02)
    assert [one.path for one in copy.weights] == [one.path for one in model.weights]
    assert (copy.weights[1] is dense.bias, kernel._autocast, len(copy.losses)) == (True, True, 1)
    assert len({*map(id, [*copy.variables, *model.variables])}) == 5  # Each has its own seed.
    assert copy.layers[1]._call_has_context_arg == {"training": True}
    assert copy.layers[1]._call_context_args == {"training"}
    assert copy.layers[2]._tracker.locked


@contract("is_memory_sufficient")
def test_a_large_file_is_loaded_from_disk_and_the_next_as_usual(tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "LARGE_WEIGHTS", 0)
    ks.SnapshotEnsemble([classifier()]).save(tmp_path / "e.keras")
    library, extracted = keras.src.saving.saving_lib, []
    own, extract = library.is_memory_sufficient, zipfile.ZipFile.extract
    monkeypatch.setattr(zipfile.ZipFile, "extract", lambda *a: extracted.append(extract(*a)))
    keras.saving.load_model(tmp_path / "e.keras")
    assert (len(extracted), library.is_memory_sufficient) == (1, own)


@contract("_auto_config _build_shapes_dict")
def test_what_a_layer_remembers_of_its_making():
    class Plain(keras.Layer):
        def __init__(self, size):
            super().__init__()

        def call(self, inputs):
            return inputs

    (layer := Plain(3))(X)
    assert layer_utils.recorded_arguments(layer)["size"] == 3
    layer_utils.record_arguments(layer, {"size": 5})
    layer_utils.set_built_shapes(layer, {"input_shape": (7, 4)})
    assert layer.get_config()["size"] == 5
    assert layer.get_build_config() == {"input_shape": (7, 4)}


@contract("_keras_history _inbound_nodes _outbound_nodes _nodes_by_depth")
def test_the_wiring_of_a_graph():
    inputs, first, last = keras.Input((4,)), layers.Dense(2), layers.Dense(2)
    model = keras.Model(inputs, last(hidden := first(inputs)))
    assert layer_utils.producer(model.output) == (last, [hidden], 0)
    assert [call[0] for call in layer_utils.graph_calls(model)] == [first, last]
    assert first._outbound_nodes
    layer_utils.forget_calls(first)
    assert not hasattr(first, "output")


@contract("_convert_input_args _allow_non_tensor_positional_args")
def test_a_model_can_get_its_inputs_as_they_are():
    class Spy(keras.Model):
        def call(self, inputs):
            self.seen = type(inputs)
            return ops.zeros(1)

    layer_utils.pass_inputs_through(spy := Spy())
    spy(X)
    assert spy.seen is np.ndarray


@contract("_assert_input_compatibility _standardize_inputs")
def test_inputs_are_converted_and_checked_as_a_call_does():
    (found,) = layer_utils.standardize_inputs(classifier(), X.astype("float64"), None)
    assert keras.backend.standardize_dtype(found.dtype) == "float32"
    model = keras.Model(x := keras.Input((4,)), 2 * x)
    with pytest.raises(ValueError, match="shape"):
        layer_utils.standardize_inputs(model, X[:, :3], None)


@contract("masking")
def test_a_mask_travels_behind_a_tensor():
    masked = layers.Masking()(np.array([[[0.0], [1.0]]], "float32"))
    moved = layer_utils.with_mask(ops.array([[[5.0], [1.0]]]), layer_utils.mask_of(masked))
    assert_close(layers.GlobalAveragePooling1D()(moved), np.ones((1, 1)))


@contract("AutocastScope")
def test_a_variable_can_be_read_unrounded_under_mixed_precision():
    class Reader(layers.Dense):
        def call(self, inputs):
            self.seen = str(self.bias.value.dtype), str(layer_utils.uncast(self.bias).dtype)
            return inputs

    (layer := Reader(1, dtype="mixed_float16"))(X)
    assert ("float16" in layer.seen[0], "float32" in layer.seen[1]) == (True, True)


@contract("_keras_logits", "tensorflow")
def test_a_loss_reads_the_logits_behind_probabilities():
    logits = ops.array([[0.0, 50.0]])
    assert layer_utils.hidden_logits(keras.activations.softmax(logits)) is logits
    layer_utils.set_hidden_logits(probabilities := ops.array([[0.0, 1.0]]), logits)
    assert_close(
        keras.losses.sparse_categorical_crossentropy(ops.zeros(1), probabilities), np.array([50.0])
    )


@contract("_quantized_weight")
def test_a_quantized_kernel_is_read_or_is_known_not_to_be():
    (layer := layers.Dense(2)).build((None, 4))
    kernel = layer.get_weights()[0]
    layer.quantize("int8")
    found = layer_utils.dequantized(layer)
    if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
        assert_close(found, kernel, atol=0.01)
    else:
        assert found is None


@contract("_compile_config _compile_loss _compile_metrics _loss_tracker _resolve_auto_jit_compile")
def test_what_compile_adds_can_be_read_hidden_and_lent(tmp_path):
    model, other = odometer(metrics=["mae"]), odometer()
    drive(model, 1, 1)
    arguments = trainer_utils.compile_arguments(model)
    assert (arguments["metrics"], arguments["jit_compile"]) == (["mae"], "auto")
    with trainer_utils.uncompiled(model):
        model.save(tmp_path / "m.keras")
    assert not keras.saving.load_model(tmp_path / "m.keras").compiled
    with trainer_utils.compiled_as(other, model):
        assert other.metrics == model.metrics
    with trainer_utils.with_loss(model, lambda y, y_pred: y + y_pred):
        assert float(model.compute_loss(None, ops.ones(1), ops.ones(1))) == 2


@contract("_losses_override _metrics")
def test_penalties_and_metrics_of_a_models_own():
    model = classifier()
    with trainer_utils.with_penalties(model, [3.0]):
        assert model.losses == trainer_utils.collected_losses(model) == [3.0]

    class Tracked(keras.Model):
        def __init__(self):
            super().__init__()
            self.mean = keras.metrics.Mean()

    assert trainer_utils.own_metrics(tracked := Tracked()) == [tracked.mean]


@contract("_iterations _learning_rate _model_variables_moving_average")
def test_an_optimizers_count_rate_and_averages():
    options = {"gradient_accumulation_steps": 2, "use_ema": True}
    drive(model := odometer(keras.optimizers.SGD(0.1, **options)), 4, 1)
    optimizer = model.optimizer
    assert (int(trainer_utils.batch_counter(optimizer)), int(optimizer.iterations)) == (4, 2)
    assert trainer_utils.optimized_weights(optimizer) == model.trainable_weights
    assert_close(trainer_utils.moving_averages(optimizer)[0], model.get_weights()[0])
    trainer_utils.set_rate_source(optimizer, lambda: 0.7)
    assert optimizer.learning_rate == 0.7


@contract("_backend_update_step _get_variable_index _use_weight_decay")
def test_an_optimizer_has_one_hook_for_each_update():
    class Counting(keras.optimizers.SGD):
        def _backend_update_step(self, grads, variables, learning_rate):
            self.seen = list(map(self._get_variable_index, variables))

    weights = [keras.Variable(1.0, name=name) for name in ("kept", "other")]
    (optimizer := Counting()).exclude_from_weight_decay(var_names=["kept"])
    optimizer.apply([ops.ones(())] * 2, weights)
    assert (optimizer.seen, [one.numpy() for one in weights]) == ([0, 1], [1, 1])
    assert list(map(optimizer._use_weight_decay, weights)) == [False, True]


@contract("epoch_iterator _initial_epoch _enumerate_iterator")
def test_a_fit_shows_its_length_and_can_begin_in_mid_epoch():
    def move(_):
        fit = current_fit()
        assert (fit.epochs, fit.steps_per_epoch, fit.data_batches) == (3, 4, 4)
        fit.begin_at(1, skipped_executions=3)

    history = drive(model := odometer(), 4, 3, keras.callbacks.LambdaCallback(on_train_begin=move))
    assert (history.epoch, distance(model)) == ([1, 2], pytest.approx(0.5))


@contract("_flat_losses _get_metrics_result_or_logs")
def test_the_terms_of_a_loss_and_the_logs_of_an_epoch():
    model = odometer()
    with private.patched(model, _get_metrics_result_or_logs=lambda _: {"mine": 1.0}):
        assert drive(model, 1, 1).history == {"mine": [1.0]}
    (term,) = model._compile_loss._flat_losses
    assert {"name", "loss", "loss_weights"} <= set(term._fields)


@contract("_jax_state _value _layout", "jax")
def test_where_jax_keeps_values():
    def look(*_):
        assert model._jax_state["trainable_variables"][0].item() == pytest.approx(-0.1)

    drive(model := odometer(), 1, 1, keras.callbacks.LambdaCallback(on_epoch_end=look))
    with private.patched(model.weights[0], _value=ones(1), _layout=None):
        assert distance(model) == -1


@contract(
    "_save_model _load_model _current_epoch _weights_path _training_metadata_path "
    "_prev_weights_path _prev_training_metadata_path file_utils"
)
def test_how_a_backup_is_written_and_read(tmp_path):
    backup = keras.callbacks.BackupAndRestore(tmp_path, "epoch", True, delete_checkpoint=False)
    drive(odometer(), 1, 2, backup)
    kinds = ("weights", "training_metadata", "prev_weights", "prev_training_metadata")
    paths = [getattr(backup, f"_{kind}_path") for kind in kinds]
    assert set(map(Path, paths)) == set(tmp_path.iterdir())
    assert all(map(keras.src.utils.file_utils.exists, paths))
    backup._current_epoch = 7
    backup._save_model()
    assert json.loads(Path(paths[1]).read_text())["epoch"] == 7
    backup.set_model(model := odometer())
    backup._load_model()
    assert (distance(model), model._initial_epoch) == (pytest.approx(0.2), 7)


@contract("get_data_adapter")
def test_the_adapter_that_evaluate_reads_through():
    adapter = trainer_utils.data_adapter(ones(5), None, None, 2, None)
    sizes = [len(keras.tree.flatten(one)[0]) for one in adapter.get_numpy_iterator()]
    assert (adapter.num_batches, sizes) == (3, [2, 2, 1])


@contract("_default_save_signature _flash_attention _cpu_only", "tensorflow")
def test_what_decides_an_export(tmp_path):
    import tensorflow as tf

    class Doubling(backend.HasDefaultSignature, keras.Model):
        def serving_inputs(self):
            return keras.InputSpec("float32", (None, 4))

        def call(self, inputs):
            return 2 * inputs

    tf.saved_model.save(Doubling(), str(tmp_path))
    (found,) = (
        tf.saved_model.load(str(tmp_path)).signatures["serving_default"](tf.ones((1, 4))).values()
    )
    assert_close(found, 2 * X[:1])
    attention = layers.MultiHeadAttention(1, 1, flash_attention=True)
    assert attention._flash_attention
    with backend.for_any_device(attention):
        assert not attention._flash_attention
    assert "_cpu_only()" in inspect.getsource(inspect.getmodule(keras.src.backend.ops.nn.conv))


@contract("_eval_epoch_iterator")
def test_fit_shows_when_it_begins_to_validate():
    seen = []

    def note(*_):
        seen.append(current_fit().has_begun_validating)

    watcher = keras.callbacks.LambdaCallback(on_epoch_begin=note, on_test_begin=note)
    drive(odometer(), 1, 1, watcher, validation_data=(ones(1), ones(1)))
    assert seen == [False, True]
