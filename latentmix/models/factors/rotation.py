"""Orthogonal turns of the factors, which leave the distribution of the rows as it is."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.derivatives import bounded_while_loop, safe_sqrt
from latentmix.numerics.devices.factorisations import principal_axes
from latentmix.numerics.linalg import einsum, epsilon, tiny

_MOST_SWEEPS = 200

_Sweeps = tuple[Array, Array, tuple[Array, Array]]
"""Their number, whether the last one still gained, and the turned loadings with their turn."""


def principal(loadings: Float[Array, "d rank"]) -> Float[Array, "rank rank"]:
    """The turn that makes the columns orthogonal."""
    return _ordered(loadings, principal_axes(loadings.T[None])[0].T)


def varimax(loadings: Float[Array, "d rank"], normalize: bool) -> Float[Array, "rank rank"]:
    """The turn that most spreads the squared loadings of each factor (Kaiser, 1958).

    Each pair of factors in turn takes its best angle, which is known in closed form.
    """
    (d, rank), lengths = loadings.shape, safe_sqrt((loadings**2).sum(1, keepdims=True))
    rows = loadings / jnp.maximum(lengths if normalize else lengths.max(), tiny(lengths))

    def turn_pair(carried: tuple[Array, Array], pair: Array) -> tuple[tuple[Array, Array], Array]:
        a, b = carried[0][:, pair].T
        u, v = (part - part.mean() for part in (a * a - b * b, 2 * a * b))
        sine, cosine = 2 * (u * v).sum(), (u * u - v * v).sum()
        angle = jnp.arctan2(sine, cosine) / 4
        plane = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        turned = jax.tree.map(lambda m: m.at[:, pair].set(einsum("da,ab->db", m[:, pair], plane)), carried)
        return turned, jnp.abs(angle) * jnp.hypot(sine, cosine)

    def sweep(_: None, state: _Sweeps) -> _Sweeps:
        carried, slopes = jax.lax.scan(turn_pair, state[2], jnp.stack(jnp.triu_indices(rank, 1), axis=1))
        return state[0] + 1, slopes.max(initial=0) > d * epsilon(slopes), carried

    first = jnp.array(0), jnp.array(rank > 1), (rows, jnp.eye(rank, dtype=rows.dtype))
    last = first if rank == 1 else bounded_while_loop(_goes_on, sweep, _MOST_SWEEPS, None, first)
    return _ordered(loadings, last[2][1])


def _goes_on(state: _Sweeps) -> Array:
    return state[1] & (state[0] < _MOST_SWEEPS)


def _ordered(loadings: Array, turn: Array) -> Array:
    """The largest factor first, and each with its largest loadings positive."""
    turned = einsum("dr,rs->ds", loadings / jnp.maximum(jnp.abs(loadings).max(), tiny(loadings)), turn)
    signed = jnp.where((turned**3).sum(0, keepdims=True) < 0, -turn, turn)
    return signed[:, jnp.argsort(-(turned**2).sum(0))]
