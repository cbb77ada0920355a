"""Low-rank covariances: each component is a factor analyser. All costs are linear in the columns."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, common_spread
from latentmix.data.input.arrays import checked_count
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Cost, Fast, Kernel
from latentmix.families.gaussian.factors import Sums, Whiteners, gap_kernel, infer, split, whole_kernel
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Distances, Factored, Limits, Structure
from latentmix.numerics import linalg
from latentmix.numerics.batching import select
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.devices.factorisations import qr
from latentmix.numerics.least_squares import correct
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE

# From arbitrary loadings, EM finds a partition's factors as subspace iteration would.
_START_PASSES = 8


class LowRankCovariances(NamedTuple):
    """Covariances of the form loadings @ loadings.T + diag(noise).

    Attributes:
        loadings: (k, d, rank), which are determined only up to a rotation.
        noise: (k, d) the variance that each column has to itself.
    """

    loadings: Float[Array, "k d rank"]
    noise: Float[Array, "k d"]


class _Factors(NamedTuple):
    loadings: Float[Array, "k d rank"]
    deviations: Float[Array, "k d"]


@dataclass(frozen=True)
class LowRank:
    """A `covariance` for many columns: `rank` factors, plus noise of each column's own.

    Each component has its own loadings and noise, which makes a mixture of factor analysers
    (Ghahramani and Hinton, 1996). Its parameters are `LowRankCovariances`.

    Args:
        rank: the number of factors, which must be under the number of columns.
    """

    rank: int

    def __post_init__(self) -> None:
        vars(self)["rank"] = checked_count(self.rank, "rank", 1, 2**12)

    @property
    def _structure(self) -> "LowRankStructure":
        return LowRankStructure(self.rank)


@final
@dataclass(frozen=True)
class SphericalLowRank(LowRank):
    """With the same noise in every column."""

    @property
    def _structure(self) -> "LowRankStructure":
        return _SphericalStructure(self.rank)


@dataclass(frozen=True)
class LowRankStructure(Structure):
    rank: int
    is_spherical: ClassVar[bool] = False

    @property
    def parameters(self) -> LowRankCovariances:
        def n_loadings(k: Any, d: int, _: Any) -> Any:
            # Rotations change nothing, and no covariance has more freedom than a full one.
            count = d * self.rank - self.rank * (self.rank - 1) // 2
            return k * (count if self.is_spherical else min(count, d * (d - 1) // 2))

        noise = Parameter(("k", "columns"), POSITIVE, lambda k, d, _: k if self.is_spherical else k * d)
        return LowRankCovariances(
            Parameter(("k", "columns", self.rank), n_free=n_loadings, names=("k", "columns", "factors")),
            noise,
        )

    def cost(self, k: int, d: int) -> Cost:
        size = k * d * (self.rank + 2)
        return Cost(2 * size, 8 * size, 64 * size * self.rank, _START_PASSES)

    def rows_needed(self, d: int) -> int:
        return 2 * (self.rank + 1)

    def check_fit(self, d: int) -> None:
        if self.rank >= d:
            raise ValueError(
                f'rank must be under the {d} column(s), not {self.rank}; lower it, or use "full".'
            )

    def factor(self, covariances: LowRankCovariances, d: int) -> _Factors:
        return _Factors(covariances.loadings, jnp.sqrt(covariances.noise))

    def covariances(self, factors: _Factors) -> LowRankCovariances:
        return LowRankCovariances(factors.loadings, factors.deviations**2)

    def matrices(self, factors: _Factors) -> Array:
        return linalg.gram(factors.loadings) + linalg.diagonal_matrices(factors.deviations**2)

    def neutral(self, columns: Columns, k: int) -> _Factors:
        # Zero loadings are a fixed point, so these are arbitrary.
        scales = self.start_scales(columns)
        directions = np.random.default_rng(0).standard_normal((len(scales), self.rank)) / self.rank**0.5
        loadings = directions.astype(scales.dtype) * scales[:, None] / 2
        return _Factors(jnp.tile(loadings[None], (k, 1, 1)), jnp.tile(scales[None], (k, 1)))

    def invert(self, factors: _Factors) -> Whiteners:
        scales = 1 / factors.deviations
        slopes = factors.loadings * scales[:, :, None]
        identities = linalg.diagonal_matrices(jnp.ones_like(slopes[:, 0]))
        q, r = qr(jnp.concatenate([slopes, identities], axis=1))
        # The lower part of q is this inverse too, but only to an absolute precision.
        return Whiteners(scales, slopes, q[:, : -self.rank], linalg.invert_lower(r.mT).mT)

    def whiten(self, whiteners: Whiteners, vectors: Array) -> Array:
        return jnp.concatenate(split(whiteners, vectors), axis=1)

    def log_normalisers(self, whiteners: Whiteners) -> Array:
        of_factors = jnp.log(jnp.abs(linalg.diagonal(whiteners.root))).sum(1)
        return (jnp.log(whiteners.scales) - LOG_ROOT_2PI).sum(1) + of_factors

    def variances(self, factors: _Factors) -> Array:
        return (factors.loadings**2).sum(2) + factors.deviations**2

    def precisions(self, whiteners: Whiteners) -> Array:
        return whiteners.scales**2 * jnp.maximum(1 - (whiteners.basis**2).sum(2), 0)

    def trace(self, whiteners: Whiteners, factors: _Factors) -> Array:
        of_noise = (self.precisions(whiteners) * factors.deviations**2).sum(1)
        return (self.whiten(whiteners, factors.loadings) ** 2).sum((1, 2)) + of_noise

    def kernel(self, params: Factored, columns: Columns, fast: Fast, gaps: int) -> Kernel[Distances]:
        if gaps:
            return gap_kernel(params)
        return whole_kernel(params, self.log_normalisers(params.whiteners)[:, None], columns, bool(fast))

    def fast_error(self, params: Factored, columns: Columns) -> Array:
        reach = params.centred_means(columns) ** 2 + self.variances(params.factors)
        return linalg.epsilon(reach) * (reach * params.whiteners.scales**2).sum(1)

    def improve(self, params: Factored, statistics: Sums, limits: Limits) -> Factored:
        free_means, free_loadings, free_noise = (
            path not in limits.fixed for path in ("means", "covariances.loadings", "covariances.noise")
        )
        old, (counts, sums) = params.factors, statistics
        shifts, slopes, squares = correct(sums, intercepts=free_means, slopes=free_loadings)
        deviations, divisors = old.deviations, safe_counts(counts)[:, None]
        loadings, steps = old.loadings + deviations[:, :, None] * slopes, deviations * shifts
        if free_loadings:
            # Parameter expansion: also fit the factors' mean and covariance, then fold those in.
            centre = sums.v / safe_counts(sums.counts)[:, None] if free_means else 0 * sums.v
            second = sums.vv / divisors[:, :, None]
            scatter = second - centre[:, :, None] * (sums.v / divisors)[:, None]
            steps = steps + (loadings * centre[:, None]).sum(2)
            loadings = einsum("kdr,krs->kds", loadings, linalg.cholesky(scatter, linalg.diagonal(second)))
        present = has_weight(counts)
        params = params.moved(jnp.where(present[:, None], steps, 0))
        if free_noise:
            least = _precision_floors(loadings)
            if limits.min_variance is not None:
                least = jnp.maximum(least, limits.min_variance[None])
            if limits.rounding is not None:
                least = jnp.maximum(least, _left_to_noise(limits.rounding, loadings))
            noise = self._pooled(deviations**2 * squares / divisors)
            noise = self._pooled(noise + self.ridge(params, noise, counts, limits.columns))
            deviations = jnp.sqrt(jnp.maximum(noise, self._pooled(least)))
        return self.with_factors(params, select(present, _Factors(loadings, deviations), old))

    def recentred(self, statistics: Sums, old: Factored, new: Factored) -> Sums:
        scales, turns = new.whiteners.scales, old.factors.loadings - new.factors.loadings
        return statistics._replace(
            regression=statistics.regression.corrected(
                scales * old.factors.deviations, scales * old.less(new), scales[:, :, None] * turns
            )
        )

    def held_up(self, params: Factored, counts: Array, columns: Columns) -> Array:
        rounding = _precision_floors(params.factors.loadings)
        return self._pooled(super().held_up(params, counts, columns) + rounding)

    def _pooled(self, variances: Float[Array, "k d"]) -> Float[Array, "k d"]:
        if not self.is_spherical:
            return variances
        return jnp.broadcast_to(variances.mean(1, keepdims=True), variances.shape)

    def extrapolated(self, factors: _Factors, by: _Factors) -> _Factors:
        return _Factors(factors.loadings + by.loadings, grown(factors.deviations, by.deviations))

    def changes(self, old: Factored, new: Factored, shares: Array) -> list[Change]:
        loadings, deviations = jax.tree.map(jnp.subtract, new.factors, old.factors)
        return [
            Change(self.whiten(old.whiteners, loadings), shares[:, None, None]),
            Change(old.whiteners.scales * deviations, 2 * shares[:, None]),
        ]

    def moved(self, params: Factored, steps: Steps, limits: Limits) -> Factored:
        (loadings, deviations), d = params.factors, params.means.shape[1]
        floors = self.least_variances(params, steps.counts, limits)
        if limits.rounding is not None:
            floors = jnp.maximum(floors, at_origin(_left_to_noise(limits.rounding, loadings)))

        def coloured(width: int) -> Float[Array, "k d width"]:
            """Steps with the components' own covariances."""
            of_factors = einsum("kdr,krw->kdw", loadings, steps.each(self.rank, width))
            return of_factors + deviations[:, :, None] * steps.each(d, width)

        if "means" not in limits.fixed:
            params = params.moved(coloured(1)[:, :, 0])
        factors = params.factors
        if "covariances.loadings" not in limits.fixed:
            factors = factors._replace(loadings=loadings + coloured(self.rank) * 2**-0.5)
        if "covariances.noise" not in limits.fixed:
            # Noise that is tiny beside the factors still affects the density, so the size of a step comes
            # from the precisions and not from the noise itself.
            precisions = jnp.maximum(self.precisions(params.whiteners), 1 / self.variances(params.factors))
            units = at_origin(jax.lax.rsqrt(2 * self._pooled(precisions)))
            growth = steps.each(1) * d**-0.5 if self.is_spherical else steps.each(d)
            noise = above(deviations**2, floors, units * growth)
            factors = factors._replace(deviations=jnp.sqrt(noise))
        return self.with_factors(params, factors)

    def interior_start(self, params: Factored, limits: Limits) -> Factored:
        loadings, deviations = params.factors
        if "covariances.noise" in limits.fixed or (limits.min_variance is None and limits.rounding is None):
            return params
        if limits.min_variance is not None:
            deviations = jnp.maximum(deviations, jnp.sqrt(limits.min_variance)[None])
        if limits.rounding is not None:
            deviations = jnp.sqrt(jnp.maximum(deviations**2, _left_to_noise(limits.rounding, loadings)))
        return self.with_factors(params, params.factors._replace(deviations=deviations))

    def draw(self, key: Array, params: Factored, labels: Array) -> Array:
        (loadings, deviations), d = params.factors, params.means.shape[1]

        def colour(block: tuple[Array, Array]) -> Array:
            noise, labels = block
            return deviations[labels] * noise[:, :d] + (loadings[labels] * noise[:, None, d:]).sum(2)

        noise = jax.random.normal(key, (len(labels), d + self.rank), params.means.dtype)
        return map_blocks(colour, (noise, labels), loadings[0].size)

    def expected_offsets(self, params: Factored, block: Rows) -> Array:
        return einsum("kdr,krn->kdn", params.factors.loadings, infer(params, block)[1])

    def condition(self, params: Factored, row: Rows, kept: Array) -> tuple["LowRank", Any]:
        covariances = infer(params, row)[2][..., 0]
        root = linalg.cholesky(covariances, linalg.diagonal(covariances))
        loadings, deviations = (leaf[:, kept] for leaf in params.factors)
        return LowRank(self.rank), LowRankCovariances(einsum("kdr,krs->kds", loadings, root), deviations**2)


@final
@dataclass(frozen=True)
class _SphericalStructure(LowRankStructure):
    is_spherical: ClassVar[bool] = True

    def floors(self, columns: Columns) -> Array:
        floors = super().floors(columns)
        return jnp.full_like(floors, floors.min())

    def start_scales(self, columns: Columns) -> Array:
        return jnp.full_like(columns.spread, common_spread(columns))


def _left_to_noise(variances: Float[Array, "d"], loadings: Float[Array, "k d rank"]) -> Float[Array, "k d"]:
    """The noise at which each column has this variance in all."""
    return variances[None] - (loadings**2).sum(2)


def _precision_floors(loadings: Float[Array, "k d rank"]) -> Float[Array, "k d"]:
    """Under this, the noise would be lost in the rounding of the factors' part."""
    return 16 * linalg.epsilon(loadings) * (loadings**2).sum(2)
