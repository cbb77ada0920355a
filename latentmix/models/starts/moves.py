"""Split-and-merge moves (Ueda and others, 2000), as partitions from which a new run starts.

A move dissolves one component into the others, and gives it part of the rows of another. For k-means
that is a swap. Every draw is by inverse CDF, so rows of zero weight change nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.models.base.objective import Joint
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.probability import first_minimum, inverse_cdf, one_hot

# No kind of split is best on all data, so moves cycle through them.
_KINDS = _ACROSS, _ANYWHERE, _AROUND, _CORE = range(4)
_POWER_STEPS = 3
# In nats: a row that only one component can explain must not outweigh all others.
_WIDEST_MARGIN = 1e30


class Parent(NamedTuple):
    """The parameters that a start varies."""

    params: Any
    is_known: Any
    """If not, the start is a fresh one. This is the same for a whole batch."""


class _Standing(NamedTuple):
    best: Int[Array, "rows"]
    second: Int[Array, "rows"]
    score: Float[Array, "rows"]
    margin: Float[Array, "rows"]
    """What the row would lose without its best component."""


def split_and_merge(
    key: Array, index: Int[Array, ""], joint: Joint, rows: Rows, coordinates: Array, used: Bool[Array, "k"]
) -> Int[Array, "rows"]:
    """The labels of move number `index`. `coordinates` is the rows as a start sees them."""
    standing = map_blocks(
        lambda block: _standing(joint.scores(block), used), rows, joint.floats_per_row * rows.lanes, axis=-1
    )
    return _split_and_merged(key, index, standing, rows.weights, coordinates, used)


@compiled()
def _split_and_merged(
    key: Array, index: Array, standing: _Standing, weights: Array, coordinates: Array, used: Array
) -> Array:
    k, shares = len(used), weights / weights.sum()
    draws = jax.random.uniform(key, (6,), weights.dtype)
    # The less a component is missed, the likelier it is to go.
    losses = jnp.zeros(k, shares.dtype).at[standing.best].add(shares * standing.margin)
    ranks = (losses[None] < losses[:, None]) & used[None]
    dissolved = inverse_cdf(jnp.where(used, 1 / (1 + ranks.sum(1).astype(shares.dtype)), 0), draws[:1])[0]
    is_orphan = standing.best == dissolved
    labels = jnp.where(is_orphan, standing.second, standing.best)
    scores = standing.score - jnp.where(is_orphan, standing.margin, 0)

    # The worse a row is explained, the likelier its component is to be split. An orphan counts as it was.
    shortfalls = jnp.where(shares > 0, standing.score, -jnp.inf).max() - standing.score
    seed = inverse_cdf(shares * jnp.clip(shortfalls, tiny(shares) ** 0.5, _WIDEST_MARGIN), draws[1:2])[0]
    members = jnp.where(labels == labels[seed], shares, 0)
    kind = index % len(_KINDS)
    leaves = _split(kind, draws[2:], coordinates, scores, members / members.sum(), seed)
    return jnp.where((members > 0) & leaves, dissolved, labels).astype(jnp.int32)


def _standing(scores: Float[Array, "k rows"], used: Bool[Array, "k"]) -> _Standing:
    k, costs = len(scores), -jnp.clip(jnp.nan_to_num(scores, nan=-jnp.inf), -_WIDEST_MARGIN, _WIDEST_MARGIN)
    costs = jnp.where(used[:, None], costs, jnp.inf)
    best, lowest = first_minimum(costs)
    second, next_lowest = first_minimum(jnp.where(one_hot(best, k, bool), jnp.inf, costs))
    return _Standing(best, second, -lowest, jnp.minimum(next_lowest - lowest, _WIDEST_MARGIN))


def _split(
    kind: Array, draws: Array, x: Float[Array, "d rows"], scores: Array, members: Array, seed: Array
) -> Bool[Array, "rows"]:
    """Across the members' long axis, across any line, around the seed, or between core and rim."""
    other, *bounds = inverse_cdf(members, draws[:4])
    centred = x - einsum("dn,n->d", x, members)[:, None]

    def sharpened(_: Array, axis: Array) -> Array:
        longer = einsum("dn,n->d", centred, members * einsum("dn,d->n", centred, axis))
        return jnp.where(kind == _ACROSS, longer / jnp.maximum(jnp.abs(longer).max(), tiny(x)), axis)

    axis = jax.lax.fori_loop(0, _POWER_STEPS, sharpened, x[:, seed] - x[:, other])
    nearness = -((x - x[:, seed][:, None]) ** 2).sum(0)
    values = jnp.select(
        [kind == _AROUND, kind == _CORE], [nearness, scores], einsum("dn,d->n", centred, axis)
    )
    # The middle one of three members' values, so that few splits are lopsided.
    a, b, c = values[jnp.stack(bounds)]
    bound = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))
    return values >= jnp.where(kind == _ACROSS, 0, bound)
