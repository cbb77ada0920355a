"""One step of each algorithm as a textbook writes it in JAX: the baseline, and in float64 the truth."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jax.scipy.stats import multivariate_normal, norm

import latentmix as lm


def kmeans(params: lm.KMeansParams, x: jax.Array) -> tuple[Any, jax.Array]:
    centers = params.centers
    distances = (x**2).sum(1)[:, None] - 2 * x @ centers.T + (centers**2).sum(1)
    members = jax.nn.one_hot(distances.argmin(1), len(centers), dtype=x.dtype)
    return lm.KMeansParams(members.T @ x / jnp.maximum(members.sum(0), 1)[:, None]), -distances.min(1).sum()


def mixture(params: lm.MixtureParams, x: jax.Array) -> tuple[Any, jax.Array]:
    log_densities = jax.vmap(multivariate_normal.logpdf, (None, 0, 0), 1)(x, *params.components)
    logits = jnp.log(params.weights) + log_densities
    resp = jax.nn.softmax(logits, 1)
    counts = resp.sum(0)
    means = resp.T @ x / counts[:, None]
    residuals = x[:, None] - means
    covariances = jnp.einsum("nk,nki,nkj->kij", resp, residuals, residuals) / counts[:, None, None]
    return lm.MixtureParams(counts / len(x), lm.GaussianParams(means, covariances)), logsumexp(
        logits, 1
    ).sum()


def hmm(params: lm.HMMParams, x: jax.Array) -> tuple[Any, jax.Array]:
    """Scaled Baum-Welch with diagonal Gaussians, on (sequences, steps, columns)."""
    (means, variances), moves, x = params.emissions, params.transitions, x.swapaxes(0, 1)
    logs = norm.logpdf(x[:, :, None], means, jnp.sqrt(variances)).sum(-1)
    likelihoods = jnp.exp(logs - logs.max(-1, keepdims=True))

    def forward(predicted: jax.Array, likelihood: jax.Array) -> tuple[jax.Array, Any]:
        scale = (predicted * likelihood).sum(1, keepdims=True)
        filtered = predicted * likelihood / scale
        return filtered @ moves, (filtered, scale)

    def backward(later: jax.Array, likelihood: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (later * likelihood) @ moves.T, later

    filtered, scales = jax.lax.scan(forward, jnp.tile(params.initial, (x.shape[1], 1)), likelihoods)[1]
    later = jax.lax.scan(backward, jnp.ones_like(filtered[0]), likelihoods / scales, reverse=True)[1]
    resp, pairs = (
        filtered * later,
        jnp.einsum("tsi,tsj->ij", filtered[:-1], (later * likelihoods / scales)[1:]),
    )
    counts = resp.sum((0, 1))[:, None]
    means = jnp.einsum("tsk,tsd->kd", resp, x) / counts
    variances = jnp.einsum("tsk,tskd->kd", resp, (x[:, :, None] - means) ** 2) / counts
    moves = moves * pairs / (moves * pairs).sum(1, keepdims=True)
    stepped = lm.HMMParams(resp[0].mean(0), moves, lm.GaussianParams(means, variances))
    return stepped, jnp.log(scales).sum() + logs.max(-1).sum()
