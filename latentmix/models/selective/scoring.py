"""A selective model's chain, its beliefs, its forecasts and its draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.timeline import Timeline
from latentmix.models.gaussian_chain import inference, kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, apply, merged, where_tracks, with_tracks
from latentmix.models.gaussian_chain.steps import predicted, updated
from latentmix.models.selective.dynamics import Recent, Selection, Working, recent_values, with_newest
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.observations import emitted, evidence_of
from latentmix.models.state_space.scoring import (
    Future,
    NormalBelief,
    StateSpaceInference,
    by_sequence,
    checked_own_belief,
    only_step,
    rows_of,
)

# A forecast's error is then about a thirtieth of the spread that the unknown observations add to it.
_FORECAST_PATHS = 1024


class SelectiveBelief(NamedTuple):
    """The filtered state, and the latest observations as the network gets them."""

    mean: Float[Array, "n"]
    root: Float[Array, "n n"]
    recent: Float[Array, "lags d"]

    @property
    def covariance(self) -> Float[Array, "n n"]:
        return NormalBelief(self.mean, self.root).covariance


class SelectiveInference(StateSpaceInference):
    def emission(self, params: Working, covariates: Any) -> tuple[Equation, Vectors]:
        return params.emission, params.emission.terms(self.model.on, covariates)

    def selection(self, params: Working, terms: Vectors, recent: Recent) -> Selection:
        return Selection.of(self.model._network, params, terms, recent)

    def chain(self, params: Working, rows: Rows) -> Chain:
        tracks, (emission, terms) = tracks_of(rows), self.emission(params, rows.covariates)
        recent = recent_values(params, self.model.lags, rows)
        before = jnp.where(tracks.starts[None, None], 0, tracks.before(recent)) if len(recent) else recent
        selection, evidence = self.selection(params, terms, before), evidence_of(emission, rows, terms)
        tracks = tracks._replace(first=tracks.first and Rooted(*tracks.first[:2]))
        return Chain.of(selection.stationary, selection.transition, evidence, rows.weights > 0, tracks)

    def state_roots(self, params: Working) -> Array:
        return jnp.eye(len(params.rates), dtype=params.rates.dtype)

    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> SelectiveBelief:
        n = self.model.state_dim
        shapes = (n,), (n, n), (self.model.lags, "columns")
        return checked_own_belief(SelectiveBelief, belief, shapes, batch, dtype)

    def _last(self, params: Working, timeline: Timeline) -> tuple[Array, SelectiveBelief]:
        found, slots = kalman.forward(self.chain_of(params, timeline)), timeline.last_slots
        recent = with_tracks(recent_values(params, self.model.lags, rows_of(timeline)), len(timeline.x))
        return found.links.log_prob.ravel(), SelectiveBelief(
            *inference.last_states(timeline, found)[:2], recent[..., slots]
        )

    def last_belief(self, params: Working, timeline: Timeline) -> SelectiveBelief:
        return by_sequence(timeline, *self._last(params, timeline))

    def filter_step(self, params: Working, timeline: Timeline, belief: Any) -> tuple[SelectiveBelief, Array]:
        rows = only_step(timeline, belief)
        links = kalman.forward(self.chain(params, rows)).links
        recent = recent_values(params, self.model.lags, rows)
        mean, root, _ = links.filtered
        return SelectiveBelief(mean[-1, :, 0], root[-1, :, :, 0], recent[..., -1]), links.log_prob[-1, 0]

    def future(self, params: Working, timeline: Timeline, covariates: Any, steps: int) -> Future:
        """Later transitions depend on observations yet to come, so those are drawn, and filtered in turn."""
        log_probs, last = self._last(params, timeline)
        (d, n), dtype = params.emission.matrix.shape, params.rates.dtype
        paths, no = _FORECAST_PATHS if self.model.lags else 1, jnp.zeros(1, bool)

        def for_paths(leaf: Array) -> Array:
            return jnp.repeat(leaf, paths, axis=-1)

        def advance(belief: SelectiveBelief, given: Any) -> tuple[SelectiveBelief, Rooted]:
            key, covariates = given
            emission, terms = self.emission(params, jax.tree.map(for_paths, covariates))
            transition = self.selection(params, terms, belief.recent).transition
            state = predicted(Rooted(*belief[:2]), transition, no, keeps_back=False).state
            if paths == 1:
                return SelectiveBelief(*state[:2], belief.recent), state
            # Every sequence gets the same draws, so its forecast does not depend on the others.
            half = jax.random.normal(key, (n + d, paths // 2), dtype)
            white = jnp.tile(jnp.hstack([half, -half]), (1, len(timeline.last_slots)))
            x = emitted(emission, state.at(white[:n]), terms, white[n:])
            after = updated(state, evidence_of(emission, Rows.unweighted(x), terms), ~no).state
            by_path = jax.tree.map(
                lambda leaf: jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], -1, paths), -1, 0), state
            )
            mixed = merged(jnp.full((paths, 1), 1 / paths, dtype), by_path).compact()
            return SelectiveBelief(*after[:2], with_newest(params, belief.recent, x)), mixed

        keys = jax.random.split(jax.random.key(0), steps)
        return Future(jax.lax.scan(advance, jax.tree.map(for_paths, last), (keys, covariates))[1], log_probs)

    def sample(self, key: Array, params: Working, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        (d, n), dtype = params.emission.matrix.shape, params.rates.dtype

        def advance(carried: tuple[Vectors, Recent], step: Any) -> tuple[Any, Any]:
            is_first, white, covariates = jax.tree.map(lambda leaf: leaf[..., None], step)
            state, recent = where_tracks(is_first, placeholders, carried)
            emission, terms = self.emission(params, covariates)
            selection = self.selection(params, terms, recent)
            matrix, push = selection.transition
            state = where_tracks(is_first, selection.stationary, push).at(white[:n]) + apply(matrix, state)
            x = emitted(emission, state, terms, white[n:])
            return (state, with_newest(params, recent, x)), (x[:, 0], state[:, 0])

        placeholders = jnp.zeros((n, 1), dtype), jnp.zeros((self.model.lags, d, 1), dtype)
        steps = firsts, jax.random.normal(key, (len(firsts), n + d), dtype), covariates
        return jax.lax.scan(advance, placeholders, steps)[1]
