"""Undo label switching."""

from typing import Any

import jax
import numpy as np

from latentmix.analysis.arguments import check_fit
from latentmix.analysis.dataset import Dataset
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import checked_params, described, has_users_density
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision
from latentmix.parameters.fixed import NOTHING

_ROUNDING = 1e-2


@in_own_precision
def align(fit: Fit, reference: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Fit:
    """The same fit, with its components or states numbered as those of `reference`.

    Components are matched by the rows that they share: the order brings the two posteriors of `x` closest.
    So the two may be of different families. Settings that belong to a component, such as `allowed`,
    move with it.

    Args:
        fit: the fit to renumber.
        reference: another fit with the same k, or parameters of `fit.model`.
        x: rows on which the components differ, such as those that were fitted.
        lengths, covariates: as for `Fit.posterior`.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [0.0, 1.0, 10.0, 11.0]
        >>> fit = lm.fit(jax.random.key(0), lm.KMeans(2), x)
        >>> lm.align(fit, lm.KMeansParams([[9.0], [2.0]]), x).predict(x).tolist()
        [1, 1, 0, 0]
    """
    check_fit(fit)
    supported(fit.model._components, "align")
    data = Dataset.for_fit(fit, x, None, lengths, covariates)
    own = np.asarray(fit.posterior(data.x, **data.options))
    if isinstance(reference, Fit):
        supported(reference.model._components, "align")
        given = covariates if reference.model._inputs.uses_covariates else None
        target = np.asarray(reference.posterior(x, lengths=lengths, covariates=given))
    else:
        params = checked_params(fit.model, reference, "reference", fit.objective.dtype)
        described(fit.model, params, "reference").check_values()
        target = np.asarray(fit._replace(params=params).posterior(data.x, **data.options))
    if own.shape != target.shape:
        raise ValueError(f"fit has k={own.shape[1]}, but reference has k={target.shape[1]}; make them agree.")
    order = best_order(np.nan_to_num(target).T @ np.nan_to_num(own))
    aligned = jax.device_put(fit._of_components(order))
    if has_users_density(fit.model):
        moved = np.asarray(aligned.posterior(data.x, **data.options))
        is_renumbered = np.allclose(moved, own[:, order], atol=_ROUNDING, equal_nan=True)
        if is_renumbered and fit.model._em and fit._statistics is not None:
            before, after = (
                _stepped(version).posterior(data.x, **data.options) for version in (fit, aligned)
            )
            is_renumbered = np.allclose(after, np.asarray(before)[:, order], atol=_ROUNDING, equal_nan=True)
        if not is_renumbered:
            raise ValueError(
                f"the components of {fit.model} cannot be renumbered; put them on the first axis of each "
                "parameter and statistic. If all components share a parameter or statistic, give it a "
                "first axis of length one."
            )
    return aligned


@compiled()
def _stepped(fit: Fit) -> Fit:
    """After an M-step from the statistics that it keeps for `update`."""
    model = fit.model
    return fit._replace(
        params=model._publish(
            supported(model._em).maximize(model._to_working(fit.params), fit._statistics, NOTHING)
        )
    )


def best_order(overlaps: np.ndarray) -> np.ndarray:
    """For each row of a square table, its partner among the columns."""
    # At the top, this would add a fifth to the time that importing latentmix takes.
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(overlaps, maximize=True)[1]
