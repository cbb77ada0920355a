"""The Dirichlet distribution with given expected logarithms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.special import digamma_minus_log

_ROUNDS, _NEWTON_STEPS = 20, 3
_LEAST, _MOST = 1e-4, 1e4


def digamma(x: Array) -> Array:
    """It compiles sooner than XLA's, and so does its derivative."""
    return jnp.log(x) + digamma_minus_log(x)


def best_concentration(start: Float[Array, "k"], mean_logs: Float[Array, "k"]) -> Float[Array, "k"]:
    """By the fixed point of Minka (2000), each round of which gains."""

    def improved(_: Array, old: Array) -> Array:
        return jnp.clip(_inverse_digamma(digamma(old.sum()) + mean_logs), _LEAST, _MOST)

    return jax.lax.fori_loop(0, _ROUNDS, improved, start)


def _inverse_digamma(target: Array) -> Array:
    def newton_step(_: Array, x: Array) -> Array:
        value, slope = jax.jvp(digamma, (x,), (jnp.ones_like(x),))
        return x - (value - target) / slope

    guess = jnp.where(target > -2.22, jnp.exp(target) + 0.5, -1 / (target + jnp.euler_gamma))
    return jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, guess)
