"""Forward and backward in scaled probabilities (Rabiner, 1989), with a bound on what underflow cost.

A state that underflows is lost for good, though later steps might need it. So every state gets a
floor at every step, which is more than underflow can take. The posterior's share of those floors
then bounds the error, and the backward pass measures that share.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.models.hmm.cuts import Transfer, transfer
from latentmix.models.hmm.trellis import FEW_STATES, Message, Smoothed, Trellis, log_total, normalised, total
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.linalg import einsum, epsilon, tiny

_FLOOR_IN_TINIES = 1e8


def smooth(trellis: Trellis) -> tuple[Smoothed, Bool[Array, ""]]:
    """The result, and whether it is in doubt."""
    initial, transitions, likelihoods = map(jnp.exp, (trellis.initial, trellis.transitions, trellis.evidence))
    floor, steps = _FLOOR_IN_TINIES * tiny(initial), (likelihoods, trellis.starts)

    def advance(before: Message, given: Any) -> tuple[Message, Array]:
        likelihoods, starts = given
        joint = jnp.where(starts[None], initial[:, None], _product(transitions, before)) * likelihoods + floor
        scales = total(joint)
        return joint / scales[None], scales

    def advance_with_logs(before: Message, given: Any) -> tuple[Message, Array]:
        after, scales = advance(before, given)
        return after, jnp.log(scales)

    def record(before: Message, given: Any) -> tuple[Message, Any]:
        after, scales = advance(before, given)
        return after, (before, scales)

    first, across = jnp.ones_like(likelihoods[0]), None
    if trellis.is_cut:
        ends, log_scales = transfer(advance_with_logs, jnp.eye(len(first), dtype=first.dtype), steps)
        across = Transfer(jnp.log(ends), log_scales)
        first = jnp.exp(across.arriving(log_total))
    last, (before, scales) = jax.lax.scan(record, first, steps)

    def retreat(carried: Any, given: Any) -> tuple[Any, Message]:
        (after, ahead, counts, most), (before, scales, likelihoods, starts, weights) = carried, given
        # Rounding would otherwise drift over a long sequence.
        ahead = ahead / (total(after * ahead) * scales)[None]
        joint, ratios = after * scales[None], ahead * likelihoods
        counts = compensated_add(counts, einsum("il,jl->ij", before, ratios * weights[None]))
        earlier = jnp.where(starts[None], 1, _product(transitions.T, ratios))
        return (before, earlier, counts, jnp.maximum(most, ahead)), jnp.where(
            joint > 2 * floor, joint, 0
        ) * ahead

    ahead = jnp.ones_like(last)
    if across is not None:
        ahead = jnp.exp(normalised(jnp.log(last) + across.ahead(log_total))[0]) / last
    zeros = jnp.zeros_like(transitions)
    (_, _, (counts, _), most), marginals = jax.lax.scan(
        retreat,
        (last, ahead, (zeros, zeros), jnp.zeros_like(last)),
        (before, scales, *steps, trellis.pair_weights),
        reverse=True,
    )
    is_sound = (most < epsilon(most) ** 1.5 / floor).all() & jnp.isfinite(counts).all()
    return Smoothed(jnp.log(scales), marginals, counts * transitions), ~is_sound


def _product(matrix: Float[Array, "k k"], message: Message) -> Message:
    """matrix' @ message."""
    if len(matrix) > FEW_STATES:
        return einsum("ij,il->jl", matrix, message)
    return total(matrix[:, :, None] * message[:, None])
