"""Forward and backward in logarithms: exact for any chain, and differentiable."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.families.discrete import IMPOSSIBLE
from latentmix.models.hmm.cuts import Transfer, transfer
from latentmix.models.hmm.trellis import (
    Grid,
    Message,
    Reduction,
    Smoothed,
    Trellis,
    bounded,
    highest,
    log_total,
    normalised,
    total,
)
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.linalg import inner


class Filtered(NamedTuple):
    before: Grid
    """The filtered state before each step."""
    last: Message
    normalisers: Float[Array, "steps tracks"]
    transfer: Transfer | None

    @property
    def after(self) -> Grid:
        return jnp.concatenate([self.before[1:], self.last[None]])


class Split(NamedTuple):
    """Logarithms as whole numbers and what is left. A state far behind would lose digits at every step."""

    whole: Message
    rest: Message

    @classmethod
    def of(cls, logs: Array) -> "Split":
        whole = jnp.round(jax.lax.stop_gradient(logs))
        return cls(whole, logs - whole)

    @property
    def value(self) -> Message:
        return self.whole + self.rest


def advance(
    trellis: Trellis, reduction: Reduction, before: Split, given: tuple[Message, Bool[Array, "tracks"]]
) -> tuple[Split, Float[Array, "tracks"]]:
    (evidence, starts), transitions = given, trellis.transitions[:, :, None]
    top = Split.of(highest(before.whole[:, None] + transitions)).whole
    moved = reduction(before.whole[:, None] - top[None] + (before.rest[:, None] + transitions))
    top, moved = jnp.where(starts[None], 0, top), jnp.where(starts[None], trellis.initial[:, None], moved)
    whole = Split.of(top + evidence + moved).whole
    rest, lead = top - whole + evidence + moved, highest(whole)
    normaliser = reduction(whole - lead[None] + rest)
    whole, rest = bounded(whole - lead[None]), rest - normaliser[None]
    return Split(whole, jnp.where(whole > IMPOSSIBLE / 2, rest, 0)), lead + normaliser


def forward(trellis: Trellis, reduction: Reduction = log_total) -> Filtered:
    step, steps = partial(advance, trellis, reduction), (trellis.evidence, trellis.starts)
    first, across = jnp.zeros_like(trellis.evidence[0]), None
    if trellis.is_cut:
        certain = jnp.where(jnp.eye(len(first), dtype=bool), 0, IMPOSSIBLE).astype(first.dtype)
        ends, scales = transfer(step, Split.of(certain), steps)
        across = Transfer(ends.value, scales)
        first = across.arriving(reduction)

    # Taken again on the way back, so that a gradient holds no k x k array for each step.
    @partial(jax.checkpoint, prevent_cse=False)
    def record(before: Split, given: Any) -> tuple[Split, Any]:
        after, normalisers = step(before, given)
        return after, (before.value, normalisers)

    last, (before, normalisers) = jax.lax.scan(record, Split.of(first), steps)
    return Filtered(before, last.value, normalisers, across)


def smooth(trellis: Trellis) -> Smoothed:
    """Given the filter, the states are a Markov chain backward in time, whose marginals cannot overflow."""
    before, last, normalisers, across = forward(trellis)

    @partial(jax.checkpoint, prevent_cse=False)
    def retreat(carried: Any, given: Any) -> tuple[Any, Message]:
        (marginals, counts), (before, starts, weights) = carried, given
        logits = before[:, None] + jnp.where(starts[None, None], 0, trellis.transitions[:, :, None])
        kernel = jnp.exp(logits - jax.lax.stop_gradient(highest(logits))[None])
        pairs = kernel * (marginals / (total(kernel) * total(marginals)[None]))[None]
        counts = compensated_add(counts, inner(pairs, weights[None, None], 2))
        return (total(pairs.swapaxes(0, 1)), counts), marginals

    last = last if across is None else normalised(last + across.ahead(log_total))[0]
    zeros = jnp.zeros_like(trellis.transitions)
    steps = before, trellis.starts, trellis.pair_weights
    (_, (counts, _)), marginals = jax.lax.scan(retreat, (jnp.exp(last), (zeros, zeros)), steps, reverse=True)
    return Smoothed(normalisers, marginals, counts)
