"""The default scale of a Gaussian's prior, from the covariance of the data.

The data is *flat* in a direction along which it does not vary: a constant column, or a combination of
collinear ones. A prior's variance there shrinks with a component's rows, which would reward merging.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.gaussian.spectra import Code
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import safe_counts

FLAT_SHARE = 0.01
"""A variational prior's share of its columns' variance in a flat direction, which suits the fast kernel."""

# A correlation matrix has lost an eigenvalue that is under this many epsilons, plus this many of its largest.
_LOST_EPSILONS, _LOST_PER_LARGEST = 64, 4
# With fewer rows than this for each column, columns can be collinear by chance.
_ROWS_PER_COLUMN = 2


class Flat(NamedTuple):
    root: Array
    """(d, d), or (d,) deviations: of the part of the scale that lies in the flat directions."""
    n_directions: Float[Array, ""]
    """It is at most d - 1."""


class Scale(NamedTuple):
    value: Array
    """(d, d), (d,) variances, or one variance."""
    flat: Flat


class Scatter(NamedTuple):
    """Of the rows without a missing cell, which alone show exactly whether columns are collinear."""

    covariance: Float[Array, "d d"]
    weight: Float[Array, ""]


def default_scale(rows: Data, columns: Columns, code: Code, k: int, flat_share: float = 0) -> Scale:
    """The covariance over k ** (2 / d) (Fraley and Raftery, 2007), where d leaves out flat directions."""
    is_dense, means = code.orientation != "I", rows.means()

    def on_block(block: Rows) -> tuple[Array, Array, tuple[Array, ...]]:
        z = (block.filled(means[:, None]) - means[:, None]) / columns.spread[:, None]
        weighted, counts = z * block.weights[None], inner(block.observed, block.weights[None], 1)
        products = einsum("dn,en->de", weighted, z) if is_dense else inner(weighted, z, 1)
        if not (is_dense and block.gaps):
            return products, counts, ()
        weights = jnp.where(block.missing.any(0), 0, block.weights)
        weighted = z * weights[None]
        return products, counts, (einsum("dn,en->de", weighted, z), weighted.sum(1), weights.sum())

    products, counts, of_complete = rows.sum(on_block, per_lane=0, shared=3 * len(means))
    divisors = jnp.maximum(counts - 1, counts / 2)
    variances = (jnp.diagonal(products) if is_dense else products) / divisors * columns.spread**2
    complete = None
    if of_complete:
        squares, sums, weight = of_complete
        centred = (squares - jnp.outer(sums, sums) / safe_counts(weight)) / safe_counts(weight)
        complete = Scatter(centred * jnp.outer(columns.spread, columns.spread), weight)
    value, flat = scale_of(variances, products, counts.min(), complete, columns, code, flat_share)
    narrowing = jnp.asarray(k, means.dtype) ** (2 / (len(means) - flat.n_directions))
    return Scale(value / narrowing, flat._replace(root=flat.root / jnp.sqrt(narrowing)))


def scale_of(
    variances: Float[Array, "d"],
    products: Array,
    weight: Float[Array, ""],
    complete: Scatter | None,
    columns: Columns,
    code: Code,
    flat_share: float,
) -> Scale:
    """A covariance with the correlations of `products`. Missing cells shrink those, and nothing else.

    A flat direction gets `flat_share` of its columns' variance, or at least what rounding would not lose.
    """
    constant, d, dtype = columns.constant, len(variances), variances.dtype
    variances = jnp.where(constant, columns.spread**2, variances)
    deviations, share = jnp.sqrt(variances), max(flat_share, _LOST_EPSILONS * epsilon(variances))
    n_flat = constant.sum().astype(dtype)
    if code.orientation == "I" and code.shape == "I":
        pooled = jnp.where(constant & ~constant.all(), 0, variances).mean()
        return Scale(pooled, Flat(jnp.zeros_like(variances), jnp.zeros_like(n_flat)))
    if code.orientation == "I":
        flat = Flat(jnp.where(constant, share**0.5 * deviations, 0), jnp.minimum(n_flat, d - 1))
        return Scale(jnp.where(constant, share, 1) * variances, flat)

    identity, varying = jnp.eye(d, dtype=dtype), ~constant[:, None] & ~constant[None]
    norms = jnp.sqrt(jnp.where(constant, 1, jnp.diagonal(products)))
    correlations = exact = jnp.where(varying, products / norms[:, None] / norms[None], identity)
    if complete is not None:
        own = complete.covariance / deviations[:, None] / deviations[None]
        # A column may be constant in the complete rows alone.
        is_shown = ~constant & (jnp.diagonal(own) > epsilon(own) ** 0.5)
        own = jnp.where(is_shown[:, None] & is_shown[None], own, identity)
        exact = jnp.where(complete.weight > _ROWS_PER_COLUMN * d, own, correlations)

    spectrum, axes = jnp.linalg.eigh(jax.lax.stop_gradient(exact))
    least = epsilon(spectrum) * (_LOST_EPSILONS + _LOST_PER_LARGEST * spectrum[-1])
    is_lost, has_enough_rows = spectrum < least, weight > _ROWS_PER_COLUMN * d
    correlations = jnp.where(is_lost.any() & ~has_enough_rows, identity, correlations)
    normals = jnp.where((is_lost & has_enough_rows)[None], axes, 0)
    onto_flat = einsum("da,ea->de", normals, normals) + jnp.diag(constant.astype(dtype))

    rest, fill = identity - onto_flat, jnp.maximum(share, least)
    kept = einsum("da,ae->de", rest, einsum("ab,be->ae", correlations, rest))
    value = ((kept + kept.T) / 2 + fill * onto_flat) * (deviations[:, None] * deviations[None])
    count = jnp.minimum(jnp.round(jnp.trace(onto_flat)), d - 1)
    return Scale(value, Flat(jnp.sqrt(fill) * deviations[:, None] * onto_flat, count))
