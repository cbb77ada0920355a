"""The health of components that have a centre, and one concentration for all directions."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, Relation
from latentmix.numerics.linalg import epsilon

# If every component has collapsed onto a single point, each is scored as if its rows had this squared
# distance from that point.
_NOMINAL_VARIANCE = 1e-4


def highest_concentration(like: Array, dimensions: int) -> float:
    """For values of about one. Any tighter, and their rounding would show."""
    return dimensions / (100 * epsilon(like)) ** 2


def isotropic_health(
    centres: Float[Array, "k d"],
    precisions: Float[Array, "k"],
    floor_shares: Float[Array, "k"],
    dimensions: int,
    n_columns: int,
    squared_distances: Callable[[Array], Float[Array, "k"]] | None = None,
) -> Health:
    """As spherical Gaussians in so many `dimensions`. Distances from hosts are by default between centres."""

    def relate(hosts: Array) -> Relation:
        squares = squared_distances(hosts) if squared_distances else ((centres - centres[hosts]) ** 2).sum(1)
        ratio, log_normalisers = precisions[hosts] / precisions, dimensions / 2 * jnp.log(precisions[hosts])
        distance = precisions[hosts] * squares
        return Relation.between_gaussians(
            log_normalisers, distance, dimensions * ratio, dimensions / ratio, dimensions
        )

    shares, variances = (jnp.tile(own[:, None], (1, n_columns)) for own in (floor_shares, 1 / precisions))
    zeros = jnp.zeros_like(shares)
    # Only so many columns stand for directions to collapse in.
    counted = shares.at[:, : n_columns - dimensions].set(0)
    widths = Widths(centres, variances, variances, counted, zeros, zeros + _NOMINAL_VARIANCE / n_columns)
    return Health(relate, dimensions, 2, widths, shares, zeros[0] > 0, zeros > 0)
