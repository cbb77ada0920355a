"""The statistics of a positive value x about a mean m, which gamma, beta and Dirichlet components share.

They are the excess u = x / m - 1, and the deviance u - log(1 + u). Both keep their digits where x is near m.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.linalg import epsilon, tiny
from latentmix.numerics.newton import inverse_of_power_law
from latentmix.numerics.special import deviance, digamma_minus_log, stirling_error

_SIMPLEX_ROUNDS = 12


def ratio_terms(mean: Array, x: Array, difference: Array | None = None) -> tuple[Array, Array]:
    """The excess and the deviance. Pass `x - mean` if it is known more exactly."""
    excess = (x - mean if difference is None else difference) / mean
    far = excess - (jnp.log(x) - jnp.log(mean))
    is_near = jnp.abs(excess) < 0.5
    near = jnp.where(is_near, excess, 0)
    return excess, jnp.where(is_near, deviance(jnp.ones_like(near), 1 + near, -near), far)


def fast_ratio_terms(mean: Array, x: Array) -> tuple[Array, Array]:
    """With one logarithm. The deviance is off by about a rounding of the excess."""
    ratio = x / mean
    underflows = ratio < tiny(x)
    log_ratio = jnp.log(jnp.where(underflows, x, ratio)) - jnp.where(underflows, jnp.log(mean), 0)
    return ratio - 1, (ratio - 1) - log_ratio


def shifted_terms(
    weight: Array, excess: Array, deviances: Array, old: Array, new: Array, difference: Array | None = None
) -> tuple[Array, Array]:
    """Sums of the two about another mean. `difference` is `old - new`."""
    offset, of_offset = ratio_terms(new, old, difference)
    return (old / new) * excess + offset * weight, deviances + offset * excess + of_offset * weight


def log_gamma_peak(shape: Array) -> Array:
    """shape log(shape) - shape - lgamma(shape): the log-density of log(x) at the mean."""
    return jnp.log(shape / (2 * math.pi)) / 2 - stirling_error(shape)


def rounded_up(deviances: Array, before: Array) -> Array:
    """A long move of the mean loses digits, so err on the wide side. The next step is exact."""
    return (
        jnp.maximum(deviances, 0) + 4 * epsilon(before) * jnp.abs(before - deviances) + epsilon(before) ** 3
    )


def trigamma_excess(x: Array) -> Array:
    """trigamma(x) - 1 / x."""
    return jax.jvp(digamma_minus_log, (x,), (jnp.ones_like(x),))[1]


def best_dirichlets(
    means: Float[Array, "parts *batch"],
    concentrations: Float[Array, "*batch"],
    excess: Float[Array, "parts *batch"],
    deviances: Float[Array, "parts *batch"],
    holds: tuple[bool, bool],
) -> tuple[Array, Array]:
    """From the mean terms about `means`, by Newton steps in the means and in the concentration, in turn."""

    def terms_about(new: Array) -> tuple[Array, Array]:
        return shifted_terms(jnp.ones_like(new), excess, deviances, means, new)

    def better_means(new: Array, concentrations: Array) -> Array:
        shapes, (own_excess, own_deviances) = new * concentrations[None], terms_about(new)
        # At the optimum, digamma(shape) - E log x is the same in every part.
        residuals = digamma_minus_log(shapes) + own_deviances - own_excess
        slopes = 1 + shapes * trigamma_excess(shapes)
        level = (new * residuals / slopes).sum(0, keepdims=True) / (new / slopes).sum(0, keepdims=True)
        new = new + new * jnp.expm1(jnp.clip((level - residuals) / slopes, -1, 1))
        return jnp.maximum(new / new.sum(0, keepdims=True), tiny(new) ** 0.5)

    def better_concentrations(new: Array, concentrations: Array) -> Array:
        def expected_deviance(total: Array) -> Array:
            return digamma_minus_log(total) - (new * digamma_minus_log(new * total[None])).sum(0)

        found = rounded_up((new * terms_about(new)[1]).sum(0), (new * deviances).sum(0))
        return inverse_of_power_law(expected_deviance, found, concentrations, steps=1)

    def both(_: Array, params: tuple[Array, Array]) -> tuple[Array, Array]:
        new = params[0] if holds[0] else better_means(*params)
        return new, params[1] if holds[1] else better_concentrations(new, params[1])

    # The rows' own mean is near the best one, and far nearer than a start's.
    is_far = ((excess**2 * means).sum(0) > (deviances * means).sum(0))[None] & (not holds[0])
    first = jnp.where(is_far, jnp.maximum(means + means * excess, epsilon(means) * means), means)
    return jax.lax.fori_loop(0, _SIMPLEX_ROUNDS, both, (first, concentrations))
