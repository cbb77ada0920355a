"""The passes of Lloyd's algorithm, on bare arrays."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.data.layout.sparse import Sparse, rows_at, squared_lengths, sums_by_label, weighted_sums
from latentmix.models.kmeans.distances import nearest, repays_products, squared_distances
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import power_of_two_below
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.devices.layouts import by_column, by_row
from latentmix.numerics.devices.segments import in_pieces, segment_sums
from latentmix.numerics.linalg import Einsum, einsum, inner
from latentmix.numerics.probability import first_minimum, one_hot
from latentmix.numerics.reducing import apart, foldable, lowest_row

_WRITTEN_OUT = 64
# With fewer clusters, a scatter-add stalls on repeated writes to the same sums, and a matrix product is
# cheap.
_FEWEST_TO_SCATTER = 12
# On a GPU, a product with the members of fewer clusters costs less than sorting the rows.
_FEWEST_TO_SORT = 128
_SHORTEST_PIECE, _LONGEST_PIECE = 8, 64


class Residuals(NamedTuple):
    """Weighted sums of 1, r and |r|^2 by cluster, where r is a row minus its current centre."""

    counts: Float[Array, "k"]
    first: Float[Array, "k d"]
    squares: Float[Array, "k"]


def labels_of(centers: Float[Array, "k d"], rows: Rows) -> Int[Array, "rows"]:
    labelling, floats_per_row = nearest(centers)
    return rows.map(labelling, per_lane=floats_per_row)


def soft_residuals(centers: Float[Array, "k d"], block: Rows, resp: Float[Array, "k rows"]) -> Residuals:
    resp = resp * block.weights[None]
    if block.is_sparse:
        squares = einsum("kn,n->k", resp, squared_lengths(block.x))
        return _about(centers, Residuals(resp.sum(1), weighted_sums(resp, block.x), squares))
    offsets = block.x[None] - centers[:, :, None]
    weighted = resp[:, None] * offsets
    return Residuals(resp.sum(1), weighted.sum(2), inner(weighted, offsets, (1, 2)))


def hard_residuals(centers: Float[Array, "k d"], block: Rows, labels: Int[Array, "rows"]) -> Residuals:
    """The label k, which no centre has, makes the sums NaN."""
    if isinstance(block.x, Sparse):
        counts, _, squares = cluster_sums(
            labels, len(centers), squared_lengths(block.x)[None] ** 0.5, block.weights
        )
        linear = sums_by_label(labels, len(centers), block.weights, block.x)
        return _about(centers, Residuals(counts, linear, squares))
    k, own = len(centers), centers.at[labels].get(mode="fill", fill_value=jnp.nan)
    return cluster_sums(jnp.minimum(labels, k - 1), k, _offsets(block.x, own.T, k), block.weights)


def exact_pass(centers: Float[Array, "k d"], rows: Rows) -> Residuals:
    def by_subtraction(block: Rows) -> Residuals:
        labels, lowest = first_minimum(squared_distances(centers, block.x))
        members = one_hot(labels, len(centers), centers.dtype)
        offsets = block.x - einsum("kd,kn->dn", centers, members)
        return _multiplied_sums(members * block.weights[None], offsets, lowest)

    if not (rows.is_sparse or repays_products(len(centers), rows.x)):
        return rows.sum(by_subtraction, per_lane=centers.size)
    labelling, floats_per_row = nearest(centers)
    return rows.sum(lambda block: hard_residuals(centers, block, labelling(block.x)), per_lane=floats_per_row)


def fast_pass(
    centers: Float[Array, "k d"], rows: Rows, origin: Float[Array, "d"], product: Einsum
) -> Residuals:
    """By a matrix product, from |z - c|^2 = |z|^2 - 2 z.c + |c|^2 about `origin`."""
    k, d = centers.shape
    shifted = centers - origin[None]
    spare = foldable(k) - k if on_cpu() else 0
    slopes = jnp.pad(-2 * shifted, [(0, spare), (0, 0)])
    norms = jnp.pad((shifted**2).sum(1), (0, spare), constant_values=jnp.inf)

    def on_block(block: Rows) -> Residuals:
        z = _offsets(block.x, origin[:, None], k)
        products = product("kd,dn->kn", slopes, z)
        labels = (
            apart(lowest_row, products, norms) if on_cpu() else first_minimum(products + norms[:, None])[0]
        )
        return cluster_sums(labels, k, z, block.weights)

    return _about(shifted, rows.sum(on_block, per_lane=k, shared=2 * d, is_light=True))


def _about(centers: Float[Array, "k d"], about_origin: Residuals) -> Residuals:
    counts, linear, squares = about_origin
    first = linear - counts[:, None] * centers
    return Residuals(counts, first, squares - (centers * (linear + first)).sum(1))


def cluster_sums(labels: Int[Array, "rows"], k: int, z: Float[Array, "d rows"], weights: Array) -> Residuals:
    if on_cpu() and k >= _FEWEST_TO_SCATTER:
        return _scattered_sums(labels, k, z, weights)
    if _sorts(k):
        return _sorted_sums(labels, k, z, weights)
    return _multiplied_sums(one_hot(labels, k, z.dtype) * weights[None], z, (z * z).sum(0))


def _sorts(k: int) -> bool:
    return k >= _FEWEST_TO_SORT and not on_cpu()


def _offsets(x: Float[Array, "d rows"], origins: Float[Array, "d #rows"], k: int) -> Float[Array, "d rows"]:
    return by_row(by_column(x) - origins) if _sorts(k) else x - origins


def _multiplied_sums(members: Float[Array, "k rows"], z: Float[Array, "d rows"], squares: Array) -> Residuals:
    if not on_cpu():
        # As one product, so that the members are read once.
        terms = jnp.concatenate([z, jnp.ones_like(z[:1]), squares[None]])
        return _as_residuals(einsum("kn,tn->kt", members, terms))
    counts, squares = einsum("kn,tn->tk", members, jnp.where(jnp.arange(2)[:, None] == 0, 1, squares[None]))
    return Residuals(counts, einsum("kn,dn->kd", members, z), squares)


def _as_residuals(sums: Float[Array, "k d+2"]) -> Residuals:
    return Residuals(sums[:, -2], sums[:, :-2], sums[:, -1])


def _sorted_sums(labels: Int[Array, "rows"], k: int, z: Float[Array, "d rows"], weights: Array) -> Residuals:
    """Rows are sorted by label and summed in short pieces, so that a product has only those to add."""
    length = min(power_of_two_below(len(labels) // (2 * k)), _LONGEST_PIECE)
    if length < _SHORTEST_PIECE:
        terms = jnp.concatenate([z, jnp.ones_like(z[:1]), (z * z).sum(0, keepdims=True)])
        return _as_residuals(segment_sums((terms * weights[None]).T, labels, k))
    pieces = in_pieces(jnp.minimum(labels, k - 1), k, length)
    cells, shares = z.T[pieces.rows], jnp.where(pieces.is_row, weights[pieces.rows], 0)[:, :, None]
    # The barrier keeps both sums in one read of the rows.
    first, squares = jax.lax.optimization_barrier(((shares * cells).sum(1), (shares * cells**2).sum(1)))
    sums = first, shares.sum(1), squares.sum(1, keepdims=True)
    return _as_residuals(einsum("kp,pt->kt", one_hot(pieces.labels, k, z.dtype), jnp.hstack(sums)))


def _scattered_sums(
    labels: Int[Array, "rows"], k: int, z: Float[Array, "d rows"], weights: Array
) -> Residuals:
    """The work does not grow with k, and a CPU adds in a fixed order."""

    def terms(z: Array, weights: Array) -> tuple[Array, ...]:
        return weights, (z * weights[None]).T, _squared_lengths(z) * weights

    def by_cluster(values: Array) -> Array:
        return jnp.zeros((k, *values.shape[1:]), z.dtype).at[labels].add(values, mode="promise_in_bounds")

    return Residuals(*map(by_cluster, apart(terms, z, weights)))


def _squared_lengths(z: Float[Array, "d rows"]) -> Float[Array, "rows"]:
    """A short sum that is written out runs along the rows, in vector registers."""
    return reduce(jnp.add, jnp.unstack(z * z)) if len(z) <= _WRITTEN_OUT else (z * z).sum(0)


def recentre(centers: Float[Array, "k d"], residuals: Residuals) -> Float[Array, "k d"]:
    """Each cluster's mean. An empty cluster stays where it is."""
    counts = residuals.counts[:, None]
    return centers + residuals.first / jnp.where(counts > 0, counts, 1)


def relocate(centers: Float[Array, "k d"], counts: Float[Array, "k"], rows: Rows) -> Float[Array, "k d"]:
    """Move each empty cluster onto the row that is farthest from every centre.

    A move takes that row's distance to zero and raises no other, so the inertia falls and Lloyd's
    algorithm still terminates. Where every row lies on a centre, nothing moves.
    """

    def move(x: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        targets, empty, distances = state
        cluster, row = empty.argmax(), distances.argmax()
        helps = empty[cluster] & (distances[row] > 0)
        targets = targets.at[cluster].set(jnp.where(helps, row.astype(jnp.int32), targets[cluster]))
        distances = jnp.minimum(distances, squared_distances(rows_at(x, row[None]).T, x)[0])
        return targets, empty.at[cluster].set(False) & helps, distances

    def move_all() -> Array:
        # The loop only chooses rows, so that it need not be differentiated.
        old, sample = jax.lax.stop_gradient((centers, rows))

        per_row = len(centers) if rows.is_sparse else centers.size

        def to_occupied(x: Array) -> Array:
            return jnp.where(counts[:, None] > 0, squared_distances(old, x), jnp.inf).min(0)

        distances = jnp.where(sample.weights > 0, sample.map(to_occupied, per_lane=per_row), 0)
        start = jnp.full(len(centers), -1, jnp.int32), counts == 0, distances
        targets = jax.lax.while_loop(lambda state: state[1].any(), partial(move, sample.x), start)[0]
        return jnp.where(targets[:, None] < 0, centers, rows_at(rows.x, targets).T)

    return jax.lax.cond(any_lane((counts == 0).any()), move_all, lambda: centers)
