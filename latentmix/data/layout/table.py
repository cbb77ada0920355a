"""Bring checked input to the working type and layout.

Values can be checked only where they are known. Traced input is checked for shape, and
compiled code reports the rest in the diagnostics.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.input.observations import DataSummary, Observations, extents_out_of_range
from latentmix.data.input.sparse import SparseMatrix
from latentmix.data.input.weights import WEIGHT_RANGE
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.sparse import Sparse
from latentmix.data.layout.tracks import Grid, ScanCosts, fold_into, shared_grid
from latentmix.data.layout.transposing import laid_out
from latentmix.numerics.batching import is_traced, namespace, trimmed
from latentmix.numerics.blocks import SPARE_IN_ONE_PASS, bucket
from latentmix.numerics.pytree import Record, static


class Table(Record):
    """Checked input in the working type, padded with rows of zero weight."""

    rows: Data
    merged: np.ndarray
    """Per column, whether the cast made distinct values equal."""
    is_checked: bool = static()
    """False if any of it was traced."""


def training_table(
    given: Observations, data_summary: DataSummary, scan_costs: ScanCosts | None, spare: int = 0
) -> tuple[Table, Callable[[Any], Any]]:
    """Lay checked input out for a fit. The function arranges any other array of rows alike.

    `spare` is how many rows of padding are worth it, to share programs with data of other sizes.
    """
    shape: int | Grid = len(given.x) if is_traced(given.x) else bucket(len(given.x), spare)
    if given.sequences is not None and scan_costs is not None:
        shape = shared_grid(given.sequences.lengths, len(given.x), scan_costs, spare)
    rows, arranged = arrange(given, data_summary.gaps, shape)
    return Table(laid_out(rows), data_summary.merged(given), not is_traced(given)), arranged


def arrange(given: Observations, gaps: int, shape: int | Grid) -> tuple[Rows, Callable[[Any], Any]]:
    """Rows that are padded to a number or folded into a grid, but not yet `laid_out`."""
    x, weights, _, covariates, _, labels, sequences, partition, covariates_at_gaps = given
    arranged: Callable[[Any], Any]
    if isinstance(shape, Grid):
        assert sequences is not None
        folding = fold_into(sequences.lengths, len(x), shape)
        tracks = folding.tracks._replace(
            weights=folding.arranged(sequences.weights, 0), covariates_at_gaps=covariates_at_gaps
        )
        arranged, weights = folding.arranged, folding.arranged(weights, 0)
        x, covariates = jax.tree.map(arranged, (x, covariates))
    else:
        tracks, arranged = None, partial(pad_rows, rows=shape)
        weights = arranged(weights)
    if labels is not None:
        counted = weights if tracks is None else tracks.weights
        labels = namespace((labels, counted)).where(counted > 0, arranged(labels), -1)
    partition = None if partition is None else arranged(partition)
    return Rows(x, weights, covariates, labels, gaps, tracks=tracks, partition=partition), arranged


def pad_rows(array: Any, rows: int, mode: str = "constant") -> Any:
    if len(array) == rows:
        return array
    return namespace(array).pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)


def in_bucket(score: Callable[..., Any], x: Any, *others: Any) -> Any:
    """`score` of arrays with the same rows, padded to a number that other batches share."""
    if is_traced((x, others)):
        return score(x, *others)
    padding = partial(pad_rows, rows=bucket(len(x), SPARE_IN_ONE_PASS), mode="edge")
    with jax.ensure_compile_time_eval():
        padded = jax.tree.map(padding, (x, *others))
    return trimmed(score(*padded), len(x))


def sparse_in_bucket(score: Callable[..., Any], x: SparseMatrix, covariates: Any, dtype: Any) -> Any:
    """Likewise for a sparse matrix, which `score` gets as a `Sparse`."""
    rows = bucket(max(len(x), 1), SPARE_IN_ONE_PASS)
    table = x.table if len(x) else type(x.table)((1, x.shape[1]))
    cells = Sparse.of(table, dtype, np.arange(rows) < table.shape[0])
    return trimmed(score(cells, None if covariates is None else pad_rows(covariates, rows)), len(x))


def is_in_range(data: Data) -> Any:
    """The checks on magnitudes, for input that was traced."""
    rows, matrices = data.outline, [data]
    valid = (rows.weights.max() >= WEIGHT_RANGE[0]) & (rows.weights.max() <= WEIGHT_RANGE[1])
    if rows.covariates is not None:
        matrices.append(data.mapped(Rows.of_covariates))
    for matrix in matrices:
        limits = matrix.limits()
        too_wide, too_narrow = extents_out_of_range(limits, rows.x.dtype, may_be_constant=matrix is data)
        valid &= (jnp.isfinite(limits).all(0) & ~too_wide & ~too_narrow).all()
    return valid
