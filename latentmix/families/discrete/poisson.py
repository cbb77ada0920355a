"""The Poisson family."""

from functools import partial
from typing import Any, NamedTuple, Self, final

import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import check_setting_shape
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Evaluation, Fast, Kernel, Measure
from latentmix.families.cells import CellFamily
from latentmix.families.discrete.tallies import (
    count_deviances,
    draw_counts,
    hellinger,
    not_counts,
    off_zero,
    rate_floor,
)
from latentmix.families.health.degeneracy import Health, is_coarse
from latentmix.families.priors import Gamma, check_prior, spread_like
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.coordinates import Steps, above
from latentmix.numerics.linalg import einsum, epsilon, observed_totals
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.numerics.special import deviance, log_factorial, log_poisson_peak
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import NON_NEGATIVE
from latentmix.parameters.fixed import Fixed


class PoissonParams(NamedTuple):
    """Parameters of k components over d columns of counts.

    Attributes:
        rates: (k, d) the mean counts.
    """

    rates: Float[Array, "k d"]


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    exposures: Float[Array, "k d"]
    """The weight of the observed cells."""
    events: Float[Array, "k d"]
    excess: Float[Array, "k d"]
    """The events less those expected, which keeps the last digits of a large rate."""


@final
class Poisson(CellFamily):
    """Columns of counts, independent within a component (Hasselblad, 1969).

        P(x[c] = n) = rates[j, c]^n * exp(-rates[j, c]) / n!

    Fitted rates are at least epsilon squared, so that any row has a finite score.

    Args:
        prior: a `Gamma`, which makes the fit MAP.
    """

    prior: Gamma | None = None
    _means: Float[Array, "d"] = resolved()

    def __post_init__(self) -> None:
        check_prior(self.prior, Gamma)

    @property
    def _parameters(self) -> Any:
        return PoissonParams(Parameter(("k", "columns"), NON_NEGATIVE))

    def _cell_log_prob(self, params: PoissonParams, x: Array) -> Array:
        return log_poisson_peak(x) - deviance(x, params.rates)

    def _from_means(self, means: Array) -> PoissonParams:
        return PoissonParams(jnp.maximum(means, rate_floor(means)))

    def _cell_moments(self, params: PoissonParams) -> tuple[Array, Array]:
        return params.rates, params.rates

    def _draw(self, key: Array, params: PoissonParams) -> Array:
        return draw_counts(key, params.rates)

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.PROBABILITY] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        return [not_counts(x, "Poisson")]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if self.prior is not None:
            check_setting_shape(self.prior.shape, (len(data.columns),), "the prior's shape")
            check_setting_shape(self.prior.rate, (len(data.columns),), "the prior's rate")
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        # A column of zeros counts as half an event.
        means, prior = rows.means(), self.prior
        means = jnp.where(means > 0, means, 0.5 / jnp.maximum(rows.outline.weights.sum(), 1))
        if prior is not None and prior.rate is None:
            shape = spread_like(prior.shape, means)
            prior = prior._replace(rate=jnp.where(shape > 1, shape - 1, shape) / means)
        return self._replace(prior=prior, _columns=columns, _means=means)

    def _neutral_params(self, k: int) -> PoissonParams:
        return self._from_means(jnp.tile(self._means[None], (k, 1)))

    def _start_coordinates(self, rows: Rows) -> Array:
        # The root of a count has about the same variance at any rate.
        return jnp.sqrt(rows.x + 3 / 8)

    def _start(self, params: PoissonParams, statistics: _Sums, fixed: Fixed, active: Active) -> PoissonParams:
        events = off_zero(statistics.events, statistics.exposures * self._means[None])
        lifted = statistics._replace(events=events, excess=statistics.excess + (events - statistics.events))
        return self._update(params, lifted, fixed, active)

    def _kernel(self, params: PoissonParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), rates = params.rates.shape, params.rates

        def totals(block: Rows, resp: Array) -> tuple[Array, Array, Array]:
            counts = resp.sum(1)
            exposures = (
                einsum("kn,dn->kd", resp, block.observed) if gaps else jnp.tile(counts[:, None], (1, d))
            )
            return counts, exposures, einsum("kn,dn->kd", resp, block.filled())

        def evaluate_fast(block: Rows) -> Evaluation:
            expected = observed_totals(rates, block.observed) if gaps else rates.sum(1, keepdims=True)
            log_prob = einsum("kd,dn->kn", jnp.log(rates), block.filled()) - expected
            return Evaluation(log_prob, lambda resp: totals(block, resp))

        def evaluate_whole(deviances: Any, block: Rows) -> Evaluation:
            total, anchored = deviances(block.x, jnp.ones_like(block.x[:1]))
            return Evaluation(
                log_poisson_peak(block.x).sum(0, keepdims=True) - total,
                lambda resp: _Sums(
                    *totals(block, resp), anchored.centred_sums(resp, block.x - anchored.anchors)
                ),
            )

        def evaluate_holed(block: Rows) -> Evaluation:
            x, means = block.filled()[None], rates[:, :, None] * block.observed[None]
            return Evaluation(
                self._cell_log_prob(PoissonParams(means), x).sum(1),
                lambda resp: _Sums(*totals(block, resp), einsum("kn,kdn->kd", resp, x - means)),
            )

        def statistics(sums: tuple[Array, Array, Array]) -> _Sums:
            return _Sums(*sums, sums[2] - rates * sums[1])

        if fast:
            return Kernel(evaluate_fast, 2 * k, 2 * d, statistics)
        if gaps:
            return Kernel(evaluate_holed, 2 * k * (d + 1), 2 * d)
        return Kernel(partial(evaluate_whole, count_deviances(rates)), 6 * k + 3 * d, 2 * d)

    def _fast_error(self, params: PoissonParams) -> Array:
        rates = params.rates
        terms = (rates + jnp.abs(xlogy(rates, rates))).sum(1).max()
        return jnp.where(rates.min() > 0, epsilon(rates) * terms, jnp.inf)

    def _fast_omitted(self, block: Rows) -> Array:
        return -log_factorial(block.filled()).sum(0)

    def _log_zero_probs(self, params: PoissonParams) -> Array:
        return -params.rates

    def _update(
        self, params: PoissonParams, statistics: _Sums, fixed: Fixed, active: Active
    ) -> PoissonParams:
        if "rates" in fixed:
            return params
        old, (_, exposures, events, excess) = params.rates, statistics
        if self.prior is not None:
            more_events, more_rows = spread_like(self.prior.shape, old) - 1, spread_like(self.prior.rate, old)
            exposures, events = exposures + more_rows, events + more_events
            excess = excess + (more_events - more_rows * old)
        steps = excess / safe_counts(exposures)
        rates = jnp.where(jnp.abs(steps) < old / 2, old + steps, events / safe_counts(exposures))
        return self._from_means(jnp.where(has_weight(exposures) & active[:, None], rates, old))

    def _recentred(self, statistics: _Sums, old: PoissonParams, new: PoissonParams) -> _Sums:
        return statistics._replace(excess=statistics.excess + statistics.exposures * (old.rates - new.rates))

    def _log_prior(self, params: PoissonParams, active: Active) -> Array | float:
        if self.prior is None:
            return 0.0
        densities = self.prior._log_density(params.rates, floor=rate_floor(params.rates))
        return jnp.where(active[:, None], densities, 0).sum()

    def _apply_step(self, params: PoissonParams, steps: Steps, fixed: Fixed) -> PoissonParams:
        if "rates" in fixed:
            return params
        rates = params.rates
        return PoissonParams(above(rates, rate_floor(rates), steps.each(rates.shape[1]) / 2))

    def _health(self, params: PoissonParams, rows: Array) -> Health:
        health = Health.of_bounded(hellinger(params.rates), len(rows), self._columns)
        return health._replace(imprecise=is_coarse(params.rates, params.rates))

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        rates = published.rates
        return [Profile("count", rates, lambda i: from_scipy("poisson", rates[:, i]), rates)]
