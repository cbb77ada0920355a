"""The sets in which parameters lie, each with its check, its dimension and its unconstrained coordinates."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.input.parameters import (
    check_probabilities,
    check_range,
    finite_values,
    is_positive_definite,
)
from latentmix.numerics import linalg
from latentmix.numerics.coordinates import between, grown, on_simplex
from latentmix.numerics.linalg import epsilon, unit_vectors

# An optimizer cannot leave a bound, so a start keeps this far from it.
_CLEARANCE = 1e-3


class Scale(IntEnum):
    """What takes a value to the whole line, where its estimate is closer to normal."""

    LINEAR = 0
    LOG = 1
    LOGIT = 2
    RECIPROCAL = 3


class Domain(NamedTuple):
    moved: Callable[[Array, Array], Array]
    """From a value and a step of its shape to a new value."""
    check: Callable[[Any, str], Any]
    """Takes a value and its path, and refuses it if it is known and outside the domain."""
    inside: Callable[[Array], Array] = lambda value: value
    """Clear of the bounds."""
    n_free: Callable[[tuple[int, ...]], int] = math.prod
    axes: int = 0
    """How many of the last axes it ties together."""
    longest_unit: float = 2.0
    """The most that a step is scaled up where the data says little."""
    extrapolated: Callable[[Array, Array], Array] = jnp.add
    """From a value and a change to about their sum. Outside the domain, a NaN has the leap rejected."""
    scale: Scale = Scale.LINEAR


def _on_sphere(vectors: Array) -> Array:
    """A start of zeros has no direction, so it gets the diagonal."""
    return unit_vectors(jnp.where((vectors == 0).all(-1, keepdims=True), 1, vectors))


def _turned(vectors: Array, by: Array) -> Array:
    return unit_vectors(vectors + by)


def _inside_simplex(probs: Array) -> Array:
    lifted = jnp.maximum(probs, _CLEARANCE / probs.shape[-1])
    return lifted / lifted.sum(-1, keepdims=True)


def _moved_covariances(matrices: Array, steps: Array) -> Array:
    d = matrices.shape[-1]
    roots, strain = jnp.linalg.cholesky(matrices.reshape(-1, d, d)), steps.reshape(-1, d, d)
    stretched = roots + linalg.einsum("kde,kef->kdf", roots, (strain + strain.mT) / 4)
    return linalg.gram(stretched).reshape(matrices.shape)


def _check_unit_length(array: Any, path: str) -> None:
    values = finite_values(array, path)
    if values is not None and (errors := np.abs(np.linalg.norm(values, axis=-1) - 1)).max() > 1e-3:
        place = f"in row {errors.argmax()}" if values.ndim == 2 else "along its last axis"
        raise ValueError(f"{path} is not of unit length {place}; scale it.")


def _check_covariances(array: Any, path: str) -> None:
    values = finite_values(array, path)
    if values is None:
        return
    if not (is_valid := is_positive_definite(values.reshape(-1, *values.shape[-2:]))).all():
        place = f" for component {is_valid.argmin()}" if values.ndim == 3 else ""
        raise ValueError(
            f"{path} is not symmetric and positive definite{place}; "
            "make it symmetric, or add to its diagonal."
        )


def _check_inner_probability(array: Any, path: str) -> None:
    values = finite_values(array, path)
    if values is not None and (is_outside := (values <= 0) | (values >= 1)).any():
        raise ValueError(
            f"{path} has the value {values[is_outside][0]:.4g}; its values must be above 0 and under 1."
        )


def _check_inner_simplex(array: Any, path: str) -> None:
    check_probabilities(array, path)
    check_range(array, path, 0, strict=True)


def _all_but_one(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) * (shape[-1] - 1)


REAL = Domain(jnp.add, finite_values, longest_unit=math.inf)
POSITIVE = Domain(
    lambda value, steps: jnp.maximum(value * jnp.exp(steps), linalg.tiny(value) ** 0.75),
    lambda array, path: check_range(array, path, 0, strict=True),
    lambda value: jnp.where(value <= 0, _CLEARANCE, value),
    extrapolated=grown,
    scale=Scale.LOG,
)
POSITIVE_WITH_LIMIT = POSITIVE._replace(scale=Scale.RECIPROCAL)
"""Of a value such as Student's degrees of freedom, at whose infinity the model is a simpler one."""
NON_NEGATIVE = POSITIVE._replace(check=lambda array, path: check_range(array, path, 0))
PROBABILITY = Domain(
    lambda value, steps: between(value, epsilon(value), 1 - epsilon(value), steps),
    lambda array, path: check_range(array, path, 0, 1),
    lambda value: jnp.clip(value, _CLEARANCE, 1 - _CLEARANCE),
    extrapolated=lambda value, by: jnp.where(by < 0, grown(value, by), 1 - grown(1 - value, -by)),
    scale=Scale.LOGIT,
)
INNER_PROBABILITY = PROBABILITY._replace(
    moved=lambda value, steps: value / (value + (1 - value) * jnp.exp(-steps)), check=_check_inner_probability
)
SIMPLEX = Domain(
    lambda value, steps: on_simplex(value, epsilon(value) ** 2, jnp.ones(value.shape, bool), steps),
    check_probabilities,
    _inside_simplex,
    _all_but_one,
    axes=1,
    extrapolated=lambda value, by: grown(value, by) / grown(value, by).sum(-1, keepdims=True),
    scale=Scale.LOGIT,
)
INNER_SIMPLEX = SIMPLEX._replace(check=_check_inner_simplex)
UNIT_VECTOR = Domain(_turned, _check_unit_length, _on_sphere, _all_but_one, axes=1, extrapolated=_turned)
COVARIANCE = Domain(
    _moved_covariances,
    _check_covariances,
    n_free=lambda shape: math.prod(shape[:-1]) * (shape[-1] + 1) // 2,
    axes=2,
)
