"""Dirichlet posteriors of probabilities: Bernoulli, binomial, categorical and multinomial components.

The working form is a table of concentrations, with the outcomes on its last axis.
"""

from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.input.parameters import check_range
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Evaluation, Fast, Kernel
from latentmix.families.conjugate import divergences
from latentmix.families.conjugate.base import Conjugate, is_held
from latentmix.families.conjugate.counts import with_shortfalls
from latentmix.families.discrete.bernoulli import Bernoulli, BernoulliParams
from latentmix.families.discrete.binomial import Binomial, BinomialParams
from latentmix.families.discrete.categorical import Categorical, outcome_kernel
from latentmix.families.discrete.multinomial import Multinomial
from latentmix.families.discrete.tallies import IMPOSSIBLE, Tallies, log_negative_binomial
from latentmix.families.priors import Beta, Dirichlet, as_dirichlet, spread_like
from latentmix.families.profiles import Profile
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import einsum
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import NON_NEGATIVE, POSITIVE
from latentmix.parameters.fixed import Fixed


@final
class TablePosterior(Conjugate):
    @property
    def _outcomes(self) -> "_Outcomes":
        return _OUTCOMES[type(self.family)](self.family)

    @property
    def _parameters(self) -> Any:
        return self._outcomes.parameters()

    def _to_working(self, params: Any) -> Array:
        return self._outcomes.table(params)

    def _publish(self, params: Array) -> Any:
        return self._outcomes.published(params)

    def typical(self, params: Array) -> Any:
        return self.family._to_working(self._outcomes.plain(divergences.means(params)))

    def _neutral_params(self, k: int) -> Array:
        return self._outcomes.neutral(self.family._publish(self.family._neutral_params(k)).probs)

    def _kernel(self, params: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return self._outcomes.expected(params, fast, gaps)

    def _fast_error(self, params: Array) -> Array:
        return self._outcomes.fast_error(params)

    def predictive(self, params: Array, gaps: int) -> Kernel[Evaluation]:
        return self._outcomes.predictive(params)

    def _update(self, params: Array, statistics: Tallies, fixed: Fixed, active: Active) -> Array:
        if is_held(fixed):
            return params
        return jnp.where(params > 0, self._outcomes.prior(params) + statistics.outcomes, 0)

    def _log_prior(self, params: Array, active: Active) -> Array:
        return -divergences.dirichlet_divergence(params, self._outcomes.prior(params)).sum()

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        return params if is_held(fixed) else divergences.moved_concentrations(params, steps)

    def draw(self, key: Array, params: Array) -> Any:
        return self._outcomes.plain(jnp.exp(divergences.draw_logs(key, params)))

    def _sample(self, key: Array, params: Array, labels: Array, covariates: Array | None) -> Array:
        return self._outcomes.sample(key, params, labels, covariates)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return self.family._profiles(self._outcomes.plain(self._outcomes.means(published)), k, n_columns)


@dataclass(frozen=True)
class _Outcomes:
    """How a categorical family's probabilities make a table. Subclasses say it for the other two."""

    family: Any

    def parameters(self) -> Any:
        def check(alpha: Any, path: str) -> None:
            if not is_traced(alpha):
                check_range(np.asarray(alpha).sum(2), f"a column's total in {path}", 0, strict=True)
                self.family._check_padding(alpha, path)

        return as_dirichlet(Parameter(self.family._parameters.probs.axes, NON_NEGATIVE, check=check))

    def table(self, published: Any) -> Array:
        return published.concentration

    def published(self, table: Array) -> Any:
        return as_dirichlet(table)

    def means(self, published: Any) -> Any:
        return divergences.means(published.concentration)

    def plain(self, probs: Array) -> Any:
        """The plain family's parameters with these probabilities of the outcomes."""
        return self.family._parameters._replace(probs=probs)

    def prior(self, like: Array) -> Array:
        return spread_like(self.family.prior.concentration, like)

    def neutral(self, probs: Array) -> Array:
        return jnp.where(probs > 0, self.prior(probs), 0)

    def expected(self, table: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return self._kernel_of(table, divergences.expected_logs(table))

    def fast_error(self, table: Array) -> Array:
        return jnp.zeros((), table.dtype)

    def predictive(self, table: Array) -> Kernel[Evaluation]:
        return self._kernel_of(table, divergences.log_means(table))

    def sample(self, key: Array, table: Array, labels: Array, covariates: Array | None) -> Array:
        means = self.family._to_working(self.plain(divergences.means(table)))
        return self.family._sample(key, means, labels, None)

    def _sizes(self, table: Array) -> tuple[int, ...]:
        return self.family._sizes_in(table)

    def _kernel_of(self, table: Array, logs: Array) -> Kernel[Evaluation]:
        """In logarithms throughout: the exponential of an expected one can underflow."""
        return outcome_kernel(jnp.where(table > 0, logs, IMPOSSIBLE), self._sizes(table), checks_codes=True)


class _BernoulliOutcomes(_Outcomes):
    """Each column has two outcomes, and a Beta posterior."""

    def parameters(self) -> Beta:
        each = Parameter(("k", "columns"), POSITIVE)
        return Beta()._replace(a=each, b=each)

    def table(self, published: Beta) -> Array:
        return jnp.stack([published.b, published.a], axis=2)

    def published(self, table: Array) -> Beta:
        return Beta()._replace(a=table[:, :, 1], b=table[:, :, 0])

    def means(self, published: Beta) -> Any:
        return np.stack([published.b, published.a], axis=2) / (published.a + published.b)[:, :, None]

    def plain(self, probs: Array) -> BernoulliParams:
        return BernoulliParams(probs[:, :, 1])

    def prior(self, like: Array) -> Array:
        return self.table(jax.tree.map(lambda value: spread_like(value, like[:, :, 0]), self.family.prior))

    def neutral(self, probs: Array) -> Array:
        return self.prior(jnp.stack([probs] * 2, axis=2))

    def _sizes(self, table: Array) -> tuple[int, ...]:
        return (2,) * table.shape[1]


@final
class _BinomialOutcomes(_BernoulliOutcomes):
    """Each cell counts both outcomes."""

    def plain(self, probs: Array) -> Any:
        return BinomialParams(probs[:, :, 1])

    def expected(self, table: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        at_mean = self.family._kernel(self.plain(divergences.means(table)), fast, gaps)
        shortfalls = divergences.shortfalls(table)

        def evaluate(block: Rows) -> Evaluation:
            log_prob, sums = at_mean.evaluate(block)
            return Evaluation(
                log_prob + einsum("kdo,odn->kn", shortfalls, self.family._outcomes(block)), sums
            )

        return at_mean._replace(
            evaluate=evaluate, statistics=lambda sums: sums._replace(outcomes=sums.outcomes.mT)
        )

    def fast_error(self, table: Array) -> Array:
        return self.family._fast_error(self.plain(divergences.means(table)))

    def predictive(self, table: Array) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            both = self.family._outcomes(block).swapaxes(0, 1)[None]
            cells = _log_dirichlet_multinomial(jnp.maximum(both, 0), table[..., None])
            return Evaluation(jnp.where((both < 0).any(2), -jnp.inf, cells).sum(1), jnp.sum)

        return Kernel(evaluate, 4 * table.size, 4 * table.shape[1])

    def sample(self, key: Array, table: Array, labels: Array, covariates: Array | None) -> Array:
        return _sample_of_drawn(self, key, table, labels, covariates)


@final
class _MultinomialOutcomes(_Outcomes):
    """A row counts many outcomes, one in each column."""

    def parameters(self) -> Dirichlet:
        return as_dirichlet(Parameter(("k", "columns"), POSITIVE))

    def expected(self, table: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        at_mean = self.family._kernel(self.plain(divergences.means(table)), fast, gaps)
        return with_shortfalls(at_mean, divergences.shortfalls(table))

    def fast_error(self, table: Array) -> Array:
        return self.family._fast_error(self.plain(divergences.means(table)))

    def predictive(self, table: Array) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            return Evaluation(_log_dirichlet_multinomial(block.filled()[None], table[:, :, None]), jnp.sum)

        return Kernel(evaluate, 4 * table.size, table.shape[1])

    def sample(self, key: Array, table: Array, labels: Array, covariates: Array | None) -> Array:
        return _sample_of_drawn(self, key, table, labels, covariates)


def _log_dirichlet_multinomial(x: Array, alpha: Array) -> Array:
    """As independent negative binomial counts given their total. The outcomes are on axis -2."""
    totals, concentrations = x.sum(-2, keepdims=True), alpha.sum(-2, keepdims=True)
    # Any common scale gives the same ratio. This one makes its terms smallest.
    scale = jnp.maximum(totals, 1)
    of_total = log_negative_binomial(totals, concentrations, scale)
    return log_negative_binomial(x, alpha, alpha / concentrations * scale).sum(-2) - of_total[..., 0, :]


def _sample_of_drawn(outcomes: _Outcomes, key: Array, table: Array, labels: Array, covariates: Any) -> Array:
    """Each row has probabilities of its own, which all its trials share."""
    own_key, row_key = jax.random.split(key)
    drawn = outcomes.plain(jnp.exp(divergences.draw_logs(own_key, table[labels])))
    return outcomes.family._sample(row_key, drawn, jnp.arange(len(labels)), covariates)


_OUTCOMES: dict[type, type[_Outcomes]] = {
    Bernoulli: _BernoulliOutcomes,
    Binomial: _BinomialOutcomes,
    Categorical: _Outcomes,
    Multinomial: _MultinomialOutcomes,
}
