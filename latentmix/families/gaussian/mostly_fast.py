"""The fast kernel for most components, and the exact one for the few that need it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.families.base import FastExcept, Kernel
from latentmix.families.gaussian.structure import Distances, Factored, Structure
from latentmix.numerics.batching import select, take, zeros_like_result


def mostly_fast_kernel(
    structure: Structure, params: Factored, columns: Columns, exceptions: FastExcept, gaps: int
) -> Kernel[Distances]:
    """A loop takes the exceptions one at a time, so a step pays only for as many as there are."""
    fast, k = structure.kernel(params, columns, True, gaps), len(params.means)
    components, count = exceptions.components, exceptions.count
    places = jnp.full(k, k, jnp.int32).at[components].set(jnp.arange(len(components), dtype=jnp.int32))
    is_exact = places < count

    def exact(component: Int[Array, ""]) -> Kernel[Distances]:
        own = take(params, component[None])
        if structure.shared:
            own = own._replace(factors=params.factors, whiteners=params.whiteners)
        return structure.kernel(own, columns, False, gaps)

    def over_exceptions(function: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda at, carry: function(at, components[at], carry), carry)

    def evaluate(block: Rows) -> Distances:
        rough = fast.evaluate(block)

        def correct(_: Array, component: Array, squares: Array) -> Array:
            return squares.at[component].set(exact(component).evaluate(block).squares[0])

        def sums(resp: Array, scaled: Array) -> tuple[Any, Any]:
            def add(place: Array, component: Array, totals: Any) -> Any:
                kernel = exact(component)
                own = kernel.statistics(kernel.evaluate(block).sums(*take((resp, scaled), component[None])))
                return jax.tree.map(
                    lambda total, leaf: total.at[place % len(total)].add(leaf[0]), totals, own
                )

            # A statistic that the components share has one entry, and must not count an exception twice.
            others = (jnp.where(is_exact[:, None], 0, w) if structure.shared else w for w in (resp, scaled))
            of_others = rough.sums(*others)
            zeros = zeros_like_result(fast.statistics, of_others)
            return of_others, over_exceptions(add, take(zeros, slice(len(components))))

        return Distances(rough.log_normalisers, over_exceptions(correct, rough.squares), sums)

    def merged(of_others: Array, of_exceptions: Array) -> Array:
        if len(of_others) < k:
            return of_others + of_exceptions
        return select(is_exact, of_exceptions[jnp.where(is_exact, places, 0)], of_others)

    def statistics(totals: tuple[Any, Any]) -> Any:
        return jax.tree.map(merged, fast.statistics(totals[0]), totals[1])

    return Kernel(evaluate, fast.per_lane, fast.shared, statistics)
