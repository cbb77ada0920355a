"""The parametric bootstrap test of a model against a larger one (McLachlan, 1987)."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from latentmix.analysis import refitting
from latentmix.analysis.arguments import concrete_key
from latentmix.analysis.dataset import Dataset, check_comparable, on_same_steps
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.fit import fit
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.result.messages import Message, warn
from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model, require_point_estimate
from latentmix.numerics.precision import in_precision


@dataclass(frozen=True, repr=False, eq=False)
class LikelihoodRatio:
    """The result of `likelihood_ratio_test`.

    Attributes:
        statistic: twice the gain in log-likelihood from the smaller model to the larger.
        simulated: (n,) the same on data drawn from the smaller model's fit.
    """

    statistic: float
    simulated: np.ndarray

    @property
    def p_value(self) -> float:
        """It is never under 1 / (n + 1). A simulation that failed counts against the larger model."""
        return float(1 + (~(self.simulated < self.statistic)).sum()) / (1 + len(self.simulated))

    def __repr__(self) -> str:
        n = len(self.simulated)
        return f"Likelihood ratio {self.statistic:.4g}, p = {self.p_value:.3g} from {n:,} simulations"


def likelihood_ratio_test(
    key: Array,
    smaller: Model,
    larger: Model,
    x: Any,
    *,
    n: int = 199,
    restarts: int = 8,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    method: Method | None = None,
) -> LikelihoodRatio:
    """Test k components against k + 1, or any model against a larger one.

    For mixtures the statistic is not chi-square, so its distribution is simulated from the smaller fit.
    The data and each simulation get the same number of restarts, which keeps the test's level.

    Args:
        key: a JAX PRNG key.
        smaller, larger: the models of the null hypothesis and of the alternative.
        x, weights, lengths, groups, covariates: as for `fit`. Weights must be whole numbers.
        n: the number of simulations.
        restarts, method: those of each fit.

    Returns:
        A record of the `p_value`; the `statistic`, which is twice the gain in log-likelihood; and its n
            `simulated` values.

    Warns:
        FitWarning: of what is doubtful in the two fits of `x`.
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    smaller, larger = on_same_steps([checked_model(smaller), checked_model(larger)])
    for model in smaller, larger:
        supported(model._density, "a likelihood ratio")
        require_point_estimate(model, "a likelihood ratio")
    n, restarts = checked_count(n, "n", 1, refitting.MOST_REPLICATES), refitting.checked_restarts(restarts)
    fit_key, draw_key = jax.random.split(concrete_key(key))
    data = Dataset.of([smaller, larger], x, weights, lengths, covariates).unweighted("the test")
    if smaller._inputs.column_names != larger._inputs.column_names:
        raise ValueError("the two models must name the same columns in the same order.")
    data = data.for_model(larger)._replace(covariates=data.covariates)
    null, alternative = (
        fit(
            fit_key,
            model,
            data.named[0],
            method=method,
            restarts=restarts,
            lengths=data.units,
            covariates=data.for_model(model).named[1],
        )
        for model in (smaller, larger)
    )
    check_comparable([null.model, alternative.model], data)
    statistic = 2 * (
        float(alternative._log_likelihood_for_criteria) - float(null._log_likelihood_for_criteria)
    )
    if null.n_parameters >= alternative.n_parameters:
        raise ValueError(
            f"smaller has {null.n_parameters} parameters, and larger {alternative.n_parameters}; "
            "pass the model with fewer first."
        )
    dtype = np.result_type(null._dtype, alternative._dtype)
    data = data._replace(x=data.x.astype(dtype), weights=data.weights.astype(dtype))
    # Both models are refitted in the wider of their types.
    null = jax.tree.map(lambda leaf: _widened(leaf, dtype), null)
    data = refitting.with_spare_rows(alternative.model, data, restarts)
    size = refitting.batch_size(alternative.model, data, restarts, n)

    def refits(model: Model) -> refitting.Refit:
        variants = refitting.simulated(draw_key, null, data.for_model(smaller), n, size)
        return refitting.RefitInputs.of(model, data.for_model(model), method, restarts).run(
            fit_key, variants, n, "likelihood_ratio_test"
        )

    low, high = in_precision(dtype, lambda: (refits(null.model), refits(alternative.model)))
    simulated = 2 * (high.log_likelihood.astype(float) - low.log_likelihood)
    if (unbounded := int((high.is_unbounded | low.is_unbounded).sum())) > n / 20:
        finding = f"{unbounded:,} of {n:,} simulations had no sound fit, which makes the p-value too large"
        warn([Message(finding, "Use more restarts, constrain the covariance, or add a prior")], stacklevel=2)
    return LikelihoodRatio(statistic, simulated)


def _widened(leaf: Any, dtype: np.dtype) -> Any:
    return np.asarray(leaf, dtype) if dtype == np.float64 and np.result_type(leaf) == np.float32 else leaf
