"""The matrices of a structural time series model (Harvey, 1989): a level, a slope and a season."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import finite_values
from latentmix.families.covariates import Covariates
from latentmix.numerics.batching import is_traced

# A term is absorbed if its differences are under this share of its size, which is about float32's rounding.
_ABSORBED_SHARE = 2e-7


class Structure(NamedTuple):
    """The state is the level, then any slope, then any seasonal effects, the latest first."""

    transition_matrix: Float[np.ndarray, "n n"]
    emission_matrix: Float[np.ndarray, "1 n"]
    has_noise: Bool[np.ndarray, "n"]
    """The entries with a variance of their own. The others are earlier seasonal effects."""

    @classmethod
    def of(cls, trend: str, season: int | None) -> "Structure":
        first, n = n_entries(trend, None), n_entries(trend, season)
        transition, emission = np.zeros((n, n)), np.eye(1, n)
        transition[:first, :first] = np.triu(np.ones((first, first)))
        if season:
            # The effects of one period sum to zero, but for the noise.
            transition[first:, first:] = np.eye(n - first, k=-1)
            transition[first, first:], emission[0, first] = -1, 1
        return cls(transition, emission, np.arange(n) <= first)

    def check_noise(self, covariance: Any, path: str) -> None:
        values = finite_values(covariance, path)
        if values is not None and (values * ~np.diag(self.has_noise)).any():
            raise ValueError(
                f"{path} must be diagonal with this trend and season, and zero after its first "
                f"{self.has_noise.sum()} entries; for other noise, give state_dim and fix the matrices."
            )


def n_entries(trend: str, season: int | None) -> int:
    return (2 if trend == "linear" else 1) + (season - 1 if season else 0)


def check_equal(expected: np.ndarray, matrix: Any, path: str) -> None:
    if (values := finite_values(matrix, path)) is not None and (values != expected).any():
        raise ValueError(
            f"{path} is not that of this trend and season; take it from a fit of this model, "
            "or give state_dim and fix your own matrices."
        )


def has_unobserved_phase(data: Inspection, season: int) -> bool:
    """Whether a sequence that has observed steps misses one step of the season, each of several times."""

    def has(given: Observations) -> bool:
        assert given.sequences is not None
        lengths = np.asarray(given.sequences.lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        phases = (np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]) % season
        is_seen = np.asarray(given.weights) > 0
        cells = np.unique(owners * season + phases, return_inverse=True)[1]
        is_never_seen = (np.bincount(cells, is_seen) == 0) & (np.bincount(cells) > 1)
        return bool((is_never_seen[cells] & (np.bincount(owners, is_seen) > 0)[owners]).any())

    return data.combined(has, max)


def check_identified(data: Inspection, trend: str, season: int | None, on: Covariates | None) -> None:
    """A diffuse first state absorbs whatever the structure's differences remove, in every sequence."""
    if data.given.sequences is None or is_traced(data.given):
        return
    n, size = n_entries(trend, season), (on and on.size) or 0

    def sums(given: Observations) -> tuple[int, Any, np.ndarray]:
        assert given.sequences is not None
        lengths = np.asarray(given.sequences.lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        spare = np.maximum(np.bincount(owners, np.asarray(given.weights) > 0) - n, 0).sum()
        covariates: Any = np.asarray(given.covariates, float).T if size else None
        terms = moves = np.nan_to_num(on.coded(covariates).T) if on and size else np.zeros((len(owners), 0))
        for lag in [season or 1, *[1] * (trend == "linear")]:
            moves = moves[lag:] - moves[:-lag]
        return spare, np.linalg.qr(moves[owners[n:] == owners[:-n]], mode="r"), (terms**2).sum(0)

    def added(first: Any, second: Any) -> Any:
        return (
            first[0] + second[0],
            np.linalg.qr(np.vstack([first[1], second[1]]), mode="r"),
            first[2] + second[2],
        )

    spare, root, squares = data.combined(sums, added)
    if not spare:
        raise ValueError(
            f"no sequence of x has more than {n} observed step(s), which a diffuse first state uses up; "
            "add steps, or choose a smaller trend or season."
        )
    pivots = np.pad(np.abs(np.diagonal(root)), (0, size - len(root)))
    for term in np.flatnonzero(pivots <= _ABSORBED_SHARE * np.sqrt(squares))[:1]:
        assert on is not None
        name = on.names(data.given.covariate_header, size)[term]
        raise ValueError(
            f"{name} has no effect of its own: within each sequence, the level, the slope, the season and "
            "the covariates before it can reproduce it; drop it."
        )
