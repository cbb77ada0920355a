"""The regimes of an autoregressive HMM, from which a switching model starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.gaussian_chain.roots import Rooted
from latentmix.models.hmm import logs
from latentmix.models.hmm.trellis import Trellis
from latentmix.models.state_space.equations import Sums, least_squares
from latentmix.models.state_space.parameters import System
from latentmix.models.switching.bound import expected_log_density
from latentmix.numerics import linalg
from latentmix.numerics.linalg import einsum, inner, tiny
from latentmix.numerics.probability import one_hot, safe_counts

_STEPS = 25
# Noisy observations of a linear state need more lags than the state has entries.
_EXTRA_LAGS = 2
_LEAST_COMPLETE_SHARE = 0.4
# Successive starts cycle through these mean lengths of their first, random spells.
_SPELLS = 30, 10, 100, 5
# This share of the pooled residual variance is added to each regime's, so that none collapses.
_POOLED_SHARE = 0.01


def autoregressive_regimes(
    key: Array, number: Array, rows: Rows, linear: System, k: int
) -> Float[Array, "k slots"]:
    """Their probabilities after some steps of EM from random spells. `linear` is a start without regimes."""
    tracks, dtype = tracks_of(rows), rows.x.dtype
    values, is_seen = _leading_parts(rows, linear), (rows.weights > 0)[None]
    latest, lags, has_lags, has_seen_lags = values, [], jnp.ones_like(is_seen), is_seen
    for _ in range(-(-len(linear.centre) // len(values)) + _EXTRA_LAGS):
        lags.append(latest := tracks.before(latest))
        has_lags = ~tracks.starts[None] & tracks.before(has_lags)
        has_seen_lags = is_seen & has_lags & tracks.before(has_seen_lags)
    # Where gaps leave few steps with all their lags, an earlier value stands in for a missing one.
    has_enough = has_seen_lags.mean(where=is_seen, dtype=dtype) > _LEAST_COMPLETE_SHARE
    is_used = jnp.where(has_enough, has_seen_lags, is_seen & has_lags)
    regressors, weights = jnp.vstack(lags), jnp.where(is_used[0], rows.weights, 0)
    zeros, origin = jnp.zeros_like(values[:, None]), jnp.zeros_like(regressors[:, 0])

    def fitted(probs: Array) -> tuple[Array, Array]:
        sums = Sums.of(probs * weights, Rooted(values, zeros), terms=regressors)
        slopes, intercept, covariance = least_squares(sums, origin, np.arange(len(origin)), True)
        return values - einsum("mp,pr->mr", slopes, regressors) - intercept[:, None], covariance

    # The chain is held to long spells. Left free, its states could follow a pattern of gaps.
    spell, (switch_key, label_key) = jnp.array(_SPELLS, dtype)[number % len(_SPELLS)], jax.random.split(key)
    moves = jnp.log((spell * jnp.eye(k, dtype=dtype) + 1 / k) / (spell + 1))

    def step(_: Array, probs: Array) -> Array:
        residuals, covariances = jax.vmap(fitted)(probs)
        floor = _POOLED_SHARE * linalg.diagonal(covariances).mean(0, keepdims=True) + tiny(values) ** 0.5
        covariances = covariances + linalg.diagonal_matrices(floor)
        roots = linalg.cholesky(covariances, linalg.diagonal(covariances))
        log_likelihoods = jax.vmap(lambda root, own: expected_log_density(root, Rooted(own, zeros)))(
            roots, residuals
        )
        return logs.smooth(
            Trellis.of(0 * moves[0], moves, jnp.where(is_used, log_likelihoods, 0), tracks)
        ).marginals

    switches = jax.random.uniform(switch_key, is_used.shape, dtype) < 1 / spell
    (labels,) = tracks.latest(jax.random.randint(label_key, is_used.shape, 0, k), switches)
    return jax.lax.fori_loop(0, _STEPS, step, one_hot(labels, k, dtype))


def _leading_parts(rows: Rows, linear: System) -> Float[Array, "m slots"]:
    """The standardised columns; or if they outnumber the state's entries, estimates of those entries.

    A missing cell has its column's latest value.
    """
    (d, n), emission = linear.emission.matrix.shape, linear.emission
    is_known = rows.is_known
    values = tracks_of(rows).latest(jnp.where(is_known, rows.x - emission.offset[:, None], 0), is_known)
    if d > n:
        values = einsum("dn,dr->nr", emission.matrix / (emission.root**2).sum(1, keepdims=True), values)
    squares = inner(values**2, (rows.weights / rows.weights.sum())[None], 1, keepdims=True)
    return values * jax.lax.rsqrt(safe_counts(squares))
