"""How much of a GPU's memory a fit may use, and what happens when that is not enough."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from latentmix.numerics.compiling import default_device

# Where the device does not tell, as when a program is compiled ahead: what JAX takes of an 80 GB card.
_USUAL_BYTES = 60 * 2**30


def total_bytes() -> int:
    """What JAX may use of the card."""
    return _statistics().get("bytes_limit", _USUAL_BYTES)


def free_bytes(reserved: int = 0) -> int:
    """Less what is `reserved`, and rounded down to a power of two, so that most calls find the same."""
    # Processes must make the same plan, and each has other arrays.
    used = _statistics().get("bytes_in_use", 0) if jax.process_count() == 1 else 0
    return 1 << max(total_bytes() - used - reserved, 1).bit_length() - 1


def _statistics() -> dict[str, int]:
    return default_device().memory_stats() or {}


@contextmanager
def naming_remedies() -> Iterator[None]:
    """XLA's own message for a full device gives only the size of the array that did not fit."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        raise MemoryError(
            "the device ran out of memory; delete arrays that are no longer needed, pass fewer restarts, "
            "stream x from a memory map, or spread it over several devices with mesh=. On a GPU, JAX takes "
            "only 75% of the memory unless it starts with XLA_PYTHON_CLIENT_MEM_FRACTION=0.95."
        ) from error


def in_limited_batches(function: Callable[[Any], Any], most: int) -> Callable[[Any], Any]:
    """`function`, of which enclosing `vmap`s run at most so many lanes at once."""
    limited = custom_vmap(function)

    @limited.def_vmap
    def in_groups(lanes: int, is_batched: list[Any], values: Any) -> tuple[Any, Any]:
        (flags,), n_groups = is_batched, -(-lanes // most)
        width, axes = -(-lanes // n_groups), jax.tree.map(lambda flag: 0 if flag else None, flags)
        on_group = in_limited_batches(lambda own: jax.vmap(function, (axes,))(own), most // width)

        def on_lanes(index: Any) -> Any:
            return on_group(jax.tree.map(lambda leaf, flag: leaf[index] if flag else leaf, values, flags))

        if n_groups == 1:
            results = on_group(values)
        else:
            groups = np.minimum(np.arange(n_groups * width), lanes - 1).reshape(n_groups, width)
            by_group = jax.lax.map(on_lanes, groups)
            results = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:lanes], by_group)
        return results, jax.tree.map(lambda _: True, results)

    return limited
