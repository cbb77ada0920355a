"""A state-space model's answers about given sequences, and its draws."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.input.arrays import cast
from latentmix.data.input.parameters import parameter_array
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.models.base.continuous import Normal
from latentmix.models.base.overflow import least_log_density, or_undefined
from latentmix.models.base.sequential import Forecast, SequenceInference
from latentmix.models.state_space import kalman
from latentmix.models.state_space.kalman import Link, Rooted, apply
from latentmix.models.state_space.observations import whiten
from latentmix.models.state_space.parameters import System, covariance_of
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, gram


class NormalBelief(NamedTuple):
    """The filtered state. A root keeps what a covariance would round away."""

    mean: Float[Array, "n"]
    root: Float[Array, "n n"]

    @property
    def covariance(self) -> Float[Array, "n n"]:
        products = einsum("...ij,...mj->...im", self.root, self.root)
        return (products + products.mT) / 2


@dataclass(frozen=True)
class StateSpaceInference(SequenceInference):
    state_dim: int

    @property
    def state_size(self) -> int:
        return self.state_dim**2

    def scan_costs(self, lanes: int) -> ScanCosts:
        return ScanCosts(max((2**12 if on_cpu() else 2**20) // (lanes * self.state_size), 32))

    def checked_belief(self, belief: Any, dtype: Any) -> Any:
        if belief is None:
            return None
        if not isinstance(belief, NormalBelief):
            raise TypeError(f"belief must be None or the first result of filter_step, not {belief!r:.60}.")
        mean = parameter_array(belief.mean, (self.state_dim,), "belief")
        root = parameter_array(belief.root, (self.state_dim, self.state_dim), "belief")
        return Rooted(cast(mean, dtype), cast(root, dtype))

    def is_too_far(self, system: System, rows: Rows) -> Bool[Array, "slots"]:
        # The limit includes the state's spread, as an almost exact sensor's noise alone would be too tight.
        states = jnp.hstack([system.initial_root, system.transition_root])
        roots = jnp.hstack([einsum("dn,nm->dm", system.emission_matrix, states), system.emission_root])
        reach = (-2 * least_log_density(rows.x)) ** 0.5 * jnp.sqrt((roots**2).sum(1))
        return (jnp.abs(rows.x - system.emission_offset[:, None]) > reach[:, None]).any(0)

    def log_prob(self, system: System, timeline: Timeline) -> Array:
        return timeline.totals(kalman.forward(system, timeline.rows).log_prob.ravel())

    def filter(self, system: System, timeline: Timeline) -> Normal:
        links = kalman.forward(system, timeline.rows)
        return _normal(_per_row(timeline, links, links.filtered))

    def posterior(self, system: System, timeline: Timeline) -> Normal:
        links = kalman.forward(system, timeline.rows)
        return _normal(_per_row(timeline, links, kalman.smooth(links)))

    def predict(self, system: System, timeline: Timeline) -> Array:
        return self.posterior(system, timeline).mean

    def sample_posterior(self, system: System, timeline: Timeline, key: Array, n: int) -> Array:
        links = kalman.forward(system, timeline.rows)
        paths = map_blocks(
            jax.vmap(partial(kalman.draw, links)), jax.random.split(key, n), 4 * links.filtered.mean.size
        )
        return _per_row(timeline, links, paths.swapaxes(0, 1)).swapaxes(0, 1)

    def impute(self, system: System, timeline: Timeline) -> Array:
        rows, tracks = timeline.rows, timeline.tracks
        links, white = kalman.forward(system, rows), whiten(system, rows)
        states = tracks.flat(kalman.smooth(links).mean)
        # The noise of a missing cell is correlated with that of the observed ones.
        noise = jnp.where(rows.weights[None] > 0, white.values - apply(white.matrix, states), 0)
        guesses = _per_row(timeline, links, tracks.grid(_emitted(system, states, noise)))
        x = timeline.x[timeline.slots]
        return jnp.where(jnp.isnan(x), guesses, x)

    def forecast(self, system: System, timeline: Timeline, steps: int) -> Forecast:
        links = kalman.forward(system, timeline.rows)

        def through(matrix: Array, state: Normal, root: Array) -> Normal:
            covariance = (
                einsum("ai,sij,bj->sab", matrix, state.covariance, matrix) + covariance_of(root)[None]
            )
            return Normal(einsum("ai,si->sa", matrix, state.mean), (covariance + covariance.mT) / 2)

        def advance(state: Normal, _: None) -> tuple[Normal, Forecast]:
            state = through(system.transition_matrix, state, system.transition_root)
            mean, covariance = through(system.emission_matrix, state, system.emission_root)
            return state, Forecast(state, mean + system.emission_offset[None], covariance)

        last = _normal(jax.tree.map(lambda grid: timeline.at_ends(Tracks.flat(grid)), links.filtered))
        _, by_step = jax.lax.scan(advance, last, length=steps)
        forecast = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_step)
        return or_undefined(timeline.is_defined(links.log_prob.ravel()), forecast)

    def filter_step(self, system: System, timeline: Timeline, belief: Any) -> tuple[NormalBelief, Array]:
        row = timeline.rows.take(timeline.slots[:1])
        before = jax.tree.map(
            lambda leaf: leaf[..., None], belief or Rooted(system.initial_mean, system.initial_root)
        )
        link = kalman.advance(
            system, before, jnp.array([belief is None]), row.weights > 0, whiten(system, row)
        )
        return NormalBelief(*(leaf[..., 0] for leaf in link.filtered)), link.log_prob[0]

    def sample(
        self, key: Array, system: System, firsts: Array, covariates: Array | None
    ) -> tuple[Array, Array]:
        size, d = self.state_dim, len(system.emission_root)
        pushes, noise = jnp.split(
            jax.random.normal(key, (len(firsts), size + d), system.centre.dtype), [size], 1
        )

        def advance(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            is_first, push = step
            moved = (system.transition_matrix * state[None] + system.transition_root * push[None]).sum(1)
            state = jnp.where(
                is_first, system.initial_mean + (system.initial_root * push[None]).sum(1), moved
            )
            return state, state

        _, states = jax.lax.scan(advance, system.initial_mean, (firsts, pushes))
        return _emitted(system, states.T, noise.T).T, states


def _emitted(system: System, states: Float[Array, "n rows"], noise: Float[Array, "d rows"]) -> Array:
    signal = einsum("dn,nr->dr", system.emission_matrix, states)
    return signal + einsum("de,er->dr", system.emission_root, noise) + system.emission_offset[:, None]


def _normal(states: Rooted) -> Normal:
    """From states with a leading axis, in place of their tracks."""
    return Normal(states.mean, gram(states.root))


def _per_row(timeline: Timeline, links: Link, grids: Any) -> Any:
    return or_undefined(
        timeline.is_defined(links.log_prob.ravel())[timeline.sequences],
        jax.tree.map(timeline.per_row, jax.tree.map(Tracks.flat, grids)),
    )
