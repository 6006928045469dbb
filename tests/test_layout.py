"""Imports point one way, and importing the package is light."""

import ast
import graphlib
import inspect
import re

import pytest

import keras_snapshot as ks
from tests.helpers import ROOT, python

ROWS = [
    "compat",
    "utils",
    "scoring",
    "schedules store",
    "callbacks ensemble momentum",
    "analysis tuning mlflow_loader",
]
LEVELS = {room: level for level, row in enumerate(ROWS) for room in row.split()}


def imports():
    """For each module, the package's modules that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("keras_snapshot/**/[a-z]*.py")
    }
    found = {}
    for module, path in paths.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        named = [(f"{node.module}.{one.name}", node.module) for node in nodes for one in node.names]
        found[module] = {inner if inner in paths else outer for inner, outer in named} & set(paths)
    return found


def test_imports_point_down_and_form_no_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
    for module, others in graph.items():
        part = module.split(".")[1]
        for other in {name.split(".")[1] for name in others} - {part}:
            assert LEVELS[other] < LEVELS[part], f"{module} imports {other}"


@pytest.mark.slow
def test_importing_the_package_loads_no_heavy_library():
    program = (
        "import sys, keras; before = set(sys.modules); import keras_snapshot;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    heavy = {"scipy", "matplotlib", "filelock", "pandas", "tensorflow", "jax", "torch"}
    assert not heavy & set(python("-c", program).split())


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in ks.__all__ if f"::: keras_snapshot.{name}\n" not in text] == []


def test_nothing_outside_compat_reaches_into_another_objects_private_names():
    found = []
    for path in ROOT.glob("keras_snapshot/**/*.py"):
        tree = ast.parse(path.read_text())
        attributes = [one for one in ast.walk(tree) if isinstance(one, ast.Attribute)]
        # Objects of one class may use each other's.
        own = {one.attr for one in attributes if ast.unparse(one.value) in ("self", "super()")}
        own |= {one.name for one in ast.walk(tree) if isinstance(one, ast.FunctionDef)}
        own |= {"_fields", "_compile_as", "_compile_from_json"}  # Named tuples', and inherited.
        names = [one.attr for one in attributes if one.attr not in own]
        names += [one.arg or "" for one in ast.walk(tree) if isinstance(one, ast.keyword)]
        if path.parent.name != "compat":
            found += [
                (path.name, name) for name in names if re.match("_[a-z]", name) and name not in own
            ]
            found += [(path.name, name) for name in re.findall(r"keras\.src", path.read_text())]
    assert found == []


def test_public_docstrings_have_kerass_parts():
    ensemble = ks.SnapshotEnsemble
    methods = [ensemble.from_directory, ensemble.from_files, ensemble.predict_members]
    for one in [*(getattr(ks, name) for name in ks.__all__), *methods]:
        parts = ["Example"] if one is ks.Report else ["Example", "Raises"]
        parts += [] if inspect.isclass(one) else ["Args", "Returns"]
        assert [part for part in parts if f"\n{part}:\n" not in inspect.getdoc(one)] == [], one
