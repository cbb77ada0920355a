"""Rotations that let factors correlate, in NumPy.

Each gives a matrix T with columns of unit length. The factors become z @ T, with correlations T' T, and the
loadings become loadings @ inv(T)'.
"""

import numpy as np
from jaxtyping import Float

_STARTS, _MOST_STEPS, _MOST_HALVINGS, _TOLERANCE = 10, 5000, 30, 1e-7
_PROMAX_POWER = 4


def promax(varimax: Float[np.ndarray, "d rank"]) -> Float[np.ndarray, "rank rank"]:
    """The least-squares fit to a power of the varimax loadings, which shrinks the small ones most."""
    target = varimax * np.abs(varimax) ** (_PROMAX_POWER - 1)
    return _of_unit_length(np.linalg.inv(np.linalg.lstsq(varimax, target)[0]).T)


def quartimin(loadings: Float[np.ndarray, "d rank"]) -> Float[np.ndarray, "rank rank"]:
    """The least sum of products of a column's squared loadings. It has local minima, hence several starts."""
    rank, rng = loadings.shape[1], np.random.default_rng(0)
    starts = [np.eye(rank), *(np.linalg.qr(rng.normal(size=(rank, rank)))[0] for _ in range(_STARTS - 1))]
    return min(
        (_descended(loadings, start) for start in starts), key=lambda turn: _criterion(loadings, turn)[0]
    )


def _criterion(loadings: np.ndarray, turn: np.ndarray) -> tuple[float, np.ndarray]:
    """With its gradient in the turn, along the columns' spheres."""
    inverse = np.linalg.inv(turn)
    pattern = loadings @ inverse.T
    others = (pattern**2).sum(1, keepdims=True) - pattern**2
    gradient = -inverse.T @ (pattern * others).T @ pattern
    return (pattern**2 * others).sum() / 4, gradient - turn * (turn * gradient).sum(0)


def _descended(loadings: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """By gradient projection (Jennrich, 2002)."""
    (value, gradient), length = _criterion(loadings, turn), 1.0
    for _ in range(_MOST_STEPS):
        if np.linalg.norm(gradient) < _TOLERANCE:
            break
        length *= 2
        for _ in range(_MOST_HALVINGS):
            trial = _of_unit_length(turn - length * gradient)
            if (found := _criterion(loadings, trial))[0] < value - length * (gradient**2).sum() / 2:
                break
            length /= 2
        else:
            break
        turn, (value, gradient) = trial, found
    return turn


def _of_unit_length(turn: np.ndarray) -> np.ndarray:
    return turn / np.linalg.norm(turn, axis=0)
