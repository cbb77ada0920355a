"""QR and SVD of many matrices at once.

On a GPU, JAX calls cuSOLVER for one matrix after another to get QR's Q, or the SVD of a matrix with a side
over 32. Its Cholesky, LU, triangular solves and symmetric eigenvectors take a batch in one call.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.batching import any_lane
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import diagonal, einsum, epsilon, gram, unit_vectors

_LONGEST_BATCHED_SIDE = 32
_MOST_SWEEPS, _ORTHOGONAL_EPSILONS = 16, 8


def qr(matrices: Float[Array, "k m d"]) -> tuple[Float[Array, "k m d"], Float[Array, "k d d"]]:
    """For m of at least d."""
    return _library_qr(matrices) if on_cpu() else _householder_qr(matrices)


def triangularise(roots: Float[Array, "k d m"]) -> Float[Array, "k d d"]:
    """The lower factors of roots @ roots', without forming that product."""
    lower = qr(roots.mT)[1].mT
    return jnp.where(diagonal(lower)[:, None] < 0, -lower, lower)


@jax.custom_jvp
def _library_qr(matrices: Array) -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(matrices)
    return q, r


@_library_qr.defjvp
def _qr_tangents(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # JAX's own rule leaves the precision of its products to the device.
    with jax.default_matmul_precision("highest"):
        return jax.jvp(lambda matrices: tuple(jnp.linalg.qr(matrices)), primals, tangents)


@compiled()
def _householder_qr(matrices: Float[Array, "k m d"]) -> tuple[Array, Array]:
    """A column at a time, of all the matrices together."""
    _, m, d = matrices.shape
    rows = jnp.arange(m, dtype=jnp.int32)[None]

    def reflected(columns: Float[Array, "k d m"], normals: Float[Array, "k m"]) -> Array:
        return columns - 2 * (columns * normals[:, None]).sum(2, keepdims=True) * normals[:, None]

    def eliminate(columns: Array, j: Array) -> tuple[Array, Array]:
        column = jnp.where(rows >= j, jax.lax.dynamic_index_in_dim(columns, j, 1, keepdims=False), 0)
        length = safe_sqrt((column**2).sum(1, keepdims=True))
        normals = unit_vectors(column + jnp.where(rows == j, jnp.where(column < 0, -length, length), 0))
        return reflected(columns, normals), normals

    columns, normals = jax.lax.scan(eliminate, matrices.mT, jnp.arange(d, dtype=jnp.int32))
    identities = jnp.broadcast_to(jnp.eye(d, m, dtype=matrices.dtype), columns.shape)
    q, _ = jax.lax.scan(lambda q, own: (reflected(q, own), None), identities, normals, reverse=True)
    return q.mT, jnp.triu(columns[:, :, :d].mT)


def principal_axes(roots: Float[Array, "k d m"]) -> Float[Array, "k d d"]:
    """Each row is a left singular vector, from the largest value down. For m of at least d."""
    if on_cpu() or roots.shape[2] <= _LONGEST_BATCHED_SIDE:
        return jnp.linalg.svd(roots, full_matrices=False)[0].mT
    return _jacobi_axes(roots)


@jax.custom_jvp
@compiled()
def _jacobi_axes(roots: Float[Array, "k d m"]) -> Float[Array, "k d d"]:
    """The eigenvectors of roots @ roots' lose the narrow axes. Rotations mend them (Hestenes, 1958)."""
    d = roots.shape[1]
    own, tolerance = jnp.arange(d, dtype=jnp.int32), _ORTHOGONAL_EPSILONS * epsilon(roots)

    def is_unsettled(state: tuple[Array, Array, Array]) -> Array:
        sweeps, _, turned = state
        products = gram(turned)
        lengths = jnp.sqrt(diagonal(products))
        is_skew = jnp.abs(jnp.triu(products, 1)) > tolerance * lengths[:, None] * lengths[:, :, None]
        return any_lane((sweeps < _MOST_SWEEPS) & is_skew.any())

    def rotate(state: tuple[Array, Array], total: Array) -> tuple[Any, None]:
        """Make the rows orthogonal in every pair whose numbers add up to `total`, modulo d."""
        turned, other = state[1], (total - own) % d
        squares, crossed = (turned**2).sum(2), (turned * turned[:, other]).sum(2)
        gaps = squares - squares[:, other]
        angles = jnp.arctan2(2 * jnp.where(gaps < 0, -crossed, crossed), jnp.abs(gaps)) / 2
        angles = jnp.select([(own < other)[None], (own > other)[None]], [angles, -angles[:, other]])[
            :, :, None
        ]
        return tuple(jnp.cos(angles) * rows + jnp.sin(angles) * rows[:, other] for rows in state), None

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return state[0] + 1, *jax.lax.scan(rotate, state[1:], own)[0]

    axes = jnp.linalg.eigh(gram(roots))[1].mT
    start = jnp.int32(0), axes, einsum("ked,kdm->kem", axes, roots)
    _, axes, turned = jax.lax.while_loop(is_unsettled, sweep, start)
    return jnp.take_along_axis(axes, jnp.argsort(-(turned**2).sum(2))[:, :, None], 1)


@_jacobi_axes.defjvp
def _axes_tangents(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    axes = _jacobi_axes(*primals)
    turned, moved = (einsum("ked,kdm->kem", axes, roots) for roots in (*primals, *tangents))
    squares, crossed = (turned**2).sum(2), einsum("kdm,kem->kde", moved, turned)
    gaps = squares[:, :, None] - squares[:, None]
    turns = jnp.where(gaps == 0, 0, (crossed + crossed.mT) / jnp.where(gaps == 0, 1, gaps))
    return axes, einsum("kde,kef->kdf", turns, axes)
