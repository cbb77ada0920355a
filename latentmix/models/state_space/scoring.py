"""What the models with a continuous state answer about given sequences. They differ only in their chains."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.input.arrays import cast
from latentmix.data.input.parameters import check_covariances, parameter_array
from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.table import pad_rows
from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.models.base.continuous import Normal
from latentmix.models.base.objective import Totals
from latentmix.models.base.overflow import least_log_density, or_undefined
from latentmix.models.base.sequence_inference import Ahead, Forecast, SequenceInference
from latentmix.models.gaussian_chain import diffuse, inference, kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.kalman import Filtered
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, apply
from latentmix.models.state_space.equations import Equation, covariance_of
from latentmix.models.state_space.observations import emitted, evidence_of, signal, whitened
from latentmix.numerics.batching import to_host
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import einsum, inner, semidefinite_roots


class NormalBelief(NamedTuple):
    """The filtered state. A root keeps what a covariance would round away."""

    mean: Float[Array, "n"]
    root: Float[Array, "n n"]
    diffuse: Bool[Array, "n"] | None = None
    """For a diffuse first state, the columns of the root that still stand for an infinite variance."""

    @property
    def covariance(self) -> Float[Array, "n n"]:
        n, batch = self.mean.shape[-1], self.mean.ndim - 1
        state = jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf.reshape(-1, *leaf.shape[batch:]), 0, -1), Rooted(*self)
        )
        return jnp.moveaxis(inference.covariances(state), -1, 0).reshape(*self.mean.shape, n)


class Marginals(NamedTuple):
    """Of each column by itself."""

    mean: Float[Array, "steps d"]
    variance: Float[Array, "steps d"]


class Future(NamedTuple):
    states: Rooted
    """With a leading axis of the steps to come, and the sequences on the last."""
    log_probs: Float[Array, "slots"]
    """Of the steps so far."""
    regimes: Float[Array, "steps k sequences"] | None = None


@dataclass(frozen=True)
class StateSpaceInference(SequenceInference):
    model: Any

    @abstractmethod
    def chain(self, params: Any, rows: Rows) -> Chain: ...

    @abstractmethod
    def emission(self, params: Any, covariates: Any) -> tuple[Equation, Vectors]:
        """With its terms, from (width, rows) covariates."""

    @abstractmethod
    def state_roots(self, params: Any) -> Float[Array, "n m"]:
        """About how widely the state may vary at any one step, given the one before."""

    @abstractmethod
    def future(self, params: Any, timeline: Timeline, covariates: Any, steps: int) -> Future:
        """`covariates` are (steps, width, sequences), or None."""

    @property
    def state_size(self) -> int:
        return self.model.state_dim**2

    def scan_costs(self, lanes: int) -> ScanCosts:
        return inference.scan_costs(self.model.state_dim, lanes, self.model.parallel)

    def chain_of(self, params: Any, timeline: Timeline) -> Chain:
        return self.chain(params, rows_of(timeline))

    def totals(self, params: Any, rows: Rows) -> Totals:
        """The log-likelihood of a fit's rows, by the filter alone."""
        log_probs, weights = kalman.forward(self.chain(params, rows)).links.log_prob, rows.weights
        return Totals(inner(tracks_of(rows).grid(weights), log_probs, (0, 1)), weights.sum(keepdims=True))

    def is_too_far(self, params: Any, rows: Rows) -> Bool[Array, "slots"]:
        # The limit includes the state's spread, as an almost exact sensor's noise alone would be too tight.
        emission, terms = self.emission(params, rows.covariates)
        roots = jnp.hstack([einsum("dn,nm->dm", emission.matrix, self.state_roots(params)), emission.root])
        reach = (-2 * least_log_density(rows.x)) ** 0.5 * jnp.sqrt((roots**2).sum(1))
        return (jnp.abs(rows.x - emission.shifts(terms)) > reach[:, None]).any(0)

    def log_prob(self, params: Any, timeline: Timeline) -> Array:
        return inference.log_prob(self.chain_of(params, timeline), timeline)

    def filter(self, params: Any, timeline: Timeline) -> Any:
        return inference.filtered(self.chain_of(params, timeline), timeline)

    def states(self, params: Any, timeline: Timeline) -> Normal:
        return inference.posterior(self.chain_of(params, timeline), timeline)

    def posterior(self, params: Any, timeline: Timeline) -> Any:
        return self.states(params, timeline)

    def predict(self, params: Any, timeline: Timeline) -> Array:
        return inference.predict(self.chain_of(params, timeline), timeline)

    def sample_posterior(self, params: Any, timeline: Timeline, key: Array, n: int) -> Array:
        return inference.sample_posterior(self.chain_of(params, timeline), timeline, key, n)

    def signals(self, params: Any, timeline: Timeline) -> Marginals:
        """Each column without its noise, given its whole sequence."""
        found = kalman.forward(chain := self.chain_of(params, timeline))
        emission, terms = self.emission(params, rows_of(timeline).covariates)
        mean, root, _ = signal(emission, kalman.smooth(chain, found).state, terms)
        variance = jnp.where(_is_undetermined(emission, found), jnp.inf, (root**2).sum(1))
        return inference.per_row(timeline, found, Marginals(mean, variance))

    def impute(self, params: Any, timeline: Timeline) -> Array:
        found = kalman.forward(chain := self.chain_of(params, timeline))
        return self._filled(params, timeline, found, kalman.smooth(chain, found).state.mean, 0)

    def draw_missing(self, params: Any, timeline: Timeline, key: Array) -> Array:
        rows, chain = rows_of(timeline), self.chain_of(params, timeline)
        emission, (path_key, key) = self.emission(params, rows.covariates)[0], jax.random.split(key)
        noise = jax.random.normal(key, rows.x.shape, rows.x.dtype)
        # Whitening projects out what the missing cells leave free, and only that part of the noise is kept.
        known = whitened(emission, rows.with_gaps_in(einsum("de,er->dr", emission.root, noise))).values
        free = noise - jnp.where(rows.weights[None] > 0, known, 0)
        return self._filled(
            params, timeline, kalman.forward(chain), Tracks.flat(kalman.draw(chain, path_key)), free
        )

    def forecast(self, params: Any, timeline: Timeline, ahead: Ahead, steps: int) -> Forecast:
        def at_step(state: Rooted, regimes: Any, emission: Equation, clean: Rooted) -> Forecast:
            covariance = inference.covariances(clean) + covariance_of(emission.root)[:, :, None]
            latent = Normal(state.mean, inference.covariances(state)) if regimes is None else regimes
            return Forecast(latent, _determined_mean(clean), covariance)

        return self._ahead(at_step, params, timeline, ahead, steps)

    def brief_forecast(self, params: Any, timeline: Timeline, ahead: Ahead, steps: int) -> Marginals:
        def at_step(state: Rooted, regimes: Any, emission: Equation, clean: Rooted) -> Marginals:
            variance = (clean.root**2).sum(1) + (emission.root**2).sum(1)[:, None]
            if clean.diffuse is not None:
                variance = jnp.where(diffuse.sizes(clean.root, clean.diffuse) > 0, jnp.inf, variance)
            return Marginals(_determined_mean(clean), variance)

        return self._ahead(at_step, params, timeline, ahead, steps)

    def _ahead(self, at_step: Any, params: Any, timeline: Timeline, ahead: Ahead, steps: int) -> Any:
        covariates = ahead.covariates
        if covariates is not None:
            covariates = jnp.moveaxis(pad_rows(covariates, len(timeline.last_slots), "edge"), 0, -1)
        future = self.future(params, timeline, covariates, steps)

        def one(state: Rooted, regimes: Any, covariates: Any) -> Any:
            emission, terms = self.emission(params, covariates)
            return at_step(state, regimes, emission, signal(emission, state, terms))

        results = jax.vmap(one)(future.states, future.regimes, covariates)
        by_sequence = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), results)
        return or_undefined(timeline.is_defined(future.log_probs), by_sequence)

    def _filled(
        self, params: Any, timeline: Timeline, found: Filtered, states: Vectors, free_noise: Any
    ) -> Array:
        """The steps with their missing cells, given the states and the noise that no cell tells of."""
        rows = rows_of(timeline)
        emission, terms = self.emission(params, rows.covariates)
        evidence = evidence_of(emission, rows, terms)
        # The noise of a missing cell is correlated with that of the observed ones.
        noise = (
            jnp.where(rows.weights[None] > 0, evidence.values - apply(evidence.matrix, states), 0)
            + free_noise
        )
        cells = jnp.where(_is_undetermined(emission, found), jnp.nan, emitted(emission, states, terms, noise))
        return timeline.filled(inference.per_row(timeline, found, cells))


def rows_of(timeline: Timeline) -> Rows:
    """A missing step keeps its own covariates, which still drive the state."""
    return timeline.rows._replace(covariates=timeline.raw_rows.covariates)


def checked_state(
    belief: Any, n: int, batch: tuple[int, ...], dtype: Any, is_diffuse: bool = False
) -> Rooted:
    """From a `NormalBelief`, or a mean and a covariance."""
    if not isinstance(belief, NormalBelief) and (not isinstance(belief, tuple | list) or len(belief) != 2):
        raise TypeError(
            f"belief must come from an earlier call, or be (mean, covariance), not {belief!r:.60}."
        )
    mean, spread = (
        _belief_array(value, batch + shape, dtype)
        for value, shape in zip(belief, [(n,), (n, n)], strict=False)
    )
    flags: Any = getattr(belief, "diffuse", None)
    if flags is not None and not is_diffuse:
        raise ValueError(
            "belief is from a model with a diffuse first state; pass (belief.mean, belief.covariance)."
        )
    if not isinstance(belief, NormalBelief):
        check_covariances(spread, "the covariance in belief")
        spread = to_host(_roots(spread.reshape(-1, n, n))).reshape(spread.shape)
    flags = np.zeros(mean.shape, bool) if is_diffuse and flags is None else to_host(flags)
    return Rooted(mean, spread, flags)


def checked_own_belief(kind: Any, belief: Any, shapes: Any, batch: tuple[int, ...], dtype: Any) -> Any:
    """For a belief of the type `kind`, which users do not write by hand. `shapes` are those of its fields."""
    if not isinstance(belief, kind):
        raise TypeError(f"belief must come from an earlier call of this model, not be {belief!r:.60}.")
    return kind(
        *(_belief_array(own, batch + shape, dtype) for own, shape in zip(belief, shapes, strict=True))
    )


def _belief_array(value: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return cast(to_host(parameter_array(value, shape, "belief")), dtype)


def by_sequence(timeline: Timeline, log_probs: Float[Array, "slots"], belief: Any) -> Any:
    """From a belief with the sequences on its last axis."""
    leading = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), belief)
    return or_undefined(timeline.is_defined(log_probs), leading)


def only_step(timeline: Timeline, belief: Any) -> Rows:
    """The one step of a timeline. With a belief, a missing step that starts from it comes first."""
    rows = rows_of(timeline).take(jnp.tile(timeline.slots[:1], 1 if belief is None else 2))
    if belief is None:
        return rows
    first, is_added = jax.tree.map(lambda leaf: leaf[..., None], belief), jnp.array([True, False])
    tracks = tracks_of(rows)._replace(first=first, starts=is_added)
    return rows._replace(weights=jnp.where(is_added, 0, rows.weights), tracks=tracks)


def _determined_mean(values: Rooted) -> Vectors:
    """NaN where a diffuse first state still leaves a value free."""
    if values.diffuse is None:
        return values.mean
    return jnp.where(diffuse.sizes(values.root, values.diffuse) > 0, jnp.nan, values.mean)


def _is_undetermined(emission: Equation, found: Filtered) -> Bool[Array, "d #slots"]:
    if (directions := kalman.undetermined(found)) is None:
        return jnp.zeros((len(emission.matrix), 1), bool)
    terms = einsum("dn,nr->dr", jnp.abs(emission.matrix), jnp.abs(directions))
    return jnp.abs(einsum("dn,nr->dr", emission.matrix, directions)) > diffuse.tolerance(terms) * terms


@compiled(is_brief=True)
def _roots(covariances: Array) -> Array:
    return semidefinite_roots(covariances)
