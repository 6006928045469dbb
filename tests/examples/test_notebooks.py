"""The Colab notebooks run in a real kernel, shortened, on two virtual CPU devices.

`tox -e colab` has Colab's package versions, and there the GPU notebook's own `pip install` runs.
"""

import os
import re

import pytest

from tests.helpers import ROOT, manifest

pytestmark = pytest.mark.backends("tensorflow")  # Each chooses its own, and both need TensorFlow.

HAS_COLABS_VERSIONS = os.environ.get("TOX_ENV_NAME") == "colab"

# It follows the notebook's parameters, and comes before the installation.
COLAB = """
import subprocess, sys, types
drive = types.SimpleNamespace(mount=print, flush_and_unmount=lambda: print("Flushed"))
sys.modules["google.colab"] = types.SimpleNamespace(auth=None, drive=drive)
PACKAGE, real_run = "{package}", subprocess.run
if not {installs}:
    subprocess.run = lambda *_, **__: None
"""

# It follows the installation, and comes before Keras is imported.
SHORTENED = """
STORAGE, DATA_DIR, DATASET = "{folder}/storage", "{folder}", "shades"
EPOCHS, BATCH_SIZE = 4, 8

subprocess.run = real_run
del sys.modules["google.colab"]
import os
os.environ.update(KERAS_BACKEND="{backend}", JAX_NUM_CPU_DEVICES="2", NO_GCE_CHECK="true")
import numpy as np, tensorflow as tf, tensorflow_datasets as tfds
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tfds.core.utils.gcs_utils._is_gcs_disabled = True
noise = np.random.default_rng(0).integers(0, 50, (96, 6, 6, 3), "uint8")
rows = [(i, dict(image=noise[i] + 200 * (i % 2), label=i % 2)) for i in range(96)]
features = dict(
    image=tfds.features.Image(shape=(6, 6, 3)), label=tfds.features.ClassLabel(num_classes=2)
)

class Shades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        described = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(
            builder=self, features=described, supervised_keys=("image", "label")
        )

    def _split_generators(self, downloads):
        return dict(train=iter(rows[:85]), test=iter(rows[85:]))

    def _generate_examples(self):
        pass

import keras
keras.utils.set_random_seed(0)
"""


@pytest.mark.parametrize(("name", "backend"), [("gpu", "tensorflow"), ("tpu", "jax")])
def test_a_notebook_trains_resumes_and_serves(tmp_path, name, backend):
    if (name == "gpu") != HAS_COLABS_VERSIONS:
        pytest.skip("the GPU notebook runs under `tox -e colab`, and the other one elsewhere")
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / f"examples/colab_{name}.ipynb", as_version=4)
    assert any(f'["KERAS_BACKEND"] = "{backend}"' in cell.source for cell in notebook.cells)
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "training" in tags:  # The machine is taken away in the third epoch.
            stop = "keras.callbacks.LambdaCallback(lambda epoch, _: 1 / (epoch - 2))"
            source = cell.source.replace("callbacks=callbacks", f"callbacks=[*callbacks, {stop}]")
            cells.append(nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"]}))
        cells.append(cell)
        if "parameters" in tags:
            source = COLAB.format(package=ROOT.as_posix(), installs=HAS_COLABS_VERSIONS)
            cells.append(nbformat.v4.new_code_cell(source))
        if '"pip", "install"' in cell.source:
            source = SHORTENED.format(folder=tmp_path.as_posix(), backend=backend)
            cells.append(nbformat.v4.new_code_cell(source))
    notebook.cells = cells
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    printed = "".join(out.get("text", "") for cell in cells for out in cell.get("outputs", []))
    assert "Devices: 2" in printed
    assert re.findall(r"Epoch (\d)/4", printed) == ["1", "2", "3", "4"]
    assert re.search(r"val_loss: \S+ for your model, \S+ for the ensemble", printed)
    assert manifest(tmp_path / "storage/run")["status"] == "finished"
    assert "Served accuracy on one batch: 1.000" in printed
    assert printed.endswith("Flushed\n")
