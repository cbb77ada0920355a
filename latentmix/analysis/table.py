"""Tables of results."""

import math
from typing import Any

import numpy as np

from latentmix.fitting.result.markup import html_table

_WIDEST, _MOST_HTML_ROWS = 60, 200


class Table(dict[str, list[Any]]):
    """From each column's name to its values. It prints as a table, and `pandas.DataFrame` takes it."""

    def to_frame(self) -> Any:
        """A pandas data frame."""
        import pandas

        return pandas.DataFrame(self)

    def as_html(self, title: str | None = None) -> str:
        texts = self._texts()
        rows = list(zip(*texts.values(), strict=True))
        is_cut = len(rows) > _MOST_HTML_ROWS
        captions = [title, f"The first {_MOST_HTML_ROWS} of {len(rows):,} rows" if is_cut else None]
        are_numbers = [not _is_text(self[name]) for name in texts]
        caption = ". ".join(filter(None, captions)) or None
        return html_table(rows[:_MOST_HTML_ROWS], are_numbers, header=list(texts), caption=caption)

    def __repr__(self) -> str:
        texts = self._texts()
        columns = [
            _aligned([name, *own], _is_text(self[name]), name == list(texts)[-1])
            for name, own in texts.items()
        ]
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def _repr_html_(self) -> str:
        return self.as_html()

    def _texts(self) -> dict[str, list[str]]:
        return {name: list(map(as_text, values)) for name, values in self.items()}


class Probabilities(Table):
    """A tiny value prints as zero."""

    def _texts(self) -> dict[str, list[str]]:
        return {
            name: [as_text(round(own, 3) if isinstance(own, float) else own) for own in values]
            for name, values in self.items()
        }


class Estimates(Table):
    """A row prints to two digits of its standard error, and a column with nothing in it is not shown."""

    def _texts(self) -> dict[str, list[str]]:
        decimals = [
            1 - math.floor(math.log10(error)) if 0 < error < math.inf else None for error in self["error"]
        ]
        texts = {}
        for name, values in self.items():
            if name in ("estimate", "error", "lower", "upper"):
                texts[name] = list(map(_to_decimals, values, decimals))
            elif any(value not in (None, "") for value in values):
                texts[name] = ["" if value is None else str(value) for value in values]
        return texts


def as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return "  ".join(f"{own:z.3f}" for own in value.ravel())
    if value is None or value != value:
        return "-"
    if not isinstance(value, float):
        return str(value)
    return f"{value:z,.3f}" if 1e-3 <= abs(value) < 1e9 or value == 0 else f"{value:.2g}"


def _to_decimals(value: float, decimals: int | None) -> str:
    if decimals is None or not math.isfinite(value):
        # A probability on its boundary is held a rounding away from it.
        return as_text(0.0 if abs(value) < 1e-6 else value)
    return f"{value:z,.{max(decimals, 0)}f}" if -9 < decimals < 9 else f"{value:.3g}"


def _aligned(cells: list[str], is_text: bool, is_last: bool) -> list[str]:
    if not is_last:
        cells = [cell if len(cell) <= _WIDEST else f"{cell[: _WIDEST - 3]}..." for cell in cells]
    width = max(map(len, cells))
    return [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]


def _is_text(values: list[Any]) -> bool:
    return any(isinstance(value, str) for value in values)
