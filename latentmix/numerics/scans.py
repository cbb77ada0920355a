"""Running products across tracks, by which messages cross the cuts in long sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def passed_on(messages: Array) -> Array:
    """From the end of each track to the start of the next. The first track has no use for what it gets."""
    return jnp.roll(messages, 1, axis=-1)


def running(combine: Callable[[Any, Any], Any], items: Any, span: int | None, reverse: bool = False) -> Any:
    """Running products along the last axis, by doubling. `lax.associative_scan` compiles every level.

    They stop at `span` items, as nothing passes the start of a sequence.
    """
    n = jax.tree.leaves(items)[0].shape[-1]
    place = jnp.arange(n, dtype=jnp.int32)

    @partial(jax.checkpoint, prevent_cse=False)
    def double(items: Any, reach: Array) -> tuple[Any, None]:
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, -reach if reverse else reach, axis=-1), items)
        joined = combine(items, others) if reverse else combine(others, items)
        has_other = place < n - reach if reverse else place >= reach
        new = jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(has_other, a.shape), a, b), joined, items)
        return new, None

    levels = (min(n, span or n) - 1).bit_length()
    return jax.lax.scan(double, items, 2 ** jnp.arange(levels, dtype=jnp.int32))[0]
