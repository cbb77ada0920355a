"""The shape of the package, and its installation."""

import ast
import graphlib
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

import latentmix as lm
from latentmix.models.base.model import Model

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "latentmix").glob("**/[!_]*.py"))
LAYERS = ["numerics", "data", "parameters", "families", "models", "problem", "methods", "fitting", "analysis"]
LAYERS += ["storage", "estimators", "plot"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def imports_of(path):
    """The library's modules that one imports, anywhere in its text."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("latentmix"):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if (ROOT / f"{name.replace('.', '/')}.py").exists() else node.module


def test_imports_point_down_and_form_no_circle():
    graph = {module_name(path): set(imports_of(path)) for path in SOURCES}
    for module, imports in graph.items():
        for other in imports:
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(module.split(".")[1]), (module, other)
    graphlib.TopologicalSorter(graph).prepare()


def test_no_folder_is_crowded():
    assert max(Counter(path.parent for path in SOURCES).values()) <= 15


def test_the_engine_asks_little_of_a_model():
    assert len([name for name in dir(Model) if not name.startswith(("__", "_abc"))]) <= 20


def test_no_class_has_many_ancestors():
    for module in map(importlib.import_module, map(module_name, SOURCES)):
        for kind in filter(inspect.isclass, vars(module).values()):
            assert sum(base.__module__.startswith("latentmix") for base in kind.__mro__[1:]) <= 3, kind


def test_all_compiling_goes_through_one_entry():
    def calls_jit(path):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        return any(isinstance(node, ast.Attribute) and node.attr == "jit" for node in nodes)

    assert [path.name for path in SOURCES if calls_jit(path)] == ["compiling.py"]


def test_the_version_is_that_of_the_installed_package():
    assert lm.__version__ == metadata.version("latentmix")


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    for name in lm.__all__:
        assert getattr(lm, name).__doc__
        assert f"`{name}" in manual


def test_every_member_of_a_public_class_is_documented():
    """Whatever has no underscore is kept for good."""
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
    for kind in (getattr(lm, name) for name in lm.__all__):
        if isinstance(kind, type) and not issubclass(kind, tuple | Warning):
            for member in (name for name in dir(kind) if not name.startswith("_")):
                assert re.search(rf"[`.(]{member}\b|\b{member}[:,=]", manual + kind.__doc__), (kind, member)


def test_importing_leaves_jax_alone_and_loads_no_peer():
    program = (
        "import sys, jax; before = dict(jax.config.values); import latentmix;"
        "slow = {'sklearn', 'pandas', 'matplotlib', 'optax', 'scipy.special', 'scipy.sparse'};"
        "print(before == dict(jax.config.values), slow & set(sys.modules))"
    )
    assert run(sys.executable, "-c", program, cwd=ROOT).strip() == "True set()"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_fits_a_mixture(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "latentmix", copy / "latentmix", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=copy)
        (requirement,) = copy.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
            run("git", *identity, *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    program = (
        "import jax, latentmix as lm; x = [0, 1, 2, 1, 1] + [20, 21, 22, 21, 21];"
        "fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian(), 2), x);"
        "print(lm.__file__, *sorted(round(float(m), 3) for m in fit.params.components.means[:, 0]))"
    )
    assert run(sys.executable, "-c", program, cwd=site).split() == [
        str(site / "latentmix/__init__.py"),
        "1.0",
        "21.0",
    ]
    assert (site / "latentmix" / "py.typed").exists()
