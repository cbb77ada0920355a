"""The parameters themselves: profiles, images and loadings."""

import math
from itertools import product
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from latentmix.analysis.latents import has_continuous_state
from latentmix.analysis.reports.factors import Rotation
from latentmix.analysis.reports.summary import Summary
from latentmix.data.input.arrays import checked_count
from latentmix.families.profiles import variances
from latentmix.fitting.result.record import Fit
from latentmix.models.factors.model import FactorModel
from latentmix.models.items.model import ItemResponse
from latentmix.models.variational import without_posterior
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.components import DrawnComponents
from latentmix.plot.subject import Subject

# What one axis can hold together, in the order of preference.
_QUANTITIES = {
    "binary": "probability",
    "category": "probability",
    "share": "share of a row's total",
    "count": "rate",
    "real": "standardised centre",
    "point": "centre",
    "positive": "centre",
    "hurdle": "centre",
    "angle": "mean angle",
}
_MOST_IMAGES, _MOST_TITLED, _MOST_WRITTEN, _MOST_PLACES = 1024, 64, 200, 200


@in_own_precision
def profiles(
    fit: Fit,
    columns: Any = None,
    *,
    summary: Summary | None = None,
    names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each component as a line across the columns: its probabilities, its rates or its centre.

    A yes-or-no column has one place, for its second category, and any other a place for each. Gaussian and
    Student-t centres are measured from the mixture's, in units of its spread, so that columns in different
    units compare.

    Args:
        fit: of a mixture, an HMM, k-means or LDA.
        columns: names or positions, all of one quantity. By default those with probabilities, or else with
            rates, or else the rest. Of a long vocabulary, each component's likeliest words.
        summary: from `lm.summary`, whose intervals are then drawn for probabilities and Gaussian centres.
        names: of all the columns, for a fit that has none, such as the words of a sparse matrix.
        ax: where to draw; by default a new figure.
    """
    subject = Subject("profiles", fit, names)
    components = subject.components
    chosen = subject.columns(columns, _usual_columns(components))
    quantity, *others = dict.fromkeys(_QUANTITIES[components.place(column)[0].kind] for column in chosen)
    if others:
        raise ValueError(f"columns mixes a {quantity} with a {others[0]}; draw each in a call of its own.")

    places: list[float] = []
    ticks: list[str] = []
    blocks, place, was_split = [], 0.0, False
    versions = [components, *_ends(subject, summary, chosen)]
    for column in chosen:
        own_ticks, values = _profile(subject, column, versions)
        if (was_split or len(own_ticks) > 1) and places:
            # NaN breaks the lines between one column's categories and the next's.
            places, place = [*places, np.nan], place + 0.5
            blocks.append(np.full((*values.shape[:2], 1), np.nan))
        was_split = len(own_ticks) > 1
        places += list(place + np.arange(len(own_ticks)))
        ticks += own_ticks
        place += len(own_ticks)
        blocks.append(values)
    across, (table, *ends) = np.array(places), np.concatenate(blocks, 2)

    ax = style.axes(ax, (float(np.clip(0.25 * len(ticks), 6.4, max(10, min(0.16 * len(ticks), 32)))), 4.4))
    handles, n_live = [], len(components.live)
    for rank, j in enumerate(components.live):
        # Bars that stood at the same place would hide each other.
        own, look = across + (0.3 * (rank - (n_live - 1) / 2) / n_live if ends else 0), components.looks[j]
        handles += ax.plot(own, table[j], label=components.label(j), **look.line(len(ticks)))
        if ends:
            bars = np.maximum([table[j] - ends[0][j], ends[1][j] - table[j]], 0)
            ax.errorbar(own, table[j], bars, fmt="none", ecolor=look.color, elinewidth=1, capsize=2)
    style.name_ticks(ax.xaxis, across[~np.isnan(across)], ticks, _MOST_PLACES)
    if len(ticks) > _MOST_PLACES:
        style.note(ax, f"{len(ticks):,} places, of which only some are named")
    style.name_axes(ax, "", quantity)
    ax.grid(axis="y", color=style.PALE, linewidth=0.6)
    if quantity == "probability":
        ax.set_ylim(-0.04, 1.04)
    style.legend(ax, handles, components.noun, **style.row_arguments(ax))
    return ax


@in_own_precision
def images(fit: Fit, shape: tuple[int, int] | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each component as an image, for columns that are pixels in rows.

    A pixel is the component's probability, rate, centre or likeliest code. A factor model shows its loadings.

    Args:
        fit: of a mixture, an HMM, k-means, LDA or a factor model.
        shape: an image's (height, width); by default a square.
        ax: where to draw them all; by default a new figure.
    """
    subject = Subject("images", fit)
    components, columns = subject.components, subject.usable
    height, width = _checked_shape(shape, len(columns))
    kinds = {components.place(column)[0].kind for column in columns}
    if isinstance(fit.model, FactorModel):
        pixels = np.asarray(fit.params.loadings, float).T
        titles, quantity = [f"factor {j}" for j in range(len(pixels))], "loading"
        colors = _about_zero(np.abs(pixels).max())
    else:
        pixels = components.centres(columns)
        for index, (part, i) in enumerate(map(components.place, columns)):
            if part.probs is not None:
                pixels[:, index] = part.probs[:, i].argmax(1)
        pixels, titles = pixels[components.live], [components.label(j) for j in components.live]
        quantities = _QUANTITIES | {"category": "likeliest code", "real": "centre"}
        quantity = ", ".join(sorted({quantities[kind] for kind in kinds}))
        colors = {"cmap": style.SEQUENTIAL} | ({"vmin": 0, "vmax": 1} if kinds == {"binary"} else {})
    if len(pixels) > _MOST_IMAGES:
        raise ValueError(f"{len(pixels):,} images are too many to see; the most is {_MOST_IMAGES:,}.")

    # One picture holds them all, with gaps of NaN that leave room for the titles.
    n_rows = max(round(math.sqrt(len(pixels) * width / height / 2)), 1)
    n_across = -(-len(pixels) // n_rows)
    n_rows = -(-len(pixels) // n_across)
    above, row_arguments = -(-height // 4), -(-width // 10)
    mosaic = np.full((n_rows * (height + above), n_across * (width + row_arguments) - row_arguments), np.nan)
    ax = style.axes(ax, (8.0, float(np.clip(6.8 * mosaic.shape[0] / mosaic.shape[1] + 0.3, 1.5, 6))))
    for index, (tile, title) in enumerate(zip(pixels, titles, strict=True)):
        top, left = index // n_across * (height + above) + above, index % n_across * (width + row_arguments)
        mosaic[top : top + height, left : left + width] = tile.reshape(height, width)
        if len(pixels) <= _MOST_TITLED:
            size = "small" if n_across <= 8 else "xx-small"
            ax.text(left + (width - 1) / 2, top - 0.6, title, ha="center", va="bottom", fontsize=size)
    picture = ax.imshow(mosaic, interpolation="nearest", **colors)
    ax.set_axis_off()
    ax.figure.colorbar(picture, ax=ax, label=quantity, shrink=0.8, pad=0.02)
    return ax


@in_own_precision
def loadings(
    fit: Fit | Rotation,
    columns: Any = None,
    *,
    component: int = 0,
    standardize: bool = True,
    names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how much each column loads on each factor, as a table of colours.

    Args:
        fit: of a factor model, or of components with a `LowRank` covariance; or the result of `lm.rotate`.
            A state-space model shows its emission matrix, and an item response model its slopes, as they are.
        columns: names or positions; by default all.
        component: whose loadings, in a mixture or an HMM.
        standardize: divide by each column's fitted standard deviation, which gives correlations.
        names: of all the columns, for a fit that has none.
        ax: where to draw; by default a new figure.
    """
    rotation, fit = (fit, fit.fit) if isinstance(fit, Rotation) else (None, fit)
    subject = Subject("loadings", fit, names)
    component = checked_count(component, "component", 0, fit.model._n_components - 1)
    chosen, noun, limit = subject.columns(columns, subject.usable), "factor", None
    if has_continuous_state(fit.model):
        table, noun, quantity = np.asarray(fit.params.emission_matrix, float)[chosen], "state", "emission"
    elif isinstance(fit.model, ItemResponse):
        table, noun, quantity = np.asarray(fit.params.slopes, float)[chosen, None], "ability", "slope"
    elif rotation is not None:
        spreads = np.sqrt(variances(subject.components.parts[0].scales)[0, :, None])
        table = (rotation.loadings * (1 if standardize else spreads))[chosen]
        quantity = f"loading after {rotation.method}"
        limit = max(np.abs(table).max(), 1.0) if standardize else None
    else:
        table = _factor_table(subject.components, chosen, component, standardize)
        quantity, limit = ("correlation with the factor", 1.0) if standardize else ("loading", None)
    limit = limit or np.abs(table).max()

    n_rows, n_factors = table.shape
    ax = style.axes(ax, (min(3.4 + 0.55 * n_factors, 10), min(1.6 + 0.22 * n_rows, 9)))
    picture = ax.imshow(table, aspect="auto", interpolation="nearest", **_about_zero(limit))
    if table.size <= _MOST_WRITTEN and n_rows <= style.MOST_TICKS:
        for row, factor in product(range(n_rows), range(n_factors)):
            value = table[row, factor]
            text = f"{value:z.2f}" if 0.1 <= limit < 100 else f"{value:.3g}"
            color = "white" if abs(value) > 0.6 * limit else style.INK
            ax.text(factor, row, text, ha="center", va="center", fontsize="x-small", color=color)
    style.name_ticks(ax.xaxis, range(n_factors), [str(factor) for factor in range(n_factors)])
    style.name_ticks(ax.yaxis, range(n_rows), [subject.name(column) for column in chosen])
    is_own = bool(fit.model._components) and not has_continuous_state(fit.model)
    style.name_axes(ax, noun + f" of {fit.model._diagnosis.noun} {component}" * is_own, "")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.figure.colorbar(picture, ax=ax, label=quantity)
    return ax


def _usual_columns(components: DrawnComponents) -> list[int]:
    present = {part.kind for part in components.parts}
    kind = next(kind for kind in _QUANTITIES if kind in present)
    columns = components.columns(lambda part: _QUANTITIES.get(part.kind) == _QUANTITIES[kind])
    if kind != "share" or len(columns) <= style.MOST_TICKS:
        return columns
    likeliest = np.argsort(-components.centres(columns)[components.live], axis=1, kind="stable")
    each = np.clip(style.MOST_TICKS // len(likeliest), 1, 8)
    return [columns[index] for index in dict.fromkeys(likeliest[:, :each].ravel().tolist())]


def _ends(subject: Subject, summary: Any, columns: list[int]) -> list[DrawnComponents]:
    """The components with their parameters at the lower ends of their intervals, and at the upper."""
    if summary is None:
        return []
    fit = subject.fit._replace(model=without_posterior(subject.fit.model))
    params = subject.fit.mean_params() if subject.fit.model._objective.is_posterior else fit.params
    if not isinstance(summary, Summary) or jax.tree.map(np.shape, summary.lower) != jax.tree.map(
        np.shape, params
    ):
        raise TypeError("summary must be the result of lm.summary for this fit.")
    parts = [subject.components.place(column)[0] for column in columns]
    if not all(part.kind in ("binary", "category", "real") and part.are_independent for part in parts):
        raise ValueError(
            "intervals are drawn for probabilities and Gaussian centres only; leave summary out."
        )
    return [DrawnComponents(fit._replace(params=end)) for end in (summary.lower, summary.upper)]


def _profile(subject: Subject, column: int, versions: list[DrawnComponents]) -> tuple[list[str], np.ndarray]:
    """A column's ticks, and the (versions, k, ticks) values there."""
    components, name = subject.components, subject.name(column)
    part, i = components.place(column)
    if part.probs is not None:
        codes = np.flatnonzero(part.probs[:, i].any(0))
        codes = codes[1:] if len(codes) == 2 else codes
        values = np.stack([own.place(column)[0].probs[:, i, codes] for own in versions])
        return [f"{name} = {subject.category(column, code)}" for code in codes], values
    values = np.stack([own.centres([column]) for own in versions])
    if part.kind == "real":
        live = components.live
        shares = components.shares[live] / components.shares[live].sum()
        values = values - shares @ values[0, live]
        values = values / np.sqrt(shares @ (values[0, live, 0] ** 2 + components.scale(column, column)[live]))
    is_coded = part.kind == "binary" and subject.categories(column)
    return [f"{name} = {subject.category(column, 1)}" if is_coded else name], values


def _factor_table(
    components: DrawnComponents, columns: list[int], component: int, standardize: bool
) -> np.ndarray:
    """The factors of different parts of a product stand side by side."""
    blocks = []
    for part in components.parts:
        if shown := [(row, i) for row, (own, i) in enumerate(map(components.place, columns)) if own is part]:
            rows, places = map(list, zip(*shown, strict=True))
            spread = np.sqrt(variances(part.scales)[component, places, None]) if standardize else 1
            blocks.append(np.zeros((len(columns), part.scales.loadings.shape[2])))
            blocks[-1][rows] = part.scales.loadings[component, places] / spread
    return np.concatenate(blocks, 1)


def _checked_shape(shape: Any, n_pixels: int) -> tuple[int, int]:
    sides = (math.isqrt(n_pixels),) * 2 if shape is None else shape
    if np.shape(sides) == (2,):
        height, width = (checked_count(side, "a side of shape", 1, 2**31 - 1) for side in sides)
        if height * width == n_pixels:
            return height, width
    raise ValueError(
        f"the fit's {n_pixels:,} columns are not {'a square' if shape is None else f'{shape!r:.60} pixels'}; "
        "pass shape=(height, width), or use plot.profiles."
    )


def _about_zero(limit: float) -> dict[str, Any]:
    return {"cmap": style.DIVERGING, "vmin": -limit, "vmax": limit}
