"""Gaussian vectors as a mean plus a root times white noise, and the algebra of their small matrices.

The last axis runs over tracks or slots, along which the work is vectorised. An array may have length one
there, if all of them share it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import tiny
from latentmix.numerics.reducing import total

Matrices = Float[Array, "n m #tracks"]
Vectors = Float[Array, "n #tracks"]
Flags = Bool[Array, "n #tracks"]

InnerProduct = Callable[[Array, Vectors], tuple[Vectors, Any]]
"""From a pivot's number and its row, to the row that is used and the weight of each column."""


class Rooted(NamedTuple):
    """The vector mean + root @ noise."""

    mean: Vectors
    root: Matrices
    diffuse: Flags | None = None
    """Which entries of the noise have a flat distribution. The others are standard normal."""

    @classmethod
    def white(cls, n: int, dtype: Any) -> "Rooted":
        return cls(jnp.zeros((n, 1), dtype), identity(n, dtype))

    def at(self, noise: Vectors) -> Vectors:
        return self.mean + apply(self.root, noise)

    def of(self, noise: "Rooted") -> "Rooted":
        """The same vector, once its noise is known to be distributed so."""
        return Rooted(self.at(noise.mean), compose(self.root, noise.root), noise.diffuse)

    def compact(self) -> "Rooted":
        """The same distribution, with a square root that is triangular."""
        return Rooted(self.mean, triangular(self.root))

    def widened(self, means: int, roots: int) -> "Rooted":
        """With this many tracks in its mean, and in the rest."""
        root, diffuse = jax.tree.map(lambda leaf: with_tracks(leaf, roots), self[1:])
        return Rooted(with_tracks(self.mean, means), root, diffuse)


class Orthogonalised(NamedTuple):
    coordinates: Matrices
    """Of every row, along each unit vector. Those of the pivots are lower triangular."""
    remainder: Matrices
    """What is left of every row."""
    units: Matrices
    data_coordinates: Any
    data_remainder: Any


def apply(matrices: Matrices, vectors: Vectors) -> Vectors:
    return total(matrices * vectors[None], 1)


def compose(left: Matrices, right: Matrices) -> Matrices:
    return total(left[:, :, None] * right[None], 1)


def squared(root: Matrices) -> Matrices:
    """root @ root', exactly symmetric."""
    products = compose(root, root.swapaxes(0, 1))
    return (products + products.swapaxes(0, 1)) / 2


def identity(n: int, dtype: Any) -> Matrices:
    return jnp.eye(n, dtype=dtype)[:, :, None]


def with_tracks(array: Array, tracks: int) -> Array:
    return jnp.broadcast_to(array, (*array.shape[:-1], tracks))


def joined(parts: list[Array], axis: int = 0) -> Array:
    """`concatenate`, for parts that the tracks may share."""
    tracks = max(part.shape[-1] for part in parts)
    return jnp.concatenate([with_tracks(part, tracks) for part in parts], axis)


def where_tracks(condition: Bool[Array, "#tracks"], if_true: Any, if_false: Any) -> Any:
    """`where` over trees, track by track."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(b) - condition.ndim)), a, b)

    return jax.tree.map(choose, if_true, if_false)


def orthogonalised(
    rows: Matrices, n: int, data: Vectors | None = None, inner_product: InnerProduct | None = None
) -> Orthogonalised:
    """Every row in an orthonormal basis of the first n, which are the pivots.

    This is modified Gram-Schmidt, which vectorises along the tracks as a library's QR does not. `data` is one
    more row, which may differ between tracks that share the others.
    """
    if data is not None and data.shape[-1] == rows.shape[-1]:
        along, left, units, *_ = orthogonalised(joined([rows, data[None]]), n, None, inner_product)
        return Orthogonalised(along[:-1], left[:-1], units, along[-1], left[-1])
    index = jnp.arange(len(rows))[:, None, None]

    def sweep(carried: tuple[Matrices, Any], j: Array) -> tuple[Any, Any]:
        rows, data = carried
        pivot, weights = (rows[j], 1) if inner_product is None else inner_product(j, rows[j])
        squares = total(weights * pivot**2)
        is_null = squares < tiny(rows)
        unit = pivot * jax.lax.rsqrt(jnp.where(is_null, 1, squares))[None]
        dual = jnp.where(is_null[None], 0, weights * unit)
        along = apply(rows, dual)
        rows = jnp.where(index <= j, 0, rows - along[:, None] * unit[None])
        if data is None:
            return (rows, None), (along, unit, None)
        of_data = total(data * dual)
        return (rows, data - of_data[None] * unit), (along, unit, of_data)

    (left, data), (along, units, of_data) = jax.lax.scan(sweep, (rows, data), jnp.arange(n))
    return Orthogonalised(along.swapaxes(0, 1), left, units, of_data, data)


def triangular(root: Matrices) -> Matrices:
    """The lower triangular root of the same covariance, which may be singular."""
    return orthogonalised(root, len(root)).coordinates


def merged(shares: Float[Array, "k #tracks"], components: Rooted) -> Rooted:
    """The Gaussian with the mean and covariance of a mixture, whose components are on a leading axis."""
    means, roots, _ = components
    mean = means[0] + total(shares[:, None] * (means - means[:1]))
    columns = jnp.concatenate([(means - mean[None])[:, :, None], roots], 2) * safe_sqrt(shares)[:, None, None]
    return Rooted(mean, columns.swapaxes(0, 1).reshape(len(mean), -1, mean.shape[-1]))
