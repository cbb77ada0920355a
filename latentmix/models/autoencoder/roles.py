"""Which rows train the networks, which judge an epoch, and which are too far out for either."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows, row_weight
from latentmix.models.autoencoder.bounds import hashes
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import safe_counts

_HELD_SHARE, _MOST_HELD = 0.15, 2000
# The weight of the held-out rows in judging an epoch. At one, the luck of a few rows would choose.
_HELD_WEIGHT = 0.8
# Discrete rows that mostly repeat will recur in new data, so none is held out.
_LEAST_UNREPEATED = 0.25

# The limits that are tried, in robust standard deviations.
_LADDER = tuple(2.0**power for power in range(2, 15))
_MOST_FAR_SHARE, _FEWEST_NEAR = 0.05, 20
# Far cells are this many times as far as the others, and add this much to their sum of squares.
_FAR, _HARMFUL = 10.0, 0.25
# Far cells are kept as a cluster that the networks can learn if they are many, lie within this distance, and
# have more than this variance. A repeated code for missing values has less.
_FARTHEST_CLUSTER, _TIED_VARIANCE = 100.0, 0.02


class Roles(NamedTuple):
    """A row's role follows from its values, so it is the same in every batch and on every device."""

    limits: Float[Array, "d"]
    """A cell that is farther from its column's centre makes its row an outlier."""
    cut: Float[Array, ""]
    """A row whose lot is lower is held out."""
    held_share: Float[Array, ""]
    """Of the weight."""

    @classmethod
    def of(cls, rows: Data, columns: Columns, is_discrete: bool) -> "Roles":
        zero = jnp.zeros_like(columns.centre[0])
        roles = cls(_limits(rows, columns), zero, zero)
        rows = rows.mapped(lambda part: roles.without_outliers(part, columns))
        roles = roles._replace(cut=_cut(rows, is_discrete))
        held, total = rows.total(lambda part: (inner(part.weights, roles.held(part), 0), part.weights.sum()))
        return roles._replace(held_share=held / total)

    def is_far(self, rows: Rows, columns: Columns) -> Bool[Array, "d rows"]:
        return jnp.abs(rows.x - columns.centre[:, None]) > self.limits[:, None]

    def without_outliers(self, rows: Rows, columns: Columns) -> Rows:
        is_outlier = self.is_far(rows, columns).any(0)
        x = jnp.where(is_outlier[None], columns.centre[:, None], rows.x)
        return rows._replace(x=x, weights=jnp.where(is_outlier, 0, rows.weights))

    def for_training(self, rows: Rows) -> Rows:
        return rows._replace(weights=rows.weights * (1 - self.held(rows)))

    def for_judging(self, rows: Rows) -> Rows:
        """With the same total weight, most of it on the held-out rows."""
        held, say = self.held(rows), jnp.where(self.held_share > 0, _HELD_WEIGHT, 0).astype(rows.x.dtype)
        factors = held * say / safe_counts(self.held_share) + (1 - held) * (1 - say) / (1 - self.held_share)
        return rows._replace(weights=rows.weights * factors)

    def held(self, rows: Rows) -> Float[Array, "rows"]:
        return (_hashed_draws(rows) < self.cut).astype(rows.x.dtype)


def _hashed_draws(rows: Rows) -> Float[Array, "rows"]:
    """Uniform from zero to one, and equal for equal rows."""
    return (hashes(rows.filled().T) >> jnp.uint32(8)).astype(rows.x.dtype) * 2.0**-24


def _cut(rows: Data, is_discrete: bool) -> Float[Array, ""]:
    sums, sample = rows.total(Rows.weight_sums), rows.outline
    draws = jnp.sort(jnp.where(sample.weights > 0, _hashed_draws(sample), 1))
    n_sampled = (draws < 1).sum().astype(draws.dtype)
    cut = draws[(jnp.minimum(_HELD_SHARE, _MOST_HELD / sums[1]) * n_sampled).astype(jnp.int32)]
    if not is_discrete:
        return cut
    n_alone = ((draws != jnp.roll(draws, 1)) & (draws != jnp.roll(draws, -1))).sum().astype(draws.dtype)
    mean_count = sums[0] / (row_weight(*sums) * sums[1])
    return jnp.where(n_alone > _LEAST_UNREPEATED * n_sampled * mean_count, cut, 0)


def _limits(rows: Data, columns: Columns) -> Float[Array, "d"]:
    """The nearest gap beyond which a few cells would swamp their column's variance, if there is one."""
    ladder = jnp.array([0, *_LADDER], columns.centre.dtype)

    def on_block(block: Rows) -> tuple[Array, ...]:
        distances = jnp.abs(block.filled(columns.centre[:, None]) - columns.centre[:, None])
        distances, weights = distances / columns.spread[:, None], block.weights[None]

        def beyond(limit: Array) -> tuple[Array, ...]:
            is_far = distances > limit
            count = jnp.where(is_far & (weights > 0), jnp.ones_like(distances), 0).sum(1)
            moments = [inner(jnp.where(is_far, distances**power, 0), weights, 1) for power in range(3)]
            return count, inner(jnp.where(is_far, 0, distances**2), weights, 1), *moments

        return jax.lax.map(beyond, ladder)

    counts, *sums = rows.sum(on_block, per_lane=0, shared=6 * len(columns.centre))
    n_rows = rows.total(Rows.weight_sums)[1]
    varying, counts, further = counts[:1], counts[1:-1], counts[2:]
    near, far_weight, far_distances, far_squares = (of_limits[1:-1] for of_limits in sums)
    ratios = far_squares / safe_counts(near)
    is_gap = (counts > 0) & (counts == further) & (counts <= jnp.maximum(_MOST_FAR_SHARE * n_rows, 1))
    is_gap &= (ratios > jnp.maximum(_HARMFUL, _FAR**2 * counts / n_rows)) & (varying - counts >= _FEWEST_NEAR)
    distance = far_distances / safe_counts(far_weight)
    variance = far_squares / safe_counts(far_weight) - distance**2
    is_gap &= ~((counts >= _FEWEST_NEAR) & (distance < _FARTHEST_CLUSTER) & (variance > _TIED_VARIANCE))
    limits = jnp.where(is_gap, 1.5 * ladder[1:-1, None] * columns.spread[None], jnp.finfo(near.dtype).max)
    return limits.min(0)
