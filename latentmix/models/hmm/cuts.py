"""Messages across the cuts between tracks, by an associative scan (Särkkä and García-Fernández, 2021).

Each track is walked from every state at once. That gives its transfer matrix, and products of those
give the messages at its ends. It costs k times the arithmetic, for a loop as short as one track.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.models.hmm.trellis import Message, Reduction, bounded, highest, normalised
from latentmix.numerics.blocks import compensated_add


class Transfer(NamedTuple):
    """In logarithms. Scales are kept apart, as a large one would round away the detail of its row."""

    ends: Float[Array, "k_last k_before tracks"]
    """The distribution of the last state, given the one before the track."""
    scales: Float[Array, "k_before tracks"]
    """The track's likelihood given that state, up to a factor."""

    def arriving(self, reduction: Reduction) -> Message:
        """The filtered state before each track. The first has none, and forgets what it is given."""
        return jnp.roll(running(partial(_then, reduction), self).ends[:, 0], 1, axis=-1)

    def ahead(self, reduction: Reduction) -> Message:
        """The likelihood of all that follows each track, given its last state, up to a factor."""
        return jnp.pad(running(partial(_then, reduction), self, reverse=True).scales[:, 1:], [(0, 0), (0, 1)])


def transfer(step: Callable[..., Any], certain: Any, steps: Any) -> tuple[Any, Message]:
    """The two parts of a `Transfer`, from a forward step and (k, k) messages that are sure of each state."""

    @partial(jax.checkpoint, prevent_cse=False)
    def advance(carried: Any, given: Any) -> tuple[Any, None]:
        ends, normalisers = jax.vmap(step, (1, None), (1, 0))(carried[0], given)
        return (ends, compensated_add(carried[1], _levelled(normalisers))), None

    zeros = jnp.zeros_like(steps[0][0])
    ends = jax.tree.map(lambda leaf: leaf[:, :, None] + zeros[None], certain)
    (ends, (scales, excess)), _ = jax.lax.scan(advance, (ends, (zeros, zeros)), steps)
    return ends, _levelled(_levelled(scales) - excess)


def running(combine: Callable[[Any, Any], Any], items: Any, reverse: bool = False) -> Any:
    """Running products along the last axis, by doubling. `lax.associative_scan` compiles every level."""
    n = jax.tree.leaves(items)[0].shape[-1]
    place = jnp.arange(n, dtype=jnp.int32)

    @partial(jax.checkpoint, prevent_cse=False)
    def double(items: Any, reach: Array) -> tuple[Any, None]:
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, -reach if reverse else reach, axis=-1), items)
        joined = combine(items, others) if reverse else combine(others, items)
        has_other = place < n - reach if reverse else place >= reach
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.broadcast_to(has_other, a.shape), a, b), joined, items
        ), None

    return jax.lax.scan(double, items, 2 ** jnp.arange((n - 1).bit_length(), dtype=jnp.int32))[0]


def _then(reduction: Reduction, first: Transfer, second: Transfer) -> Transfer:
    between, normalisers = normalised(first.ends + second.scales[:, None], reduction)
    ends = reduction(between[:, None] + second.ends.swapaxes(0, 1)[:, :, None])
    return Transfer(bounded(ends), _levelled(first.scales + _levelled(normalisers)))


def _levelled(logs: Message) -> Message:
    return bounded(logs - jax.lax.stop_gradient(highest(logs))[None])
