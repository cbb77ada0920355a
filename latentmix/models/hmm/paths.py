"""Whole paths: the most probable one, and draws from the posterior.

Both walk back through the filter, and take at each step the state of highest score. With Gumbel noise
on the scores, that is a draw.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.models.hmm.logs import Filtered
from latentmix.models.hmm.trellis import Message, Trellis
from latentmix.numerics.probability import first_minimum
from latentmix.numerics.reducing import highest
from latentmix.numerics.scans import running

States = Int[Array, "tracks"]


def trace_back(trellis: Trellis, filtered: Filtered, key: Array | None = None) -> Int[Array, "slots"]:
    """With a key, a draw. Without, Viterbi's path, for which the filter must have kept the `highest`."""
    (order, before, last, *_), noise = filtered, None
    if key is not None:
        noise = jax.random.gumbel(key, (len(before) + 1, *last.shape), last.dtype, mode="high")
        noise, last = noise[:-1], last + noise[-1]

    def retreat(states: States, given: Any) -> tuple[States, States]:
        before, starts, noise, moves = given
        into = trellis.transitions[:, states] if moves is None else moves[:, states, jnp.arange(len(states))]
        scores = before + jnp.where(starts[None], 0, into)
        # After the highest is taken off, as large scores would round the noise away.
        return _best(scores if noise is None else scores - highest(scores)[None] + noise), states

    steps = before, order.grid(trellis.tracks.starts), noise, order.moves(trellis)
    walk = partial(jax.lax.scan, retreat, xs=steps, reverse=True)
    ends = _best(last)
    if order.is_cut:
        # For each state that a track could end in, find the state in which the track before it ends.
        # Composing these maps gives the end state of every track.
        every = jnp.broadcast_to(jnp.arange(len(last), dtype=jnp.int32)[:, None], last.shape)
        maps = jnp.roll(jax.vmap(walk)(every)[0], -1, axis=1).at[:, -1].set(ends[-1])
        ends = running(partial(jnp.take_along_axis, axis=0), maps, order.tracks.span, reverse=True)[0]
    return order.flat(walk(ends)[1])


def _best(scores: Message) -> States:
    return jnp.minimum(first_minimum(-scores)[0], len(scores) - 1)
