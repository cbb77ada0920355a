"""The fast kernel for most components, and the exact one for the few that need it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.families.base import FastWith, Kernel
from latentmix.families.gaussian.structure import Distances, Factored, Structure
from latentmix.numerics.batching import select, zeros_like_result
from latentmix.numerics.devices.compaction import replaced_where
from latentmix.numerics.devices.layouts import by_column


def mostly_fast_kernel(
    structure: Structure, params: Factored, columns: Columns, options: FastWith, gaps: int
) -> Kernel[Distances]:
    """A loop takes the exceptions a few at a time, so a step pays only for as many as there are."""
    fast, is_exact = structure.kernel(params, columns, options, gaps), options.exceptions
    assert is_exact is not None

    def exact_squares(own: Factored, shared: tuple[Columns, Rows]) -> Array:
        columns, block = shared
        return structure.kernel(own, columns, False, gaps).evaluate(block).squares

    def exact_statistics(item: tuple[Factored, Array, Array], shared: tuple[Columns, Rows]) -> Any:
        (own, resp, scaled), (columns, block) = item, shared
        return structure.exact_statistics(own, columns, gaps, block, resp, scaled)

    def evaluate(block: Rows) -> Distances:
        rough, shared = fast.evaluate(block), (columns, block._replace(x=by_column(block.x)))

        def sums(resp: Array, scaled: Array) -> tuple[Any, Any]:
            # A statistic that the components share has one entry, and must not count an exception twice.
            others = (jnp.where(is_exact[:, None], 0, w) if structure.shared else w for w in (resp, scaled))
            of_others = rough.sums(*others)
            zeros = zeros_like_result(fast.statistics, of_others)
            return of_others, replaced_where(
                is_exact, exact_statistics, (params, resp, scaled), shared, zeros
            )

        squares = replaced_where(is_exact, exact_squares, params, shared, rough.squares)
        return Distances(rough.log_normalisers, squares, sums)

    def merged(of_others: Array, of_exceptions: Array) -> Array:
        is_common = len(of_others) < len(is_exact)
        return of_others + of_exceptions if is_common else select(is_exact, of_exceptions, of_others)

    def statistics(totals: tuple[Any, Any]) -> Any:
        return jax.tree.map(merged, fast.statistics(totals[0]), totals[1])

    return Kernel(evaluate, fast.per_lane, fast.shared, statistics)
