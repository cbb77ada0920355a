"""Axis-aligned covariances. A factor is a (k, d) array of standard deviations."""

from dataclasses import dataclass
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.columns import Columns, common_spread
from latentmix.data.rows import Rows
from latentmix.families.base import Change, Kernel, two_products
from latentmix.families.gaussian.structure import (
    Factored,
    Moments,
    Ridge,
    Structure,
    centred_means,
    has_weight,
    products,
    safe_counts,
)
from latentmix.numerics.linalg import epsilon


@final
@dataclass(frozen=True)
class Diagonal(Structure):
    spherical: bool

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k,) if self.spherical else (k, d)

    def n_parameters(self, k: int, d: int) -> int:
        return k if self.spherical else k * d

    def rows_needed(self, d: int) -> int:
        return 2

    def jitter(self, d: int) -> float:
        return 0.0

    def is_valid(self, covariances: np.ndarray) -> np.ndarray:
        return covariances.reshape(len(covariances), -1).min(1) > 0

    def factor(self, covariances: Array, d: int) -> Array:
        k = len(covariances)
        return jnp.broadcast_to(jnp.sqrt(covariances).reshape(k, -1), (k, d))

    def covariances(self, factors: Array) -> Array:
        return (factors[:, 0] if self.spherical else factors) ** 2

    def axis_aligned(self, deviations: Array, k: int) -> Array:
        return jnp.tile(deviations[None], (k, 1))

    def invert(self, factors: Array) -> Array:
        return 1 / factors

    def apply(self, matrix: Array, vectors: Array) -> Array:
        return matrix[:, :, None] * vectors

    def compose(self, left: Array, right: Array) -> Array:
        return left * right

    def diagonal(self, matrix: Array) -> Array:
        return matrix

    def variances(self, factors: Array) -> Array:
        return factors**2

    def precisions(self, whiteners: Array) -> Array:
        return whiteners**2

    def second_moments(self, weighted: Array, white: Array) -> Array:
        return (weighted * white).sum(-1)

    def refactor(self, params: Factored, moments: Moments, shifts: Array, ridge: Ridge) -> Array:
        second = moments.second / safe_counts(moments.counts)[:, None]
        # A long move of the mean cancels digits. Err on the wide side; the next step is exact.
        scatter = jnp.maximum(second - shifts**2, 0) + 4 * epsilon(second) * shifts**2
        variances = scatter * params.factors**2
        variances = variances + ridge(variances)
        if self.spherical:
            variances = jnp.broadcast_to(variances.mean(1, keepdims=True), variances.shape)
        return jnp.where(has_weight(moments.counts)[:, None], jnp.sqrt(variances), params.factors)

    def change(self, old: Factored, new: Factored, shares: Array) -> Change:
        return Change(old.whiteners * (new.factors - old.factors), 2 * shares[:, None])

    def floors(self, columns: Columns) -> Array:
        floors = super().floors(columns)
        return jnp.full_like(floors, floors.min()) if self.spherical else floors

    def start_scales(self, columns: Columns) -> Array:
        return jnp.full_like(columns.spread, common_spread(columns)) if self.spherical else columns.spread

    def fast_kernel(self, params: Factored, columns: Columns) -> Kernel:
        """With z a standardised row, w = slopes * z - offsets, and all is linear in (1, z, z * z)."""
        k, d = params.means.shape
        each = np.arange(1, d + 1)
        slopes = params.whiteners * columns.spread[None]
        offsets = params.whiteners * centred_means(params, columns)
        constants = self.log_normalisers(params) - 0.5 * (offsets**2).sum(1)
        natural = jnp.concatenate([constants[:, None], slopes * offsets, -0.5 * slopes**2], axis=1)

        def features(block: Rows) -> Array:
            return products(block.x, columns, np.r_[0, each, each], np.r_[0, 0 * each, each])

        def statistics(sums: Array) -> Moments:
            counts, linear, squares = jnp.split(sums, [1, 1 + d], axis=1)
            first = slopes * linear - offsets * counts
            return Moments(counts[:, 0], first, slopes**2 * squares - offsets * (slopes * linear + first))

        return Kernel(lambda block: two_products(natural, features(block)), statistics, 2 * k, 2 * d + 1)
