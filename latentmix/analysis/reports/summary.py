"""A fit's estimates with their errors and intervals, and its indices of fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmix.analysis.arguments import checked_level
from latentmix.analysis.dataset import Dataset
from latentmix.analysis.reports import contingency, errors, indices
from latentmix.analysis.reports.derived import derived, eigenvalues
from latentmix.analysis.reports.factors import factor_indices
from latentmix.analysis.reports.information import REASONS, Status, Uncertainty, uncertainty
from latentmix.analysis.table import Estimates, Table, as_text
from latentmix.fitting.result.estimates import SHARED, Label, labels_of
from latentmix.fitting.result.markup import html_table
from latentmix.fitting.result.messages import warn
from latentmix.fitting.result.record import Fit
from latentmix.models.factors.model import FactorModel
from latentmix.numerics.precision import in_own_precision

_COLUMNS = *Label._fields[:4], "estimate", "error", "lower", "upper", "note"
_SHOWN_RESIDUALS = 5
# A quantity has no standard error if a parameter on a boundary can move it by more than this many.
_BOUNDARY_ERRORS = 3
# These stand in the table of derived quantities, or in that of `rotate`.
_NOT_PRINTED = "stationary", "dwell_times", "communalities", "difficulties", "standardized_loadings"


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The result of `summary`. It prints as its tables, each of which has `to_frame()`.

    Attributes:
        parameters: a row for each parameter, with its `component`, `column` and `term`, its `estimate` and
            standard `error`, the `lower` and `upper` ends of its interval, and a `note` if it has no error.
        derived: the same for a chain's stationary distribution and dwell times, for communalities, or for
            items' difficulties. Other models have no rows here.
        indices: the indices of fit that apply, by name.
        lower, upper: the ends of the intervals again, in the form of the parameters.
        level: the probability of the intervals.
    """

    parameters: Table
    derived: Table
    indices: dict[str, Any]
    lower: Any
    upper: Any
    level: float
    _title: str

    def to_frame(self) -> Any:
        """`parameters` as a pandas data frame."""
        return self.parameters.to_frame()

    def __repr__(self) -> str:
        values, tables = self._parts()
        width = max(map(len, values), default=0)
        listed = "\n".join(f"  {name:<{width}}  {text}" for name, text in values.items())
        return "\n\n".join(
            [f"{self._title}\n{listed}", *(f"{title}\n{table!r}" for title, table in tables.items())]
        )

    def _repr_html_(self) -> str:
        values, tables = self._parts()
        listed = html_table(list(values.items()), [False, True], caption=self._title)
        return listed + "".join(table.as_html(title) for title, table in tables.items())

    def _parts(self) -> tuple[dict[str, str], dict[str, Table]]:
        shown = {name: value for name, value in self.indices.items() if name not in _NOT_PRINTED}
        values = {name: as_text(value) for name, value in shown.items() if not isinstance(value, Table)}
        tables = {
            f"Parameters, with {100 * self.level:g}% intervals": self.parameters,
            "Derived": self.derived,
        }
        if "classification_table" in shown:
            tables["Mean probabilities, by likeliest component"] = shown["classification_table"]
        if "bivariate_residuals" in shown:
            largest = {name: own[:_SHOWN_RESIDUALS] for name, own in shown["bivariate_residuals"].items()}
            tables["Largest bivariate residuals"] = Table(largest)
        return values, {title: table for title, table in tables.items() if any(table.values())}


@in_own_precision
def summary(
    fit: Fit,
    x: Any,
    *,
    level: float = 0.95,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    labels: Any = None,
    covariates: Any = None,
) -> Summary:
    """The estimates by name, with standard errors and intervals, and the indices of fit that apply.

    The errors are those of `standard_errors`. An estimate on a boundary has none, and gets a one-sided bound.

    Args:
        fit: a fit of `x`.
        x, weights, lengths, groups, labels, covariates: as they were passed to `fit`, in memory.
        level: the probability of the intervals.

    Returns:
        A record that prints as tables. `parameters` and `derived` are tables with `to_frame()`, and `indices`
            is a dict, of "aic", "bic", "caic", "adjusted_bic", "icl", "relative_entropy" and others.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [3, 4, 5, 4] * 25
        >>> lm.summary(lm.fit(jax.random.key(0), lm.Mixture(lm.Poisson(), 1), x), x).parameters
        parameter  component  column  estimate  error  lower  upper
        rates              0       0      4.00   0.20   3.63   4.41
    """
    level = checked_level(level)
    lengths, row_arguments = errors.checked_arguments(fit, x, weights, lengths, groups, labels, covariates)
    found = uncertainty(fit, x, lengths, row_arguments)
    warn(errors.short_of_optimum(found), stacklevel=3)
    lower, upper = errors.intervals(fit, found, level)
    data = Dataset.for_fit(fit, x, row_arguments.weights, lengths, covariates, labels)
    of_derived, values = _derived(fit, found, level)
    return Summary(
        _parameters(fit, found, lower, upper),
        of_derived,
        _indices(fit, data) | values,
        found.unflattened(lower),
        found.unflattened(upper),
        level,
        f"Summary of {fit.model}",
    )


def _parameters(fit: Fit, found: Uncertainty, lower: np.ndarray, upper: np.ndarray) -> Table:
    """Without references, padding and mirrored entries, and with one row for what the components share."""
    rows: dict[Label, list[Any]] = {}
    firsts: dict[Label, int] = {}
    numbers = np.stack([found.estimates, found.errors, lower, upper], axis=1).tolist()
    for at, label in enumerate(labels_of(fit, found.unflattened(found.estimates))):
        status, is_fixed = Status(found.statuses[at]), label.path in fit._fixed
        if label.is_mirrored or (status is Status.CONSTANT and not is_fixed):
            continue
        common = label._replace(component=SHARED)
        first = firsts.setdefault(common, at)
        if first != at and _are_one(found, first, at):
            next(own for key, own in rows.items() if key._replace(component=SHARED) == common)[1] = SHARED
            continue
        own = (
            [numbers[at][0], np.nan, np.nan, np.nan, "fixed"]
            if is_fixed
            else [*numbers[at], REASONS.get(status, "")]
        )
        rows[label] = [*label[:4], *own]
    return _table(list(rows.values()))


def _are_one(found: Uncertainty, first: int, second: int) -> bool:
    difference, error = found.roots[first] - found.roots[second], np.linalg.norm(found.roots[first])
    return bool(
        found.statuses[first] == Status.REGULAR
        and np.linalg.norm(difference) < 1e-4 * error
        and abs(found.estimates[first] - found.estimates[second]) < 1e-2 * error
    )


@np.errstate(all="ignore")
def _derived(fit: Fit, found: Uncertainty, level: float) -> tuple[Table, dict[str, Any]]:
    """An interval reaches as far as its quantity goes when a parameter on a boundary goes to its bound."""
    rows, values, found = [], {}, found._replace(estimates=errors.on_bounds(fit, found))
    axes = np.unique(found.bounding_axes[found.statuses == Status.ON_BOUNDARY])
    at_bounds = found.at_fall(-np.log1p(-level)).T[axes] if len(axes) else []
    for name, (function, labels, scale) in derived(fit).items():
        values[name], of_values = found.of(function)
        estimates, deviations = values[name].ravel(), of_values.ravel()
        moved = np.array([estimates, *(function(found.unflattened(own)).ravel() for own in at_bounds)])
        least, most = np.fmin.reduce(moved), np.fmax.reduce(moved)
        has_error = (deviations > 1e-6 * np.abs(estimates)) & (most - least <= _BOUNDARY_ERRORS * deviations)
        is_bound = ~has_error & (most - least > 1e-6 * np.minimum(np.abs(least), np.abs(most)))
        lower, upper = errors.score_intervals(estimates, deviations, scale, level)
        lower, upper = np.where(has_error | is_bound, [np.fmin(lower, least), np.fmax(upper, most)], np.nan)
        notes = np.select([has_error, is_bound], ["", "from a parameter on a boundary"], "not identified")
        numbers = np.stack([estimates, np.where(has_error, deviations, np.nan), lower, upper], 1)
        for label, own, note in zip(labels, numbers.tolist(), notes.tolist(), strict=True):
            if not np.isnan(own[0]):
                rows.append([*label[:4], *own, note])
    if "stationary" in values:
        values["eigenvalues"] = eigenvalues(found.unflattened(found.estimates).transitions)
    return _table(rows), values


def _indices(fit: Fit, data: Dataset) -> dict[str, Any]:
    if fit.model._objective.is_posterior:
        found: dict[str, Any] = {"elbo": float(fit.objective)}
    else:
        found = indices.criteria(fit)
    if fit.model._components:
        found |= indices.entropy_indices(fit, data) | indices.classification(fit, data)
    if isinstance(fit.model, FactorModel):
        return found | factor_indices(fit, data)
    return found | contingency.pattern_indices(fit, data) | contingency.bivariate_residuals(fit, data)


def _table(rows: list[list[Any]]) -> Table:
    return Estimates({name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)})
