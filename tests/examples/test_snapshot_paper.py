"""The command that trains one method, from its options to its result."""

import json
import threading

import keras
import numpy as np
import pytest
from sklearn.metrics import log_loss

import keras_snapshot as ks
from examples.snapshot_paper import methods, options, resuming
from examples.snapshot_paper.directory import Directory
from keras_snapshot.callbacks.watching import Watch
from tests.examples.paper_runs import command, npz, shades, train
from tests.helpers import ROOT, manifest, opened, python, saved

pytestmark = pytest.mark.backends("jax", "tensorflow")  # Those that the manual runs it on.


@pytest.fixture
def data(tmp_path):
    return npz(tmp_path / "shades.npz")


def settings_of(text):
    return options.parse(["--out", "unused", *text.split()])[1]


@pytest.mark.parametrize(
    ("method", "steps", "redrawn"),
    [
        ("single", [20], None),
        ("dropout", [20], None),
        ("nocycle", [10, 20], None),
        ("singlecycle", [10, 20], "all"),
        ("redraw", [10, 20], 3),
        ("redraw --first-cycle 0.6 --reinitialize 0 --triangular", [12, 20], None),
    ],
)
def test_a_method_learns_and_writes_its_result(data, run, method, steps, redrawn):
    train(data, run, f"--no-augment --method {method}")
    result = json.loads((run / "result.json").read_text())
    assert saved(run / "run", "step") == result["snapshot_steps"] == steps
    assert manifest(run / "run")["plan"]["reinitialize"] == redrawn
    assert (result["error"], len(result["members"])) == (0, len(steps))
    assert "with_views" not in result
    rates = [one.rate for one in opened(run / "run")[0].layers if hasattr(one, "rate")]
    assert rates == [0.2] * (method == "dropout")


def test_the_figures_are_those_of_the_snapshots(tmp_path, run):
    x, y = shades(20)
    y[:3] = 1 - y[:3]
    result = train(npz(tmp_path / "d.npz", y_test=y), run, "--method snapshot")
    members = opened(run / "run")
    each = np.array([member.predict(x, verbose=0) for member in members], "float64")
    viewed = np.array([members[0].predict(x[:, :, ::-1], verbose=0), each[1]])
    figures = [result, result["with_views"], *result["members"]]
    for found, values in zip(figures, [each.mean(0), viewed.mean(0), *each], strict=True):
        assert found["error"] == pytest.approx(100 * np.mean(values.argmax(axis=1) != y))
        assert found["log_loss"] == pytest.approx(log_loss(y, values[:, 1]), abs=1e-3)
    assert result["error"] == 15
    np.testing.assert_allclose(result["correlation"], np.corrcoef(each.reshape(2, -1)), atol=2e-4)
    assert (result["train_images"], result["judged_images"]) == (82, 20)
    epochs = json.loads((run / "state.json").read_text())["epoch_seconds"]
    assert result["seconds"] == pytest.approx(sum(epochs), abs=0.06)
    assert result["versions"]["keras"] == keras.__version__


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", [(resuming.SeedEachEpoch, "on_epoch_begin", 3), (Watch, "end_training", 1)]
)
@pytest.mark.backends("jax")
def test_best_chooses_on_training_images_and_resumes(data, run, monkeypatch, place):
    arguments = data, run, "--method best --backup-seconds 0"
    interrupted(monkeypatch, *place, *arguments)
    result, (x, y) = train(*arguments), shades(20)
    ensemble = ks.SnapshotEnsemble.from_directory(run / "run")
    expected = log_loss(y, ensemble.predict(x, verbose=0)[:, 1].astype("float64"))
    assert result["log_loss"] == pytest.approx(expected, abs=1e-3)
    assert ensemble.temperature != 1
    assert manifest(run / "run")["status"] == "finished"
    assert result["schedule"]["config"]["total_steps"] == 4 * ((82 - 9) // 16)
    assert result["train_images"] == 82


def test_rescaled_weights_are_new_and_have_their_old_norms(data, run):
    # After the restart the rate is too small to move a weight.
    train(data, run, "--method redraw --rescale --restart-peak 1e-9 --no-augment")
    before, after = (model.get_layer("label").kernel.numpy() for model in opened(run / "run"))
    assert abs(np.corrcoef(before.ravel(), after.ravel())[0, 1]) < 0.3
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before), rel=1e-5)


def test_the_step_schedule_falls_at_half_and_three_quarters():
    rate, _ = methods.rate_and_arguments(
        settings_of("--network resnet110 --data cifar10 --method single"), 8
    )
    expected = [0.1] * 4 + [0.01] * 2 + [0.001] * 2
    np.testing.assert_allclose([float(rate(step)) for step in range(8)], expected, rtol=1e-6)


def test_restarts_can_have_their_own_peak_and_warm_up():
    text = "--method redraw --num-snapshots 2 --restart-peak 2 --restart-warmup 0.25"
    rate, _ = methods.rate_and_arguments(
        settings_of(f"--network resnet110 --data cifar10 {text}"), 8
    )
    assert isinstance(rate, ks.CosineCycles)
    np.testing.assert_allclose([float(rate(step)) for step in (0, 4, 5)], [0.1, 0.1, 0.2], 1e-6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resnet110 --data cifar100", (200, 5, True)),
        ("wide_resnet32 --data cifar10", (200, 5, True)),
        ("densenet40 --data cifar10", (300, 6, True)),
        ("densenet100 --data svhn --epochs 40", (40, 6, False)),
    ],
)
def test_the_defaults_are_the_papers(text, expected):
    found = settings_of(f"--method snapshot --network {text}")
    assert (found["epochs"], found["num_snapshots"], found["augment"]) == expected
    assert (found["batch_size"], found["learning_rate"], found["l2"]) == (64, 0.1, 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resnet110 --data svhn", "--epochs is required"),
        ("resnet50 --data imagenet", "--epochs is required"),
        ("resnet20 --data cifar10", "--epochs is required"),
        ("resnet110 --data cifar10 --epochs 0", "at least 1"),
        ("resnet110 --data cifar10 --learning-rate nan", "at least"),
        ("resnet110 --data cifar10 --reinitialize 2", "--method redraw only"),
        ("resnet110 --data cifar10 --num-snapshots 1", "needs two snapshots"),
    ],
)
def test_bad_options_are_refused(capsys, text, message):
    with pytest.raises(SystemExit):
        settings_of(f"--method snapshot --network {text}")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snapshot --batch-size 100", "82 training images"),
        ("nocycle --num-snapshots 30", "20 steps"),
        ("redraw --reinitialize 50", "has 7 layers"),
    ],
)
def test_a_refused_command_leaves_its_directory_free(data, run, text, message):
    with pytest.raises((SystemExit, ValueError), match=message):
        train(data, run, f"--method {text}")
    assert Directory(run, {"another": "run"}).state["settings"] == {"another": "run"}


@pytest.mark.backends("jax")
def test_no_callback_makes_a_step_wait_for_the_device(data, run, monkeypatch):
    threads = set()
    monkeypatch.setattr(
        resuming.Backup, "on_train_batch_end", lambda *_, **__: threads.add(threading.get_ident())
    )
    train(data, run, "--method cosine --network mlp --epochs 1")
    assert threads
    assert threading.get_ident() not in threads


def test_a_diverged_run_has_no_result(data, run):
    with pytest.warns(UserWarning, match="not finite"), pytest.raises(SystemExit, match="diverged"):
        train(data, run, "--method snapshot --learning-rate 1e30 --no-augment")
    assert not (run / "result.json").exists()


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def interrupted(monkeypatch, owner, name, call, *arguments):
    """Run the command, and press Ctrl-C once that method has been called `call` times."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(original(*args, **kwargs))
        if len(calls) == call:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, counted)
        with pytest.raises(SystemExit, match="same command resumes"):
            train(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["redraw", "dropout"])
@pytest.mark.backends("jax")
def test_a_resumed_run_is_the_unbroken_one(data, run, tmp_path, monkeypatch, capsys, method):
    unbroken = train(data, tmp_path / "unbroken", f"--method {method}")
    arguments = data, run, f"--method {method} --backup-seconds 0"
    if method == "redraw":  # After a snapshot, with no backup at all.
        interrupted(
            monkeypatch, resuming.SeedEachEpoch, "on_epoch_begin", 3, data, run, "--method redraw"
        )
    # In the third backup, when Keras has written the weights and not yet the epoch.
    interrupted(monkeypatch, keras.Model, "save_weights", 3, *arguments)
    capsys.readouterr()
    resumed = train(*arguments)
    printed = capsys.readouterr().out
    assert "Epoch 3/4" in printed
    assert "Epoch 2/4" not in printed
    for one, other in zip(opened(run / "run"), opened(tmp_path / "unbroken/run"), strict=True):
        for weight, expected in zip(one.get_weights(), other.get_weights(), strict=True):
            np.testing.assert_allclose(weight, expected, atol=1e-6)
    assert resumed["log_loss"] == pytest.approx(unbroken["log_loss"], abs=1e-4)
    assert len(json.loads((run / "state.json").read_text())["epoch_seconds"]) == 4
    assert not (run / "backup").exists()


def test_a_finished_run_loses_nothing(data, run):
    text = "--method snapshot --no-augment"
    first, before = train(data, run, text), files(run)
    assert train(data, run, text) == first
    with pytest.raises(SystemExit, match="seed was 0 and is now 1"):
        train(data, run, f"{text} --seed 1")
    assert files(run) == before

    (run / "result.json").unlink()  # As if it had been stopped while judging.
    with pytest.raises(SystemExit, match="epochs was 4 and is now 5"):
        train(data, run, f"{text} --epochs 5")
    assert train(data, run, text) == first
    assert files(run) == before

    npz(data, y_train=1 - shades(82)[1])
    with pytest.raises(SystemExit, match="other data"):
        train(data, run, text)


def test_a_directory_with_someone_elses_run_is_refused(data, run):
    (run / "backup").mkdir(parents=True)
    with pytest.raises(SystemExit, match="did not make"):
        train(data, run, "--method snapshot")


SETUPS = {
    # TensorFlow cannot be imported.
    "jax": "sys.modules['tensorflow'] = None",
    "tensorflow": (
        "import tensorflow as tf; tf.config.set_logical_device_configuration("
        "tf.config.list_physical_devices('CPU')[0], [tf.config.LogicalDeviceConfiguration()] * 2)"
    ),
}


@pytest.mark.slow
@pytest.mark.backends("jax", "tensorflow")
def test_two_devices_and_mixed_precision(data, run):
    script = (
        f"import runpy, sys; {SETUPS[keras.backend.backend()]}; "
        "runpy.run_module('examples.snapshot_paper', run_name='__main__')"
    )
    printed = python(
        *["-c", script],
        *command(data, run, "--method redraw --distribute --precision mixed_bfloat16 --epochs 8"),
        cwd=ROOT,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
        CUDA_VISIBLE_DEVICES="",
    )
    assert "Training on 2 devices" in printed
    assert "Error 0.00%" in printed
    assert opened(run / "run")[0].layers[3].compute_dtype == "bfloat16"
