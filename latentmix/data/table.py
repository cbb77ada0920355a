"""Check the values of data, weights and labels, and bring them to the working type.

Values can be checked only where they are known. Traced input is checked for shape, and
compiled code reports the rest in the diagnostics.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.data.arrays import (
    Names,
    as_matrix,
    column_label,
    column_names,
    is_matched_by_name,
    named_columns,
    per_row_array,
)
from latentmix.data.layout import lay_out
from latentmix.data.rows import Rows
from latentmix.data.sequences import Sequences
from latentmix.data.survey import Rules, Violation, gap_bound, gaps_of, survey
from latentmix.data.tracks import Pace, fold
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import bucket
from latentmix.numerics.pytree import Record, static

X64_REMEDY = 'turn on float64 with jax.config.update("jax_enable_x64", True) and pass float64 data'

_WEIGHT_RANGE = 1e-15, 1e15
_PROBE_ROWS = 2048


class Table(Record):
    """Checked input in the working type, padded with rows of zero weight."""

    rows: Rows
    merged: np.ndarray
    """Per column, whether the cast made distinct values equal."""
    is_checked: bool = static()
    """False if any of it was traced."""


class Observations(NamedTuple):
    """Input whose values are checked, as the user laid it out. Any array may be traced."""

    x: Any
    weights: Any
    names: Names
    covariates: Any
    covariate_names: Names
    labels: Any
    sequences: Sequences | None


class Inspection(NamedTuple):
    """Some columns of checked input, from which a family settles its shapes."""

    given: Observations
    columns: tuple[int, ...]

    def of_columns(self, columns: tuple[int, ...]) -> "Inspection":
        return self._replace(columns=tuple(self.columns[column] for column in columns))

    def observed_values(self) -> Iterator[tuple[str, np.ndarray]]:
        """For each column of concrete data, its label and the values in rows that may count."""
        x, weights = np.asarray(self.given.x), self.given.weights
        present = slice(None) if is_traced(weights) else weights > 0
        for column in self.columns:
            values = x[:, column][present].astype(float)
            yield column_label(column, self.given.names), values[values == values]


def complete_covariates(x: Any) -> list[Violation]:
    return [Violation(x != x, "covariates cannot be missing, so drop such rows or fill them in")]


_COVARIATE_RULES = jax.tree_util.Partial(complete_covariates)


def surveyed(given: Observations, rules: Rules) -> tuple[Observations, int]:
    """Refuse bad cells, and give rows with nothing observed no weight. Also bound a row's missing cells."""
    x, weights, n_columns = given.x, given.weights, given.x.shape[1]
    # A step's label belongs to the chain, which keeps its own weights.
    labels = given.labels if given.sequences is None else None
    if is_traced((x, weights)):
        weights = without_empty_rows(weights, (x != x).all(1), labels)
        return given._replace(weights=weights), gaps_of(x)
    low, high, gaps, _ = survey(x, weights > 0, rules, "x", given.names)
    if (low > high).any():
        column = column_label(int((low > high).argmax()), given.names)
        raise ValueError(f"x has no observed value in {column}; drop the column.")
    _check_extents(low, high, weights.dtype, "x", given.names)
    weights = without_empty_rows(weights, gaps == n_columns, labels)
    if given.covariates is not None and not is_traced(given.covariates):
        found = survey(given.covariates, weights > 0, _COVARIATE_RULES, "covariates", given.covariate_names)
        _check_extents(found.low, found.high, weights.dtype, "covariates", given.covariate_names)
    counted = gaps if labels is not None else gaps[weights > 0]
    return given._replace(weights=weights), gap_bound(int(counted.max()), n_columns)


def without_empty_rows(weights: Any, empty: Any, labels: Any) -> Any:
    """A row with no observed cell says nothing, unless its class is known."""
    empty = empty if labels is None else empty & (labels < 0)
    return namespace((weights, empty)).where(empty, 0, weights)


def training_table(given: Observations, gaps: int, pace: Pace | None) -> tuple[Table, Callable[[Any], Any]]:
    """Lay surveyed input out for a fit. The function arranges any other array of rows alike."""
    x, weights, _, covariates, _, labels, sequences = given
    merged = np.zeros(x.shape[1], bool)
    if not is_traced((x, weights)) and x.dtype != weights.dtype:
        present = np.flatnonzero(weights)
        with jax.ensure_compile_time_eval():
            probe = np.asarray(x[present[np.arange(_PROBE_ROWS) * len(present) // _PROBE_ROWS]])
        merged = _merged_by_cast(probe, weights.dtype)
    arranged: Callable[[Any], Any] = partial(pad_rows, rows=len(x) if is_traced(x) else bucket(len(x)))
    if sequences is None or pace is None:
        tracks, weights = None, arranged(weights)
    else:
        folding = fold(sequences.lengths, len(x), pace)
        tracks = folding.tracks._replace(weights=folding.arranged(sequences.weights, 0))
        arranged, weights = folding.arranged, folding.arranged(weights, 0)
        x, covariates = jax.tree.map(arranged, (x, covariates))
    if labels is not None:
        counted = weights if tracks is None else tracks.weights
        labels = namespace((labels, counted)).where(counted > 0, arranged(labels), -1)
    covariates = None if covariates is None else lay_out(covariates, weights)
    rows = Rows(lay_out(x, weights), weights, covariates, labels, gaps, tracks=tracks)
    return Table(rows, merged, not is_traced(given)), arranged


def scoring_matrix(
    x: Any,
    dtype: np.dtype,
    n_columns: int | None,
    fitted_names: Names,
    rules: Rules | None = None,
    present: np.ndarray | None = None,
) -> Any:
    """New rows for a fitted model, checked and in the order of its columns. Without `rules`, covariates."""
    argument, names = "covariates" if rules is None else "x", column_names(x)
    if fitted_names is not None and is_matched_by_name(names, fitted_names):
        x, names = named_columns(x, fitted_names, argument), fitted_names
    matrix = as_matrix(x, names, argument)
    check_width(matrix, n_columns, argument)
    if len(matrix) and not is_traced(matrix):
        present = np.ones(len(matrix), bool) if present is None or len(present) != len(matrix) else present
        found = survey(matrix, present, rules or _COVARIATE_RULES, argument, names)
        too_large = np.maximum(-found.low, found.high) > np.finfo(dtype).max
        if too_large.any():
            column = column_label(int(too_large.argmax()), names)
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
    weights = per_row_array(weights, "weights", rows, unit)
    if not is_traced(weights):
        bad = ~(np.isfinite(weights) & (weights >= 0))
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"weights has {weights[row]} at {unit} {row}; weights must be finite and not negative. "
                f"Use zero to leave a {unit} out."
            )
        largest = float(weights.max())
        if largest == 0:
            raise ValueError(f"weights are all zero; give at least one {unit} a positive weight.")
        if not _WEIGHT_RANGE[0] <= largest <= _WEIGHT_RANGE[1]:
            raise ValueError(
                f"the largest of weights is {largest:.3g}, outside {_WEIGHT_RANGE[0]:g} to "
                f"{_WEIGHT_RANGE[1]:g}; divide them by their mean."
            )
    return cast(weights, dtype)


def pad_rows(array: Any, rows: int, mode: str = "constant") -> Any:
    if len(array) == rows:
        return array
    return namespace(array).pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)


def cast(array: Any, dtype: np.dtype) -> Any:
    # Only rows of zero weight can still hold values that do not fit.
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def is_in_range(rows: Rows) -> Any:
    """The checks on magnitudes, for input that was traced."""
    largest = rows.weights.max()
    valid = (rows.weights.min() >= 0) & (largest >= _WEIGHT_RANGE[0]) & (largest <= _WEIGHT_RANGE[1])
    for part in [rows] if rows.covariates is None else [rows, Rows(rows.covariates, rows.weights)]:
        limits = part.limits()
        too_wide, too_narrow = _extents_out_of_range(limits[0], limits[1], rows.x.dtype)
        valid &= (namespace(limits).isfinite(limits).all(0) & ~too_wide & ~too_narrow).all()
    return valid


def _extents_out_of_range(low: Any, high: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Variances are reported in the data's units, so the working type must hold squared distances."""
    xp, info, half_extent = namespace(low), np.finfo(dtype), high / 2 - low / 2
    too_wide = xp.maximum(half_extent, float(info.eps) * xp.maximum(-low, high)) > float(info.max) ** 0.5 / 32
    return too_wide, (half_extent > 0) & (half_extent < 256 * float(info.tiny) ** 0.5)


def _check_extents(low: np.ndarray, high: np.ndarray, dtype: np.dtype, argument: str, names: Names) -> None:
    too_wide, too_narrow = _extents_out_of_range(np.asarray(low, float), np.asarray(high, float), dtype)
    if (too_wide | too_narrow).any():
        column = int((too_wide | too_narrow).argmax())
        remedy = "remove any sentinel values, or rescale it" if too_wide[column] else "rescale it"
        raise ValueError(
            f"{argument} runs from {low[column]:.3g} to {high[column]:.3g} in {column_label(column, names)}, "
            f"and {dtype} cannot hold the square of that; {remedy}"
            + (f", or {X64_REMEDY}." if dtype == np.float32 else ".")
        )


def _merged_by_cast(probe: np.ndarray, dtype: np.dtype) -> np.ndarray:
    ordered = np.sort(probe, axis=0)
    rounded = cast(ordered, dtype)
    return ((ordered[1:] != ordered[:-1]) & (rounded[1:] == rounded[:-1])).any(0)
