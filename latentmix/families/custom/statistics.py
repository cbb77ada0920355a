"""Try a user's statistics and M-step on a few rows, to learn whether the statistics add up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.numerics.linalg import epsilon

# A mean, or a sum without its weights, is off by far more than this share. Rounding is off by far less.
_TOLERANCE = 0.05
# An M-step has repeated itself if it goes this share of the same way again.
_REPEATED = 0.9
_CLEAR_STEP_EPSILONS = 1000


class Counts(NamedTuple):
    """The statistics of a user's class that has no M-step."""

    counts: Float[Array, "k"]


class Sums(NamedTuple):
    """Those of one that has."""

    counts: Float[Array, "k"]
    own: Any


class Faults(NamedTuple):
    """They are arrays, as compiled code finds them. The host puts them into words."""

    over_rows: Bool[Array, ""]
    """The statistics of two blocks of rows do not add up to those of both."""
    over_steps: Bool[Array, ""]
    """They are relative to the parameters of their E-step, so those of different steps do not add up."""

    def voiding(self, statistics: Any) -> Any:
        """A traced fit cannot raise, so it gets NaN."""
        return jax.tree.map(lambda leaf: jnp.where(self.over_rows, jnp.nan, leaf), statistics)


def find_faults(
    name: str, statistics: Callable[[Rows], Any], m_step: Callable[[Any, Any], Any], params: Any, rows: Rows
) -> Faults:
    """`statistics` are taken at `params`, and `m_step` takes parameters and statistics."""
    cut, ones = len(rows.weights) // 3, jnp.ones_like(rows.weights)
    doubled, halved, whole = (
        statistics(rows._replace(weights=weight * ones).take(part))
        for weight, part in ((2, slice(cut)), (0.5, slice(cut, None)), (1, slice(None)))
    )
    if [*map(jnp.shape, jax.tree.leaves(doubled))] != [*map(jnp.shape, jax.tree.leaves(whole))]:
        raise ValueError(
            f"the statistics of {name} change shape with the number of rows, so they do not add up; "
            "sum them over the rows."
        )

    def differs(doubled: Array, halved: Array, whole: Array) -> Array:
        sizes = abs(doubled) / 2 + 2 * abs(halved) + abs(whole)
        noise = epsilon(sizes) ** 0.5 * sizes.max(initial=0)
        return (abs(doubled / 2 + 2 * halved - whole) > _TOLERANCE * sizes + noise).any()

    def repeats(start: Array, once: Array, twice: Array) -> Array:
        step = once - start
        is_clear = abs(step) > _CLEAR_STEP_EPSILONS * epsilon(step) * abs(start)
        return (is_clear & ((twice - once) * step > _REPEATED * step**2)).any()

    once = m_step(params, halved)
    return Faults(
        _anywhere(differs, doubled, halved, whole), _anywhere(repeats, params, once, m_step(once, halved))
    )


def as_floats(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def _anywhere(test: Callable[..., Array], *trees: Any) -> Bool[Array, ""]:
    return jnp.array([False, *jax.tree.leaves(jax.tree.map(test, *trees))]).any()
