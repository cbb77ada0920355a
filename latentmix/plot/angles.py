"""A column of angles, around a circle."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.result.record import Fit
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.histograms import observed_shares, row_weights
from latentmix.plot.subject import Subject

_GRID, _MOST_BINS = 721, 3600


@in_own_precision
def circular(
    fit: Fit,
    x: Any,
    column: Any = None,
    *,
    bins: int = 24,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fitted density of a column of angles, and each component's part of it, over a rose diagram.

    The radius is the root of the density, so that a sector's area is its probability.

    Args:
        fit: of a mixture or an HMM with a `VonMises` column.
        x: the rows, with all the fit's columns. Missing cells are left out.
        column: a name or a position; by default the first of angles.
        bins: the number of sectors. The first is centred on zero.
        weights, lengths, groups, covariates: as for `fit`.
        ax: polar axes; by default a new figure.
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    subject, bins = Subject("circular", fit), checked_count(bins, "bins", 1, _MOST_BINS)
    column, (matrix, options) = subject.column(column), subject.rows(x, lengths, covariates)
    weights = row_weights(fit, weights, len(matrix), options["lengths"])
    angles, shares = observed_shares(subject, column, matrix[:, column], weights)
    ax = _polar_axes(ax)

    width = 2 * np.pi / bins
    heights = np.bincount(np.round(angles / width).astype(int) % bins, shares, bins) / width
    ax.bar(
        width * np.arange(bins), np.sqrt(heights), width, color=style.PALE, edgecolor="white", linewidth=0.5
    )

    components, handles = subject.components, []
    # A narrow component would fall between the points of an even grid.
    grid = np.sort(np.append(np.linspace(0, 2 * np.pi, _GRID), components.centres([column]) % (2 * np.pi)))
    parts = components.marginal(column).pdf(grid[:, None]) * components.shares
    for j in components.live if len(components.live) > 1 else []:
        color, _, dashes = components.looks[j]
        handles += ax.plot(
            grid, np.sqrt(parts[:, j]), color=color, linestyle=dashes, label=components.label(j)
        )
    handles += ax.plot(grid, np.sqrt(parts.sum(1)), color=style.INK, linewidth=1.1, label="total")

    ax.set_xticks(np.arange(4) * np.pi / 2, ["0", "π/2", "±π", "-π/2"])
    ax.set_yticks([])
    ax.grid(color=style.PALE, linewidth=0.6)
    style.name_axes(ax, subject.name(column), "")
    style.legend(ax, handles, components.noun if len(handles) > 1 else None, **style.row_arguments(ax))
    return ax


def _polar_axes(ax: Any) -> Axes:
    if ax is None:
        return style.subplots(subplot_kw={"projection": "polar"})
    if style.axes(ax).name != "polar":
        raise ValueError('ax must be polar; make it with projection="polar", or use plot.density.')
    return ax
