"""Work on a few chosen items, at a cost that follows their number in all the lanes of a `vmap` together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from latentmix.numerics.batching import highest_lane
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.devices.segments import added_at

# One iteration of the loop takes (lanes / this) items on a GPU. On a CPU it takes one for each lane.
LANES_PER_ITEM = 8


def replaced_where(
    is_chosen: Bool[Array, "k"], function: Callable[[Any, Any], Any], items: Any, shared: Any, results: Any
) -> Any:
    """`results`, with `function(item, shared)` in place of the entry of each chosen item.

    Leaves of `items` and `results` have k entries, and `function` takes and gives leaves with one. A leaf
    with a single entry is common to all: each item reads it, or adds to it. `function` may not close over
    an array, and there is no derivative.
    """
    return _pooling_lanes(function, 1)(is_chosen, items, shared, results)


def _pooling_lanes(function: Callable[[Any, Any], Any], width: int) -> Callable[..., Any]:
    plain = partial(_in_turns, function, width)
    pooling = custom_vmap(lambda *arguments: plain(*arguments))

    @pooling.def_vmap
    def pool(lanes: int, is_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        all_batched = jax.tree.map(lambda _: True, arguments[-1])
        if any(jax.tree.leaves(is_batched[2])):
            # Each lane has data of its own, so items from different lanes cannot share an iteration.
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            return jax.vmap(plain, axes)(*arguments), all_batched

        def joined(leaf: Array, has_lanes: bool) -> Array:
            leaf = leaf if has_lanes else jnp.broadcast_to(leaf, (lanes, *leaf.shape))
            return jax.lax.collapse(leaf, 0, 2)

        def by_lane(leaf: Array) -> Array:
            return leaf.reshape(lanes, len(leaf) // lanes, *leaf.shape[1:])

        is_chosen, items, results = (jax.tree.map(joined, arguments[i], is_batched[i]) for i in (0, 1, 3))
        wider = width * (lanes if on_cpu() else -(-lanes // LANES_PER_ITEM))
        results = _pooling_lanes(function, wider)(is_chosen, items, arguments[2], results)
        return jax.tree.map(by_lane, results), all_batched

    return pooling


def _in_turns(
    function: Callable[[Any, Any], Any], width: int, is_chosen: Array, items: Any, shared: Any, results: Any
) -> Any:
    n, count = len(is_chosen), is_chosen.sum(dtype=jnp.int32)
    chosen_first = jnp.argsort(~is_chosen).astype(jnp.int32)

    def turn(number: Array, results: Any) -> Any:
        places = number * width + jnp.arange(width, dtype=jnp.int32)
        index = chosen_first[places]
        own = jax.tree.map(lambda leaf: leaf[index // (n // len(leaf))][:, None], items)
        # Spare places lie past the end, where nothing is written.
        index = jnp.where(places < count, index, n)

        def write(result: Array, found: Array) -> Array:
            if len(result) == n:
                return result.at[index].set(found[:, 0], mode="drop")
            return added_at(result, index // (n // len(result)), found[:, 0], are_sorted=True)

        return jax.tree.map(write, results, jax.vmap(function, (0, None))(own, shared))

    with jax.named_scope("exceptions"):
        return jax.lax.fori_loop(jnp.int32(0), highest_lane(-(-count // width)), turn, results)
