"""Indices of fit that need no standard errors: information criteria, and how well rows are classified."""

import math
from typing import Any

import numpy as np

from latentmix.analysis.dataset import Dataset
from latentmix.analysis.table import Probabilities, Table
from latentmix.data.layout.lags import Lagged
from latentmix.fitting.result.estimates import component_names
from latentmix.fitting.result.record import Fit
from latentmix.models.base.model import n_used

_MOST_CLASSIFIED = 64


def criteria(fit: Fit) -> dict[str, Any]:
    """CAIC is Bozdogan's (1987), and the adjusted BIC Sclove's (1987)."""
    if not fit.model._density or fit.model._objective.is_bound:
        return {}
    deviance, n, p = -2 * float(fit._log_likelihood_for_criteria), float(fit._sample_size), fit.n_parameters
    return {
        "log_likelihood": float(fit.log_likelihood),
        "n_parameters": p,
        "n": round(n) if math.isclose(n, round(n), rel_tol=1e-5) else n,
        "aic": float(fit.aic),
        "bic": float(fit.bic),
        "caic": float(fit.bic) + p,
        "adjusted_bic": deviance + p * math.log((n + 2) / 24),
    }


def entropy_indices(fit: Fit, data: Dataset) -> dict[str, float]:
    """ICL (Biernacki, Celeux and Govaert, 2000), and the relative entropy: one if every row is certain."""
    k, weights = int(n_used(fit.model)), _unit_weights(fit, data)
    of_rows = np.asarray(fit.entropy(data.x, **data.options), float)
    total = float((weights * (True if data.labels is None else data.labels < 0)) @ np.nan_to_num(of_rows))
    found = (
        {}
        if fit.model._objective.is_bound
        else {"icl": float(fit.bic) + 2 * total * float(fit._weighting.scale)}
    )
    return found | ({"relative_entropy": 1 - total / (float(weights.sum()) * math.log(k))} if k > 1 else {})


def classification(fit: Fit, data: Dataset) -> dict[str, Table]:
    """For the rows that are likeliest in each component, their mean probability of every one."""
    if not 1 < fit.model._n_components <= _MOST_CLASSIFIED:
        return {}
    probs = np.nan_to_num(np.asarray(fit.posterior(data.x, **data.options), float))
    names = component_names(fit)
    members = np.eye(len(names))[probs.argmax(1)] * _unit_weights(fit, data)[:, None]
    sizes = members.sum(0)
    means = members.T @ probs / np.where(sizes > 0, sizes, np.nan)[:, None]
    counts = [round(size) if size.is_integer() else size for size in sizes.tolist()]
    table = {"likeliest": names, "n": counts} | {
        f"P({name})": own.tolist() for name, own in zip(names, means.T, strict=True)
    }
    return {"classification_table": Probabilities(table)}


def _unit_weights(fit: Fit, data: Dataset) -> np.ndarray:
    """For each row. A group counts in its first row, and what has no observed cell does not count."""
    is_observed = ~np.isnan(data.x).all(1)
    if order := fit.model._inputs.lags:
        modelled = Lagged.of(data.x, None, data.lengths, order)
        is_observed &= np.isin(np.arange(len(data.x)), modelled.kept[modelled.has_history])
    if not data.are_groups:
        return data.row_weights.astype(float) * is_observed
    assert data.lengths is not None
    firsts, weights = np.cumsum(data.lengths) - data.lengths, np.zeros(len(data.x))
    weights[firsts] = data.weights * np.logical_or.reduceat(is_observed, firsts)
    return weights
