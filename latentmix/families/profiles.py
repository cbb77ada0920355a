"""How a family describes its components to plots and summaries, in NumPy and float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float


class Profile(NamedTuple):
    """The components in the columns of one family. Those of a variational fit are its predictive ones."""

    kind: str
    """One of real, count, binary, category, share, point (a centre and no more) and unknown."""
    centres: Any = None
    """(k, d)."""
    marginal: Callable[[int], Any] | None = None
    """From one of its columns to the k distributions there, in the manner of SciPy's."""
    scales: Any = None
    """(k, d, d), (k, d) if they are diagonal, or a pair of `loadings` and `noise`."""
    df: Any = np.inf
    probs: Any = None
    """(k, d, categories)."""
    at: tuple[int, ...] = ()
    """Its columns, or none if it has them all."""


def elliptical(centres: Any, scales: Any, df: Any = np.inf) -> Profile:
    def marginal(i: int) -> Any:
        spread = np.sqrt(variances(scales)[:, i])
        if np.isinf(df).all():
            return from_scipy("norm", centres[:, i], spread)
        return from_scipy("t", df, centres[:, i], spread)

    return Profile("real", centres, marginal, scales, df)


def variances(scales: Any) -> Float[np.ndarray, "k d"]:
    """The diagonals of a profile's `scales`."""
    if isinstance(scales, tuple):
        loadings, noise = scales
        return np.asarray((loadings**2).sum(2) + noise)
    return np.einsum("kdd->kd", scales) if scales.ndim == 3 else scales


def from_scipy(name: str, *parameters: Any) -> Any:
    """A frozen distribution. `scipy.stats` is slow to import, so that waits for its use."""
    from scipy import stats

    return getattr(stats, name)(*parameters)


class Tabled(NamedTuple):
    """The marginal of a column of categories."""

    probs: Float[np.ndarray, "k categories"]

    def pmf(self, codes: np.ndarray) -> Float[np.ndarray, "n k"]:
        return self.probs.T[codes[:, 0].astype(int)]


class DensityOnly(NamedTuple):
    """The marginal of a column of which only the density is known."""

    pdf: Callable[[np.ndarray], Float[np.ndarray, "n k"]]


class MassOnly(NamedTuple):
    """The marginal of a column of counts of which only the probabilities are known."""

    pmf: Callable[[np.ndarray], Float[np.ndarray, "n k"]]
