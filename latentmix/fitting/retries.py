"""Decide from a fit whether it must be made again: in float64, on a finer grid, or without cuts."""

from typing import Any

import numpy as np

from latentmix.data.input.digits import are_nearly_collinear
from latentmix.data.input.sparse import SparseMatrix
from latentmix.families.custom.wrapping import wrappers_in
from latentmix.fitting.checks import Job
from latentmix.fitting.request import Request
from latentmix.fitting.result.record import Fit
from latentmix.numerics.batching import to_host

# In standard deviations. Beyond it, raw second moments in float32 keep under four digits of a variance.
_FAR_FROM_ZERO = 30
_MANY_STEPS = 100


def retry(request: Request, job: Job, fit: Fit) -> Request | None:
    """The request for another fit, or None if this one stands."""
    if job.is_traced:
        return None
    given = job.inputs.data_summary.given_rows
    may_widen = job.dtype != np.float64 and not request.keeps_type
    has_more_digits = may_widen and given is not None
    if may_widen and isinstance(job.inputs.given.x, SparseMatrix) and fit.diagnostics.imprecise_columns.any():
        return request._replace(needs_float64=True, resume=None)
    if has_more_digits and (_lost_digits(fit, given) or _users_m_step_may_have_lost_digits(fit, job)):
        return request._replace(needs_float64=True, resume=None)
    if (grid := fit.model._objective.grid) and (finer := grid.refined(fit.params)) is not fit.model:
        asked = request.model._objective.grid or grid
        return request._replace(model=asked.as_fine_as(finer), resume=None)
    longest = job.inputs.reader.longest() if job.inputs.reader else job.inputs.given.longest
    if fit.model._diagnosis.must_not_cut(fit.params, longest):
        return request._replace(model=request.model._replace(parallel=False), resume=None)
    return None


def _lost_digits(fit: Fit, given: Any) -> bool:
    """Whether some component is narrower than float32 can resolve, though the input could."""
    found = fit.diagnostics
    if found.imprecise_columns.any():
        return True
    if not found.collinear.any():
        return False
    # Float32 cannot tell columns that are exactly collinear from those that nearly are.
    labels = np.zeros(len(given.x), int)
    if fit.model._n_components > 1:
        labels = np.asarray(fit._predicted(given.x, covariates=given.covariates))
    for component in np.flatnonzero(found.collinear):
        involved_first = np.argsort(~found.collapsed_columns[component], stable=True)
        columns = [given.x[:, involved_first]]
        columns = columns if given.covariates is None else [given.covariates, *columns]
        if are_nearly_collinear(np.hstack(columns)[labels == component]):
            return True
    return False


def _users_m_step_may_have_lost_digits(fit: Fit, job: Job) -> bool:
    """A variance from raw moments cancels, by the square of the mean over the spread."""
    wrappers = wrappers_in(fit.model)
    if not wrappers or job.method._uses_gradients:
        return False
    for centre, spread, _, constant, _ in (to_host(wrapper._columns) for wrapper in wrappers):
        if (~constant & (abs(centre) > _FAR_FROM_ZERO * spread)).any():
            return True
    # In a narrow component, rounding error shows as a falling objective, a NaN, or a failure to converge.
    was_cut_short = fit.n_iter == job.max_iter and (job.max_iter < _MANY_STEPS or job.stopping.tol == 0)
    return not fit.converged and not was_cut_short
