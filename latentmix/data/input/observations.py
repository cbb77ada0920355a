"""Checks on the values of a fit's input. Those of single cells come first, so that they can go by chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.data.columns import is_negligible, is_too_narrow
from latentmix.data.frames.header import Header, column_label
from latentmix.data.input.cells import Rules, Violation, gap_bound, gaps_of, summarise_cells
from latentmix.data.input.digits import GivenRows
from latentmix.data.input.groups import Groups
from latentmix.data.input.sequences import Sequences, with_step_before
from latentmix.data.input.sparse import SparseMatrix
from latentmix.data.layout.lags import Lagged
from latentmix.numerics.batching import is_traced, namespace, take

X64_REMEDY = 'turn on float64 with jax.config.update("jax_enable_x64", True) and pass float64 data'


class Observations(NamedTuple):
    """Input whose values are checked, as the user laid it out. Any array may be traced."""

    x: Any
    weights: Any
    header: Header | None
    covariates: Any
    covariate_header: Header | None
    labels: Any
    sequences: Sequences | None
    partition: Any = None
    covariates_at_gaps: bool = False
    """Whether the model reads the covariates of a missing step too."""

    @property
    def longest(self) -> int:
        """The most steps that a sequence may have."""
        lengths = self.sequences and self.sequences.lengths
        return len(self.x) if lengths is None or is_traced(lengths) else int(np.max(lengths))

    def in_groups(self, lengths: Any) -> "Observations":
        """With the rows of each group together, if `lengths` are groups."""
        if not isinstance(lengths, Groups):
            return self
        return self._of_rows(lengths.together, lengths.lengths)

    def with_lags(self, order: int, before: Any = None) -> "Observations":
        """See `Lagged`."""
        assert self.sequences is not None
        lagged = Lagged.of(self.x, self.covariates, self.sequences.lengths, order, before)
        kept = self._of_rows(lambda arrays: take(arrays, lagged.kept), lagged.lengths)
        kept = kept._replace(x=lagged.x, covariates=lagged.covariates)
        return without_empty_rows(kept, (lagged.x != lagged.x).all(1))

    def _of_rows(self, taken: Callable[[Any], Any], lengths: Any) -> "Observations":
        assert self.sequences is not None
        names = "x", "weights", "covariates", "labels", "partition"
        arrays = taken({name: getattr(self, name) for name in names})
        return self._replace(**arrays, sequences=Sequences(lengths, taken(self.sequences.weights)))

    def scaled(self, factor: Any) -> "Observations":
        """With every weight multiplied."""
        sequences = self.sequences and self.sequences._replace(weights=self.sequences.weights * factor)
        return self._replace(weights=self.weights * factor, sequences=sequences)

    def with_steps_before(self) -> "Observations":
        """With a missing step at the front of each sequence."""
        assert self.sequences is not None
        lengths, of_steps = self.sequences
        xp = namespace(self.sequences)
        of_sequences = xp.asarray(of_steps)[xp.cumsum(lengths) - lengths]
        x, weights, covariates = (
            with_step_before(rows, lengths, 0) for rows in (self.x, self.weights, self.covariates)
        )
        sequences = Sequences(lengths + 1, with_step_before(of_steps, lengths, of_sequences))
        labels = with_step_before(self.labels, lengths, -1)
        return self._replace(x=x, weights=weights, covariates=covariates, labels=labels, sequences=sequences)


class DataSummary(NamedTuple):
    """What is known of some rows as a whole."""

    limits: Any
    """(2, columns): the lowest and highest observed values, or None where they are traced."""
    covariate_limits: Any
    gaps: int
    """A bound on the missing cells of a row."""
    given_rows: GivenRows | None
    """None if the input has no more digits than float32, or is traced."""
    n_rows: int
    n_present: int
    """The rows with an observed cell and positive weight."""

    def joined(self, other: "DataSummary") -> "DataSummary":
        limits = jax.tree.map(
            lambda a, b: np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])]), self[:2], other[:2]
        )
        counts = self.n_rows + other.n_rows, self.n_present + other.n_present
        own, others = self.given_rows, other.given_rows
        given_rows = own.joined(others) if own and others else own or others
        return DataSummary(limits[0], limits[1], max(self.gaps, other.gaps), given_rows, *counts)

    def of_rows(self, weights: Any) -> "DataSummary":
        """For those of the rows that have these weights. Their limits may be narrower."""
        n_present = len(weights) if is_traced(weights) else int((weights > 0).sum())
        return self._replace(n_rows=len(weights), n_present=n_present)

    def merged(self, given: Observations) -> np.ndarray:
        """Per column, whether the cast to the working type makes distinct values equal."""
        if self.given_rows is None or given.weights.dtype == np.float64:
            return np.zeros(given.x.shape[1], bool)
        return self.given_rows.merged_by(given.weights.dtype)

    def check(self, given: Observations) -> None:
        dtype = given.weights.dtype
        if self.limits is not None:
            if (unseen := self.limits[0] > self.limits[1]).any():
                column = column_label(int(unseen.argmax()), given.header)
                raise ValueError(f"x has no observed value in {column}; drop the column.")
            _check_extents(self.limits, dtype, "x", given.header)
        if self.covariate_limits is not None:
            _check_extents(self.covariate_limits, dtype, "covariates", given.covariate_header)


class Inspection(NamedTuple):
    """Some columns of checked input, from which a family settles its shapes."""

    given: Observations
    """All of it, or if it comes in chunks, one row that counts."""
    columns: tuple[int, ...]
    over_chunks: Callable[..., Any] | None = None
    named_covariates: tuple[int, ...] = ()
    """The positions of those that some part of the model names."""

    def of_columns(self, columns: tuple[int, ...]) -> "Inspection":
        return self._replace(columns=tuple(self.columns[column] for column in columns))

    def check_codes(self, sizes: Any) -> None:
        """Parameters know categories by their codes alone, which shift if a frame lacks some."""
        header = self.given.header
        for column, size in zip(self.columns, sizes, strict=True):
            if header is not None and 0 < len(header.categories[column] or ()) < size:
                raise ValueError(
                    f"x has only the categories {header.categories[column]!r:.200} in "
                    f"{column_label(column, header)}, but the parameters are for {size}; "
                    "make it a categorical column that declares them all, as in Fit.categories."
                )

    def combined(self, function: Callable[[Observations], Any], combine: Callable[[Any, Any], Any]) -> Any:
        """What `function` finds in all the input."""
        return function(self.given) if self.over_chunks is None else self.over_chunks(function, combine)


def complete_covariates(x: Any) -> list[Violation]:
    return [Violation(x != x, "covariates cannot be missing, so drop such rows or use lm.imputations")]


COVARIATE_RULES = jax.tree_util.Partial(complete_covariates)


def checked_cells(given: Observations, rules: Rules) -> tuple[Observations, DataSummary]:
    """Refuse bad cells, and give rows with nothing observed no weight."""
    x, (rows, n_columns) = given.x, given.x.shape
    is_sparse = isinstance(x, SparseMatrix)
    if is_sparse and is_traced(given):
        raise TypeError(
            "x is sparse, so weights, labels and other arguments for its rows cannot be traced; "
            "fit outside jit, or pass x.toarray()."
        )
    if is_traced((x, given.weights)):
        unknown = DataSummary(None, None, gaps_of(x), None, rows, rows)
        return without_empty_rows(given, (x != x).all(1)), unknown
    low, high, gaps, _ = summarise_cells(x, given.weights > 0, rules, "x", given.header)
    given, covariate_limits = without_empty_rows(given, gaps == n_columns), None
    if is_traced(given.weights):
        return given, DataSummary(np.stack([low, high]), None, gaps_of(x), None, rows, rows)
    present = given.weights > 0
    if given.covariates is not None and not is_traced(given.covariates):
        read = given.sequences.weights > 0 if given.sequences and given.covariates_at_gaps else present
        found = summarise_cells(given.covariates, read, COVARIATE_RULES, "covariates", given.covariate_header)
        covariate_limits = np.stack(found[:2])
    bound = gap_bound(int(gaps.max(initial=0, where=present)), n_columns)
    covariates = None if covariate_limits is None else given.covariates
    given_rows = None if is_sparse else GivenRows.of(x, covariates, present)
    limits = np.stack([low, high])
    return given, DataSummary(limits, covariate_limits, bound, given_rows, rows, int(present.sum()))


def without_empty_rows(given: Observations, empty: Any) -> Observations:
    """A row with no observed cell says nothing, unless its class is known."""
    # A step's label belongs to the chain, which keeps its own weights.
    if given.labels is not None and given.sequences is None:
        empty = empty & (given.labels < 0)
    return given._replace(weights=namespace((given.weights, empty)).where(empty, 0, given.weights))


def extents_out_of_range(limits: Any, dtype: np.dtype, may_be_constant: bool) -> tuple[Any, Any]:
    """Variances are reported in the data's units, so the working type must hold squared distances.

    With `may_be_constant`, a negligible column passes, to be fitted as a constant one.
    """
    (low, high), xp, info = limits, namespace(limits), np.finfo(dtype)
    half_extent = high / 2 - low / 2
    too_wide = xp.maximum(half_extent, float(info.eps) * xp.maximum(-low, high)) > float(info.max) ** 0.5 / 32
    too_narrow = is_too_narrow(half_extent, dtype)
    return too_wide, too_narrow & ~is_negligible(half_extent, dtype) if may_be_constant else too_narrow


def _check_extents(limits: np.ndarray, dtype: np.dtype, argument: str, header: Header | None) -> None:
    too_wide, too_narrow = extents_out_of_range(np.asarray(limits, float), dtype, argument == "x")
    if (too_wide | too_narrow).any():
        column = int((too_wide | too_narrow).argmax())
        low, high = limits[:, column]
        remedy = "remove any sentinel values, or rescale it" if too_wide[column] else "rescale it"
        raise ValueError(
            f"{argument} runs from {low:.3g} to {high:.3g} in {column_label(column, header)}, "
            f"and {dtype} cannot hold the square of that; {remedy}"
            + (f", or {X64_REMEDY}." if dtype == np.float32 else ".")
        )
