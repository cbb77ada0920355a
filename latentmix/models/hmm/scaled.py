"""Forward and backward in scaled probabilities (Rabiner, 1989), with a bound on what underflow cost.

A state that underflows is lost for good, though later steps might need it. So every state gets a
floor at every step, which is more than underflow can take. The posterior's share of those floors
then bounds the error, and the backward pass measures that share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.models.hmm.cuts import Transfer, Walk, passed_on
from latentmix.models.hmm.trellis import Message, Smoothed, Trellis, log_total, normalised
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import sum_blocks
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.reducing import total

_FLOOR_IN_TINIES = 1e8
# Up to this many, a product written as a sum fuses with its neighbours, and is faster.
_FEW_STATES = 16
_AGREEMENT_EPSILONS = 16
_STEPS_PER_LOOK = 8


def smooth(trellis: Trellis) -> tuple[Smoothed, Bool[Array, ""]]:
    """The result, and whether it is in doubt. Whatever can be done outside the two loops is."""
    initial, transitions, likelihoods = map(jnp.exp, trellis[:3])
    tracks, floor = trellis.tracks, _FLOOR_IN_TINIES * tiny(initial)
    k, count, starts = len(initial), tracks.count, tracks.grid(tracks.starts)
    by_step, steps = likelihoods.reshape(k, -1, count), jnp.int32(len(starts))

    def advance(before: Message, t: Array) -> tuple[Message, Array]:
        predicted = jnp.where(_at(starts, t)[None], initial[:, None], _product(transitions, before))
        joint = predicted * _at(by_step, t) + floor
        scales = total(joint)
        return joint * (1 / scales)[None], scales

    def forward(t: Array, carried: Any) -> Any:
        before, filtered, scales = carried
        after, scale = advance(before, t)
        return after, _put(filtered, after, t + 1), _put(scales, scale, t)

    first, zero = jnp.ones_like(by_step[:, 0]), jnp.int32(0)
    records = jnp.zeros((k, len(starts) + 1, count), first.dtype), jnp.zeros_like(by_step[0])
    if tracks.is_cut:
        # The filter is known where the walks met. From there it goes on to where they met in the next track.
        met, across = _walk(advance, first, steps)
        last, *records = jax.lax.fori_loop(
            met, steps, forward, (jnp.exp(across.reached(log_total)), *records)
        )
        first, ahead = passed_on(last), jnp.exp(normalised(jnp.log(last) + across.ahead(log_total))[0]) / last
    else:
        met, ahead = steps, first
    _, filtered, scales = jax.lax.fori_loop(
        zero, met, forward, (first, _put(records[0], first, zero), records[1])
    )

    def backward(turn: Array, carried: Any) -> Any:
        (ahead, aheads), t = carried, steps - 1 - turn
        ahead = ahead * (1 / _at(scales, t))[None]
        earlier = jnp.where(_at(starts, t)[None], 1, _product(transitions.T, ahead * _at(by_step, t)))
        return earlier, _put(aheads, ahead, t)

    _, ahead = jax.lax.fori_loop(zero, steps, backward, (ahead, jnp.zeros_like(by_step)))

    filtered, ahead, scales = filtered.reshape(k, -1), ahead.reshape(k, -1), scales.ravel()
    joint = filtered[:, count:] * scales[None]
    marginals = jnp.where(joint > 2 * floor, joint, 0) * ahead
    # These are one, but for the floors and for rounding, which drifts over a long sequence.
    totals = total(marginals)

    def on_block(arrays: Any, fresh: Array) -> tuple[Array, Array]:
        before, ahead, likelihoods, weights = arrays
        ratios = ahead * likelihoods * jnp.where(fresh, weights, 0)[None]
        return einsum("in,jn->ij", before, ratios), total(ahead * floor).sum()

    arrays = filtered[:, :-count], ahead, likelihoods, tracks.pair_weights / totals
    counts, share_of_floors = sum_blocks(on_block, arrays, 4 * k)
    is_sound = (share_of_floors < epsilon(counts)) & jnp.isfinite(counts).all()
    return Smoothed(jnp.log(scales), marginals * (1 / totals)[None], counts * transitions), ~is_sound


def _walk(advance: Callable[..., Any], like: Message, steps: Array) -> tuple[Array, Transfer]:
    """Walk from every state until, in every track, it no longer matters from which. Give the steps taken.

    Ratios are compared, as no later step can widen them (Birkhoff, 1957).
    """

    def step(before: Message, t: Array) -> tuple[Message, Array]:
        after, scales = advance(before, t)
        return after, jnp.log(scales)

    def goes_on(carried: tuple[Array, Walk]) -> Array:
        t, (ends, _) = carried
        differ = jnp.abs(ends - ends[:, :1]) > _AGREEMENT_EPSILONS * epsilon(ends) * ends
        return any_lane((t < steps) & ((t == 0) | differ.any()))

    def stretch(carried: tuple[Array, Walk]) -> tuple[Array, Walk]:
        t, walk = carried
        end = jnp.minimum(t + _STEPS_PER_LOOK + t // 4, steps)
        return end, jax.lax.fori_loop(t, end, lambda t, walk: walk.further(step, t), walk)

    start = jnp.int32(0), Walk.of(jnp.eye(len(like), dtype=like.dtype), like)
    met, walk = jax.lax.while_loop(goes_on, stretch, start)
    return met, walk.transfer(jnp.log(walk.ends))


def _at(array: Float[Array, "*k steps tracks"], t: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(
        array, t, array.ndim - 2, keepdims=False, allow_negative_indices=False
    )


def _put(array: Float[Array, "*k steps tracks"], value: Array, t: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, t, array.ndim - 2, allow_negative_indices=False)


def _product(matrix: Float[Array, "k k"], message: Message) -> Message:
    """matrix' @ message."""
    if len(matrix) > _FEW_STATES:
        return einsum("ij,il->jl", matrix, message)
    return total(matrix[:, :, None] * message[:, None])
