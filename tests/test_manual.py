"""The code that users are shown runs."""

import doctest
import importlib
import re

import jax
import nbclient
import nbformat
import pytest

from docs.tools import examples
from tests.test_package import ROOT, SOURCES, module_name

pytestmark = pytest.mark.slow

OUTPUT = re.compile(r'```text title="Output"\n.*?```', re.DOTALL)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(module_name(path))) for path in SOURCES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_code_in_the_readme_runs():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec("\n".join(examples.code_blocks((ROOT / "README.md").read_text("utf-8"))), {})


def test_each_page_shows_an_output_wherever_its_code_prints(monkeypatch):
    """The text itself can differ between machines. The pages run as they do for users."""
    monkeypatch.delenv("XLA_FLAGS")
    pages = sorted(examples.DOCS.rglob("*.md"))
    for page, results in zip(pages, examples.run_pages(pages), strict=True):
        written = page.read_text("utf-8")
        fresh = examples.with_outputs(written, results)
        assert OUTPUT.sub("output", fresh) == OUTPUT.sub("output", written), f"run `make outputs` for {page}"


def test_the_examples_print_what_their_pages_claim(monkeypatch):
    claims = {
        "guides/gradients.md": r"^(9[6-9]|100)% of the rows are in the right ring$",
        "guides/saving.md": r"'waiting'\) True$.*^True$",
        "guides/selection.md": r"against two: p = 0\.01$",
        "models/hmm.md": r"^True$",
        "reference/api.md": r"^\[0 1\]$",
        "reference/file-format.md": r"^latentmix 2 fit$",
        "start/scikit-learn.md": r"^(\d+) \1 True$",
    }
    monkeypatch.delenv("XLA_FLAGS")
    pages = [examples.DOCS / name for name in claims]
    for page, results, claim in zip(pages, examples.run_pages(pages), claims.values(), strict=True):
        printed = "\n".join(OUTPUT.findall(examples.with_outputs(page.read_text("utf-8"), results)))
        assert re.search(claim, printed, re.MULTILINE | re.DOTALL), page.name


def test_fresh_outputs_and_figures_replace_stale_ones(tmp_path):
    def page(*outputs):
        first, second = (f'\n```text title="Output"\n{text}\n```\n' if text else "" for text in outputs)
        drawing = "import matplotlib.pyplot as plt\nplt.plot([x, 1])\nplt.show()"
        image = "![a line](figures/examples/line.png)"
        return f"```python\nx = 6 * 7\nprint(x)\n```\n{first}\n```python\n{drawing}\n```\n{second}\n{image}\n"

    (path := tmp_path / "page.md").write_text(page("41", "stale"), "utf-8")
    (results,) = examples.run_pages([path])
    assert examples.with_outputs(page("41", "stale"), results) == page("42", "")
    assert (results / "line.png").read_bytes().startswith(b"\x89PNG")


def test_every_figure_is_shown_once():
    pages = [page.read_text("utf-8") for page in examples.DOCS.rglob("*.md")]
    shown = [name for page in pages for name in examples.figure_names(page)]
    assert sorted(shown) == sorted(path.name for path in examples.FIGURES.iterdir())


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore")
def test_notebooks_run_and_are_saved_with_their_figures(path):
    def count_figures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    saved = count_figures(notebook)
    assert count_figures(nbclient.execute(notebook, cwd=path.parent)) == saved > 0
