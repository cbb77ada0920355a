"""Predict where EM is heading from its recent steps, by limited-memory BFGS.

An EM step is the gradient in the metric of the complete information. In that metric the objective's
curvature is one less EM's rate, so it lies between zero and one, and a plain step assumes that it is one.

A vector here has two parts: a change in that metric, then the same change in the parameters' own terms.
Products read the first `size` entries, and sums carry the rest along.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.methods.strides import SLOWEST_RATE
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.linalg import einsum, invert_lower, tiny

_MEMORY = 5


class Secants(NamedTuple):
    """Recent moves of unit length, oldest first, and how each lessened the EM step. Spare rows are zero."""

    moves: Float[Array, "memory length"]
    drops: Float[Array, "memory length"]

    @classmethod
    def none(cls, like: Vector) -> "Secants":
        return cls(*[jnp.zeros((_MEMORY, len(like)), like.dtype)] * 2)

    def is_full(self) -> Bool[Array, ""]:
        return (self.moves[0] != 0).any()

    def including(self, move: Vector, drop: Vector, size: int) -> "Secants":
        square = (move[:size] ** 2).sum()
        has_moved = square > tiny(move) ** 0.75
        scale = jnp.where(has_moved, jnp.where(has_moved, square, 1) ** -0.5, 0)
        curvature = (move[:size] * drop[:size]).sum() * scale**2
        # Where EM is leaving a saddle, the true curvature would lead back to it.
        drop = drop + (jnp.maximum(jnp.abs(curvature), 1 - SLOWEST_RATE) - curvature) * move
        return Secants(
            *(
                jnp.concatenate([old[1:], scale * new[None]])
                for old, new in zip(self, (move, drop), strict=True)
            )
        )

    def leap(self, step: Vector, size: int) -> Vector:
        """The way to the optimum from where EM takes this step (Byrd, Nocedal and Schnabel, 1994)."""
        both = jnp.concatenate(self)
        products = einsum("as,bs->ab", jnp.concatenate([self.drops, step[None]])[:, :size], both[:, :size])
        crossed, of_drops = jnp.split(products[:-1], 2, axis=1)
        on_moves, on_drops = jnp.split(products[-1], 2)
        curvatures = jnp.where(jnp.diagonal(crossed) > 0, jnp.diagonal(crossed), 1)
        (inverse,) = invert_lower((jnp.tril(crossed, -1) + jnp.diag(curvatures))[None])
        first = (inverse * on_moves[:, None]).sum(0)
        second = curvatures * first + (of_drops * first[None]).sum(1) - on_drops
        shares = jnp.concatenate([(inverse * second[None]).sum(1), -first])
        return step + (shares[:, None] * both).sum(0)
