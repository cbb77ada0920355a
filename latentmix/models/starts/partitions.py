"""Varied partitions of a sample, from which any model with components can start."""

from typing import Any

import jax
import jax.numpy as jnp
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
