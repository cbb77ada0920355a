"""The fast kernels.

With z a standardised row, its whitened residual is w = slopes @ z - offsets. Both |w|^2 and the
moments of w are linear in the products of (1, z), which do not depend on the parameters: a pass is
two matrix products, and restarts share the expansion. The price is cancellation when offsets or
slopes are large, which `Rooted.fast_error` estimates.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Kernel
from latentmix.families.gaussian.rooted import Moments
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Distances, Factored
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import Einsum, einsum, observed_totals


def quadratic_kernel(
    params: Factored, log_normalisers: Float[Array, "k 1"], columns: Columns, product: Einsum
) -> Kernel[Distances]:
    k, d = params.means.shape
    slopes, offsets = _affine_map(params, columns)
    whitening = jnp.concatenate([-offsets[:, :, None], slopes], axis=2)
    left, right = np.triu_indices(d + 1)
    position = np.zeros((d + 1, d + 1), np.int32)
    position[left, right] = position[right, left] = np.arange(len(left))
    form = einsum("kea,keb->kab", whitening, whitening)[:, left, right]
    form = form * np.where(left == right, 1, 2).astype(form.dtype)[None]

    def evaluate(block: Rows) -> Distances:
        return _two_products(product, log_normalisers, form, _products(block.x, columns, left, right))

    def statistics(totals: tuple[Array, Array]) -> Moments:
        counts, sums = totals
        half_white = einsum("kea,kab->keb", whitening, sums[:, position])
        return Moments(counts, sums[:, 0], half_white[:, :, 0], einsum("keb,kfb->kef", half_white, whitening))

    return Kernel(evaluate, 2 * k, len(left), statistics)


def shared_quadratic_kernel(
    params: Factored, log_normaliser: Float[Array, "1 1"], columns: Columns
) -> Kernel[Distances]:
    """With one covariance, the quadratic terms are the same for every component and are taken once."""
    k, d = params.means.shape
    (slopes,), offsets = _affine_map(params, columns)

    def evaluate(block: Rows) -> Distances:
        white = einsum("ed,dn->en", slopes, _standardise(block.x, columns))

        def sums(resp: Array, scaled: Array) -> tuple[Array, ...]:
            scatter = einsum("dn,en->de", white * scaled.sum(0, keepdims=True), white)
            return resp.sum(1), scaled.sum(1), einsum("kn,en->ke", scaled, white), scatter

        linear = einsum("ke,en->kn", -2 * offsets, white) + (offsets**2).sum(1, keepdims=True)
        return Distances(log_normaliser, linear + (white**2).sum(0, keepdims=True), sums)

    def statistics(totals: tuple[Array, ...]) -> Moments:
        counts, mass, linear, scatter = totals
        first = linear - mass[:, None] * offsets
        second = scatter - einsum("kd,ke->de", linear, offsets) - einsum("kd,ke->de", offsets, first)
        return Moments(counts, mass, first, second[None])

    return Kernel(evaluate, 2 * (k + d), d, statistics)


def diagonal_kernel(params: Factored, columns: Columns, gaps: int, product: Einsum) -> Kernel[Distances]:
    """All is linear in (1, z, z * z). With gaps, each cell has its own 1, which is zero if it is missing."""
    k, d = params.means.shape
    each = np.arange(1, d + 1)
    slopes = params.whiteners * columns.spread[None]
    offsets = params.whiteners * params.centred_means(columns)
    by_cell = jnp.log(params.whiteners) - LOG_ROOT_2PI
    constants = offsets**2 if gaps else (offsets**2).sum(1, keepdims=True)
    form = jnp.concatenate([constants, -2 * slopes * offsets, slopes**2], axis=1)

    def evaluate_whole(block: Rows) -> Distances:
        features = _products(block.x, columns, np.r_[0, each, each], np.r_[0, 0 * each, each])
        return _two_products(product, by_cell.sum(1, keepdims=True), form, features)

    def evaluate_holed(block: Rows) -> Distances:
        z = _standardise(block.filled(columns.centre[:, None]), columns)
        log_normalisers = observed_totals(by_cell, block.observed)
        features = jnp.concatenate([block.observed, z, z * z])

        def sums(resp: Array, scaled: Array) -> tuple[Array, ...]:
            unseen = einsum("kn,dn->kd", resp, 1 - block.observed)
            return resp.sum(1), product("kn,tn->kt", scaled, features), scaled.sum(1), unseen

        return Distances(log_normalisers, product("kt,tn->kn", form, features), sums)

    def statistics(totals: Any) -> Moments:
        counts, sums = totals[:2]
        mass, unseen = totals[2:] if gaps else (sums[:, 0], 0)
        ones, linear, squares = jnp.split(sums, [constants.shape[1], constants.shape[1] + d], axis=1)
        first = slopes * linear - offsets * ones
        return Moments(
            counts, mass, first, slopes**2 * squares - offsets * (slopes * linear + first) + unseen
        )

    return Kernel(evaluate_holed if gaps else evaluate_whole, 2 * k, form.shape[1], statistics)


def _two_products(
    product: Einsum, log_normalisers: Array, form: Float[Array, "k t"], features: Float[Array, "t rows"]
) -> Distances:
    """The first feature is one."""

    def sums(resp: Array, scaled: Array) -> tuple[Array, Array]:
        totals = product("kn,tn->kt", scaled, features)
        # A Gaussian's rows are not scaled, so its counts need no pass of their own.
        return totals[:, 0] if scaled is resp else resp.sum(1), totals

    return Distances(log_normalisers, product("kt,tn->kn", form, features), sums)


def _affine_map(params: Factored, columns: Columns) -> tuple[Float[Array, "#k d d"], Float[Array, "k d"]]:
    offsets = einsum("ked,kd->ke", params.whiteners, params.centred_means(columns))
    return params.whiteners * columns.spread[None, None], offsets


def _standardise(x: Float[Array, "d rows"], columns: Columns) -> Float[Array, "d rows"]:
    return (x - columns.centre[:, None]) * (1 / columns.spread)[:, None]


def _products(x: Float[Array, "d rows"], columns: Columns, left: np.ndarray, right: np.ndarray) -> Array:
    """Products of entries of (1, z), with z a standardised row. XLA gathers faster than it concatenates."""
    if not on_cpu():
        # Gathered from the rows themselves, or a GPU would first write a standardised copy of them.
        return _entries(x, columns, left) * _entries(x, columns, right)
    z = _standardise(x, columns)
    padded = jnp.concatenate([jnp.ones_like(z[:1]), z])
    return padded[left] * padded[right]


def _entries(x: Float[Array, "d rows"], columns: Columns, places: np.ndarray) -> Float[Array, "t rows"]:
    """Of (1, z)."""
    own = np.maximum(places - 1, 0)
    z = (x[own] - columns.centre[own][:, None]) * (1 / columns.spread)[own][:, None]
    return jnp.where(places[:, None] == 0, 1, z)
