"""Structures whose factor is a square root with an inverse: a triangle, or a diagonal."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Kernel
from latentmix.families.gaussian.spectra import Code, Constraint, either
from latentmix.families.gaussian.structure import Distances, Factored, Limits, Structure, is_on_floor
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.coordinates import Steps, above, at_origin
from latentmix.numerics.linalg import epsilon
from latentmix.numerics.probability import has_weight, safe_counts

# A constraint that is partly shared between components can lift a floored variance, so under one a variance
# counts as on its floor within this factor.
_MIXED_FLOOR_REACH = 2
# A component's rows count as all equal in a column (`is_tied`) if the variance there is within this factor
# both of its floor and of the variance given the other columns.
_TIED_MARGIN = 1.001


class Moments(NamedTuple):
    """Weighted sums of 1, u, u w and u w w', where w is a row whitened about a component's current
    mean and u is its precision."""

    counts: Float[Array, "k"]
    mass: Float[Array, "k"]
    first: Float[Array, "k d"]
    second: Array


@dataclass(frozen=True)
class Rooted(Structure):
    """A `matrix` is a factor or a whitener."""

    code: Code
    constraint: Constraint
    """That of `code`, or of another code that this one stands in for. EM goes by it."""

    @property
    def equal_volumes(self) -> bool:  # type: ignore[override]
        return self.code.volume == "E"

    def _n_free(self, k: Any, d: int, covariances: Any) -> Any:
        return self.code.n_parameters(k, d)

    @abstractmethod
    def apply(self, matrix: Array, vectors: Float[Array, "k d rows"]) -> Float[Array, "k d rows"]: ...

    @abstractmethod
    def compose(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def diagonal(self, matrix: Array) -> Float[Array, "#k d"]: ...

    @abstractmethod
    def second_moments(
        self, weighted: Float[Array, "k d rows"], white: Float[Array, "k d rows"]
    ) -> Array: ...

    @abstractmethod
    def turned(self, matrix: Array, second: Array) -> Array:
        """The second moments of vectors after `matrix` is applied to them."""

    @abstractmethod
    def refactor(
        self, params: Factored, moments: Moments, shifts: Float[Array, "k d"], limits: Limits
    ) -> Array:
        """The best factors, now that the means have moved by `shifts` in whitened units."""

    @abstractmethod
    def moved_factors(self, params: Factored, floors: Float[Array, "#k d"], steps: Steps) -> Array: ...

    def whiten(self, whiteners: Array, vectors: Array) -> Array:
        return self.apply(whiteners, vectors)

    def log_normalisers(self, whiteners: Array) -> Array:
        return jnp.log(self.diagonal(whiteners) * (2 * np.pi) ** -0.5).sum(1)

    def trace(self, whiteners: Array, factors: Array) -> Array:
        product = self.compose(whiteners, factors)
        return (product**2).reshape(len(product), -1).sum(1)

    def exact_kernel(self, params: Factored) -> Kernel[Distances]:
        """Subtracts each mean before anything else, so nothing cancels however far apart they are."""
        k, d = params.means.shape
        log_normalisers = self.log_normalisers(params.whiteners)[:, None]

        def evaluate(block: Rows) -> Distances:
            white = self.apply(params.whiteners, params.offsets(block))
            return Distances(log_normalisers, (white**2).sum(1), lambda *resp: self.moments(white, *resp))

        return Kernel(evaluate, per_lane=2 * k * (d + 1), shared=d)

    def moments(self, white: Float[Array, "k d rows"], resp: Array, scaled: Array) -> Moments:
        weighted = scaled[:, None] * white
        return Moments(resp.sum(1), scaled.sum(1), weighted.sum(2), self.second_moments(weighted, white))

    def fast_error(self, params: Factored, columns: Columns) -> Array:
        """Epsilon times the size of the terms that cancel in a typical row's squared distance."""
        reach = jnp.abs(params.centred_means(columns)) + jnp.sqrt(self.variances(params.factors))
        terms = self.apply(jnp.abs(params.whiteners), reach[:, :, None])
        return epsilon(terms) * (terms**2).sum((1, 2))

    def improve(self, params: Factored, statistics: Moments, limits: Limits) -> Factored:
        shifts, mass = jnp.zeros_like(statistics.first), statistics.mass[:, None]
        if "means" not in limits.fixed:
            shifts = jnp.where(has_weight(mass), statistics.first / safe_counts(mass), 0)
            params = params.moved(self.apply(params.factors, shifts[:, :, None])[:, :, 0])
        if "covariances" in limits.fixed:
            return params
        factors = self.refactor(params, statistics, shifts, limits)
        if limits.rounding is None:
            return self.with_factors(params, factors)
        lifted = partial(self._lifted, factors, limits.rounding, has_weight(statistics.counts))
        return self.with_factors(params, either(self.constraint.is_mixed, lifted, lambda: factors))

    def _lifted(self, factors: Array, floors: Float[Array, "d"], present: Bool[Array, "k"]) -> Array:
        """All components widened alike, which keeps the constraint, until none is under a floor."""
        ratios = jnp.where(present[:, None], floors[None] / self.variances(factors), 0)
        ratios = jnp.where(self.constraint.is_scale_free, ratios.max(0, keepdims=True), ratios.max())
        return _scaled(factors, jnp.sqrt(jnp.maximum(ratios, 1)))

    def is_on_floor(self, params: Factored, floors: Array) -> Array:
        is_reached = partial(is_on_floor, self.variances(params.factors), floors[None])
        return either(self.constraint.is_mixed, partial(is_reached, _MIXED_FLOOR_REACH), is_reached)

    def recentred(self, statistics: Moments, old: Factored, new: Factored) -> Moments:
        """A whitened row w becomes turn @ w + offsets."""
        turn = self.compose(new.whiteners, old.factors)
        offsets = self.apply(new.whiteners, old.less(new)[:, :, None])
        turned = self.apply(turn, statistics.first[:, :, None])
        first = turned + statistics.mass[:, None, None] * offsets
        crossed = self.second_moments(turned, offsets) + self.second_moments(offsets, first)
        return statistics._replace(
            first=first[:, :, 0], second=self.turned(turn, statistics.second) + crossed
        )

    def moved(self, params: Factored, steps: Steps, limits: Limits) -> Factored:
        moved = params
        if "means" not in limits.fixed:
            moved = params.moved(self.apply(params.factors, steps.each(params.means.shape[1], 1))[:, :, 0])
        if "covariances" in limits.fixed:
            return moved
        least = self.least_variances(params, steps.counts, limits)
        if limits.rounding is None or self.code.is_mixed:
            return self.with_factors(moved, self.moved_factors(params, least, steps))
        frozen, floors = at_origin(params), limits.rounding[None]
        old = self.variances(frozen.factors)
        # Where a component's rows are all equal in a column, they have no scatter, so a floor on the variance
        # alone would leave that column's correlations free.
        is_uncorrelated = old * self.precisions(frozen.whiteners) < _TIED_MARGIN
        is_tied = (old < _TIED_MARGIN * floors) & is_uncorrelated & (params.factors.ndim == 3)
        factors = self.moved_factors(params, jnp.where(is_tied, jnp.maximum(least, floors), least), steps)
        # In other columns, the step in the standard deviation becomes one in the root of the excess variance.
        # Variances are taken relative to the old ones, as a collapsed one's derivatives would overflow.
        is_floored = (floors > 0) & ~is_tied
        ratios = self.variances(_scaled(factors, jax.lax.rsqrt(old)))
        floored = above(jnp.ones_like(old), jnp.where(is_floored, floors / old, 0), jnp.sqrt(ratios) - 1)
        return self.with_factors(
            moved, _scaled(factors, jnp.sqrt(jnp.where(is_floored, floored / ratios, 1)))
        )

    def interior_start(self, params: Factored, limits: Limits) -> Factored:
        """By an M-step on rows that have exactly these means and covariances."""
        (k, d), ones = params.means.shape, jnp.ones_like(params.means[:, 0])
        shape_is_constraint = self.shared or "E" not in self.code
        if shape_is_constraint and limits.min_variance is None:
            if limits.rounding is None:
                return params
            growth = jnp.sqrt(jnp.maximum(limits.rounding[None] / self.variances(params.factors), 1))
            return self.with_factors(params, _scaled(params.factors, growth))
        white = jnp.broadcast_to(jnp.eye(d, dtype=ones.dtype), (k, d, d))
        moments = Moments(ones, ones, jnp.zeros_like(params.means), self.second_moments(white, white))
        return self.improve(params, moments, limits)

    def draw(self, key: Array, params: Factored, labels: Array) -> Array:
        def colour(block: tuple[Array, Array]) -> Array:
            noise, labels = block
            factors = params.factors if len(params.factors) == 1 else params.factors[labels]
            return self.apply(factors, noise[:, :, None])[:, :, 0]

        noise = jax.random.normal(key, (len(labels), params.means.shape[1]), params.means.dtype)
        return map_blocks(colour, (noise, labels), params.factors[0].size)


def _scaled(factors: Array, growth: Float[Array, "#k #d"]) -> Array:
    """The factors of columns that are each multiplied by a number."""
    return factors * growth.reshape(*growth.shape, *[1] * (factors.ndim - 2))
