"""Find rows that lie closer together than a fit expects. They may be a narrow component that it lacks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import representatives
from latentmix.models.kmeans.distances import product_doubt
from latentmix.models.starts.assignments import LARGEST_LEAD, Points
from latentmix.numerics.blocks import map_blocks, power_of_two_below
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.probability import first_minimum, one_hot

FEW_NEIGHBOURS, MANY_NEIGHBOURS = 5, 40
# Sorting the neighbours would be slow. So the rows are dealt into about this many groups for each
# neighbour wanted, and only the nearest row of each group is ranked.
_GROUPS_PER_NEIGHBOUR = 4
_BISECTIONS = 14
# In nats for each column. It keeps the densities from underflow.
_LOWEST_LOG_DENSITY = -20


def shortfalls(points: Points, scores: Float[Array, "rows"]) -> Float[Array, "rows"]:
    """How much worse each row is explained than the best one."""
    best = jnp.where(points.weights > 0, scores, -jnp.inf).max()
    return jnp.clip(best - scores, tiny(scores) ** 0.5, LARGEST_LEAD)


def crowding(
    points: Points,
    scores: Float[Array, "rows"],
    seeds: Int[Array, "m"],
    most_rows: int,
    neighbours: int = FEW_NEIGHBOURS,
) -> Float[Array, "m"]:
    """At each seed, the log of the rows' density over the fit's, up to a constant.

    The rows' density comes from the distance to the seed's neighbours. Of the fit's densities at the seed and
    at a neighbour the higher counts, or any row in a thin tail would seem crowded.
    """
    (d, n), dtype = points.x.shape, points.x.dtype
    groups = power_of_two_below(_GROUPS_PER_NEIGHBOUR * neighbours)
    # Times a squared distance, this is the 2/d-th power of the mass that the fit expects within it.
    mass_per_square = jnp.exp(2 * jnp.maximum(-shortfalls(points, scores) / d, _LOWEST_LOG_DENSITY))
    if n > most_rows:
        others = representatives(points.is_complete.astype(dtype), most_rows)
    else:
        others = jnp.arange(n + -n % groups)
    x, is_absent = points.x[:, others], (others >= n) | ~points.is_complete[others]
    norms, factors = jnp.where(is_absent, jnp.inf, (x * x).sum(0)), mass_per_square[others]

    def nearest_in_groups(own: Array) -> Array:
        at = points.x[:, own]
        sizes = norms[:, None] + (at * at).sum(0)[None]
        squares = jnp.maximum(sizes - 2 * einsum("dn,dm->nm", x, at), product_doubt(x) * sizes)
        scaled = squares * jnp.maximum(factors[:, None], mass_per_square[own][None])
        return scaled.reshape(-1, groups * len(own)).min(0).reshape(groups, -1)

    def without_nearest(_: Array, nearest: Array) -> Array:
        return jnp.where(one_hot(first_minimum(nearest)[0], groups, bool), jnp.inf, nearest)

    nearest = map_blocks(nearest_in_groups, seeds, len(others), axis=-1)
    masses = jax.lax.fori_loop(1, neighbours, without_nearest, nearest).min(0)
    return -d / 2 * jnp.log(jnp.maximum(masses, tiny(masses)))


def fewest_in_clump(points: Points) -> int:
    """About how many rows make a sound component."""
    return max(FEW_NEIGHBOURS, len(points.x) + 1)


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
