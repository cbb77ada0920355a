"""Starts for data with far more parameters than rows.

There each row has so shaped its own component that EM never moves it, and distances are mostly noise.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.sparse import Cells, dense, products, weighted_sums
from latentmix.numerics.devices.factorisations import qr
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.probability import first_minimum, one_hot, safe_counts

MOST_COORDINATES = 2**10
"""With more, starts are drawn among the leading principal components."""

_FOLDS, _TURNS = 3, 3
# The true parameters would score a row about halfway between a fit that saw it and one that did not.
_OPTIMISM_RESTORED = 0.6
_POWERS, _FEWEST_AXES, _MOST_AXES = 3, 32, 128


def cross_validated(
    key: Array,
    labels: Int[Array, "rows"],
    weights: Float[Array, "rows"],
    scores_of: Callable[[Array, Array], Float[Array, "k rows"]],
) -> Int[Array, "rows"]:
    """Relabel each row by components that were fitted without it.

    `scores_of` fits a partition under given weights. Held out, a small component scores worse than a large
    one by its noise alone, and would lose all its rows. So each gets back some of its own optimism.
    """
    ranks = jnp.cumsum(weights > 0, dtype=jnp.int32) - 1

    def turn(number: Array, labels: Array) -> Array:
        draws = jax.random.uniform(jax.random.fold_in(key, number), labels.shape, weights.dtype)
        folds = jnp.minimum((_FOLDS * draws[ranks]).astype(jnp.int32), _FOLDS - 1)
        scores = jax.lax.map(
            lambda fold: scores_of(labels, jnp.where(folds == fold, 0, weights)),
            jnp.arange(_FOLDS, dtype=jnp.int32),
        )
        held_out, seen = (
            jnp.take_along_axis(scores, fold[None, None], 0)[0] for fold in (folds, (folds + 1) % _FOLDS)
        )
        optimism = jnp.take_along_axis(seen - held_out, labels[None], 0)[0]
        optimism = jnp.where(jnp.isfinite(optimism), jnp.maximum(optimism, 0), 0)
        members = one_hot(labels, len(seen), weights.dtype) * weights[None]
        typical = einsum("kn,n->k", members, optimism) / safe_counts(members.sum(1))
        restored = typical[:, None] * (optimism / jnp.maximum(typical[labels], tiny(typical)))[None]
        best, lowest = first_minimum(-held_out - _OPTIMISM_RESTORED * restored)
        return jnp.where(jnp.isfinite(lowest), best, labels)

    return jax.lax.fori_loop(0, _TURNS, turn, labels)


def principal_scores(x: Cells, weights: Float[Array, "rows"], k: int) -> Float[Array, "axes rows"]:
    """The rows along the axes in which they vary most, by subspace iteration. Clusters lie apart in those."""
    shares = weights / weights.sum()
    n_axes = min(max(2 * k, _FEWEST_AXES), _MOST_AXES)

    def scores_along(axes: Array) -> Array:
        scores = products(axes, x)
        return scores - einsum("an,n->a", scores, shares)[:, None]

    def power(_: Array, axes: Array) -> Array:
        return qr(weighted_sums(scores_along(axes) * shares[None], x).T[None])[0][0].T

    first = jax.random.normal(jax.random.key(0), (n_axes, len(x)), weights.dtype) / len(x) ** 0.5
    return scores_along(jax.lax.fori_loop(0, _POWERS, power, first))


def start_coordinates(x: Cells, weights: Float[Array, "rows"], k: int) -> Float[Array, "d rows"]:
    """Dense, and not too many."""
    return dense(x) if len(x) <= MOST_COORDINATES else principal_scores(x, weights, k)
