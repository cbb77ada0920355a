"""The angle between a Watson row and its axis: the normaliser, which is Kummer's function, and moments.

In z, the logit of the squared sine, the density is smooth and has one peak. The trapezoid rule on a grid that
widens away from that peak is then exact to rounding, at any concentration and in any dimension.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.numerics.linalg import epsilon

# The grid is the peak's width times sinh(s), for s up to this.
_REACH = 5.5
_NEWTON_STEPS = 6
_NODES_FOR_DRAWS = 2049


class Angles(NamedTuple):
    """Under the density exp(-kappa sin^2) for a positive kappa, and exp(kappa cos^2) for a negative one."""

    log_normaliser: Float[Array, "k"]
    """Over the sphere's surface."""
    along: Float[Array, "k"]
    across: Float[Array, "k"]
    """The mean squared cosine, and the mean squared sine with its own digits."""
    variance: Float[Array, "k"]
    """Of either."""


def angles(kappa: Float[Array, "k"], d: int) -> Angles:
    z, log_masses = _grid(kappa, d, 129 if epsilon(kappa) > 1e-10 else 513)
    log_total = jax.nn.logsumexp(log_masses, 1)
    shares, cosines, sines = jax.nn.softmax(log_masses, 1), jax.nn.sigmoid(-z), jax.nn.sigmoid(z)
    along, across = (shares * cosines).sum(1), (shares * sines).sum(1)
    offsets = jnp.where((along < across)[:, None], cosines - along[:, None], sines - across[:, None])
    log_equator = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    return Angles(log_equator + log_total, along, across, (shares * offsets**2).sum(1))


def best_concentrations(along: Float[Array, "k"], across: Float[Array, "k"], d: int) -> Float[Array, "k"]:
    """Those with this mean squared cosine, by Newton's method on the bound of Sra and Karp (2013)."""

    def bound(along: Array, across: Array) -> Array:
        product, c = along * across, d / 2
        root = jnp.sqrt(1 + 8 * (c + 1) * product / (c - 0.5))
        return (along * (c - 0.5) - across / 2) / (2 * product) * (1 + root)

    def refine(_: Array, kappa: Array) -> Array:
        found = angles(kappa, d)
        value, slope = jax.jvp(bound, (found.along, found.across), (found.variance, -found.variance))
        return kappa + (target - value) / slope

    target = bound(along, across)
    return jax.lax.fori_loop(0, _NEWTON_STEPS, refine, target)


def draw_logits(key: Array, kappa: Float[Array, "k"], labels: Array, d: int) -> Float[Array, "n"]:
    """Of the squared sines, by inverting their distribution function."""
    z, log_masses = _grid(kappa, d, _NODES_FOR_DRAWS)
    shares = jax.nn.softmax(log_masses, 1)
    below, quantiles = shares.cumsum(1) - shares / 2, jax.random.uniform(key, labels.shape, kappa.dtype)
    cells = jnp.zeros(labels.shape, jnp.int32)
    for bit in reversed(range((_NODES_FOR_DRAWS - 1).bit_length() - 1)):
        cells = jnp.where(below[labels, cells + 2**bit] < quantiles, cells + 2**bit, cells)
    low, gap = below[labels, cells], below[labels, cells + 1] - below[labels, cells]
    part = jnp.clip((quantiles - low) / jnp.where(gap > 0, gap, 1), 0, 1)
    return z[labels, cells] + part * (z[labels, cells + 1] - z[labels, cells])


def _grid(
    kappa: Float[Array, "k"], d: int, nodes: int
) -> tuple[Float[Array, "k nodes"], Float[Array, "k nodes"]]:
    """Values of z, and the logarithm of the unnormalised mass at each."""
    frozen, p, q = jax.lax.stop_gradient(kappa)[:, None], (d - 1) / 2, 0.5
    # At the peak, the odds exp(z) solve q odds^2 + b odds - p = 0.
    b = frozen + q - p
    root = jnp.hypot(b, 2 * math.sqrt(p * q))
    odds = jnp.where(b > 0, 2 * p / (root + jnp.abs(b)), (root + jnp.abs(b)) / (2 * q))
    width = jnp.minimum((1 + odds) * jax.lax.rsqrt(odds * root), 1)
    steps = np.linspace(-_REACH, _REACH, nodes, dtype=kappa.dtype)[None]
    z = jnp.log(odds) + width * np.sinh(steps)
    exponent = jnp.where(frozen > 0, -kappa[:, None] * jax.nn.sigmoid(z), kappa[:, None] * jax.nn.sigmoid(-z))
    spacings = width * (np.cosh(steps) * (2 * _REACH / (nodes - 1)))
    return z, exponent + p * jax.nn.log_sigmoid(z) + q * jax.nn.log_sigmoid(-z) + jnp.log(spacings)
