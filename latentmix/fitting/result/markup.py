"""Tables for notebooks, in which every cell stays text."""

from collections.abc import Sequence
from html import escape

# Without these classes, MathJax typesets whatever lies between two dollar signs.
_CLASSES = "tex2jax_ignore mathjax_ignore"


def html_table(
    rows: Sequence[Sequence[str]],
    are_numbers: Sequence[bool],
    *,
    header: Sequence[str] | None = None,
    caption: str | None = None,
) -> str:
    """Without a header, each row's first cell names it."""

    def line(cells: Sequence[str], n_headings: int) -> str:
        tags = ["th" if place < n_headings else "td" for place in range(len(cells))]
        sides = ["right" if is_number else "left" for is_number in are_numbers]
        marked = (
            f'<{tag} style="text-align: {side}; white-space: pre-wrap">{escape(cell)}</{tag}>'
            for tag, side, cell in zip(tags, sides, cells, strict=True)
        )
        return f"<tr>{''.join(marked)}</tr>"

    title = (
        f'<caption style="caption-side: top; text-align: left">{escape(caption)}</caption>' if caption else ""
    )
    head = "" if header is None else f"<thead>{line(header, len(header))}</thead>"
    body = "".join(line(row, int(header is None)) for row in rows)
    return f'<table class="{_CLASSES}">{title}{head}<tbody>{body}</tbody></table>'
