import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import pytest

import tests.helpers  # noqa: F401

# Keras makes millions of objects, and collecting them at the usual rate takes a third of the time.
gc.set_threshold(200_000)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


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
