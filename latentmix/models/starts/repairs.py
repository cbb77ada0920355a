"""Moves that are aimed at a plain defect of a fit, each with an estimate of what it would gain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import representatives
from latentmix.models.starts.assignments import Assignments, Move, Points
from latentmix.models.starts.clumps import around, crowding, fewest_in_clump, shortfalls
from latentmix.numerics.blocks import power_of_two_below
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.probability import safe_counts

_POWER_STEPS, _CUT_STEPS = 3, 4
# The squares between two halves over those within them. It is 1.75 for a Gaussian, and 3 for a uniform.
_TWO_MODES = 3.2
# A component must stay if this share of its rows would go to others that are likelier to be dissolved.
_ORPHANED_SHARE = 0.25
# Comparing rows for a clump takes at most this many multiplications.
_CLUMP_OPERATIONS, _MOST_SEEDS, _ROWS_PER_SEED = 2**31, 2**13, 4
# Among thousands of seeds, chance alone crowds one by about 2.5 nats.
_CHANCE_CROWDING = 4
# A clump may be the core of a cluster that is this many times as large.
_CLUMP_GROWTH = 16
# In nats for each row: what a component wins back when it widens to take in a neighbour.
_REGAINED_BY_MERGING = 2
_OUTLYING_DEVIATIONS = 3


class Repair(NamedTuple):
    move: Move
    gain: Float[Array, ""]


class _Halves(NamedTuple):
    """Each component, cut in two across its long axis. Sums of squares are about the means."""

    is_upper: Bool[Array, "rows"]
    counts: Float[Array, "2 k"]
    between: Float[Array, "k"]
    within_along_axis: Float[Array, "k"]
    within: Float[Array, "k"]


def splitting(
    key: Array, points: Points, fitted: Assignments, used: Bool[Array, "k"], overfit: Array | None
) -> Repair:
    """Split every component that has two modes, as long as another can be dissolved for less.

    `overfit` is what a component gains by chance, in nats. It is None for k-means, whose gains are squares.
    """
    k, halves = len(used), _halves(key, points, fitted.best, len(used))
    gains = halves.between if overfit is None else _likelihood_gains(halves, len(points.x)) - overfit
    gains = jnp.where(halves.between > _TWO_MODES * halves.within_along_axis, jnp.maximum(gains, 0), 0)
    losses = _losses(points, fitted, used)
    losses = losses if overfit is None else _after_merging(losses - 2 * overfit, halves.counts.sum(0))
    is_orphaned = (losses[fitted.second] < losses[fitted.best]).astype(gains.dtype)
    must_stay = points.totals(fitted.best, k, is_orphaned[None])[0] > _ORPHANED_SHARE * halves.counts.sum(0)
    losses = jnp.where(must_stay | (gains > losses), jnp.inf, losses)

    hosts, spares = jnp.argsort(-gains), jnp.argsort(losses)
    profits = jnp.maximum(gains[hosts] - losses[spares], 0)
    dissolved = (profits > 0)[jnp.argsort(spares)]
    targets = jnp.where(profits > 0, spares, -1)[jnp.argsort(hosts)][fitted.best]
    return Repair(Move.refilling(fitted, dissolved, (targets >= 0) & halves.is_upper, targets), profits.sum())


def covering_outliers(points: Points, fitted: Assignments, used: Bool[Array, "k"]) -> Repair:
    """Give one component to the rows that are explained worse than chance allows among so many."""
    shares, short = points.weights / points.weights.sum(), shortfalls(points, fitted.score)

    def beyond_typical(weights: Array) -> Array:
        mean = einsum("n,n->", weights, short) / weights.sum()
        deviation = einsum("n,n->", weights, jnp.abs(short - mean)) / weights.sum()
        return short - mean - _OUTLYING_DEVIATIONS * deviation

    # The outliers themselves must not set the standard.
    excess = beyond_typical(jnp.where(beyond_typical(shares) <= 0, shares, 0))
    excess = jnp.where(shares > 0, excess - jnp.log((shares > 0).sum().astype(shares.dtype)), 0)
    gain = einsum("n,n->", points.weights, jnp.maximum(excess, 0))
    return _into_spare(points, fitted, used, excess > 0, gain)


def covering_clump(points: Points, fitted: Assignments, used: Bool[Array, "k"]) -> Repair:
    """Give one component to the most crowded rows. Only a climb can tell how many belong to it."""
    pairs = _CLUMP_OPERATIONS // (len(points.x) + 3)
    n_seeds = min(power_of_two_below(int((pairs / _ROWS_PER_SEED) ** 0.5)), _MOST_SEEDS)
    odds = jnp.where(points.is_complete, shortfalls(points, fitted.score), 0)
    seeds = representatives(odds, min(n_seeds, len(odds)))
    crowdings = crowding(points, fitted.score, seeds, _ROWS_PER_SEED * n_seeds)
    clump = around(points, seeds[crowdings.argmax()], 2 * fewest_in_clump(points))
    excess = crowdings.max() - jnp.median(crowdings)
    gain = jnp.where(
        excess > _CHANCE_CROWDING, _CLUMP_GROWTH * excess * jnp.where(clump, points.weights, 0).sum(), 0
    )
    return _into_spare(points, fitted, used, clump, gain)


def _losses(points: Points, fitted: Assignments, used: Bool[Array, "k"]) -> Float[Array, "k"]:
    """Of dissolving each component, if the others did not adapt."""
    return jnp.where(used, points.totals(fitted.best, len(used), fitted.margin[None])[0], jnp.inf)


def _after_merging(losses: Float[Array, "k"], counts: Float[Array, "k"]) -> Float[Array, "k"]:
    """Those that vanish keep their order."""
    return jnp.maximum(losses - _REGAINED_BY_MERGING * counts, epsilon(losses) * jnp.maximum(losses, 0))


def _into_spare(
    points: Points, fitted: Assignments, used: Bool[Array, "k"], rows: Bool[Array, "rows"], gain: Array
) -> Repair:
    (counts,) = points.totals(fitted.best, len(used), jnp.ones_like(points.weights)[None])
    losses = _after_merging(_losses(points, fitted, used), counts)
    spare = losses.argmin().astype(jnp.int32)
    move = Move.refilling(fitted, jnp.arange(len(used), dtype=jnp.int32) == spare, rows, spare)
    return Repair(move, gain - losses[spare])


def _halves(key: Array, points: Points, labels: Int[Array, "rows"], k: int) -> _Halves:
    def totals(*values: Array) -> Array:
        return points.totals(labels, k, jnp.vstack(values))

    (counts,) = totals(jnp.ones_like(points.weights))
    centred = points.x - (totals(points.x) / safe_counts(counts)[None])[:, labels]

    def sharpened(_: Array, along: Array) -> Array:
        axes = totals(centred * along[None])
        axes = axes / jnp.maximum(jnp.abs(axes).max(0, keepdims=True), tiny(axes))
        axes = axes * jax.lax.rsqrt(jnp.maximum((axes**2).sum(0, keepdims=True), 1))
        return (centred * axes[:, labels]).sum(0)

    along = jax.lax.fori_loop(0, _POWER_STEPS, sharpened, jax.random.normal(key, labels.shape, counts.dtype))

    def cut(_: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A step of 2-means along the axis."""
        is_upper = along > carried[2].mean(0)[labels]
        upper, total = totals(is_upper.astype(along.dtype), jnp.where(is_upper, along, 0))
        sizes = jnp.stack([jnp.maximum(counts - upper, 0), upper])
        return is_upper, sizes, jnp.stack([-total, total]) / safe_counts(sizes)

    zeros = jnp.zeros((2, k), along.dtype)
    is_upper, sizes, means = jax.lax.fori_loop(0, _CUT_STEPS, cut, (along > 0, zeros, zeros))
    residuals = (along - jnp.where(is_upper, means[1, labels], means[0, labels])) ** 2
    on_axis, off_axis = totals(residuals, jnp.maximum((centred**2).sum(0) - along**2, 0))
    return _Halves(is_upper, sizes, (sizes * means**2).sum(0), on_axis, on_axis + off_axis)


def _likelihood_gains(halves: _Halves, d: int) -> Float[Array, "k"]:
    """As for spherical Gaussians. One row keeps its scatter, or a pair of rows would gain without end."""
    counts = halves.counts.sum(0)
    within = jnp.maximum(halves.within + halves.between / safe_counts(counts), tiny(counts))
    of_weights = xlogy(halves.counts, halves.counts / safe_counts(counts)[None]).sum(0)
    return counts * d / 2 * jnp.log1p(halves.between / within) + of_weights
