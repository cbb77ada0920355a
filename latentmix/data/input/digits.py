"""Whether input has digits that float32 would lose, judged on a few rows as they were given."""

from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.data.input.arrays import cast
from latentmix.numerics.batching import take

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 2048, 64, 2**22
# Rounding by this share of a column's spread would show in clusters that are a tenth as wide.
_COARSE_ROUNDING = 3e-3
# The share of a column's distinct values that the cast may merge, as a few are equal in float32 by chance.
_MERGED_SHARE = 0.005
# If the cast merges this share, the values lie in clusters too tight for float32 to resolve.
_MOSTLY = 0.8
# Eigenvalues of a correlation matrix. Float32 resolves those above this range, and those below it are zero.
_NEARLY_COLLINEAR = 1e-24, 1e-4


class GivenRows(NamedTuple):
    """Evenly spread rows, in float64."""

    x: np.ndarray
    covariates: np.ndarray | None
    n_present: int
    """How many rows they stand for."""

    @classmethod
    def of(cls, x: Any, covariates: Any, present: np.ndarray) -> "GivenRows | None":
        """None if float32 holds every digit of such input."""
        matrices = [matrix for matrix in (x, covariates) if matrix is not None]
        if all(np.can_cast(matrix.dtype, np.float32) for matrix in matrices) or not present.any():
            return None
        rows = np.flatnonzero(present)
        index = rows[_spread(len(rows), _size(x))]
        with jax.ensure_compile_time_eval():
            x, covariates = jax.tree.map(lambda matrix: np.asarray(matrix[index], float), (x, covariates))
        return cls(x, covariates, len(rows))

    def joined(self, other: "GivenRows") -> "GivenRows":
        """Each has its share of the rows."""
        total = self.n_present + other.n_present
        own, others = (part._thinned(part.n_present / total) for part in (self, other))
        x, covariates = jax.tree.map(lambda *parts: np.concatenate(parts), own, others)
        return GivenRows(x, covariates, total)

    def _thinned(self, share: float) -> tuple[np.ndarray, np.ndarray | None]:
        return take((self.x, self.covariates), _spread(len(self.x), max(round(share * _size(self.x)), 1)))

    def merged_by(self, dtype: np.dtype) -> np.ndarray:
        """For each column of `x`, whether the cast makes its distinct values equal."""
        return self._merged_by(dtype, _MERGED_SHARE, 0)

    def _merged_by(self, dtype: np.dtype, share: float, count: int) -> np.ndarray:
        """Whether over this share of a column's distinct values, and over this count, become equal."""
        ordered = np.sort(self.x, axis=0)
        rounded, is_distinct = cast(ordered, dtype), ordered[1:] > ordered[:-1]
        n_merged = (is_distinct & (rounded[1:] == rounded[:-1])).sum(0)
        return n_merged > np.maximum(share * is_distinct.sum(0), count)

    @property
    def need_float64(self) -> bool:
        """Whether that shows before any fit: in a column as a whole, or between the covariates."""
        if _is_coarse(self.x) or self._merged_by(np.dtype(np.float32), _MOSTLY, _FEWEST_ROWS // 2).any():
            return True
        covariates = self.covariates
        return covariates is not None and (_is_coarse(covariates) or are_nearly_collinear(covariates))


def are_nearly_collinear(rows: np.ndarray) -> bool:
    """Whether some combination of the columns varies, but by too little for float32 to tell from zero."""
    rows = rows[~np.isnan(rows).any(1)]
    if len(rows) < 4:
        return False
    # With about as many columns as rows, some combination is that narrow by chance.
    rows = rows[:, np.ptp(rows, axis=0) > 0][:, : len(rows) // 2]
    centred = rows - rows.mean(0)
    eigenvalues = np.linalg.svd(centred / np.linalg.norm(centred, axis=0), compute_uv=False) ** 2
    return bool(((eigenvalues > _NEARLY_COLLINEAR[0]) & (eigenvalues < _NEARLY_COLLINEAR[1])).any())


def _is_coarse(rows: np.ndarray) -> bool:
    """By the middle half of each column, which no sentinel reaches."""
    ordered, n_observed = np.sort(rows, axis=0), (~np.isnan(rows)).sum(0, keepdims=True)
    lower, upper = np.take_along_axis(ordered, np.array([[1], [3]]) * n_observed // 4, axis=0)
    with np.errstate(invalid="ignore"):
        is_central = (ordered >= lower) & (ordered <= upper)
        errors = np.where(is_central, np.abs(cast(ordered, np.dtype(np.float32)) - ordered), 0).max(0)
    return bool(((upper > lower) & (errors > _COARSE_ROUNDING * (upper - lower))).any())


def _size(x: Any) -> int:
    return min(max(_MOST_CELLS // x.shape[1], _FEWEST_ROWS), _MOST_ROWS)


def _spread(rows: int, most: int) -> np.ndarray:
    """One row from each of `most` strata, at uneven places, so that a periodic table is covered too."""
    if rows <= most:
        return np.arange(rows)
    return ((np.arange(most) + np.random.default_rng(0).random(most)) * rows / most).astype(int)
