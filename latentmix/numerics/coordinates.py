"""Unconstrained coordinates about given parameters, for optimizers and for implicit gradients.

The origin is the parameters themselves, and the axes are scaled by the Fisher information: a step v
costs a component of average size about |v|^2 / 2 in log-likelihood per row, whatever the data's units.
A bounded value is its bound plus a square, so an optimum on the bound is an ordinary stationary point.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.numerics.derivatives import safe_sqrt

# What is barely determined must not be thrown far by one step.
_LONGEST_UNIT = 4.0
_LEAST_KEPT = 0.25

Vector = Float[Array, "size"]


following_steps = jax.make_user_context(default_value=False)
"""True while the derivative of an optimizer's steps is traced. Those depend on how the coordinates move."""


def at_origin(tree: Any) -> Any:
    """What only places or scales the coordinates. No optimum depends on it, so it has no derivative."""
    return tree if following_steps.value else jax.lax.stop_gradient(tree)


class Cursor:
    """Hands out the entries of a flat vector in turn. Without a vector, it hands out zeros and counts."""

    def __init__(self, vector: Float[Array, "size"] | None, dtype: Any) -> None:
        self._vector, self._dtype, self.size = vector, dtype, 0

    def take(self, *shape: int) -> Array:
        first, self.size = self.size, self.size + math.prod(shape)
        if self._vector is None:
            return jnp.zeros(shape, self._dtype)
        return self._vector[first : self.size].reshape(shape)


class Steps(NamedTuple):
    """A step in the coordinates of k components."""

    cursor: Cursor
    counts: Float[Array, "k"]
    """The weight that each component holds."""
    average: Float[Array, ""]
    """The total weight over k."""

    def each(self, *shape: int) -> Float[Array, "k *shape"]:
        """For parameters of each component, about which every one of its rows has unit information."""
        return self._scaled(self.counts, shape)

    def pooled(self, *shape: int) -> Float[Array, "1 *shape"]:
        """For such parameters that all components share."""
        return self._scaled(self.counts.sum(keepdims=True), shape)

    def given(self, information: Array) -> Array:
        """For parameters about which the data as a whole has this information."""
        return self.cursor.take(*information.shape) * self._unit(information)

    def _scaled(self, counts: Array, shape: tuple[int, ...]) -> Array:
        return self.cursor.take(len(counts), *shape) * self._unit(counts).reshape(-1, *[1] * len(shape))

    def _unit(self, information: Array) -> Array:
        ratio = at_origin(information / self.average)
        return jax.lax.rsqrt(jnp.maximum(ratio, _LONGEST_UNIT**-2))


def above(values: Array, floors: Any, root_steps: Array) -> Array:
    """Values after a step in the root of their excess over a floor."""
    return floors + (_slack(values - floors) + root_steps) ** 2


def between(values: Array, low: float, high: float, steps: Array) -> Array:
    """Values after a step in twice the angle whose squared sine is their place in a range."""
    sine, cosine = _slack(values - low), _slack(high - values)
    lower, upper = (sine + steps / 2 * cosine) ** 2, (cosine - steps / 2 * sine) ** 2
    return low + (high - low) * (lower / (lower + upper))


def on_simplex(probs: Array, least: Any, possible: Bool[Array, "..."], steps: Array) -> Array:
    """Proportions along the last axis, after a step in twice their roots. Impossible ones stay zero."""
    floors = jnp.where(possible, least, 0).astype(probs.dtype)
    squares = jnp.where(possible, _slack(probs - floors) + steps / 2, 0) ** 2
    return floors + (1 - floors.sum(-1, keepdims=True)) * (squares / squares.sum(-1, keepdims=True))


def grown(values: Array, by: Array) -> Array:
    """Values plus an extrapolated change, but well above zero, which EM is slow to leave. A zero stays."""
    return jnp.where(values > 0, jnp.maximum(values + by, _LEAST_KEPT * values), values)


def grown_triangles(factors: Float[Array, "*batch d d"], by: Array) -> Array:
    """The same for triangular factors, of which only the diagonal is bounded."""
    on_diagonal = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=bool), factors.shape)
    return jnp.where(on_diagonal, grown(factors, by), factors + by)


def _slack(excess: Array) -> Array:
    """It belongs to the origin, so that at an optimum a value on its bound follows the bound."""
    return safe_sqrt(jnp.maximum(at_origin(excess), 0))
