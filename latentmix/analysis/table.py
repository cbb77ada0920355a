"""A table of results."""

from typing import Any

from latentmix.fitting.result.markup import html_table

_WIDEST, _MOST_HTML_ROWS = 60, 100


class Table(dict[str, list[Any]]):
    """From each column's name to its values. It prints as a table, and `pandas.DataFrame` takes it."""

    def to_frame(self) -> Any:
        """A pandas data frame."""
        import pandas

        return pandas.DataFrame(self)

    def __repr__(self) -> str:
        columns = [_cells(name, values, name == list(self)[-1]) for name, values in self.items()]
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def _repr_html_(self) -> str:
        rows = list(zip(*self.values(), strict=True))
        shown = [[_text(value) for value in row] for row in rows[:_MOST_HTML_ROWS]]
        caption = f"The first {len(shown)} of {len(rows):,} rows" if len(shown) < len(rows) else None
        are_numbers = [not _is_text(values) for values in self.values()]
        return html_table(shown, are_numbers, header=list(self), caption=caption)


def _cells(name: str, values: list[Any], is_last: bool) -> list[str]:
    cells = [name, *map(_text, values)]
    if not is_last:
        cells = [cell if len(cell) <= _WIDEST else f"{cell[: _WIDEST - 3]}..." for cell in cells]
    width, is_text = max(map(len, cells)), _is_text(values)
    return [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]


def _is_text(values: list[Any]) -> bool:
    return any(isinstance(value, str) for value in values)


def _text(value: Any) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:,.3f}" if isinstance(value, float) and 1e-3 <= abs(value) < 1e12 else str(value)
