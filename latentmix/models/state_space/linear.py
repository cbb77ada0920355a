"""The linear model's chain, its beliefs and its draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.timeline import Timeline
from latentmix.models.gaussian_chain import inference, kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, apply
from latentmix.models.gaussian_chain.steps import Transition, predicted
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.observations import emitted, evidence_of
from latentmix.models.state_space.parameters import System
from latentmix.models.state_space.scoring import (
    Future,
    NormalBelief,
    StateSpaceInference,
    by_sequence,
    checked_state,
    only_step,
)


class LinearInference(StateSpaceInference):
    def terms(self, system: System, covariates: Any) -> tuple[Vectors, Vectors]:
        """Of the transitions, and of the emissions."""
        of_transitions = system.transition.terms(self.model.transitions_on, covariates)
        return of_transitions, self.emission(system, covariates)[1]

    def emission(self, system: System, covariates: Any) -> tuple[Equation, Vectors]:
        return system.emission, system.emission.terms(self.model.emissions_on, covariates)

    def chain(self, system: System, rows: Rows) -> Chain:
        of_transitions, of_emissions = self.terms(system, rows.covariates)
        return Chain.of(
            system.first_state(self.model._is_diffuse),
            system.transition.as_transition(of_transitions),
            evidence_of(system.emission, rows, of_emissions),
            rows.weights > 0,
            tracks_of(rows),
        )

    def must_not_cut(self, published: Any, steps: int) -> Any:
        is_open = self.model.parallel is None
        return is_open and inference.grows_too_fast_to_cut(published.transition_matrix, steps)

    def state_roots(self, system: System) -> Array:
        return jnp.hstack([system.initial_root, system.transition.root])

    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> Rooted:
        return checked_state(belief, self.model.state_dim, batch, dtype, self.model._is_diffuse)

    def last_belief(self, system: System, timeline: Timeline) -> NormalBelief:
        found = kalman.forward(self.chain_of(system, timeline))
        belief = NormalBelief(*inference.last_states(timeline, found))
        return by_sequence(timeline, found.links.log_prob.ravel(), belief)

    def filter_step(self, system: System, timeline: Timeline, belief: Any) -> tuple[NormalBelief, Array]:
        links = kalman.forward(self.chain(system, only_step(timeline, belief))).links
        return jax.tree.map(lambda leaf: leaf[-1, ..., 0], (NormalBelief(*links.filtered), links.log_prob))

    def future(self, system: System, timeline: Timeline, covariates: Any, steps: int) -> Future:
        found = kalman.forward(chain := self.chain_of(system, timeline))

        def advance(state: Rooted, covariates: Any) -> tuple[Rooted, Rooted]:
            matrix, push = system.transition.as_transition(self.terms(system, covariates)[0])
            transition = Transition(matrix, push._replace(diffuse=chain.transition.push.diffuse))
            state = predicted(state, transition, jnp.zeros(1, bool), keeps_back=False).state
            return state, state

        states = jax.lax.scan(advance, inference.last_states(timeline, found), covariates, length=steps)[1]
        return Future(states, found.links.log_prob.ravel())

    def sample(self, key: Array, system: System, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        d, n = system.emission.matrix.shape
        terms = self.terms(system, None if covariates is None else covariates.T)
        white, noise = jnp.split(jax.random.normal(key, (len(firsts), n + d), system.centre.dtype).T, [n])
        (matrix, push), first = system.transition.as_transition(terms[0]), system.first_state()
        starts = first.mean if self.model._is_diffuse else first.at(white)

        def advance(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            is_first, pushed = step
            state = jnp.where(is_first, 0, apply(matrix, state[:, None])[:, 0]) + pushed
            return state, state

        pushes = jnp.where(firsts[None], starts, push.at(white))
        _, states = jax.lax.scan(advance, system.initial_mean, (firsts, pushes.T))
        return emitted(system.emission, states.T, terms[1], noise).T, states
