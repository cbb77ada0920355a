"""Turn what users hold into numeric arrays, or say why not."""

import numbers
from collections.abc import Hashable
from decimal import Decimal
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.numerics.batching import is_traced

Names = tuple[Hashable, ...] | None


def column_label(index: int, names: Names) -> str:
    """How a message refers to a column."""
    return (
        f"column {index}" if names is None or names[index] == index else f"column {index} ({names[index]!r})"
    )


def column_names(x: Any) -> Names:
    """A data frame's column names."""
    x = _without_index(x)
    names = tuple(getattr(x, "column_names", None) or ()) if hasattr(type(x), "column_names") else None
    if names is None and hasattr(x, "columns"):
        names = tuple(x.columns)
    return names


def _without_index(x: Any) -> Any:
    """pandas stores a frame's index in Arrow and Parquet as one more column."""
    if not hasattr(type(x), "drop_columns"):
        return x
    index = (x.schema.pandas_metadata or {}).get("index_columns", ())
    return x.drop_columns([name for name in x.column_names if name in index])


def is_matched_by_name(given: Names, fitted: Names) -> bool:
    """The default names 0, 1, ... are mere positions, unless the other frame has the same ones."""
    if given is None or fitted is None or given == fitted:
        return False
    return set(given) == set(fitted) or all(names != tuple(range(len(names))) for names in (given, fitted))


def named_columns(frame: Any, wanted: tuple[Hashable, ...], argument: str) -> Any:
    """The wanted columns of a data frame, in that order."""
    given = column_names(frame) or ()
    for name in wanted:
        if name not in given:
            raise ValueError(f"{argument} has no column {name!r}; it must have {list(wanted)}.")
        if given.count(name) > 1 or wanted.count(name) > 1:
            raise ValueError(f"the column name {name!r} is not unique, so it cannot be matched; rename it.")
    return frame.select(list(wanted)) if hasattr(type(frame), "select") else frame[list(wanted)]


def numeric_array(value: Any, argument: str, names: Names = None) -> Any:
    """A real array of any shape: on its device for a JAX array, else in NumPy. Missing cells are NaN."""
    if hasattr(type(value), "toarray"):
        raise TypeError(f"{argument} is a sparse matrix; pass {argument}.toarray().")
    if isinstance(value, jax.Array):
        array: Any = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.nan, numeric_array(value.data, argument))
    else:
        array = _from_host(_without_index(value), argument)
    if array.dtype == object:
        return _from_objects(array, argument, names)
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
    # NumPy counts a duration as an integer.
    if not is_real or array.dtype.kind == "m":
        raise TypeError(f"{argument} has type {array.dtype}; convert it to real numbers first.")
    return array


def _from_host(value: Any, argument: str) -> Any:
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} is not rectangular; give every row the same length.") from error


def _from_objects(array: np.ndarray, argument: str, names: Names) -> np.ndarray:
    """Mixed and nullable columns arrive as Python objects. Text is refused, even if it would parse."""
    if array.ndim == 0:
        raise TypeError(f"{argument} must be an array of numbers, not {type(array.item()).__name__}.")
    kinds = set(map(type, array.flat))
    missing = {kind for kind in kinds if kind.__name__ in ("NoneType", "NAType")}
    foreign = {kind for kind in kinds - missing if not issubclass(kind, numbers.Real | Decimal | np.bool_)}
    if foreign:
        place, cell = next((place, cell) for place, cell in np.ndenumerate(array) if type(cell) in foreign)
        column = f", {column_label(place[1], names)}" if array.ndim == 2 else ""
        raise TypeError(
            f"{argument} holds {cell!r:.60} at row {place[0]}{column}, which is not a real number; "
            "convert the column to numbers or drop it."
        )
    cells = (np.nan if type(cell) in missing else cell for cell in array.flat)
    return np.fromiter(cells, float, array.size).reshape(array.shape)


def as_matrix(x: Any, names: Names = None, argument: str = "x") -> Any:
    """`x` as (rows, columns), with its values not yet checked."""
    if isinstance(x, str | PathLike) or hasattr(type(x), "iter_batches"):
        raise TypeError(
            f"{argument} is a file or its name, not its rows; pass np.load(path, mmap_mode='r'), "
            "an HDF5 dataset, or lambda: file.iter_batches()."
        )
    array = numeric_array(x, argument, names)
    if array.ndim not in (1, 2):
        remedy = "; to fit a stack of data sets, use jax.vmap" if array.ndim > 2 else ""
        raise ValueError(
            f"{argument} must be (rows, columns), or 1-D for one column, not {array.shape}{remedy}."
        )
    if array.ndim == 2 and array.shape[1] == 0:
        raise ValueError(f"{argument} has no columns; pass at least one.")
    return array[:, None] if array.ndim == 1 else array


def per_row_array(value: Any, argument: str, rows: int, unit: str = "row") -> Any:
    """One number per row of `x`, in NumPy unless it is traced."""
    array = numeric_array(value, argument)
    if array.shape != (rows,):
        raise ValueError(f"{argument} must have shape ({rows},), one per {unit} of x, not {array.shape}.")
    return array if is_traced(array) else np.asarray(array)


def working_dtype(array: Any) -> np.dtype:
    """Float32, unless x64 is on and the data is not float32."""
    return np.dtype(np.float32 if array.dtype == np.float32 else jax.dtypes.canonicalize_dtype(np.float64))


def cast(array: Any, dtype: np.dtype) -> Any:
    # Only rows of zero weight can still hold values that do not fit.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def checked_count(value: Any, argument: str, least: int, most: int) -> int:
    """A Python integer that fixes a shape."""
    if is_traced(value):
        raise TypeError(f"{argument} fixes a shape, so it cannot be traced; make it a static argument.")
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be an integer, not {value!r:.60}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{argument} must be from {least} to {most:,}, not {value}.")
    return int(value)


def checked_key(key: Any) -> jax.Array:
    """One typed PRNG key. A raw key from `jax.random.PRNGKey` is accepted too."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and key.dtype == np.uint32 and key.shape[-1:] == (2,):
        key = jax.random.wrap_key_data(key)
    if not is_array or not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        given = f"an array of {key.dtype}" if is_array else f"{key!r:.60}"
        raise TypeError(f"key must be a JAX PRNG key, not {given}; make one with jax.random.key(seed).")
    if key.shape != ():
        raise ValueError(f"key must be one key, not {key.shape} of them; use jax.vmap for several.")
    return key
