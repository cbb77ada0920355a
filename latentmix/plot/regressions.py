"""Regression curves over the rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from latentmix.analysis.reports.residuals import fitted_values
from latentmix.data.input.arrays import is_integer
from latentmix.data.input.groups import lengths_or_groups
from latentmix.fitting.result.record import Fit
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.subject import Subject

_MOST_POINTS, _CURVE_POINTS = 20_000, 300
# A covariate follows another if, in that one's order, its steps have under this share of its variance.
_FOLLOWS = 0.05


@in_own_precision
def regression(
    fit: Fit,
    x: Any,
    against: Any = None,
    column: Any = None,
    *,
    covariates: Any,
    lengths: Any = None,
    groups: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a response against a covariate, with each component's mean, and rows in their likeliest one.

    Another covariate is held at its median, or its commonest level. One that is a function of the covariate
    on the axis, such as its square, follows it.

    Args:
        fit: of a mixture or an HMM of regressions.
        x, covariates, lengths, groups: as for `fit`.
        against: the name or the position of the covariate; by default the first that the regression uses.
        column: the response, by name or position; by default the first.
        ax: where to draw; by default a new figure.
    """
    subject = Subject("regression", fit)
    column = subject.column(column)
    matrix, options = subject.rows(x, lengths_or_groups(x, lengths, groups), covariates)
    table = np.asarray(options["covariates"], float)
    header = fit._covariate_header
    components = subject.components
    names = [f"covariate {at}" for at in range(table.shape[1])] if header is None else list(header.names)
    levels = [None] * len(names) if header is None else header.categories
    at = _position(components.place(column)[0].covariates[0] if against is None else against, names)
    labels, is_seen = np.asarray(fit._predicted(matrix, **options)), ~np.isnan(matrix[:, column])
    is_shown = is_seen & (np.random.default_rng(0).random(len(matrix)) * is_seen.sum() < _MOST_POINTS)

    grid, held = _along(table[is_seen], at, levels)
    means = fitted_values(
        fit, np.full((len(grid), matrix.shape[1]), np.nan), by_component=True, covariates=grid
    )
    ax, handles = style.axes(ax), []
    for j in components.live:
        look, own = components.looks[j], is_shown & (labels == j)
        ax.scatter(
            table[own, at],
            matrix[own, column],
            12,
            color=look.color,
            marker=look.marker,
            alpha=0.5,
            linewidths=0,
        )
        handles += ax.plot(
            grid[:, at],
            means[:, j, column],
            color=look.color,
            linestyle=look.linestyle,
            label=components.label(j),
        )
    if own_levels := levels[at]:
        style.name_ticks(ax.xaxis, range(len(own_levels)), list(map(str, own_levels)))
    style.name_axes(ax, str(names[at]), subject.name(column))
    style.legend(ax, handles, components.noun)
    notes = [f"at typical {', '.join(str(names[own]) for own in held)}"] * bool(held)
    notes += [f"{is_shown.sum():,} of {is_seen.sum():,} rows"] * bool(is_shown.sum() < is_seen.sum())
    style.note(ax, style.shortened("; ".join(notes)))
    return ax


def _position(against: Any, names: list[Any]) -> int:
    if against in names:
        return names.index(against)
    if is_integer(against) and -len(names) <= against < len(names):
        return int(against) % len(names)
    raise ValueError(f"the fit has no covariate {against!r:.60}; give a position, or one of {names!r:.200}.")


def _along(table: np.ndarray, at: int, levels: Any) -> tuple[np.ndarray, list[int]]:
    """Rows of covariates in the order of one, and which of the others were held constant."""
    table = table[np.argsort(table[:, at], stable=True)]
    rows = np.unique(table[:, at], return_index=True)[1]
    grid, held = table[rows[np.unique(np.linspace(0, len(rows) - 1, _CURVE_POINTS).round().astype(int))]], []
    for other, values in enumerate(table.T):
        if other != at and np.mean(np.diff(values) ** 2) >= _FOLLOWS * values.var():
            held.append(other)
            distinct, counts = np.unique(values, return_counts=True)
            grid[:, other] = (
                distinct[counts.argmax()] if levels[other] else np.quantile(values, 0.5, method="nearest")
            )
    return grid, held
