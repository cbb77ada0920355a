"""Forward and backward in logarithms: exact for any chain, and differentiable."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.tracks import Tracks
from latentmix.families.discrete.tallies import IMPOSSIBLE
from latentmix.models.hmm.cuts import Transfer, Walk
from latentmix.models.hmm.trellis import (
    Grid,
    Message,
    Reduction,
    Smoothed,
    Trellis,
    bounded,
    log_total,
    normalised,
)
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum
from latentmix.numerics.reducing import highest, total
from latentmix.numerics.scans import passed_on

# With more states, cutting sequences across tracks costs a CPU more in exponentials than it saves in loop
# iterations.
_MOST_STATES_CUT = 10


class SlotOrder(NamedTuple):
    """The order in which the slots are walked: in their tracks, or with cut tracks joined into one again."""

    tracks: Tracks
    is_joined: bool

    @classmethod
    def of(cls, trellis: Trellis) -> "SlotOrder":
        return cls(
            trellis.tracks, trellis.tracks.is_cut and on_cpu() and len(trellis.initial) > _MOST_STATES_CUT
        )

    @property
    def is_cut(self) -> bool:
        return self.tracks.is_cut and not self.is_joined

    def grid(self, array: Array) -> Array:
        grid = self.tracks.grid(array)
        return jnp.moveaxis(grid, -1, 0).reshape(-1, *grid.shape[1:-1], 1) if self.is_joined else grid

    def moves(self, trellis: Trellis) -> Float[Array, "steps k k tracks"] | None:
        return self.grid(trellis.transitions) if trellis.varies else None

    def flat(self, grid: Array) -> Array:
        if self.is_joined:
            grid = jnp.moveaxis(grid.reshape(self.tracks.count, -1, *grid.shape[1:-1]), 0, -1)
        return self.tracks.flat(grid)


class Filtered(NamedTuple):
    order: SlotOrder
    before: Grid
    """The filtered state before each step."""
    last: Message
    normalisers: Float[Array, "slots"]
    transfer: Transfer | None

    @property
    def after(self) -> Float[Array, "k slots"]:
        return self.order.flat(jnp.concatenate([self.before[1:], self.last[None]]))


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
    trellis: Trellis, reduction: Reduction, before: Split, given: tuple[Message, Bool[Array, "tracks"], Any]
) -> tuple[Split, Float[Array, "tracks"]]:
    """`given` holds a step's evidence, where sequences start at it, and any transitions of its own."""
    (evidence, starts, _), transitions = given, trellis.moves(given[2])
    top = Split.of(highest(before.whole[:, None] + transitions)).whole
    moved = reduction(before.whole[:, None] - top[None] + (before.rest[:, None] + transitions))
    top, moved = jnp.where(starts[None], 0, top), jnp.where(starts[None], trellis.initial[:, None], moved)
    whole = Split.of(top + evidence + moved).whole
    rest, lead = top - whole + evidence + moved, highest(whole)
    normaliser = reduction(whole - lead[None] + rest)
    whole, rest = bounded(whole - lead[None]), rest - normaliser[None]
    return Split(whole, jnp.where(whole > IMPOSSIBLE / 2, rest, 0)), lead + normaliser


def forward(trellis: Trellis, reduction: Reduction = log_total) -> Filtered:
    order = SlotOrder.of(trellis)
    step = partial(advance, trellis, reduction)
    steps = order.grid(trellis.evidence), order.grid(trellis.tracks.starts), order.moves(trellis)
    first, across = jnp.zeros_like(steps[0][0]), None
    if order.is_cut:
        certain = jnp.where(jnp.eye(len(first), dtype=bool), 0, IMPOSSIBLE).astype(first.dtype)
        walk = jax.checkpoint(lambda walk, given: (walk.further(step, given), None), prevent_cse=False)
        walked, _ = jax.lax.scan(walk, Walk.of(Split.of(certain), first), steps)
        across = walked.transfer(walked.ends.value)
        first = passed_on(across.reached(reduction, order.tracks.span))

    # The backward pass recomputes this step, so that a gradient stores no k x k array for each time step.
    @partial(jax.checkpoint, prevent_cse=False)
    def record(before: Split, given: Any) -> tuple[Split, Any]:
        after, normalisers = step(before, given)
        return after, (before.value, normalisers)

    last, (before, normalisers) = jax.lax.scan(record, Split.of(first), steps)
    return Filtered(order, before, last.value, order.flat(normalisers), across)


def smooth(trellis: Trellis) -> Smoothed:
    """Given the filter, the states are a Markov chain backward in time, whose marginals cannot overflow."""
    order, before, last, normalisers, across = forward(trellis)

    @partial(jax.checkpoint, prevent_cse=False)
    def retreat(carried: Any, given: Any) -> tuple[Any, Any]:
        (marginals, counts), (before, starts, weights, moves) = carried, given
        logits = before[:, None] + jnp.where(starts[None, None], 0, trellis.moves(moves))
        kernel = jnp.exp(logits - highest(logits)[None])
        pairs = kernel * (marginals / (total(kernel) * total(marginals)[None]))[None]
        if trellis.varies:
            return (total(pairs, 1), counts), (marginals, pairs * weights[None, None])
        return (total(pairs, 1), compensated_add(counts, einsum("ijl,l->ij", pairs, weights))), (
            marginals,
            None,
        )

    last = last if across is None else normalised(last + across.ahead(log_total, order.tracks.span))[0]
    zeros: Any = None if trellis.varies else jnp.zeros_like(trellis.transitions)
    steps = (
        before,
        order.grid(order.tracks.starts),
        order.grid(order.tracks.pair_weights),
        order.moves(trellis),
    )
    (_, (counts, _)), (marginals, pairs) = jax.lax.scan(
        retreat, (jnp.exp(last), (zeros, zeros)), steps, reverse=True
    )
    return Smoothed(normalisers, order.flat(marginals), counts if pairs is None else order.flat(pairs))
