"""Rows in the plane of two columns, with the components over them."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse
from scipy.special import exprel

from latentmix.analysis.arguments import check_fit, checked_level
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import lengths_or_groups
from latentmix.fitting.result.record import Fit
from latentmix.models.autoencoder.model import VAE
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.components import DrawnComponents
from latentmix.plot.histograms import bin_edges, draw_density
from latentmix.plot.subject import Subject

_USUAL_PAIRS, _MOST_PAIRS = 5, 12
_MOST_NUMBERED, _MOST_AS_VECTORS = 100, 2000
# How far past the rows an ellipse may stretch the axes, as a share of their range.
_OVERHANG = 0.25
_DOUBTFUL = 0.1


class _Cloud(NamedTuple):
    """The rows that are drawn."""

    rows: np.ndarray
    labels: np.ndarray
    """-1 where the posterior is undefined."""
    doubts: np.ndarray
    """The probability that a row's label is wrong."""


@in_own_precision
def clusters(
    fit: Fit,
    x: Any,
    columns: Any = None,
    *,
    level: float = 0.95,
    max_points: int = 10_000,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows in two columns, coloured by their most probable component, with an ellipse for each.

    The less certain a row's component is, the larger and more darkly ringed its point. A row that lacks
    one of the two cells is a tick on the other's axis. Ellipses are drawn for Gaussian, Student-t and
    Poisson columns.

    Args:
        fit: of a mixture, an HMM or k-means. For a VAE whose prior is a mixture, the rows' codes are drawn.
        x: the rows, with all the fit's columns.
        columns: two names or positions; by default the first two numeric columns.
        level: the share of its component that an ellipse holds.
        max_points: of more rows than this, a fixed random sample is drawn.
        lengths, groups, covariates: as for `fit`.
        ax: where to draw; by default a new figure.
    """
    lengths = lengths_or_groups(x, lengths, groups)
    subject, x = _clustered("clusters", fit, x)
    fit, level = subject.fit, checked_level(level)
    pair = subject.columns(columns, subject.usable[:2])
    if len(pair) != 2:
        raise ValueError(
            f"columns must name two, not {len(pair)}; use plot.density for one, plot.pairs for more."
        )
    matrix, options = subject.rows(x, lengths, covariates)
    cloud, ax = _cloud(fit, matrix, options, max_points), style.axes(ax)
    _draw_plane(ax, subject, cloud, pair, level, 1.0)
    _number(ax, subject.components, cloud, pair)
    style.legend(ax, _handles(subject.components, cloud), subject.components.noun)
    _note_sample(ax, cloud, matrix)
    return ax


@in_own_precision
def pairs(
    fit: Fit,
    x: Any,
    columns: Any = None,
    *,
    level: float = 0.95,
    max_points: int = 3000,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw `clusters` for each pair of columns, with `density` on the diagonal, and return the grid of axes.

    Where a column has no density, as under k-means, the diagonal is a histogram stacked by component.

    Args:
        fit, x, level, max_points, lengths, groups, covariates: as for `clusters`.
        columns: from 2 to 12 names or positions; by default the first five numeric columns.
        ax: a square grid of axes, with a row for each column; by default a new figure.
    """
    lengths = lengths_or_groups(x, lengths, groups)
    subject, x = _clustered("pairs", fit, x)
    fit, level = subject.fit, checked_level(level)
    chosen = subject.columns(columns, subject.usable[:_USUAL_PAIRS])
    if not 2 <= (n := len(chosen)) <= _MOST_PAIRS:
        raise ValueError(f"columns must name from 2 to {_MOST_PAIRS}, not {n}; or use plot.profiles.")
    matrix, options = subject.rows(x, lengths, covariates)
    cloud, components = _cloud(fit, matrix, options, max_points), subject.components
    side = max(6.0, 1.9 * n)
    grid = style.subplots(n, n, figsize=(side, side)) if ax is None else np.asarray(ax, object)
    if grid.shape != (n, n) or not all(isinstance(cell, Axes) for cell in grid.flat):
        raise ValueError(f"ax must be a {n} by {n} grid of axes, as from plt.subplots({n}, {n}).")

    for row, place in product(range(n), repeat=2):
        cell, column = grid[row, place], chosen[place]
        if row > place:
            _draw_plane(cell, subject, cloud, [column, chosen[row]], level, min(1.2 / n, 0.6))
        elif row < place:
            cell.set_axis_off()
        elif components.place(column)[0].marginal and not np.isnan(matrix[:, column]).all():
            draw_density(subject, column, matrix[:, column], cell)
        else:
            _draw_stacks(cell, components, cloud, column)
    for place in range(n):
        _align(grid, place, subject.name(chosen[place]))
    style.legend(grid[0, -1], _handles(components, cloud), components.noun, loc="upper right")
    _note_sample(grid[0, -1], cloud, matrix)
    return grid


def _clustered(plot: str, fit: Fit, x: Any) -> tuple[Subject, Any]:
    """What has the components, and its rows. A VAE's are its prior's, over the mean codes."""
    check_fit(fit)
    if not isinstance(fit.model, VAE) or fit.model.latent is None:
        return Subject(plot, fit), x
    names = [f"code {entry}" for entry in range(fit.model.latent_dim)]
    return Subject(plot, Fit.from_params(fit.model.latent, fit.params.latent), names), fit.predict(x)


def _cloud(fit: Fit, matrix: np.ndarray, options: dict[str, Any], most: int) -> _Cloud:
    most = checked_count(most, "max_points", 1, 2**31 - 1)
    kept = np.sort(np.random.default_rng(0).choice(len(matrix), min(most, len(matrix)), replace=False))
    if fit.model._inputs.is_sequential:
        posterior = np.asarray(fit.posterior(matrix, **options))[kept]
    else:
        covariates = None if options["covariates"] is None else np.asarray(options["covariates"])[kept]
        posterior = np.asarray(fit.posterior(matrix[kept], covariates=covariates))
    doubts = 1 - posterior.max(1)
    labels = np.where(np.isnan(doubts), -1, posterior.argmax(1))
    return _Cloud(matrix[kept].astype(float), labels, np.nan_to_num(doubts).clip(0, 1))


def _draw_plane(
    ax: Axes, subject: Subject, cloud: _Cloud, pair: list[int], level: float, scale: float
) -> None:
    components, points = subject.components, cloud.rows[:, pair]
    # The label -1 takes the last entry.
    looks = [*components.looks, style.Look(to_rgb(style.GREY), "X", "-")]
    colors = np.array([(*look.color, 0.75) for look in looks])[cloud.labels]
    markers = np.array([look.marker for look in looks])[cloud.labels]
    size = scale * np.clip(400 / np.sqrt(len(points)), 3, 24)
    rings = np.column_stack([np.tile(to_rgb(style.INK), (len(points), 1)), np.minimum(3 * cloud.doubts, 1)])
    is_observed = ~np.isnan(points)
    for marker in np.unique(markers):
        shown = is_observed.all(1) & (markers == marker)
        ax.scatter(
            points[shown, 0],
            points[shown, 1],
            s=size * (1 + 3 * cloud.doubts[shown]),
            marker=str(marker),
            facecolors=colors[shown],
            edgecolors=rings[shown],
            linewidths=0.18 * np.sqrt(size),
            rasterized=len(points) > _MOST_AS_VECTORS,
        )
    rugs: Any = (ax.vlines, ax.get_xaxis_transform()), (ax.hlines, ax.get_yaxis_transform())
    for axis, (rug, transform) in enumerate(rugs):
        if (alone := is_observed[:, axis] & ~is_observed[:, 1 - axis]).any():
            rug(points[alone, axis], 0, 0.025, colors=colors[alone], linewidth=1, transform=transform)
    _draw_ellipses(ax, components, pair, level, points[is_observed.all(1)])
    style.name_axes(ax, *map(subject.name, pair))


def _draw_ellipses(
    ax: Axes, components: DrawnComponents, pair: list[int], level: float, points: np.ndarray
) -> None:
    parts = [components.place(column)[0] for column in pair]
    if any(part.scales is None for part in parts):
        return
    # The squared radius of a bivariate t is df ((1 - level)^(-2 / df) - 1), and this at df = inf.
    gaussian = -2 * np.log1p(-level)
    across, up = (np.sqrt(gaussian * exprel(gaussian / part.df)) for part in parts)
    a, c = across**2 * components.scale(pair[0], pair[0]), up**2 * components.scale(pair[1], pair[1])
    b = across * up * components.scale(*pair)
    # The determinant keeps the minor axis right where the columns' units are far apart.
    major = (a + c) / 2 + np.hypot((a - c) / 2, b)
    minor = np.maximum(a * c - b**2, 0) / major
    angles, centres = np.degrees(np.arctan2(2 * b, a - c)) / 2, components.centres(pair)
    # In a union, only some components may have a scale matrix.
    drawn = [j for j in components.live if not np.isnan(major[j])]
    for j in drawn:
        color, _, dashes = components.looks[j]
        ellipse = Ellipse(centres[j], 2 * np.sqrt(major[j]), 2 * np.sqrt(minor[j]), angle=angles[j])
        ellipse.set(facecolor=(*color, 0.08), edgecolor=color, linestyle=dashes, linewidth=1.4, zorder=1.5)
        ax.add_artist(ellipse)
    reach = np.sqrt(np.column_stack([a, c]))[drawn]
    corners = np.concatenate([centres[drawn] - reach, centres[drawn] + reach])
    if len(points) > 1:
        slack = _OVERHANG * np.ptp(points, axis=0)
        corners = corners.clip(points.min(0) - slack, points.max(0) + slack)
    ax.update_datalim(corners)
    ax.autoscale_view()


def _number(ax: Axes, components: DrawnComponents, cloud: _Cloud, pair: list[int]) -> None:
    """Each component's number, so that nothing rests on colour alone. Without a centre, it is at its rows."""
    centres, points = components.centres(pair), cloud.rows[:, pair]
    has_centres = all(components.place(column)[0].scales is not None for column in pair)
    for j in components.live if len(components.live) <= _MOST_NUMBERED else []:
        members = points[(cloud.labels == j) & ~np.isnan(points).any(1)]
        if has_centres or not components.fit.model._density:
            place = centres[j]
        elif len(members):
            place = np.median(members, 0)
        else:
            continue
        box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": components.looks[j].color}
        ax.annotate(str(j), place, ha="center", va="center", fontsize="small", color=style.INK, bbox=box)


def _draw_stacks(ax: Axes, components: DrawnComponents, cloud: _Cloud, column: int) -> None:
    values = cloud.rows[:, column]
    if not len(observed := values[~np.isnan(values)]):
        return
    edges = bin_edges(observed)
    base = np.zeros(len(edges) - 1)
    for j in components.live:
        top = base + np.histogram(values[(cloud.labels == j) & ~np.isnan(values)], edges)[0]
        ax.stairs(top, edges, baseline=base, fill=True, color=components.looks[j].color, alpha=0.75)
        base = top


def _align(grid: np.ndarray, place: int, name: str) -> None:
    """Give a column one range throughout the grid, and name it at the edges alone."""
    row_arguments, below, diagonal = grid[place, :place], grid[place + 1 :, place], grid[place, place]
    ranges = np.array([cell.get_ylim() for cell in row_arguments] + [cell.get_xlim() for cell in below])
    limits = ranges[:, 0].min(), ranges[:, 1].max()
    for cell in diagonal, *below:
        cell.set(xlim=limits, xlabel="")
        cell.tick_params(labelbottom=cell is grid[-1, place], labelsize="small")
        cell.locator_params(nbins=5, steps=[1, 2, 5, 10])
    for cell in row_arguments:
        cell.set(ylim=limits, ylabel="")
        cell.tick_params(labelleft=cell is row_arguments[0])
    diagonal.set(yticks=[], ylabel="")
    diagonal.spines["left"].set_visible(False)
    grid[-1, place].set_xlabel(style.shortened(name), **style.PLAIN)
    if place:
        grid[place, 0].set_ylabel(style.shortened(name), **style.PLAIN)


def _handles(components: DrawnComponents, cloud: _Cloud) -> list[Line2D]:
    looks = {components.label(j): components.looks[j] for j in components.live}
    handles = [
        Line2D([], [], color=look.color, marker=look.marker, linestyle="", label=label)
        for label, look in looks.items()
    ]
    if (cloud.doubts > _DOUBTFUL).any():
        handles.append(Line2D([], [], color=style.INK, marker="o", mfc="none", ls="", label="uncertain"))
    return handles


def _note_sample(ax: Axes, cloud: _Cloud, matrix: np.ndarray) -> None:
    if len(cloud.rows) < len(matrix):
        style.note(ax, f"{len(cloud.rows):,} of {len(matrix):,} rows")
