"""Find rows that lie closer together than a fit expects. They may be a narrow component that it lacks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import representatives
from latentmix.models.kmeans.distances import product_doubt
from latentmix.models.starts.assignments import WIDEST_MARGIN, Points
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.probability import first_minimum, one_hot

# The nearest row of each group stands for a sorted list of neighbours. The first is the seed itself.
_GROUPS, _NEIGHBOURS = 16, 5
_BISECTIONS = 14
# In nats for each column. It keeps the densities from underflow.
_LOWEST_LOG_DENSITY = -20


def shortfalls(points: Points, scores: Float[Array, "rows"]) -> Float[Array, "rows"]:
    """How much worse each row is explained than the best one."""
    best = jnp.where(points.weights > 0, scores, -jnp.inf).max()
    return jnp.clip(best - scores, tiny(scores) ** 0.5, WIDEST_MARGIN)


def crowding(
    points: Points, scores: Float[Array, "rows"], seeds: Int[Array, "m"], most_rows: int
) -> Float[Array, "m"]:
    """At each seed, the log of the rows' density over the fit's, up to a constant.

    The rows' density comes from the distance to the seed's neighbours. Of the fit's densities at the seed and
    at a neighbour the higher counts, or any row in a thin tail would seem crowded.
    """
    (d, n), dtype = points.x.shape, points.x.dtype
    per_length = jnp.exp(2 * jnp.maximum(-shortfalls(points, scores) / d, _LOWEST_LOG_DENSITY))
    if n > most_rows:
        others = representatives(points.is_complete.astype(dtype), most_rows)
    else:
        others = jnp.arange(n + -n % _GROUPS)
    x, is_absent = points.x[:, others], (others >= n) | ~points.is_complete[others]
    norms, factors = jnp.where(is_absent, jnp.inf, (x * x).sum(0)), per_length[others]

    def nearest_in_groups(own: Array) -> Array:
        at = points.x[:, own]
        sizes = norms[:, None] + (at * at).sum(0)[None]
        squares = jnp.maximum(sizes - 2 * einsum("dn,dm->nm", x, at), product_doubt(x) * sizes)
        scaled = squares * jnp.maximum(factors[:, None], per_length[own][None])
        return scaled.reshape(-1, _GROUPS * len(own)).min(0).reshape(_GROUPS, -1)

    def without_nearest(_: Array, nearest: Array) -> Array:
        return jnp.where(one_hot(first_minimum(nearest)[0], _GROUPS, bool), jnp.inf, nearest)

    nearest = map_blocks(nearest_in_groups, seeds, len(others), axis=-1)
    reach = jax.lax.fori_loop(1, _NEIGHBOURS, without_nearest, nearest).min(0)
    return -d / 2 * jnp.log(jnp.maximum(reach, tiny(reach)))


def fewest_in_clump(points: Points) -> int:
    """About how many rows make a sound component."""
    return max(_NEIGHBOURS, len(points.x) + 1)


def around(points: Points, seed: Int[Array, ""], size: Array | float) -> Bool[Array, "rows"]:
    """The `size` complete rows nearest the seed, with any that tie. A bisection costs less than a sort."""
    squares = ((points.x - points.x[:, seed][:, None]) ** 2).sum(0)
    logs = jnp.log(jnp.maximum(squares, tiny(squares)))

    def halved(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        is_enough = (points.is_complete & (logs <= middle)).sum().astype(logs.dtype) >= size
        return jnp.where(is_enough, bounds[0], middle), jnp.where(is_enough, middle, bounds[1])

    bounds = logs.min(), jnp.where(points.is_complete, logs, -jnp.inf).max()
    return points.is_complete & (logs <= jax.lax.fori_loop(0, _BISECTIONS, halved, bounds)[1])
