"""Solve a symmetric system that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.numerics.coordinates import Vector
from latentmix.numerics.linalg import tiny


class Solution(NamedTuple):
    x: Vector
    residual: Float[Array, ""]
    """Its norm, relative to that of the right-hand side."""


class _State(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    best: Solution
    turn: Int[Array, ""]
    stopped: Bool[Array, ""]


def solve(
    product: Callable[[Vector], Vector], b: Vector, tol: float, most_turns: int, downhill: bool
) -> Solution:
    """Conjugate gradients, which returns the iterate with the least residual.

    With `downhill`, it returns the last one instead, and stops where the curvature is not positive:
    the result is then a direction of descent (Steihaug, 1983).
    """
    # The squares of a very large or small right-hand side would not be representable.
    size = jnp.maximum(jnp.abs(b).max(), tiny(b))
    b = b / size
    norm = jnp.maximum(jnp.linalg.norm(b), 1)

    def turn(state: _State) -> _State:
        x, residual, direction, best, index, _ = state
        image, squares = product(direction), (residual**2).sum()
        curvature = (direction * image).sum()
        usable = curvature > 0 if downhill else jnp.abs(curvature) > 0
        length = jnp.where(
            usable, squares / curvature, jnp.where(downhill & (index == 0), 1, 0).astype(b.dtype)
        )
        x, residual = x + length * direction, residual - length * image
        error = jnp.linalg.norm(residual) / norm
        is_best = downhill | (error < best.residual)
        best = Solution(jnp.where(is_best, x, best.x), jnp.where(is_best, error, best.residual))
        direction = residual + (residual**2).sum() / squares * direction
        return _State(x, residual, direction, best, index + 1, ~(usable & (error > tol)))

    zeros = jnp.zeros_like(b)
    start = _State(zeros, b, b, Solution(zeros, jnp.linalg.norm(b) / norm), jnp.int32(0), ~(b != 0).any())
    best = jax.lax.while_loop(lambda state: ~state.stopped & (state.turn < most_turns), turn, start).best
    return best._replace(x=best.x * size)
