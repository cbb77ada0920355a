"""One look at the values of a matrix: their range, their gaps, and whether a model can take them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.frames.header import Categories, Header, column_label
from latentmix.data.input.sparse import SparseMatrix
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import power_of_two_above
from latentmix.numerics.compiling import compiled

_CELLS_PER_PIECE = 2**17


class Violation(NamedTuple):
    """Cells that break a rule of a model."""

    cells: Any
    """Boolean, (columns, rows)."""
    rule: str
    columns: tuple[int, ...] | None = None
    """Which columns of the data `cells` covers, if not all."""


Rules = Callable[[Any], list[Violation]]
"""From a floating-point (columns, rows) array, of NumPy or JAX, to its violations. It must be a pytree."""


class CellSummary(NamedTuple):
    low: Any
    high: Any
    """Each column's extremes over its observed cells; inf and -inf if it has none."""
    gaps: Any
    """The number of missing cells in each row."""
    broken: Any
    """Whether each row breaks a rule."""


def broken_rows(violations: list[Violation], x: Any) -> Any:
    broken = namespace(x).zeros(x.shape[1], bool)
    for violation in violations:
        broken = broken | violation.cells.any(0)
    return broken


def summarise_cells(
    x: Any, present: np.ndarray, rules: Rules, argument: str, header: Header | None
) -> CellSummary:
    """Summarise the present rows of a concrete (rows, columns) matrix, and refuse the first bad cell."""
    # A traced setting cannot take part. Compiled code repeats the checks with it.
    rules = jax.tree.map(lambda leaf: None if is_traced(leaf) else np.asarray(leaf), rules)
    if isinstance(x, SparseMatrix):
        rules = partial(_without_gaps, rules)
    found = _look_at_all(x, present, rules)
    if found.broken.any():
        row = int(found.broken.argmax())
        with jax.ensure_compile_time_eval():
            values = np.asarray(x[row], np.float64)[:, None]
        cells, rule, columns = next(found for found in _violations(values, rules) if found.cells.any())
        column = int(cells.argmax()) if columns is None else columns[cells.argmax()]
        place = f"row {row}, {column_label(column, header)}"
        value = _described(values[column, 0], None if header is None else header.categories[column])
        raise ValueError(f"{argument} has {value} at {place}; {rule}.")
    return found


def _without_gaps(rules: Rules, x: Any) -> list[Violation]:
    return [
        Violation(
            x != x, "a sparse matrix cannot have gaps (NaN cells), so drop such rows or pass a dense array"
        ),
        *rules(x),
    ]


def _look_at_all(x: Any, present: np.ndarray, rules: Rules) -> CellSummary:
    """An array on a device stays there."""
    if isinstance(x, SparseMatrix):
        is_broken = np.zeros(len(x), bool)
        for rows, cells in x.packed_rows():
            is_broken[rows] = broken_rows(_violations(cells, rules), cells)
        return CellSummary(*x.limits(present), np.zeros(len(x), np.int32), is_broken & present)
    if isinstance(x, jax.Array):
        # Inside a caller's `jit`, work on a constant array would otherwise be staged.
        with jax.ensure_compile_time_eval():
            return jax.device_get(_look_on_device(x, present, rules))
    with np.errstate(all="ignore"):
        low, high, gaps, broken = zip(
            *(_look_on_host(*piece, rules) for piece in _pieces(x, present)), strict=True
        )
    return CellSummary(np.min(low, 0), np.max(high, 0), np.concatenate(gaps), np.concatenate(broken))


def _pieces(x: np.ndarray, present: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Transposed floating-point pieces that fit the cache, with their part of `present`."""
    step = max(_CELLS_PER_PIECE // x.shape[1], 16)
    dtype = np.float32 if x.dtype.itemsize < 4 or x.dtype == np.float32 else np.float64
    for first in range(0, len(x), step):
        yield np.ascontiguousarray(x[first : first + step].T, dtype), present[first : first + step]


def gaps_of(x: Any, but_empty_rows: bool = False) -> int:
    """A bound on the missing cells in a row of a (rows, columns) matrix that may be traced."""
    if is_traced(x):
        return x.shape[1]
    with jax.ensure_compile_time_eval():
        if not (missing := x != x).any():
            return 0
        gaps = np.asarray(missing.sum(1))
    return gap_bound(int((gaps % x.shape[1] if but_empty_rows else gaps).max(initial=0)), x.shape[1])


def gap_bound(most: int, n_columns: int) -> int:
    """A bound on a row's missing cells, rounded up so that similar data shares a program."""
    return 0 if most == 0 else min(n_columns, max(8, power_of_two_above(most)))


def _look(x: Any, present: Any, rules: Rules) -> CellSummary:
    xp, missing = namespace(x), x != x
    absent = missing | ~present[None]
    low, high = xp.where(absent, np.inf, x).min(1), xp.where(absent, -np.inf, x).max(1)
    broken = broken_rows(_violations(x, rules), x)
    return CellSummary(low, high, xp.where(present, missing.sum(0, dtype=np.int32), 0), present & broken)


def _look_on_host(x: np.ndarray, present: np.ndarray, rules: Rules) -> CellSummary:
    """Most pieces are complete and finite, which their extremes show."""
    low, high = x.min(1), x.max(1)
    if not (present.all() and np.isfinite([low, high]).all()):
        return _look(x, present, rules)
    return CellSummary(low, high, np.zeros(len(present), np.int32), broken_rows(rules(x), x))


@compiled()
def _look_on_device(x: Any, present: Any, rules: Rules) -> CellSummary:
    return _look(x.T.astype(jnp.float32 if x.dtype == np.float32 else float), present, rules)


def _violations(x: Any, rules: Rules) -> list[Violation]:
    with np.errstate(all="ignore"):
        return [Violation(namespace(x).isinf(x), "drop such rows or replace the value"), *rules(x)]


def _described(value: float, categories: Categories) -> str:
    if np.isnan(value):
        return "a missing value (NaN)"
    if categories is not None:
        return f"the category {categories[int(value)]!r:.60}"
    return f"an infinite value ({value})" if np.isinf(value) else f"the value {value:.10g}"
