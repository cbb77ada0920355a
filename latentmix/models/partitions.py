"""Varied partitions of a sample, from which any model with components can start."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.data.rows import Rows
from latentmix.models.kmeans import lloyd
from latentmix.models.kmeans.seeding import Anchors, draw_seeds, n_candidates
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import one_hot, safe_counts

_KMEANS, _SPREAD_SEEDS, _RANDOM_SEEDS, _RANDOM_PARTITION = range(4)
# No kind is best on all data, so starts cycle through them.
_CYCLE = (_KMEANS, _SPREAD_SEEDS, _RANDOM_SEEDS, _RANDOM_PARTITION)
_LLOYD_STEPS = 10


def draw_partition(key: Array, index: Int[Array, ""], rows: Rows, k: int) -> Int[Array, "rows"]:
    """The labels of start number `index`. Rows of zero weight do not change those of the others."""
    kind = jnp.array(_CYCLE)[index % len(_CYCLE)]
    n_seed_draws = k * n_candidates(k)
    draws = jax.random.uniform(key, (n_seed_draws + len(rows.weights),), rows.x.dtype)
    greedy = (kind == _KMEANS) | (kind == _SPREAD_SEEDS)
    anchors = None if rows.labels is None else _class_means(rows, rows.labels, k)
    seeds = draw_seeds(draws[:n_seed_draws].reshape(k, -1), rows, greedy, anchors)

    def lloyd_step(_: Array, centers: Array) -> Array:
        return jnp.where(kind == _KMEANS, lloyd.recentre(centers, lloyd.exact_pass(centers, rows)), centers)

    centers = jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd_step, seeds)
    rank_among_present = jnp.cumsum(rows.weights > 0) - 1
    random_labels = (k * draws[n_seed_draws:][rank_among_present]).astype(jnp.int32)
    return jnp.where(
        kind == _RANDOM_PARTITION, jnp.minimum(random_labels, k - 1), lloyd.nearest(centers, rows)
    )


def _class_means(rows: Rows, labels: Int[Array, "rows"], k: int) -> Anchors:
    members = one_hot(labels, k, rows.x.dtype) * rows.weights[None]
    counts = members.sum(1)
    return Anchors(einsum("kn,dn->kd", members, rows.x) / safe_counts(counts)[:, None], counts > 0)
