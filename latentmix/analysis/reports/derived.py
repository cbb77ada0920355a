"""Quantities that are reported beside the parameters of a chain, of factors and of items."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from latentmix.analysis.reports.factors import standardized
from latentmix.fitting.result.estimates import Label, column_names, component_names
from latentmix.fitting.result.record import Fit
from latentmix.models.factors.model import FactorModel
from latentmix.models.hmm.model import HMM
from latentmix.models.items.curves import UNUSED
from latentmix.models.items.model import ItemResponse
from latentmix.models.variational import without_posterior
from latentmix.parameters.domains import Scale


class Derived(NamedTuple):
    function: Callable[[Any], np.ndarray]
    """Of published parameters in NumPy."""
    labels: list[Label]
    scale: Scale


def derived(fit: Fit) -> dict[str, Derived]:
    model = without_posterior(fit.model)
    if isinstance(model, HMM) and model.transitions_on is None:
        states = component_names(fit)
        return {
            "stationary": Derived(_stationary, [Label("stationary", own) for own in states], Scale.LOGIT),
            "dwell_times": Derived(_dwell_times, [Label("dwell_times", own) for own in states], Scale.LOG),
        }
    if isinstance(model, FactorModel):
        labels = [Label("communalities", column=name) for name in column_names(fit)]
        return {
            "communalities": Derived(lambda params: (standardized(params) ** 2).sum(1), labels, Scale.LOGIT)
        }
    if isinstance(model, ItemResponse):
        places = product(column_names(fit), range(1, fit.params.intercepts.shape[1] + 1))
        labels = [Label("difficulties", column=name, term=f">= {answer}") for name, answer in places]
        return {"difficulties": Derived(_difficulties, labels, Scale.LINEAR)}
    return {}


def eigenvalues(transitions: Any) -> np.ndarray:
    """Largest in modulus first. The second tells how slowly the chain forgets its state."""
    values = np.linalg.eigvals(np.asarray(transitions, float))
    return values[np.argsort(-np.abs(values).round(9), stable=True)]


def _stationary(params: Any) -> np.ndarray:
    """Where the chain is in the long run. Only if it has several closed sets does its first state matter."""
    power = (np.eye(len(params.initial)) + params.transitions) / 2
    for _ in range(64):
        power = power @ power
        power = power / power.sum(1, keepdims=True)
    return params.initial @ power / params.initial.sum()


def _dwell_times(params: Any) -> np.ndarray:
    """The mean number of steps in a visit. The chance of leaving keeps digits that 1 - staying would lose."""
    return 1 / np.where(np.eye(len(params.transitions), dtype=bool), 0, params.transitions).sum(1)


def _difficulties(params: Any) -> np.ndarray:
    """The ability at which an answer or a higher one has even odds. NaN if it is sure or impossible."""
    return np.where(
        np.abs(params.intercepts) < -0.9 * UNUSED, -params.intercepts / params.slopes[:, None], np.nan
    )
