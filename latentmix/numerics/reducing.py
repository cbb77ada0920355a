"""Reductions over a short axis that is not the last.

On a CPU, XLA hands a plain sum or maximum to a library that is up to fifty times slower at these. It does not
recognise them as they are spelled here, so it compiles them with their neighbours.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def total(values: Array, axis: int = 0) -> Array:
    return jax.lax.reduce(values, jnp.zeros((), values.dtype), lambda a, b: a - (-b), (axis,))


@total.defjvp
def _total_tangent(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return total(*primals, axis), tangents[0].sum(axis)


def highest(values: Array, axis: int = 0) -> Array:
    """It carries no gradient, and may skip a NaN."""
    least = jnp.array(-jnp.inf, values.dtype)
    return jax.lax.reduce(jax.lax.stop_gradient(values), least, lambda a, b: jnp.where(a > b, a, b), (axis,))
