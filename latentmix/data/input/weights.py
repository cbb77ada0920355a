"""Check the weights of rows or of sequences, and decide how many rows they stand for."""

from typing import Any, Literal, NamedTuple

import numpy as np

from latentmix.data.input.arrays import cast, checked_choice, per_row_array
from latentmix.numerics.batching import is_traced, namespace

WEIGHT_RANGE = 1e-15, 1e15
"""Of the largest."""


WeightingChoice = Literal["auto", "counts", "relative"]


class Weighting(NamedTuple):
    """How a fit reads its weights. It works with them times `scale`, and reports totals without that."""

    is_relative: Any
    scale: Any
    """The rows that a unit of weight stands for: one for counts, else sum(w) / sum(w**2) (Kish, 1965)."""

    @property
    def choice(self) -> WeightingChoice:
        return "relative" if self.is_relative else "counts"


class WeightSums(NamedTuple):
    """What decides the `Weighting`. It adds up over chunks."""

    total: Any
    squares: Any
    n_fractional: Any

    @classmethod
    def of(cls, weights: Any, present: Any = True) -> "WeightSums":
        """From weights that are not yet cast, which would make large ones whole."""
        xp = namespace((weights, present))
        weights = xp.where(present, weights.astype(float), 0)
        return cls(weights.sum(), (weights**2).sum(), (weights != xp.round(weights)).sum())

    def joined(self, other: "WeightSums") -> "WeightSums":
        return WeightSums(*(own + others for own, others in zip(self, other, strict=True)))

    def weighting(self, choice: Any, dtype: np.dtype) -> Weighting:
        xp, choice = namespace(self), checked_weighting(choice)
        is_relative = xp.asarray(self.n_fractional > 0 if choice == "auto" else choice == "relative")
        is_scaled = is_relative & (self.squares > 0)
        scale = xp.where(is_scaled, self.total / xp.where(is_scaled, self.squares, 1), 1)
        return Weighting(is_relative, scale.astype(dtype))


UNWEIGHTED = WeightSums(1.0, 1.0, 0)


def checked_weighting(choice: Any) -> str:
    return checked_choice(choice, "weighting", ("auto", "counts", "relative"))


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
