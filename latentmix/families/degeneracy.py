"""Tell components that model the data from those that exploit an unbounded likelihood."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import epsilon

_FEWEST_ROWS = 5
# A ridge that is this share of a direction's variance costs 0.003 in log-likelihood per row.
COLLAPSED_SHARE = 0.1
# Rows that line up by chance are this much thinner than their surroundings, and are never many.
_THIN_VARIANCE_RATIO = 1e-3
_CHANCE_ROWS_FACTOR = 3
# Rounding a mean by this many standard deviations costs 0.001 in log-likelihood per row.
_COARSE_SPACING = 0.1
_DUPLICATE_DIVERGENCE = 1e-4


class Relation(NamedTuple):
    """Each component against a host. Every field adds up over independent columns."""

    affinity: Float[Array, "k"]
    """Higher for a host that better explains the component."""
    divergence: Float[Array, "k"]
    """The symmetric Kullback-Leibler divergence, to second order."""
    distance: Float[Array, "k"] | float = 0.0
    width: Float[Array, "k"] | float = 0.0
    """In the host's metric, the squared distance and the total variance of the continuous columns."""
    thinness: Float[Array, "k"] | float = 0.0
    """The host's total variance in the component's metric."""
    peak: Float[Array, "#k"] | float = 0.0
    """The host's highest log-density in the continuous columns."""

    @classmethod
    def between_gaussians(
        cls, log_normalisers: Array, distance: Array, width: Array, thinness: Array, dimensions: int
    ) -> "Relation":
        divergence = distance + (width + thinness - 2 * dimensions) / 2
        return cls(log_normalisers - distance / 2, divergence, distance, width, thinness, log_normalisers)


class Portrait(NamedTuple):
    """What a family knows of the health of its components."""

    relate: Callable[[Int[Array, "#k"]], Relation]
    """Compare with the given hosts, or all with the same one."""
    dimensions: int
    """In how many directions a component can shrink without bound."""
    rows_needed: int
    ridge_shares: Float[Array, "k columns"]
    """Summed over columns, this counts the directions that only a floor holds open."""
    constant: Bool[Array, "columns"]
    imprecise: Bool[Array, "k columns"]

    @classmethod
    def of_bounded(cls, divergence: Callable[[Array], Array], k: int, columns: Columns) -> "Portrait":
        """For a discrete family: probabilities are at most one, so nothing collapses."""
        zeros = jnp.zeros((k, len(columns.centre)), columns.centre.dtype)

        def relate(hosts: Array) -> Relation:
            divergences = divergence(hosts)
            return Relation(-divergences / 2, divergences)

        return cls(relate, 0, 0, zeros, zeros[0] > 0, zeros > 0)


class Degeneracy(NamedTuple):
    """What is wrong with each component. The fit's `Diagnostics` explains the fields."""

    small: Bool[Array, "k"]
    collapsed: Bool[Array, "k"]
    spurious: Bool[Array, "k"]
    duplicate: Bool[Array, "k"]
    collapsed_columns: Bool[Array, "k columns"]
    constant_columns: Bool[Array, "columns"]
    imprecise_columns: Bool[Array, "columns"]
    windfall: Float[Array, "k"]
    """What each row of a tiny component gains by being far thinner than its host: so few cannot earn it."""

    def flags(self) -> dict[str, Array]:
        """The fields that go into `Diagnostics`."""
        return {name: value for name, value in self._asdict().items() if name != "windfall"}


def is_coarse(values: Array, variances: Array) -> Array:
    """Whether floats near these values are too far apart for components of these variances."""
    return epsilon(values) * jnp.abs(values) > _COARSE_SPACING * jnp.sqrt(variances)


def loses_detail(
    values: Float[Array, "k d"],
    variances: Float[Array, "#k d"],
    floors: Float[Array, "#k d"],
    columns: Columns,
) -> Bool[Array, "k d"]:
    """Where floats are coarse. A component on one value has no detail to lose, unless the cast took it."""
    has_detail = (variances > 1.1 * floors) & ~columns.constant[None] | columns.merged[None]
    return is_coarse(values, variances) & has_detail


def judge(portrait: Portrait, rows: Float[Array, "k"]) -> Degeneracy:
    """Judge each component by itself, and against its host: the other that best explains its mean."""
    k, d, present = len(rows), portrait.dimensions, rows > 0
    needed = max(portrait.rows_needed, _FEWEST_ROWS)
    small = present & (rows < needed)

    ridge_shares = jnp.where(
        present[:, None] & ~portrait.constant[None], jnp.minimum(portrait.ridge_shares, 1), 0
    )
    flat_directions = ridge_shares.sum(1)
    collapsed = flat_directions > COLLAPSED_SHARE
    collapsed_columns = collapsed[:, None] & (ridge_shares > 0.05 * ridge_shares.max(1, keepdims=True))

    affinity = jax.vmap(lambda host: portrait.relate(host[None]).affinity)
    affinities = map_blocks(affinity, jnp.arange(k), 4 * ridge_shares.size)
    scores = jnp.where(jnp.eye(k, dtype=bool), -jnp.inf, affinities + jnp.log(rows)[:, None])
    host = scores.argmax(0)
    has_host = present & jnp.isfinite(scores.max(0))
    _, divergence, distance, width, thinness, peak = portrait.relate(host)
    # Outliers on opposite sides of a host have their mean inside it, but not their spread.
    inside = has_host & (distance < _chi_square_bound(d)) & (width < 10 * _chi_square_bound(d))
    are_few = rows < _CHANCE_ROWS_FACTOR * needed
    by_chance = (thinness > d / _THIN_VARIANCE_RATIO) & are_few
    # A collapse that the host shares, as with collinear columns, belongs to the data.
    flatter = flat_directions > flat_directions[host] + 0.5
    excess = jnp.maximum(portrait.relate(jnp.arange(k)).peak - peak, 0)
    return Degeneracy(
        small=small,
        collapsed=collapsed,
        spurious=inside & (small | by_chance | flatter),
        duplicate=has_host & (divergence < _DUPLICATE_DIVERGENCE),
        collapsed_columns=collapsed_columns,
        constant_columns=portrait.constant,
        imprecise_columns=(present[:, None] & portrait.imprecise).any(0),
        windfall=jnp.where(has_host & (small & by_chance | are_few & flatter), excess, 0).astype(rows.dtype),
    )


def _chi_square_bound(d: int) -> float:
    """The squared distance that one Gaussian row in 100,000 exceeds (Wilson and Hilferty)."""
    variance = 2 / (9 * max(d, 1))
    return d * (1 - variance + 4.265 * variance**0.5) ** 3
