"""Sums over the smoothed steps, as an E-step needs them.

The covariances do not depend on the observed values, and on a long stretch of complete steps they settle to
a fixed point. Tracks in such a stretch share one set of covariances, so that only their means take work.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.tracks import Tracks
from latentmix.models.gaussian_chain import cuts, kalman
from latentmix.models.gaussian_chain.chain import Chain, by_slot, by_step_and_track, of_tracks
from latentmix.models.gaussian_chain.cuts import Messages, Summary
from latentmix.models.gaussian_chain.kalman import Filtered, Smoothed
from latentmix.models.gaussian_chain.roots import Matrices, Vectors, where_tracks, with_tracks
from latentmix.numerics.batching import any_lane, zeros_like_result
from latentmix.numerics.blocks import compensated_add, sum_blocks
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.linalg import epsilon, inner
from latentmix.numerics.probability import safe_counts

# How many tracks with covariances of their own are walked at once on a CPU.
_BATCH = 16
# Roots that differ by no more than this are the same but for rounding.
_SETTLED_EPSILONS = 16

Collect = Callable[[Smoothed, Any, Bool[Array, "..."], Float[Array, "n"]], Any]
"""Sums statistics, given smoothed steps, the caller's arrays for them, a mask and a state to centre on."""


def smoothed_total(
    collect: Collect,
    chain: Chain,
    per_slot: Any,
    weights: Float[Array, "slots"],
    is_complete: Bool[Array, "slots"],
    floats_per_row: int,
) -> tuple[Any, Float[Array, "n"]]:
    """The sum of `collect` over all the steps, and the typical state that it was given.

    The steps that are marked complete must all have the same matrices. A step of no weight must add nothing.
    """
    if not (chain.is_cut and on_cpu()):
        filtered = kalman.forward(chain)
        typical = _average(Tracks.flat(filtered.links.filtered.mean), jnp.where(chain.is_seen, weights, 0))
        return _in_blocks(collect, chain, filtered, per_slot, typical, floats_per_row), typical

    count, weights = chain.count, by_step_and_track(weights, chain.count)
    is_regular = ~any_lane(by_step_and_track(~is_complete | chain.starts, count).any(0))
    is_used = any_lane((weights != 0).any(0))
    middle = _farthest_from_others(is_regular)
    shared = _with_matrices_of(chain, middle)
    messages = cuts.across(_summaries(chain, shared, is_regular, is_used), chain.span)
    typical = _average(messages.before.mean, jnp.where(chain.starts[:count], 0, weights[0]))
    is_settled = is_regular & ~any_lane(~_share_covariances_with(messages, middle))

    def of_settled() -> Any:
        own = _with_roots_of(messages, middle, is_settled)
        smoothing = jax.tree.map(
            lambda grid: jnp.moveaxis(grid, 0, -2), kalman.backward(kalman.forward(shared, own))
        )
        steps, arrays = jax.tree.map(lambda leaf: by_step_and_track(leaf, count), (shared, per_slot))
        return collect(smoothing.moments(steps), arrays, is_settled[None], typical)

    @compiled()
    def of_batch(index: Int[Array, "batch"], is_counted: Bool[Array, "batch"]) -> Any:
        some, arrays = of_tracks((chain, per_slot), count, index)
        some = some._replace(count=len(index))
        filtered = kalman.forward(some, jax.tree.map(lambda leaf: leaf[..., index], messages))
        return _in_blocks(
            collect, some, filtered, arrays, typical, floats_per_row, jnp.tile(is_counted, some.n_steps)
        )

    def add(running: Any, index: Array, is_counted: Array) -> Any:
        return compensated_add(running, of_batch(index, is_counted))

    size = min(_BATCH, count)
    zeros = zeros_like_result(of_batch, jnp.zeros(size, jnp.int32), jnp.zeros(size, bool))
    sums = jax.lax.cond(any_lane(is_settled.any()), of_settled, lambda: zeros)
    return _in_batches(add, (sums, zeros), is_used & ~is_settled)[0], typical


def _in_blocks(
    collect: Collect,
    chain: Chain,
    filtered: Filtered,
    per_slot: Any,
    typical: Array,
    floats_per_row: int,
    is_counted: Array | None = None,
) -> Any:
    varying, rebuilt = by_slot(chain)

    def on_block(arrays: Any, fresh: Array) -> Any:
        smoothing, varying, per_slot, is_counted = arrays
        return collect(
            smoothing.moments(rebuilt(varying)),
            per_slot,
            fresh if is_counted is None else fresh & is_counted,
            typical,
        )

    smoothing = jax.tree.map(Tracks.flat, kalman.backward(filtered))
    return sum_blocks(on_block, (smoothing, varying, per_slot, is_counted), floats_per_row)


def _summaries(chain: Chain, shared: Chain, is_regular: Array, is_used: Array) -> Summary:
    """As `cuts.summaries`. Regular tracks share their matrices, and those of only padding are skipped."""
    count, has_diffuse = chain.count, chain.first.diffuse is not None
    found = cuts.summaries(shared)
    if has_diffuse:
        push = found.transition.push._replace(diffuse=chain.placeholder.diffuse)
        found = found._replace(transition=found.transition._replace(push=push))
    found = jax.tree.map(lambda leaf: with_tracks(leaf, count), found)
    is_padding = ~is_used & ~any_lane(~by_step_and_track(chain.starts, count).all(0))
    found = found._replace(evidence=found.evidence.where(~is_padding), has_start=is_padding)

    def put(found: Summary, index: Array, _: Array) -> Summary:
        own = cuts.summaries(of_tracks(chain, count, index)._replace(count=len(index)))
        return jax.tree.map(lambda whole, part: whole.at[..., index].set(part), found, own)

    return _in_batches(put, found, ~is_regular & ~is_padding)


def _in_batches(step: Callable[[Any, Array, Array], Any], carried: Any, chosen: Bool[Array, "tracks"]) -> Any:
    """`step` takes some tracks' numbers, and which of them were chosen. A batch with none is skipped."""

    def turn(carried: Any, index: Array) -> tuple[Any, None]:
        is_counted = chosen[index]
        return jax.lax.cond(
            any_lane(is_counted.any()), lambda: step(carried, index, is_counted), lambda: carried
        ), None

    order = jnp.argsort(~chosen, stable=True).astype(jnp.int32)
    return jax.lax.scan(turn, carried, order.reshape(-1, min(_BATCH, len(chosen))))[0]


def _farthest_from_others(is_regular: Bool[Array, "tracks"]) -> Int[Array, ""]:
    places = jnp.arange(len(is_regular), dtype=jnp.int32)
    previous = jax.lax.cummax(jnp.where(is_regular, -1, places))
    following = jax.lax.cummin(jnp.where(is_regular, len(places), places), reverse=True)
    return jnp.minimum(places - previous, following - places).argmax()


def _with_matrices_of(chain: Chain, track: Int[Array, ""]) -> Chain:
    """The chain with this track's matrices and no gaps or starts in every track. Offsets and values stay."""
    (matrix, push), evidence = chain.transition, chain.evidence

    def shared(leaf: Array) -> Array:
        return leaf if leaf.shape[-1] == 1 else leaf[..., track[None]]

    return chain._replace(
        first=chain.placeholder._replace(diffuse=None),
        transition=chain.transition._replace(
            matrix=shared(matrix), push=push._replace(root=shared(push.root), diffuse=None)
        ),
        evidence=evidence._replace(matrix=shared(evidence.matrix), log_scale=shared(evidence.log_scale)),
        is_seen=jnp.ones(1, bool),
        starts=jnp.zeros(1, bool),
    )


def _share_covariances_with(messages: Messages, track: Int[Array, ""]) -> Bool[Array, "tracks"]:
    before, ahead = jax.lax.stop_gradient(messages)
    assert ahead is not None

    def is_same(root: Matrices) -> Array:
        own = root[..., track[None]]
        slack = _SETTLED_EPSILONS * epsilon(own) * jnp.abs(own).sum(1, keepdims=True)
        return (jnp.abs(root - own) <= slack).all((0, 1))

    is_proper = True if before.diffuse is None else ~before.diffuse.any(0)
    return is_same(before.root) & is_same(ahead.matrix.swapaxes(0, 1)) & is_proper


def _with_roots_of(messages: Messages, track: Int[Array, ""], is_settled: Array) -> Messages:
    """The means of other tracks are set to zero, as they may have overflowed."""
    (before, ahead), index = messages, track[None]
    assert ahead is not None
    mean, values = where_tracks(is_settled, (before.mean, ahead.values), (jnp.zeros_like(before.mean),) * 2)
    return Messages(
        before._replace(mean=mean, root=before.root[..., index], diffuse=None),
        ahead._replace(matrix=ahead.matrix[..., index], values=values, log_scale=ahead.log_scale[index]),
    )


def _average(means: Vectors, weights: Array) -> Float[Array, "n"]:
    return inner(jnp.where(weights[None] > 0, means, 0), (weights / safe_counts(weights.sum()))[None], 1)
