"""Forward and backward in scaled probabilities (Rabiner, 1989), with a bound on what underflow cost.

A state that underflows is lost for good, though later steps might need it. So every state gets a
floor at every step, which is more than underflow can take. The posterior's share of those floors
then bounds the error, and the backward pass measures that share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from latentmix.models.hmm.cuts import Transfer, Walk
from latentmix.models.hmm.trellis import Message, Smoothed, Trellis, log_total, normalised
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import sum_blocks
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.reducing import total
from latentmix.numerics.scans import passed_on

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
    by_step, steps = likelihoods.reshape(k, -1, count), len(starts)

    def into(t: Array) -> Array:
        return _at(transitions.reshape(k, k, steps, count), t) if trellis.varies else transitions

    def advance(before: Message, t: Array) -> tuple[Message, Array]:
        predicted = jnp.where(_at(starts, t)[None], initial[:, None], _product(into(t), before))
        joint = predicted * _at(by_step, t) + floor
        scales = total(joint)
        return joint * (1 / scales)[None], scales

    def forward(t: Array, carried: Any) -> Any:
        before, filtered, scales = carried
        after, scale = advance(before, t)
        return after, _put(filtered, after, t + 1), _put(scales, scale, t)

    first = jnp.ones_like(by_step[:, 0])
    records = jnp.zeros((k, steps + 1, count), first.dtype), jnp.zeros_like(by_step[0])
    if tracks.is_cut:
        # Forward recursions from all initial states agree after `met` steps, so the filter is known there.
        # From there it is run on to the same step of the next track.
        met, across = _walk(advance, first, steps)
        reached = jnp.exp(across.reached(log_total, tracks.span))
        last, *records = _over_steps(met, steps, forward, (reached, *records))
        ahead = jnp.exp(normalised(jnp.log(last) + across.ahead(log_total, tracks.span))[0]) / last
        first = passed_on(last)
    else:
        met, ahead = steps, first
    _, filtered, scales = _over_steps(
        0, met, forward, (first, _put(records[0], first, jnp.int32(0)), records[1])
    )

    reversed_transitions = None if trellis.varies else transitions.T

    def backward(turn: Array, carried: Any) -> Any:
        (ahead, aheads), t = carried, steps - 1 - turn
        ahead = ahead * (1 / _at(scales, t))[None]
        back = into(t).swapaxes(0, 1) if reversed_transitions is None else reversed_transitions
        earlier = jnp.where(_at(starts, t)[None], 1, _product(back, ahead * _at(by_step, t)))
        return earlier, _put(aheads, ahead, t)

    _, ahead = _over_steps(0, steps, backward, (ahead, jnp.zeros_like(by_step)))

    filtered, ahead, scales = filtered.reshape(k, -1), ahead.reshape(k, -1), scales.ravel()
    joint = filtered[:, count:] * scales[None]
    marginals = jnp.where(joint > 2 * floor, joint, 0) * ahead
    # These totals would be one, except for the floors and for rounding, which builds up over a long sequence.
    totals = total(marginals)

    def on_block(arrays: Any, fresh: Array) -> tuple[Array, Array]:
        before, ahead, likelihoods, weights = arrays
        ratios = ahead * likelihoods * jnp.where(fresh, weights, 0)[None]
        return einsum("in,jn->ij", before, ratios), total(ahead * floor).sum()

    arrays = filtered[:, :-count], ahead, likelihoods, tracks.pair_weights / totals
    if trellis.varies:
        counts = arrays[0][:, None] * (ahead * likelihoods * arrays[3][None])[None]
        share_of_floors = total(ahead * floor).sum()
    else:
        counts, share_of_floors = sum_blocks(on_block, arrays, 4 * k)
    is_sound = (share_of_floors < epsilon(counts)) & jnp.isfinite(counts).all()
    return Smoothed(jnp.log(scales), marginals * (1 / totals)[None], counts * transitions), ~is_sound


def _walk(advance: Callable[..., Any], like: Message, steps: int) -> tuple[Array | int, Transfer]:
    """Walk from every state until, in every track, it no longer matters from which. Give the steps taken.

    Ratios are compared, as no later step can widen them (Birkhoff, 1957). A GPU walks to the end, as each
    look, and each turn of a loop of unknown length, would wait for the host.
    """

    def step(before: Message, t: Array) -> tuple[Message, Array]:
        after, scales = advance(before, t)
        return after, jnp.log(scales)

    def further(t: Array, walk: Walk) -> Walk:
        return walk.further(step, t)

    def goes_on(carried: tuple[Array, Walk]) -> Array:
        t, (ends, _) = carried
        differ = jnp.abs(ends - ends[:, :1]) > _AGREEMENT_EPSILONS * epsilon(ends) * ends
        return any_lane((t < steps) & ((t == 0) | differ.any()))

    def stretch(carried: tuple[Array, Walk]) -> tuple[Array, Walk]:
        t, walk = carried
        end = jnp.minimum(t + _STEPS_PER_LOOK + t // 4, steps)
        return end, _over_steps(t, end, further, walk)

    walk = Walk.of(jnp.eye(len(like), dtype=like.dtype), like)
    if on_cpu():
        met, walk = jax.lax.while_loop(goes_on, stretch, (jnp.int32(0), walk))
    else:
        met, walk = steps, _over_steps(0, steps, further, walk)
    return met, walk.transfer(jnp.log(walk.ends))


def _over_steps(first: Array | int, end: Array | int, step: Callable[[Array, Any], Any], carried: Any) -> Any:
    return jax.lax.fori_loop(jnp.int32(first), jnp.int32(end), step, carried)


def _at(array: Float[Array, "*k steps tracks"], t: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(
        array, t, array.ndim - 2, keepdims=False, allow_negative_indices=False
    )


@custom_vmap
def _put(array: Float[Array, "*k steps tracks"], value: Array, t: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, t, array.ndim - 2, allow_negative_indices=False)


@_put.def_vmap
def _put_in_lanes(
    lanes: int, is_batched: list[bool], array: Array, value: Array, t: Array
) -> tuple[Array, bool]:
    """All lanes are at the same step. JAX's own rule would make a scatter, which checks its bounds."""
    assert not is_batched[2]
    array, value = (
        own if has_lanes else jnp.broadcast_to(own, (lanes, *own.shape))
        for own, has_lanes in zip((array, value), is_batched, strict=False)
    )
    return _put(array, value, t), True


def _product(matrix: Float[Array, "k k *tracks"], message: Message) -> Message:
    """matrix' @ message."""
    if matrix.ndim == 3:
        return total(matrix * message[:, None])
    if len(matrix) > _FEW_STATES:
        return einsum("ij,il->jl", matrix, message)
    return total(matrix[:, :, None] * message[:, None])
