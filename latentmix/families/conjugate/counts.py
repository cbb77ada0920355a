"""The gamma posterior of Poisson components, and what it shares with the multinomial's."""

from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Evaluation, Fast, Kernel
from latentmix.families.conjugate.base import Conjugate, is_held
from latentmix.families.conjugate.divergences import log_shortfall, shape_divergence
from latentmix.families.discrete.poisson import PoissonParams
from latentmix.families.discrete.tallies import draw_counts, log_negative_binomial
from latentmix.families.priors import Gamma, spread_like
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.special import deviance
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import NOTHING, Fixed


class _Working(NamedTuple):
    means: Float[Array, "k d"]
    shapes: Float[Array, "k d"]


@final
class PoissonPosterior(Conjugate):
    @property
    def _parameters(self) -> Any:
        each = Parameter(("k", "columns"), POSITIVE)
        return Gamma()._replace(shape=each, rate=each)

    def _to_working(self, params: Gamma) -> _Working:
        return _Working(params.shape / params.rate, params.shape)

    def _publish(self, params: _Working) -> Gamma:
        return Gamma()._replace(shape=params.shapes, rate=params.shapes / params.means)

    def typical(self, params: _Working) -> PoissonParams:
        return PoissonParams(params.means)

    def _neutral_params(self, k: int) -> _Working:
        means = self.family._neutral_params(k).rates
        return _Working(means, spread_like(self.family.prior.shape, means))

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return with_shortfalls(
            self.family._kernel(self.typical(params), fast, gaps), log_shortfall(params.shapes)
        )

    def _update(self, params: _Working, statistics: Any, fixed: Fixed, active: Active) -> _Working:
        if is_held(fixed):
            return params
        shapes = spread_like(self.family.prior.shape, params.means)
        # The mean of a Gamma posterior is the mode of a Gamma whose shape is higher by one.
        raised = self.family._replace(prior=self.family.prior._replace(shape=shapes + 1))
        means = raised._update(self.typical(params), statistics, NOTHING, active).rates
        return _Working(means, shapes + statistics.events)

    def _log_prior(self, params: _Working, active: Active) -> Array:
        prior = self.family.prior
        shapes, rates = spread_like(prior.shape, params.means), spread_like(prior.rate, params.means)
        return -(shape_divergence(params.shapes, shapes) + deviance(shapes, rates * params.means)).sum()

    def _apply_step(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        if is_held(fixed):
            return params
        of_means, of_shapes = steps.given(params.shapes), steps.given(jnp.full_like(params.shapes, 0.5))
        return _Working(params.means * jnp.exp(of_means), params.shapes * jnp.exp(of_shapes))

    def predictive(self, params: _Working, gaps: int) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            cells = log_negative_binomial(
                block.filled()[None], params.shapes[:, :, None], params.means[:, :, None]
            )
            return Evaluation(inner(cells, block.observed[None], 1), jnp.sum)

        return Kernel(evaluate, 4 * params.means.size, params.means.shape[1])

    def draw(self, key: Array, params: _Working) -> PoissonParams:
        gammas = jax.random.gamma(key, params.shapes, dtype=params.shapes.dtype)
        return PoissonParams(params.means * (gammas / params.shapes))

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        shape, rate = published.shape, published.rate
        means, odds = shape / rate, rate / (rate + 1)
        return [
            Profile("count", means, lambda i: from_scipy("nbinom", shape[:, i], odds[:, i]), means / odds)
        ]

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        own_key, row_key = jax.random.split(key)
        return draw_counts(row_key, self.draw(own_key, _Working(*(leaf[labels] for leaf in params))).rates)


def with_shortfalls(kernel: Kernel[Evaluation], shortfalls: Float[Array, "k d"]) -> Kernel[Evaluation]:
    """From the log-density at the mean to its expectation: each count multiplies E log - log E."""

    def evaluate(block: Rows) -> Evaluation:
        log_prob, sums = kernel.evaluate(block)
        return Evaluation(log_prob + einsum("kd,dn->kn", shortfalls, block.filled()), sums)

    return kernel._replace(evaluate=evaluate)
