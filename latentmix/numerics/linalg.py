"""Products at full precision, and factorisations that do not fail."""

import re
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.compiling import compiled, on_cpu

_TINY_SIDE, _NARROW_SIDE = 6, 3
_LONGEST_PLAIN_SUM = 256
SUMMED_AT_ONCE = 1024
"""How many rows a product on a GPU adds one after another."""

Einsum = Callable[..., Array]


def einsum(subscripts: str, *operands: Array) -> Array:
    """Every product goes through here: the default on recent GPUs is TF32, with three digits."""
    is_narrow = subscripts == "ked,kdn->ken" and max(operands[0].shape[1:]) <= _NARROW_SIDE
    if (is_narrow or _are_tiny_matrices(subscripts, operands)) and on_cpu():
        return _as_sums(subscripts, *operands)
    if subscripts == "kdn,ken->kde" and max(side.shape[1] for side in operands) <= _NARROW_SIDE and on_cpu():
        # On a CPU, the scatter matrices of very few columns are also faster as plain sums.
        return inner(operands[0][:, :, None], operands[1][:, None], 3)
    product = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)
    return product(subscripts, *operands) if on_cpu() else einsum_in_pieces(product, subscripts, *operands)


def einsum_in_pieces(product: Einsum, subscripts: str, *operands: Array) -> Array:
    """A long sum over the operands' last axis, as a sum of short ones.

    A GPU may add all the terms of a product in sequence, which over 2^18 rows loses two of float32's digits.
    """
    *inputs, output = re.split(",|->", subscripts)
    letter, n = inputs[0][-1], operands[0].shape[-1]
    is_shared = all(
        own[-1] == letter and side.shape[-1] == n for own, side in zip(inputs, operands, strict=True)
    )
    if n <= 2 * SUMMED_AT_ONCE or letter in output or not is_shared:
        return product(subscripts, *operands)

    def in_pieces(side: Array) -> Array:
        padded = jnp.pad(side, [(0, 0)] * (side.ndim - 1) + [(0, -n % SUMMED_AT_ONCE)])
        return padded.reshape(*side.shape[:-1], -1, SUMMED_AT_ONCE)

    by_piece = ",".join(f"{own[:-1]}P{letter}" for own in inputs) + f"->P{output}"
    return product(by_piece, *map(in_pieces, operands)).sum(0)


def _are_tiny_matrices(subscripts: str, operands: tuple[Array, ...]) -> bool:
    """Whether this is one product of two for each component. XLA's CPU code makes a slow call for each."""
    is_stacked = re.fullmatch(r"k\w\w,k\w\w->k\w\w", subscripts) and len(set(subscripts) - set("k,->")) == 3
    return bool(is_stacked) and max(max(operand.shape[1:]) for operand in operands) <= _TINY_SIDE


@compiled("subscripts")
def _as_sums(subscripts: str, *operands: Array) -> Array:
    *inputs, output = re.split(",|->", subscripts)
    order = "".join(set(inputs[0]) - set(output)) + output

    def spread(letters: str, operand: Array) -> Array:
        absent = [place for place, letter in enumerate(order) if letter not in letters]
        return jnp.expand_dims(operand.transpose([letters.index(c) for c in order if c in letters]), absent)

    left, right = map(spread, inputs, operands)
    return reduce(jnp.add, jnp.unstack(left * right))


def inner(a: Array, b: Array, axis: int | tuple[int, ...], keepdims: bool = False) -> Array:
    """The sum of a * b, for arrays with a row axis.

    On a CPU, XLA fuses the two into a kernel that is ten times slower. The selection changes no
    value, but keeps them apart, which an optimization barrier does not.
    """
    products = a * b
    products = jnp.where(jnp.isnan(products), jnp.nan, products) if on_cpu() else products
    return products.sum(axis, keepdims=keepdims)


def observed_totals(
    by_column: Float[Array, "k d"], observed: Float[Array, "d rows"]
) -> Float[Array, "k rows"]:
    """The sum of each component's terms over each row's observed columns.

    A product adds its terms one by one, and thousands of like ones all round the same way. So it sums only
    their differences from the mean, and the count, which is exact.
    """
    if len(observed) <= _LONGEST_PLAIN_SUM:
        return einsum("kd,dn->kn", by_column, observed)
    means = jax.lax.stop_gradient(by_column).mean(1, keepdims=True)
    sums = einsum("kd,dn->kn", jnp.vstack([by_column - means, jnp.ones_like(by_column[:1])]), observed)
    return sums[:-1] + means * sums[-1:]


def epsilon(array: Array) -> float:
    """The spacing of the array's type at one."""
    return float(jnp.finfo(array.dtype).eps)


def tiny(array: Array) -> float:
    """The smallest normal number of the array's type."""
    return float(jnp.finfo(array.dtype).tiny)


def diagonal(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def diagonal_matrices(diagonals: Float[Array, "k d"]) -> Float[Array, "k d d"]:
    return jnp.where(jnp.eye(diagonals.shape[-1], dtype=bool)[None], diagonals[:, :, None], 0)


def cholesky(matrices: Float[Array, "k d d"], magnitudes: Float[Array, "k d"]) -> Float[Array, "k d d"]:
    """Lower factors of matrices that are positive definite up to rounding.

    `magnitudes` holds, for each diagonal entry, the size of the terms that were summed to get it.
    Where rounding has made a matrix indefinite, a ridge in proportion to them mends it.
    """
    ridge = diagonal_matrices(epsilon(matrices) ** 0.5 * magnitudes)
    both = jnp.stack([matrices, matrices + ridge])
    plain, mended = (
        _by_columns(both) if _is_tiny(both) else jax.lax.linalg.cholesky(both, symmetrize_input=False)
    )
    return jnp.where((plain[:, -1:, -1:] > 0), plain, mended)


def _is_tiny(matrices: Array) -> bool:
    """LAPACK takes matrices one call at a time, and importing it takes longer than a small fit."""
    return matrices.shape[-1] <= _TINY_SIDE and on_cpu()


@compiled()
def _by_columns(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Cholesky's method on all the matrices at once. A pivot that is not positive makes the last one NaN."""
    index = jnp.arange(matrices.shape[-1], dtype=jnp.int32)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        column = jax.lax.dynamic_index_in_dim(rest, j, -1, keepdims=False)
        pivot = jax.lax.dynamic_index_in_dim(column, j, -1)
        column = jnp.where(jnp.broadcast_to(index >= j, column.shape), column / jnp.sqrt(pivot), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    return jnp.moveaxis(jax.lax.scan(eliminate, matrices, index)[1], 0, -1)


@compiled()
def _by_substitution(factors: Float[Array, "k d d"], right: Float[Array, "k d d"]) -> Float[Array, "k d d"]:
    def solve_row(rest: Array, j: Array) -> tuple[Array, Array]:
        column = jax.lax.dynamic_index_in_dim(factors, j, 2)
        row = jax.lax.dynamic_index_in_dim(rest, j, 1) / jax.lax.dynamic_index_in_dim(column, j, 1)
        return rest - column * row, row[:, 0]

    return jnp.moveaxis(
        jax.lax.scan(solve_row, right, jnp.arange(factors.shape[1], dtype=jnp.int32))[1], 0, 1
    )


def semidefinite_roots(matrices: Float[Array, "k d d"]) -> Float[Array, "k d d"]:
    """Lower factors of matrices that may be singular. A pivot lost in rounding gives a column of zeros."""
    index, least = jnp.arange(matrices.shape[1]), 4 * epsilon(matrices) * diagonal(matrices)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        is_flat = rest[:, j, j] <= jnp.maximum(least[:, j], tiny(rest))
        scales = jnp.where(is_flat, 0, jax.lax.rsqrt(jnp.where(is_flat, 1, rest[:, j, j])))
        column = jnp.where(index[None] >= j, rest[:, j], 0) * scales[:, None]
        return rest - column[:, :, None] * column[:, None], column

    return jnp.moveaxis(jax.lax.scan(eliminate, (matrices + matrices.mT) / 2, index)[1], 0, 2)


def gram(roots: Float[Array, "k d m"]) -> Float[Array, "k d d"]:
    """roots @ roots', exactly symmetric."""
    products = einsum("kdf,kef->kde", roots, roots)
    return (products + products.mT) / 2


def invert_lower(factors: Float[Array, "k d d"]) -> Float[Array, "k d d"]:
    identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
    if _is_tiny(factors):
        return _by_substitution(factors, identity)
    return jax.lax.linalg.triangular_solve(factors, identity, left_side=True, lower=True)


def invert_each(
    matrices: Float[Array, "k d d rows"],
) -> tuple[Float[Array, "k d d rows"], Float[Array, "k rows"]]:
    """Inverses and log determinants of many small positive definite matrices, by Gauss-Jordan sweeps.

    This vectorises along the rows, where a library call would take the matrices one by one.
    """
    index = jnp.arange(matrices.shape[1])
    least = epsilon(matrices) * matrices[:, index, index]

    def sweep(swept: Array, j: Array) -> tuple[Array, Array]:
        pivot = jnp.maximum(swept[:, j, j], least[:, j])
        on_pivot = (index == j)[None, :, None]
        line = jnp.where(on_pivot, -1, swept[:, j])
        rest = jnp.where(on_pivot[:, None] | on_pivot[:, :, None], 0, swept)
        return rest - line[:, None] * (line / pivot[:, None])[:, :, None], jnp.log(pivot)

    swept, log_pivots = jax.lax.scan(sweep, matrices, index)
    return -swept, log_pivots.sum(0)


def unit_vectors(vectors: Array, axis: int = -1) -> Array:
    """A zero vector stays zero."""
    return vectors / jnp.sqrt(jnp.maximum((vectors**2).sum(axis, keepdims=True), tiny(vectors)))
