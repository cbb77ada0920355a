"""What the order of the steps adds to a start."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.tracks import Tracks
from latentmix.models.hmm.trellis import chain_counts
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import safe_counts

# Successive starts cycle through these probabilities of staying in a state. There are five, so that each is
# paired in turn with each of the four kinds of partition.
_STAYING = 0.9, 0.5, 0.98, 0.0, 0.8
# EM is slow to raise a transition from any lower.
_RARELY = 2e-3


def stretches(key: Array, turn: Int[Array, ""], sample: Rows, k: Any) -> Int[Array, "rows"]:
    """Labels by time alone: at the first turn k equal stretches in order, and later ever more of them.

    States that differ only in spread, or in a sequence's phases, lie apart in time but not in value.
    """
    progress = tracks_of(sample).progress
    shift = jnp.where(turn == 0, 0, jax.random.uniform(key, (), progress.dtype))
    laps = progress * (1 + turn.astype(progress.dtype) ** 2 / 4) + shift
    return (jnp.asarray(k, laps.dtype) * laps).astype(jnp.int32) % k


def sticky(number: Int[Array, ""], allowed: Bool[Array, "k k"], dtype: jnp.dtype) -> Float[Array, "k k"]:
    """Transitions for this start, in rows that need not sum to one."""
    staying = jnp.array(_STAYING, dtype)[number % len(_STAYING)]
    moves = allowed.astype(dtype) / allowed.sum(1, keepdims=True).astype(dtype)
    return (1 - staying) * moves + jnp.where(allowed & jnp.eye(len(allowed), dtype=bool), staying, 0)


def without_states(
    transitions: Float[Array, "k k"], dissolved: Bool[Array, "k"], allowed: Bool[Array, "k k"]
) -> Float[Array, "k k"]:
    """A fit's transitions, where some states begin anew: seldom entered, and sticky."""
    kept = jnp.where(dissolved[None], 0, transitions) + jnp.where(allowed, _RARELY, 0).astype(
        transitions.dtype
    )
    kept = kept / safe_counts(kept.sum(1, keepdims=True))
    return jnp.where(dissolved[:, None], sticky(jnp.int32(0), allowed, transitions.dtype), kept)


def states_of_parts(
    tracks: Tracks,
    members: Float[Array, "k slots"],
    may_start: Bool[Array, "k"],
    allowed: Bool[Array, "k k"],
    by_time: Bool[Array, ""],
) -> Int[Array, "k"]:
    """The state for each part of a partition, where the chain tells its states apart.

    Parts are put in the order in which they occur. Unless `by_time`, pairs then change places for as
    long as that forbids fewer of the transitions between them.
    """
    k, weighted = len(members), members * tracks.weights[None]
    times = inner(weighted, tracks.progress.astype(members.dtype)[None], 1) / safe_counts(weighted.sum(1))
    firsts, counts = chain_counts(tracks, members)
    barred_firsts, barred = (~may_start).astype(counts.dtype), (~allowed).astype(counts.dtype)

    def pairwise(table: Array) -> Array:
        own = jnp.diagonal(table)
        return table + table.T - own[:, None] - own[None]

    def swap(_: Array, parts: Array) -> Array:
        between = counts[parts][:, parts]
        costs = einsum("aj,bj->ab", between, barred) + einsum("ja,jb->ab", between, barred)
        costs = costs + firsts[parts][:, None] * barred_firsts[None]
        changes = pairwise(costs) + pairwise(between) * pairwise(barred)
        a, b = jnp.divmod(changes.argmin(), k)
        return jnp.where(by_time, parts, parts.at[a].set(parts[b]).at[b].set(parts[a]))

    return jnp.argsort(jax.lax.fori_loop(0, k, swap, jnp.argsort(times))).astype(jnp.int32)
