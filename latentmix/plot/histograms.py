"""One column's fitted distribution, over a histogram of the data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import Groups, with_unit_weights
from latentmix.data.input.sequences import checked_lengths
from latentmix.data.input.weights import valid_weights
from latentmix.fitting.result.record import Fit
from latentmix.numerics.blocks import power_of_two_above
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.components import DrawnComponents
from latentmix.plot.subject import Subject

_FEWEST_BINS, _MOST_BINS, _MOST_GIVEN_BINS = 15, 80, 10_000
_MOST_BARS, _GRID, _GRID_OF_COMPONENT, _MOST_POINTS = 40, 512, 65, 2**13
# In ranges between the 5th and the 95th percentile. Rows farther out would squeeze the rest into one bin.
_FARTHEST = 3.0
_MARGIN, _TAIL = 0.15, 1e-4
_CONTINUOUS = "real", "positive", "hurdle", "angle"
# A density with a pole is shown up to this many times the highest bar.
_HEADROOM = 1.25


@in_own_precision
def density(
    fit: Fit,
    x: Any,
    column: Any = None,
    *,
    bins: Any = None,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a column's fitted density, and each component's part of it, over a histogram.

    Counts and categories get bars of probability. A variational fit shows its posterior predictive, and an
    HMM weighs each state by its share of the fitted steps.

    Args:
        fit: of a mixture, an HMM or a factor model.
        x: the rows, with all the fit's columns. Missing cells are left out.
        column: a name or a position; by default the first that can be drawn.
        bins: their number, or their edges. By default they follow from the data, and leave out far outliers.
        weights, lengths, groups, covariates: as for `fit`.
        ax: where to draw; by default a new figure.
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    subject = Subject("density", fit)
    column, (matrix, options) = subject.column(column), subject.rows(x, lengths, covariates)
    weights = row_weights(fit, weights, len(matrix), options["lengths"])
    ax, handles = draw_density(subject, column, matrix[:, column], ax, bins, weights)
    style.legend(ax, handles, subject.components.noun if len(subject.components.live) > 1 else None)
    return ax


def row_weights(fit: Fit, weights: Any, n_rows: int, lengths: Any) -> Any:
    """A model of sequences has a weight for each sequence."""
    if weights is None:
        return None
    if isinstance(lengths, Groups):
        return valid_weights(weights, len(lengths.ids), "group")[lengths.of_rows]
    if not fit.model._inputs.is_sequential:
        return valid_weights(weights, n_rows, "row")
    sizes = checked_lengths(lengths, n_rows)
    return np.repeat(valid_weights(weights, len(sizes), "sequence"), sizes)


def observed_shares(
    subject: Subject, column: int, values: np.ndarray, weights: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The values that count, and weights that sum to one."""
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    present = ~np.isnan(values) & (weights > 0)
    if not present.any():
        raise ValueError(f"x has no observed value in {subject.name(column)!r}; choose another column.")
    return values[present].astype(float), weights[present] / weights[present].sum()


def draw_density(
    subject: Subject, column: int, values: np.ndarray, ax: Any, bins: Any = None, weights: Any = None
) -> tuple[Axes, list[Any]]:
    """With the handles for a legend."""
    values, weights = observed_shares(subject, column, values, weights)
    components, (part, i) = subject.components, subject.components.place(column)
    n_zeros = np.count_nonzero(values == 0) if part.kind == "hurdle" and values.any() else 0
    if n_zeros:
        values, weights = values[values > 0], weights[values > 0]
    # A family of the user's may be discrete. If not, its density at whole numbers is still right.
    is_discrete = part.kind not in _CONTINUOUS and _are_whole(values)
    edges, is_coded = _checked_edges(values, bins), part.kind in ("binary", "category")
    ax = style.axes(ax)
    if is_coded:
        codes = np.arange(2) if part.probs is None else np.flatnonzero(part.probs[:, i].any(0))
        handles = _bars(ax, components, column, codes, np.arange(len(codes)), values, weights)
        style.name_ticks(ax.xaxis, np.arange(len(codes)), [subject.category(column, code) for code in codes])
    elif is_discrete and bins is None and edges[-1] - edges[0] <= _MOST_BARS:
        codes = np.arange(edges[0] + 0.5, edges[-1])
        handles = _bars(ax, components, column, codes, codes, values, weights)
        style.whole_ticks(ax.xaxis)
    else:
        heights = np.histogram(values, edges, weights=weights)[0] / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color=style.PALE)
        handles = _curves(ax, components, column, edges, is_discrete)
        if (
            part.kind in ("positive", "hurdle")
            and np.isinf(components.marginal(column).pdf([[0], [1]])).any()
        ):
            ax.set_ylim(0, _HEADROOM * heights.max())
    outside = 0 if is_coded else np.count_nonzero((values < edges[0]) | (values > edges[-1]))
    if outside or n_zeros:
        notes = [f"{n_zeros:,} zero(s) left out"] * bool(n_zeros)
        style.note(
            ax, "; ".join(notes + [f"{outside:,} of {len(values):,} rows out of view"] * bool(outside))
        )
    style.name_axes(ax, subject.name(column), "probability" if is_discrete else "density")
    return ax, handles


def bin_edges(values: np.ndarray) -> np.ndarray:
    """Freedman and Diaconis's width, within limits. Whole numbers get whole widths, or bins would beat."""
    low, first, third, high = np.percentile(values, [5, 25, 75, 95])
    reach = _FARTHEST * (high - low) or np.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    start, span, is_whole = near.min(), np.ptp(near), _are_whole(values)
    if not span:
        return start + np.array([-0.5, 0.5]) * (1 if is_whole else abs(start))
    width = np.clip(2 * (third - first) / np.cbrt(len(values)), span / _MOST_BINS, span / _FEWEST_BINS)
    if is_whole:
        width = max(np.round(width), 1)
        return start - 0.5 + width * np.arange(span // width + 2)
    return np.linspace(start, near.max(), round(span / width) + 1)


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())


def _checked_edges(values: np.ndarray, bins: Any) -> np.ndarray:
    if bins is None:
        return bin_edges(values)
    if np.ndim(bins) == 0:
        return np.histogram_bin_edges(values, checked_count(bins, "bins", 1, _MOST_GIVEN_BINS))
    edges = np.asarray(bins, float)
    if edges.ndim != 1 or len(edges) < 2 or not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise ValueError(f"bins must be a number, or two or more increasing edges, not {bins!r:.60}.")
    return edges


def _weighted(components: DrawnComponents, column: int, grid: np.ndarray) -> np.ndarray:
    """(points, k) each component's part of the density, on its own column of `grid` or on the only one."""
    marginal = components.marginal(column)
    return (marginal.pmf if hasattr(marginal, "pmf") else marginal.pdf)(grid) * components.shares


def _bars(
    ax: Axes,
    components: DrawnComponents,
    column: int,
    codes: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> list[Any]:
    """The components are stacked inside the data's bars."""
    slots = np.searchsorted(codes, values).clip(max=len(codes) - 1)
    observed = np.bincount(slots, weights * (codes[slots] == values), len(codes))
    data = ax.bar(places, observed, 0.9, color=style.PALE, label="data")
    parts = _weighted(components, column, codes[:, None])
    bottoms, looks = parts.cumsum(1) - parts, components.looks
    stacks = [
        ax.bar(places, parts[:, j], 0.45, bottoms[:, j], color=looks[j].color, label=components.label(j))
        for j in components.live
    ]
    for bar in (bar for stack in stacks for bar in stack):
        # Else the top of the axes sticks to the base of a stack's last sliver.
        bar.sticky_edges.y.clear()
    return [*stacks, data]


def _curves(
    ax: Axes, components: DrawnComponents, column: int, edges: np.ndarray, is_discrete: bool
) -> list[Any]:
    marginal, margin = components.marginal(column), _MARGIN * (edges[-1] - edges[0])
    is_known = hasattr(marginal, "ppf") and components.place(column)[0].kind != "angle"
    if is_known:
        low, high = edges[0] - margin, edges[-1] + margin
    else:
        # Nothing is known of such a family's support beyond the data.
        low, high = (np.ceil(edges[0]), np.floor(edges[-1])) if is_discrete else edges[[0, -1]]
    low = max(low, 0) if hasattr(marginal, "pmf") or components.place(column)[0].kind == "positive" else low

    def on_support(grid: np.ndarray) -> np.ndarray:
        return np.round(grid.clip(low, high)) if is_discrete else grid.clip(low, high)

    grids = total_grid = np.unique(on_support(np.linspace(low, high, _GRID)))[:, None]
    if is_known:
        # A narrow component would fall between the points of an even grid, so each has its own too.
        own = marginal.ppf(np.linspace(_TAIL, 1 - _TAIL, _GRID_OF_COMPONENT)[:, None])
        # It goes on past the tails, or the line from a tall one to the next point would be a wedge.
        margin = (own[-1] - own[0]) / 4
        own = on_support(np.stack([own, np.linspace(own[0] - margin, own[-1] + margin, len(own))], 1))
        grids = np.sort(np.vstack([np.tile(grids, own.shape[2]), own.reshape(-1, own.shape[2])]), 0)
        # The stride is capped, so that each component's tails and median stay in the grid of the total.
        stride = min(power_of_two_above(own.size // _MOST_POINTS), _GRID_OF_COMPONENT // 2)
        total_grid = np.unique(np.append(total_grid, own[::stride, :, components.live]))[:, None]
    parts, handles = _weighted(components, column, grids), []
    for j in components.live if len(components.live) > 1 else []:
        (color, _, dashes), (grid, at) = components.looks[j], np.unique(grids[:, j % grids.shape[1]], True)
        handles += ax.plot(grid, parts[at, j], color=color, linestyle=dashes, label=components.label(j))
        ax.fill_between(grid, parts[at, j], color=color, alpha=0.18, linewidth=0)
    pieces = np.array_split(total_grid, -(-len(total_grid) // _GRID))
    total = np.concatenate([_weighted(components, column, piece).sum(1) for piece in pieces])
    return handles + ax.plot(total_grid[:, 0], total, color=style.INK, linewidth=1.1, label="total")
