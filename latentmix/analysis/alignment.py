"""Undo label switching."""

import copy
from typing import Any, Protocol, Self, TypeVar

import jax
import numpy as np

from latentmix.analysis.arguments import check_fit
from latentmix.analysis.dataset import Dataset
from latentmix.data.input.groups import in_units, lengths_or_groups
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import checked_params, described, has_users_density
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision
from latentmix.parameters.fixed import NOTHING

_ROUNDING = 1e-2
_Fitted = TypeVar("_Fitted")


class Renumberable(Protocol):
    """What `align` asks of an estimator, whose package this one may not import."""

    fit_: Fit

    def _memberships(self, x: Any, covariates: Any) -> np.ndarray:
        """(rows, k) each row's share in each component."""

    def _renumbered(self, order: np.ndarray) -> Self:
        """A copy whose component j is this one's component `order[j]`."""


def align(
    fit: _Fitted, reference: Any, x: Any, *, lengths: Any = None, groups: Any = None, covariates: Any = None
) -> _Fitted:
    """The same fit or estimator, with its components or states numbered as those of `reference`.

    Components are matched by the rows that they share: the order brings the two posteriors of `x` closest.
    So the two may be of different families. Settings that belong to a component, such as `allowed`,
    move with it.

    Args:
        fit: what to renumber: a `Fit`, a fitted estimator of `latentmix.estimators`, or a pipeline that ends
            in one. It is not changed. The result is of the same kind, with every attribute reordered.
        reference: another of those with the same k, or parameters of the fit's model.
        x: rows on which the components differ, such as those that were fitted. Each pipeline prepares
            them by its own earlier steps.
        lengths, groups, covariates: as for `Fit.posterior`.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [0.0, 1.0, 10.0, 11.0]
        >>> fit = lm.fit(jax.random.key(0), lm.KMeans(2), x)
        >>> lm.align(fit, lm.KMeansParams([[9.0], [2.0]]), x).predict(x).tolist()
        [1, 1, 0, 0]
    """
    lengths = lengths_or_groups(x, lengths, groups)
    (last, own_x), (reference, reference_x) = _last_step(fit, x, "fit"), _last_step(reference, x, "reference")
    if _is_estimator(last):
        if lengths is not None:
            raise ValueError("lengths and groups are not used by an estimator; leave them out.")
        aligned: Any = _aligned_estimator(last, reference, own_x, reference_x, covariates)
    else:
        aligned = _aligned_fit(last, reference, own_x, reference_x, lengths, covariates)
    return _with_last_step(fit, aligned)


def _is_estimator(given: Any) -> bool:
    """Even one that is not fitted, so that it can say so itself."""
    return hasattr(given, "_memberships")


def _last_step(given: Any, x: Any, argument: str) -> tuple[Any, Any]:
    """The end of a pipeline, and the rows as they reach it. Anything else is its own last step."""
    if hasattr(given, "best_estimator_"):
        raise TypeError(f"{argument} is a search; pass {argument}.best_estimator_.")
    if not hasattr(given, "steps"):
        return given, x
    if not _is_estimator(last := given[-1]) and not hasattr(last, "steps"):
        raise TypeError(
            f"{argument} is a pipeline that ends in {type(last).__name__}; pass its steps up to the mixture "
            f"or k-means, as in {argument}[:-1]. Later steps were fitted to the old order, so fit them again."
        )
    for _, step in given.steps[:-1]:
        x = x if step is None or isinstance(step, str) else step.transform(x)
    return _last_step(last, x, argument)


def _with_last_step(given: Any, step: Any) -> Any:
    if not hasattr(given, "steps"):
        return step
    pipeline, (name, last) = copy.copy(given), given.steps[-1]
    pipeline.steps = [*copy.deepcopy(given.steps[:-1]), (name, _with_last_step(last, step))]
    return pipeline


def _aligned_estimator(
    estimator: Renumberable, reference: Any, x: Any, reference_x: Any, covariates: Any
) -> Renumberable:
    own, fit = estimator._memberships(x, covariates), getattr(estimator, "fit_", None)
    order = _matching(fit, own, _target(fit, reference, reference_x, None, covariates))
    aligned = estimator._renumbered(order)
    if fit is not None and has_users_density(fit.model):
        _check_renumbered(fit, aligned.fit_, order, Dataset.for_fit(fit, x, None, None, covariates))
    return aligned


@in_own_precision
def _aligned_fit(fit: Fit, reference: Any, x: Any, reference_x: Any, lengths: Any, covariates: Any) -> Fit:
    check_fit(fit)
    supported(fit.model._components, "align")
    data = Dataset.for_fit(fit, x, None, lengths, covariates)
    own = np.asarray(fit.posterior(data.x, **data.options))
    order = _matching(fit, own, in_units(lengths, _target(fit, reference, reference_x, lengths, covariates)))
    aligned = jax.device_put(fit._of_components(order))
    if has_users_density(fit.model):
        _check_renumbered(fit, aligned, order, data)
    return aligned


@in_own_precision
def _target(fit: Fit | None, reference: Any, x: Any, lengths: Any, covariates: Any) -> np.ndarray:
    """The reference's posterior. Bare parameters are read as those of the fit's model."""
    if _is_estimator(reference):
        return reference._memberships(x, covariates)
    if not isinstance(reference, Fit):
        if fit is None or hasattr(reference, "get_params"):
            raise TypeError(
                f"reference must be a Fit or an estimator of latentmix's, not {reference!r:.60}; "
                "for another library's mixture, pass its values as lm.MixtureParams."
            )
        params = checked_params(fit.model, reference, "reference", fit.objective.dtype)
        described(fit.model, params, "reference").check_values()
        reference = fit._replace(params=params)
    supported(reference.model._components, "align")
    given = covariates if reference.model._inputs.uses_covariates else None
    return np.asarray(reference.posterior(x, lengths=lengths, covariates=given))


def _matching(fit: Fit | None, own: np.ndarray, target: np.ndarray) -> np.ndarray:
    """A component can take the place only of one from the same family."""
    if own.shape != target.shape:
        raise ValueError(f"fit has k={own.shape[1]}, but reference has k={target.shape[1]}; make them agree.")
    overlaps = np.nan_to_num(target.astype(float)).T @ np.nan_to_num(own.astype(float))
    kinds = None if fit is None else supported(fit.model._components).kinds
    return best_order(overlaps if kinds is None else np.where(kinds[:, None] == kinds, overlaps, -np.inf))


@in_own_precision
def _check_renumbered(fit: Fit, aligned: Fit, order: np.ndarray, data: Dataset) -> None:
    """A user's parameters and statistics need not have the components on their first axis."""

    def agree(before: Fit, after: Fit) -> bool:
        old, new = (np.asarray(version.posterior(data.x, **data.options)) for version in (before, after))
        return np.allclose(new, old[:, order], atol=_ROUNDING, equal_nan=True)

    has_statistics = fit.model._em and fit._statistics is not None
    if not agree(fit, aligned) or (has_statistics and not agree(_stepped(fit), _stepped(aligned))):
        raise ValueError(
            f"the components of {fit.model} cannot be renumbered; put them on the first axis of each "
            "parameter and statistic. If all components share a parameter or statistic, give it a "
            "first axis of length one."
        )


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
