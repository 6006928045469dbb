import collections
import gc
import inspect
import os
import re

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import pytest

import tests.helpers  # noqa: F401

TURNS = ("jax", "tensorflow")

# Keras makes millions of objects, and collecting them at the usual rate takes a third of the time.
gc.set_threshold(200_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="on TensorFlow and JAX too")


def pytest_collection_modifyitems(config, items):
    """PyTorch runs every test. TensorFlow and JAX have to compile each, so they take turns."""
    backend = keras.backend.backend()
    if backend not in TURNS or config.getoption("--all-cases"):
        return
    turns, kept, dropped = collections.Counter(), [], []
    for item in items:
        if runs_on_both(item):
            test = item.nodeid.partition("[" if hasattr(item, "callspec") else "::")[0]
            turns[test] += 1
            if TURNS[turns[test] % 2] != backend:
                dropped.append(item)
                continue
        kept.append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def runs_on_both(item):
    values = [item.function, *(item.callspec.params.values() if hasattr(item, "callspec") else ())]
    sources = "".join(inspect.getsource(one) for one in values if inspect.isfunction(one))
    return (
        all(set(TURNS) <= set(marker.args) for marker in item.iter_markers("backends"))
        and not item.get_closest_marker("skipif")
        and not re.search("CAN_EXPORT|skip|tensorflow", sources, re.IGNORECASE)
    )


def pytest_collection_finish():
    gc.freeze()  # Keras collects at each `del` of an attribute.


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backends"):
        if keras.backend.backend() not in marker.args:
            pytest.skip(f"for {' and '.join(marker.args)}")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def run(tmp_path):
    """The directory of a run."""
    return tmp_path / "run"
