"""Sums and maps over blocks of rows, so that no array of rows by components is ever whole."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.numerics.batching import zeros_like_result


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def block_rows(rows: int, floats_per_row: int) -> int:
    """How many rows a block gets, when a kernel holds `floats_per_row` temporaries for each."""
    # A CPU wants the block in cache, yet long enough for a matrix product to run well.
    # An accelerator wants few launches, yet sums short enough for float32.
    budget, least, most = (2**19, 512, 2**13) if on_cpu() else (2**27, 1024, 2**18)
    target = min(max(budget // floats_per_row, least), most)
    target = max(16, min(target, 2**27 // floats_per_row))
    if rows <= 1.5 * target:
        return rows
    n_blocks = -(-rows // target)
    return 16 * -(-rows // (16 * n_blocks))


def sum_blocks(function: Callable[[Any, Bool[Array, "rows"]], Any], arrays: Any, floats_per_row: int) -> Any:
    """The compensated sum of `function(block, fresh)` over blocks of the last axis of `arrays`.

    The last block overlaps the one before, which saves padding a copy of the data:
    `fresh` is false on the rows that were already counted.
    """
    rows = jax.tree.leaves(arrays)[0].shape[-1]
    size = block_rows(rows, floats_per_row)
    if size == rows:
        return function(arrays, jnp.ones(rows, bool))

    @jax.jit
    def term(arrays: Any, first_fresh: Array) -> Any:
        start = jnp.minimum(first_fresh, rows - size)
        return function(_block(arrays, start, size, -1), start + jnp.arange(size) >= first_fresh)

    def add(carry: tuple[Any, Any], first_fresh: Array) -> tuple[tuple[Any, Any], None]:
        total, excess = carry
        value = jax.tree.map(jnp.subtract, term(arrays, first_fresh), excess)
        new_total = jax.tree.map(jnp.add, total, value)
        return (new_total, jax.tree.map(lambda new, old, v: (new - old) - v, new_total, total, value)), None

    starts = jnp.arange(0, rows, size)
    zeros = zeros_like_result(term, arrays, starts[0])
    return jax.lax.scan(add, (zeros, zeros), starts)[0][0]


def map_blocks(function: Callable[[Any], Array], arrays: Any, floats_per_row: int, axis: int = 0) -> Array:
    """`function` over blocks of one axis of `arrays`, with its results joined along the same axis."""
    rows = jax.tree.leaves(arrays)[0].shape[axis]
    size = block_rows(rows, floats_per_row)
    if size == rows:
        return function(arrays)

    @jax.jit
    def piece(arrays: Any, start: Array) -> Array:
        return function(_block(arrays, start, size, axis))

    def write(result: Array, start: Array) -> tuple[Array, None]:
        return jax.lax.dynamic_update_slice_in_dim(result, piece(arrays, start), start, axis), None

    starts = jnp.minimum(jnp.arange(0, rows, size), rows - size)
    like = jax.eval_shape(piece, arrays, starts[0])
    shape = list(like.shape)
    shape[axis] = rows
    return jax.lax.scan(write, jnp.zeros(shape, like.dtype), starts)[0]


def _block(arrays: Any, start: Array, size: int, axis: int) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size, axis), arrays)
