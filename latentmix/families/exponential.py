"""Exponential families whose columns are independent within a component.

A subclass says what one cell is like, and the rest of a family is derived here. Each of its parameters has
the axes ("k", "columns"). Its hooks work cell by cell, on arrays that broadcast against each other.
It may also override `_kernel` and `_update`, for speed or for more digits.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.health.degeneracy import Health
from latentmix.families.profiles import DensityOnly, MassOnly, Profile
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import diagonal_matrices, einsum, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import describe
from latentmix.parameters.fixed import Fixed

_OPERATIONS_PER_CELL = 16


class CellSums(NamedTuple):
    counts: Float[Array, "k"]
    exposures: Float[Array, "k d"]
    """The weight of the observed cells."""
    totals: Any
    """(k, d) for each sufficient statistic."""


class ExponentialFamily(Emission):
    _columns: Columns = resolved()
    _means: Any = resolved()
    """(d,) for each sufficient statistic, over all the rows."""

    # What a subclass gives, beside `_parameters` and `_violations`

    @abstractmethod
    def _cell_log_prob(self, params: Any, x: Array) -> Array: ...

    def _sufficient(self, x: Array) -> Any:
        """The sufficient statistic, or a tuple of them."""
        return x

    @abstractmethod
    def _from_means(self, means: Any) -> Any:
        """The parameters under which the sufficient statistics have these means, strictly in their domain."""

    @abstractmethod
    def _cell_moments(self, params: Any) -> tuple[Array, Array]:
        """The mean and the variance."""

    @abstractmethod
    def _draw(self, key: Array, params: Any) -> Array: ...

    # What follows from that

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(len(self._parameters) * k * n_columns, _OPERATIONS_PER_CELL * k * n_columns)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        def on_block(block: Rows) -> CellSums:
            return self._sums(block, block.filled(columns.centre[:, None]), block.weights[None])

        _, exposures, totals = rows.sum(on_block, per_lane=0, shared=4 * len(columns.centre))
        means = jax.tree.map(lambda total: (total / safe_counts(exposures))[0], totals)
        return self._replace(_columns=columns, _means=means)

    def _neutral_params(self, k: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.tile(leaf[None], (k, 1)), self._from_means(self._means))

    def _start_coordinates(self, rows: Rows) -> Array:
        return (rows.x - self._columns.centre[:, None]) / self._columns.spread[:, None]

    def _start(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        """With a little of the overall mean, as EM is slow to leave a boundary."""
        counts, exposures, totals = statistics
        extra = jnp.minimum(0.5, 0.01 * exposures)
        totals = jax.tree.map(lambda total, mean: total + extra * mean[None], totals, self._means)
        return self._update(params, CellSums(counts, exposures + extra, totals), fixed, active)

    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), by_cell = params[0].shape, jax.tree.map(lambda leaf: leaf[:, :, None], params)

        def evaluate(block: Rows) -> Evaluation:
            # Any value in the support will do for a missing cell, which counts for nothing.
            x = block.filled(jax.lax.stop_gradient(self._cell_moments(by_cell)[0][0]))
            cells = jnp.where(block.missing[None], 0, self._cell_log_prob(by_cell, x[None]))
            return Evaluation(cells.sum(1), partial(self._sums, block, x))

        return Kernel(evaluate, 2 * k * (d + 1), 2 * d)

    def _sums(self, block: Rows, x: Float[Array, "d rows"], resp: Float[Array, "k rows"]) -> CellSums:
        def total(values: Array) -> Array:
            return einsum("kn,dn->kd", resp, jnp.where(block.missing, 0, values))

        return CellSums(resp.sum(1), total(block.observed), jax.tree.map(total, self._sufficient(x)))

    def _update(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        if "" in fixed:
            return params
        if fixed:
            raise ValueError(
                f"the M-step of {self} changes all its parameters together, so EM cannot fix only some; "
                "fix them all, or pass method=lm.GeneralizedEM()."
            )
        _, exposures, totals = statistics
        new = self._from_means(jax.tree.map(lambda total: total / safe_counts(exposures), totals))
        return jax.tree.map(partial(jnp.where, has_weight(exposures) & active[:, None]), new, params)

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return [Change(steps, shares[:, None]) for steps in self._distances(old, new)]

    def _distances(self, old: Any, new: Any) -> list[Array]:
        """In the Fisher metric for one parameter; and for more, in that of a normal with the same moments."""
        (old_mean, old_variance), (mean, variance) = self._cell_moments(old), self._cell_moments(new)
        larger = jnp.maximum(jnp.maximum(old_variance, variance), tiny(variance))
        steps = [(mean - old_mean) * jax.lax.rsqrt(larger), (variance - old_variance) / (2**0.5 * larger)]
        return steps[: len(self._parameters)]

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any:
        return describe(self._parameters, params).moved(lambda value: steps.each(value.shape[1]), fixed)

    def _extrapolated(self, params: Any, by: Any) -> Any:
        return describe(self._parameters, params).extrapolated(by)

    def _health(self, params: Any, rows: Array) -> Health:
        def divergence(hosts: Array) -> Array:
            return (jnp.hstack(self._distances(take(params, hosts), params)) ** 2).sum(1)

        return Health.of_bounded(divergence, len(rows), self._columns)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        def marginal(column: int) -> Any:
            def density(x: np.ndarray) -> np.ndarray:
                with jax.enable_x64(True):
                    own = jax.tree.map(lambda leaf: leaf[None, :, column], published)
                    return np.nan_to_num(np.exp(self._cell_log_prob(own, np.asarray(x, float))))  # type: ignore[arg-type]

            return (
                MassOnly(density)
                if self._measures(n_columns)[column] is Measure.PROBABILITY
                else DensityOnly(density)
            )

        return [Profile("point", np.asarray(self._cell_moments(published)[0], float), marginal)]

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        return self._draw(key, jax.tree.map(lambda leaf: leaf[labels], params)).astype(params[0].dtype)

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        return einsum("kd,kn->dn", self._cell_moments(params)[0], resp)

    def _condition(self, params: Any, row: Rows, kept: Array) -> tuple[Emission, Any]:
        return type(self)(), jax.tree.map(lambda leaf: leaf[:, kept], params)

    def _moments(self, params: Any) -> tuple[Array, Array]:
        means, variances = self._cell_moments(params)
        return means, diagonal_matrices(variances)
