"""Find groups of rows that wide gaps keep apart, and the covariance within them, without knowing k.

A default prior that is scaled to the whole table would widen every component by a share of those gaps.
A sample only tells the groups apart. Their moments come from all the rows, so that clear groups give the
same prior however the rows are ordered, weighted or held.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.families.gaussian.default_scale import Scale, Scatter, scale_of
from latentmix.families.gaussian.spectra import Code
from latentmix.numerics import linalg
from latentmix.numerics.batching import any_lane, zeros_like_result
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.probability import first_minimum, one_hot, safe_counts

# The sample's graph takes rows**2 * columns operations, so wide data gets the fewest rows.
_FEWEST_ROWS, _MOST_ROWS, _GRAPH_OPERATIONS = 512, 2048, 2**27
_ROWS_PER_GROUP = 8
# Rows are compared with this many centres at a time, so that unused ones cost nothing.
_CENTRES_AT_ONCE = 16
# A point is linked to this many nearest neighbours. A link is dropped if it is over this many times as long
# as the distance from that neighbour to its own third nearest.
_NEIGHBOURS, _REACH = 5, 8
# A column's local scale is from the distance between values this many places apart in order.
_SPACING = 8
# A row this many local scales from the centre of its group is an outlier.
_FARTHEST = 50


class Groups(NamedTuple):
    centres: Float[Array, "groups d"]
    is_used: Bool[Array, "groups"]
    """Whether a group has enough distinct points to show a width."""
    within: Scale
    """It is scaled to the narrow groups, to which a prior does most harm."""


def separated_groups(rows: Data, columns: Columns, code: Code, flat_share: float) -> Groups:
    """With fewer than two groups in use, the other fields mean nothing."""
    sample, frozen = jax.lax.stop_gradient((rows.outline, columns))
    centres, sizes, scales = _sampled_groups(sample, frozen)
    is_used = sizes > _NEIGHBOURS

    def measured() -> Groups:
        return _measured(rows, frozen, centres, sizes, scales, code, flat_share)

    if rows.is_streamed:
        return measured()
    return jax.lax.cond(any_lane(is_used.sum() > 1), measured, lambda: zeros_like_result(measured))


@compiled()
def _sampled_groups(rows: Rows, columns: Columns) -> tuple[Array, Int[Array, "groups"], Float[Array, "d"]]:
    """The centres and sizes of the components of a neighbour graph on complete rows, and its units."""
    weights = jnp.where(rows.missing.any(0), 0, rows.weights)
    x, counts = rows.filled(columns.centre[:, None]), weights > 0
    size = min(max(math.isqrt(_GRAPH_OPERATIONS // len(x)), _FEWEST_ROWS), _MOST_ROWS)
    if len(weights) > size:
        drawn = representatives(weights, size)
        x, counts = x[:, drawn], counts[drawn]
    order = jnp.arange(len(counts), dtype=jnp.int32)
    # Repeated rows count once, or each would be a group.
    is_same = _squared_distances(*[(x - columns.centre[:, None]) / columns.spread[:, None]] * 2) == 0
    counts &= ~(is_same & counts[None] & (order[None] < order[:, None])).any(1)
    scales = _local_scales(x, counts, columns)
    z = (x - columns.centre[:, None]) / scales[:, None]
    labels = _components(
        jnp.where(counts[:, None] & counts[None] & ~is_same, _squared_distances(z, z), jnp.inf)
    )

    members = (labels[None] == order[:, None]) & counts[None]
    most_groups = max(len(order), _FEWEST_ROWS) // _ROWS_PER_GROUP
    sizes, largest = jax.lax.top_k(members.sum(1, dtype=jnp.int32), min(most_groups, len(order)))
    shares = members[largest].astype(x.dtype) / jnp.maximum(sizes, 1).astype(x.dtype)[:, None]
    return columns.centre[None] + scales[None] * linalg.einsum("gn,dn->gd", shares, z), sizes, scales


def _local_scales(x: Float[Array, "d n"], counts: Bool[Array, "n"], columns: Columns) -> Float[Array, "d"]:
    """About the spread that each column would have without its gaps, so that those stand out among many."""
    n, ordered = counts.sum(dtype=jnp.int32), jnp.sort(jnp.where(counts[None], x, jnp.inf), axis=1)
    places = min(_SPACING, len(counts) - 1)
    spacings = ordered[:, places:] - ordered[:, : len(counts) - places]
    spacings = jnp.sort(jnp.where(jnp.isfinite(spacings), spacings, jnp.inf), axis=1)
    # The median spacing of n normal values is about 3 / n.
    scales = spacings[:, jnp.maximum(n - places, 0) // 2] * n.astype(x.dtype) / (3 * max(places, 1))
    return jnp.where((scales > 1e-6 * columns.spread) & (scales < columns.spread), scales, columns.spread)


def _squared_distances(a: Float[Array, "d m"], b: Float[Array, "d n"]) -> Float[Array, "m n"]:
    """By subtraction, as a product would lose a group's width beside the gaps."""
    return map_blocks(lambda own: ((own[:, :, None] - b[None]) ** 2).sum(1), a.T, 8 * b.size)


def _components(squares: Float[Array, "n n"]) -> Int[Array, "n"]:
    """For each point, the lowest one that its links lead to."""
    order = jnp.arange(len(squares), dtype=jnp.int32)

    def nearest(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        index, lowest = first_minimum(left)
        return jnp.where(order[:, None] == index[None], jnp.inf, left), (index.astype(jnp.int32), lowest)

    neighbours, lengths = jax.lax.scan(nearest, squares, length=_NEIGHBOURS)[1]
    is_linked = jnp.isfinite(lengths) & (lengths <= _REACH**2 * lengths[2][neighbours])
    labels = _lowest_reached(jnp.where(is_linked, neighbours, order[None]), order)
    # If the points lie along a line, so few neighbours leave the graph broken at chance gaps. Such gaps are
    # bridged below.
    others, gaps = first_minimum(jnp.where(labels[:, None] == labels[None], jnp.inf, squares))
    # The growth of distance with a neighbour's rank reflects the dimension. It is used to widen the radius
    # until it would hold about three times as many points.
    has_all = jnp.isfinite(lengths[-1])
    growth = jnp.where(has_all, jnp.log(lengths[-1] / lengths[1]), 0).sum() / jnp.maximum(
        has_all.sum(), 1
    ).astype(gaps.dtype)
    is_chance = jnp.isfinite(gaps) & (gaps <= jnp.exp(growth) * jnp.minimum(lengths[-1], lengths[-1][others]))
    bridges = jnp.where(is_chance, others.astype(jnp.int32), order)
    return _lowest_reached(jnp.stack([labels, bridges]), labels)


def _lowest_reached(links: Int[Array, "m n"], labels: Int[Array, "n"]) -> Int[Array, "n"]:
    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, old = state
        new = jnp.minimum(old, old[links].min(0))
        new = new.at[links].min(jnp.broadcast_to(new[None], links.shape))
        return (new != old).any(), new[new]

    return jax.lax.while_loop(lambda state: state[0], spread, (jnp.array(True), labels))[1]


def _nearest(x: Float[Array, "d n"], units: Array, centres: Array, n_centres: Array) -> Int[Array, "n"]:
    """Among the first `n_centres` centres, when each cell's distance is multiplied by its unit."""

    def nearer(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        index = jnp.minimum(turn * _CENTRES_AT_ONCE + jnp.arange(_CENTRES_AT_ONCE, dtype=jnp.int32), last)
        place, lowest = first_minimum((((x[None] - centres[index][:, :, None]) * units[None]) ** 2).sum(1))
        return jnp.where(lowest < best[1], index[place], best[0]), jnp.minimum(lowest, best[1])

    last = jnp.maximum(n_centres - 1, 0)
    none = jnp.zeros(x.shape[1], jnp.int32), jnp.full_like(x[0], jnp.inf)
    return jax.lax.fori_loop(jnp.int32(0), last // _CENTRES_AT_ONCE + 1, nearer, none)[0]


def _measured(
    rows: Data, columns: Columns, centres: Array, sizes: Array, scales: Array, code: Code, flat_share: float
) -> Groups:
    """Each row goes to the nearest centre, and is measured from there so that nothing cancels."""
    (n_groups, d), is_used, is_dense = centres.shape, sizes > _NEIGHBOURS, code.orientation != "I"

    def on_block(block: Rows) -> tuple[Array, ...]:
        x, seen = jax.lax.stop_gradient(block.filled()), block.observed
        labels = _nearest(x, seen / scales[:, None], centres, (sizes > 0).sum(dtype=jnp.int32))
        z = seen * (block.filled() - centres[labels].T) / scales[:, None]
        weights = jnp.where(is_used[labels] & (jnp.abs(z) < _FARTHEST).all(0), block.weights, 0)
        members, weighted = one_hot(labels, n_groups, z.dtype) * weights[None], z * weights[None]
        products = linalg.einsum("dn,en->de", weighted, z) if is_dense else linalg.inner(weighted, z, 1)
        return *(linalg.einsum("gn,dn->gd", members, cells) for cells in (seen, z, z * z)), products

    floats_per_row = _CENTRES_AT_ONCE * d + 2 * n_groups
    counts, sums, squares, products = rows.sum(on_block, per_lane=0, shared=floats_per_row)
    shifts = sums / safe_counts(counts)
    # No group is narrower than a column's rounding, so the two values of a binary column do not form two
    # groups.
    half_steps = jnp.where(columns.constant, 0, jnp.minimum(columns.resolution / 2, columns.spread))
    rounding = (half_steps / scales) ** 2
    own = (squares - sums * shifts) / safe_counts(counts) + rounding[None]
    pooled = (counts * own).sum(0) / safe_counts(counts.sum(0))
    widths = jnp.where(columns.constant[None], 0, own / safe_counts(pooled)[None]).sum(1)
    widths = widths / jnp.maximum((~columns.constant).sum(), 1).astype(widths.dtype)
    weights = jnp.where(widths > linalg.epsilon(widths), counts.sum(1), 0)
    narrowing = weights.sum() / safe_counts((weights / jnp.where(weights > 0, widths, 1)).sum())

    variances, weight, exact = narrowing * pooled * scales**2, counts.sum(0).min(), None
    if is_dense:
        scatter = products - linalg.gram((safe_sqrt(counts) * shifts).T[None])[0]
        exact = Scatter(narrowing * scatter / safe_counts(weight) * jnp.outer(scales, scales), weight)
        products = scatter + jnp.diag(counts.sum(0) * rounding)
    within = scale_of(variances, products, weight, exact, columns, code, flat_share)
    return Groups(centres + scales[None] * shifts, is_used, within)
