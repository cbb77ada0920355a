"""Fit one density to each class of a table."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from latentmix.data.frames.header import named
from latentmix.estimators.roles.smoothing import Classes, Smoothing, continuous_columns, is_smoothed
from latentmix.families.gaussian.family import Gaussian
from latentmix.fitting.driver import quiet_fit
from latentmix.fitting.inputs import Inputs
from latentmix.fitting.request import Request
from latentmix.fitting.result.messages import degeneracies
from latentmix.fitting.result.report import Result
from latentmix.models.factors.model import FactorModel
from latentmix.models.mixture.model import Mixture
from latentmix.models.variational import Variational, without_posterior


def as_mixture(model: Any) -> Any:
    """A factor model is the same density as one Gaussian of low rank, which can be given a floor."""
    return Mixture(Gaussian(model._kind(model.rank)), 1) if isinstance(model, FactorModel) else model


def class_densities(
    request: Request, table: Inputs, labels: np.ndarray, smoothing: float, is_shared: bool
) -> Iterator[Result]:
    """One for each label that a row of positive weight has, in order.

    `table` is the whole checked table, whose model knows all its categories. With `is_shared`, that model's
    one component is fitted for all the classes at once.
    """
    model, mixture = table.model, without_posterior(table.model)
    x, weights = np.array(table.given.x), np.asarray(table.given.weights, float)
    # A row with no observed cell says nothing of a density, but its class may have no other.
    counted = np.asarray(request.weights) > 0
    x, labels, weights = x[counted], labels[counted], np.where(weights > 0, weights, request.weights)[counted]
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    _fill_unseen_columns(x, members)
    families, sizes = [], [1] * len(members)
    if isinstance(mixture, Mixture):
        sizes = [_most_components(mixture.k, x[own]) for own in members]
        plan = Smoothing(smoothing, isinstance(model, Variational), is_shared, sizes)
        families = plan.families(mixture.family, Classes(x.astype(float), weights, members))

    def fitted(model: Any, rows: Any, **options: Any) -> Result:
        own = named(x[rows], table.given.header)
        fit, messages = quiet_fit(
            request._replace(model=model, x=own, weights=weights[rows], weighting="counts", **options)
        )
        # Small classes and constant columns are what smoothing is for.
        is_guarded = smoothing and families and is_smoothed(families[0]) and not fit.diagnostics.non_finite
        expected = list(degeneracies(fit)) if is_guarded else []
        return Result(fit, [message for message in messages if message not in expected])

    if is_shared:
        codes = np.unique(labels, return_inverse=True)[1]
        fit, messages = fitted(Mixture(families[0], len(members)), slice(None), labels=codes, restarts=1)
        yield from (Result(fit._of_components(np.array([own])), messages) for own in range(len(members)))
        return
    for number, (own, k) in enumerate(zip(members, sizes, strict=True)):
        yield fitted(_with_family(model, families[number], k) if families else model, own)


def uninformative_columns(table: Inputs) -> np.ndarray:
    """Continuous columns that hold one value. Their variances are priors and floors, which tell no class."""
    x = np.asarray(table.given.x)[np.asarray(table.given.weights) > 0]
    mixture = without_posterior(table.model)
    is_continuous = isinstance(mixture, Mixture) and continuous_columns(mixture.family, x.shape[1])
    return is_continuous & (np.nanmax(x, 0) == np.nanmin(x, 0))


def _fill_unseen_columns(x: np.ndarray, members: list[np.ndarray]) -> None:
    """Where a class has no observed cell, it gets evenly spaced quantiles of the other classes' cells."""
    given, rng = x.copy(), np.random.default_rng(0)
    for own in members:
        for column in np.flatnonzero(np.isnan(given[own]).all(0)):
            levels = (rng.permutation(len(own)) + 0.5) / len(own)
            x[own, column] = np.nanquantile(given[:, column], levels, method="inverted_cdf")


def _most_components(k: int, x: np.ndarray) -> int:
    return k if k == 1 else min(k, len(np.unique(np.nan_to_num(x[~np.isnan(x).all(1)]), axis=0)))


def _with_family(model: Any, family: Any, k: int) -> Any:
    mixture = dataclasses.replace(cast(Mixture, without_posterior(model)), family=family, k=k)
    return Variational(mixture) if isinstance(model, Variational) else mixture
