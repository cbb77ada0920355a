"""Try a user's statistics and M-step on a few rows, to learn whether the statistics add up."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.numerics.linalg import epsilon

# A mean, or a sum without its weights, is off by far more than this share. Rounding is off by far less.
_TOLERANCE = 0.05
# An M-step depends on its parameters if taking it again moves them by this share of the first move.
_SECOND_MOVE = 0.01
_ROUNDING_EPSILONS = 1000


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
    """Both they and the M-step depend on the parameters, so those of different steps may not add up."""

    def nan_unless_additive(self, statistics: Any) -> Any:
        """A traced fit cannot raise, so it gets NaN."""
        return jax.tree.map(lambda leaf: jnp.where(self.over_rows, jnp.nan, leaf), statistics)


def find_faults(
    name: str,
    statistics: Callable[[Any, Rows], Any],
    m_step: Callable[[Any, Any], Any],
    params: Any,
    rows: Rows,
) -> Faults:
    """Both functions take parameters first."""
    rows = rows._replace(weights=jnp.ones_like(rows.weights))
    return Faults(
        _fail_over_rows(name, partial(statistics, params), rows),
        _fail_over_steps(statistics, m_step, params, rows),
    )


def _fail_over_rows(name: str, statistics: Callable[[Rows], Any], rows: Rows) -> Bool[Array, ""]:
    """Compare the statistics of all the rows with the sum over single ones, whose weight is halved."""

    def of_row(row: Rows) -> Any:
        return statistics(jax.tree.map(lambda leaf: leaf[..., None], row))

    def differs(whole: Array, halves: Array) -> Array:
        if halves.shape[1:] != whole.shape:
            raise ValueError(
                f"the statistics of {name} change shape with the number of rows, so they do not add up; "
                "sum them over the rows."
            )
        sizes = 2 * abs(halves).sum(0) + abs(whole)
        limit = _TOLERANCE * sizes + epsilon(sizes) ** 0.5 * sizes.max(initial=0)
        return (jnp.isfinite(whole) & ~(abs(2 * halves.sum(0) - whole) <= limit)).any()

    return _anywhere(differs, statistics(rows), jax.vmap(of_row, -1)(rows._replace(weights=rows.weights / 2)))


def _fail_over_steps(
    statistics: Callable[[Any, Rows], Any], m_step: Callable[[Any, Any], Any], params: Any, rows: Rows
) -> Bool[Array, ""]:
    # The rows are weighted toward high values, so that the M-step moves the parameters.
    heights = jnp.argsort(jnp.argsort(jnp.nan_to_num(rows.x), axis=1), axis=1).sum(0)
    rows = rows._replace(weights=jnp.where(2 * heights > heights.min() + heights.max(), 1, rows.weights / 10))
    first = statistics(params, rows)
    once = m_step(params, first)

    def moves_again(start: Array, once: Array, twice: Array) -> Array:
        rounding = _ROUNDING_EPSILONS * epsilon(once) * abs(once).max(initial=0)
        return (abs(twice - once) > _SECOND_MOVE * abs(once - start) + rounding).any()

    def differs(before: Array, after: Array) -> Array:
        return (abs(after - before) > _ROUNDING_EPSILONS * epsilon(after) * abs(after)).any()

    return _anywhere(moves_again, params, once, m_step(once, first)) & _anywhere(
        differs, first, statistics(once, rows)
    )


def as_floats(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def _anywhere(test: Callable[..., Array], *trees: Any) -> Bool[Array, ""]:
    return jnp.array([False, *jax.tree.leaves(jax.tree.map(test, *trees))]).any()
