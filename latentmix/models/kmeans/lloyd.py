"""The passes of Lloyd's algorithm, on bare arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.rows import Rows
from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import first_minimum, one_hot


class Residuals(NamedTuple):
    """Weighted sums of 1, r and |r|^2 by cluster, where r is a row minus its current centre."""

    counts: Float[Array, "k"]
    first: Float[Array, "k d"]
    squares: Float[Array, "k"]


def squared_distances(centers: Float[Array, "k d"], x: Float[Array, "d rows"]) -> Float[Array, "k rows"]:
    """By subtraction, so exact however far the rows are from the origin."""
    return ((x[None] - centers[:, :, None]) ** 2).sum(1)


def nearest(centers: Float[Array, "k d"], rows: Rows) -> Int[Array, "rows"]:
    return rows.map(lambda x: first_minimum(squared_distances(centers, x))[0], per_lane=centers.size)


def soft_residuals(centers: Float[Array, "k d"], block: Rows, resp: Float[Array, "k rows"]) -> Residuals:
    offsets = block.x[None] - centers[:, :, None]
    resp = resp * block.weights[None]
    weighted = resp[:, None] * offsets
    return Residuals(resp.sum(1), weighted.sum(2), inner(weighted, offsets, (1, 2)))


def exact_pass(centers: Float[Array, "k d"], rows: Rows) -> Residuals:
    def on_block(block: Rows) -> Residuals:
        labels, lowest = first_minimum(squared_distances(centers, block.x))
        members = one_hot(labels, len(centers), centers.dtype)
        return _sums(members * block.weights[None], block.x - einsum("kd,kn->dn", centers, members), lowest)

    return rows.sum(on_block, per_lane=centers.size)


def fast_pass(centers: Float[Array, "k d"], rows: Rows, origin: Float[Array, "d"]) -> Residuals:
    """Two matrix products, from |z - c|^2 = |z|^2 - 2 z.c + |c|^2 about `origin`."""
    k, d = centers.shape
    shifted = centers - origin[None]
    norms = (shifted**2).sum(1)

    def on_block(block: Rows) -> Residuals:
        z = block.x - origin[:, None]
        labels, _ = first_minimum(einsum("kd,dn->kn", -2 * shifted, z) + norms[:, None])
        return _sums(one_hot(labels, k, z.dtype) * block.weights[None], z, (z * z).sum(0))

    counts, linear, squares = rows.sum(on_block, per_lane=2 * k, shared=2 * d)
    first = linear - counts[:, None] * shifted
    return Residuals(counts, first, squares - (shifted * (linear + first)).sum(1))


def _sums(members: Float[Array, "k rows"], offsets: Float[Array, "d rows"], squares: Array) -> Residuals:
    # Products, since a scatter would add in a different order on each GPU run.
    counts, squares = einsum("kn,tn->tk", members, jnp.where(jnp.arange(2)[:, None] == 0, 1, squares[None]))
    return Residuals(counts, einsum("kn,dn->kd", members, offsets), squares)


def recentre(centers: Float[Array, "k d"], residuals: Residuals) -> Float[Array, "k d"]:
    """Each cluster's mean. An empty cluster stays where it is."""
    counts = residuals.counts[:, None]
    return centers + residuals.first / jnp.where(counts > 0, counts, 1)


def relocate(centers: Float[Array, "k d"], counts: Float[Array, "k"], rows: Rows) -> Float[Array, "k d"]:
    """Move each empty cluster onto the row that is farthest from every centre.

    A move takes that row's distance to zero and raises no other, so the inertia falls and Lloyd's
    algorithm still terminates. Where every row lies on a centre, nothing moves.
    """

    def move(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centers, empty, distances = state
        cluster, row = empty.argmax(), distances.argmax()
        helps = empty[cluster] & (distances[row] > 0)
        center = jnp.where(helps, rows.x[:, row], centers[cluster])
        distances = jnp.minimum(distances, squared_distances(center[None], rows.x)[0])
        return centers.at[cluster].set(center), empty.at[cluster].set(False) & helps, distances

    def move_all() -> Array:
        def to_occupied(x: Array) -> Array:
            return jnp.where(counts[:, None] > 0, squared_distances(centers, x), jnp.inf).min(0)

        distances = jnp.where(rows.weights > 0, rows.map(to_occupied, per_lane=centers.size), 0)
        return jax.lax.while_loop(lambda state: state[1].any(), move, (centers, counts == 0, distances))[0]

    return jax.lax.cond(any_lane((counts == 0).any()), move_all, lambda: centers)
