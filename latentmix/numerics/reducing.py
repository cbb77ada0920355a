"""Reductions over a short axis that is not the last.

On a CPU, XLA hands a plain sum or maximum to a library that is up to fifty times slower at these. It does not
recognise them as they are spelled here, so it compiles them with their neighbours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.numerics.batching import any_lane, zeros_like_result

_LONGEST_CHAIN = 64


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def total(values: Array, axis: int = 0) -> Array:
    return jax.lax.reduce(values, jnp.zeros((), values.dtype), lambda a, b: a - (-b), (axis,))


@total.defjvp
def _total_tangent(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return total(*primals, axis), tangents[0].sum(axis)


def highest(values: Array, axis: int = 0) -> Array:
    """It carries no gradient, and may skip a NaN."""
    least = jnp.array(-jnp.inf, values.dtype)
    return jax.lax.reduce(jax.lax.stop_gradient(values), least, lambda a, b: jnp.where(a > b, a, b), (axis,))


def foldable(k: int) -> int:
    """The next number of rows that `lowest_row` folds without padding a copy of them."""
    width = -(-k // _LONGEST_CHAIN)
    return width * -(-k // width)


def lowest_row(values: Float[Array, "k rows"], offsets: Float[Array, "k"]) -> Int[Array, "rows"]:
    """The first row of `values + offsets[:, None]` that is lowest, for each column.

    A chain of comparisons stays in vector registers. A long one is folded into several side by side.
    """
    labels = jnp.arange(len(values), dtype=jnp.int32)[:, None]
    while len(values) > 1:
        width, spare = -(-len(values) // _LONGEST_CHAIN), foldable(len(values)) - len(values)
        values, labels, offsets = (
            jnp.pad(array, [(0, spare), (0, 0)], "edge").reshape(width, -1, array.shape[1])
            for array in (values, labels, offsets[:, None])
        )
        values, labels = (
            apart(_chain, labels, offsets, values) if width > 1 else _chain(labels, offsets, values)
        )
        offsets = jnp.zeros(width, values.dtype)
    return jnp.broadcast_to(labels[0], values.shape[1:])


def _chain(labels: Array, offsets: Array, values: Float[Array, "width links rows"]) -> tuple[Array, Array]:
    best, label = values[:, 0] + offsets[:, 0], labels[:, 0]
    for link in range(1, values.shape[1]):
        value = values[:, link] + offsets[:, link]
        label, best = jnp.where(value < best, labels[:, link], label), jnp.where(value < best, value, best)
    return best, label


def apart(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)`, in loops of its own. Fused into a scatter, it would lose its vector instructions.

    XLA removes an optimization barrier before it fuses, but not a branch on the data that is always taken.
    """
    first = arrays[-1].ravel()[0]
    is_taken = any_lane((first == first) | (first != first))
    return jax.lax.cond(is_taken, function, partial(zeros_like_result, function), *arrays)
