"""Code a few rows cell by cell, as reading a frame column by column takes longer than scoring one row."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from narwhals import dependencies

from latentmix.data.frames.header import Categories, Header

_MOST_CELLS = 2**11


def coded_directly(x: Any, header: Header) -> np.ndarray | None:
    """A record or a small pandas frame in the header's columns and codes.

    It is None unless every cell is a plain number, a known category or a gap. `reading.py` takes all else.
    """
    if dependencies.is_pandas_dataframe(x) and 0 < x.size <= _MOST_CELLS:
        names, rows = x.columns.tolist(), x.to_numpy(object).tolist()
    elif isinstance(x, Mapping):
        names, rows = list(x), [list(x.values())]
    else:
        return None
    places = {name: place for place, name in enumerate(names)}
    if len(places) < len(names) or not places.keys() >= set(header.names):
        return None
    columns = [(places[name], _codes(own)) for name, own in zip(header.names, header.categories, strict=True)]
    cells = [_coded(row[place], codes) for row in rows for place, codes in columns]
    return None if None in cells else np.array(cells, float).reshape(len(rows), -1)


@lru_cache(256)
def _codes(categories: Categories) -> dict[Any, int] | None:
    return None if categories is None else {value: code for code, value in enumerate(categories)}


def _coded(cell: Any, codes: dict[Any, int] | None) -> float | None:
    if cell is None or (type(cell) is float and cell != cell):
        return np.nan
    if type(cell) in (float, int, bool):
        return cell if codes is None else codes.get(cell)
    return codes.get(cell) if codes is not None and type(cell) is str else None
