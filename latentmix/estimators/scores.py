"""Scores of rows, and their weighted totals, in NumPy and float64."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.utils import gen_batches

from latentmix.estimators.inputs import checked_sample_weight

_DISTANCES_AT_ONCE = 2**20
_PRODUCT_ROUNDING = 1e-12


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


def squared_distances(x: Any, centers: np.ndarray) -> np.ndarray:
    """(rows, k), over the cells that each row has."""
    if sparse.issparse(x):
        x, centers = x.astype(float), centers.astype(float)
        lengths = np.asarray(x.multiply(x).sum(1)).reshape(-1, 1)
        return np.maximum(lengths - 2 * (x @ centers.T) + (centers**2).sum(1), 0)
    squares = cdist(x, centers, "sqeuclidean")
    if (has_gaps := np.isnan(squares[:, 0])).any():
        rows = x[has_gaps].astype(float)
        squares[has_gaps] = np.stack([np.nansum((rows - center) ** 2, 1) for center in centers], 1)
    return squares


def nearest(x: Any, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest centre, and its squared distance from it."""
    n, is_sparse = x.shape[0], sparse.issparse(x)
    labels, lowest = np.empty(n, np.int32), np.empty(n)
    for rows in gen_batches(
        n, max(_DISTANCES_AT_ONCE // max(len(centers), 0 if is_sparse else x.shape[1]), 1)
    ):
        labels[rows], lowest[rows] = (_of_all if is_sparse else _by_products)(x[rows], centers)
    return labels, lowest


def _of_all(x: Any, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares = squared_distances(x, centers)
    return squares.argmin(1), squares.min(1)


def _by_products(x: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row with gaps, or with a second centre that is as near to within rounding, is measured exactly."""
    origin = np.median(centers.astype(float), 0)
    z, shifted = x - origin, centers - origin
    norms = (shifted**2).sum(1)
    rough = z @ (-2 * shifted.T)
    rough += norms
    labels = rough.argmin(1)
    doubt = _PRODUCT_ROUNDING * (np.einsum("nd,nd->n", z, z) + norms.max())
    is_open = (rough <= (rough[np.arange(len(x)), labels] + doubt)[:, None]).sum(1) != 1
    offsets = x - centers[labels].astype(float)
    lowest = np.einsum("nd,nd->n", offsets, offsets)
    labels[is_open], lowest[is_open] = _of_all(x[is_open], centers)
    return labels, lowest
