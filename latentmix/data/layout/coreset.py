"""A bounded, weighted sample that stands for all the rows when starts are drawn."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, representatives
from latentmix.numerics.linalg import einsum, tiny

_PIVOTS = 32
# The cap on a row's expected draws. With two, the row spans a whole stratum, so it is sure to be drawn.
_MOST_DRAWS = 2
_CAPPING_ROUNDS = 8


def coreset(
    rows: Rows, centre: Float[Array, "columns"], scales: Float[Array, "columns"], count: int, k: int
) -> Rows:
    """Draw `count` rows by importance, and weight them to make up for it (Bachem and others, 2018).

    Half go by weight, and half by squared distance from a few typical rows: a start that had not seen
    a small, distant cluster could not find it. Each of the k known classes gets some draws too.
    """
    if len(rows.weights) <= count:
        return rows
    if rows.is_sparse:
        # Among so many columns, all rows are about as far from the pivots.
        return rows.take(representatives(rows.weights, count))._replace(
            weights=jnp.full(count, rows.weights.sum() / count)
        )

    def standardised(x: Array) -> Array:
        return (rows._replace(x=x).filled(centre[:, None]) - centre[:, None]) / scales[:, None]

    pivots = standardised(rows.x[:, representatives(rows.weights, _PIVOTS)])

    def to_nearest_pivot(x: Array) -> Array:
        z = standardised(x)
        cross = (pivots**2).sum(0)[:, None] - 2 * einsum("dp,dn->pn", pivots, z)
        return jnp.maximum(cross.min(0) + (z**2).sum(0), 0)

    shares = rows.weights / rows.weights.sum()
    distances = rows.map(to_nearest_pivot, per_lane=_PIVOTS + len(centre))
    draws = count / 2 * shares + _capped(shares * distances, count / 2)
    if rows.labels is not None:
        class_sizes = jnp.bincount(rows.labels + 1, length=k + 1)[rows.labels + 1].astype(shares.dtype)
        draws = draws + _capped(jnp.where(rows.labels >= 0, 1 / class_sizes, 0), count / 8)
    draws = jnp.where(rows.weights > 0, draws, 0)
    drawn = representatives(draws, count)
    return rows.take(drawn)._replace(weights=rows.weights[drawn] / draws[drawn] * (draws.sum() / count))


def _capped(masses: Float[Array, "rows"], total: float) -> Float[Array, "rows"]:
    """Share out `total` draws by mass. What a gross outlier does not need goes to the other rows."""

    def raise_rate(_: Array, rate: Array) -> Array:
        capped = rate * masses >= _MOST_DRAWS
        left = total - _MOST_DRAWS * capped.sum().astype(masses.dtype)
        return jnp.maximum(rate, left / jnp.maximum(jnp.where(capped, 0, masses).sum(), tiny(masses) ** 0.5))

    rate = jax.lax.fori_loop(0, _CAPPING_ROUNDS, raise_rate, jnp.zeros((), masses.dtype))
    return jnp.minimum(rate * masses, _MOST_DRAWS)
