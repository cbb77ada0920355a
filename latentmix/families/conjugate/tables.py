"""Dirichlet posteriors of probabilities: Bernoulli, categorical and multinomial components.

The working form is an array of concentrations, with the outcomes on its last axis.
"""

from abc import abstractmethod
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.input.fixed import Fixed
from latentmix.data.input.parameters import check_range, check_type, parameter_array
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Evaluation, Fast, Kernel
from latentmix.families.conjugate import divergences
from latentmix.families.conjugate.base import Conjugate, is_held
from latentmix.families.conjugate.counts import log_negative_binomial, with_shortfalls
from latentmix.families.discrete.bernoulli import BernoulliParams
from latentmix.families.discrete.categorical import CategoricalParams, outcome_kernel
from latentmix.families.discrete.multinomial import MultinomialParams
from latentmix.families.discrete.tallies import IMPOSSIBLE, Tallies
from latentmix.families.priors import Beta, Dirichlet, spread_like
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Steps


class _Table(Conjugate):
    @abstractmethod
    def _plain(self, probs: Array) -> Any:
        """The plain family's parameters with these probabilities of the outcomes."""

    def _prior(self, like: Array) -> Array:
        return spread_like(self.family.prior.concentration, like)

    def _to_working(self, params: Any) -> Array:
        return params.concentration

    def _publish(self, params: Array) -> Any:
        return Dirichlet()._replace(concentration=params)

    def typical(self, params: Array) -> Any:
        return self._plain(divergences.means(params))

    def _neutral_params(self, k: int) -> Array:
        probs = self.family._neutral_params(k).probs
        return jnp.where(probs > 0, self._prior(probs), 0)

    def _update(self, params: Array, statistics: Tallies, fixed: Fixed, active: Active) -> Array:
        if is_held(fixed):
            return params
        return jnp.where(params > 0, self._prior(params) + statistics.outcomes, 0)

    def _log_prior(self, params: Array, active: Active) -> Array:
        return -divergences.dirichlet_divergence(params, self._prior(params)).sum()

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        return params if is_held(fixed) else divergences.moved_concentrations(params, steps)

    def draw(self, key: Array, params: Array) -> Any:
        return self._plain(jnp.exp(divergences.draw_logs(key, params)))


class _Outcomes(_Table):
    """One outcome in each column."""

    @abstractmethod
    def _sizes(self, params: Array) -> tuple[int, ...]: ...

    def _kernel(self, params: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return self._weighing(params, divergences.expected_logs(params))

    def predictive(self, params: Array, gaps: int) -> Kernel[Evaluation]:
        return self._weighing(params, divergences.log_means(params))

    def _fast_error(self, params: Array) -> Array:
        return jnp.zeros((), params.dtype)

    def _sample(self, key: Array, params: Array, labels: Array, covariates: Array | None) -> Array:
        return self.family._sample(key, self.typical(params), labels, covariates)

    def _weighing(self, params: Array, logs: Array) -> Kernel[Evaluation]:
        """In logarithms throughout: the exponential of an expected one can underflow."""
        return outcome_kernel(jnp.where(params > 0, logs, IMPOSSIBLE), self._sizes(params), checks_codes=True)


@final
class BernoulliPosterior(_Outcomes):
    def _as_params(self, params: Any, k: int, path: str) -> tuple[Beta, int]:
        check_type(params, Beta, path)
        a = parameter_array(params.a, (k, None), f"{path}.a")
        return params._replace(a=a, b=parameter_array(params.b, a.shape, f"{path}.b")), a.shape[1]

    def _check_values(self, params: Beta, path: str) -> None:
        check_range(params.a, f"{path}.a", 0, strict=True)
        check_range(params.b, f"{path}.b", 0, strict=True)

    def _to_working(self, params: Beta) -> Array:
        return jnp.stack([params.b, params.a], axis=2)

    def _publish(self, params: Array) -> Beta:
        return Beta()._replace(a=params[:, :, 1], b=params[:, :, 0])

    def _neutral_params(self, k: int) -> Array:
        return self._prior(jnp.stack([self.family._neutral_params(k).probs] * 2, axis=2))

    def _prior(self, like: Array) -> Array:
        return self._to_working(
            jax.tree.map(lambda value: spread_like(value, like[:, :, 0]), self.family.prior)
        )

    def _plain(self, probs: Array) -> BernoulliParams:
        return BernoulliParams(probs[:, :, 1])

    def _sizes(self, params: Array) -> tuple[int, ...]:
        return (2,) * params.shape[1]


@final
class CategoricalPosterior(_Outcomes):
    def _as_params(self, params: Any, k: int, path: str) -> tuple[Dirichlet, int]:
        check_type(params, Dirichlet, path)
        alpha = parameter_array(params.concentration, (k, None, "categories"), f"{path}.concentration")
        if self.family.n_categories is not None:
            shape = k, alpha.shape[1], max(self._sizes(alpha))
            alpha = parameter_array(alpha, shape, f"{path}.concentration")
        return params._replace(concentration=alpha), alpha.shape[1]

    def _check_values(self, params: Dirichlet, path: str) -> None:
        check_range(params.concentration, f"{path}.concentration", 0)
        if not is_traced(params):
            alpha = np.asarray(params.concentration)
            check_range(alpha.sum(2), f"a column's total in {path}.concentration", 0, strict=True)
            self.family._check_values(self.typical(alpha), f"the mean of {path}")  # type: ignore[arg-type]

    def _plain(self, probs: Array) -> CategoricalParams:
        return CategoricalParams(probs)

    def _sizes(self, params: Array) -> tuple[int, ...]:
        return self.family._sizes_in(params)


@final
class MultinomialPosterior(_Table):
    def _as_params(self, params: Any, k: int, path: str) -> tuple[Dirichlet, int]:
        check_type(params, Dirichlet, path)
        alpha = parameter_array(params.concentration, (k, None), f"{path}.concentration")
        return params._replace(concentration=alpha), alpha.shape[1]

    def _check_values(self, params: Dirichlet, path: str) -> None:
        check_range(params.concentration, f"{path}.concentration", 0, strict=True)

    def _kernel(self, params: Array, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        return with_shortfalls(
            self.family._kernel(self.typical(params), fast, gaps), divergences.shortfalls(params)
        )

    def predictive(self, params: Array, gaps: int) -> Kernel[Evaluation]:
        """The Dirichlet-multinomial, as independent negative binomial counts given their total."""
        alpha, probs = params[:, :, None], divergences.means(params)[:, :, None]

        def evaluate(block: Rows) -> Evaluation:
            x = block.filled()[None]
            totals = x.sum(1, keepdims=True)
            # Any common scale gives the same ratio. This one makes its terms smallest.
            scale = jnp.maximum(totals, 1)
            of_total = log_negative_binomial(totals, alpha.sum(1, keepdims=True), scale)
            return Evaluation(log_negative_binomial(x, alpha, probs * scale).sum(1) - of_total[:, 0], jnp.sum)

        return Kernel(evaluate, 4 * params.size, params.shape[1])

    def _sample(self, key: Array, params: Array, labels: Array, covariates: Array | None) -> Array:
        own_key, row_key = jax.random.split(key)
        return self.family._sample(row_key, self.draw(own_key, params[labels]), jnp.arange(len(labels)), None)

    def _plain(self, probs: Array) -> MultinomialParams:
        return MultinomialParams(probs)
