"""Snapshots from a loop of the user's own."""

from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import softmax

import keras_snapshot as ks
from tests.ensemble.zoo import CASES, TOKENS, X, Y, every_case
from tests.helpers import (
    CrashError,
    assert_close,
    checkpoint,
    classifier,
    distance,
    drive,
    manifest,
    odometer,
    ones,
    opened,
    saved,
)

load = ks.SnapshotEnsemble.from_directory


def loop(run, steps, **options):
    """Take snapshots of an odometer, whose distance is a tenth of the step."""
    model = odometer()
    with ks.SnapshotWriter(run, **options) as writer:
        for step in range(1, max(steps) + 1):
            model.train_on_batch(ones(1), ones(1))
            if step in steps and step > (writer.last_step or 0):
                writer.save(model, step)
    return model


def distances(run):
    return [round(distance(one), 5) for one in load(run).members]


def test_a_loop_leaves_a_finished_run_of_ordinary_files(run):
    loop(run, [2, 5])
    assert [distance(one) for one in opened(run)] == pytest.approx([0.2, 0.5])
    assert (manifest(run)["status"], manifest(run)["plan"]) == ("finished", None)
    assert sorted(path.name for path in run.iterdir()) == ["manifest.json", *saved(run, "file")]
    assert load(run).evaluate(ones(1), ones(1), verbose=0) == pytest.approx(-0.35)


def stateless_loop(model, writer):
    import jax

    trainable, others = [one.value for one in model.trainable_variables], []
    gradient = jax.grad(lambda values: model.stateless_call(values, others, ones(1))[0].sum())
    for step in (1, 2):
        trainable = [w - 0.1 * g for w, g in zip(trainable, gradient(trainable), strict=True)]
        writer.save(model, step, variables=(trainable, others))


def taped_loop(model, writer):
    import tensorflow as tf

    for _ in (1, 2):
        with tf.GradientTape() as tape:
            loss = model(ones(1))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        writer.save(model, model.optimizer.iterations, metrics={"loss": loss[0, 0]})


def torch_loop(model, writer):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in (1, 2):
        optimizer.zero_grad()
        (loss := model(ones(1)).sum()).backward()
        optimizer.step()
        writer.save(model, step, metrics={"loss": loss})


def test_the_backends_own_kind_of_loop(run):
    loops = {"jax": stateless_loop, "tensorflow": taped_loop, "torch": torch_loop}
    with ks.SnapshotWriter(run) as writer:
        loops[keras.backend.backend()](odometer(), writer)
    assert (distances(run), saved(run, "step")) == ([0.1, 0.2], [1, 2])
    assert saved(run, "metrics")[1] in ({}, {"loss": pytest.approx(-0.1)})


@pytest.mark.backends("jax")
def test_a_stateless_loop_that_forgets_its_variables_is_told(run):
    with ks.SnapshotWriter(run) as writer:
        writer.save(model := odometer(), 1)
        with pytest.raises(ValueError, match="Pass `variables="):
            writer.save(model, 2)


@every_case
def test_every_kind_of_model(run, case):
    model, expected = case.build(), []
    model.compile("adam", case.loss)
    with ks.SnapshotWriter(run) as writer:
        for step in (1, 2):
            model.fit(case.x, case.y, verbose=0)
            writer.save(model, step, inputs=case.x)
            expected.append(model.predict(case.x, verbose=0))
    found = load(run).predict_members(case.x, verbose=0)
    assert_close(found, keras.tree.map_structure(lambda *own: np.stack(own), *expected))


def test_a_subclass_needs_inputs_only_where_floats_will_not_do(run):
    class Gather(keras.Model):
        def call(self, inputs):
            return keras.ops.bitwise_and(inputs, 1)

    (plain := CASES["subclassed"].build())(X)
    (picky := Gather())(TOKENS)
    with ks.SnapshotWriter(run) as writer:
        writer.save(plain, 1)
    assert_close(load(run).predict(X, verbose=0), plain.predict(X, verbose=0))
    with ks.SnapshotWriter(run / "other") as writer:
        with pytest.raises(ValueError, match="`inputs=`"):
            writer.check(picky)
        writer.check(picky, inputs=TOKENS)


def test_logits_of_an_uncompiled_model_and_weights_alone(run):
    models = [classifier(None), classifier(None)]
    with ks.SnapshotWriter(run, output_kinds="softmax_logits", save_weights_only=True) as writer:
        paths = [writer.save(model, step) for step, model in enumerate(models)]
    assert paths == [str(run / name) for name in saved(run, "file")]
    expected = np.mean([softmax(one.predict(X, verbose=0), axis=1) for one in models], axis=0)
    assert_close(np.exp(load(run, model=models[0]).predict(X, verbose=0)), expected)


def test_an_error_leaves_a_stopped_run_that_resumes(run):
    def crash():
        with ks.SnapshotWriter(run) as writer:
            writer.save(loop(run / "other", [2]), 2, epoch=1, metrics={"loss": np.nan})
            assert (manifest(run)["status"], distances(run)) == ("running", [0.2])
            raise CrashError

    with pytest.raises(CrashError):
        crash()
    assert (manifest(run)["status"], saved(run, "metrics")) == ("stopped", [{"loss": None}])
    loop(run, [2, 4], resume=True)
    assert (manifest(run)["status"], distances(run)) == ("finished", [0.2, 0.4])


@pytest.mark.parametrize("first", ["writer", "callback"])
@pytest.mark.parametrize("second", ["writer", "callback"])
def test_snapshots_are_replaced_only_on_request(run, first, second):
    def write(kind, steps, **options):
        if kind == "writer":
            return loop(run, steps, **options)
        return drive(odometer(), 3, 1, checkpoint(run, save_at_steps=steps, **options))

    write(first, [1, 3])
    before = manifest(run)
    with pytest.raises(ValueError, match="overwrite=True"):
        write(second, [2])
    with ks.SnapshotWriter(run, overwrite=True):
        pass  # Nothing goes until something takes its place.
    assert manifest(run) == before
    write(second, [2], overwrite=True)
    assert (distances(run), len(list(run.iterdir()))) == ([0.2], 2)


def test_a_callbacks_run_is_not_added_to(run):
    drive(odometer(), 1, 1, checkpoint(run, 1))
    with pytest.raises(ValueError, match="pass overwrite=True"):
        loop(run, [5], resume=True)


def test_one_writer_at_a_time(run):
    with ks.SnapshotWriter(run), pytest.raises(BlockingIOError, match="Another run"):
        loop(run, [1])
    loop(run, [1])
    assert distances(run) == [0.1]


def test_bad_saves_lose_nothing(run):
    model = loop(run, [2])
    with ks.SnapshotWriter(run, resume=True) as writer:
        assert writer.save(model, 2) == str(run / saved(run, "file")[0])  # The same once more.
        for arguments, message in [
            ((odometer(), 2), "later than"),
            ((model, 2.5), "whole number"),
            ((classifier(), 3), "not the model of the run"),
            ((keras.Sequential([keras.layers.Dense(1)]), 3), "that is built"),
        ]:
            with pytest.raises(ValueError, match=message):
                writer.save(*arguments)
        with pytest.raises(ValueError, match=r"with \[1, 0\] entries"):
            writer.save(model, 3, variables=([], []))
        with pytest.warns(UserWarning, match="not finite"):
            assert writer.save(model, 3, variables=([ones(1) * np.nan], [])) is None
    with pytest.raises(ValueError, match="`with` block"):
        writer.save(model, 4)
    assert distances(run) == [0.2]


def test_a_report_plots_a_run_without_a_plan_by_its_steps(run):
    from matplotlib.figure import Figure

    with ks.SnapshotWriter(run) as writer:
        for step, loss in ((10, 2.0), (30, 1.0)):
            writer.save(classifier(), step, metrics={"loss": loss})
    result = ks.report(load(run), X, Y)
    ax = result.plot_training(ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.lines[0].get_xydata().tolist()) == ("Step", [[10, 2], [30, 1]])
    ax = result.plot_schedule(schedule=lambda step: step + 1, ax=Figure().subplots())
    assert ax.lines[-1].get_xydata().tolist() == [[10, 10], [30, 30]]


def test_a_first_save_that_cannot_be_made_overwrites_nothing(run):
    model = loop(run, [1])
    with ks.SnapshotWriter(run, overwrite=True) as writer:
        with pytest.raises(ValueError, match="`metrics` must be a dict"):
            writer.save(model, 1, metrics=[0.5, 0.9])
        with pytest.warns(UserWarning, match="not finite"):
            writer.save(model, 1, variables=([ones(1) * np.inf], []))
    assert distances(run) == [0.1]


def test_a_change_to_one_row_of_a_large_table_is_a_change(run):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(5000, 4)])
    with ks.SnapshotWriter(run) as writer:
        writer.save(model, 1)
        (table,) = model.get_weights()
        table[0, 1] = 7
        model.set_weights([table])
        writer.save(model, 2)
    assert opened(run)[1].get_weights()[0][0, 1] == 7


def test_a_resume_can_say_more_of_the_model_and_mends_a_lost_file(run):
    with ks.SnapshotWriter(run) as writer:
        Path(writer.save(model := classifier(None), 1)).unlink()
    with pytest.raises(ValueError, match="save_weights_only=False"):
        loop(run, [2], resume=True, save_weights_only=True)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with ks.SnapshotWriter(run, resume=True) as writer:
        assert manifest(run)["status"] == "running"
        assert Path(writer.save(model, 1)).exists()
    assert manifest(run)["signature"]["outputs"][0]["kind"] == "softmax_logits"
    assert load(run).evaluate(X, Y, verbose=0) == pytest.approx(model.evaluate(X, Y, verbose=0))


def test_it_saves_from_a_callback_in_mid_epoch(run):
    with ks.SnapshotWriter(run) as writer:
        hook = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda n, logs: writer.save(model, n)
        )
        drive(model := odometer(), 2, 1, hook)
    assert distances(run) == [0.1, 0.2]


@pytest.mark.backends("torch")
def test_a_trial_leaves_a_wrapped_torch_module_as_it_was(run):
    import torch

    class Wrapping(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))

        def call(self, inputs):
            return self.norm(inputs)

    (model := Wrapping())(X)
    before = model.norm.module.running_mean.clone()
    with ks.SnapshotWriter(run, save_weights_only=True) as writer:
        writer.save(model, 1)
    assert torch.equal(model.norm.module.running_mean, before)
