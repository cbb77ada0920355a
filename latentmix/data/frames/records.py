"""Rows as a service receives them: a dict, a pandas row, or a list of those."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from narwhals import dependencies

from latentmix.data.frames.header import Names


class Records:
    """The cells of each column, in a list."""

    def __init__(self, cells: dict[Hashable, list[Any]], n_rows: int) -> None:
        self.cells, self.columns, self._n_rows = cells, tuple(cells), n_rows

    def __len__(self) -> int:
        return self._n_rows

    def select(self, names: list[Hashable]) -> "Records":
        return Records({name: self.cells[name] for name in names}, self._n_rows)


def as_records(x: Any, names: Names = None, argument: str = "x") -> Any:
    """One record, a list of them, or a dict of columns. Anything else is left as it is.

    A pandas Series is a record only if its index has the wanted `names`. Otherwise it is a column.
    """
    if is_dict_of_columns(x):
        if len(sizes := set(map(len, x.values()))) > 1:
            raise ValueError(
                f"{argument} is a dict of columns of different lengths; give each the same rows."
            )
        return Records({name: _listed(cells) for name, cells in x.items()}, sizes.pop())
    rows = x if isinstance(x, list | tuple) and not _is_named_tuple(x) else [x]
    if not (rows and is_record(rows[0], names)):
        return x
    for number, row in enumerate(rows):
        if not is_record(row, names):
            raise TypeError(
                f"{argument} is a list of records, but row {number} is {row!r:.60}; make it a dict too."
            )
    rows = [as_dict(row) for row in rows]
    # As in a data frame of the same records, a key that only some have is a missing cell in the others.
    keys = dict.fromkeys(key for row in rows for key in row)
    return Records({key: [row.get(key) for row in rows] for key in keys}, len(rows))


def is_dict_of_columns(x: Any) -> bool:
    return _is_dict(x) and len(x) > 0 and all(map(_is_column_of_cells, x.values()))


def is_record(row: Any, names: Names) -> bool:
    if _is_dict(row):
        return True
    # The default names 0, 1, ... are in the index of any column.
    if names is None or not any(isinstance(name, str) for name in names):
        return False
    labels = row._fields if _is_named_tuple(row) else row.index if _is_series(row) else ()
    return any(isinstance(name, str) and name in labels for name in names)


def as_dict(row: Any) -> Mapping[Hashable, Any]:
    if _is_series(row):
        return dict(zip(row.index.tolist(), row.tolist(), strict=True))
    return row._asdict() if _is_named_tuple(row) else row


def _is_dict(x: Any) -> bool:
    # SciPy's dictionary-of-keys matrix is a `dict` too.
    return isinstance(x, Mapping) and not hasattr(x, "shape")


def _listed(cells: Any) -> list[Any]:
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)


def _is_column_of_cells(value: Any) -> bool:
    return isinstance(value, list | tuple) or (not isinstance(value, str | Mapping) and np.ndim(value) > 0)


def _is_named_tuple(row: Any) -> bool:
    return isinstance(row, tuple) and hasattr(row, "_fields")


def _is_series(row: Any) -> bool:
    return dependencies.is_pandas_series(row)
