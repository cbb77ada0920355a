"""What a row must be to have a direction."""

from typing import Any

from latentmix.data.input.cells import Violation
from latentmix.numerics.batching import namespace

# Bounds on a row's sum of squares, within which float32 can scale it to unit length.
_LEAST_SQUARES, _MOST_SQUARES = 1e-30, 1e36


def no_direction(x: Any) -> list[Violation]:
    squares = namespace(x).broadcast_to((x * x).sum(0, keepdims=True), x.shape)
    return [
        Violation(
            squares < _LEAST_SQUARES,
            "that whole row is a zero vector, or nearly, and has no direction; drop it",
        ),
        Violation(
            squares > _MOST_SQUARES,
            "the row's norm is too large for it to be scaled to unit length; rescale it",
        ),
    ]
