"""Write imputed cells back into the kind of frame that they came from."""

import json
from decimal import Context, Decimal
from itertools import compress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from latentmix.data.frames.header import Categories, Header, names_of
from latentmix.data.frames.reading import (
    as_narwhals,
    category_of,
    column_names,
    declared_categories,
    is_column,
    is_matched_by_name,
    named_columns,
)
from latentmix.data.frames.records import as_records, is_dict_of_columns, is_record

# More digits than any frame's decimal type has.
_WIDE = Context(prec=100)


def with_observed_cells(x: Any, filled: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """The imputed array of `x`: of floats, unless those would change an observed cell."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iuO" or x.shape != filled.shape:
        return filled
    cells = np.array(x)
    doubtful = cells[~missing & ((x.dtype == object) | (np.abs(filled) >= 2**53))]
    if not any(map(_is_changed_by_float, doubtful)):
        return filled
    cells[missing] = filled[missing] if x.dtype == object else np.rint(filled[missing])
    return cells


def filled_frame(
    x: Any, missing: np.ndarray, guesses: np.ndarray, header: Header | None, rounds: bool = False
) -> Any:
    """A copy of a frame or a column. `missing` and `guesses` are in the order of `header`.

    With `rounds`, a column of integers gets the nearest ones that its type holds, and so keeps that type.
    """
    categories = (None,) * missing.shape[1] if header is None else header.categories
    if is_column(x):
        series = nw.from_native(x, series_only=True)
        return _filled(series, missing[:, 0], guesses[:, 0], categories[0], rounds).to_native()
    names = _names_in_order(x, header)
    frame = as_narwhals(named_columns(x, names, "x") if dependencies.is_pandas_like_dataframe(x) else x)
    columns = (
        _filled(frame.get_column(names[at]), missing[:, at], guesses[:, at], categories[at], rounds)
        for at in np.flatnonzero(missing.any(0))
    )
    if frame.implementation.is_pandas_like():
        # Assignment keeps names that are not text, and the frame's own attributes.
        result = x.copy()
        for series in columns:
            result.isetitem(x.columns.get_loc(series.name), series.to_native())
        return result
    result = frame.with_columns(*columns).to_native()
    if frame.implementation.is_pyarrow():
        result = _with_pandas_types(result, x.schema)
    return result if type(result) is type(x) else result.combine_chunks().to_batches()[0]


def filled_frames(
    pieces: Any, missing: np.ndarray, guesses: np.ndarray, header: Header | None, rounds: bool = False
) -> list[Any]:
    ends = np.cumsum([len(piece) for piece in pieces])[:-1]
    parts = zip(pieces, np.split(missing, ends), np.split(guesses, ends), strict=True)
    return [filled_frame(*part, header, rounds) for part in parts]


def filled_records(x: Any, missing: np.ndarray, guesses: np.ndarray, header: Header | None) -> Any:
    """Of what `as_records` takes: a dict for one record or for a dict of columns, else a list of dicts."""
    records = as_records(x, names_of(header))
    names = _names_in_order(records, header)
    cells = {name: list(column) for name, column in records.cells.items()}
    observed = (compress(cells[name], ~gaps) for name, gaps in zip(names, missing.T, strict=True))
    is_boolean = [set(map(type, column)) in ({bool}, {np.bool_}) for column in observed]
    for row, at in np.argwhere(missing):
        categories, guess = None if header is None else header.categories[at], float(guesses[row, at])
        if categories is not None:
            _check_possible(guesses[:, at], np.arange(len(missing)) == row)
        value = guess if categories is None else categories[round(guess)]
        cells[names[at]][row] = guess > 0.5 if categories is None and is_boolean[at] else value
    if is_dict_of_columns(x):
        return cells
    rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    if dependencies.is_pandas_series(x):
        return type(x)(rows[0], name=x.name)
    return rows[0] if is_record(x, names) else rows


def _names_in_order(x: Any, header: Header | None) -> tuple[Any, ...]:
    """The names in `x` of the header's columns."""
    names = column_names(x) or ()
    return header.names if header is not None and is_matched_by_name(names, header.names) else names


def _check_possible(guesses: np.ndarray, missing: np.ndarray) -> None:
    if (is_undefined := missing & ~np.isfinite(guesses)).any():
        raise ValueError(
            f"row {is_undefined.argmax()} of x is impossible under the fit, so it cannot be imputed; "
            "leave it out."
        )


def _with_pandas_types(table: Any, before: Any) -> Any:
    """`to_pandas` would cast a column of means back to the integers that the metadata remembers."""
    if (described := before.pandas_metadata) is None:
        return table
    for column in described["columns"]:
        name = column["field_name"]
        if name in before.names and table.schema.field(name).type != before.field(name).type:
            column.update(pandas_type="object", numpy_type="object", metadata=None)
    return table.replace_schema_metadata({**before.metadata, b"pandas": json.dumps(described)})


def _filled(
    series: nw.Series[Any], missing: np.ndarray, guesses: np.ndarray, categories: Categories, rounds: bool
) -> Any:
    cells, declared, new = series.to_list(), declared_categories(series), guesses[missing].astype(float)
    observed = [cell for cell, is_missing in zip(cells, missing, strict=True) if not is_missing]
    is_boolean = {type(cell) for cell in observed} in ({bool}, {np.bool_}) or series.dtype == nw.Boolean
    is_typed = series.dtype.is_integer() or (declared is not None and categories is None)
    if is_typed and any(map(_is_changed_by_float, observed)):
        # Floats would change the observed cells.
        new = np.rint(new)
    elif rounds and series.dtype.is_integer():
        new = np.clip(np.rint(new), _limits(series).min, _limits(series).max)
    is_whole = bool((new % 1 == 0).all())
    values: list[Any]
    if categories is not None or is_boolean:
        _check_possible(guesses, missing)
    if categories is not None:
        # A mean of two categories, as Bernoulli gives, rounds to their mode.
        values = [categories[code] for code in np.clip(np.rint(new), 0, len(categories) - 1).astype(int)]
    else:
        values = (new > 0.5).tolist() if is_boolean else new.tolist()
        if is_whole and (series.dtype.is_integer() or declared is not None):
            values = [int(value) for value in values]
    original = {category_of(cell): cell for cell in declared or ()}
    for row, value in zip(np.flatnonzero(missing), values, strict=True):
        cells[row] = original.get(value, value)

    if declared is not None and (categories is not None or is_whole):
        added = [value for value in dict.fromkeys(values) if value not in original]
        return _with_categories(series, cells, declared + added)
    if categories is None and not is_boolean:
        if series.dtype == nw.Decimal or any(isinstance(cell, Decimal) for cell in observed):
            return _like(series, _with_decimals(series, cells, missing))
        if series.dtype == nw.Object and any(map(_is_changed_by_float, observed)):
            return _like(series, cells)
        if series.dtype.is_float() or (series.dtype.is_integer() and _holds(series, values)):
            return _like(series, cells)
        return _of_floats(series, cells)
    has_type = bool(observed) or series.dtype in (nw.String, nw.Boolean, nw.Categorical)
    return _like(series, cells, infers_type=not has_type)


def _is_changed_by_float(cell: Any) -> bool:
    return bool(float(cell) != (int(cell) if isinstance(cell, np.integer) else cell))


def _with_decimals(series: nw.Series[Any], cells: list[Any], missing: np.ndarray) -> list[Any]:
    """With the imputed cells rounded to the column's scale, if its type has one."""
    native = series.to_native()
    kind = native.type if series.implementation.is_pyarrow() else native.dtype
    scale = getattr(getattr(kind, "pyarrow_dtype", kind), "scale", None)

    def as_decimal(value: float) -> Decimal | None:
        if not np.isfinite(value):
            return None
        exact = Decimal(repr(value))
        return exact if scale is None else exact.quantize(Decimal(1).scaleb(-scale), context=_WIDE)

    return [as_decimal(cell) if is_new else cell for cell, is_new in zip(cells, missing, strict=True)]


def _limits(series: nw.Series[Any]) -> "np.iinfo[Any]":
    return np.iinfo(str(series.dtype).lower().replace("128", "64"))


def _holds(series: nw.Series[Any], values: list[Any]) -> bool:
    limits = _limits(series)
    return all(isinstance(value, int) and limits.min <= value <= limits.max for value in values)


def _like(series: nw.Series[Any], cells: list[Any], infers_type: bool = False) -> nw.Series[Any]:
    """A column with the name, the index and the exact type of another."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        native = type(native)(cells, native.index, None if infers_type else native.dtype, native.name)
    elif series.implementation.is_polars():
        native = type(native)(native.name, cells, None if infers_type else native.dtype)
    else:
        native = dependencies.get_pyarrow().chunked_array([cells], None if infers_type else native.type)
    return _renamed(native, series)


def _of_floats(series: nw.Series[Any], cells: list[Any]) -> nw.Series[Any]:
    """For a column whose own type cannot hold a mean."""
    floats = _like(series, [float(cell) for cell in cells], infers_type=True)
    if not series.implementation.is_pandas_like() or not series.dtype.is_integer():
        return floats
    if not isinstance(dtype := series.to_native().dtype, np.dtype):
        nullable = "double[pyarrow]" if hasattr(dtype, "pyarrow_dtype") else "Float64"
        return _renamed(floats.to_native().astype(nullable), series)
    return floats


def _with_categories(series: nw.Series[Any], cells: list[Any], categories: list[Any]) -> nw.Series[Any]:
    native = series.to_native()
    if series.implementation.is_polars():
        native = type(native)(native.name, cells, dependencies.get_polars().Enum(categories))
    elif series.implementation.is_pyarrow():
        native = _dictionary(cells, categories, native.type)
    elif hasattr(native.dtype, "pyarrow_dtype"):
        column = type(native.array)(_dictionary(cells, categories, native.dtype.pyarrow_dtype))
        native = type(native)(column, native.index, name=native.name)
    else:
        dtype = type(native.dtype)(categories, native.dtype.ordered)
        native = type(native)(cells, native.index, dtype, native.name)
    return _renamed(native, series)


def _dictionary(cells: list[Any], categories: list[Any], kind: Any) -> Any:
    arrow, code_of = dependencies.get_pyarrow(), {value: code for code, value in enumerate(categories)}
    codes = arrow.array([code_of[cell] for cell in cells], kind.index_type)
    values = arrow.array(categories, kind.value_type)
    return arrow.chunked_array([arrow.DictionaryArray.from_arrays(codes, values, ordered=True)])


def _renamed(native: Any, series: nw.Series[Any]) -> nw.Series[Any]:
    """An Arrow column has no name of its own."""
    return nw.from_native(native, series_only=True).alias(series.name)
