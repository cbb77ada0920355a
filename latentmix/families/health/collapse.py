"""Measure what a component's log-likelihood owes to the floors under its variances."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.numerics.linalg import tiny

# A ridge that is this share of a direction's variance costs 0.003 in log-likelihood per row.
COLLAPSED_SHARE = 0.1
# The floor of a rounded column is wide, so a component has collapsed only if nearly all its rows have the
# same value there.
_TIED_SHARE = 0.9
# If a direction has collapsed in every component, it is scored as if its variance were this share of the
# column's.
_NOMINAL_SHARE = 1e-4
# A column counts as collinear only if its variance given the others is under this share of its own.
_COLLINEAR_SHARE = 0.5


class Widths(NamedTuple):
    """Each component's variance along independent directions, one for each column."""

    means: Float[Array, "k columns"]
    marginals: Float[Array, "k columns"]
    """Each column's own variance."""
    variances: Float[Array, "k columns"]
    """With correlations, that of a column given those before it."""
    ridge_shares: Float[Array, "k columns"]
    """The share of each variance that is only a floor against numerical collapse."""
    rounding_shares: Float[Array, "k columns"]
    """The share that is only the floor of a rounded column."""
    nominal: Float[Array, "k columns"]
    """The least variance for which a direction on a floor is credited."""

    @classmethod
    def of(
        cls,
        means: Array,
        marginals: Array,
        variances: Array,
        ridge_shares: Array,
        rounding_shares: Array,
        columns: Columns,
    ) -> "Widths":
        # At this variance, a Gaussian's entropy is that of a uniform over the smallest spacing of the
        # column's values, so equal rows are credited with a density of one over that spacing.
        certain = columns.resolution**2 / (2 * math.pi * math.e)
        nominal = jnp.maximum(certain, _NOMINAL_SHARE * columns.spread**2)[None]
        shares = (jnp.where(columns.constant[None], 0, part) for part in (ridge_shares, rounding_shares))
        return cls(
            *jnp.broadcast_arrays(means - columns.centre[None], marginals, variances, *shares, nominal)
        )

    @classmethod
    def without_floors(cls, zeros: Float[Array, "k columns"]) -> "Widths":
        return cls(zeros, zeros + 1, zeros + 1, zeros, zeros, zeros + 1)

    @property
    def is_tied(self) -> Bool[Array, "k columns"]:
        """Where a component sits on one value of a rounded column."""
        return self.rounding_shares > _TIED_SHARE

    @property
    def is_collapsed(self) -> Bool[Array, "k columns"]:
        return (self.ridge_shares > COLLAPSED_SHARE) | self.is_tied

    @property
    def is_collinear(self) -> Bool[Array, "k columns"]:
        """Where a column varies, but collapses given the others."""
        return (self.ridge_shares > COLLAPSED_SHARE) & (self.variances < _COLLINEAR_SHARE * self.marginals)

    @property
    def floor_shares(self) -> Float[Array, "k columns"]:
        """Of both floors, and exactly zero where they hardly act."""
        shares = jnp.minimum(self.ridge_shares + self.rounding_shares, 1)
        return jnp.where(shares > COLLAPSED_SHARE, shares, 0)


def floor_gains(widths: Widths, rows: Float[Array, "k"]) -> Float[Array, "k"]:
    """What a row gains by its component's floors, over being as wide there as the other components are.

    A Gaussian row scores -(log(variance) + 1) / 2 in each direction on average. On a floor the variance
    is too small, and the 1 is missing as well, because the rows have no scatter.
    """
    shares = widths.floor_shares
    weights = (rows / rows.sum())[:, None] * (1 - shares)
    open_share = jnp.maximum(weights.sum(0, keepdims=True), tiny(shares))
    # If most rows are in components on the floor, the data itself is narrow. The reference variance is then
    # reduced, so that the few other rows do not set it.
    others = _log_variance(widths, weights / open_share) + jnp.log(jnp.minimum(2 * open_share, 1))
    narrowness = jnp.maximum(others, jnp.log(widths.nominal)) - jnp.log(widths.variances)
    gains = shares * jnp.maximum(narrowness + 1, 0) / 2
    return jnp.where((rows > 0)[:, None] & (shares > 0), gains, 0).sum(1)


def _log_variance(widths: Widths, weights: Float[Array, "k columns"]) -> Float[Array, "1 columns"]:
    """Of a Gaussian with about the entropy of these components' mixture, in each column.

    Their mean variance would fall if one of them were split in two, and so would reward the split.
    Of the two bounds on the entropy, one is tight where they overlap, and one where they lie apart.
    """

    def average(values: Array) -> Array:
        return jnp.where(weights > 0, weights * values, 0).sum(0, keepdims=True)

    overlapping = jnp.log(average(widths.variances + (widths.means - average(widths.means)) ** 2))
    return jnp.minimum(overlapping, average(jnp.log(widths.variances) - 2 * jnp.log(weights)))
