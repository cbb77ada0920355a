"""Discrete families whose columns are independent within a component, and what continuous ones share.

A subclass says what one cell is like. Each of its parameters has the axes ("k", "columns"), and its hooks
work cell by cell, on arrays that broadcast against each other.
"""

from abc import abstractmethod
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Cost, Emission
from latentmix.families.health.degeneracy import Health
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import diagonal_matrices, einsum, tiny
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import describe
from latentmix.parameters.fixed import Fixed

OPERATIONS_PER_CELL = 16


class CellFamily(Emission):
    _columns: Columns = resolved()

    @abstractmethod
    def _cell_moments(self, params: Any) -> tuple[Array, Array]:
        """The mean and the variance."""

    @abstractmethod
    def _draw(self, key: Array, params: Any) -> Array: ...

    def _errors(self, params: Any) -> Any:
        """Each parameter's standard error from one cell. By default it has one, which is the mean."""
        variance = self._cell_moments(params)[1]
        return type(params)(jnp.sqrt(jnp.maximum(variance, tiny(variance))))

    def _log_zero_probs(self, params: Any) -> Array:
        """For counts, which `ZeroInflated` can take."""
        raise NotImplementedError

    # What follows from that

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(len(self._parameters) * k * n_columns, OPERATIONS_PER_CELL * k * n_columns)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return [Change(steps, shares[:, None]) for steps in self._distances(old, new)]

    def _distances(self, old: Any, new: Any) -> list[Array]:
        return standardised(jax.tree.map(jnp.subtract, new, old), self._errors(old), self._errors(new))

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any:
        return stepped(describe(self._parameters, params), self._errors(at_origin(params)), steps, fixed)

    def _extrapolated(self, params: Any, by: Any) -> Any:
        return describe(self._parameters, params).extrapolated(by)

    def _health(self, params: Any, rows: Array) -> Health:
        def divergence(hosts: Array) -> Array:
            return (jnp.hstack(self._distances(take(params, hosts), params)) ** 2).sum(1)

        return Health.of_bounded(divergence, len(rows), self._columns)

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        return self._draw(key, take(params, labels)).astype(params[0].dtype)

    def _fill(self, params: Any, block: Rows, resp: Array) -> Array:
        return einsum("kd,kn->dn", self._cell_moments(params)[0], resp)

    def _condition(self, params: Any, row: Rows, kept: Array) -> tuple[Emission, Any]:
        return type(self)(), jax.tree.map(lambda leaf: leaf[:, kept], params)

    def _moments(self, params: Any) -> tuple[Array, Array]:
        means, variances = self._cell_moments(params)
        return means, diagonal_matrices(variances)


def standardised(differences: Any, old_errors: Any, new_errors: Any) -> list[Array]:
    """Differences of parameters in the Fisher metric, at whichever end makes them shorter."""
    return list(map(jnp.divide, differences, map(jnp.maximum, old_errors, new_errors)))


def stepped(described: Any, errors: Any, steps: Steps, fixed: Fixed) -> Any:
    """Parameters after steps that are in units of their standard errors."""

    def moved(entry: Any, error: Array) -> Array:
        domain, frozen = entry.domain, at_origin(entry.value)
        slope = jax.jvp(lambda by: domain.moved(frozen, by), (0 * frozen,), (jnp.ones_like(frozen),))[1]
        unit = jnp.minimum(error / jnp.maximum(slope, tiny(slope)), domain.longest_unit)
        return domain.moved(entry.value, unit * steps.each(frozen.shape[1]))

    return described.mapped(moved, errors, fixed=fixed)
