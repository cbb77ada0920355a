"""Special functions in forms that do not cancel in float32."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import epsilon

# B(2j) / (2j (2j - 1)), the coefficients of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Horner's rule, with the constant coefficient first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def stirling_error(x: Array) -> Array:
    """lgamma(x) - ((x - 1/2) log x - x + log(2 pi) / 2), which is about 1 / (12 x), for x > 0."""
    return _stirling_derivative(0, x)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@compiled("order")
def _stirling_derivative(order: int, x: Array) -> Array:
    """In closed form: XLA is slow to compile its own lgamma, and takes many seconds for its derivatives."""
    least = (4 if order else 2) if epsilon(x) > 1e-10 else (16 if order else 10)
    large = x >= least
    small = jnp.where(large, 1, x)
    inverse = 1 / jnp.where(large, x, small + least)
    terms = [c * math.perm(2 * j + order, order) * (-1) ** order for j, c in enumerate(_STIRLING)]
    series = inverse ** (order + 1) * polynomial(terms, inverse**2)
    # Small arguments come from Gamma(x + 1) = x Gamma(x), taken `least` times.
    if not order:
        rising = math.prod((small + j) / (small + least) for j in range(1, least))
        lowered = (small + 0.5) * (jnp.log(small + least) - jnp.log(small)) - jnp.log(rising) - least
        return series + jnp.where(large, 0, lowered)

    def of_log(n: int, z: Array) -> Array:
        return (-1) ** (n - 1) * math.factorial(n - 1) * (1 / z) ** n if n else jnp.log(z)

    above, below = (of_log(order - 1, z) - of_log(order, z) / 2 for z in (small + least, small))
    return series + jnp.where(large, 0, above - below - sum(of_log(order, small + j) for j in range(least)))


@_stirling_derivative.defjvp
def _stirling_tangent(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _stirling_derivative(order, *primals), tangents[0] * _stirling_derivative(order + 1, *primals)


def log_gamma_ratio(a: Array, h: Array) -> Array:
    """log(Gamma(a + h) / (Gamma(a) a^h)), which tends to zero as `a` grows."""
    return (a + h - 0.5) * jnp.log1p(h / a) - h + stirling_error(a + h) - stirling_error(a)


def log_minus_digamma_gap(a: Array, h: Array) -> Array:
    """g(a) - g(a + h), where g is the logarithm minus the digamma function."""
    return h / (2 * a * (a + h)) - _stirling_derivative(1, a) + _stirling_derivative(1, a + h)


def digamma_minus_log(x: Array) -> Array:
    return _stirling_derivative(1, x) - 0.5 / x


def deviance(x: Array, mean: Array, difference: Array | None = None) -> Array:
    """x log(x / mean) - (x - mean), for x >= 0. Pass `x - mean` if it is known more exactly.

    Near x = mean the two terms cancel, and a series in (x - mean) / (x + mean) takes over (Loader, 2000).
    """
    difference = x - mean if difference is None else difference
    positive = x > 0
    ratio = difference / jnp.where(positive, x + mean, 1)
    near = positive & (jnp.abs(ratio) < 0.25)
    ratio = jnp.where(near, ratio, 0)
    terms = 6 if epsilon(x) > 1e-10 else 13
    tail = polynomial([1 / (2 * j + 3) for j in range(terms)], ratio**2)
    direct = x * jnp.log(jnp.where(positive, x, 1) / jnp.where(positive, mean, 1)) - difference
    return jnp.where(near, ratio * (difference + 2 * x * ratio**2 * tail), direct)


def log_poisson_peak(x: Array) -> Array:
    """The Poisson log-probability of a count x at the rate x."""
    safe = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -0.5 * jnp.log(2 * math.pi * safe) - stirling_error(safe), 0)


def log_factorial(x: Array) -> Array:
    """Exactly zero at zero, so that the empty cells of a wide row add no error."""
    return jnp.where(x > 1, gammaln(x + 1), 0)


def less_product(x: Array, a: Array, b: Array) -> Array:
    """x - a * b, without rounding the product (Dekker, 1971)."""

    def halves(value: Array) -> tuple[Array, Array]:
        info = jnp.finfo(value.dtype)
        high = jax.lax.reduce_precision(jax.lax.stop_gradient(value), info.nexp, info.nmant // 2)
        return high, value - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return (((x - a_high * b_high) - a_high * b_low) - a_low * b_high) - a_low * b_low
