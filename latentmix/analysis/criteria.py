"""What `select` can choose by."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from latentmix.analysis.dataset import Dataset
from latentmix.analysis.reports.indices import entropy_indices
from latentmix.analysis.silhouette import silhouette
from latentmix.families.directional.von_mises_fisher import VonMisesFisher
from latentmix.fitting.result.record import Fit
from latentmix.models.base.model import Model
from latentmix.models.kmeans.model import KMeans

# More rows would move a mean silhouette by under 0.005, at a cost that grows with their square.
_SILHOUETTE_ROWS = 2**14
_SEQUENCES_PER_FOLD = 2


class Trial(NamedTuple):
    """A candidate, with what it takes to score it."""

    fit: Fit
    data: Dataset
    refit: Callable[[Dataset], Fit]
    folds: np.ndarray
    """(folds, units) the weights held out; or (folds, rows) booleans for the steps held out."""


class Criterion(NamedTuple):
    score: Callable[[Trial], float]
    lower_is_better: bool
    takes: Callable[[Model], object]


def draw_folds(rng: np.random.Generator, data: Dataset, n_folds: int) -> np.ndarray:
    """Units at random; or where sequences are few, each cut into contiguous stretches."""
    if data.lengths is None or data.are_groups or len(data.lengths) >= _SEQUENCES_PER_FOLD * n_folds:
        if len(data.weights) < n_folds:
            unit = "group" if data.are_groups else "row"
            raise ValueError(f"x has {len(data.weights)} {unit}(s), fewer than folds={n_folds}; lower folds.")
        if not data.are_frequencies:
            return np.eye(n_folds)[:, rng.permutation(len(data.weights)) % n_folds] * data.weights
        # Units of weight are dealt out, so that the copies of a row can fall in several folds.
        whole, left = np.divmod(data.weights.astype(np.int64), n_folds)
        order, firsts = rng.permutation(len(left)), np.empty_like(left)
        firsts[order] = np.cumsum(left[order]) - left[order]
        return whole + ((np.arange(n_folds)[:, None] - firsts) % n_folds < left)
    places = np.concatenate(
        [(np.arange(length) * n_folds // length + i) for i, length in enumerate(data.lengths)]
    )
    return places % n_folds == np.arange(n_folds)[:, None]


def _held_out(trial: Trial) -> Iterator[float]:
    data = trial.data
    for fold in trial.folds:
        if fold.dtype == bool:
            # A stretch is scored given the steps around it, which were fitted.
            rest = data._replace(x=np.where(fold[:, None], np.float32("nan"), data.x))
            fit = trial.refit(
                rest if rest.labels is None else rest._replace(labels=np.where(fold, -1, rest.labels))
            )
            yield data.earned_log_likelihood(fit) - rest.earned_log_likelihood(fit)
        else:
            fit = trial.refit(data._replace(weights=data.weights - fold.astype(data.weights.dtype)))
            yield data._replace(weights=fold).held_out_log_likelihood(fit)


def _cross_validated(trial: Trial) -> float:
    try:
        return float(sum(_held_out(trial)))
    except ValueError as error:
        raise ValueError(f"without the rows of one fold, {error}") from error


def _elbo(trial: Trial) -> float:
    fit = trial.fit
    in_rows = fit.objective * fit.model._objective.scale(fit._weighting)
    return float(in_rows - fit.diagnostics._total_spurious_gain * fit._weighting.scale)


def _silhouette(trial: Trial) -> float:
    data = trial.data.thinned(_SILHOUETTE_ROWS)
    labels, x = trial.fit._predicted(data.x, **data.options), data.x
    if _fits_directions(trial.fit.model):
        x = np.asarray(trial.fit._checked_rows(x), float)
        x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.finfo(float).tiny)
    values = silhouette(x, labels, weights=data.row_weights)
    return float(np.average(values, weights=data.row_weights))


def _fits_directions(model: Model) -> bool:
    is_spherical = isinstance(model, KMeans) and model.metric == "cosine"
    return is_spherical or isinstance(getattr(model, "family", None), VonMisesFisher)


def _is_point_estimate(model: Model) -> bool:
    return bool(model._density) and not model._objective.is_bound


CRITERIA = {
    "bic": Criterion(lambda trial: float(trial.fit.bic), True, _is_point_estimate),
    "aic": Criterion(lambda trial: float(trial.fit.aic), True, _is_point_estimate),
    "icl": Criterion(
        lambda trial: entropy_indices(trial.fit, trial.data)["icl"],
        True,
        lambda model: _is_point_estimate(model) and model._components,
    ),
    "elbo": Criterion(
        _elbo, False, lambda model: model._objective.is_bound and model._objective.pays_for_size
    ),
    "cv": Criterion(_cross_validated, False, lambda model: model._density),
    "silhouette": Criterion(_silhouette, False, lambda model: model._components),
}
