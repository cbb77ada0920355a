"""Structured mean field (Ghahramani and Hinton, 2000): one chain of regimes and one of states, in turn.

Given the regimes' probabilities, the best distribution of the states is a Gaussian chain. Given that, the
best distribution of the regimes is a Markov chain. Neither update can lower the bound.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.base.composite import within_labels
from latentmix.models.gaussian_chain import kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.kalman import Smoothed
from latentmix.models.gaussian_chain.roots import Rooted, apply, compose, identity, joined, orthogonalised
from latentmix.models.gaussian_chain.steps import Evidence, Transition
from latentmix.models.hmm import logs, trellis
from latentmix.models.hmm.trellis import Trellis
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.observations import evidence_of
from latentmix.models.switching import filtering
from latentmix.models.switching.parameters import Working
from latentmix.numerics import linalg
from latentmix.numerics.batching import any_lane
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import log
from latentmix.numerics.reducing import total

Probs = Float[Array, "k slots"]
_MOST_SWEEPS, _SETTLED_PROBABILITY = 50, 1e-3


class States(NamedTuple):
    smoothed: Smoothed
    pushes: Rooted
    """For each regime, on a leading axis: z[t] less that regime's prediction of it from z[t - 1].

    Its root is over the same standard normal variables as `smoothed.before`'s, which gives their covariance.
    """


class Sweep(NamedTuple):
    states: States
    log_likelihoods: Probs
    """The expected log-density of the move into each step, under each regime."""
    regimes: trellis.Smoothed
    bounds: Float[Array, "slots"]
    """They add up to each sequence's bound."""


def counted_moves(params: Working, rows: Rows) -> Bool[Array, "slots"]:
    """The steps whose move is in the bound.

    Those after a sequence's last observation integrate to one, where mean field would suppress switches.
    """
    tracks = tracks_of(rows)
    return ~tracks.starts if len(params.initial) == 1 else ~tracks.starts & ~tracks.trailing(rows.weights > 0)


def chain_given(params: Working, probs: Probs, rows: Rows) -> Chain:
    """A move's expected log-density is a Gaussian transition, plus evidence about the state before it.

    With y = z[t] - matrix @ z[t - 1] - offset for the regimes' average dynamics, that density is
    -|P y + L z[t - 1] - v|^2 / 2, where P, L and v stack each regime's whitened rows times the root of its
    probability. Least squares in y gives the transition, and its residual is the evidence.
    """
    system, tracks, (k, n, _) = params.system, tracks_of(rows), params.system.transition.matrix.shape
    matrices, _, offsets, roots, *_ = system.transition
    # The regimes are taken relative to their average, so that what they share loses no digits.
    matrix, offset, whiteners = matrices.mean(0), offsets.mean(0), linalg.invert_lower(roots)
    departures = jnp.concatenate([matrix[None] - matrices, (offsets - offset[None])[:, :, None]], 2)
    columns = jnp.concatenate([whiteners, einsum("kab,kbc->kac", whiteners, departures)], 2)
    weighted = (jnp.moveaxis(columns, 2, 0)[..., None] * safe_sqrt(probs)[None, :, None]).reshape(
        2 * n + 1, k * n, -1
    )
    # The added columns count for nothing in the inner product, and record the least-squares solution.
    stacked = joined([weighted, jnp.eye(2 * n + 1, n, dtype=probs.dtype)[:, :, None]], 1)
    counted = (jnp.arange((k + 1) * n) < k * n).astype(probs.dtype)[:, None]
    along, left, units, *_ = orthogonalised(stacked, n, None, lambda _, pivot: (pivot, counted))
    evidence_matrix, slopes = jnp.split(left[n:-1].swapaxes(0, 1), [k * n])
    evidence_values, offset_excess = jnp.split(left[-1], [k * n])
    push = Rooted(offset[:, None] - offset_excess, units[:, k * n :].swapaxes(0, 1))
    transition = Transition(matrix[:, :, None] + slopes, push)

    log_volumes = jnp.log(linalg.diagonal(whiteners)).sum(1, keepdims=True)
    log_scale = total(probs * log_volumes) - total(jnp.log(total(identity(n, probs.dtype) * along[:n])))
    of_move = Evidence(evidence_matrix, evidence_values, log_scale).where(counted_moves(params, rows))
    of_next = jax.tree.map(tracks.after, of_move)
    of_step = evidence_of(system.emission, rows, params.no_terms)
    of_step = of_step.where(rows.weights > 0)
    matrix, values = joined([of_step.matrix, of_next.matrix]), joined([of_step.values, of_next.values])
    both = Evidence(matrix, values, of_step.log_scale + of_next.log_scale)
    of_states = tracks._replace(first=tracks.first and filtering.state_of(tracks.first).compact())
    return Chain.of(system.first_state(), transition, both, jnp.ones(1, bool), of_states)


def states_given(params: Working, probs: Probs, rows: Rows) -> States:
    chain = chain_given(params, probs, rows)
    smoothed, (matrix, (offset, _, _)) = kalman.smooth(chain, kalman.forward(chain)), chain.transition

    def under(regime: Equation) -> Rooted:
        slopes, (mean, root, _) = matrix - regime.matrix[:, :, None], smoothed.before
        shift = apply(slopes, mean) + (offset - regime.offset[:, None])
        return Rooted(smoothed.push.mean + shift, smoothed.push.root + compose(slopes, root))

    residual = Rooted(*(leaf[: len(rows.x)] for leaf in smoothed.residual[:2]))
    return States(smoothed._replace(residual=residual), jax.vmap(under)(params.system.transition))


def sweep(params: Working, probs: Probs, rows: Rows) -> Sweep:
    states = states_given(params, probs, rows)
    log_likelihoods = jax.vmap(expected_log_density)(params.system.transition.root, states.pushes)
    log_likelihoods = jnp.where(counted_moves(params, rows)[None], log_likelihoods, 0)
    found = trellis_of(params, log_likelihoods, rows)
    regimes = logs.smooth(found)
    # Each chain's normalizer holds the expected log-density of the moves, which the bound counts once.
    of_regimes = found.log_probs(regimes.normalisers) - total(probs * log_likelihoods)
    return Sweep(states, log_likelihoods, regimes, states.smoothed.log_prob + of_regimes)


def first_guess(params: Working, rows: Rows) -> Probs:
    """From the filter, which gives each regime a state of its own. Mean field seldom moves a switch far."""
    return logs.smooth(trellis_of(params, filtering.forward(params, rows).log_likelihoods, rows)).marginals


def converged_regimes(params: Working, rows: Rows) -> Probs:
    """The regimes' probabilities after many sweeps. The bound is flat in them, so they need no gradient."""
    params, rows = jax.lax.stop_gradient((params, rows))

    def goes_on(carried: Any) -> Array:
        return any_lane((carried[0] < _MOST_SWEEPS) & carried[1])

    def turn(carried: Any) -> Any:
        count, _, probs = carried
        new = sweep(params, probs, rows).regimes.marginals
        return count + 1, (jnp.abs(new - probs) > _SETTLED_PROBABILITY).any(), new

    return jax.lax.while_loop(goes_on, turn, (jnp.int32(0), jnp.array(True), first_guess(params, rows)))[2]


def expected_log_density(root: Float[Array, "n n"], residuals: Rooted) -> Float[Array, "slots"]:
    """Under a Gaussian of mean zero, without the constant that all regimes share."""
    whitener = linalg.invert_lower(root[None])[0]
    white = compose(whitener[:, :, None], jnp.concatenate([residuals.mean[:, None], residuals.root], 1))
    return jnp.log(jnp.diagonal(whitener)).sum() - total(total(white**2)) / 2


def trellis_of(params: Working, log_likelihoods: Probs, rows: Rows) -> Trellis:
    tracks = tracks_of(rows)
    tracks = tracks._replace(first=tracks.first and tracks.first.log_probs)
    return Trellis.of(
        log(params.initial), log(params.transitions), within_labels(log_likelihoods, rows), tracks
    )
