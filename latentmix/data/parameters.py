"""Checks on parameters that users supply."""

from typing import Any

import numpy as np

from latentmix.data.arrays import numeric_array
from latentmix.numerics.batching import is_traced


def check_type(params: Any, expected: type, path: str) -> None:
    if not isinstance(params, expected):
        raise TypeError(
            f"{path} must be lm.{expected.__name__}, as in a fit's `params`, not {type(params).__name__}."
        )


def parameter_array(value: Any, shape: tuple[int | None, ...], path: str) -> Any:
    """A parameter as an array of the given shape, in which None stands for the number of columns."""
    array = numeric_array(value, path)
    if array.ndim != len(shape) or any(
        size not in (None, n) for size, n in zip(shape, array.shape, strict=True)
    ):
        wanted = str(shape).replace("None", "columns")
        raise ValueError(f"{path} must have shape {wanted} for this model, not {array.shape}.")
    return array


def finite_values(array: Any, path: str) -> np.ndarray | None:
    """The values in float64, or None if they are traced."""
    if is_traced(array):
        return None
    values = np.asarray(array, np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"{path} has a value that is not finite; replace it.")
    return values
