"""A sequence along time: its hidden states, and what is likely to follow it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from scipy import stats

from latentmix.analysis.arguments import checked_level
from latentmix.analysis.latents import has_continuous_state, per_step
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import Groups, in_units, lengths_or_groups
from latentmix.fitting.result.record import Fit
from latentmix.models.base.input import with_headers
from latentmix.numerics.precision import in_own_precision
from latentmix.plot import style
from latentmix.plot.components import DrawnComponents
from latentmix.plot.subject import Subject
from latentmix.plot.timeline import Clock, draw_series, stretches

_SIZE = 9.0, 3.6
# The share of the axes' height that shows the states' probabilities.
_STRIP = 0.12
_PALENESS, _MOST_DIVIDERS = 0.65, 100
_LEAST_HISTORY, _MOST_AHEAD = 100, 10_000
_MOST_HALVINGS, _TOLERANCE = 200, 1e-6


@in_own_precision
def states(
    fit: Fit,
    x: Any,
    column: Any = None,
    *,
    time: Any = None,
    level: float = 0.95,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a column along time, over its hidden states.

    For an HMM or a switching model, the background is the Viterbi path, and a strip below it stacks the
    probabilities. Any other state-space model shows the smoothed column without its noise, in a band.

    Args:
        fit: of an HMM or a state-space model.
        x: one sequence or several, which are drawn end to end.
        column: a name or a position; by default the first.
        time: an increasing number or date for each step; by default a pandas index, or the steps' count.
        level: the probability of a state-space model's band.
        lengths, groups, covariates: as for `fit`.
        ax: where to draw; by default a new figure.
    """
    lengths = lengths_or_groups(x, lengths, groups)
    subject, level = Subject("states", fit), checked_level(level)
    column, (matrix, options) = subject.column(column), subject.rows(x, lengths, covariates)
    if isinstance(lengths, Groups):
        matrix, covariates, time = in_units(
            lengths, (matrix, options["covariates"], time if time is None else np.asarray(time))
        )
        x = x if lengths.is_in_order else matrix
        options = {"lengths": lengths.lengths, "covariates": covariates}
    clock = Clock.of(time, x, len(matrix))
    firsts = np.cumsum([] if options["lengths"] is None else options["lengths"]).astype(int)[:-1]
    ax = style.axes(ax, _SIZE)
    line = draw_series(ax, subject, column, clock, matrix[:, column], firsts)
    if fit.model._components:
        path, components = np.asarray(fit._predicted(matrix, **options)), subject.components
        _draw_regimes(ax, components, clock, path, np.asarray(fit.posterior(matrix, **options), float))
        handles = [Patch(color=components.looks[j].color, label=components.label(j)) for j in components.live]
        style.legend(ax, handles, components.noun, **style.row_arguments(ax))
    else:
        line.set_color(style.GREY)
        mean, variance = (
            np.asarray(own, float)[:, column] for own in per_step(fit, "signals", matrix, options)
        )
        style.legend(ax, [line, *_draw_signal(ax, clock, mean, variance, level)])
    if len(firsts) <= _MOST_DIVIDERS:
        for edge in clock.edges[firsts]:
            ax.axvline(edge, color=style.INK, linewidth=0.6, linestyle=":")
    ax.set_xlim(clock.edges[0], clock.edges[-1])
    return ax


@in_own_precision
def forecast(
    fit: Fit,
    x: Any,
    steps: int,
    column: Any = None,
    *,
    levels: float | Sequence[float] = (0.5, 0.95),
    history: int | None = None,
    time: Any = None,
    covariates: Any = None,
    future_covariates: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the end of a sequence, then the mean of its next steps in central bands of probability.

    An HMM's bands are the exact quantiles of each step's mixture of states, so they can be lopsided, and
    those of counts are whole. A state-space model's are those of a Gaussian with the forecast's variance.
    The parameters count as known, except for a variational fit's emissions.

    Args:
        fit: of an HMM or a state-space model.
        x: one sequence.
        steps: how many to forecast. Their times go on at the mean spacing of the others.
        column: a name or a position; by default the first that can be drawn.
        levels: the probability of each band.
        history: how many of the last steps to show; by default five times `steps`, and at least 100.
        time, covariates, ax: as for `states`.
        future_covariates: a row for each of the `steps`, if the model has covariates.
    """
    subject, steps = Subject("forecast", fit), checked_count(steps, "steps", 1, _MOST_AHEAD)
    column, (matrix, options) = subject.column(column), subject.rows(x, None, covariates)
    if options["lengths"] is not None and len(options["lengths"]) > 1:
        raise ValueError(f"x has {len(options['lengths']):,} sequences; pass the one to continue.")
    widest_first = sorted(map(checked_level, np.ravel(levels)), reverse=True)
    history = max(_LEAST_HISTORY, 5 * steps) if history is None else history
    shown = slice(-checked_count(history, "history", 1, 2**31 - 1), None)
    clock = Clock.of(time, x, len(matrix))
    model = fit._sequential("forecast")
    future = None if future_covariates is None else fit._checked_covariates(future_covariates)
    ahead = with_headers(model, None)._brief_forecast(
        fit._scoring_params, matrix, steps, options["covariates"], future
    )

    tails = np.array([[(1 - level) / 2, (1 + level) / 2] for level in widest_first]).reshape(-1, 2, 1)
    if not has_continuous_state(model):
        probs, components = np.asarray(ahead, float), subject.components
        mean = probs @ components.centres([column])[:, 0]
        bands = _mixture_quantiles(components.marginal(column), probs, tails)
    else:
        mean, variance = (np.asarray(own, float)[:, column] for own in ahead)
        bands = stats.norm.ppf(tails, mean, np.sqrt(variance))

    ax, color = style.axes(ax, _SIZE), style.PALETTE[0]
    past = draw_series(ax, subject, column, clock._replace(times=clock.times[shown]), matrix[shown, column])
    times = clock.times[-1] + clock.spacing * np.arange(1, steps + 1)
    handles = [past, *ax.plot(times, mean, color=color, marker="o" if steps == 1 else "", label="forecast")]
    # One step has no width of its own.
    across = times if steps > 1 else times + clock.spacing * np.array([-0.4, 0.4])
    for index, (level, (low, high)) in enumerate(zip(widest_first, bands, strict=True)):
        shade = style.blended(color, 1 - 0.55 * (index + 1) / (len(bands) + 0.5))
        handles.append(ax.fill_between(across, low, high, color=shade, linewidth=0, label=_percent(level)))
    style.legend(ax, handles, **style.row_arguments(ax))
    return ax


def _mixture_quantiles(marginal: Any, probs: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """By bisection: a mixture's quantile lies among those of its components."""
    own, is_discrete = marginal.ppf(tails[..., None]), hasattr(marginal, "pmf")
    shape = *tails.shape[:2], len(probs)
    low, high = np.broadcast_to(own.min(-1) - is_discrete, shape), np.broadcast_to(own.max(-1), shape)
    narrowest = 1 if is_discrete else _TOLERANCE * (marginal.ppf(0.75) - marginal.ppf(0.25)).min()
    for _ in range(_MOST_HALVINGS):
        if (high - low <= narrowest).all():
            break
        middle = np.ceil((low + high) / 2) if is_discrete else (low + high) / 2
        is_enough = (marginal.cdf(middle[..., None]) * probs).sum(-1) >= tails
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return np.where(np.isnan(probs).any(1), np.nan, high)


def _draw_regimes(
    ax: Axes, components: DrawnComponents, clock: Clock, path: np.ndarray, probs: np.ndarray
) -> None:
    """A long series is drawn in stretches, each with the mean of its steps' colours and probabilities."""
    starts = stretches(len(path))
    sizes, edges = np.diff(starts, append=len(path))[:, None], clock.edges[[*starts, -1]]
    # Where there is no path, -1 takes the last entry.
    colors = np.array([style.blended(look.color, _PALENESS) for look in components.looks] + [(1.0, 1.0, 1.0)])
    shades = (np.add.reduceat(colors[path], starts) / sizes).clip(0, 1)
    low, high = ax.get_ylim()
    upright = ax.get_xaxis_transform()
    ax.pcolormesh(edges, [_STRIP, 1], shades[None], transform=upright, zorder=0, rasterized=True)

    shares = np.add.reduceat(np.nan_to_num(probs), starts) / sizes
    tops = _STRIP * np.vstack([shares, shares[-1:]]).cumsum(1)
    bottoms = np.column_stack([np.zeros(len(tops)), tops[:, :-1]])
    for j in components.live:
        color = components.looks[j].color
        ax.fill_between(edges, bottoms[:, j], tops[:, j], step="post", color=color, lw=0, transform=upright)
    # No tick of the column's may stand beside the strip.
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(low - (high - low) * _STRIP / (1 - _STRIP), high)
    ax.text(
        -0.008,
        _STRIP / 2,
        f"P({components.noun})",
        transform=ax.transAxes,
        ha="right",
        va="center",
        size="x-small",
    )


def _draw_signal(ax: Axes, clock: Clock, mean: np.ndarray, variance: np.ndarray, level: float) -> list[Any]:
    starts = stretches(len(clock.times))
    signal, variance = np.where(np.isfinite(variance), mean, np.nan)[starts], variance[starts]
    reach = stats.norm.ppf((1 + level) / 2) * np.sqrt(variance)
    times, color = clock.times[starts], style.PALETTE[0]
    band = ax.fill_between(times, signal - reach, signal + reach, color=color, alpha=0.25, linewidth=0)
    band.set_label(_percent(level))
    return [*ax.plot(times, signal, color=color, label="smoothed"), band]


def _percent(level: float) -> str:
    return f"{100 * level:g}%"
