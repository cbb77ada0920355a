"""Checks on the weights of rows or of sequences."""

from typing import Any

import numpy as np

from latentmix.data.arrays import cast, per_row_array
from latentmix.numerics.batching import is_traced

WEIGHT_RANGE = 1e-15, 1e15
"""Of the largest."""


def checked_weights(weights: Any, rows: int, dtype: np.dtype, unit: str = "row") -> Any:
    """The weights of rows or of sequences in the working type; ones if there are none."""
    if rows == 0:
        raise ValueError("x has no rows; pass at least one.")
    if weights is None:
        return np.ones(rows, dtype)
    weights = valid_weights(weights, rows, unit)
    if not is_traced(weights):
        check_largest_weight(float(weights.max()), unit)
    return cast(weights, dtype)


def valid_weights(weights: Any, rows: int, unit: str) -> Any:
    weights = per_row_array(weights, "weights", rows, unit)
    if not is_traced(weights) and (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = int(bad.argmax())
        raise ValueError(
            f"weights has {weights[row]} at {unit} {row}; weights must be finite and not negative. "
            f"Use zero to leave a {unit} out."
        )
    return weights


def check_largest_weight(largest: float, unit: str) -> None:
    if largest == 0:
        raise ValueError(f"weights are all zero; give at least one {unit} a positive weight.")
    if not WEIGHT_RANGE[0] <= largest <= WEIGHT_RANGE[1]:
        raise ValueError(
            f"the largest of weights is {largest:.3g}, outside {WEIGHT_RANGE[0]:g} to "
            f"{WEIGHT_RANGE[1]:g}; divide them by their mean."
        )
