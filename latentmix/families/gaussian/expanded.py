"""Fast kernels for dense covariances.

With z a standardised row, its whitened residual is w = slopes @ z - offsets. Both |w|^2 and the
moments of w are linear in the products of (1, z), which do not depend on the parameters: a pass is
two matrix products, and restarts share the expansion. The price is cancellation when offsets or
slopes are large, which `Gaussian.fast_error` estimates.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.rows import Rows
from latentmix.families.base import Evaluation, Kernel, two_products
from latentmix.families.gaussian.structure import Factored, Moments, centred_means, products, standardise
from latentmix.numerics.linalg import einsum


def quadratic_kernel(params: Factored, log_normalisers: Float[Array, "k"], columns: Columns) -> Kernel:
    k, d = params.means.shape
    slopes, offsets = _affine_map(params, columns)
    whitening = jnp.concatenate([-offsets[:, :, None], slopes], axis=2)
    left, right = np.triu_indices(d + 1)
    position = np.zeros((d + 1, d + 1), np.int32)
    position[left, right] = position[right, left] = np.arange(len(left))

    form = einsum("kea,keb->kab", whitening, whitening)[:, left, right]
    natural = form * np.where(left == right, -0.5, -1.0).astype(form.dtype)[None]
    natural = natural.at[:, 0].add(log_normalisers)

    def features(block: Rows) -> Array:
        return products(block.x, columns, left, right)

    def statistics(sums: Array) -> Moments:
        half_white = einsum("kea,kab->keb", whitening, sums[:, position])
        return Moments(sums[:, 0], half_white[:, :, 0], einsum("keb,kfb->kef", half_white, whitening))

    return Kernel(lambda block: two_products(natural, features(block)), statistics, 2 * k, len(left))


def shared_quadratic_kernel(params: Factored, log_normaliser: Float[Array, "1"], columns: Columns) -> Kernel:
    """With one covariance, the quadratic terms are the same for every component and are taken once."""
    k, d = params.means.shape
    (slopes,), offsets = _affine_map(params, columns)
    constants = log_normaliser - 0.5 * (offsets**2).sum(1)

    def evaluate(block: Rows) -> Evaluation:
        white = einsum("ed,dn->en", slopes, standardise(block.x, columns))

        def sums(resp: Array) -> tuple[Array, Array, Array]:
            scatter = einsum("dn,en->de", white * block.weights[None], white)
            return resp.sum(1), einsum("kn,en->ke", resp, white), scatter

        linear = einsum("ke,en->kn", offsets, white) + constants[:, None]
        return Evaluation(linear - 0.5 * (white**2).sum(0, keepdims=True), sums)

    def statistics(totals: tuple[Array, Array, Array]) -> Moments:
        counts, linear, scatter = totals
        first = linear - counts[:, None] * offsets
        second = scatter - einsum("kd,ke->de", linear, offsets) - einsum("kd,ke->de", offsets, first)
        return Moments(counts, first, second[None])

    return Kernel(evaluate, statistics, per_lane=2 * (k + d), shared=d)


def _affine_map(params: Factored, columns: Columns) -> tuple[Float[Array, "#k d d"], Float[Array, "k d"]]:
    offsets = einsum("ked,kd->ke", params.whiteners, centred_means(params, columns))
    return params.whiteners * columns.spread[None, None], offsets
