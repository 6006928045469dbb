"""The verdict says what a reader of the tables should conclude."""

import re

import keras
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import keras_snapshot as ks
from tests.helpers import fit_noisy, keeper, noisy, noisy_model
from tests.replay import noisy_logits, noisy_probabilities, replay


def verdict(*args, **options):
    return ks.report(*args, batch_size=1000, **options).verdict


@pytest.mark.parametrize(
    ("rows", "noise", "scale", "finding", "step"),
    [
        (2000, (1, 1, 1), 0.95, "is better than its best member", "`build_cascade`"),
        (2000, (1, 1, 1), 0.3, "is better in one score|is better than", "`calibrate`"),
        (2000, (0, 6, 6), 1, "is worse than its best member, Member 0", "`select_members`"),
        (2000, (0, 0, 0), 1, "is within noise of", 'restart="all"'),
        (12, (0.5, 0.5), 1, "is within noise of", "more data: 12 samples"),
        (1, (1, 1), 1, "is within noise of", "more data"),
    ],
)
def test_the_finding_and_the_next_step(rows, noise, scale, finding, step):
    members, y = noisy_probabilities((rows,), noise=noise, scale=scale)
    result = ks.report(*replay(members), y, batch_size=1000)
    assert re.match(f"The ensemble ({finding})", result.verdict), result.verdict
    assert step in result.verdict
    assert str(result).splitlines()[0] == result.verdict
    assert result.verdict in result._repr_html_().replace("&quot;", '"')


def test_a_model_that_is_passed_is_the_rival():
    members, y = noisy_probabilities((1000,), noise=(1, 1, 2, 0), scale=1)
    everyone, x = replay(members)
    ensemble = ks.SnapshotEnsemble(everyone.members[:2], output_kinds="softmax")
    found = ks.report(ensemble, x, y, model=everyone.members[2]).to_dict()
    ours, theirs = (-np.log(p[range(1000), y]) for p in (members[:2].mean(axis=0), members[2]))
    gain = found["gain_over_model"]["log_loss"]
    expected = stats.ttest_rel(theirs, ours).confidence_interval()
    assert (gain["low"], gain["high"]) == pytest.approx(expected, rel=1e-4)
    assert found["verdict"].startswith(
        f"The ensemble is better than your model: log loss is "
        f"{1 - ours.mean() / theirs.mean():.1%} lower ({ours.mean():.4f} "
        f"against {theirs.mean():.4f})"
    )
    assert re.search(
        "worse than your model.*Keep", verdict(ensemble, x, y, model=everyone.members[3])
    )
    with pytest.raises(ValueError, match=r"shapes, \[\(4,\)\], not \[\(3,\)\]"):
        verdict(ensemble, x, y, model=keras.Model(everyone.input, everyone.input[:, 0, :3]))


def test_late_members_that_overfit_are_not_hidden_by_a_gain_over_the_last(run):
    model, (x, y) = noisy_model(), noisy(1000, seed=2)
    with ks.SnapshotWriter(run) as writer:
        for step, epochs in enumerate((6, 60, 20)):
            model.fit(*noisy(60), 60, epochs, verbose=0)
            writer.save(model, step)
    ensemble = ks.SnapshotEnsemble.from_directory(run, member_weights=[1, 4, 4])
    early, *_, late = (metrics.log_loss(y, p) for p in ensemble.predict_members(x, verbose=0))
    assert early < metrics.log_loss(y, ensemble.predict(x, verbose=0)) < late
    found = verdict(ensemble, x, y)
    assert found.startswith("The ensemble is better than the run's last snapshot, snapshot-03: log")
    assert (
        f"snapshot-01 alone has a lower log loss ({early:.4f}), as later members overfit" in found
    )


def test_a_model_may_give_logits_and_have_its_outputs_in_another_order():
    logits, y = noisy_logits(noise=(1,))
    ensemble, x = replay(logits, "softmax_logits")
    inputs, label = ensemble.members[0].input, ensemble.members[0].output
    same = keras.Model(inputs, keras.layers.Softmax()(label))
    assert verdict(ensemble, x, y, model=same).startswith("The ensemble is within noise")
    with pytest.raises(ValueError, match="compile it with its loss"):
        verdict(ks.SnapshotEnsemble([same]), x, y, model=ensemble.members[0])
    other = keras.layers.Identity(name="other")(-label)
    ensemble = ks.SnapshotEnsemble([keras.Model(inputs, [label, other])], output_kinds="values")
    swapped = keras.Model(inputs, [other, label])
    found = ks.report(ensemble, x, logits[0], output="label", model=swapped).to_dict()
    assert found["model"]["squared_error"] == 0


def test_the_member_that_is_the_users_model_is_the_rival(run):
    model, (x, y) = noisy_model(), noisy(200, seed=2)
    fit_noisy(model, 4, keeper(run), validation_data=None)
    found = ks.report(ks.SnapshotEnsemble.from_directory(run), x, y).to_dict()
    assert found["model_name"].startswith("your model, snapshot-")
    assert found["model"]["log_loss"] == pytest.approx(model.evaluate(x, y, verbose=0), 1e-4)


def test_a_run_that_lacks_the_users_model_quotes_its_record(run):
    model = noisy_model()
    loss = fit_noisy(model, 8, keeper(run)).history["val_loss"][-1]
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    assert ensemble.run["snapshots"][0]["kind"] != "last"
    ensemble = ensemble.derive(indices=[0])
    found = verdict(ensemble, *noisy(200, seed=2))
    assert f"and {loss:#.4g} for your model" in found
    assert "`model=`" in found


@pytest.mark.parametrize(("restart", "advice"), [(None, 'restart="all"'), ("all", "more rounds")])
def test_only_a_run_with_restarts_is_told_to_take_more_rounds(run, restart, advice):
    fit_noisy(noisy_model(), 3, keeper(run, restart=restart, max_members=1))
    ensemble = ks.SnapshotEnsemble.from_directory(run)
    assert advice in verdict(ensemble, *noisy(1000, seed=1), model=ensemble)
