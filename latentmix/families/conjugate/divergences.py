"""Expectations and divergences of gamma, Wishart and Dirichlet distributions.

The textbook forms subtract terms of size a log a, which is all of float32's digits for a large count a.
These keep only Stirling's small remainders.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.coordinates import Steps
from latentmix.numerics.special import digamma_minus_log, stirling_error

Concentrations = Float[Array, "*batch n"]
"""Of Dirichlet distributions along the last axis. A zero marks an outcome that does not exist."""


def log_shortfall(shape: Array, d: int = 1, n_unused: Any = 0) -> Array:
    """E log det - log det E of a Wishart with 2 * shape degrees of freedom. For d = 1, a gamma.

    Its size is d less `n_unused`, which may be traced.
    """

    def term(shape: Array, offset: Array | float) -> Array:
        return digamma_minus_log(shape - offset) + jnp.log1p(-offset / shape)

    return _over_offsets(term, shape, d, n_unused)


def shape_divergence(shape: Array, prior_shape: Array, d: int = 1, n_unused: Any = 0) -> Array:
    """The Kullback-Leibler divergence between two such distributions with equal means."""

    def remainder(shape: Array, offset: Array | float) -> Array:
        lowered = shape - offset
        return (lowered - 0.5) * jnp.log1p(-offset / shape) + stirling_error(lowered)

    growth = (d - n_unused) * (d - n_unused + 1) / 4 * jnp.log(shape / prior_shape)
    own, of_prior = (_over_offsets(remainder, each, d, n_unused) for each in (shape, prior_shape))
    return (shape - prior_shape) * log_shortfall(shape, d, n_unused) + growth - own + of_prior


def means(alpha: Concentrations) -> Concentrations:
    return alpha / alpha.sum(-1, keepdims=True)


def log_means(alpha: Concentrations) -> Concentrations:
    """Zero where there is no outcome."""
    return jnp.log(jnp.where(alpha > 0, means(alpha), 1))


def shortfalls(alpha: Concentrations) -> Concentrations:
    """E log p - log E p."""
    totals = alpha.sum(-1, keepdims=True)
    return digamma_minus_log(jnp.where(alpha > 0, alpha, totals)) - digamma_minus_log(totals)


def expected_logs(alpha: Concentrations) -> Concentrations:
    return log_means(alpha) + shortfalls(alpha)


def dirichlet_divergence(alpha: Concentrations, prior: Concentrations) -> Float[Array, "*batch"]:
    prior = jnp.where(alpha > 0, prior, 0)
    of_shapes = shape_divergence(jnp.where(alpha > 0, alpha, 1), jnp.where(alpha > 0, prior, 1))
    of_means = prior * (log_means(prior) - log_means(alpha))
    return (of_shapes + of_means).sum(-1) - shape_divergence(alpha.sum(-1), prior.sum(-1))


def draw_logs(key: Array, alpha: Concentrations) -> Concentrations:
    """Logarithms, as a small concentration gives proportions that underflow."""
    logs = jax.random.loggamma(key, jnp.where(alpha > 0, alpha, 1), dtype=alpha.dtype)
    return jax.nn.log_softmax(jnp.where(alpha > 0, logs, -jnp.inf))


def moved_concentrations(alpha: Concentrations, steps: Steps) -> Concentrations:
    """The proportions and their total have coordinates of their own: the data says far less of the total."""
    of_each, totals = steps.given(alpha + 1), alpha.sum(-1, keepdims=True)
    of_total = steps.given(jnp.full_like(totals, alpha.shape[-1] / 2))
    return means(alpha * jnp.exp(of_each)) * (totals * jnp.exp(of_total))


def _over_offsets(
    term: Callable[[Array, Array | float], Array], shape: Array, d: int, n_unused: Any
) -> Array:
    """The sum over the offsets 0, 1/2, ... (d - 1)/2. On a CPU, a sum over an axis of one is very slow."""
    if d == 1:
        return term(shape, 0.0)
    places = jnp.broadcast_to(jnp.arange(d, dtype=shape.dtype), (*shape.shape, d))
    is_used = places < d - n_unused
    return jnp.where(is_used, term(shape[..., None], jnp.where(is_used, places / 2, 0)), 0).sum(-1)
