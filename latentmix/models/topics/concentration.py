"""The Dirichlet distribution with given expected logarithms."""

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, polygamma
from jaxtyping import Array, Float

_ROUNDS, _NEWTON_STEPS = 20, 3
_LEAST, _MOST = 1e-4, 1e4


def best_concentration(start: Float[Array, "k"], mean_logs: Float[Array, "k"]) -> Float[Array, "k"]:
    """By the fixed point of Minka (2000), each round of which gains."""

    def improved(_: Array, old: Array) -> Array:
        target = digamma(old.sum()) + mean_logs
        guess = jnp.where(target > -2.22, jnp.exp(target) + 0.5, -1 / (target + jnp.euler_gamma))
        new = jax.lax.fori_loop(
            0, _NEWTON_STEPS, lambda _, x: x - (digamma(x) - target) / polygamma(1, x), guess
        )
        return jnp.clip(new, _LEAST, _MOST)

    return jax.lax.fori_loop(0, _ROUNDS, improved, start)
