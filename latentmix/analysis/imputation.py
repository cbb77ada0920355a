"""Multiple imputation, and Rubin's rules for the estimates that are made from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from latentmix.analysis.arguments import check_fit, checked_level, concrete_key
from latentmix.analysis.dataset import Dataset
from latentmix.analysis.refitting import simulated
from latentmix.data.frames.header import named
from latentmix.data.input.arrays import checked_count, numeric_array, read
from latentmix.data.input.groups import lengths_or_groups
from latentmix.data.input.parameters import checked_setting
from latentmix.families.combinators.product import Product
from latentmix.families.gaussian.family import Gaussian
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import Message, misspellings, warn
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import with_headers
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.batching import take
from latentmix.numerics.blocks import power_of_two_below
from latentmix.numerics.precision import in_own_precision
from latentmix.numerics.programs.keys import fold_in, host_generator, split_in_two

_MOST_IMPUTATIONS = 10_000
_MOST_CLASSES, _ROWS_PER_PARAMETER, _ROWS_PER_COLUMN = 32, 8, 5
# A refit to a resample gains about half a nat for each parameter. It stops once this share of that is left.
_REMAINING_SHARE = 0.01


def imputations(
    key: Array,
    x: Any,
    n: int = 5,
    *,
    model: Any = None,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
) -> list[Any]:
    """`n` copies of a table, each with its missing cells drawn under parameters that are drawn too.

    The parameters are refits to bootstrap samples (Honaker and King, 2010), or draws from a variational
    posterior. Analyse each copy as if it were complete, and combine the results with `pool`.

    Args:
        key: a JAX PRNG key.
        x: a table with missing cells. A data frame comes back as frames with its own types, so that draws
            in a column of integers are rounded.
        n: the number of copies.
        model: a model to fit to `x`, or a fit of `x`. None takes a mixture of
            `Product.from_frame(x, "tied")`, with a number of components that AIC chooses.
        lengths, groups, covariates: as for `fit`.

    Warns:
        FitWarning: as `fit` does.

    Example:
        >>> import jax, latentmix as lm
        >>> x = jax.random.normal(jax.random.key(1), (100, 2)).at[0, 1].set(float("nan"))
        >>> len({float(copy[0, 1]) for copy in lm.imputations(jax.random.key(0), x, n=3)})
        3
    """
    lengths = lengths_or_groups(x, lengths, groups)
    n, (fit_key, key) = checked_count(n, "n", 1, _MOST_IMPUTATIONS), split_in_two(concrete_key(key))
    if isinstance(model, Fit):
        check_fit(fit := model)
    elif model is None:
        fit = default_fit(fit_key, x, lengths, covariates)
    else:
        supported((model := checked_model(model))._density, "imputations")
        fit, messages = quiet_fit(Request(fit_key, model, x, lengths=lengths, covariates=covariates))
        warn(messages, stacklevel=2)
    copies, n_failed = _copies(key, fit, x, n, lengths, covariates)
    if n_failed:
        finding = f"{n_failed} of {n} refits were not finite, so the imputations understate the uncertainty"
        warn([Message(finding, "Lower k, or add a prior")], stacklevel=2)
    return copies


def default_fit(key: Array, x: Any, lengths: Any, covariates: Any) -> Fit:
    """The largest mixture if it beats one component by AIC, and otherwise k doubles while that helps.

    Components that the data does not need would flatten a regression where its response is mostly missing.
    """
    x = named(*read(x))
    largest, (rows, columns) = default_model(x), np.shape(x)

    def fitted(k: int) -> Fit:
        """Only the density matters, so one start is enough, and the components need not be sound."""
        model, tol = Mixture(largest.family, k), _REMAINING_SHARE * k * columns / 2 / max(rows, 1)
        return quiet_fit(
            Request(key, model, x, lengths=lengths, covariates=covariates, restarts=1, tol=tol)
        ).fit

    fit, k = fitted(1), 2
    if largest.k > 1 and (richest := fitted(largest.k)).aic < fit.aic:
        fit, k = richest, largest.k
    while k < largest.k and (larger := fitted(k)).aic < fit.aic:
        fit, k = larger, 2 * k
    warn(misspellings(fit), stacklevel=3)
    return fit


def default_model(x: Any) -> Mixture:
    """With as many components as the rows can support, as too few lose links (Vermunt and others, 2008)."""
    matrix, header = read(x)
    (rows, columns), categories = matrix.shape, header.categories if header else ()
    # A weight, a mean for each column, and more probabilities for a column with over two categories.
    per_class = 1 + columns + sum(len(values) - 2 for values in categories if values and len(values) > 2)
    k = min(power_of_two_below(rows // (_ROWS_PER_PARAMETER * per_class)), _MOST_CLASSES)
    parts = []
    for selection, family in Product.from_frame(x, "tied").parts:
        if isinstance(family, Gaussian) and rows < _ROWS_PER_COLUMN * len(selection):
            are_names = header is not None and isinstance(selection[0], str)
            at = [header.names.index(name) for name in selection] if header and are_names else selection
            family = Gaussian("tied", _toward_independence(np.asarray(matrix, float)[:, at]))
        parts.append((selection, family))
    return Mixture(Product(parts), k)


def _toward_independence(x: np.ndarray) -> NormalInverseWishart:
    """On few rows, columns explain each other by chance, and draws would have too little noise."""
    variances, d = np.ma.masked_invalid(x).var(0).filled(0), x.shape[1]
    # The default prior counts as 2d + 4 rows.
    return NormalInverseWishart(scale=(2 * d + 4) * np.where(variances > 0, variances, 1))


@in_own_precision
def _copies(key: Array, fit: Fit, x: Any, n: int, lengths: Any, covariates: Any) -> tuple[list[Any], int]:
    supported(fit.model._density, "imputations")
    data, copies, n_failed = Dataset.for_fit(fit, x, None, lengths, covariates), [], 0
    is_certain = fit.model._objective.is_posterior or not np.isnan(data.x).any()
    for number in range(n):
        refit_key, cell_key = split_in_two(fold_in(key, number))
        # A variational fit draws its own parameters as it imputes.
        drawn = fit if is_certain else _refit(refit_key, fit, data)
        n_failed += drawn is None
        copies.append((drawn or fit).impute(x, lengths=lengths, covariates=covariates, key=cell_key))
    return copies, n_failed


def _refit(key: Array, fit: Fit, data: Dataset) -> Fit | None:
    """To a Bayesian bootstrap sample (Rubin, 1981), in which no row and so no category is absent."""
    x, weights = data.x, host_generator(key).exponential(size=len(data.weights))
    if data.has_few_sequences:
        x, weights = np.asarray(take(next(simulated(key, fit, data, 1, 1)).x, 0)), data.weights
    tol = None
    if fit.model._em and not fit.model._objective.is_bound and fit._statistics is not None:
        tol = _REMAINING_SHARE * fit.n_parameters / 2 / data.total_weight
    request = Request(
        key,
        with_headers(fit.model, None),
        x,
        weights=(weights / weights.mean()).astype(x.dtype),
        weighting="counts",
        init=fit.params,
        fixed=[path.rstrip(".") for path in fit._fixed],
        tol=tol,
        keeps_type=True,
        **data.options,
    )
    refit = quiet_fit(request).fit
    return fit._replace(params=refit.params) if np.isfinite(refit.objective) else None


@dataclass(frozen=True, eq=False)
class Pooled:
    """The result of `pool`. Each attribute has the shape of one copy's estimates.

    Attributes:
        estimate: their mean.
        standard_error: from the variance within the copies and that between them.
        df: the degrees of freedom of its t distribution (Barnard and Rubin, 1999).
        missing_share: the share of the estimate's variance that the missing cells add.
    """

    estimate: Any
    standard_error: Any
    df: Any
    missing_share: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of the confidence interval."""
        from scipy.special import stdtrit

        half = stdtrit(self.df, (1 + checked_level(level)) / 2) * self.standard_error
        return self.estimate - half, self.estimate + half


def pool(estimates: Any, standard_errors: Any, *, df: float | None = None) -> Pooled:
    """Combine the analyses of imputed copies by Rubin's (1987) rules.

        variance = mean(standard_errors ** 2) + (1 + 1 / n) * var(estimates)

    Args:
        estimates: for each of the n copies, a number or an array. pandas Series keep their labels,
            and so does a DataFrame with a row for each copy.
        standard_errors: theirs, as if each copy were complete.
        df: the degrees of freedom of an analysis of complete data, such as rows less coefficients.
            None takes them as many.

    Example:
        >>> import latentmix as lm
        >>> round(float(lm.pool([1.0, 2.0, 3.0], [0.5, 0.5, 0.5]).standard_error), 3)
        1.258
    """
    estimates, errors = _by_copy(estimates, "estimates"), _by_copy(standard_errors, "standard_errors")
    if (n := len(estimates)) < 2 or np.shape(errors) != np.shape(estimates):
        raise ValueError(
            f"estimates and standard_errors must have one shape, with two or more copies on the first axis, "
            f"not {np.shape(estimates)} and {np.shape(errors)}."
        )
    if len({frozenset(own.index) for own in (*estimates, *errors) if hasattr(own, "iloc")}) > 1:
        raise ValueError("estimates and standard_errors must have the same labels in every copy.")
    df = None if df is None or df == np.inf else float(checked_setting(df, "df"))
    mean, within = sum(estimates) / n, sum(error**2 for error in errors) / n
    added = (1 + 1 / n) * sum((estimate - mean) ** 2 for estimate in estimates) / (n - 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = added / (within + added + np.finfo(float).tiny)
        inverse_df = share**2 / (n - 1)
        if df is not None:
            inverse_df = inverse_df + (df + 3) / ((df + 1) * df * (1 - share))
        return Pooled(mean, (within + added) ** 0.5, 1 / inverse_df, share)


def _by_copy(values: Any, argument: str) -> list[Any]:
    """In float64. A pandas Series stays one, so that its arithmetic goes by label."""
    if hasattr(values, "iterrows"):
        values = [row for _, row in values.iterrows()]
    if not isinstance(values, list | tuple):
        values = np.atleast_1d(numeric_array(values, argument))
    return [
        value.astype(float)
        if hasattr(value, "iloc")
        else np.asarray(numeric_array(value, argument), float)[()]
        for value in values
    ]
