"""Run the manual's code, and put what it prints and draws into its pages.

A page's Python blocks run in order, in a fresh process. What a block prints goes into a block titled "Output"
just below it. Each figure that `plt.show()` shows goes to the page's next image in `figures/examples`.

`python docs/tools/examples.py [PAGE ...]` writes both into the source, for readers of plain Markdown.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path

DOCS = Path(__file__).parents[1]
FIGURES = DOCS / "figures" / "examples"
_RESULTS = DOCS.parent / ".cache" / "manual"
_BLOCK = re.compile(r'(```python\n(.*?)```\n)(?:\n```text title="Output"\n.*?```\n)?', re.DOTALL)
_MOST_PROCESSES, _DOTS_PER_INCH, _WARNING_WIDTH = 4, 100, 100


def code_blocks(markdown: str) -> list[str]:
    return [block[2] for block in _BLOCK.finditer(markdown)]


def figure_names(markdown: str) -> list[str]:
    return re.findall(r"!\[[^\]]*\]\((?:\.\./)?figures/examples/([\w-]+\.png)\)", markdown)


def with_outputs(markdown: str, results: Path) -> str:
    outputs = iter(json.loads((results / "outputs.json").read_text("utf-8")))

    def completed(block: re.Match[str]) -> str:
        output = next(outputs)
        return block[1] + (f'\n```text title="Output"\n{output}\n```\n' if output else "")

    return _BLOCK.sub(completed, markdown)


def run_pages(pages: list[Path]) -> list[Path]:
    """The folder of each page's results. A page runs again only if its code or any package has changed."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES)) as pool:
        return list(pool.map(_results_of, pages))


def _results_of(page: Path) -> Path:
    markdown = page.read_text("utf-8")
    inputs = _installation(), code_blocks(markdown), figure_names(markdown)
    results = _RESULTS / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    if not (results / "outputs.json").exists():
        results.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, "--here", page, results], check=True, cwd=DOCS.parent)
    return results


@cache
def _installation() -> str:
    sources = [path.read_bytes() for path in [Path(__file__), *sorted(DOCS.parent.glob("latentmix/**/*.py"))]]
    packages = sorted((package.name, package.version) for package in metadata.distributions())
    return hashlib.sha256(repr((sources, packages)).encode()).hexdigest()


def _run_here(page: Path, results: Path) -> None:
    markdown = page.read_text("utf-8")
    undrawn, names, outputs = figure_names(markdown), {"__name__": "__main__"}, []
    if blocks := code_blocks(markdown):
        _show_warnings_and_figures(undrawn, results)
    for number, code in enumerate(blocks, 1):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, f"{page.name}, block {number}", "exec"), names)
        outputs.append("\n".join(line.rstrip() for line in printed.getvalue().rstrip().splitlines()))
    if undrawn:
        sys.exit(f"{page.name} draws nothing for {undrawn}")
    (results / "outputs.json").write_text(json.dumps(outputs), encoding="utf-8")


def _show_warnings_and_figures(undrawn: list[str], results: Path) -> None:
    """A reader should see a fit's warnings. Any other warning is a fault in the page."""
    import matplotlib.pyplot as plt

    from latentmix import FitWarning

    def show_warning(message: Warning, category: type, *_: object) -> None:
        print(textwrap.fill(f"{category.__name__}: {message}", _WARNING_WIDTH, subsequent_indent="  "))

    def show_figure() -> None:
        plt.savefig(results / undrawn.pop(0), dpi=_DOTS_PER_INCH, metadata={"Software": None})
        plt.close()

    warnings.simplefilter("error")
    warnings.simplefilter("always", FitWarning)
    # Some packages of data leave their files open.
    warnings.simplefilter("ignore", ResourceWarning)
    plt.switch_backend("agg")
    plt.rcParams.update({"figure.figsize": (7, 3.8), "figure.constrained_layout.use": True})
    warnings.showwarning, plt.show = show_warning, show_figure


def _write(pages: list[Path]) -> None:
    for page, results in zip(pages, run_pages(pages), strict=True):
        page.write_text(with_outputs(page.read_text("utf-8"), results), encoding="utf-8")
        for figure in results.glob("*.png"):
            shutil.copy(figure, FIGURES)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        _run_here(*map(Path, sys.argv[2:]))
    else:
        _write([Path(name).resolve() for name in sys.argv[1:]] or sorted(DOCS.rglob("*.md")))
