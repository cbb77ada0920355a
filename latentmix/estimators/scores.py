"""Scores of rows, and their weighted totals, in NumPy and float64."""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils import gen_batches

from latentmix.estimators.inputs import checked_sample_weight

_DISTANCES_AT_ONCE = 2**20


def total(scores: np.ndarray, sample_weight: Any) -> float:
    """A row of weight zero is absent, even if its score is not finite."""
    weights = checked_sample_weight(sample_weight, len(scores))
    return float(weights @ np.where(weights > 0, scores, 0))


def mean(scores: np.ndarray, sample_weight: Any) -> float:
    return total(scores, sample_weight) / total(np.ones(len(scores)), sample_weight)


def aic(log_densities: np.ndarray, sample_weight: Any, n_parameters: int) -> float:
    return -2 * total(log_densities, sample_weight) + 2 * n_parameters


def bic(log_densities: np.ndarray, sample_weight: Any, n_parameters: int, x: np.ndarray) -> float:
    """A row of `x` with no observed cell does not count."""
    rows = total(~np.isnan(x).all(1), sample_weight)
    return -2 * total(log_densities, sample_weight) + n_parameters * float(np.log(rows))


def squared_distances(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """(rows, k), over the cells that each row has."""
    squares = cdist(x, centers, "sqeuclidean")
    if (has_gaps := np.isnan(squares[:, 0])).any():
        rows = x[has_gaps].astype(float)
        squares[has_gaps] = np.stack([np.nansum((rows - center) ** 2, 1) for center in centers], 1)
    return squares


def nearest(x: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest centre, and its squared distance from it."""
    labels, lowest = np.empty(len(x), np.int32), np.empty(len(x))
    for rows in gen_batches(len(x), max(_DISTANCES_AT_ONCE // len(centers), 1)):
        squares = squared_distances(x[rows], centers)
        labels[rows], lowest[rows] = squares.argmin(1), squares.min(1)
    return labels, lowest
