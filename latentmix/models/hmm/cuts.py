"""Messages across the cuts between tracks, by an associative scan (Särkkä and García-Fernández, 2021).

Each track is walked from every state at once. That gives its transfer matrix, and products of those
give the messages at its ends. It costs k times the arithmetic, for a loop as short as one track.
Once the walks from all states agree, the rest of the track changes neither message, and need not be walked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.models.hmm.trellis import Message, Reduction, bounded, normalised
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.reducing import highest
from latentmix.numerics.scans import running


class Transfer(NamedTuple):
    """In logarithms. Scales are kept apart, as a large one would round away the detail of its row."""

    ends: Float[Array, "k_last k_before tracks"]
    """The distribution of the last state, given the one before the track."""
    scales: Float[Array, "k_before tracks"]
    """The track's likelihood given that state, up to a factor."""

    def reached(self, reduction: Reduction, span: int | None) -> Message:
        """The filtered state where each track's walk ended. The first track starts afresh, from any state."""
        return running(partial(_then, reduction), self, span).ends[:, 0]

    def ahead(self, reduction: Reduction, span: int | None) -> Message:
        """The likelihood of all that follows each track, given its last state, up to a factor."""
        onward = running(partial(_then, reduction), self, span, reverse=True)
        return jnp.pad(onward.scales[:, 1:], [(0, 0), (0, 1)])


class Walk(NamedTuple):
    """Along every track from every state at once, by the forward step of either recursion."""

    ends: Any
    """Messages in that recursion's form, with the state before the track as a second axis."""
    scales: tuple[Message, Message]

    @classmethod
    def of(cls, certain: Any, like: Message) -> "Walk":
        """From (k, k) messages that are sure of each state."""
        zeros = jnp.zeros_like(like)
        return cls(jax.tree.map(lambda leaf: leaf[:, :, None] + zeros[None], certain), (zeros, zeros))

    def further(self, step: Callable[..., Any], given: Any) -> "Walk":
        ends, normalisers = jax.vmap(step, (1, None), (1, 0))(self.ends, given)
        return Walk(ends, compensated_add(self.scales, _levelled(normalisers)))

    def transfer(self, log_ends: Array) -> Transfer:
        scales, excess = self.scales
        return Transfer(log_ends, _levelled(_levelled(scales) - excess))


def _then(reduction: Reduction, first: Transfer, second: Transfer) -> Transfer:
    between, normalisers = normalised(first.ends + second.scales[:, None], reduction)
    ends = reduction(between[:, None] + second.ends.swapaxes(0, 1)[:, :, None])
    return Transfer(bounded(ends), _levelled(first.scales + _levelled(normalisers)))


def _levelled(logs: Message) -> Message:
    return bounded(logs - highest(logs)[None])
