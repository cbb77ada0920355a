"""Run an HMM forward in time: the moments of the steps to come, and draws of new sequences."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import UndefinedMoments
from latentmix.models.base.composite import mixed_moments
from latentmix.models.base.sequence_inference import Ahead, Forecast
from latentmix.models.hmm.base import Chained, HMMParams
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import inverse_cdf, safe_counts


def of_sequence(
    parts: Chained, params: HMMParams, steps: int, n_columns: int, last: Float[Array, "k"], ahead: Ahead
) -> Forecast:
    """From the filtered state at a sequence's last step."""
    transitions, moves = _transitions(parts, params, ahead.covariates)

    def advance(probs: Array, own: Any) -> tuple[Array, Array]:
        probs = einsum("i,ij->j", probs, transitions if own is None else own)
        return probs / probs.sum(), probs / probs.sum()

    probs = jax.lax.scan(advance, last, moves, length=steps)[1]
    if parts.inputs.lags:
        return Forecast(probs, *_of_autoregression(parts, params, last, ahead, steps))
    if parts.family._uses_covariates and ahead.covariates is not None:
        unknown = jnp.full((n_columns, steps), jnp.nan, probs.dtype)
        block = Rows.unweighted(unknown, covariates=ahead.covariates.T, gaps=n_columns)
        return Forecast(probs, parts.family._fill(params.emissions, block, probs.T).T, None)
    try:
        means, covariances = parts.family._moments(params.emissions)
    except UndefinedMoments:
        return Forecast(probs, None, None)
    mean, within, between = jax.vmap(partial(mixed_moments, means, covariances))(probs)
    return Forecast(probs, mean, within + between)


def _of_autoregression(parts: Chained, params: HMMParams, last: Array, ahead: Ahead, steps: int) -> Any:
    """The moments of the latest steps given each state follow from those a step before, exactly."""
    (transitions, moves), d = _transitions(parts, params, ahead.covariates), ahead.recent.shape[1]

    def advance(carried: tuple[Array, Array, Array], own: Any) -> tuple[Any, Any]:
        probs, means, covariances = carried
        pairs = probs[:, None] * (transitions if own is None else own)
        origins = (pairs / safe_counts(pairs.sum(0, keepdims=True))).T
        means, within, between = jax.vmap(partial(mixed_moments, means, covariances))(origins)
        means, covariances = parts.family._advanced(params.emissions, means, within + between)
        probs = pairs.sum(0) / pairs.sum()
        mean, within, between = mixed_moments(means[:, :d], covariances[:, :d, :d], probs)
        return (probs, means, covariances), (mean, within + between)

    means = jnp.tile(ahead.recent[: parts.family.order].reshape(1, -1), (parts.k, 1))
    known = last, means, jnp.zeros((*means.shape, means.shape[1]), means.dtype)
    return jax.lax.scan(advance, known, moves, length=steps)[1]


def sample(key: Array, parts: Chained, params: HMMParams, firsts: Bool[Array, "n"], covariates: Any) -> Any:
    """Steps and their states. A new sequence starts at each of the `firsts`."""
    (state_key, row_key), initial = jax.random.split(key), parts.mean_chain(params)[0]
    transitions, moves = _transitions(parts, params, covariates)
    family = parts.family
    order = parts.inputs.lags
    starts = firsts
    if order:
        # The chain starts after the steps that a fit conditions on.
        steps = jnp.arange(len(firsts), dtype=jnp.int32)
        starts = firsts | (steps - jax.lax.cummax(jnp.where(firsts, steps, 0)) == order)

    def advance(state: Array, step: Any) -> tuple[Array, Array]:
        is_first, quantile, own = step
        probs = jnp.where(is_first, initial, (transitions if own is None else own)[state])
        (state,) = inverse_cdf(probs, quantile[None]).astype(jnp.int32)
        return state, state

    quantiles = jax.random.uniform(state_key, firsts.shape, initial.dtype)
    _, states = jax.lax.scan(advance, jnp.int32(0), (starts, quantiles, moves))
    if not order:
        return family._sample(row_key, params.emissions, states, covariates), states
    typical = family._typical_history(params.emissions, initial)

    def emit(history: Array, step: Any) -> tuple[Array, Array]:
        is_first, state, own_key = step
        history = jnp.where(is_first, typical, history)
        (row,) = family._sample(own_key, params.emissions, state[None], history[None])
        return jnp.concatenate([row, history])[: len(history)], row

    return jax.lax.scan(emit, typical, (firsts, states, jax.random.split(row_key, len(states))))[1], states


def _transitions(parts: Chained, params: HMMParams, covariates: Any) -> tuple[Any, Any]:
    """The one matrix, or else (steps, k, k) those that lead into each step."""
    if parts.model.transitions_on is None:
        return parts.mean_chain(params)[1], None
    logs = parts.log_chain(params, Rows.unweighted(covariates.T, covariates=covariates.T))[1]
    return None, jnp.exp(jnp.moveaxis(logs, 2, 0))
