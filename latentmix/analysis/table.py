"""A table of results."""

from typing import Any

_WIDEST = 60


class Table(dict[str, list[Any]]):
    """From each column's name to its values. It prints as a table, and `pandas.DataFrame` takes it."""

    def to_frame(self) -> Any:
        """A pandas data frame."""
        import pandas

        return pandas.DataFrame(self)

    def __repr__(self) -> str:
        columns = [_cells(name, values, name == list(self)[-1]) for name, values in self.items()]
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cells(name: str, values: list[Any], is_last: bool) -> list[str]:
    cells = [name, *map(_text, values)]
    if not is_last:
        cells = [cell if len(cell) <= _WIDEST else f"{cell[: _WIDEST - 3]}..." for cell in cells]
    width, is_text = max(map(len, cells)), any(isinstance(value, str) for value in values)
    return [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]


def _text(value: Any) -> str:
    if value is None or value != value:
        return "-"
    return f"{value:,.3f}" if isinstance(value, float) and 1e-3 <= abs(value) < 1e12 else str(value)
