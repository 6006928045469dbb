"""The Python in the README and the manual runs, page by page and in order."""

import re

import numpy as np
import pytest

from tests.helpers import CAN_EXPORT, ROOT, blobs, classifier

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if not CAN_EXPORT and any(".export(" in block for block in blocks):
        pytest.skip("needs TensorFlow")
    monkeypatch.chdir(tmp_path)
    x, y = blobs(64)
    names = {"model": classifier(), "build_model": classifier}
    names.update(x_train=x, y_train=y, x_test=x, y_test=y, x_held_out=x, y_held_out=y)
    # Some wrong labels, since no temperature fits data without errors.
    names.update(x_val=x, y_val=np.where(np.arange(64) % 8, y, (y + 1) % 3))
    for block in blocks:
        exec(block, names)
    assert list(tmp_path.rglob("manifest.json"))
