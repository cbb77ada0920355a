"""Greedy k-means++ (Arthur and Vassilvitskii, 2007)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.models.kmeans.distances import product_doubt, repays_products, settled, squared_distances
from latentmix.numerics.batching import take
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import inverse_cdf

_CLEAR_OF_ROUNDING = 16


def n_candidates(k: int) -> int:
    return 2 + int(math.log(k))


def seeding_quantiles(
    draws: Float[Array, "n"], k: int, n_used: Any
) -> tuple[Float[Array, "k candidates"], Any]:
    """From the first of these uniform draws, and how many that took.

    A padded model gets those that it would get unpadded, with its last candidate repeated.
    """
    each = jnp.asarray(np.array([n_candidates(size) for size in range(1, k + 1)], np.int32))[n_used - 1]
    places = jnp.minimum(np.arange(n_candidates(k), dtype=np.int32), each - 1)
    return draws[np.arange(k, dtype=np.int32)[:, None] * each + places[None]], n_used * each


Choice = Callable[[Float[Array, "candidates d"], Float[Array, "rows"], Array], tuple[Array, Array]]
"""From candidates, the rows' distances to the seeds so far, and whether to take the best candidate rather
than the first: to the distances with that one added, and the candidate."""


class Anchors(NamedTuple):
    """Seeds that are settled beforehand, for some of the components."""

    centers: Float[Array, "k d"]
    known: Bool[Array, "k"]


def draw_seeds(
    quantiles: Float[Array, "k candidates"],
    rows: Rows,
    greedy: Bool[Array, ""] | bool = True,
    anchors: Anchors | None = None,
) -> Float[Array, "k d"]:
    """Choose k rows as centres, from uniform random numbers.

    Each step draws candidates in proportion to weight times squared distance from the centres so
    far, and keeps the one that lowers the inertia most. Without `greedy`, it keeps the first
    candidate, drawn by weight alone among the rows that are not yet centres.
    """
    shares = rows.weights / rows.weights.sum()
    choose = (_by_products if repays_products(len(quantiles), rows.x) else _by_subtraction)(rows, shares)

    def add_seed(distances: Array, step: tuple[Array, Array, Anchors | None]) -> tuple[Array, Array]:
        is_first, step_quantiles, anchor = step
        by_distance = greedy & ~is_first
        masses = shares * jnp.where(by_distance, distances, jnp.sign(distances))
        candidates = rows.x[:, inverse_cdf(masses, step_quantiles)].T
        if anchor is not None:
            candidates = jnp.where(anchor.known, anchor.centers[None], candidates)
        return choose(candidates, distances, by_distance)

    # Anchors go first, so that the other seeds keep away from them.
    order = None if anchors is None else jnp.argsort(~anchors.known)
    steps = jnp.arange(len(quantiles)) == 0, quantiles, take(anchors, order)
    seeds = jax.lax.scan(add_seed, jnp.full_like(shares, jnp.finfo(shares.dtype).max), steps)[1]
    return seeds if order is None else seeds[jnp.argsort(order)]


def _by_subtraction(rows: Rows, shares: Float[Array, "rows"]) -> Choice:
    def choose(candidates: Array, distances: Array, by_distance: Array) -> tuple[Array, Array]:
        to_candidates = rows.map(partial(squared_distances, candidates), per_lane=candidates.size)
        outcomes = jnp.minimum(distances[None], to_candidates)
        best = jnp.where(by_distance, inner(outcomes, shares[None], 1).argmin(), 0)
        return outcomes[best], candidates[best]

    return choose


def _by_products(rows: Rows, shares: Float[Array, "rows"]) -> Choice:
    """Distances that rounding could hide are taken again by subtraction, for the chosen seed alone."""
    rows, shares = jax.lax.stop_gradient((rows, shares))
    origin = einsum("dn,n->d", rows.x, shares)
    z = rows.x - origin[:, None]
    norms = (z * z).sum(0)

    def choose(candidates: Array, distances: Array, by_distance: Array) -> tuple[Array, Array]:
        shifted = jax.lax.stop_gradient(candidates) - origin[None]
        sizes = norms[None] + (shifted**2).sum(1, keepdims=True)
        rough = sizes - 2 * einsum("cd,dn->cn", shifted, z)
        inertias = einsum("cn,n->c", jnp.minimum(distances[None], rough), shares)
        seed, rough, sizes = take((candidates, rough, sizes), jnp.where(by_distance, inertias.argmin(), 0))
        is_open = ~(rough > _CLEAR_OF_ROUNDING * product_doubt(z) * sizes)
        frozen = jax.lax.stop_gradient(seed[None])
        to_seed = settled(lambda x: squared_distances(frozen, x)[0], rows.x, rough, is_open)
        return jnp.minimum(distances, to_seed), seed

    return choose
