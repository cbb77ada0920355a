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
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import inverse_cdf

_CLEAR_OF_ROUNDING = 16
# Many seeds draw their candidates several at a time, so that one product over the rows serves them all.
_FEWEST_DRAWS, _MOST_AT_ONCE = 32, 16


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


Choice = Callable[[Float[Array, "seeds candidates d"], Float[Array, "rows"], Array], tuple[Array, Array]]
"""From the candidates for some seeds, the rows' distances to the seeds so far, and whether to take the best
candidate rather than the first: to the distances with those seeds added, and the seeds."""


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
    k, by_products = len(quantiles), repays_products(len(quantiles), rows.x)
    choose = (_by_products if by_products else _by_subtraction)(rows, shares)
    at_once = min(k // _FEWEST_DRAWS, _MOST_AT_ONCE) if by_products and greedy is True and not anchors else 0
    at_once = max(at_once, 1)

    def add_seeds(distances: Array, step: tuple[Array, Array, Anchors | None]) -> tuple[Array, Array]:
        is_first, step_quantiles, anchor = step
        by_distance = greedy & ~is_first
        masses = shares * jnp.where(by_distance[0], distances, jnp.sign(distances))
        candidates = rows.x[:, inverse_cdf(masses, step_quantiles.ravel())].T
        if anchor is not None:
            candidates = jnp.where(anchor.known, anchor.centers, candidates)
        return choose(candidates.reshape(at_once, -1, len(rows.x)), distances, by_distance)

    def in_steps(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -k % at_once)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, at_once, *leaf.shape[1:])

    # Anchors go first, so that the other seeds keep away from them.
    order = None if anchors is None else jnp.argsort(~anchors.known)
    anchors = anchors and take(anchors._replace(known=anchors.known[:, None]), order)
    steps = jax.tree.map(in_steps, (jnp.arange(k) == 0, quantiles, anchors))
    seeds = jax.lax.scan(add_seeds, jnp.full_like(shares, jnp.finfo(shares.dtype).max), steps)[1]
    seeds = seeds.reshape(-1, len(rows.x))[:k]
    return seeds if order is None else seeds[jnp.argsort(order)]


def _by_subtraction(rows: Rows, shares: Float[Array, "rows"]) -> Choice:
    """For one seed at a time."""

    def choose(candidates: Array, distances: Array, by_distance: Array) -> tuple[Array, Array]:
        to_candidates = rows.map(partial(squared_distances, candidates[0]), per_lane=candidates.size)
        outcomes = jnp.minimum(distances[None], to_candidates)
        best = jnp.where(by_distance[0], inner(outcomes, shares[None], 1).argmin(), 0)
        return outcomes[best], candidates[:, best]

    return choose


def _by_products(rows: Rows, shares: Float[Array, "rows"]) -> Choice:
    """Distances that rounding could hide are taken again by subtraction, for the chosen seed alone."""
    rows, shares = jax.lax.stop_gradient((rows, shares))
    origin = einsum("dn,n->d", rows.x, shares)
    z = rows.x - origin[:, None]
    norms = (z * z).sum(0)

    def add_best(distances: Array, step: tuple[Array, Array, Array, Array]) -> tuple[Array, Array]:
        candidates, own_norms, crossed, by_distance = step
        rough = norms[None] + own_norms[:, None] + crossed
        inertias = einsum("cn,n->c", jnp.minimum(distances[None], rough), shares)
        best = jnp.where(by_distance, inertias.argmin(), 0)
        sizes, frozen = norms + own_norms[best], jax.lax.stop_gradient(candidates[best][None])
        if not on_cpu():
            # A GPU subtracts in one kernel, and a loop over the doubtful rows would wait for the host.
            return jnp.minimum(distances, squared_distances(frozen, rows.x)[0]), candidates[best]
        rough = sizes + crossed[best]
        is_open = ~(rough > _CLEAR_OF_ROUNDING * product_doubt(z) * sizes)
        to_seed = settled(lambda x: squared_distances(frozen, x)[0], rows.x, rough, is_open)
        return jnp.minimum(distances, to_seed), candidates[best]

    def choose(candidates: Array, distances: Array, by_distance: Array) -> tuple[Array, Array]:
        shifted = jax.lax.stop_gradient(candidates) - origin[None, None]
        crossed = einsum("scd,dn->scn", -2 * shifted, z)
        return jax.lax.scan(add_best, distances, (candidates, (shifted**2).sum(2), crossed, by_distance))

    return choose
