"""For MkDocs: fresh outputs and figures from each page's code, and equations that need no script."""

import html
import re
from functools import reduce
from pathlib import Path
from typing import Any

from examples import DOCS, FIGURES, run_pages, with_outputs
from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# The converter makes these identifiers, which get no space around them.
_OPERATORS = {
    "<mi>log</mi>": '<mo lspace="0.1em" rspace="0.17em">log</mo>',
    "<mi>&#x0007E;</mi>": "<mo>&#x0223C;</mo>",
}
_results: dict[str, Path] = {}


def on_files(files: Any, **_: Any) -> None:
    pages = files.documentation_pages()
    for page, results in zip(pages, run_pages([Path(page.abs_src_path) for page in pages]), strict=True):
        _results[page.src_uri] = results
        for figure in results.glob("*.png"):
            files.get_file_from_path(str(FIGURES.relative_to(DOCS) / figure.name)).abs_src_path = str(figure)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return with_outputs(markdown, _results[page.file.src_uri])


def on_page_content(content: str, **_: Any) -> str:
    """Browsers draw MathML themselves, so the site also works from disk and offline."""

    def as_mathml(equation: re.Match[str]) -> str:
        mathml = convert(html.unescape(equation[2]), display="block" if equation[1] == "div" else "inline")
        return reduce(lambda text, pair: text.replace(*pair), _OPERATORS.items(), mathml)

    return _EQUATION.sub(as_mathml, content)
