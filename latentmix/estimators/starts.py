"""The starts that `init` and `init_params` name.

They draw from the random state as scikit-learn does, so that one seed gives both libraries the same start.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from latentmix.estimators.inputs import Training

KINDS = ("kmeans", "k-means++", "random", "random_from_data")
DENSE = ("full", "tied")
# Without `reg_covar`, this share of each column's variance is added to a start's covariances, so that one
# from a few rows is invertible.
_START_RIDGE = 1e-6


class Groups(NamedTuple):
    """The weight, mean and covariance of the rows that a start gives each component."""

    counts: np.ndarray
    means: Any
    covariances: np.ndarray


def spread_seeds(data: Training, k: int, rng: np.random.RandomState) -> np.ndarray:
    """The positions of k rows, by greedy k-means++."""
    centred = data.x if sparse.issparse(data.x) else data.filled() - data.means().astype(data.x.dtype)
    return _clustering().kmeans_plusplus(centred, k, sample_weight=data.weights, random_state=rng)[1]


def random_seeds(data: Training, k: int, rng: np.random.RandomState) -> np.ndarray:
    return rng.choice(len(data.weights), k, replace=False, p=data.weights / data.weights.sum())


def drawn_groups(
    kind: str, data: Training, k: int, form: str, reg_covar: float | None, rng: np.random.RandomState
) -> Groups:
    """`form` is the covariance type."""
    x, variances = data.filled(), data.variances()
    variances = np.where(variances > 0, variances, 1)
    if kind == "kmeans":
        labels = (
            _clustering().KMeans(k, n_init=1, random_state=rng).fit(x, sample_weight=data.weights).labels_
        )
        shares = (labels[:, None] == np.arange(k)) * data.weights[:, None]
    elif kind == "random":
        shares = rng.uniform(size=(len(x), k))
        shares *= (data.weights / shares.sum(1))[:, None]
    else:
        if kind == "k-means++":
            seeds = spread_seeds(data, k, rng)
        else:
            is_even = np.ptp(data.weights) == 0
            seeds = rng.choice(len(x), k, replace=False) if is_even else random_seeds(data, k, rng)
        # Round components, so that each row goes to its nearest seed.
        x, shares, variances = x[seeds], np.eye(k), np.full_like(variances, variances.mean())
    return _groups(x, shares, form, reg_covar or _START_RIDGE * variances)


def _clustering() -> Any:
    """Importing it takes about as long as a small fit, and the default starts do without."""
    from sklearn import cluster

    return cluster


def _groups(x: np.ndarray, shares: np.ndarray, form: str, ridge: float | np.ndarray) -> Groups:
    counts = np.maximum(shares.sum(0), np.finfo(float).eps * shares.sum())
    means = shares.T @ x / counts[:, None]

    def covariance(mean: np.ndarray, own: np.ndarray) -> np.ndarray:
        offsets = x - mean
        variances = own @ offsets**2
        if form not in DENSE:
            return variances + ridge if form == "diag" else (variances + ridge).mean()
        # Enough that the matrix is still positive definite in the data's type.
        jitter = 4 * len(mean) * np.finfo(x.dtype).eps * variances
        return (own * offsets.T) @ offsets + np.diag(jitter + ridge)

    covariances = np.stack([covariance(*pair) for pair in zip(means, (shares / counts).T, strict=True)])
    return Groups(counts, means, np.average(covariances, 0, counts) if form == "tied" else covariances)
