"""A switching model's answers about given sequences, and its draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.timeline import Timeline
from latentmix.models.base.overflow import or_undefined
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.roots import Vectors
from latentmix.models.hmm import inference, logs
from latentmix.models.hmm.trellis import Trellis
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.observations import emitted
from latentmix.models.state_space.scoring import (
    Future,
    StateSpaceInference,
    by_sequence,
    checked_own_belief,
    only_step,
    rows_of,
)
from latentmix.models.switching import bound, filtering
from latentmix.models.switching.filtering import RegimeBelief
from latentmix.models.switching.parameters import Working
from latentmix.numerics.probability import inverse_cdf


class SwitchingInference(StateSpaceInference):
    """Results given whole sequences come from mean field, and those given earlier steps from the filter."""

    def emission(self, params: Working, covariates: Any) -> tuple[Equation, Vectors]:
        return params.system.emission, params.no_terms

    def chain(self, params: Working, rows: Rows) -> Chain:
        return bound.chain_given(params, bound.converged_regimes(params, rows), rows)

    def state_roots(self, params: Working) -> Array:
        return jnp.hstack([params.system.initial_root, *params.system.transition.root])

    def _sweep(self, params: Working, timeline: Timeline) -> bound.Sweep:
        rows = rows_of(timeline)
        return bound.sweep(params, bound.converged_regimes(params, rows), rows)

    def _trellis(self, params: Working, timeline: Timeline) -> Trellis:
        """Inside a gap the regimes follow their chain alone.

        There, mean field's states only echo the regimes that they were inferred under, and confirm them.
        """
        rows = rows_of(timeline)
        tracks, is_missing = tracks_of(rows), rows.weights == 0
        is_inside = is_missing & tracks.before(is_missing) & tracks.after(is_missing)
        log_likelihoods = jnp.where(is_inside[None], 0, self._sweep(params, timeline).log_likelihoods)
        return bound.trellis_of(params, log_likelihoods, rows)

    def log_prob(self, params: Working, timeline: Timeline) -> Array:
        bounds = self._sweep(params, timeline).bounds
        if timeline.tracks.first is None:
            return timeline.totals(bounds)
        # A belief enters as an added step before the first row. Its term of the bound is given to that row.
        of_added = timeline.tracks.before(jnp.where(timeline.tracks.starts, bounds, 0))
        return timeline.totals(bounds + of_added)

    def posterior(self, params: Working, timeline: Timeline) -> Array:
        regimes = logs.smooth(trellis := self._trellis(params, timeline))
        return inference.per_row(trellis, timeline, regimes.normalisers, regimes.marginals)

    def predict(self, params: Working, timeline: Timeline) -> Array:
        return inference.predict(self._trellis(params, timeline), timeline)

    def sample_posterior(self, params: Working, timeline: Timeline, key: Array, n: int) -> Array:
        return inference.sample_posterior(self._trellis(params, timeline), timeline, key, n)

    def filter(self, params: Working, timeline: Timeline) -> Array:
        found = filtering.forward(params, rows_of(timeline))
        is_defined = timeline.is_defined(found.log_probs)[timeline.sequences]
        return or_undefined(is_defined, timeline.per_row(found.beliefs.probs))

    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> RegimeBelief:
        k, n = self.model.k, self.model.state_dim
        return checked_own_belief(RegimeBelief, belief, ((k,), (k, n), (k, n, n)), batch, dtype)

    def _last(self, params: Working, timeline: Timeline) -> tuple[Array, RegimeBelief]:
        found = filtering.forward(params, rows_of(timeline))
        return found.log_probs, jax.tree.map(lambda leaf: leaf[..., timeline.last_slots], found.beliefs)

    def last_belief(self, params: Working, timeline: Timeline) -> RegimeBelief:
        return by_sequence(timeline, *self._last(params, timeline))

    def filter_step(self, params: Working, timeline: Timeline, belief: Any) -> tuple[RegimeBelief, Array]:
        beliefs, _, log_probs = filtering.forward(params, only_step(timeline, belief))
        return jax.tree.map(lambda leaf: leaf[..., -1], (beliefs, log_probs))

    def future(self, params: Working, timeline: Timeline, covariates: Any, steps: int) -> Future:
        """Merging loses no mean or covariance, so these are exact given the filter's last belief."""

        def advance(belief: RegimeBelief, _: None) -> tuple[RegimeBelief, Any]:
            belief = filtering.moved(params, belief)
            return belief, (filtering.state_of(belief), belief.probs)

        log_probs, last = self._last(params, timeline)
        states, regimes = jax.lax.scan(advance, last, length=steps)[1]
        return Future(states, log_probs, regimes)

    def sample(self, key: Array, params: Working, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        system, keys = params.system, jax.random.split(key)
        (d, n), dtype = system.emission.matrix.shape, system.centre.dtype
        white, noise = jnp.split(jax.random.normal(keys[0], (len(firsts), n + d), dtype), [n], 1)

        def advance(carried: tuple[Array, Array], step: Any) -> tuple[Any, Any]:
            (regime, state), (is_first, quantile, white) = carried, step
            probs = jnp.where(is_first, params.initial, params.transitions[regime])
            (regime,) = inverse_cdf(probs, quantile[None]).astype(jnp.int32)
            moved = emitted(
                params.in_regime(regime).transition, state[:, None], params.no_terms, white[:, None]
            )
            state = jnp.where(is_first, system.first_state().at(white[:, None]), moved)[:, 0]
            return (regime, state), (regime, state)

        steps = firsts, jax.random.uniform(keys[1], firsts.shape, dtype), white
        regimes, states = jax.lax.scan(advance, (jnp.int32(0), system.initial_mean), steps)[1]
        return emitted(system.emission, states.T, params.no_terms, noise.T).T, regimes
