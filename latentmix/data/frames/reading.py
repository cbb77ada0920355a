"""Read pandas, Polars and Arrow frames and columns, through narwhals."""

import math
import numbers
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from latentmix.data.frames.header import Categories, Header, NamedMatrix, Names, TextError, in_order
from latentmix.data.frames.records import Records

MOST_CATEGORIES = 10_000
MISSING_TYPES = "NoneType", "NAType", "NaTType"
REAL_TYPES = numbers.Real, Decimal, np.bool_


def is_frame(x: Any) -> bool:
    # Arrays are ruled out first, as narwhals tries every library.
    return type(x) is not np.ndarray and (dependencies.is_into_dataframe(x) or _is_batch(x))


def is_column(x: Any) -> bool:
    return type(x) is not np.ndarray and dependencies.is_into_series(x)


def is_text_column(x: Any) -> bool:
    """Or a categorical one."""
    return is_column(x) and not nw.from_native(x, series_only=True).dtype.is_numeric()


def check_is_eager(x: Any, argument: str) -> None:
    if dependencies.is_polars_lazyframe(x):
        raise TypeError(f"{argument} is a lazy frame; pass {argument}.collect().")


def column_names(x: Any) -> Names:
    """A data frame's. Those of an index that pandas stored in Arrow or Parquet are left out."""
    if dependencies.is_pyarrow_table(x) or _is_batch(x):
        index = (x.schema.pandas_metadata or {}).get("index_columns", ())
        return tuple(name for name in x.column_names if name not in index)
    return tuple(x.columns) if is_frame(x) or isinstance(x, NamedMatrix | Records) else None


def header_of_numbers(x: Any) -> Header | None:
    """For a frame that may hold nothing else."""
    return None if (names := column_names(x)) is None else Header.of_numbers(names)


def is_matched_by_name(given: Names, wanted: Names) -> bool:
    """The default names 0, 1, ... are mere positions, unless the other frame has the same ones."""
    if given is None or wanted is None or given == wanted:
        return False
    return set(given) == set(wanted) or all(names != tuple(range(len(names))) for names in (given, wanted))


def named_columns(x: Any, wanted: Names, argument: str) -> Any:
    """The wanted columns of a data frame, in that order. Anything else is left as it is."""
    given = column_names(x)
    if is_column(x) and wanted is not None and len(wanted) == 1:
        name = getattr(x, "name", None)
        if name and isinstance(name, str) and isinstance(wanted[0], str) and name != wanted[0]:
            raise ValueError(f"{argument} has no column {wanted[0]!r}, but is named {name!r}; rename it.")
    if given is None or wanted is None or not is_matched_by_name(given, wanted):
        return x
    counts, places = Counter(given), {name: at for at, name in enumerate(given)}
    for name in wanted:
        if name not in counts:
            remedy = "add or rename it" + ", with None for a missing cell" * isinstance(x, Records)
            raise ValueError(f"{argument} has no column {name!r}; it has {list(given)!r:.300}, so {remedy}.")
    check_unique([name for name in wanted for _ in range(counts[name])], argument)
    if isinstance(x, NamedMatrix | Records) or _is_batch(x) or dependencies.is_pyarrow_table(x):
        return x.select(list(wanted))
    # By position, as a name such as True or "*" would be read as a mask or a pattern.
    return getattr(x, "iloc", x)[:, [places[name] for name in wanted]]


def in_order_of(x: Any, header: Header | None) -> Any:
    """A frame that has just the header's columns, in the header's order. Anything else is left as it is."""
    names = column_names(x)
    if header is None or names is None or Counter(names) != Counter(header.names):
        return x
    return named_columns(x, header.names, "x")


def check_aligned(x: Any, **row_arguments: Any) -> None:
    """Rows go by position, where pandas' users expect them to go by the index."""
    for argument, value in row_arguments.items():
        are_lists = isinstance(x, list | tuple) and isinstance(value, list | tuple) and len(x) == len(value)
        pairs = zip(x, value, strict=True) if are_lists and x and _has_index(x[0]) else [(x, value)]
        for own, other in ((a.index, b.index) for a, b in pairs if _has_index(a) and _has_index(b)):
            if _is_reordering(own, other):
                remedy = (
                    f"pass {argument}.loc[x.index]" if own.is_unique else "put its rows in the order of x"
                )
                raise ValueError(
                    f"{argument} has the index of x in another order; {remedy}, "
                    f"or pass {argument}.to_numpy() to go by position."
                )


def _is_reordering(own: Any, other: Any) -> bool:
    """Whether two pandas indexes have the same labels, each as often, in different orders."""
    if len(own) != len(other) or own.nlevels != other.nlevels or own.equals(other):
        return False
    codes, _ = own.append(other).factorize(use_na_sentinel=False)
    first, second = codes[: len(own)], codes[len(own) :]
    return not np.array_equal(first, second) and np.array_equal(np.sort(first), np.sort(second))


def check_unique(names: Any, argument: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"in {argument}, the column name {repeated[0]!r} is not unique; rename or drop one.")


def as_narwhals(x: Any) -> nw.DataFrame[Any]:
    table = dependencies.get_pyarrow().Table.from_batches([x]) if _is_batch(x) else x
    return nw.from_native(table, eager_only=True)


def listed_cells(column: Any) -> Any:
    """A column's cells, as an array if they are numbers, and otherwise as a list."""
    series = nw.from_native(column, series_only=True)
    return series.to_numpy() if series.dtype.is_numeric() and not series.null_count() else series.to_list()


def encoded(x: Any, argument: str) -> Any:
    """A frame, a column or `Records` as a `NamedMatrix`, in codes of its own. Others stay as they are."""
    check_is_eager(x, argument)
    if isinstance(x, Records):
        columns = {name: _of_cells(cells, name, argument) for name, cells in x.cells.items()}
    elif is_column(x):
        series = nw.from_native(x, series_only=True)
        name = 0 if series.name in (None, "") else series.name
        columns = {name: _read(series, name, argument)}
    elif is_frame(x):
        names = column_names(x) or ()
        check_unique(names, argument)
        if dependencies.is_pandas_dataframe(x) and _is_one_block(set(x.dtypes)):
            # One block needs no copy, and no step for each of what may be thousands of columns.
            return NamedMatrix(x.to_numpy(), Header.of_numbers(names))
        frame = as_narwhals(x)
        columns = {name: _read(frame.get_column(name), name, argument) for name in names}  # type: ignore[arg-type]
    else:
        return x
    if not columns:
        return np.zeros((len(x), 0))
    arrays, categories, ordered, declared = zip(*columns.values(), strict=True)
    header = Header(tuple(columns), categories, ordered)
    return NamedMatrix(np.stack(arrays).T, header._replace(declared=declared if any(declared) else None))


def category_of(cell: Any) -> Any:
    """A cell as a plain number or text, or None if it is missing. An interval, say, goes by its text."""
    if isinstance(cell, str):
        return str(cell) if cell.strip() else None
    if not isinstance(cell, REAL_TYPES):
        return None if type(cell).__name__ in MISSING_TYPES else str(cell)
    if isinstance(cell, numbers.Integral | np.bool_):
        return int(cell)
    return None if math.isnan(cell) else float(cell)


def coded_cell(header: Header, column: Any, value: Any) -> tuple[Any, Any]:
    """The position of a column that may be given by name, and a value of it as a number or a code."""
    at = header.names.index(column) if column in header.names else column
    if at not in range(len(header.names)) or (categories := header.categories[at]) is None:
        return at, value
    if (category := category_of(value)) not in (*categories, None):
        raise ValueError(f"column {column!r} has no category {value!r:.60}; use one of {categories!r:.200}.")
    return at, None if category is None else categories.index(category)


def declared_categories(series: nw.Series[Any]) -> list[Any] | None:
    """Arrow and Polars list unordered ones as they met them, which declares nothing."""
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    series = _in_its_library(series)
    is_declared = series.implementation.is_pandas_like() or nw.is_ordered_categorical(series)
    return series.cat.get_categories().to_list() if is_declared else None


def _in_its_library(series: nw.Series[Any]) -> nw.Series[Any]:
    """pandas can hold an Arrow dictionary, but offers none of its members."""
    native = series.to_native()
    if not hasattr(getattr(native, "dtype", None), "pyarrow_dtype"):
        return series
    return nw.from_native(
        dependencies.get_pyarrow().chunked_array(native.array.__arrow_array__()), series_only=True
    )


class _Column(NamedTuple):
    cells: np.ndarray
    categories: Categories = None
    is_ordered: bool = False
    declared: frozenset[Any] = frozenset()


def _read(series: nw.Series[Any], name: Hashable, argument: str) -> _Column:
    # For a column of objects, each look at the type reads some of the cells.
    dtype = series.dtype
    if dtype == nw.Boolean or (dtype.is_numeric() and dtype not in (nw.Int128, nw.UInt128)):
        array = series.to_numpy()
        if array.dtype != object:
            return _Column(array)
    declared = declared_categories(series)
    is_ordered = declared is not None and nw.is_ordered_categorical(_in_its_library(series))
    return _of_cells(series.to_list(), name, argument, declared)._replace(is_ordered=is_ordered)


def _of_cells(cells: list[Any], name: Hashable, argument: str, declared: list[Any] | None = None) -> _Column:
    distinct = _distinct(cells, name, argument) if declared is None else [*declared, *set(cells)]
    # A cell may equal its declared category and yet print otherwise.
    plain = {cell: category_of(cell) for cell in dict.fromkeys(distinct)}
    values = tuple(dict.fromkeys(value for value in plain.values() if value is not None))
    is_text = any(isinstance(value, str) for value in values)
    listed = frozenset(() if declared is None else values)
    if not is_text and (declared is None or _are_codes(values)):
        return _Column(np.array([plain[cell] for cell in cells], float), declared=listed)
    categories = in_order(values) if declared is None else values
    _check_categories(categories, name, argument)
    code_of = {value: code for code, value in enumerate(categories)}
    codes = {cell: code_of.get(value, np.nan) for cell, value in plain.items()}
    coded = np.fromiter(map(codes.__getitem__, cells), np.float32, len(cells))
    return _Column(coded, categories, declared=listed)


def _distinct(cells: list[Any], name: Hashable, argument: str) -> list[Any]:
    """Of cells that must be all numbers or all text."""

    def refusal(is_bad: Any, reason: str) -> TextError:
        row = next(row for row, cell in enumerate(cells) if is_bad(cell))
        return TextError(f"{argument} holds {cells[row]!r:.60} at row {row}, column {name!r}, {reason}.")

    kinds = {kind for kind in set(map(type, cells)) if kind.__name__ not in MISSING_TYPES}
    if foreign := {
        kind for kind in kinds if not issubclass(kind, (str, *REAL_TYPES)) or kind is np.timedelta64
    }:
        raise refusal(
            lambda cell: type(cell) in foreign,
            "which is neither a number nor text; drop the column or convert it, as a date to days",
        )
    distinct = list(set(cells))
    if len({isinstance(cell, str) for cell in distinct if category_of(cell) is not None}) > 1:
        raise refusal(
            lambda cell: isinstance(cell, str) and cell.strip(),
            "which is text among numbers; convert the column to numbers, or all of it to text",
        )
    return distinct


def _check_categories(categories: tuple[Any, ...], name: Hashable, argument: str) -> None:
    if len(categories) > MOST_CATEGORIES:
        raise TextError(
            f"{argument} has {len(categories):,} categories in column {name!r}, such as "
            f"{categories[-1]!r:.60}, and the limit is {MOST_CATEGORIES:,}; "
            "convert it to numbers, or drop it if it is an identifier."
        )


def _are_codes(values: tuple[Any, ...]) -> bool:
    """Such categories stand for themselves, so that the column is read as it is without them."""
    return values == in_order(values) and all(
        0 <= value < MOST_CATEGORIES and value % 1 == 0 for value in values
    )


def _has_index(x: Any) -> bool:
    return dependencies.is_pandas_like_dataframe(x) or dependencies.is_pandas_like_series(x)


def _is_one_block(dtypes: set[Any]) -> bool:
    return len(dtypes) < 2 and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def _is_batch(x: Any) -> bool:
    return (arrow := dependencies.get_pyarrow()) is not None and isinstance(x, arrow.RecordBatch)
