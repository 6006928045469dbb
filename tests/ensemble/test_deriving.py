"""A derived ensemble keeps all that goes with its members."""

import keras
import numpy as np

import keras_snapshot as ks
from tests.ensemble.zoo import X, Y
from tests.helpers import assert_close, classifier, train


def test_views_weights_and_records_follow_their_members(run):
    train(classifier(), run, X, Y, metrics=["accuracy"])
    views = [keras.layers.Rescaling(2.0), None]
    ensemble = ks.SnapshotEnsemble.from_directory(run, member_weights=[1, 3], views=views)
    swapped = ensemble.derive(indices=[1, 0])
    assert swapped.member_weights == (0.75, 0.25)
    assert [record["cycle"] for record in swapped.run["snapshots"]] == [2, 1]
    assert [record["cycle"] for record in ensemble.run["snapshots"]] == [1, 2]
    ours, theirs = (one.evaluate(X, Y, verbose=0) for one in (swapped, ensemble))
    assert_close(np.array(ours), np.array(theirs))
    assert_close(ensemble.derive(indices=[0])(X), ensemble.members[0].predict(X * 2, verbose=0))


def test_kinds_and_loss_are_the_ensembles_and_not_the_new_last_members():
    members = [classifier(None) for _ in range(3)]
    members[1].compile(loss="mse")
    members[2].compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    derived = ks.SnapshotEnsemble(members).derive(indices=[0, 1])
    mean = np.mean([keras.ops.convert_to_numpy(keras.ops.softmax(m(X))) for m in members[:2]], 0)
    assert_close(keras.ops.softmax(derived(X)), mean)
    assert_close(np.array(derived.evaluate(X, Y, verbose=0)), -np.log(mean[range(24), Y]).mean())
