"""Pass a family over rows. Blocks without a missing cell never meet the kernel that handles gaps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Emission, Evaluation, Fast, Kernel
from latentmix.numerics.batching import any_lane, zeros_like_result
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled

Respond = Callable[..., tuple[Any, Float[Array, "k rows"]]]
"""From log-densities, their block and its parts of any per-row arrays, to an additive value and
responsibilities that carry the row weights."""


def sum_statistics(
    family: Emission, params: Any, rows: Rows, fast: Fast, respond: Respond, *per_row: Array
) -> tuple[Any, Any]:
    """The totals of the value that `respond` gives, and of the family's statistics."""

    def on_block(kernel: Kernel[Evaluation], block: Rows, *given: Array) -> tuple[Any, Any]:
        log_prob, sums = kernel.evaluate(block)
        value, resp = respond(log_prob, block, *given)
        return value, sums(resp)

    whole = family._kernel(params, fast, 0)
    if not rows.gaps:
        value, sums = rows.sum(
            partial(on_block, whole), *per_row, per_lane=whole.per_lane, shared=whole.shared
        )
        return value, whole.statistics(sums)

    holed = family._kernel(params, fast, rows.gaps)

    @compiled()
    def on_whole(block: Rows, given: tuple[Array, ...]) -> tuple[Any, Any]:
        return on_block(whole, block._replace(gaps=0), *given)

    @compiled()
    def on_holed(block: Rows, given: tuple[Array, ...]) -> tuple[Any, Any]:
        return block.sum(partial(on_block, holed), *given, per_lane=holed.per_lane, shared=holed.shared)

    def on_either(block: Rows, *given: Array) -> Any:
        no_whole, no_holed = (zeros_like_result(branch, block, given) for branch in (on_whole, on_holed))
        return jax.lax.cond(
            any_lane(block.missing.any()),
            lambda: (no_whole, on_holed(block, given)),
            lambda: (on_whole(block, given), no_holed),
        )

    (a, a_sums), (b, b_sums) = rows.sum(on_either, *per_row, per_lane=whole.per_lane, shared=whole.shared)
    return jax.tree.map(jnp.add, (a, whole.statistics(a_sums)), (b, holed.statistics(b_sums)))


def log_densities(
    kernel: Callable[[int], Kernel[Evaluation]],
) -> tuple[Callable[[Rows], Float[Array, "k rows"]], int]:
    """A function from a block to its log-densities, and its temporaries per row.

    `kernel` gives the one for rows with at most so many missing cells.
    """
    whole = kernel(0)

    def on_whole(block: Rows) -> Array:
        return whole.evaluate(block._replace(gaps=0)).log_prob

    def on_holed(block: Rows) -> Array:
        holed = kernel(block.gaps)
        # A gradient would otherwise keep this kernel's temporaries for every row, complete or not.
        evaluate = jax.checkpoint(lambda part: holed.evaluate(part).log_prob)
        return map_blocks(evaluate, block, holed.per_lane + holed.shared, axis=-1)

    def on_either(block: Rows) -> Array:
        if not block.gaps:
            return on_whole(block)
        return jax.lax.cond(any_lane(block.missing.any()), on_holed, on_whole, block)

    return on_either, whole.per_lane + whole.shared
