"""What the families of independent discrete columns share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import Violation
from latentmix.families.anchoring import Anchored, pairwise
from latentmix.families.base import Change
from latentmix.numerics.batching import namespace
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.special import deviance, log_poisson_peak

# Stands for log(0) in a matrix product, where an infinity times zero would be NaN.
IMPOSSIBLE = -1e30
# Above this, JAX's own Poisson sampler loses its variance to float32 rounding.
_NORMAL_RATE = 1e4


class Tallies(NamedTuple):
    counts: Float[Array, "k"]
    outcomes: Array
    """The weight of each outcome in each component."""


def ruled_out(log_prob: Array) -> Array:
    """With minus infinity again where `IMPOSSIBLE` stood for it."""
    return jnp.where(log_prob < IMPOSSIBLE / 2, -jnp.inf, log_prob)


def count_deviances(rates: Float[Array, "k d"]) -> Callable[[Array, Array], tuple[Array, Anchored]]:
    """From counts and each row's exposure to their total Poisson deviance under every component."""
    positive = jnp.maximum(rates, tiny(rates) ** 0.75)
    # Only differences between components matter, and ratios keep more of their digits.
    log_ratios, between = jnp.log(positive / positive.max(0, keepdims=True)), pairwise(deviance, positive)

    def evaluate(x: Float[Array, "d rows"], exposures: Float[Array, "1 #rows"]) -> tuple[Array, Anchored]:
        rough = einsum("kd,dn->kn", log_ratios, x) - rates.sum(1, keepdims=True) * exposures
        anchored = Anchored.of(positive, rough)
        expected = anchored.anchors * exposures
        own = deviance(x, expected).sum(0, keepdims=True)
        total = own + (anchored.pairs(between) * exposures - anchored.slopes(log_ratios, x - expected))
        impossible = einsum("kd,dn->kn", (rates == 0).astype(x.dtype), x) > 0
        return jnp.where(impossible, jnp.inf, total), anchored

    return evaluate


def rate_floor(like: Array) -> float:
    """The least fitted rate of a count, which keeps every row's score finite."""
    return epsilon(like) ** 2


def off_zero(outcomes: Array, exposures: Array) -> Array:
    """Tallies for a start. EM is slow to raise a probability that a partition left at zero."""
    return jnp.maximum(outcomes, jnp.minimum(0.5, 0.01 * exposures))


def relative_change(old: Array, new: Array, shares: Array) -> Change:
    """The change of probabilities or rates, whose Fisher information is their reciprocal."""
    larger = jnp.maximum(jnp.maximum(old, new), tiny(new))
    return Change((new - old) / jnp.sqrt(larger), shares)


def hellinger(probs: Array, scale: Array | float = 1.0) -> Callable[[Array], Array]:
    """From hosts to each component's divergence from them, for probabilities or rates."""
    roots = jnp.sqrt(probs).reshape(len(probs), -1)
    return lambda hosts: 4 * scale * ((roots - roots[hosts]) ** 2).sum(1)


def not_counts(x: Any, family: str) -> Violation:
    cells = (x < 0) | (namespace(x).floor(x) < x)
    return Violation(cells, f"{family} takes counts, which are whole numbers and not negative")


def partly_missing(x: Any, family: str) -> Violation:
    missing = x != x
    return Violation(
        missing & ~missing.all(0, keepdims=True),
        f"{family} models its columns jointly, so a row cannot be partly missing; drop such rows",
    )


def draw_counts(key: Array, rates: Array) -> Array:
    """Poisson draws. Large rates use a normal draw with a correction for skew (Cornish and Fisher)."""
    exact_key, normal_key = jax.random.split(key)
    large, z = rates > _NORMAL_RATE, jax.random.normal(normal_key, rates.shape, rates.dtype)
    exact = jax.random.poisson(exact_key, jnp.where(large, 1, rates)).astype(rates.dtype)
    return jnp.where(large, jnp.round(rates + jnp.sqrt(rates) * z + (z * z - 1) / 6), exact)


def log_negative_binomial(x: Array, shape: Array, mean: Array) -> Array:
    """In deviances (Loader, 2000), which do not cancel at large counts."""
    total, share = shape + x, shape / (shape + mean)
    excess = share * (x - mean)
    peaks = log_poisson_peak(shape) + log_poisson_peak(x) - log_poisson_peak(total)
    of_shape = deviance(shape, total * share, -excess)
    return peaks - jnp.log1p(x / shape) - of_shape - deviance(x, total * (mean / (shape + mean)), excess)
