"""Find the columns whose values are rounded to a step, such as counts, ratings and 0/1 flags.

A rounded value stands for an interval one step wide, so no density can know it more exactly than a
uniform one over that interval, whose variance is the step squared over 12.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns, sorted_sample
from latentmix.data.rows import Data, Rows
from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import epsilon, inner
from latentmix.numerics.probability import safe_counts

# In steps, how far a value may lie from a multiple of the step. It allows for thirds written as 0.333.
_TOLERANCE = 0.02
# A gap says how many steps it holds only while floating-point error blurs it by under this many.
_MOST_BLUR = 0.1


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


def no_rounding(columns: Columns) -> Rounding:
    return Rounding(jnp.zeros_like(columns.centre), jnp.zeros_like(columns.centre))


@jax.jit
def find_rounding(data: Data, columns: Columns) -> Rounding:
    """A sample proposes each column's step, and all the rows must bear it out."""
    data, frozen = jax.lax.stop_gradient((data, columns))
    steps, errors = _proposed_steps(sorted_sample(data)[0], frozen)
    step, variance = jax.lax.cond(
        any_lane((steps > 0).any()),
        lambda: _confirmed(data, frozen, steps, errors),
        lambda: no_rounding(frozen),
    )
    # This is one, but passes on any derivative of the column's scale.
    scale = columns.resolution / frozen.resolution
    return Rounding(step * scale, variance * scale**2)


def _proposed_steps(
    ordered: Float[Array, "columns rows"], columns: Columns
) -> tuple[Float[Array, "2 columns"], Float[Array, "2 columns"]]:
    """The smallest gap, and one for whole numbers, each with its relative error. Zero rules a step out."""
    gaps, smallest = jnp.diff(ordered, axis=1), columns.resolution[:, None]
    lengths = gaps / smallest
    counts = jnp.round(lengths)
    float_error = epsilon(gaps) * (jnp.abs(columns.centre) + 2 * columns.spread)
    blur = (1 + counts) * float_error[:, None] / smallest
    is_clear = (gaps > 0) & (blur < _MOST_BLUR)
    fits = ~(is_clear & (jnp.abs(lengths - counts) > _TOLERANCE + blur)).any(1)
    # In a continuous column the smallest gap is so small that most of the others are blurred.
    fits &= 2 * is_clear.sum(1) >= (gaps > 0).sum(1)
    span, n_steps = (jnp.where(is_clear, values, 0).sum(1) for values in (gaps, counts))
    # The errors of adjacent gaps cancel in their sum, so only those at the ends of a stretch remain.
    n_stretches = 1 + ((gaps > 0) & ~is_clear).sum(1).astype(gaps.dtype)
    error = 2 * n_stretches * float_error / jnp.where(span > 0, span, 1)
    step = jnp.where(fits, span / jnp.maximum(n_steps, 1), 0)
    is_whole = (ordered == jnp.round(ordered)).all(1) & (float_error < 1)
    # Where the cast merged values, any steps are its own.
    steps = jnp.where(
        (columns.constant | columns.merged)[None], 0, jnp.stack([step, is_whole.astype(step.dtype)])
    )
    return steps, jnp.stack([error, jnp.zeros_like(error)])


def _confirmed(
    data: Data, columns: Columns, steps: Float[Array, "2 columns"], errors: Float[Array, "2 columns"]
) -> Rounding:
    centre, spread = columns.centre[:, None], columns.spread[:, None]
    units, total = jnp.where(steps > 0, steps, 1)[:, :, None], data.outline.weights.sum()

    def sums(block: Rows) -> tuple[Array, list[Array]]:
        values = block.filled(centre)
        places = (values - centre)[None] / units
        blur = errors[:, :, None] * jnp.abs(places) + 2 * epsilon(values) * jnp.abs(values)[None] / units
        is_off = (jnp.abs(places - jnp.round(places)) > _TOLERANCE + blur) & (block.weights > 0)[None, None]
        deviations, shares = (values - centre) / spread, (block.weights / total)[None]
        moments = [inner(power, shares, 1) for power in (block.observed, deviations, deviations**2)]
        return is_off.any(2).astype(values.dtype), moments

    n_off, (observed, first, second) = data.sum(sums, per_lane=0, shared=6 * len(centre))
    step = jnp.where(n_off == 0, steps, 0).max(0)
    own_variance = columns.spread**2 * (second - first**2 / safe_counts(observed)) / safe_counts(observed)
    return Rounding(step, jnp.clip(own_variance, 0, step**2 / 12))
