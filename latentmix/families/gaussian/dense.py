"""Covariances with correlations. A factor is a stack of lower triangles: k of them, or one for all."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, common_spread
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Cost, Fast, Kernel, fast_einsum
from latentmix.families.gaussian.charts import moved_factors
from latentmix.families.gaussian.expanded import quadratic_kernel, shared_quadratic_kernel
from latentmix.families.gaussian.gaps import conditional_scatter, project
from latentmix.families.gaussian.rooted import Moments, Rooted
from latentmix.families.gaussian.spectra import either, fit_factors
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Distances, Factored, Limits
from latentmix.numerics import linalg
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.coordinates import Steps, grown_triangles
from latentmix.numerics.devices.factorisations import triangularise
from latentmix.numerics.linalg import diagonal_matrices, einsum
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import COVARIANCE


@final
class Dense(Rooted):
    @property
    def shared(self) -> bool:  # type: ignore[override]
        return self.code.is_common

    @property
    def is_constrained(self) -> bool:
        """Whether the M-step has more to do than to pool or not."""
        return len(set(self.code)) > 1

    @property
    def parameters(self) -> Parameter:
        copies = () if self.shared else ("k",)
        return Parameter((*copies, "columns", "columns"), COVARIANCE, self._n_free)

    def cost(self, k: int, d: int) -> Cost:
        copies = 1 if self.shared else k
        # Six products and three factorisations, which run well under the machine's peak.
        update = (512 if self.is_constrained else 64) * copies * d**3
        return Cost(k * d + copies * d * d, 8 * k * d + 2 * copies * d * (d + 1), update)

    def rows_needed(self, d: int) -> Any:
        return either(self.constraint.own_axes, lambda: 2 * d, lambda: 2)

    def jitter(self, d: int) -> float:
        # Independent errors in d * d entries move an eigenvalue in proportion to sqrt(d).
        return 4 + 2 * d**0.5

    def factor(self, covariances: Array, d: int) -> Array:
        matrices = covariances.reshape(-1, d, d)
        return linalg.cholesky((matrices + matrices.mT) / 2, linalg.diagonal(matrices))

    def covariances(self, factors: Array) -> Array:
        return self.matrices(factors)[0] if self.shared else self.matrices(factors)

    def matrices(self, factors: Array) -> Array:
        return linalg.gram(factors)

    def neutral(self, columns: Columns, k: int) -> Array:
        return diagonal_matrices(jnp.tile(columns.spread[None], (1 if self.shared else k, 1)))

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

    def conditional_variances(self, params: Factored) -> Array:
        return linalg.diagonal(params.factors) ** 2

    def conditional_shares(self, params: Factored, added: Array) -> Array:
        return ((params.whiteners * jnp.sqrt(added)[:, None]) ** 2).sum(2)

    def second_moments(self, weighted: Array, white: Array) -> Array:
        if self.shared and on_cpu():
            return einsum("kdn,ken->de", weighted, white)[None]
        if self.shared:
            return einsum("kdn,ken->kde", weighted, white).sum(0, keepdims=True)
        return einsum("kdn,ken->kde", weighted, white)

    def turned(self, matrix: Array, second: Array) -> Array:
        return self.compose(self.compose(matrix, second), matrix.mT)

    def refactor(self, params: Factored, moments: Moments, shifts: Array, limits: Limits) -> Array:
        counts = moments.counts.sum(keepdims=True) if self.shared else moments.counts
        divisors = safe_counts(counts)[:, None, None]
        second = moments.second / divisors
        moved = self.second_moments(moments.first[:, :, None], shifts[:, :, None]) / divisors
        # A long move of the mean loses digits to cancellation, so the spread is rounded up. The next step is
        # exact.
        scatter = second - moved + diagonal_matrices(4 * linalg.epsilon(moved) * linalg.diagonal(moved))
        if limits.min_variance is not None:
            scatter = _at_least(scatter, _whitened(params, limits.min_variance[None]), second)

        variances = jnp.maximum((self.compose(params.factors, scatter) * params.factors).sum(2), 0)
        ridge = self.ridge(params, variances, moments.counts, limits.columns)
        if limits.rounding is not None:
            ridge = jnp.maximum(ridge, limits.rounding[None] - variances)
        added = _whitened(params, ridge)
        # Near a fixed point this matrix is the identity, however ill-conditioned the covariance.
        step = linalg.cholesky(scatter + added, linalg.diagonal(scatter + moved + added))
        free = jnp.where(
            has_weight(counts)[:, None, None], self.compose(params.factors, step), params.factors
        )
        if not self.is_constrained:
            return free
        # Eigenvectors keep more digits on columns of one size.
        units = jnp.where(self.constraint.is_scale_free, limits.columns.spread, common_spread(limits.columns))
        units = units[None, :, None]
        return units * fit_factors(self.constraint, free / units, params.factors / units, counts)

    def moved_factors(self, params: Factored, floors: Array, steps: Steps) -> Array:
        return moved_factors(self.code, params.factors, _whitened(params, floors), steps)

    def extrapolated(self, factors: Array, by: Array) -> Array:
        return grown_triangles(factors, by)

    def changes(self, old: Factored, new: Factored, shares: Array) -> list[Change]:
        shares = shares.sum(keepdims=True) if self.shared else shares
        doubled_diagonal = 1 + jnp.eye(old.means.shape[1], dtype=shares.dtype)
        steps = self.compose(old.whiteners, new.factors - old.factors)
        return [Change(steps, shares[:, None, None] * doubled_diagonal[None])]

    def kernel(self, params: Factored, columns: Columns, fast: Fast, gaps: int) -> Kernel[Distances]:
        if gaps or not fast:
            return self._gap_kernel(params, gaps) if gaps else self.exact_kernel(params)
        log_normalisers = self.log_normalisers(params.whiteners)[:, None]
        if self.shared:
            return shared_quadratic_kernel(params, log_normalisers, columns)
        return quadratic_kernel(params, log_normalisers, columns, fast_einsum(fast))

    def exact_statistics(
        self, params: Factored, columns: Columns, gaps: int, block: Rows, resp: Array, scaled: Array
    ) -> Moments:
        if gaps:
            return super().exact_statistics(params, columns, gaps, block, resp, scaled)
        # With the root of its weight on each row before it is whitened, no weighted copy is needed.
        roots = jnp.sqrt(scaled)[:, None]
        offsets = params.offsets(block) * roots
        white, first = self._whitened_groups(params, offsets), linalg.inner(offsets, roots, 2, keepdims=True)
        second = self._by_component(self.second_moments(white, white), params)
        return Moments(resp.sum(1), scaled.sum(1), self.apply(params.whiteners, first)[:, :, 0], second)

    def exact_kernel(self, params: Factored) -> Kernel[Distances]:
        k, log_normalisers = len(params.means), self.log_normalisers(params.whiteners)[:, None]

        def evaluate(block: Rows) -> Distances:
            white = self._whitened_groups(params, params.offsets(block))

            def sums(*weights: Array) -> Moments:
                by_group = self.moments(white, *(own.reshape(len(white), -1) for own in weights))
                return Moments(*(self._by_component(leaf, params) for leaf in by_group))

            return Distances(log_normalisers, (white**2).sum(1).reshape(k, -1), sums)

        return super().exact_kernel(params)._replace(evaluate=evaluate)

    def _whitened_groups(self, params: Factored, offsets: Float[Array, "k d rows"]) -> Array:
        """(k * groups, d, rows in a group), where the groups are those that a GPU sums separately.

        Splitting the rows only after they are whitened would take a transposed copy.
        """
        (k, d, rows), whiteners = offsets.shape, params.whiteners
        if on_cpu() or rows == 0 or rows % linalg.SUMMED_AT_ONCE:
            return self.apply(whiteners, offsets)
        groups = rows // linalg.SUMMED_AT_ONCE
        by_group = offsets.reshape(k, d, groups, -1).swapaxes(1, 2).reshape(k * groups, d, -1)
        return self.apply(jnp.repeat(jnp.broadcast_to(whiteners, (k, d, d)), groups, 0), by_group)

    def _by_component(self, by_group: Array, params: Factored) -> Array:
        k = len(params.means)
        return by_group if len(by_group) <= k else by_group.reshape(k, -1, *by_group.shape[1:]).sum(1)

    def tensor_core_terms(self, d: int) -> int:
        return 0 if self.shared else (d + 1) * (d + 2) // 2

    def _gap_kernel(self, params: Factored, gaps: int) -> Kernel[Distances]:
        k, d = params.means.shape
        log_normalisers = self.log_normalisers(params.whiteners)[:, None]

        def evaluate(block: Rows) -> Distances:
            white, log_volumes, basis = self._project(params, block)

            def sums(resp: Array, scaled: Array) -> Moments:
                moments = self.moments(white, resp, scaled)
                pooled = resp.sum(0, keepdims=True) if self.shared else resp
                return moments._replace(
                    second=moments.second + conditional_scatter(basis, pooled, block.missing)
                )

            unseen = LOG_ROOT_2PI * (1 - block.observed).sum(0, keepdims=True)
            return Distances(log_normalisers + unseen - log_volumes, (white**2).sum(1), sums)

        return Kernel(evaluate, per_lane=d * (4 * k + gaps * len(params.factors)), shared=3 * d)

    def expected_offsets(self, params: Factored, block: Rows) -> Array:
        return self.apply(params.factors, self._project(params, block)[0])

    def condition(self, params: Factored, row: Rows, kept: Array) -> tuple[str, Any]:
        precision_roots = triangularise(params.whiteners[:, :, kept].mT)
        matrices = linalg.gram(linalg.invert_lower(precision_roots).mT)
        return "full", jnp.broadcast_to(matrices, (len(params.means), *matrices.shape[1:]))

    def _project(self, params: Factored, block: Rows) -> tuple[Array, Array, Array]:
        white = self.apply(params.whiteners, params.offsets(block))
        return project(block.gaps, params.whiteners, params.factors, white, block.missing)


def _whitened(params: Factored, variances: Array) -> Array:
    roots = params.whiteners * jnp.sqrt(variances)[:, None, :]
    return einsum("kdf,kef->kde", roots, roots)


def _at_least(scatter: Array, floor: Array, magnitudes: Array) -> Array:
    """The likeliest covariance that is at least `floor` in every direction.

    Where their sum is the identity, both matrices have the same axes, with variances between 0 and 1.
    """
    root = linalg.cholesky(scatter + floor, linalg.diagonal(magnitudes + floor))
    inverse = linalg.invert_lower(root)
    floor_shares, axes = jnp.linalg.eigh(einsum("kde,kef,kgf->kdg", inverse, floor, inverse))
    shortfalls = jnp.sqrt(jnp.maximum(2 * floor_shares - 1, 0))
    return scatter + linalg.gram(einsum("kde,kef->kdf", root, axes) * shortfalls[:, None])
