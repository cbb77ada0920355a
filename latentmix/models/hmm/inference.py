"""What can be asked of a chain and its evidence, in the order of the user's rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.timeline import Timeline
from latentmix.models.base.overflow import or_undefined
from latentmix.models.hmm import logs
from latentmix.models.hmm.paths import trace_back
from latentmix.models.hmm.smoothing import smooth
from latentmix.models.hmm.trellis import Trellis, log_total
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.reducing import highest


def log_prob(trellis: Trellis, timeline: Timeline) -> Float[Array, "sequences"]:
    return timeline.totals(trellis.log_probs(smooth(trellis).normalisers))


def posterior(trellis: Trellis, timeline: Timeline) -> Float[Array, "rows k"]:
    normalisers, marginals, _ = smooth(trellis)
    return per_row(trellis, timeline, normalisers, marginals)


def pair_posterior(trellis: Trellis, timeline: Timeline) -> Float[Array, "rows k k"]:
    if not trellis.varies:
        trellis = trellis._replace(
            transitions=trellis.transitions[:, :, None] + jnp.zeros_like(trellis.evidence)[None]
        )
    normalisers, _, pairs = smooth(trellis)
    return per_row(trellis, timeline, normalisers, pairs)


def filtered(trellis: Trellis, timeline: Timeline) -> Float[Array, "rows k"]:
    """In logarithms, as the bound on the scaled recursion's error holds for whole sequences only."""
    forward = logs.forward(trellis)
    return per_row(trellis, timeline, forward.normalisers, jnp.exp(forward.after))


def predicted(trellis: Trellis, timeline: Timeline) -> Float[Array, "rows k"]:
    """The state at each step, given only the steps before it."""
    forward = logs.forward(trellis)
    moved = log_total(
        forward.order.flat(forward.before)[:, None]
        + trellis.moves(trellis.transitions if trellis.varies else None)
    )
    probs = jnp.exp(jnp.where(trellis.tracks.starts[None], trellis.initial[:, None], moved))
    return per_row(trellis, timeline, forward.normalisers, probs)


def predict(trellis: Trellis, timeline: Timeline) -> Int[Array, "rows"]:
    best = logs.forward(trellis, highest)
    return per_row(trellis, timeline, best.normalisers, trace_back(trellis, best))


def sample_posterior(trellis: Trellis, timeline: Timeline, key: Array, n: int) -> Int[Array, "n rows"]:
    forward = logs.forward(trellis)
    draw = jax.vmap(partial(trace_back, trellis, forward))
    paths = map_blocks(draw, jax.random.split(key, n), 4 * trellis.evidence.size)
    return per_row(trellis, timeline, forward.normalisers, paths).T


def per_row(trellis: Trellis, timeline: Timeline, normalisers: Array, per_slot: Array) -> Any:
    is_defined = timeline.is_defined(trellis.log_probs(normalisers))
    return or_undefined(is_defined[timeline.sequences], timeline.per_row(per_slot))
