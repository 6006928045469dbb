"""The coverage and the size of `conformalize`'s intervals and sets, beside MAPIE's, on ten tasks.

Run it from the repository's root, as `python -m benchmarks.conformal FOLDER`. It needs MAPIE.
Each split calibrates on half of the test rows, and judges on the others.
"""

import keras
import numpy as np
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator

import keras_snapshot as ks
from benchmarks import kept_runs, tasks

COVERAGE = 0.9


class Stored(BaseEstimator):
    """For MAPIE, a fitted model whose inputs are the ensemble's outputs."""

    def __init__(self, width):
        self.width, self.n_features_in_, self.classes_ = width, width, np.arange(width)

    def fit(self, x, y):
        raise NotImplementedError

    def predict(self, x):
        return x[:, 0] if self.width == 1 else x.argmax(axis=1)

    def predict_proba(self, x):
        return x


def replayed(ensemble, x):
    """A classifier's members, as models that read their stored outputs, which is far quicker."""
    stored = ensemble.predict_members(x, batch_size=1024, verbose=0).swapaxes(0, 1)
    inputs = keras.Input(stored.shape[1:])
    members = [keras.Model(inputs, inputs[:, index]) for index in range(stored.shape[1])]
    same = ks.SnapshotEnsemble(
        members, member_weights=ensemble.member_weights, output_kinds="softmax"
    )
    same.core.set_temperature(ensemble.temperature)
    return same, stored


def trial(ensemble, x, y, outputs, seen, unseen):
    """Our coverage and mean size, and MAPIE's."""
    found = ks.conformalize(ensemble, x[seen], y[seen], coverage=COVERAGE, batch_size=4096)(
        x[unseen]
    )
    found, truth = keras.tree.map_structure(keras.ops.convert_to_numpy, found), y[unseen].ravel()
    kind = SplitConformalClassifier if "set" in found else SplitConformalRegressor
    mapie = kind(Stored(outputs.shape[1]), confidence_level=COVERAGE, prefit=True)
    mapie.conformalize(outputs[seen], y[seen].ravel())
    if "set" in found:
        both = found["set"], mapie.predict_set(outputs[unseen])[1][..., 0]
        return [(one[range(len(one)), truth].mean(), one.sum(axis=1).mean()) for one in both]
    both = np.hstack([found["lower"], found["upper"]]), mapie.predict_interval(outputs[unseen])[1]
    ends = (one.reshape(-1, 2).T for one in both)
    return [(np.mean((low <= truth) & (truth <= high)), np.mean(high - low)) for low, high in ends]


def rows(options):
    for task in options.tasks:
        ensemble = kept_runs.trained(options, task)[1]
        x, y = tasks.load(options.folder, task)["test"]
        outputs = ensemble.predict(x, 1024, verbose=0).astype(float)
        if y.dtype.kind != "f":
            ensemble, x = replayed(ensemble, x)
        generator, count = np.random.default_rng(0), len(y)
        orders = {"random": [generator.permutation(count) for _ in range(options.splits)]}
        if task == "air":
            orders["by time"] = [np.arange(count)]
        for name, each in orders.items():
            halves = (np.split(order, [count // 2]) for order in each)
            found = np.array([trial(ensemble, x, y, outputs, *half) for half in halves], float)
            (coverage, size), (their_coverage, their_size) = found.mean(axis=0)
            yield {
                "task": task,
                "split": name,
                "coverage": coverage,
                "least_coverage": found[:, 0, 0].min(),
                "size": size,
                "mapie_coverage": their_coverage,
                "mapie_size": their_size,
                "share_larger": (found[:, 0, 1] > 1.0001 * found[:, 1, 1]).mean(),
            }


if __name__ == "__main__":
    parser = kept_runs.parser(__doc__)
    parser.add_argument("--splits", type=int, default=100)
    arguments = parser.parse_args()
    kept_runs.write(rows(arguments), arguments.csv)
