"""Turn what users hold into numeric arrays, or say why not."""

import math
import numbers
from collections.abc import Callable, Collection
from functools import reduce
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.frames.header import CellKind, Header, NamedMatrix, Names, TextError, recoded
from latentmix.data.frames.reading import MISSING_TYPES, REAL_TYPES, encoded, is_column, named_columns
from latentmix.data.frames.records import as_records
from latentmix.data.input.sparse import SparseMatrix
from latentmix.numerics.batching import is_traced, suits_numpy
from latentmix.numerics.probability import is_key
from latentmix.numerics.programs.forks import check_not_forked
from latentmix.numerics.pytree import listed

_ALIGNMENT, _WORTH_ALIGNING = 64, 2**14
_THREEFRY, _RAW_KEY_SHAPES = "threefry2x32", ((1,), (2,), (4,))

Taking = Callable[[int], list[CellKind]]
"""From the number of columns to what a model takes in each."""


def read(x: Any, names: Names = None, argument: str = "x") -> tuple[Any, Header | None]:
    """`x` as (rows, columns), and the header of a frame or of records, cut down first to any `names`."""
    x = encoded(named_columns(as_records(x, names, argument), names, argument), argument)
    if isinstance(x, NamedMatrix):
        return as_matrix(x.matrix, argument), x.header
    return as_matrix(x, argument), None


def read_for(x: Any, takes: Taking, names: Names = None) -> tuple[Any, Header | None]:
    """Likewise, with categories only in the columns where a model takes them."""
    matrix, own = read(x, names)
    if own is None or not own.has_categories:
        return matrix, own
    kinds = takes(matrix.shape[1])
    return recoded(matrix, own, header := own.taken(kinds), "x", kinds), header


def numeric_array(value: Any, argument: str) -> Any:
    """A real array of any shape: on its device for a JAX array, else in NumPy. Missing cells are NaN."""
    if hasattr(type(value), "toarray"):
        raise TypeError(
            f"{argument} is a sparse matrix; pass {argument}.toarray(). Sparse rows can only be fitted and "
            "scored, by KMeans, LDA, or a plain Mixture of Multinomial, Bernoulli or VonMisesFisher."
        )
    if isinstance(value, jax.Array) or type(value) is np.ndarray:
        array: Any = value
    elif isinstance(frame := encoded(value, argument), NamedMatrix):
        array = recoded(frame.matrix, frame.header, None, argument)
        array = array[:, 0] if is_column(value) else array
    else:
        array = unmasked(_from_host(frame, argument), argument)
    if array.dtype == object:
        return _from_objects(array, argument)
    kind = getattr(array.dtype, "kind", "key")
    # JAX's narrow types, such as bfloat16, are of no kind to NumPy.
    is_narrow = kind == "V" and any(jnp.issubdtype(array.dtype, real) for real in (jnp.floating, jnp.integer))
    if not (kind in "biuf" or is_narrow):
        raise TypeError(f"{argument} has type {array.dtype}; convert it to real numbers first.")
    return in_native_order(array)


def in_native_order(array: Any) -> Any:
    """JAX refuses any other byte order, such as that of a FITS or netCDF file."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def unmasked(array: Any, argument: str) -> Any:
    """A plain array, with NaN in any masked cell."""
    if not isinstance(array, np.ma.MaskedArray):
        return np.asarray(array) if isinstance(array, np.ndarray) else array
    mask = np.ma.getmaskarray(array)
    if array.dtype == object:
        return np.where(mask, np.array(None), array.data)
    return np.where(mask, np.nan, numeric_array(array.data, argument))


def has_mask(value: Any) -> bool:
    """Whether this is a masked array, or a list of rows of which any is one."""
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)


def _from_host(value: Any, argument: str) -> Any:
    # NumPy would read an array on disk that lacks `__array__`, such as PyTables', one row at a time.
    is_sliced = getattr(value, "shape", ()) and not hasattr(value, "__array__")
    value = value[:] if is_sliced and hasattr(type(value), "__getitem__") else listed(value)
    try:
        is_list = isinstance(value, list | tuple)
        return np.ma.stack(value) if is_list and has_mask(value) else np.asanyarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} is not rectangular; give every row the same length.") from error


def _from_objects(array: np.ndarray, argument: str) -> np.ndarray:
    """Text is refused, even if it would parse."""
    if array.ndim == 0:
        raise TypeError(f"{argument} must be an array of numbers, not {type(array.item()).__name__}.")
    kinds = set(map(type, array.flat))
    missing = {kind for kind in kinds if kind.__name__ in MISSING_TYPES}
    foreign = {kind for kind in kinds - missing if not issubclass(kind, REAL_TYPES)}
    if foreign:
        place, cell = next((place, cell) for place, cell in np.ndenumerate(array) if type(cell) in foreign)
        column = f", column {place[1]}" if array.ndim == 2 else ""
        raise TextError(
            f"{argument} holds {cell!r:.60} at row {place[0]}{column}, which is not a real number; "
            "convert it to numbers, or pass categories in a data frame."
        )
    cells = (np.nan if type(cell) in missing else cell for cell in array.flat)
    return np.fromiter(cells, float, array.size).reshape(array.shape)


def as_matrix(x: Any, argument: str = "x") -> Any:
    """`x` as (rows, columns), with its values not yet checked."""
    if isinstance(x, SparseMatrix):
        return x
    if isinstance(x, str | PathLike) or hasattr(type(x), "iter_batches"):
        raise TypeError(
            f"{argument} is a file or its name, not its rows; pass np.load(path, mmap_mode='r'), "
            "an HDF5 dataset, or lambda: file.iter_batches()."
        )
    array = numeric_array(x, argument)
    # Checking it on its device would compile programs for each number of rows.
    array = np.asarray(array) if suits_numpy(array) else array
    if array.ndim not in (1, 2):
        remedy = "; to fit a stack of data sets, use jax.vmap" if array.ndim > 2 else ""
        if array.ndim == 3 and array.shape[1] == array.shape[2]:
            remedy += f", and for a matrix in each row pass {argument}.reshape(len({argument}), -1)"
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
    """For a NumPy array, always a copy: JAX may read it after the call has returned to its owner."""
    if not isinstance(array, np.ndarray):
        return (
            array if array.dtype == dtype and not getattr(array, "weak_type", False) else array.astype(dtype)
        )
    copy = aligned_empty(array.shape, np.dtype(dtype))
    # Only rows of zero weight can still hold values that do not fit.
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy


def cast_if_needed(array: Any, dtype: np.dtype) -> Any:
    """For an array that is used up before the call returns."""
    return array if array.dtype == dtype else cast(array, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX's CPU back end adopts an aligned buffer, and would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def checked_count(value: Any, argument: str, least: int, most: int) -> int:
    """A Python integer that fixes a shape."""
    if is_traced(value):
        raise TypeError(f"{argument} fixes a shape, so it cannot be traced; make it a static argument.")
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not is_integer(value):
        raise TypeError(f"{argument} must be an integer, not {value!r:.60}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{argument} must be from {least} to {most:,}, not {value}.")
    return int(value)


def checked_choice(value: Any, argument: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument} must be one of {list(choices)}, not {value!r:.60}.")
    return value


def checked_key(key: Any) -> jax.Array:
    """One typed threefry key, from a typed or raw key of any generator.

    JAX draws Poisson counts with no other generator, and under `vmap` an rbg draw depends on the batch.
    """
    check_not_forked()
    is_array, is_typed = isinstance(key, jax.Array | np.ndarray), is_key(key)
    if not is_typed and not (is_array and key.dtype == np.uint32 and key.shape[-1:] in _RAW_KEY_SHAPES):
        given = f"an array of {key.dtype}" if is_array else f"{key!r:.60}"
        raise TypeError(f"key must be a JAX PRNG key, not {given}; make one with jax.random.key(seed).")
    if (shape := key.shape if is_typed else key.shape[:-1]) != ():
        raise ValueError(f"key must be one key, not {shape} of them; use jax.vmap for several.")
    if is_typed and jax.random.key_impl(key) == _THREEFRY:
        return key
    words = jax.random.key_data(key) if is_typed else key
    if not is_typed and len(words) == 2:
        return jax.random.wrap_key_data(words, impl=_THREEFRY)
    return reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY))
