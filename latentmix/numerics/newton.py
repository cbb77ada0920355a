"""Newton steps: on linear predictors, from a gradient and a curvature that add up, and on a single scale."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics import linalg
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import einsum

# The most that a step changes a linear predictor, in root mean square. Beyond, no link is near quadratic.
_LONGEST_STEP = 2.0
_DAMPING_EPSILONS = 8
_LONGEST_LOG_STEP = 8.0


class Quadratic(NamedTuple):
    """Independent problems in m coefficients, each to second order about the current ones."""

    gradient: Float[Array, "problems m"]
    curvature: Float[Array, "problems m m"]
    """Minus the Hessian."""

    def recentred(self, change: Float[Array, "problems m"]) -> "Quadratic":
        """About the coefficients after a change."""
        return self._replace(gradient=self.gradient - einsum("bmn,bn->bm", self.curvature, change))

    def step(self, basis: Float[Array, "m free"], information: Float[Array, "problems"]) -> Array:
        """Toward the maximum within the span of `basis`. `information` is the curvature in the intercepts."""
        gradient = einsum("bm,mf->bf", self.gradient, basis)
        curvature = einsum("mf,bmn,ng->bfg", basis, self.curvature, basis)
        # In these units the damping is the same share of every coefficient's own curvature.
        sizes = linalg.diagonal(curvature)
        has_weight = sizes > linalg.tiny(sizes) ** 0.5
        units = jnp.where(has_weight, jax.lax.rsqrt(jnp.where(has_weight, sizes, 1)), 0)
        damping = jnp.where(has_weight, _DAMPING_EPSILONS * linalg.epsilon(sizes), 1).astype(sizes.dtype)
        scaled = curvature * units[:, :, None] * units[:, None] + linalg.diagonal_matrices(damping)
        root = linalg.cholesky(scaled, jnp.ones_like(sizes))
        steps = units * jax.scipy.linalg.cho_solve((root, True), (units * gradient)[:, :, None])[:, :, 0]
        length = safe_sqrt(jnp.maximum((steps * gradient).sum(1), 0))
        longest = _LONGEST_STEP * safe_sqrt(information)
        shortening = jnp.where(length > longest, longest / jnp.where(length > 0, length, 1), 1)
        return einsum("bf,mf->bm", steps * shortening[:, None], basis)


def inverse_of_power_law(
    function: Callable[[Array], Array], values: Array, guesses: Array, steps: int = 5
) -> Array:
    """Invert a positive function that falls about as a power, by Newton's method in logarithms."""

    def refine(_: Array, x: Array) -> Array:
        found, slope = jax.jvp(function, (x,), (x,))
        return x * jnp.exp(
            jnp.clip(jnp.log(values / found) * (found / slope), -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
        )

    highest = linalg.epsilon(values) ** -2
    return jax.lax.fori_loop(
        0, steps, lambda i, x: jnp.minimum(refine(i, x), highest), jnp.minimum(guesses, highest)
    )
