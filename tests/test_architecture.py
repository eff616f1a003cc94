"""Imports point one way, and using the library leaves the process as it was."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import pytest

import ppl_models as ppl

PACKAGE = Path(ppl.__file__).parent
SHARED_LAYERS = [
    "core",
    "execution",
    "tables",
    "regression",
    "observations",
    "inference",
    "results",
    "workflow",
]
FAMILIES = [
    path.parent.name for path in PACKAGE.glob("*/model.py") if path.parent.name not in SHARED_LAYERS
]


def imports(paths):
    nodes = (
        node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    )
    return {
        f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


@pytest.mark.parametrize("folder", [*SHARED_LAYERS, *FAMILIES])
def test_a_folder_imports_only_the_layers_below_it(folder):
    below = (
        SHARED_LAYERS[: SHARED_LAYERS.index(folder)] if folder in SHARED_LAYERS else SHARED_LAYERS
    )
    used = {
        name.split(".")[1]
        for name in imports((PACKAGE / folder).rglob("*.py"))
        if name.startswith("ppl_models.")
    }
    assert used <= {folder, *below}


def test_users_programs_lie_above_the_families_and_nothing_above_them():
    inside = set((PACKAGE / "programs").rglob("*.py"))
    assert any(name.startswith("ppl_models.hmm.kernel") for name in imports(inside))
    others = set(PACKAGE.rglob("*.py")) - inside - {PACKAGE / "__init__.py"}
    assert not [name for name in imports(others) if name.startswith("ppl_models.programs.")]


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_are_pure_jax(family):
    paths = [*(PACKAGE / family).glob("kernel/*.py"), *(PACKAGE / family).glob("gaussian/*.py")]
    assert paths
    assert not {name.split(".")[0] for name in imports(paths)} & {"numpyro", "pandas"}


def modules():
    """Each module's name and file."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), path


def test_no_file_is_in_an_import_circle():
    paths = dict(modules())
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports([path])}
        & (paths.keys() - {module})
        for module, path in paths.items()
    }
    assert sum(map(len, graph.values())) > len(paths)
    graphlib.TopologicalSorter(graph).prepare()


def test_no_class_name_is_defined_twice():
    """Only the scikit-learn estimators have their models' names."""
    paths = (path for module, path in modules() if not module.startswith("ppl_models.sklearn"))
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in paths)
    names = Counter(
        node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert names["HMM"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_no_frozen_object_is_changed():
    sources = {module: path.read_text(encoding="utf-8") for module, path in modules()}
    assert [module for module, text in sources.items() if "__setattr__" in text] == []


def test_each_folder_says_what_it_is_for():
    for path in PACKAGE.rglob("__init__.py"):
        assert ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))), path


def test_importing_loads_nothing_heavy():
    code = "import sys, ppl_models; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not set(loaded) & {
        "arviz",
        "xarray",
        "formulaic",
        "sklearn",
        "matplotlib",
        "funsor",
        "scipy.optimize",
    }


def test_fitting_leaves_jax_settings_alone():
    before = dict(jax.config.values)
    ppl.HMM(2, "normal").fit([0.0, 0.1, 3.0, 3.2]).decode()
    assert dict(jax.config.values) == before
    assert jax.numpy.ones(1).dtype == "float32"


def test_the_tests_and_the_manual_assume_no_platform():
    root, text_files = PACKAGE.parent, (".read_text", ".write_text")
    assert not [path for path in (root / "docs").iterdir() if path.is_symlink()]
    for path in [*PACKAGE.rglob("*.py"), *(root / "tests").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                assert node.attr != "SIGKILL", path
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(text_files):
                assert "utf-8" in ast.unparse(node), (path, node.lineno)
