"""Sums and maps over blocks of rows, so that no array of rows by components is ever whole."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.numerics.batching import zeros_like_result
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.devices import memory
from latentmix.numerics.linalg import SUMMED_AT_ONCE
from latentmix.numerics.pytree import Record

LARGEST_BUCKET, _SMALLEST_BUCKET, _WIDEST_STEP = 2**16, 32, 2**11
SPARE_IN_ONE_PASS = 2**12
"""One pass over this many rows of padding takes far less time than compiling."""


class Uncut(Record):
    """Arrays that are not laid out by rows. Every block gets the whole of them."""

    value: Any


def cut(function: Callable[[Array], Array], arrays: Any) -> Any:
    """`function` of each array that is laid out by rows."""
    return jax.tree.map(
        lambda node: node if isinstance(node, Uncut) else function(node),
        arrays,
        is_leaf=lambda node: isinstance(node, Uncut),
    )


def bucket(rows: int, spare: int = 0) -> int:
    """Round a small row count up, so that similar sizes share a program.

    It goes to a power of two if that adds at most `spare` rows, and otherwise grows by a quarter at most.
    """
    if not 0 < rows <= LARGEST_BUCKET:
        return rows
    if (power := max(power_of_two_above(rows), _SMALLEST_BUCKET)) - rows <= spare:
        return power
    step = min(max(_SMALLEST_BUCKET, 2 ** (rows.bit_length() - 3)), _WIDEST_STEP)
    return step * -(-rows // step)


def power_of_two_above(n: int) -> int:
    """Or n itself, if it is one."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def block_rows(rows: int, floats_per_row: int, is_light: bool = False) -> int:
    """How many rows a block gets, when a kernel holds `floats_per_row` temporaries for each.

    A light kernel does so little for a row that its calls count, and it repays longer blocks.
    """
    # A CPU wants the block in cache, yet long enough for a matrix product to run well.
    # A GPU wants few launches.
    budget, least, most = (
        (2**19, 512, 2**14 if is_light else 2**13) if on_cpu() else (gpu_block_floats(), 1024, 2**20)
    )
    target = min(max(budget // floats_per_row, least), most)
    target = max(16, min(target, (2**27 if on_cpu() else budget) // floats_per_row))
    step = 16 if on_cpu() or target < SUMMED_AT_ONCE else SUMMED_AT_ONCE
    # A GPU would pad copies of a long block's arrays to whole pieces, so two blocks that overlap cost less.
    is_padded = step == SUMMED_AT_ONCE and rows > LARGEST_BUCKET and rows % step
    if rows <= 1.5 * target and not is_padded:
        return rows
    n_blocks = max(math.ceil(rows / (target if on_cpu() else 1.5 * target)), 2)
    return step * -(-rows // (step * n_blocks))


def gpu_block_floats() -> int:
    """About how many temporaries a block holds: a 32nd of the memory, up to 1 GiB of float32."""
    return min(power_of_two_below(memory.total_bytes() // 128), 2**28)


def unfused_floats(k: int, floats_per_row: int) -> int:
    """The temporaries of a kernel that takes (k, columns, rows) arrays only cell by cell, and sums them.

    On a GPU, XLA computes such cells inside the sums and stores none. Should it store them after all, a block
    still fits the card.
    """
    return floats_per_row if on_cpu() else 2 * k + floats_per_row // 16


def streamed_rows(floats_per_row: int) -> int:
    """How many rows are read at once: enough to repay a call, and on a CPU few enough for its cache."""
    return max(power_of_two_below((2**21 if on_cpu() else 2**25) // max(floats_per_row, 8)), 1)


def compensated_add(running: tuple[Any, Any], term: Any) -> tuple[Any, Any]:
    """Add to a total, which is kept with the excess that rounding has put in it (Kahan, 1965)."""
    total, excess = running
    value = jax.tree.map(jnp.subtract, term, excess)
    new_total = jax.tree.map(jnp.add, total, value)
    return new_total, jax.tree.map(lambda new, old, v: (new - old) - v, new_total, total, value)


def sum_blocks(
    function: Callable[[Any, Bool[Array, "rows"]], Any],
    arrays: Any,
    floats_per_row: int,
    is_light: bool = False,
) -> Any:
    """The compensated sum of `function(block, fresh)` over blocks of the last axis of `arrays`.

    The last block overlaps the one before, which saves padding a copy of the data:
    `fresh` is false on the rows that were already counted.
    """
    rows = jax.tree.leaves(arrays)[0].shape[-1]
    size = block_rows(rows, floats_per_row, is_light)
    if size == rows:
        return function(arrays, jnp.ones(rows, bool))

    @compiled()
    def term(arrays: Any, first_fresh: Array) -> Any:
        start = jnp.minimum(first_fresh, rows - size)
        return function(_block(arrays, start, size, -1), start + jnp.arange(size) >= first_fresh)

    def add(carry: tuple[Any, Any], first_fresh: Array) -> tuple[tuple[Any, Any], None]:
        return compensated_add(carry, term(arrays, first_fresh)), None

    starts = jnp.arange(0, rows, size)
    zeros = zeros_like_result(term, arrays, starts[0])
    return jax.lax.scan(add, (zeros, zeros), starts)[0][0]


def map_blocks(function: Callable[[Any], Any], arrays: Any, floats_per_row: int, axis: int = 0) -> Any:
    """`function` over blocks of one axis of `arrays`, with its results joined along the same axis."""
    rows = jax.tree.leaves(arrays)[0].shape[axis]
    size = block_rows(rows, floats_per_row)
    if size == rows:
        return function(arrays)

    @compiled()
    def piece(arrays: Any, start: Array) -> Any:
        return function(_block(arrays, start, size, axis))

    def write(result: Any, start: Array) -> tuple[Any, None]:
        place = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(place, result, piece(arrays, start)), None

    def whole(like: Any) -> Array:
        shape = list(like.shape)
        shape[axis] = rows
        return jnp.zeros(shape, like.dtype)

    starts = jnp.minimum(jnp.arange(0, rows, size), rows - size)
    return jax.lax.scan(write, jax.tree.map(whole, jax.eval_shape(piece, arrays, starts[0])), starts)[0]


def _block(arrays: Any, start: Array, size: int, axis: int) -> Any:
    return cut(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size, axis), arrays)


def block_keys(key: Array, numbers: Array, n: int) -> Array:
    """n keys that differ from block to block, given the numbers of a block's rows."""
    return jax.random.split(jax.random.fold_in(key, numbers[0]), n)
