"""The Gaussian family."""

import math
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.parameters import check_type, finite_values, parameter_array
from latentmix.data.rows import Rows
from latentmix.families.base import Change, Cost, Degeneracy, Evaluation, Family, Kernel
from latentmix.families.gaussian.degeneracy import judge
from latentmix.families.gaussian.dense import Dense
from latentmix.families.gaussian.diagonal import Diagonal
from latentmix.families.gaussian.structure import (
    Factored,
    Moments,
    Structure,
    centred_means,
    has_weight,
    safe_counts,
)
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import epsilon
from latentmix.numerics.pytree import resolved, static

_STRUCTURES: dict[str, Structure] = {
    "full": Dense(shared=False),
    "tied": Dense(shared=True),
    "diag": Diagonal(spherical=False),
    "spherical": Diagonal(spherical=True),
}


class GaussianParams(NamedTuple):
    """Parameters of k Gaussians over d columns.

    Attributes:
        means: (k, d).
        covariances: (k, d, d) if full, (d, d) if tied, (k, d) if diag, (k,) if spherical.
    """

    means: Float[Array, "k d"]
    covariances: Float[Array, "..."]


@final
class Gaussian(Family):
    """Multivariate normal components.

    Args:
        covariance: `"full"` for any covariance, `"tied"` for one that all components share,
            `"diag"` for a variance per column, or `"spherical"` for one variance per component.

    Example:
        >>> import latentmix as lm
        >>> lm.Mixture(lm.Gaussian("diag"), k=3)
        Mixture(family=Gaussian(covariance='diag'), k=3)
    """

    covariance: str = static(default="full")
    _columns: Columns = resolved()

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, str) or self.covariance not in _STRUCTURES:
            raise ValueError(f"covariance must be one of {list(_STRUCTURES)}, not {self.covariance!r:.60}.")

    @property
    def _structure(self) -> Structure:
        return _STRUCTURES[self.covariance]

    def n_parameters(self, k: int, n_columns: int) -> int:
        return k * n_columns + self._structure.n_parameters(k, n_columns)

    def cost(self, k: int, n_columns: int) -> Cost:
        stored = k * n_columns + math.prod(self._structure.shape(k, n_columns))
        operations = 4 * (k * n_columns + self.n_parameters(k, n_columns))
        return Cost(stored, operations, self._structure.update_cost(k, n_columns))

    def as_params(self, params: Any, k: int, path: str) -> tuple[GaussianParams, int]:
        check_type(params, GaussianParams, path)
        means = parameter_array(params.means, (k, None), f"{path}.means")
        d = means.shape[1]
        covariances = parameter_array(params.covariances, self._structure.shape(k, d), f"{path}.covariances")
        return GaussianParams(means, covariances), d

    def check_values(self, params: GaussianParams, path: str) -> None:
        finite_values(params.means, f"{path}.means")
        covariances = finite_values(params.covariances, f"{path}.covariances")
        if covariances is not None and not (valid := self._structure.is_valid(covariances)).all():
            raise ValueError(
                f"{path}.covariances is not symmetric and positive definite for component {valid.argmin()}; "
                "make it symmetric, or add to its diagonal."
            )

    def resolve(self, columns: Columns) -> Self:
        return self._replace(_columns=columns)

    def to_working(self, params: GaussianParams) -> Factored:
        return self._factored(params.means, self._structure.factor(params.covariances, params.means.shape[1]))

    def publish(self, params: Factored) -> GaussianParams:
        return GaussianParams(params.means, self._structure.covariances(params.factors))

    def neutral(self, k: int) -> Factored:
        factors = self._structure.axis_aligned(self._structure.start_scales(self._columns), k)
        return self._factored(jnp.tile(self._columns.centre[None], (k, 1)), factors)

    def start_coordinates(self, x: Array) -> Array:
        return (x - self._columns.centre[:, None]) / self._structure.start_scales(self._columns)[:, None]

    def exact_kernel(self, params: Factored) -> Kernel:
        """Subtracts each mean before anything else, so nothing cancels however far apart they are."""
        k, d = params.means.shape
        log_normalisers = self._structure.log_normalisers(params)[:, None]

        def evaluate(block: Rows) -> Evaluation:
            offsets = (block.x[None] - params.means[:, :, None]) - params.remainders[:, :, None]
            white = self._structure.apply(params.whiteners, offsets)

            def sums(resp: Array) -> Moments:
                weighted = resp[:, None] * white
                return Moments(resp.sum(1), weighted.sum(2), self._structure.second_moments(weighted, white))

            return Evaluation(log_normalisers - 0.5 * (white**2).sum(1), sums)

        return Kernel(evaluate, lambda moments: moments, per_lane=2 * k * (d + 1), shared=d)

    def fast_kernel(self, params: Factored) -> Kernel:
        return self._structure.fast_kernel(params, self._columns)

    def fast_error(self, params: Factored) -> Array:
        """Epsilon times the size of the terms that cancel in a typical row's squared distance."""
        structure = self._structure
        reach = jnp.abs(centred_means(params, self._columns)) + jnp.sqrt(structure.variances(params.factors))
        terms = structure.apply(jnp.abs(params.whiteners), reach[:, :, None])
        return epsilon(terms) * (terms**2).sum(1).max()

    def update(self, params: Factored, statistics: Moments) -> Factored:
        structure, counts = self._structure, statistics.counts[:, None]
        shifts = jnp.where(has_weight(counts), statistics.first / safe_counts(counts), 0)
        steps = params.remainders + structure.apply(params.factors, shifts[:, :, None])[:, :, 0]
        means = params.means + steps
        remainders = steps - (means - params.means)

        def ridge(variances: Array) -> Array:
            shortfall = jnp.maximum(structure.floors(self._columns)[None] - variances, 0)
            return shortfall + self._rounding_ridge(remainders, variances, statistics.counts)

        factors = structure.refactor(params, statistics, shifts, ridge)
        return Factored(means, remainders, factors, structure.invert(factors))

    def changes(self, old: Factored, new: Factored, shares: Array) -> list[Change]:
        moves = (new.means - old.means) + (new.remainders - old.remainders)
        steps = self._structure.apply(old.whiteners, moves[:, :, None])[:, :, 0]
        return [Change(steps, shares[:, None]), self._structure.change(old, new, shares)]

    def degeneracy(self, params: Factored, rows: Array) -> Degeneracy:
        structure, kernel = self._structure, self.exact_kernel(params)
        rounding = self._rounding_ridge(params.remainders, structure.variances(params.factors), rows)
        ridges = structure.floors(self._columns)[None] + rounding
        at_means = map_blocks(
            lambda x: kernel.evaluate(Rows.unweighted(x.T)).log_prob.T, params.means, kernel.per_lane
        )
        return judge(structure, params, self._columns, rows, ridges, at_means.T)

    def sample(self, key: Array, params: Factored, labels: Array) -> Array:
        def draw(block: tuple[Array, Array]) -> Array:
            noise, labels = block
            factors = params.factors if len(params.factors) == 1 else params.factors[labels]
            return params.means[labels] + self._structure.apply(factors, noise[:, :, None])[:, :, 0]

        noise = jax.random.normal(key, (len(labels), params.means.shape[1]), params.means.dtype)
        return map_blocks(draw, (noise, labels), params.factors[0].size)

    def _factored(self, means: Array, factors: Array) -> Factored:
        return Factored(means, jnp.zeros_like(means), factors, self._structure.invert(factors))

    def _rounding_ridge(self, remainders: Array, variances: Array, counts: Array) -> Array:
        """Enough variance that a component still covers its rows once its parameters are rounded."""
        misses = remainders**2
        if len(variances) < len(misses):
            misses = (counts[:, None] * misses).sum(0, keepdims=True) / counts.sum()
        return misses + self._structure.jitter(misses.shape[1]) * epsilon(misses) * variances
