"""Axis-aligned covariances. A factor is a (k, d) array of standard deviations."""

from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, common_spread
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Cost, Fast, Kernel, fast_einsum
from latentmix.families.gaussian.charts import moved_deviations
from latentmix.families.gaussian.expanded import diagonal_kernel
from latentmix.families.gaussian.rooted import Moments, Rooted
from latentmix.families.gaussian.spectra import fit_spectra
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Distances, Factored, Limits
from latentmix.numerics.blocks import unfused_floats
from latentmix.numerics.coordinates import Steps, grown
from latentmix.numerics.linalg import diagonal_matrices, einsum, epsilon, inner, observed_totals
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE


@final
class Diagonal(Rooted):
    is_fast_with_gaps = True

    @property
    def spherical(self) -> bool:
        return self.code.shape == "I"

    @property
    def parameters(self) -> Parameter:
        return Parameter(("k",) if self.spherical else ("k", "columns"), POSITIVE, self._n_free)

    def cost(self, k: int, d: int) -> Cost:
        return Cost(2 * k * d, 12 * k * d)

    def rows_needed(self, d: int) -> int:
        return 2

    def factor(self, covariances: Array, d: int) -> Array:
        k = len(covariances)
        return jnp.broadcast_to(jnp.sqrt(covariances).reshape(k, -1), (k, d))

    def covariances(self, factors: Array) -> Array:
        return (factors[:, 0] if self.spherical else factors) ** 2

    def matrices(self, factors: Array) -> Array:
        return diagonal_matrices(factors**2)

    def neutral(self, columns: Columns, k: int) -> Array:
        return jnp.tile(self.start_scales(columns)[None], (k, 1))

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
        return inner(weighted, white, 2)

    def turned(self, matrix: Array, second: Array) -> Array:
        return matrix**2 * second

    def refactor(self, params: Factored, moments: Moments, shifts: Array, limits: Limits) -> Array:
        counts, current = moments.counts, params.factors**2
        second, moved = (
            sums / safe_counts(counts)[:, None] for sums in (moments.second, moments.first * shifts)
        )
        # A long move of the mean loses digits to cancellation, so the spread is rounded up. The next step is
        # exact.
        variances = (jnp.maximum(second - moved, 0) + 4 * epsilon(moved) * moved) * current
        variances = variances + self.ridge(params, variances, counts, limits.columns)
        rounding = 0 if limits.rounding is None else limits.rounding[None]
        free = jnp.where(has_weight(counts)[:, None], variances, current)
        # If the constraint is partly shared between components, the floor is applied first, as applying it
        # afterwards would break the constraint.
        floored_first = jnp.where(self.constraint.is_mixed, jnp.maximum(free, rounding), free)
        variances = fit_spectra(self.constraint, floored_first, current, counts)
        variances = jnp.where(self.constraint.is_mixed, variances, jnp.maximum(variances, rounding))
        if (least := limits.min_variance) is not None:
            variances = jnp.maximum(variances, least.max() if self.spherical else least[None])
        return jnp.sqrt(variances)

    def moved_factors(self, params: Factored, floors: Array, steps: Steps) -> Array:
        return moved_deviations(self.code, params.factors, floors, steps)

    def extrapolated(self, factors: Array, by: Array) -> Array:
        return grown(factors, by)

    def changes(self, old: Factored, new: Factored, shares: Array) -> list[Change]:
        return [Change(old.whiteners * (new.factors - old.factors), 2 * shares[:, None])]

    def floors(self, columns: Columns) -> Array:
        floors = super().floors(columns)
        return self._alike_if_spherical(floors, jnp.min)

    def rounding_floors(self, variances: Array, columns: Columns) -> Array:
        return self._alike_if_spherical(
            variances, lambda own: jnp.where(columns.constant, own.max(), own).min()
        )

    def start_scales(self, columns: Columns) -> Array:
        return self._alike_if_spherical(columns.spread, lambda _: common_spread(columns))

    def _alike_if_spherical(self, values: Float[Array, "d"], common: Callable[[Array], Array]) -> Array:
        is_spherical = self.constraint.is_spherical
        return values if is_spherical is False else jnp.where(is_spherical, common(values), values)

    def kernel(self, params: Factored, columns: Columns, fast: Fast, gaps: int) -> Kernel[Distances]:
        if fast:
            return diagonal_kernel(params, columns, gaps, fast_einsum(fast))
        kernel = self._gap_kernel(params) if gaps else self.exact_kernel(params)
        return kernel._replace(per_lane=unfused_floats(len(params.means), kernel.per_lane))

    def tensor_core_terms(self, d: int) -> int:
        return 2 * d + 1

    def _gap_kernel(self, params: Factored) -> Kernel[Distances]:
        """A missing cell is independent of the others: whitened, it has mean zero and variance one."""
        k, d = params.means.shape
        by_cell = jnp.log(params.whiteners) - LOG_ROOT_2PI

        def evaluate(block: Rows) -> Distances:
            white = self.apply(params.whiteners, params.offsets(block))

            def sums(resp: Array, scaled: Array) -> Moments:
                moments = self.moments(white, resp, scaled)
                return moments._replace(second=moments.second + einsum("kn,dn->kd", resp, 1 - block.observed))

            return Distances(observed_totals(by_cell, block.observed), (white**2).sum(1), sums)

        return Kernel(evaluate, per_lane=2 * k * (d + 1), shared=3 * d)

    def expected_offsets(self, params: Factored, block: Rows) -> Array:
        return jnp.zeros((*params.means.shape, len(block.weights)), params.means.dtype)

    def condition(self, params: Factored, row: Rows, kept: Array) -> tuple[str, Any]:
        return "diag", params.factors[:, kept] ** 2
