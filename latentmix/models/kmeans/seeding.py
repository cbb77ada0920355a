"""Greedy k-means++ (Arthur and Vassilvitskii, 2007)."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.rows import Rows
from latentmix.models.kmeans.lloyd import squared_distances
from latentmix.numerics.batching import take
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import inverse_cdf


def n_candidates(k: int) -> int:
    return 2 + int(math.log(k))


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

    def add_seed(distances: Array, step: tuple[Array, Array, Anchors | None]) -> tuple[Array, Array]:
        is_first, step_quantiles, anchor = step
        by_distance = greedy & ~is_first
        masses = shares * jnp.where(by_distance, distances, jnp.sign(distances))
        candidates = rows.x[:, inverse_cdf(masses, step_quantiles)].T
        if anchor is not None:
            candidates = jnp.where(anchor.known, anchor.centers[None], candidates)
        to_candidates = rows.map(partial(squared_distances, candidates), per_lane=candidates.size)
        outcomes = jnp.minimum(distances[None], to_candidates)
        best = jnp.where(by_distance, inner(outcomes, shares[None], 1).argmin(), 0)
        return outcomes[best], candidates[best]

    # Anchors go first, so that the other seeds keep away from them.
    order = None if anchors is None else jnp.argsort(~anchors.known)
    steps = jnp.arange(len(quantiles)) == 0, quantiles, take(anchors, order)
    seeds = jax.lax.scan(add_seed, jnp.full_like(shares, jnp.finfo(shares.dtype).max), steps)[1]
    return seeds if order is None else seeds[jnp.argsort(order)]
