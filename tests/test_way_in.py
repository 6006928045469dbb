"""What a newcomer meets first: the installation, and a model of the wrong Keras."""

import configparser
import re

import pytest

import keras_snapshot as ks
from tests.helpers import ROOT, blobs, checkpoint, classifier, train


def test_the_readme_names_every_dependency_for_an_install_beside_another_tensorflow():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    (listed,) = re.findall(
        r"pip install (.*) && pip install --no-deps", (ROOT / "README.md").read_text()
    )
    required = set(config["options"]["install_requires"].split())
    assert set(listed.replace('"', "").split()) == required - {"tensorflow"}


@pytest.mark.backends("tensorflow")
def test_a_model_of_keras_2_is_told_so(run):
    tf_keras = pytest.importorskip("tf_keras")
    (x, y), old = blobs(), tf_keras.Sequential([tf_keras.layers.Dense(3, "softmax", input_dim=4)])
    old.compile("sgd", "sparse_categorical_crossentropy")
    train(classifier(), run, x, y)
    for attempt in (
        lambda: old.fit(x, y, verbose=0, callbacks=[checkpoint(run.with_name("old"))]),
        lambda: old.fit(x, y, verbose=0, callbacks=[ks.LossVariation()]),
        lambda: ks.SnapshotEnsemble([old]),
        lambda: ks.SnapshotEnsemble.from_directory(run, model=old),
        lambda: ks.SnapshotEnsemble.from_directory(run, model=lambda: old),
        lambda: ks.distill(ks.SnapshotEnsemble.from_directory(run), x, student=old),
    ):
        with pytest.raises(ValueError, match=r"needs Keras 3.*tf_keras"):
            attempt()
