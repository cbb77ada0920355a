"""Moves that are aimed at a plain defect of a fit, each with an estimate of what it would gain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows, representatives
from latentmix.data.layout.tracks import Tracks
from latentmix.models.kmeans.distances import rough_distances
from latentmix.models.starts.assignments import Assignments, Move, Points
from latentmix.models.starts.clumps import MANY_NEIGHBOURS, around, crowding, fewest_in_clump, shortfalls
from latentmix.numerics.blocks import power_of_two_below
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.probability import one_hot, safe_counts

_POWER_STEPS, _CUT_STEPS, _JITTER = 5, 4, 0.1
# The distance between two halves, in their own deviations. It is 2.6 for a Gaussian, and 3.5 for a uniform.
_TWO_MODES = 3.4
# A split that gains this many times the least cost of dissolving a cluster needs no other evidence.
_PLAIN_GAIN = 4
_LEAST_SHARE_OF_GAIN = 1 / 16
# A component must stay if this share of its rows would go to others that are likelier to be dissolved.
_ORPHANED_SHARE = 0.25
# A clump is a group of rows that lie closer together than the fit expects. The search for one takes at most
# this many multiplications.
_CLUMP_OPERATIONS, _MOST_SEEDS, _ROWS_PER_SEED = 2**31, 2**13, 4
# The crowding, in nats, above which a clump is real. Among thousands of seeds, chance alone gives about 2.5,
# or 0.6 when many neighbours are used.
_CHANCE_CROWDING, _CHANCE_CROWDING_OF_MANY = 4, 1
_SECOND_LOOKS, _MOST_ROWS = 2**7, 2**18
# The lengths, in time steps, of the windows that are searched for unusual scores; and by how many standard
# deviations a window must exceed the largest value that chance would give.
_SPELL_STEPS, _SPELL_DEVIATIONS = (16, 64), 1.5
# A clump may be the core of a cluster that is this many times as large.
_CLUMP_GROWTH = 16
# In nats for each row: what a component wins back when it widens to take in a neighbour.
_MERGING_GAIN_PER_ROW = 2
_OUTLYING_DEVIATIONS = 3


class Repair(NamedTuple):
    move: Move
    gain: Float[Array, ""]


class _Halves(NamedTuple):
    """Each component, cut in two across its long axis. Sums of squares are about the means."""

    is_upper: Bool[Array, "rows"]
    counts: Float[Array, "2 k"]
    distances: Float[Array, "k"]
    between: Float[Array, "k"]
    within_along_axis: Float[Array, "k"]
    within: Float[Array, "k"]
    squares: Float[Array, "rows"]
    """Each row's squared distance from the mean of its whole component."""


def splitting(
    key: Array, points: Points, fitted: Assignments, used: Bool[Array, "k"], overfit: Array | None
) -> Repair:
    """Split every component that has several modes, as long as another can be dissolved for less.

    `overfit` is what a component gains by chance, in nats. It is None for k-means, whose gains are inertia.
    """
    k, halves = len(used), _halves(key, points, fitted.best, len(used))
    counts = halves.counts.sum(0)
    is_worth_splitting = halves.distances**2 * counts > _TWO_MODES**2 * halves.within_along_axis
    if overfit is None:
        gains = halves.between + _drawn_from_others(points, fitted.best, halves)
        # The centre that takes the rows in moves toward them, as in Ward's criterion.
        kept = counts[fitted.second] / safe_counts(counts[fitted.second] + counts[fitted.best])
        losses = _losses(points, fitted._replace(lead=kept * fitted.lead), used)
        # Three or more clusters under one centre need not show two modes along any axis.
        is_worth_splitting |= halves.between > _PLAIN_GAIN * losses.min()
    else:
        gains = _likelihood_gains(halves, len(points.x)) - overfit
        losses = _after_merging(_losses(points, fitted, used) - 2 * overfit, counts)
    gains = jnp.where(is_worth_splitting, jnp.maximum(gains, 0), 0)
    # A component that would gain little from a split stays free to be dissolved.
    gains = jnp.where(gains < _LEAST_SHARE_OF_GAIN * gains.max(), 0, gains)
    is_orphaned = (losses[fitted.second] < losses[fitted.best]).astype(gains.dtype)
    must_stay = points.totals(fitted.best, k, is_orphaned[None])[0] > _ORPHANED_SHARE * counts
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
    # The likeliest seeds get a second look with more neighbours, which shows a fainter clump.
    count = min(_SECOND_LOOKS, len(seeds))
    likeliest, ordinary = seeds[jax.lax.top_k(crowdings, count)[1]], seeds[:: len(seeds) // count][:count]
    again = crowding(points, fitted.score, jnp.append(likeliest, ordinary), _MOST_ROWS, MANY_NEIGHBOURS)
    sharp, faint = crowdings.max() - jnp.median(crowdings), again[:count].max() - jnp.median(again[count:])
    is_sharp = sharp > _CHANCE_CROWDING
    seed, size = likeliest[jnp.where(is_sharp, 0, again[:count].argmax())], 2 * fewest_in_clump(points)
    clump = around(points, seed, jnp.where(is_sharp, size, max(size, MANY_NEIGHBOURS)).astype(sharp.dtype))
    excess = jnp.where(is_sharp, sharp, jnp.where(faint > _CHANCE_CROWDING_OF_MANY, faint, 0))
    gain = _CLUMP_GROWTH * excess * jnp.where(clump, points.weights, 0).sum()
    return _into_spare(points, fitted, used, clump, gain)


def covering_spell(points: Points, fitted: Assignments, used: Bool[Array, "k"], tracks: Tracks) -> Repair:
    """Give one state to the stretch of time whose scores are least like those of the others.

    Its steps may each be ordinary, as in a quiet spell.
    """
    n = len(fitted.best)
    counts, sums = points.totals(
        fitted.best, len(used), jnp.stack([jnp.ones_like(fitted.score), fitted.score])
    )
    residuals = jnp.where(points.weights > 0, fitted.score - (sums / safe_counts(counts))[fitted.best], 0)
    times, places = jnp.divmod(jnp.arange(n, dtype=jnp.int32), tracks.count)

    def oddest(steps: int) -> tuple[Array, Array]:
        windows = times // steps * tracks.count + places
        count = (n // tracks.count // steps + 1) * tracks.count
        padded = jnp.pad(residuals, (0, count * steps - n))
        squares = padded.reshape(-1, steps, tracks.count).sum(1).ravel() ** 2
        n_windows = jnp.maximum((squares > 0).sum().astype(squares.dtype), 1)
        surprise = squares.max() / jnp.maximum(squares.sum() / n_windows, tiny(squares)) / 2
        by_chance = (jnp.sqrt(2 * jnp.log(n_windows)) + _SPELL_DEVIATIONS) ** 2 / 2
        gain = jnp.where(surprise > by_chance, _CLUMP_GROWTH * surprise, 0)
        return gain, (windows == squares.argmax()) & (points.weights > 0)

    gains, spells = map(jnp.stack, zip(*map(oddest, _SPELL_STEPS), strict=True))
    spell = spells[gains.argmax()]
    return _into_spare(points, fitted, used, spell, gains.max() * jnp.where(spell, points.weights, 0).max())


def _losses(points: Points, fitted: Assignments, used: Bool[Array, "k"]) -> Float[Array, "k"]:
    """What dissolving each component would cost, if the others did not adapt."""
    return jnp.where(used, points.totals(fitted.best, len(used), fitted.lead[None])[0], jnp.inf)


def _after_merging(losses: Float[Array, "k"], counts: Float[Array, "k"]) -> Float[Array, "k"]:
    """The losses once neighbours have widened. Those that fall to about zero keep their order."""
    return jnp.maximum(losses - _MERGING_GAIN_PER_ROW * counts, epsilon(losses) * jnp.maximum(losses, 0))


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

    # Squared lengths point the first axis at a small cluster beside a large one, which adds little variance.
    squares = (centred**2).sum(0)
    first = squares * (1 + _JITTER * jax.random.normal(key, labels.shape, counts.dtype))
    along = jax.lax.fori_loop(0, _POWER_STEPS, sharpened, first)

    def cut(_: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A step of 2-means along the axis."""
        is_upper = along > carried[2].mean(0)[labels]
        upper, total = totals(is_upper.astype(along.dtype), jnp.where(is_upper, along, 0))
        sizes = jnp.stack([jnp.maximum(counts - upper, 0), upper])
        return is_upper, sizes, jnp.stack([-total, total]) / safe_counts(sizes)

    # For two points of any weights, the third moment over the second is twice their midpoint.
    second, third = totals(along**2, along**3)
    midpoints = jnp.tile(third / jnp.maximum(2 * second, tiny(second)), (2, 1))
    first_cut = along > 0, jnp.zeros_like(midpoints), midpoints
    is_upper, sizes, means = jax.lax.fori_loop(0, _CUT_STEPS, cut, first_cut)
    residuals = (along - jnp.where(is_upper, means[1, labels], means[0, labels])) ** 2
    on_axis, off_axis = totals(residuals, jnp.maximum(squares - along**2, 0))
    between = (sizes * means**2).sum(0)
    return _Halves(is_upper, sizes, means[1] - means[0], between, on_axis, on_axis + off_axis, squares)


def _drawn_from_others(points: Points, labels: Int[Array, "rows"], halves: _Halves) -> Float[Array, "k"]:
    """The inertia that the rows of other clusters would shed to a centre in each cluster's smaller half.

    A small cluster without a centre is often shared among several neighbours.
    """
    k = halves.counts.shape[1]
    is_in_smaller = halves.is_upper == (halves.counts[1] < halves.counts[0])[labels]
    sums = points.totals(labels, k, jnp.where(is_in_smaller[None], points.x, 0))
    centres = (sums / safe_counts(halves.counts.min(0))[None]).T

    def on_block(block: Rows, own: Array, squares: Array) -> Array:
        savings = jnp.maximum(squares[None] - rough_distances(centres, block.x), 0)
        return einsum("kn,n->k", jnp.where(one_hot(own, k, bool), 0, savings), block.weights)

    return Rows(points.x, points.weights).sum(on_block, labels, halves.squares, per_lane=2 * k)


def _likelihood_gains(halves: _Halves, d: int) -> Float[Array, "k"]:
    """What a split gains for a spherical Gaussian.

    One row's share of the scatter between the halves stays within them, or two rows would gain without end.
    """
    counts = halves.counts.sum(0)
    within = jnp.maximum(halves.within + halves.between / safe_counts(counts), tiny(counts))
    of_weights = xlogy(halves.counts, halves.counts / safe_counts(counts)[None]).sum(0)
    return counts * d / 2 * jnp.log1p(halves.between / within) + of_weights
