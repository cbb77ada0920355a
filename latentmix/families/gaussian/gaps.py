"""Missing cells under a dense covariance.

A missing cell leaves the whitened row free along that column of the whitener. With Q an orthonormal
basis of those columns, the row's conditional mean is what remains once Q is projected out, and its
conditional covariance is Q Q'. So a row pays for its own gaps, not for a factorisation, and the
condition number is never squared.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import einsum, inner

Basis = Float[Array, "gaps #k d rows"]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def project(
    gaps: int,
    whiteners: Float[Array, "#k d d"],
    factors: Float[Array, "#k d d"],
    white: Float[Array, "k d rows"],
    missing: Bool[Array, "d rows"],
) -> tuple[Float[Array, "k d rows"], Float[Array, "#k rows"], Basis]:
    """The whitened conditional means, the log volume that the free columns span, and Q.

    This is modified Gram-Schmidt, for as many turns as any row has gaps. Q is zero past a row's own.
    """
    ranks = jnp.where(missing, jnp.cumsum(missing, 0, dtype=jnp.int32) - 1, -1)
    most = ranks.max()

    def add_column(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        turn, white, log_volumes, basis = state
        column = einsum("ked,dn->ken", whiteners, (ranks == turn).astype(white.dtype))
        column = jax.lax.fori_loop(0, turn, lambda i, column: _without(basis[i], column), column)
        squares = (column**2).sum(1)
        squares = jnp.where(squares == 0, 1, squares)
        unit = column * jax.lax.rsqrt(squares)[:, None]
        basis = jax.lax.dynamic_update_index_in_dim(basis, unit, turn, 0)
        return turn + 1, _without(unit, white), log_volumes + 0.5 * jnp.log(squares), basis

    basis = jnp.zeros((gaps, len(whiteners), *missing.shape), white.dtype)
    start = jnp.int32(0), white, basis[0, :, 0], basis
    return jax.lax.while_loop(lambda state: any_lane(state[0] <= most), add_column, start)[1:]


@project.defjvp
def _project_tangents(gaps: int, primals: Any, tangents: Any) -> Any:
    """In closed form, as a loop of unknown length has no reverse derivative. Only Q Q' is followed."""
    (_, factors, white, _), (d_whiteners, _, d_white, _) = primals, tangents
    outputs = project(gaps, *primals)
    basis = outputs[2]

    def through(left: Array, right: Array, vectors: Array) -> Array:
        return einsum("gken,gkn->ken", left, einsum("gken,ken->gkn", right, vectors))

    moved = einsum("kef,gkfn->gken", einsum("ked,kdf->kef", d_whiteners, factors), basis)
    d_basis = moved - einsum("hken,ghkn->gken", basis, einsum("hken,gken->ghkn", basis, moved))
    d_projection = (
        through(basis, basis, d_white) + through(d_basis, basis, white) + through(basis, d_basis, white)
    )
    return outputs, (d_white - d_projection, (basis * moved).sum((0, 2)), d_basis)


@jax.custom_jvp
def conditional_scatter(
    basis: Basis, resp: Float[Array, "#k rows"], missing: Bool[Array, "d rows"]
) -> Float[Array, "#k d d"]:
    """The weighted sum of Q Q' over the rows."""
    most, (_, k, d, _) = missing.sum(0, dtype=jnp.int32).max(), basis.shape

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, total = state
        return turn + 1, total + einsum("kdn,ken->kde", resp[:, None] * basis[turn], basis[turn])

    start = jnp.int32(0), jnp.zeros((k, d, d), resp.dtype)
    return jax.lax.while_loop(lambda state: any_lane(state[0] < most), add, start)[1]


@conditional_scatter.defjvp
def _conditional_scatter_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Over all of Q at once, as it is zero past the turns that the loop takes."""
    (basis, resp, _), (d_basis, d_resp, _) = primals, tangents
    weighted = resp[None, :, None] * d_basis + d_resp[None, :, None] * basis / 2
    half = einsum("gkdn,gken->kde", weighted, jnp.broadcast_to(basis, weighted.shape))
    return conditional_scatter(*primals), half + half.mT


def _without(unit: Array, vectors: Array) -> Array:
    return vectors - unit * inner(unit, vectors, 1, keepdims=True)
