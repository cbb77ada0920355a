"""An HMM's answers about given sequences, and its draws."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.input.arrays import cast
from latentmix.data.input.cells import broken_rows
from latentmix.data.input.parameters import check_probabilities, parameter_array
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import pad_rows
from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts
from latentmix.families.conjugate.views import plain_of
from latentmix.models.base.overflow import least_log_density, or_undefined
from latentmix.models.base.sequence_inference import Ahead, Forecast, LaggedBelief, SequenceInference
from latentmix.models.hmm import forecasts, inference, logs
from latentmix.models.hmm.base import Chained, HMMParams
from latentmix.models.hmm.paths import trace_back
from latentmix.models.hmm.smoothing import scan_costs, smooth
from latentmix.models.hmm.trellis import Trellis, log_total
from latentmix.numerics.batching import namespace, to_host
from latentmix.numerics.blocks import block_keys, map_blocks


class StateBelief(NamedTuple):
    """The filtered state. Logarithms keep one that is very unlikely now, and may be needed later."""

    log_probs: Float[Array, "k"]

    @property
    def probs(self) -> Float[Array, "k"]:
        return jnp.exp(self.log_probs)


@dataclass(frozen=True)
class HMMInference(SequenceInference):
    parts: Chained

    @property
    def _plain(self) -> Chained:
        """A posterior's predictive density is intractable, so the plain model at its mean stands in."""
        model = self.parts.model
        return (
            model._replace(family=plain_of(model.family))._parts if model.family._is_posterior else self.parts
        )

    def _point(self, params: HMMParams) -> HMMParams:
        """Working parameters of `_plain`."""
        return self._plain.to_working(self.parts.mean(params)) if self.parts.family._is_posterior else params

    @property
    def state_size(self) -> int:
        return self.parts.k

    def scan_costs(self, lanes: int) -> ScanCosts:
        return scan_costs(self.parts.k, lanes, self.parts.model.parallel)

    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> Array:
        shape = *batch, self.parts.k
        if isinstance(belief, StateBelief | LaggedBelief):
            return cast(parameter_array(to_host(belief.log_probs), shape, "belief"), dtype)
        probs = to_host(parameter_array(belief, shape, "belief"))
        check_probabilities(probs, "belief")
        with np.errstate(divide="ignore"):
            return cast(namespace(probs).log(probs / probs.sum(-1, keepdims=True)), dtype)

    def last_belief(self, params: HMMParams, timeline: Timeline) -> StateBelief:
        trellis = self._at_point(params, timeline)
        forward = logs.forward(trellis)
        is_defined = timeline.is_defined(trellis.log_probs(forward.normalisers))
        return or_undefined(is_defined, StateBelief(timeline.at_ends(forward.after)))

    def is_too_far(self, params: HMMParams, rows: Rows) -> Bool[Array, "slots"]:
        is_near = (self.parts.log_likelihoods(params, rows, False) > least_log_density(rows.x)).any(0)
        return ~is_near & ~broken_rows(self.parts.violations(rows.x), rows.x)

    def _scored(self, params: HMMParams, timeline: Timeline) -> Trellis:
        """A step outside the family's support makes its sequence undefined."""
        rows = timeline.rows
        outside = broken_rows(self.parts.violations(rows.x), rows.x) & (rows.weights > 0)
        log_likelihoods = jnp.where(outside[None], jnp.nan, self.parts.log_likelihoods(params, rows, False))
        return Trellis.of(*self.parts.log_chain(params, timeline.raw_rows), log_likelihoods, timeline.tracks)

    def _at_point(self, params: HMMParams, timeline: Timeline) -> Trellis:
        return HMMInference(self._plain)._scored(self._point(params), timeline)

    def log_prob(self, params: HMMParams, timeline: Timeline) -> Array:
        return inference.log_prob(self._at_point(params, timeline), timeline)

    def filter(self, params: HMMParams, timeline: Timeline) -> Array:
        return inference.filtered(self._at_point(params, timeline), timeline)

    def predicted(self, params: HMMParams, timeline: Timeline) -> Array:
        return inference.predicted(self._at_point(params, timeline), timeline)

    def posterior(self, params: HMMParams, timeline: Timeline) -> Array:
        return inference.posterior(self._scored(params, timeline), timeline)

    def predict(self, params: HMMParams, timeline: Timeline) -> Array:
        return inference.predict(self._scored(params, timeline), timeline)

    def sample_posterior(self, params: HMMParams, timeline: Timeline, key: Array, n: int) -> Array:
        return inference.sample_posterior(self._scored(params, timeline), timeline, key, n)

    def impute(self, params: HMMParams, timeline: Timeline) -> Array:
        trellis, rows = self._at_point(params, timeline), timeline.raw_rows
        family, emissions, smoothed = self._plain.family, self._point(params).emissions, smooth(trellis)
        floats_per_row = family._kernel(emissions, False, rows.gaps).per_lane
        arrays = rows, smoothed.marginals
        guesses = map_blocks(lambda block: family._fill(emissions, *block), arrays, floats_per_row, axis=-1)
        return timeline.filled(inference.per_row(trellis, timeline, smoothed.normalisers, guesses))

    def draw_missing(self, params: HMMParams, timeline: Timeline, key: Array) -> Array:
        trellis = self._scored(params, timeline)
        rows = timeline.raw_rows
        path_key, key = jax.random.split(key)
        family, forward = self.parts.family, logs.forward(trellis)

        def on_block(arrays: tuple[Rows, Array, Array]) -> Array:
            block, states, numbers = arrays
            return family._draw_missing(block_keys(key, numbers, 1)[0], params.emissions, block, states)

        arrays = rows, trace_back(trellis, forward, path_key), jnp.arange(len(timeline.x))
        drawn = map_blocks(
            on_block, arrays, family._kernel(params.emissions, False, rows.gaps).per_lane, axis=-1
        )
        return timeline.filled(inference.per_row(trellis, timeline, forward.normalisers, drawn))

    def forecast(self, params: HMMParams, timeline: Timeline, ahead: Ahead, steps: int) -> Forecast:
        trellis = self._at_point(params, timeline)
        forward, n = logs.forward(trellis), len(timeline.last_slots)
        last = jnp.exp(timeline.at_ends(forward.after))
        one = partial(forecasts.of_sequence, self._plain, self._point(params), steps, timeline.x.shape[1])
        forecast = jax.vmap(one)(last, jax.tree.map(lambda leaf: pad_rows(leaf, n, "edge"), ahead))
        return or_undefined(timeline.is_defined(trellis.log_probs(forward.normalisers)), forecast)

    def filter_step(self, params: HMMParams, timeline: Timeline, belief: Any) -> tuple[StateBelief, Array]:
        trellis = self._at_point(params, timeline)
        before = trellis.initial if belief is None else belief
        given = (
            trellis.evidence[:, :1],
            jnp.array([belief is None]),
            trellis.transitions[..., :1] if trellis.varies else None,
        )
        after, normaliser = logs.advance(trellis, log_total, logs.Split.of(before[:, None]), given)
        log_prob = jnp.where(jnp.isnan(before).any(), jnp.nan, trellis.log_probs(normaliser)[0])
        return StateBelief(jnp.where(jnp.isfinite(log_prob), after.value[:, 0], jnp.nan)), log_prob

    def sample(
        self, key: Array, params: HMMParams, firsts: Array, covariates: Array | None
    ) -> tuple[Array, Array]:
        return forecasts.sample(key, self._plain, self._point(params), firsts, covariates)
