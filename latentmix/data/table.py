"""Check weights and new rows, and bring input to the working type and layout.

Values can be checked only where they are known. Traced input is checked for shape, and
compiled code reports the rest in the diagnostics.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.arrays import cast, per_row_array, read
from latentmix.data.findings import COVARIATE_RULES, Findings, Observations, extents_out_of_range
from latentmix.data.header import Header, column_label, names_of, recoded
from latentmix.data.layout import laid_out
from latentmix.data.rows import Data, Rows
from latentmix.data.survey import Rules, survey
from latentmix.data.tracks import Grid, Pace, common_grid, fold_into
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import bucket
from latentmix.numerics.pytree import Record, static

_WEIGHT_RANGE = 1e-15, 1e15


class Table(Record):
    """Checked input in the working type, padded with rows of zero weight."""

    rows: Data
    merged: np.ndarray
    """Per column, whether the cast made distinct values equal."""
    is_checked: bool = static()
    """False if any of it was traced."""


def training_table(
    given: Observations, findings: Findings, pace: Pace | None
) -> tuple[Table, Callable[[Any], Any]]:
    """Lay surveyed input out for a fit. The function arranges any other array of rows alike."""
    shape: int | Grid = len(given.x) if is_traced(given.x) else bucket(len(given.x))
    if given.sequences is not None and pace is not None:
        shape = common_grid([given.sequences.lengths], len(given.x), pace)
    rows, arranged = arrange(given, findings.gaps, shape)
    return Table(laid_out(rows), findings.merged, not is_traced(given)), arranged


def arrange(given: Observations, gaps: int, shape: int | Grid) -> tuple[Rows, Callable[[Any], Any]]:
    """Rows that are padded to a number or folded into a grid, but not yet `laid_out`."""
    x, weights, _, covariates, _, labels, sequences, partition = given
    arranged: Callable[[Any], Any]
    if isinstance(shape, Grid):
        assert sequences is not None
        folding = fold_into(sequences.lengths, len(x), shape)
        tracks = folding.tracks._replace(weights=folding.arranged(sequences.weights, 0))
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


def scoring_matrix(
    x: Any,
    dtype: np.dtype,
    n_columns: int | None,
    fitted: Header | None,
    rules: Rules | None = None,
    present: np.ndarray | None = None,
) -> Any:
    """New rows for a fitted model, checked and in the order of its columns. Without `rules`, covariates."""
    argument = "covariates" if rules is None else "x"
    matrix, own = read(x, names_of(fitted), argument)
    check_width(matrix, n_columns, argument)
    matrix, header = recoded(matrix, own, fitted, argument), None if own is None else fitted or own
    if len(matrix) and not is_traced(matrix):
        present = np.ones(len(matrix), bool) if present is None or len(present) != len(matrix) else present
        found = survey(matrix, present, rules or COVARIATE_RULES, argument, header)
        too_large = np.maximum(-found.low, found.high) > np.finfo(dtype).max
        if too_large.any():
            column = column_label(int(too_large.argmax()), header)
            raise ValueError(
                f"{argument} has values in {column} that are too large for {dtype}; remove those rows."
            )
    return matrix


def check_width(matrix: Any, n_columns: int | None, argument: str = "x") -> None:
    if n_columns is not None and matrix.shape[1] != n_columns:
        one_row = matrix.shape == (n_columns, 1)
        remedy = (
            "for a single row, pass shape (1, columns)" if one_row else "pass the columns it was fitted on"
        )
        raise ValueError(
            f"{argument} has {matrix.shape[1]} column(s), but the model has {n_columns}; {remedy}."
        )


def checked_weights(weights: Any, rows: int, dtype: np.dtype, unit: str = "row") -> Any:
    """The weights of rows or of sequences in the working type; ones if there are none."""
    if rows == 0:
        raise ValueError("x has no rows; pass at least one.")
    if weights is None:
        return np.ones(rows, dtype)
    weights = valid_weights(weights, rows, unit)
    if not is_traced(weights):
        check_largest_weight(float(weights.max()), unit)
    return cast(weights, dtype)


def valid_weights(weights: Any, rows: int, unit: str) -> Any:
    weights = per_row_array(weights, "weights", rows, unit)
    if not is_traced(weights) and (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = int(bad.argmax())
        raise ValueError(
            f"weights has {weights[row]} at {unit} {row}; weights must be finite and not negative. "
            f"Use zero to leave a {unit} out."
        )
    return weights


def check_largest_weight(largest: float, unit: str) -> None:
    if largest == 0:
        raise ValueError(f"weights are all zero; give at least one {unit} a positive weight.")
    if not _WEIGHT_RANGE[0] <= largest <= _WEIGHT_RANGE[1]:
        raise ValueError(
            f"the largest of weights is {largest:.3g}, outside {_WEIGHT_RANGE[0]:g} to "
            f"{_WEIGHT_RANGE[1]:g}; divide them by their mean."
        )


def pad_rows(array: Any, rows: int, mode: str = "constant") -> Any:
    if len(array) == rows:
        return array
    return namespace(array).pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)


def is_in_range(data: Data) -> Any:
    """The checks on magnitudes, for input that was traced."""
    rows, matrices = data.outline, [data]
    valid = (rows.weights.max() >= _WEIGHT_RANGE[0]) & (rows.weights.max() <= _WEIGHT_RANGE[1])
    if rows.covariates is not None:
        matrices.append(data.mapped(Rows.of_covariates))
    for limits in (matrix.limits() for matrix in matrices):
        too_wide, too_narrow = extents_out_of_range(limits, rows.x.dtype)
        valid &= (jnp.isfinite(limits).all(0) & ~too_wide & ~too_narrow).all()
    return valid
