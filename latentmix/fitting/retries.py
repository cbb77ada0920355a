"""Decide from a fit whether it must be made again: in float64, or on a finer grid."""

import numpy as np

from latentmix.data.input.digits import GivenRows, are_nearly_collinear
from latentmix.fitting.checks import Job
from latentmix.fitting.request import Request
from latentmix.fitting.result.record import Fit
from latentmix.numerics.batching import is_traced


def retry(request: Request, job: Job, fit: Fit) -> Request | None:
    """The request for another fit, or None if this one stands."""
    if is_traced(fit):
        return None
    if not request.keeps_type and _lost_digits(fit, job.inputs.data_summary.given_rows):
        return request._replace(needs_float64=True, resume=None)
    if (finer := fit.model._finer(fit.params)) is not fit.model:
        return request._replace(model=request.model._on_grid_of(finer), resume=None)
    return None


def _lost_digits(fit: Fit, given: GivenRows | None) -> bool:
    """Whether some component is narrower than float32 can resolve, though the input could."""
    if given is None or fit.objective.dtype == np.float64:
        return False
    found = fit.diagnostics
    if found.imprecise_columns.any():
        return True
    if not found.collinear.any():
        return False
    # Float32 cannot tell columns that are exactly collinear from those that nearly are.
    labels = np.zeros(len(given.x), int)
    if fit.model._n_components > 1:
        labels = np.asarray(fit.predict(given.x, covariates=given.covariates))
    for component in np.flatnonzero(found.collinear):
        involved_first = np.argsort(~found.collapsed_columns[component], stable=True)
        columns = [given.x[:, involved_first]]
        columns = columns if given.covariates is None else [given.covariates, *columns]
        if are_nearly_collinear(np.hstack(columns)[labels == component]):
            return True
    return False
