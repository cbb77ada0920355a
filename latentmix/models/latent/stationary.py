"""A first state that has the chain's stationary distribution."""

from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import tiny
from latentmix.numerics.probability import has_weight, log, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import SIMPLEX
from latentmix.parameters.fixed import Fixed

_MULTIPLIER_STEPS = 6


@final
class Stationary(StatePrior):
    """It has no parameters of its own. The chain fills them in from its transitions."""

    @property
    def _parameters(self) -> Parameter:
        return Parameter(("k",), SIMPLEX, lambda *_: 0)

    def start(self, counts: StateCounts) -> Array:
        return counts / counts.sum()

    def update(self, params: Array, counts: StateCounts, sums: None, fixed: Fixed) -> Array:
        return params

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        return params


def stationary(transitions: Float[Array, "k k"]) -> tuple[Float[Array, "k"], Float[Array, ""]]:
    """The distribution, and the logarithm of the chain's total weight of spanning trees.

    The elimination subtracts nothing (Grassmann, Taksar and Heyman, 1985), so sticky chains stay accurate.
    """
    k = len(transitions)
    states = jnp.arange(k, dtype=jnp.int32)

    def eliminate(table: Array, last: Array) -> tuple[Array, tuple[Array, Array]]:
        leaving, entering = (jnp.where(states < last, own, 0) for own in (table[last], table[:, last]))
        pivot = jnp.maximum(leaving.sum(), tiny(table) ** 0.5)
        return table + entering[:, None] * (leaving / pivot)[None], (entering, pivot)

    def restore(probs: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        state, entering, pivot = step
        weights = jnp.where(states == state, (probs * entering).sum(), pivot * probs)
        return weights / weights.sum(), jnp.log(weights.sum())

    _, steps = jax.lax.scan(eliminate, transitions, states[1:], reverse=True)
    probs, logs = jax.lax.scan(restore, (states == 0).astype(transitions.dtype), (states[1:], *steps))
    return probs, logs.sum()


def improved_transitions(transitions: Float[Array, "k k"], counts: Any, firsts: Float[Array, "k"]) -> Array:
    """A step toward the maximum of counts . log(transitions) + firsts . log(their stationary distribution).

    A stationary probability is a ratio of two polynomials in the transitions, with positive terms. Jensen's
    inequality bounds the numerator, and a tangent the denominator, which leaves each row a concave problem.
    """

    def both(table: Array) -> Array:
        probs, log_total = stationary(table)
        return jnp.stack([(firsts * log(probs, at_zero=0)).sum(), 0 * log_total]) + firsts.sum() * log_total

    of_numerator, costs = jax.jacrev(both)(transitions)
    masses = jnp.where(transitions > 0, counts + jnp.maximum(transitions * of_numerator, 0), 0)
    is_used = has_weight(masses)

    def shares(multipliers: Array) -> Array:
        return jnp.where(is_used, masses / safe_counts(multipliers + costs), 0)

    def refine(_: Array, multipliers: Array) -> Array:
        # Newton's method on the reciprocal of a row's total, which is nearly linear in its multiplier.
        totals = shares(multipliers).sum(1, keepdims=True)
        slopes = (shares(multipliers) / safe_counts(multipliers + costs)).sum(1, keepdims=True)
        return multipliers + totals * (totals - 1) / safe_counts(slopes)

    # With the lowest cost at zero, a multiplier is positive, and nothing cancels when a cost is added to it.
    costs = jnp.maximum(costs - jnp.where(is_used, costs, costs.max()).min(1, keepdims=True), 0)
    lowest = jnp.where(is_used, masses - costs, 0).max(1, keepdims=True)
    return shares(jax.lax.fori_loop(0, _MULTIPLIER_STEPS, refine, lowest))
