"""Check the values of data, weights and labels, and bring them to the working type.

Values can be checked only where they are known. Traced input is checked for shape, and
compiled code reports the rest in the diagnostics.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.arrays import Names, as_matrix, column_label, named_columns, per_row_array
from latentmix.data.layout import lay_out
from latentmix.data.rows import Rows
from latentmix.numerics.batching import is_traced, namespace

X64_REMEDY = 'turn on float64 with jax.config.update("jax_enable_x64", True) and pass float64 data'

_WEIGHT_RANGE = 1e-15, 1e15
_LARGEST_BUCKET = 2**16
_PROBE_ROWS = 2048


class Table(NamedTuple):
    """Checked input in the working type, padded with rows of zero weight."""

    rows: Rows
    merged: np.ndarray
    """Per column, whether the cast made distinct values equal."""


def training_table(x: Any, weights: Any, dtype: np.dtype, names: Names) -> Table:
    """Prepare a matrix and checked weights for a fit."""
    merged = np.zeros(x.shape[1], bool)
    if not is_traced((x, weights)):
        present = np.flatnonzero(weights)
        # Inside a caller's `jit`, work on a constant array would otherwise be staged.
        with jax.ensure_compile_time_eval():
            low, high = _finite_limits(x, weights > 0, names)
            _check_extents(low, high, dtype, names)
            if x.dtype != dtype:
                merged = _merged_by_cast(np.asarray(x[present[:: -(-len(present) // _PROBE_ROWS)]]), dtype)
    weights = pad_rows(weights, len(x) if is_traced(x) else bucket(len(x)))
    return Table(Rows(lay_out(x, weights), weights), merged)


def scoring_matrix(x: Any, dtype: np.dtype, n_columns: int, fitted_names: Names, names: Names) -> Any:
    """Prepare new rows for a fitted model, in the order of its columns."""
    if fitted_names is not None and names is not None and names != fitted_names:
        x, names = named_columns(x, fitted_names), fitted_names
    matrix = as_matrix(x, names)
    check_width(matrix, n_columns)
    if len(matrix) and not is_traced(matrix):
        with jax.ensure_compile_time_eval():
            low, high = _finite_limits(matrix, None, names)
        too_large = np.maximum(-low, high) > np.finfo(dtype).max
        if too_large.any():
            column = column_label(int(too_large.argmax()), names)
            raise ValueError(f"x has values in {column} that are too large for {dtype}; remove those rows.")
    return cast(matrix, dtype)


def check_width(matrix: Any, n_columns: int) -> None:
    if matrix.shape[1] != n_columns:
        one_row = matrix.shape == (n_columns, 1)
        remedy = (
            "for a single row, pass shape (1, columns)" if one_row else "pass the columns it was fitted on"
        )
        raise ValueError(f"x has {matrix.shape[1]} column(s), but the model has {n_columns}; {remedy}.")


def checked_weights(weights: Any, rows: int, dtype: np.dtype) -> Any:
    """Row weights in the working type; ones if there are none."""
    if rows == 0:
        raise ValueError("x has no rows; pass at least one.")
    if weights is None:
        return np.ones(rows, dtype)
    weights = per_row_array(weights, "weights", rows)
    if not is_traced(weights):
        bad = ~(np.isfinite(weights) & (weights >= 0))
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"weights has {weights[row]} at row {row}; weights must be finite and not negative. "
                "Use zero to leave a row out."
            )
        largest = float(weights.max())
        if largest == 0:
            raise ValueError("weights are all zero; give at least one row a positive weight.")
        if not _WEIGHT_RANGE[0] <= largest <= _WEIGHT_RANGE[1]:
            raise ValueError(
                f"the largest of weights is {largest:.3g}, outside {_WEIGHT_RANGE[0]:g} to "
                f"{_WEIGHT_RANGE[1]:g}; divide them by their mean."
            )
    return cast(weights, dtype)


def checked_partition(labels: Any, weights: Any, k: int) -> Any:
    """`init_labels` as integers. Rows of zero weight may hold anything."""
    labels = per_row_array(labels, "init_labels", len(weights))
    if not is_traced((labels, weights)):
        present = weights > 0
        bad = present & ~np.isin(labels, np.arange(k))
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(f"init_labels has {labels[row]} at row {row}; use the integers 0 to {k - 1}.")
        unused = np.setdiff1d(np.arange(k), labels[present])
        if len(unused):
            raise ValueError(f"init_labels gives component {unused[0]} no rows; use every label, or lower k.")
    return cast(labels, np.dtype(np.int32))


def bucket(rows: int) -> int:
    """Round a small row count up, by a quarter at most, so that similar sizes share a program."""
    if rows > _LARGEST_BUCKET:
        return rows
    step = max(32, 2 ** (rows.bit_length() - 3))
    return step * -(-rows // step)


def pad_rows(array: Any, rows: int, mode: str = "constant") -> Any:
    if len(array) == rows:
        return array
    return namespace(array).pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)


def cast(array: Any, dtype: np.dtype) -> Any:
    # Only rows of zero weight can still hold values that do not fit.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def _finite_limits(x: Any, present: np.ndarray | None, names: Names) -> tuple[np.ndarray, np.ndarray]:
    """Each column's lowest and highest value on the rows that count, which must be finite."""
    counted = x if present is None or present.all() else x[present]
    low, high = (np.asarray(limit, np.float64) for limit in (counted.min(0), counted.max(0)))
    # XLA's `min` and `max` lose a NaN on large arrays.
    has_nan = isinstance(counted, jax.Array) and bool(jnp.isnan(counted).any())
    if np.isfinite(low).all() and np.isfinite(high).all() and not has_nan:
        return low, high
    bad = ~np.isfinite(np.asarray(x, np.float64))
    row, column = np.argwhere(bad if present is None else bad & present[:, None])[0]
    value = float(x[row, column])
    place = f"at row {row}, {column_label(column, names)}"
    if np.isnan(value):
        raise ValueError(
            f"x has a missing value (NaN) {place}, and this model cannot use missing cells; "
            "drop such rows or fill them in."
        )
    raise ValueError(f"x has an infinite value ({value}) {place}; drop such rows or replace the value.")


def _check_extents(low: np.ndarray, high: np.ndarray, dtype: np.dtype, names: Names) -> None:
    """Variances are reported in the data's units, so the working type must hold squared distances."""
    info = np.finfo(dtype)
    half_extent = high / 2 - low / 2
    too_wide = np.maximum(half_extent, float(info.eps) * np.maximum(-low, high)) > float(info.max) ** 0.5 / 32
    too_narrow = (half_extent > 0) & (half_extent < 256 * float(info.tiny) ** 0.5)
    if (too_wide | too_narrow).any():
        column = int((too_wide | too_narrow).argmax())
        remedy = "remove any sentinel values, or rescale it" if too_wide[column] else "rescale it"
        raise ValueError(
            f"x runs from {low[column]:.3g} to {high[column]:.3g} in {column_label(column, names)}, and "
            f"{dtype} cannot hold the square of that; {remedy}"
            + (f", or {X64_REMEDY}." if dtype == np.float32 else ".")
        )


def _merged_by_cast(probe: np.ndarray, dtype: np.dtype) -> np.ndarray:
    ordered = np.sort(probe, axis=0)
    rounded = ordered.astype(dtype)
    return ((ordered[1:] != ordered[:-1]) & (rounded[1:] == rounded[:-1])).any(0)
