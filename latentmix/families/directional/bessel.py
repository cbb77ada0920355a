"""Modified Bessel functions of the first kind, at any order and argument.

Debye's uniform expansion (DLMF 10.41) is exact to rounding at a high enough order, whatever the
argument. Lower orders follow by the downward recurrence, which is stable but rounds at each step.
"""

import math
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpy.polynomial import Polynomial

from latentmix.numerics.special import polynomial

_LEAST_ORDER_AND_TERMS = {"float32": (7, 7), "float64": (24, 8)}


class Bessel(NamedTuple):
    log_scaled: Array
    """log(I(order, x) exp(-x) / x^order), which is finite at x = 0."""
    ratio: Array
    """I(order + 1, x) / I(order, x)."""
    complement: Array
    """1 - ratio, with its own digits."""


def bessel(order: float, x: Array) -> Bessel:
    least_order, terms = _LEAST_ORDER_AND_TERMS[x.dtype.name]
    steps = max(0, math.ceil(least_order - order))
    top = order + steps
    root = jnp.hypot(top, x)
    series = _series(top, terms)
    correction, slope = (polynomial(p.coef.tolist(), top / root) for p in (series, series.deriv()))
    excess, scale = top**2 / (root + x), top + root
    # The ratio is the derivative of log(I / x^order).
    rest = (x / root) * (0.5 + (top / root) * slope / (1 + correction)) / root

    def lower(
        above: tuple[Array, Array, Array], doubled_order: Array
    ) -> tuple[tuple[Array, Array, Array], None]:
        product, ratio, complement = above
        divisor = doubled_order + x * ratio
        return (product * (divisor / scale), x / divisor, (doubled_order - x * complement) / divisor), None

    start = 1 + correction, x / scale - rest, (top + excess) / scale + rest
    doubled_orders = 2 * (order + jnp.arange(steps, 0, -1, dtype=x.dtype))
    product, ratio, complement = jax.lax.scan(lower, start, doubled_orders)[0]
    log_scaled = excess + jnp.log(product) - order * jnp.log(scale) - 0.5 * jnp.log(2 * math.pi * root)
    return Bessel(log_scaled, ratio, complement)


@cache
def _series(order: float, terms: int) -> Polynomial:
    """The sum of U_j(p) / order^j over j >= 1, as one polynomial in p."""
    p, term, total = Polynomial([0.0, 1.0]), Polynomial([1.0]), Polynomial([0.0])
    for _ in range(terms):
        term = (p**2 * (1 - p**2) * term.deriv() / 2 + ((1 - 5 * p**2) * term).integ() / 8) / order
        total = total + term
    return total
