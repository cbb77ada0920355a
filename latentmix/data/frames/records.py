"""Rows as a service receives them: a dict, a pandas row, or a list of those."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from narwhals import dependencies

from latentmix.data.frames.header import Names


class Records:
    """The cells of each column, in a list."""

    def __init__(self, cells: dict[Hashable, list[Any]], n_rows: int, has_one_order: bool = True) -> None:
        """`has_one_order` if all the rows listed the same keys in the same order."""
        self.cells, self.columns, self._n_rows = cells, tuple(cells), n_rows
        self.has_one_order = has_one_order

    def __len__(self) -> int:
        return self._n_rows

    def select(self, names: list[Hashable]) -> "Records":
        return Records({name: self.cells[name] for name in names}, self._n_rows)


def as_records(x: Any, names: Names = None, argument: str = "x") -> Any:
    """One record, a list of them, or a dict of columns. Anything else is left as it is.

    A pandas Series is a record only if its index looks like the wanted `names`. Otherwise it is a column.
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
    keys, order = dict.fromkeys(key for row in rows for key in row), list(rows[0])
    return Records(
        {key: [row.get(key) for row in rows] for key in keys},
        len(rows),
        all(list(row) == order for row in rows),
    )


def is_dict_of_columns(x: Any) -> bool:
    return _is_dict(x) and len(x) > 0 and all(map(_is_column_of_cells, x.values()))


def is_record(row: Any, names: Names) -> bool:
    if _is_dict(row):
        return True
    # The default names 0, 1, ... are in the index of any column.
    if names is None or not any(isinstance(name, str) for name in names):
        return False
    labels = row.index if _is_series(row) else as_dict(row) if _is_named_tuple(row) else ()
    is_as_wide = len(labels) == len(names) and (len(names) > 1 or not _is_series(row))
    # A row with other names must be refused for them, and not be read by position.
    is_misnamed = is_as_wide and all(isinstance(own, str) for own in labels)
    return is_misnamed or any(isinstance(name, str) and name in labels for name in names)


def as_dict(row: Any) -> Mapping[Hashable, Any]:
    if _is_series(row):
        return dict(zip(row.index.tolist(), row.tolist(), strict=True))
    if not _is_named_tuple(row):
        return row
    return dict(zip(row._fields if hasattr(row, "_fields") else row.keys(), row, strict=True))


def _is_dict(x: Any) -> bool:
    # SciPy's dictionary-of-keys matrix is a `dict` too.
    return isinstance(x, Mapping) and not hasattr(x, "shape")


def _listed(cells: Any) -> list[Any]:
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)


def _is_column_of_cells(value: Any) -> bool:
    return isinstance(value, list | tuple) or (not isinstance(value, str | Mapping) and np.ndim(value) > 0)


def _is_named_tuple(row: Any) -> bool:
    """Or a row from a database, such as `sqlite3.Row`."""
    has_names = hasattr(row, "_fields") or hasattr(row, "keys")
    return has_names and isinstance(row, Sequence) and not hasattr(row, "shape")


def _is_series(row: Any) -> bool:
    return dependencies.is_pandas_series(row)
