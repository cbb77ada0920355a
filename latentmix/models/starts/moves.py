"""Random moves from a fit to a new start.

Most dissolve one component into the others and give it new rows, as the split-and-merge moves of Ueda and
others (2000) do. For k-means that is a swap. Every draw is by inverse CDF, so padding changes nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.models.starts.assignments import LARGEST_LEAD, Assignments, Move, Points
from latentmix.models.starts.clumps import around, crowding, fewest_in_clump, shortfalls
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.probability import inverse_cdf, one_hot

(
    _SPLIT_ACROSS,  # Cut a component across its long axis.
    _SPLIT_ANYWHERE,
    _SPLIT_CORE,  # Part a component's core from its rim.
    _CLUMP_ANYWHERE,
    _CLUMP_CROWDED,
    _CLUMP_IN_PLACE,  # A small component begins again near one of its own rows.
    _BORROW_BETTER,  # Copy a component from a second fit (the donor) that explains its rows better.
    _BORROW_NEW,  # Copy a component of the donor that is unlike any of this fit's own.
    _RESAMPLE,  # Refit to half the rows, since a row tends to stay in a component that was fitted to it.
) = range(9)
# No kind is best on all data. These are about how often each gave the last gain on real tables.
_ODDS = 1, 1, 1, 1, 2, 2, 4, 2, 2
_POWER_STEPS = 3
_SEEDS, _MOST_NEIGHBOURS = 8, 2**14
_CLUMP_SIZE_RANGE = 6
_LEAST_ODDS = 1e-3


class Parent(NamedTuple):
    """The fit that a start varies."""

    params: Any
    donor: Any
    """The parameters of another fit, from which a move may borrow a component."""
    is_known: Any
    """If not, the start is a fresh one. This is the same for a whole batch."""
    move: Move | None = None
    """None for a random one."""


@compiled()
def random_move(
    key: Array, points: Points, own: Assignments, donor: Assignments, used: Bool[Array, "k"]
) -> Move:
    k, shares = len(used), points.weights / points.weights.sum()
    draws, coins = jnp.split(jax.random.uniform(key, (9 + _SEEDS + len(shares),), shares.dtype), [9 + _SEEDS])
    kind = inverse_cdf(jnp.array(_ODDS, shares.dtype), draws[:1])[0]
    members, theirs = (one_hot(fit.best, k, shares.dtype) for fit in (own, donor))
    overlaps = einsum("an,bn->ab", members * shares[None], theirs)
    sizes, their_sizes = overlaps.sum(1), overlaps.sum(0)
    unlike = 1 - overlaps / jnp.maximum(sizes[:, None] + their_sizes[None] - overlaps, tiny(shares))

    # The lower the cost of removing a component, the likelier it is to be dissolved.
    losses = einsum("kn,n->k", members, shares * own.lead)
    ranks = ((losses[None] < losses[:, None]) & used[None]).sum(1).astype(shares.dtype)
    odds = jnp.select(
        [kind <= _CLUMP_CROWDED, kind == _CLUMP_IN_PLACE],
        [1 / (1 + ranks), 1 / jnp.maximum(sizes, _LEAST_ODDS)],
        unlike.min(1) + _LEAST_ODDS,
    )
    target = inverse_cdf(jnp.where(used, odds, 0), draws[1:2])[0]
    dissolved = (jnp.arange(k, dtype=jnp.int32) == target) & (kind != _RESAMPLE)

    gains = jnp.maximum(einsum("kn,n->k", theirs, shares * (donor.score - own.score)), 0)
    odds = jnp.where(kind == _BORROW_BETTER, jnp.minimum(gains, LARGEST_LEAD), unlike.min(0)) + _LEAST_ODDS
    borrowed = donor.best == inverse_cdf(jnp.where(their_sizes > 0, odds, 0), draws[2:3])[0]

    # The worse a row is explained, the likelier a new component is to begin there.
    odds = jnp.where(kind == _CLUMP_ANYWHERE, 1, shortfalls(points, own.score))
    odds = jnp.where((kind == _CLUMP_IN_PLACE) & (sizes[target] > 0), members[target], odds)
    seeds = inverse_cdf(jnp.where(points.is_complete | (kind <= _SPLIT_CORE), shares * odds, 0), draws[9:])
    most_crowded = crowding(points, own.score, seeds, _MOST_NEIGHBOURS).argmax()
    seed = seeds[jnp.where(kind == _CLUMP_CROWDED, most_crowded, 0)]
    clump = around(points, seed, fewest_in_clump(points) * _CLUMP_SIZE_RANGE ** draws[3])

    labels = own.without(dissolved)
    scores = own.score - jnp.where(labels == own.best, 0, own.lead)
    of_host = jnp.where(labels == labels[seed], shares, 0)
    split = (of_host > 0) & _split(kind, draws[4:8], points.x, scores, of_host / of_host.sum(), seed)

    is_placed = jnp.select(
        [kind <= _SPLIT_CORE, kind <= _CLUMP_IN_PLACE, kind <= _BORROW_NEW], [split, clump, borrowed], False
    )
    is_left_out = (kind == _RESAMPLE) & (coins[jnp.cumsum(shares > 0, dtype=jnp.int32) - 1] < 0.5)
    return Move.refilling(own, dissolved, is_placed, target)._replace(is_left_out=is_left_out)


def _split(
    kind: Array, draws: Array, x: Float[Array, "d rows"], scores: Array, members: Array, seed: Int[Array, ""]
) -> Bool[Array, "rows"]:
    other, *bounds = inverse_cdf(members, draws)
    centred = x - einsum("dn,n->d", x, members)[:, None]

    def sharpened(_: Array, axis: Array) -> Array:
        longer = einsum("dn,n->d", centred, members * einsum("dn,d->n", centred, axis))
        return jnp.where(kind == _SPLIT_ACROSS, longer / jnp.maximum(jnp.abs(longer).max(), tiny(x)), axis)

    axis = jax.lax.fori_loop(0, _POWER_STEPS, sharpened, x[:, seed] - x[:, other])
    values = jnp.where(kind == _SPLIT_CORE, scores, einsum("dn,d->n", centred, axis))
    # The middle one of three members' values, so that few splits are lopsided.
    a, b, c = values[jnp.stack(bounds)]
    bound = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))
    return values >= jnp.where(kind == _SPLIT_ACROSS, 0, bound)
