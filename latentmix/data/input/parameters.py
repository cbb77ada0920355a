"""Checks on parameters that users supply."""

from typing import Any

import numpy as np

from latentmix.data.input.arrays import numeric_array
from latentmix.numerics.batching import is_traced

_UP_TO = "one number", "one number or a vector", "a number, a vector or a matrix"
# What float32 leaves of symmetry, or of a zero eigenvalue, in a correlation matrix.
_ROUNDING = 1e-5


def check_type(params: Any, expected: type, path: str) -> None:
    if not isinstance(params, expected):
        raise TypeError(
            f"{path} must be lm.{expected.__name__}, as in a fit's `params`, not {type(params).__name__}."
        )


def parameter_array(value: Any, shape: tuple[int | str, ...], path: str) -> Any:
    """A parameter as an array of the given shape. A name stands for any size."""
    array = numeric_array(value, path)
    if array.ndim != len(shape) or any(
        isinstance(size, int) and size != n for size, n in zip(shape, array.shape, strict=True)
    ):
        wanted = str(shape).replace("'", "")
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


def checked_setting(value: Any, argument: str, above: float | None = 0, most_dimensions: int = 0) -> Any:
    """A numeric hyperparameter: a float if it is one number, so that its owner can be hashed."""
    array = numeric_array(value, argument)
    if array.ndim > most_dimensions:
        wanted = (*_UP_TO, f"an array with at most {most_dimensions} axes")[min(most_dimensions, len(_UP_TO))]
        raise ValueError(f"{argument} must be {wanted}, not an array of shape {array.shape}.")
    values = finite_values(array, argument)
    if values is None:
        return array
    if above is not None and (values <= above).any():
        raise ValueError(f"{argument} must be above {above:g}, not {values.min():g}.")
    return values.copy() if values.ndim else float(values)


def check_setting_shape(value: Any, shape: tuple[int, ...], argument: str) -> None:
    """A hyperparameter is None, one number, or has the given shape."""
    if np.shape(value) not in ((), shape):
        raise ValueError(f"{argument} must be one number or have shape {shape}, not {np.shape(value)}.")


def check_range(array: Any, path: str, least: float, most: float = np.inf, strict: bool = False) -> None:
    values = finite_values(array, path)
    if values is not None and (bad := (values < least) | (values > most) | strict & (values == least)).any():
        bounds = f"above {least:g}" if strict else f"at least {least:g}"
        bounds += f" and at most {most:g}" if most < np.inf else ""
        raise ValueError(f"{path} has the value {values[bad][0]:.4g}; its values must be {bounds}.")


def check_probabilities(array: Any, path: str) -> None:
    """Distributions along the last axis."""
    values = finite_values(array, path)
    if values is None:
        return
    totals = values.sum(-1).ravel()
    total = totals[np.abs(totals - 1).argmax()]
    if values.min() < 0 or abs(total - 1) > 1e-3:
        raise ValueError(
            f"{path} must be at least 0 and sum to 1, but the least is {values.min():.4g} "
            f"and the sum {total:.4g}; normalise them."
        )


def is_positive_definite(matrices: np.ndarray) -> np.ndarray:
    """Whether each of a stack of matrices is symmetric and positive definite, whatever its units."""
    correlations = _correlations(matrices)
    symmetric = np.abs(correlations - correlations.mT).max((1, 2)) < 1e-4
    return symmetric & (np.linalg.eigvalsh(correlations)[:, 0] > 0)


def check_covariances(array: Any, path: str, is_definite: bool = False) -> None:
    """One matrix or a stack of them, whatever their units. Unless `is_definite`, they may be singular."""
    if (values := finite_values(array, path)) is None:
        return
    correlations = _correlations(values.reshape(-1, *values.shape[-2:]))
    least = np.linalg.eigvalsh(correlations)[:, 0]
    is_wrong = (np.abs(correlations - correlations.mT).max((1, 2)) >= _ROUNDING) | (least < -_ROUNDING)
    for index in np.flatnonzero(is_wrong | (is_definite & (least <= 0)))[:1]:
        place = f"{path}[{index}]" if values.ndim > 2 else path
        if is_wrong[index]:
            raise ValueError(f"{place} is not symmetric and positive semi-definite; make it so.")
        raise ValueError(f"{place} is singular; give an entry that has no noise a small variance instead.")


def _correlations(matrices: np.ndarray) -> np.ndarray:
    variances = np.abs(np.diagonal(matrices, axis1=1, axis2=2))
    scales = np.sqrt(np.where(variances > 0, variances, 1))
    return matrices / scales[:, :, None] / scales[:, None, :]
