"""Find the columns whose values are rounded to a step, such as counts, ratings and 0/1 flags.

A rounded value stands for an interval one step wide, so no density can know it more exactly than a
uniform one over that interval, whose variance is the step squared over 12.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns, sorted_sample
from latentmix.data.layout.rows import Data, Rows
from latentmix.numerics.batching import any_lane
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import epsilon, inner
from latentmix.numerics.probability import safe_counts

# How far a value may lie from a grid point, as a share of the grid's spacing. It allows for thirds written as
# 0.333.
_TOLERANCE = 0.02
# A gap between two values is used to count grid steps only if its floating-point error is under this many
# steps.
_MOST_BLUR = 0.1
# Shares of a column's cells that may lie off its grid: all on one value, as imputed ones do, or anywhere.
_MOST_IMPUTED, _MOST_STRAY = 0.25, 0.01
# How far the share of all cells that lie off the grid may exceed that share in the sample.
_SAMPLING_ERROR = 0.05


class Rounding(NamedTuple):
    """Both fields are zero for a column that is continuous or constant."""

    step: Float[Array, "columns"]
    variance: Float[Array, "columns"]
    """The least variance in a component: the lesser of step**2 / 12 and the column's own variance."""

    def only_if(self, condition: Bool[Array, "*columns"] | bool) -> "Rounding":
        return Rounding(*(jnp.where(condition, field, 0) for field in self))

    def least_scatter(self, means: Float[Array, "k columns"], columns: Columns) -> Float[Array, "k columns"]:
        """The least variance of rounded values with these means, which is that of two neighbours."""
        step = self.step[None]
        upper_share = (means - columns.centre[None]) / jnp.where(step > 0, step, 1) % 1
        return upper_share * (1 - upper_share) * step**2


class _Grids(NamedTuple):
    """Grids on which each column's values may lie."""

    steps: Float[Array, "grids columns"]
    """Zero rules a grid out."""
    errors: Float[Array, "grids columns"]
    """Of the steps, relative to them."""
    origins: Float[Array, "grids columns"]
    most_off: Float[Array, "grids columns"]
    """The share of the cells that may lie elsewhere."""


def no_rounding(columns: Columns) -> Rounding:
    return Rounding(jnp.zeros_like(columns.centre), jnp.zeros_like(columns.centre))


@compiled()
def find_rounding(data: Data, columns: Columns) -> Rounding:
    """A sample proposes each column's step, and all the rows must bear it out."""
    data, frozen = jax.lax.stop_gradient((data, columns))
    ordered, n_observed = sorted_sample(data)
    grids = jax.tree.map(
        lambda *parts: jnp.concatenate(parts),
        _whole_grids(ordered, frozen),
        _grids_with_exceptions(ordered, n_observed, frozen),
    )
    # Where the cast merged distinct values, any grid comes from the cast and not from the data.
    grids = grids._replace(steps=jnp.where((frozen.constant | frozen.merged)[None], 0, grids.steps))
    step, variance = jax.lax.cond(
        any_lane((grids.steps > 0).any()),
        lambda: _confirmed(data, frozen, grids),
        lambda: no_rounding(frozen),
    )
    # This ratio equals one, but carries the derivative of the column's scale into the result.
    scale = columns.resolution / frozen.resolution
    return Rounding(step * scale, variance * scale**2)


def _whole_grids(ordered: Float[Array, "columns rows"], columns: Columns) -> _Grids:
    """Grids that hold every value of the sample: that of the smallest gap, and the whole numbers."""
    gaps, smallest = jnp.diff(ordered, axis=1), columns.resolution[:, None]
    lengths = gaps / smallest
    counts = jnp.round(lengths)
    float_error = epsilon(gaps) * (jnp.abs(columns.centre) + 2 * columns.spread)
    blur = (1 + counts) * float_error[:, None] / smallest
    is_clear = (gaps > 0) & (blur < _MOST_BLUR)
    fits = ~(is_clear & (jnp.abs(lengths - counts) > _TOLERANCE + blur)).any(1)
    # In a continuous column, the smallest spacing is so small that floating-point error hides whether most
    # other spacings are multiples of it.
    fits &= 2 * is_clear.sum(1) >= (gaps > 0).sum(1)
    span, n_steps = (jnp.where(is_clear, values, 0).sum(1) for values in (gaps, counts))
    # The errors of adjacent gaps cancel in their sum, so only those at the ends of a stretch remain.
    n_stretches = 1 + ((gaps > 0) & ~is_clear).sum(1).astype(gaps.dtype)
    error = 2 * n_stretches * float_error / jnp.where(span > 0, span, 1)
    step = jnp.where(fits, span / jnp.maximum(n_steps, 1), 0)
    is_whole = (ordered == jnp.round(ordered)).all(1) & (float_error < 1)
    steps, zeros = jnp.stack([step, is_whole.astype(step.dtype)]), jnp.zeros_like(error)
    return _Grids(steps, jnp.stack([error, zeros]), jnp.stack([columns.centre] * 2), jnp.zeros_like(steps))


def _grids_with_exceptions(
    ordered: Float[Array, "columns rows"], n_observed: Int[Array, "columns 1"], columns: Columns
) -> _Grids:
    """Grids that hold all but a few cells: that of the two commonest values, and the whole numbers."""
    places = jnp.arange(ordered.shape[1], dtype=n_observed.dtype)[None]
    is_observed, is_first = places < n_observed, jnp.diff(ordered, axis=1, prepend=-jnp.inf) > 0
    copies = jnp.where(is_observed, places + 1 - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1), 0)

    def commonest(copies: Array) -> Array:
        return jnp.take_along_axis(ordered, copies.argmax(1, keepdims=True), axis=1)

    def share(cells: Array) -> Array:
        return (cells & is_observed).sum(1).astype(ordered.dtype) / n_observed[:, 0].astype(ordered.dtype)

    def proposed(origin: Array, step: Array) -> _Grids:
        steps_away = (ordered - origin) / jnp.where(step > 0, step, 1)
        error = 4 * epsilon(ordered) * (jnp.abs(origin) + step) / jnp.where(step > 0, step, 1)
        blur = error * (1 + jnp.abs(steps_away))
        is_off = is_observed & ((jnp.abs(steps_away - jnp.round(steps_away)) > blur) | (blur > _MOST_BLUR))
        are_tied = jnp.where(is_off, ordered, jnp.inf).min(1) == jnp.where(is_off, ordered, -jnp.inf).max(1)
        fits = share(is_off) < jnp.where(are_tied, _MOST_IMPUTED, _MOST_STRAY)
        # A column that stays at one point of a grid, as a very narrow one does, says nothing of the step.
        fits &= share(~is_off & (jnp.abs(ordered - mode) > step / 2)) > _MOST_STRAY
        # Neighbouring floats at one point of the grid are a narrow cluster at a large offset.
        gaps = jnp.diff(ordered, axis=1)
        fits &= ~(~is_off[:, 1:] & ~is_off[:, :-1] & (gaps > 0) & (gaps < step / 2)).any(1)
        most_off = share(is_off) + _SAMPLING_ERROR
        return _Grids(jnp.where(fits, step[:, 0], 0), error[:, 0], origin[:, 0], most_off)

    mode = commonest(copies)
    gap = jnp.abs(commonest(jnp.where(ordered == mode, 0, copies)) - mode)
    grids = proposed(mode, gap), proposed(jnp.round(mode), jnp.ones_like(gap))
    return jax.tree.map(lambda *fields: jnp.stack(fields), *grids)


def _confirmed(data: Data, columns: Columns, grids: _Grids) -> Rounding:
    centre, spread = columns.centre[:, None], columns.spread[:, None]
    units, total = jnp.where(grids.steps > 0, grids.steps, 1)[:, :, None], data.outline.weights.sum()

    def sums(block: Rows) -> tuple[Array, list[Array]]:
        values = block.filled(centre)
        places = (values[None] - grids.origins[:, :, None]) / units
        blur = (
            grids.errors[:, :, None] * jnp.abs(places) + 2 * epsilon(values) * jnp.abs(values)[None] / units
        )
        is_off = (jnp.abs(places - jnp.round(places)) > _TOLERANCE + blur) & ~block.missing[None]
        deviations, shares = (values - centre) / spread, (block.weights / total)[None]
        moments = [inner(power, shares, 1) for power in (block.observed, deviations, deviations**2)]
        return jnp.where(is_off, shares[None], 0).sum(2), moments

    off, (observed, first, second) = data.sum(sums, per_lane=0, shared=10 * len(centre))
    steps = jnp.where(off <= grids.most_off * observed[None], grids.steps, 0)
    # A grid that fits every cell is preferred. One that allows exceptions would mistake the rarest of three
    # distinct counts for an imputed value.
    whole = jnp.where(grids.most_off == 0, steps, 0).max(0)
    step = jnp.where(whole > 0, whole, steps.max(0))
    own_variance = columns.spread**2 * (second - first**2 / safe_counts(observed)) / safe_counts(observed)
    return Rounding(step, jnp.clip(own_variance, 0, step**2 / 12))
