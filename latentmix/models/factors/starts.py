"""Starts for a factor model, from the principal components of a sample."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.numerics.devices.factorisations import qr
from latentmix.numerics.linalg import einsum, inner

_POWERS = 4


def principal_components(
    key: Array, sample: Rows, mean: Float[Array, "d"], scales: Float[Array, "d"], rank: int
) -> tuple[Float[Array, "d rank"], Float[Array, "d"]]:
    """By subspace iteration on the columns in these units: loadings, and the variances that they leave."""
    offsets = jnp.where(sample.missing, 0, sample.x - mean[:, None]) / scales[:, None]
    rows = offsets * jnp.sqrt(sample.weights / sample.weights.sum())[None]
    rows = jnp.pad(rows, [(0, 0), (0, max(rank - rows.shape[1], 0))])

    def orthonormal(vectors: Array) -> Array:
        return qr(vectors[None])[0][0]

    def scores_along(loadings: Array) -> Array:
        return orthonormal(einsum("dn,dr->nr", rows, orthonormal(loadings)))

    def power(_: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        scores = scores_along(carried[0])
        return einsum("dn,nr->dr", rows, scores), scores

    first = jax.random.normal(key, (len(rows), rank), rows.dtype), jnp.zeros_like(rows[:rank].T)
    loadings, scores = jax.lax.fori_loop(0, _POWERS, power, first)
    residuals = rows - einsum("dr,nr->dn", loadings, scores)
    return loadings * scales[:, None], inner(residuals, residuals, 1) * scales**2
