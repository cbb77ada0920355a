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
from latentmix.models.base.sequential import Ahead, Forecast, SequenceInference
from latentmix.models.state_space import kalman
from latentmix.models.state_space.kalman import Link, Rooted, apply
from latentmix.models.state_space.observations import whiten
from latentmix.models.state_space.parameters import System, check_semidefinite, covariance_of
from latentmix.numerics.batching import is_traced, to_host
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.linalg import einsum, gram, semidefinite_roots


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

    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> Rooted:
        if not isinstance(belief, tuple | list) or len(belief) != 2:
            raise TypeError(
                f"belief must come from an earlier call, or be (mean, covariance), not {belief!r:.60}."
            )
        n = self.state_dim
        mean, spread = (
            cast(to_host(parameter_array(value, (*batch, *shape), "belief")), dtype)
            for value, shape in zip(belief, [(n,), (n, n)], strict=True)
        )
        if isinstance(belief, NormalBelief):
            return Rooted(mean, spread)
        for covariance in () if is_traced(spread) else spread.reshape(-1, n, n):
            check_semidefinite(covariance, "the covariance in belief")
        return Rooted(mean, to_host(_roots(spread.reshape(-1, n, n))).reshape(spread.shape))

    def last_belief(self, system: System, timeline: Timeline) -> NormalBelief:
        links = kalman.forward(system, timeline.rows)
        return or_undefined(
            timeline.is_defined(links.log_prob.ravel()), NormalBelief(*_last(timeline, links))
        )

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
        links = kalman.forward(system, timeline.rows)
        return _filled(system, timeline, links, kalman.smooth(links).mean, jnp.zeros_like(timeline.rows.x))

    def draw_missing(self, system: System, timeline: Timeline, key: Array) -> Array:
        rows, (path_key, noise_key) = timeline.rows, jax.random.split(key)
        links, noise = kalman.forward(system, rows), jax.random.normal(noise_key, rows.x.shape, rows.x.dtype)
        # Whitening projects out what the missing cells leave free, and only that part of the noise is kept.
        centred = system._replace(emission_offset=jnp.zeros_like(system.emission_offset))
        known = whiten(centred, rows.with_gaps_in(einsum("de,er->dr", system.emission_root, noise))).values
        free = noise - jnp.where(rows.weights[None] > 0, known, 0)
        return _filled(system, timeline, links, kalman.draw(links, path_key), free)

    def forecast(self, system: System, timeline: Timeline, ahead: Ahead, steps: int) -> Forecast:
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

        _, by_step = jax.lax.scan(advance, _normal(_last(timeline, links)), length=steps)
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


def _filled(system: System, timeline: Timeline, links: Link, path: Array, free_noise: Array) -> Array:
    """The steps with their missing cells, given the states and the noise that no observed cell tells of."""
    rows, tracks = timeline.rows, timeline.tracks
    states, white = tracks.flat(path), whiten(system, rows)
    # The noise of a missing cell is correlated with that of the observed ones.
    noise = jnp.where(rows.weights[None] > 0, white.values - apply(white.matrix, states), 0) + free_noise
    return timeline.filled(_per_row(timeline, links, tracks.grid(_emitted(system, states, noise))))


def _emitted(system: System, states: Float[Array, "n rows"], noise: Float[Array, "d rows"]) -> Array:
    signal = einsum("dn,nr->dr", system.emission_matrix, states)
    return signal + einsum("de,er->dr", system.emission_root, noise) + system.emission_offset[:, None]


@compiled(is_brief=True)
def _roots(covariances: Array) -> Array:
    return semidefinite_roots(covariances)


def _last(timeline: Timeline, links: Link) -> Rooted:
    return jax.tree.map(lambda grid: timeline.at_ends(Tracks.flat(grid)), links.filtered)


def _normal(states: Rooted) -> Normal:
    """From states with a leading axis, in place of their tracks."""
    return Normal(states.mean, gram(states.root))


def _per_row(timeline: Timeline, links: Link, grids: Any) -> Any:
    return or_undefined(
        timeline.is_defined(links.log_prob.ravel())[timeline.sequences],
        jax.tree.map(timeline.per_row, jax.tree.map(Tracks.flat, grids)),
    )
