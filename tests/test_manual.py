"""The code that users are shown runs."""

import doctest
import importlib
import re

import jax
import nbclient
import nbformat
import pytest

from tests.test_package import ROOT, SOURCES, module_name

pytestmark = pytest.mark.slow


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(module_name(path))) for path in SOURCES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_the_code_in_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec("\n".join(blocks), {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore")
def test_notebooks_run(path):
    nbclient.execute(nbformat.read(path, as_version=4), cwd=path.parent)
