"""Tell Gaussian components that model the data from those that exploit the unbounded likelihood."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.families.base import Degeneracy
from latentmix.families.gaussian.structure import Factored, Structure
from latentmix.numerics.batching import take
from latentmix.numerics.linalg import epsilon

_FEWEST_ROWS = 5
# A ridge that is this share of a direction's variance costs 0.003 in log-likelihood per row.
_COLLAPSED_SHARE = 0.1
# Rows that line up by chance are this much thinner than their surroundings, and are never many.
_THIN_VARIANCE_RATIO = 1e-3
_CHANCE_ROWS_FACTOR = 3
# Rounding a mean by this many standard deviations costs 0.001 in log-likelihood per row.
_COARSE_SPACING = 0.1
_DUPLICATE_DIVERGENCE = 1e-4


def judge(
    structure: Structure,
    params: Factored,
    columns: Columns,
    rows: Float[Array, "k"],
    ridges: Float[Array, "#k d"],
    cross_log_prob: Float[Array, "k k"],
) -> Degeneracy:
    """Judge each component by itself, and against its host: the other that best explains its mean.

    `ridges` is the most that regularisation adds to each variance, and `cross_log_prob[j, i]` is
    component j's log-density at the mean of component i.
    """
    k, d = params.means.shape
    present = rows > 0
    needed = max(structure.rows_needed(d), _FEWEST_ROWS)
    small = present & (rows < needed)

    # Summed over columns, this counts the directions that only the ridge holds open.
    ridge_shares = jnp.broadcast_to(jnp.minimum(ridges * structure.precisions(params.whiteners), 1), (k, d))
    ridge_shares = jnp.where(present[:, None] & ~columns.constant[None], ridge_shares, 0)
    flat_directions = ridge_shares.sum(1)
    collapsed = flat_directions > _COLLAPSED_SHARE
    collapsed_columns = collapsed[:, None] & (ridge_shares > 0.05 * ridge_shares.max(1, keepdims=True))

    scores = jnp.where(jnp.eye(k, dtype=bool), -jnp.inf, cross_log_prob + jnp.log(rows)[:, None])
    host = scores.argmax(0)
    has_host = present & jnp.isfinite(scores.max(0))
    distance, width, thinness = _against_hosts(structure, params, host)
    # Outliers on opposite sides of a host have their mean inside it, but not their spread.
    inside = has_host & (distance < _chi_square_bound(d)) & (width < 10 * _chi_square_bound(d))
    by_chance = (thinness > d / _THIN_VARIANCE_RATIO) & (rows < _CHANCE_ROWS_FACTOR * needed)
    # A collapse that the host shares, as with collinear columns, belongs to the data.
    flatter = flat_directions > flat_directions[host] + 0.5
    spurious = inside & (small | by_chance | flatter)
    duplicate = has_host & (distance + (width + thinness - 2 * d) / 2 < _DUPLICATE_DIVERGENCE)

    variances = structure.variances(params.factors)
    coarse = epsilon(variances) * jnp.abs(params.means) > _COARSE_SPACING * jnp.sqrt(variances)
    # A component on one value has no detail to lose, unless the cast has already taken it.
    has_detail = (variances > 1.1 * ridges) & ~columns.constant[None] | columns.merged[None]
    imprecise = (present[:, None] & coarse & has_detail).any(0)
    return Degeneracy(small, collapsed, spurious, duplicate, collapsed_columns, columns.constant, imprecise)


def _against_hosts(structure: Structure, params: Factored, host: Array) -> tuple[Array, Array, Array]:
    """In the host's metric, the squared distance and total variance; then the host's in one's own."""
    k = len(host)
    own = params.factors, params.whiteners
    factors, whiteners = own if len(params.factors) == 1 else take(own, host)

    def squared_norms(array: Array) -> Array:
        return jnp.broadcast_to((array**2).reshape(len(array), -1).sum(1), (k,))

    return (
        squared_norms(structure.apply(whiteners, (params.means - params.means[host])[:, :, None])),
        squared_norms(structure.compose(whiteners, params.factors)),
        squared_norms(structure.compose(params.whiteners, factors)),
    )


def _chi_square_bound(d: int) -> float:
    """The squared distance that one Gaussian row in 100,000 exceeds (Wilson and Hilferty)."""
    variance = 2 / (9 * d)
    return d * (1 - variance + 4.265 * variance**0.5) ** 3
