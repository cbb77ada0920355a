"""Fitted values of regressions, and pseudo-residuals of HMMs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.analysis.arguments import check_fit
from latentmix.data.input.arrays import cast
from latentmix.data.input.groups import Groups, in_units, lengths_or_groups
from latentmix.data.input.sequences import checked_lengths
from latentmix.data.layout.lags import Lagged
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import in_bucket
from latentmix.families.profiles import Profile
from latentmix.fitting.result.record import Fit
from latentmix.models.base.input import with_headers
from latentmix.models.hmm.model import HMM
from latentmix.models.mixture.model import Mixture
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision

# Float64 tells no probability nearer to one from one.
_LEAST_TAIL = 1e-16


@in_own_precision
def fitted_values(
    fit: Fit,
    x: Any,
    *,
    by_component: bool = False,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
) -> np.ndarray:
    """The mean of every cell given its row's covariates, or for a category the likeliest code.

    For new covariates with no response, pass rows of NaN. The components then have their prior weights.

    Args:
        fit: of a mixture or an HMM.
        x, lengths, groups, covariates: as for `Fit.posterior`.
        by_component: whether to give each component's own mean, rather than their average under the row's
            posterior.

    Returns:
        (rows, columns), or by component (rows, k, columns). An autoregression has NaN where a lag is unknown.
    """
    check_fit(fit)
    fit._model_of(Mixture | HMM, "fitted_values is for lm.Mixture and lm.HMM; use impute.")
    matrix, options = fit._checked_steps(x, lengths_or_groups(x, lengths, groups), covariates)
    return _means(
        fit, np.asarray(matrix), options, None if by_component else fit.posterior(matrix, **options)
    )


@in_own_precision
def pseudo_residuals(
    fit: Fit, x: Any, *, lengths: Any = None, groups: Any = None, covariates: Any = None
) -> Float[np.ndarray, "rows columns"]:
    """The normal quantile of each cell under its forecast from the steps before (Zucchini and others, 2016).

    If the model is right, they are standard normal and have no autocorrelation. A count takes the middle of
    its step in the distribution function, so small counts vary less. An angle's function starts at -pi.

    Args:
        fit: of an HMM.
        x, lengths, groups, covariates: as for `Fit.posterior`.

    Returns:
        (rows, columns), with NaN in a missing cell, and in a column that has no order, such as a category.
    """
    check_fit(fit)
    model = fit._model_of(HMM, "pseudo_residuals is for lm.HMM.")
    matrix, options = fit._checked_steps(x, lengths_or_groups(x, lengths, groups), covariates)
    steps = with_headers(model, None)._steps(fit._scoring_params, matrix, **options)
    probs, matrix = np.asarray(steps.per_step("predicted"), float), np.asarray(matrix, float)
    parts = model._parameters.profiles(
        jax.tree.map(lambda leaf: np.asarray(leaf, float), fit.params), fit._n_columns
    )
    means = _means(fit, matrix, options, None) if any(part.given_means for part in parts) else None
    cdfs = np.full(matrix.shape, np.nan)
    for part in parts:
        for place, column in enumerate(part.at or range(fit._n_columns)):
            own = _mid_cdf(
                part, place, matrix[:, column, None], None if means is None else means[:, :, column]
            )
            cdfs[:, column] = (probs * own).sum(1) / probs.sum(1)
    if np.isnan(cdfs).all() and not np.isnan(matrix).all():
        raise ValueError(
            f"no column of {model.family} has a distribution function, so it has no pseudo-residuals."
        )
    from scipy.special import ndtri

    return np.where(np.isnan(matrix), np.nan, ndtri(np.clip(cdfs, _LEAST_TAIL, 1 - _LEAST_TAIL)))


def _mid_cdf(part: Profile, place: int, x: Float[np.ndarray, "rows 1"], means: Any) -> Any:
    """(rows, k) the probability of a lower value in each state, plus half that of the same."""
    marginal: Any = (
        part.given_means(place, means) if part.given_means else part.marginal and part.marginal(place)
    )
    if getattr(marginal, "cdf", None) is None:
        return np.nan
    if part.kind == "angle":
        return marginal.cdf((x + np.pi) % (2 * np.pi) - np.pi) - marginal.cdf(-np.pi)
    is_discrete = hasattr(getattr(marginal, "dist", marginal), "pmf")
    return (marginal.cdf(x) + marginal.cdf(x - 1 if is_discrete else np.nextafter(x, -np.inf))) / 2


def _means(fit: Fit, x: np.ndarray, options: dict[str, Any], resp: Any) -> np.ndarray:
    """Averaged under `resp`, or without it (rows, k, columns)."""
    covariates, units = options["covariates"], options["lengths"]
    is_known: Any = np.ones(len(x), bool)
    if order := fit.model._inputs.lags:
        lengths = checked_lengths(units, len(x))
        before = np.full((len(lengths), order, x.shape[1]), np.nan)
        lagged = Lagged.of(*in_units(units, (x, covariates)), lengths, order, before)  # type: ignore[call-arg]
        places = units.places if isinstance(units, Groups) else slice(None)
        covariates, is_known = lagged.covariates[places], lagged.has_history[places]
    model, dtype = with_headers(fit.model, None), fit._dtype
    covariates, resp = (None if own is None else cast(np.asarray(own), dtype) for own in (covariates, resp))
    unknown = np.full(x.shape, np.nan, dtype)
    means = np.array(
        in_bucket(lambda *rows: _filled(model, fit.params, *rows), unknown, covariates, resp), float
    )
    means[~is_known] = np.nan
    return means


@compiled(is_brief=True)
def _filled(model: Any, params: Any, unknown: Array, covariates: Any, resp: Any) -> Array:
    block = Rows.unweighted(
        unknown.T, covariates=jax.tree.map(jnp.transpose, covariates), gaps=unknown.shape[1]
    )
    working = model._to_working(params)[-1]
    if resp is not None:
        return model.family._fill(working, block, resp.T).T
    each = jnp.tile(jnp.eye(model.k, dtype=unknown.dtype)[:, :, None], (1, 1, len(unknown)))
    return jax.lax.map(lambda own: model.family._fill(working, block, own), each).transpose(2, 0, 1)
