"""Starts for a state-space model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.models.base.sequential import tracks_of
from latentmix.models.state_space.parameters import System, covariance_of, root_of
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import safe_counts
from latentmix.parameters.fixed import Fixed

# Successive starts cycle through these factors, by which each further lag is down-weighted.
_DECAYS = 0.9, 0.5, 1.0, 0.7
_LAGGED_PER_STATE = 6
# The least share of a variance that a start leaves to noise, as EM is slow to raise one near zero.
_LEAST_NOISE = 0.1


def draw(
    key: Array, number: Array, rows: Rows, base: System, fixed: Fixed, floors: Float[Array, "d"]
) -> System:
    """From `base`, which holds the fixed values and the offset."""
    seen = jnp.where(rows.missing | (rows.weights == 0)[None], 0, rows.x - base.emission_offset[:, None])
    shares = rows.weights / rows.weights.sum()
    coverage = safe_counts(inner(rows.observed, shares[None], 1))
    scales = jnp.sqrt(inner(seen**2, shares[None], 1) / coverage + floors)
    if "emission_matrix" in fixed:
        start = _from_scales(key, base, scales)
    else:
        start = _from_lags(key, number, rows, base, seen / scales[:, None], scales)
    held = {name.replace("covariance", "root") for name in fixed}
    return start._replace(**{name: getattr(base, name) for name in held & set(System._fields)})


def _from_lags(key: Array, number: Array, rows: Rows, base: System, standard: Array, scales: Array) -> System:
    """Take the principal components of the last few steps for the states, and regress on them."""
    tracks, n, d, dtype = tracks_of(rows), len(base.centre), len(standard), standard.dtype

    def lag(latest: Array, _: None) -> tuple[Array, Array]:
        return jnp.where(tracks.starts[None], 0, jnp.roll(latest, tracks.count, axis=1)), latest

    depth = -(-_LAGGED_PER_STATE * n // d)
    lagged = jax.lax.scan(lag, standard, length=depth + 1)[1].reshape(-1, len(rows.weights))
    square = einsum("an,bn->ab", lagged * (tracks.weights / rows.weights.sum())[None], lagged)
    now, crossed = square[:-d, :-d], square[:-d, d:]

    decay = jnp.array(_DECAYS, dtype)[number % len(_DECAYS)]
    emphasis = jnp.repeat(decay ** jnp.arange(depth, dtype=dtype), d)
    emphasis = emphasis * jnp.exp(
        jnp.where(number == 0, 0, jax.random.normal(key, emphasis.shape, dtype) / 2)
    )
    sizes, axes = jnp.linalg.eigh(emphasis[:, None] * now * emphasis[None])
    sizes = jnp.maximum(sizes[-n:], epsilon(sizes) ** 0.5 * jnp.maximum(sizes[-1], 1))
    to_states = (axes[:, -n:] * emphasis[:, None] * jax.lax.rsqrt(sizes)[None])[:, ::-1]

    identity = jnp.eye(n, dtype=dtype)
    transition = einsum("am,ab,bn->mn", to_states, crossed, to_states)
    emission = einsum("da,an->dn", now[:d], to_states)
    pushes = identity - (1 - _LEAST_NOISE) * covariance_of(transition)
    unexplained = jnp.maximum(1 - (emission**2).sum(1), _LEAST_NOISE)
    return base._replace(
        transition_matrix=transition,
        transition_root=root_of(pushes),
        emission_matrix=scales[:, None] * emission,
        emission_root=jnp.diag(scales * jnp.sqrt(unexplained)),
    )


def _from_scales(key: Array, base: System, scales: Array) -> System:
    """A fixed emission matrix settles the states' units. How the variance is shared is left to chance."""
    n, reach = len(base.centre), (jnp.abs(base.emission_matrix) / scales[:, None]).max(0)
    units = 1 / jnp.where(reach > 0, reach, jnp.where(reach.max() > 0, reach.max(), 1))
    shares = 100 ** -jax.random.uniform(key, (n + len(scales),), scales.dtype)
    return base._replace(
        initial_root=jnp.diag(units),
        transition_root=jnp.diag(units * shares[:n]),
        emission_root=jnp.diag(scales * jnp.sqrt(shares[n:])),
    )
