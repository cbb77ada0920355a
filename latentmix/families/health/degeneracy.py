"""Tell components that model the data from those that exploit an unbounded likelihood."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.families.health.collapse import Widths, floor_gains
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import epsilon

_FEWEST_ROWS = 5
# Rows count as lined up by chance if their variance is under this share of the enclosing component's, and
# they number under this many times the rows that a component needs.
_THIN_VARIANCE_RATIO = 1e-3
_CHANCE_ROWS_FACTOR = 3
# Rounding a mean by this many standard deviations costs 0.001 in log-likelihood per row.
_COARSE_SPACING = 0.1
_DUPLICATE_DIVERGENCE = 1e-4
# A looser limit for collapsed components. Among runs with a collapse, the one with fewer duplicates ranks
# first, so nearly identical components must count as duplicates.
_NEAR_DIVERGENCE = 1e-2
# The normal quantiles at 1 - 1e-5 and at 0.95. They bound the whole mass and the core of a component's host,
# which is the other component that best explains its mean.
_WHOLE, _CORE = 4.265, 1.645
_CHOSEN_DIRECTIONS = 4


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

    @classmethod
    def between_diagonals(
        cls, offsets: Float[Array, "k d"], variances: Float[Array, "k d"], of_hosts: Float[Array, "#k d"]
    ) -> "Relation":
        """Between Gaussians with independent columns."""
        return cls.between_gaussians(
            -jnp.log(2 * math.pi * of_hosts).sum(1) / 2,
            (offsets**2 / of_hosts).sum(1),
            (variances / of_hosts).sum(1),
            (of_hosts / variances).sum(1),
            offsets.shape[1],
        )


class InnerFaults(NamedTuple):
    """For components that are mixtures: what is wrong with any of their own."""

    small: Bool[Array, "k"]
    collinear: Bool[Array, "k"]
    spurious: Bool[Array, "k"]
    spurious_gain: Float[Array, "k"]
    collapsed_columns: Bool[Array, "k columns"]

    @classmethod
    def of(cls, found: "Degeneracy", weights: Float[Array, "m"]) -> "InnerFaults":
        """Of one such component."""
        flags = found.small.any(), found.collinear.any(), found.spurious.any()
        return cls(*flags, (weights * found.spurious_gain).sum(), found.collapsed_columns.any(0))

    @classmethod
    def of_columns(cls, parts: list["InnerFaults"], joined: Callable[[Any, int], Array]) -> "InnerFaults":
        """Of components that have these parts on different columns."""
        *flags, gains, columns = zip(*parts, strict=True)
        return cls(*(jnp.stack(own).any(0) for own in flags), sum(gains), joined(columns, 1))  # type: ignore[call-arg]


class Health(NamedTuple):
    """What a family knows of the health of its components."""

    relate: Callable[[Int[Array, "#k"]], Relation]
    """Compare with the given hosts, or all with the same one."""
    dimensions: int
    """In how many directions a component can shrink without bound."""
    rows_needed: Int[Array, "k"] | int
    widths: Widths
    ridge_shares: Float[Array, "k columns"]
    """How much each column takes part in the directions that only a ridge holds open."""
    constant: Bool[Array, "columns"]
    imprecise: Bool[Array, "k columns"]
    is_optional: Bool[Array, "k"] | bool = False
    """Whether a component may hold any number of rows, as one for noise may."""
    within: InnerFaults | None = None

    def faults_within(self) -> InnerFaults:
        zeros = jnp.zeros_like(self.ridge_shares)
        never = zeros[:, 0] > 0
        return self.within or InnerFaults(never, never, never, zeros[:, 0], zeros > 0)

    @classmethod
    def of_bounded(cls, divergence: Callable[[Array], Array], k: int, columns: Columns) -> "Health":
        """For a discrete family: probabilities are at most one, so nothing collapses."""
        zeros = jnp.zeros((k, len(columns.centre)), columns.centre.dtype)

        def relate(hosts: Array) -> Relation:
            divergences = divergence(hosts)
            return Relation(-divergences / 2, divergences)

        return cls(relate, 0, 0, Widths.without_floors(zeros), zeros, zeros[0] > 0, zeros > 0)


class Degeneracy(NamedTuple):
    """What is wrong with each component. The fit's `Diagnostics` explains the fields."""

    small: Bool[Array, "k"]
    collapsed: Bool[Array, "k"]
    collinear: Bool[Array, "k"]
    spurious: Bool[Array, "k"]
    duplicate: Bool[Array, "k"]
    collapsed_columns: Bool[Array, "k columns"]
    constant_columns: Bool[Array, "columns"]
    imprecise_columns: Bool[Array, "columns"]
    spurious_gain: Float[Array, "k"]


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
    is_floored, merged = (variances < 1.1 * floors) | columns.constant[None], columns.merged[None]
    return jnp.where(is_floored, merged, is_coarse(values, variances))


def judge(health: Health, rows: Float[Array, "k"]) -> Degeneracy:
    """Judge each component by itself, and against its host: the other that best explains its mean."""
    k, d, present = len(rows), health.dimensions, rows > 0
    needed = jnp.maximum(health.rows_needed, _FEWEST_ROWS).astype(rows.dtype)
    is_judged, within = present & ~jnp.asarray(health.is_optional), health.faults_within()
    small = is_judged & (rows < needed)

    is_flat = present[:, None] & health.widths.is_collapsed
    flat_directions, collapsed = is_flat.sum(1), is_flat.any(1)
    involved = jnp.where(health.constant[None], 0, jnp.minimum(health.ridge_shares, 1))
    involved = jnp.where(health.widths.is_tied, 1, involved)
    collapsed_columns = collapsed[:, None] & (involved > 0.05 * involved.max(1, keepdims=True))

    affinity = jax.vmap(lambda host: health.relate(host[None]).affinity)
    affinities = map_blocks(affinity, jnp.arange(k), 4 * involved.size)
    scores = jnp.where(jnp.eye(k, dtype=bool), -jnp.inf, affinities + jnp.log(rows)[:, None])
    host = scores.argmax(0)
    has_host = is_judged & jnp.isfinite(scores.max(0))
    _, divergence, distance, width, thinness, peak = health.relate(host)
    reach = jnp.where(small, _chi_square(d, _WHOLE), _subset_reach(d, rows, _WHOLE))
    # Outliers on opposite sides of a host have their mean inside it, but not their spread.
    inside = has_host & (distance < reach) & (width < 10 * _chi_square(d, _WHOLE))
    are_few = rows < _CHANCE_ROWS_FACTOR * needed
    by_chance = (thinness > d / _THIN_VARIANCE_RATIO) & are_few
    # A collapse that the host shares, as with collinear columns, belongs to the data.
    flatter = flat_directions > flat_directions[host]
    # Many equal rows in a host's tail are a class of their own, such as the zeros of a positive column.
    is_spike = flatter & (are_few | (distance < _subset_reach(d, rows, _CORE)))
    # With so few rows, a peak density above that of the enclosing component is put down to chance.
    excess = jnp.maximum(health.relate(jnp.arange(k)).peak - peak, 0)
    by_luck = jnp.where(has_host & (small & by_chance | are_few & flatter), excess, 0).astype(rows.dtype)
    return Degeneracy(
        small=small | within.small,
        collapsed=collapsed | within.collapsed_columns.any(1),
        collinear=present & ~small & health.widths.is_collinear.any(1) | within.collinear,
        spurious=inside & (small | by_chance | is_spike) | within.spurious,
        duplicate=has_host & (divergence < jnp.where(collapsed, _NEAR_DIVERGENCE, _DUPLICATE_DIVERGENCE)),
        collapsed_columns=collapsed_columns | within.collapsed_columns,
        constant_columns=health.constant,
        imprecise_columns=(present[:, None] & health.imprecise).any(0),
        spurious_gain=jnp.maximum(floor_gains(health.widths, rows), by_luck) + within.spurious_gain,
    )


def _subset_reach(d: int, rows: Float[Array, "k"], normal_quantile: float) -> Float[Array, "k"]:
    """The squared distance from a Gaussian's mean within which the mean of some of its rows stays.

    Rows can be chosen to agree in a few directions. In the others they average out, so in many columns their
    mean is far nearer than a single row is.
    """
    of_one_row = _chi_square(d, normal_quantile)
    of_chosen = _chi_square(_CHOSEN_DIRECTIONS, normal_quantile)
    return jnp.minimum(of_one_row, (of_chosen**0.5 + jnp.sqrt(of_one_row / jnp.maximum(rows, 1))) ** 2)


def _chi_square(d: int, normal_quantile: float) -> float:
    """A quantile of a Gaussian row's squared distance, from that of a normal (Wilson and Hilferty)."""
    variance = 2 / (9 * max(d, 1))
    return d * (1 - variance + normal_quantile * variance**0.5) ** 3
