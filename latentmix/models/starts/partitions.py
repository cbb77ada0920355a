"""Varied partitions of a sample, from which any model with components can start."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from latentmix.data.layout.rows import GOLDEN_RATIO, Rows
from latentmix.models.kmeans import lloyd
from latentmix.models.kmeans.seeding import Anchors, draw_seeds, n_candidates, seeding_quantiles
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import one_hot, safe_counts

_KMEANS, _SPREAD_SEEDS, _RANDOM_SEEDS, _RANDOM_PARTITION = range(4)
# No kind is best on all data, so starts cycle through them.
_CYCLE = (_KMEANS, _SPREAD_SEEDS, _RANDOM_SEEDS, _RANDOM_PARTITION)
N_KINDS = len(_CYCLE)
_LLOYD_STEPS = 10
# Starts take for noise the rows whose squared distance is over these multiples of the mean one, in turn.
_NOISE_DISTANCES = 2.0, 0.5, 4.0, 1.0


def varied_size(index: Int[Array, ""], k: Any) -> Int[Array, ""]:
    """How many parts start number `index` gets: k in every other cycle, else from 2 to k on a log scale."""
    place = index.astype(jnp.float32) * GOLDEN_RATIO % 1
    fewer = jnp.minimum(jnp.round(2 * (jnp.float32(k) / 2) ** place).astype(jnp.int32), k)
    return jnp.where(index // N_KINDS % 2 == 0, k, fewer)


@compiled("k")
def draw_partition(
    key: Array, index: Int[Array, ""], rows: Rows, k: int, n_used: Any, size: Any
) -> Int[Array, "rows"]:
    """The labels of start number `index`, all under `size`, which may be traced.

    Neither rows of zero weight, nor padding from `n_used` components to k, change any label.
    """
    kind = jnp.array(_CYCLE)[index % N_KINDS]
    draws = jax.random.uniform(key, (k * n_candidates(k) + len(rows.weights),), rows.x.dtype)
    quantiles, n_seed_draws = seeding_quantiles(draws, k, n_used)
    greedy = (kind == _KMEANS) | (kind == _SPREAD_SEEDS)
    anchors = None if rows.labels is None else class_means(rows, rows.labels, k)
    seeds = draw_seeds(quantiles, rows, greedy, anchors)

    def in_use(centers: Array) -> Array:
        """Ties go to the first centre, so a copy of it gets no rows."""
        return jnp.where(jnp.arange(k, dtype=jnp.int32)[:, None] < size, centers, centers[:1])

    def lloyd_step(_: Array, centers: Array) -> Array:
        moved = lloyd.recentre(centers, lloyd.exact_pass(centers, rows))
        return in_use(jnp.where(kind == _KMEANS, moved, centers))

    centers = jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd_step, in_use(seeds))
    rank_among_present = jnp.cumsum(rows.weights > 0, dtype=jnp.int32) - 1
    places = jnp.asarray(size, draws.dtype) * draws[n_seed_draws + rank_among_present]
    random_labels = jnp.minimum(places.astype(jnp.int32), size - 1)
    return jnp.where(kind == _RANDOM_PARTITION, random_labels, lloyd.labels_of(centers, rows))


def class_means(rows: Rows, labels: Int[Array, "rows"], k: int) -> Anchors:
    members = one_hot(labels, k, rows.x.dtype) * rows.weights[None]
    counts = members.sum(1)
    return Anchors(einsum("kn,dn->kd", members, rows.x) / safe_counts(counts)[:, None], counts > 0)


def partition_with_noise(
    key: Array, index: Int[Array, ""], rows: Rows, is_flat: np.ndarray
) -> Int[Array, "rows"]:
    """Labels that give the flat components the rows farthest from the centres of the others."""
    located, flat = (jnp.asarray(np.flatnonzero(flags), jnp.int32) for flags in (~is_flat, is_flat))
    labels = draw_partition(key, index, rows, len(located), len(located), len(located))
    squares = ((rows.x - class_means(rows, labels, len(located)).centers[labels].T) ** 2).sum(0)
    mean = (rows.weights * squares).sum() / rows.weights.sum()
    limit = mean * jnp.array(_NOISE_DISTANCES, squares.dtype)[index // N_KINDS % len(_NOISE_DISTANCES)]
    is_far = squares >= jnp.minimum(limit, jnp.where(rows.weights > 0, squares, 0).max())
    return jnp.where(is_far, flat[jnp.arange(len(labels), dtype=jnp.int32) % len(flat)], located[labels])
