"""Covariances with correlations. A factor is a stack of lower triangles: k of them, or one for all."""

from dataclasses import dataclass
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.families.base import Change, Kernel
from latentmix.families.gaussian.expanded import quadratic_kernel, shared_quadratic_kernel
from latentmix.families.gaussian.structure import Factored, Moments, Ridge, Structure, has_weight, safe_counts
from latentmix.numerics import linalg
from latentmix.numerics.linalg import diagonal_matrices, einsum


@final
@dataclass(frozen=True)
class Dense(Structure):
    shared: bool

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (d, d) if self.shared else (k, d, d)

    def n_parameters(self, k: int, d: int) -> int:
        return (1 if self.shared else k) * d * (d + 1) // 2

    def update_cost(self, k: int, d: int) -> int:
        # Six products and three factorisations, which run well under the machine's peak.
        return 64 * (1 if self.shared else k) * d**3

    def rows_needed(self, d: int) -> int:
        return 2 if self.shared else 2 * d

    def jitter(self, d: int) -> float:
        # Independent errors in d * d entries move an eigenvalue in proportion to sqrt(d).
        return 4 + 2 * d**0.5

    def is_valid(self, covariances: np.ndarray) -> np.ndarray:
        matrices = covariances.reshape(-1, *covariances.shape[-2:])
        variances = np.diagonal(matrices, axis1=1, axis2=2)
        scales = np.sqrt(np.where(variances > 0, variances, 1))
        correlations = matrices / scales[:, :, None] / scales[:, None, :]
        symmetric = np.abs(correlations - correlations.mT).max((1, 2)) < 1e-4
        return symmetric & (np.linalg.eigvalsh(correlations)[:, 0] > 0)

    def factor(self, covariances: Array, d: int) -> Array:
        matrices = covariances.reshape(-1, d, d)
        return linalg.cholesky((matrices + matrices.mT) / 2, linalg.diagonal(matrices))

    def covariances(self, factors: Array) -> Array:
        products = einsum("kdf,kef->kde", factors, factors)
        matrices = (products + products.mT) / 2
        return matrices[0] if self.shared else matrices

    def axis_aligned(self, deviations: Array, k: int) -> Array:
        return diagonal_matrices(jnp.tile(deviations[None], (1 if self.shared else k, 1)))

    def invert(self, factors: Array) -> Array:
        return linalg.invert_lower(factors)

    def apply(self, matrix: Array, vectors: Array) -> Array:
        return einsum("ked,kdn->ken", matrix, vectors)

    def compose(self, left: Array, right: Array) -> Array:
        return einsum("kde,kef->kdf", left, right)

    def diagonal(self, matrix: Array) -> Array:
        return linalg.diagonal(matrix)

    def variances(self, factors: Array) -> Array:
        return (factors**2).sum(2)

    def precisions(self, whiteners: Array) -> Array:
        return (whiteners**2).sum(1)

    def second_moments(self, weighted: Array, white: Array) -> Array:
        if self.shared:
            return einsum("kdn,ken->de", weighted, white)[None]
        return einsum("kdn,ken->kde", weighted, white)

    def refactor(self, params: Factored, moments: Moments, shifts: Array, ridge: Ridge) -> Array:
        counts = moments.counts.sum(keepdims=True) if self.shared else moments.counts
        divisors = safe_counts(counts)[:, None, None]
        second = moments.second / divisors
        moved = self.second_moments(moments.first[:, :, None], shifts[:, :, None]) / divisors
        # A long move of the mean cancels digits. Err on the wide side; the next step is exact.
        scatter = second - moved + diagonal_matrices(4 * linalg.epsilon(moved) * linalg.diagonal(moved))

        variances = jnp.maximum((self.compose(params.factors, scatter) * params.factors).sum(2), 0)
        white_ridge = params.whiteners * jnp.sqrt(ridge(variances))[:, None, :]
        added = einsum("kdf,kef->kde", white_ridge, white_ridge)
        # Near a fixed point this matrix is the identity, however ill-conditioned the covariance.
        step = linalg.cholesky(scatter + added, linalg.diagonal(second + added))
        return jnp.where(
            has_weight(counts)[:, None, None], self.compose(params.factors, step), params.factors
        )

    def change(self, old: Factored, new: Factored, shares: Array) -> Change:
        shares = shares.sum(keepdims=True) if self.shared else shares
        doubled_diagonal = 1 + jnp.eye(old.means.shape[1], dtype=shares.dtype)
        steps = self.compose(old.whiteners, new.factors - old.factors)
        return Change(steps, shares[:, None, None] * doubled_diagonal[None])

    def fast_kernel(self, params: Factored, columns: Columns) -> Kernel:
        kernel = shared_quadratic_kernel if self.shared else quadratic_kernel
        return kernel(params, self.log_normalisers(params), columns)
