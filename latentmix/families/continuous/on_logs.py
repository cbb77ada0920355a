"""What the log-normal family and its posterior share: each is a Gaussian one, given the logarithms."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns, summarise
from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Fast
from latentmix.families.continuous.rules import not_positive
from latentmix.families.health.degeneracy import Health
from latentmix.numerics.coordinates import Steps
from latentmix.parameters.fixed import Fixed


class OnLogs(Emission):
    """Its working parameters and statistics are those of `_inner`."""

    _excludes_zero = True

    @property
    @abstractmethod
    def _inner(self) -> Any: ...

    def _violations(self, x: Any) -> list[Violation]:
        return not_positive(x, "LogNormal")

    def _inside(self, rows: Rows) -> Rows:
        return rows.with_gaps_in(jnp.log(rows.filled(1)))

    def _fast_omitted(self, block: Rows) -> Array:
        return -jnp.log(block.filled(1)).sum(0)

    def _resolved_inner(self, columns: Columns, rows: Data, k: int) -> Any:
        logs = rows.mapped(self._inside)
        return self._inner._resolve(summarise(logs, columns.merged), logs, k)

    def _sample(self, key: Array, params: Any, labels: Array, covariates: Array | None) -> Array:
        return jnp.exp(self._inner._sample(key, params, labels, None))

    def _inner_paths(self, fixed: Fixed) -> Fixed:
        return fixed

    @property
    def _is_exchangeable(self) -> bool:
        return self._inner._is_exchangeable

    @property
    def _has_prior_locations(self) -> bool:
        return self._inner._has_prior_locations

    def _cost(self, k: int, n_columns: int) -> Cost:
        return self._inner._cost(k, n_columns)

    def _neutral_params(self, k: int) -> Any:
        return self._inner._neutral_params(k)

    def _start_coordinates(self, rows: Rows) -> Array:
        return self._inner._start_coordinates(self._inside(rows))

    def _start(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        return self._inner._start(params, statistics, self._inner_paths(fixed), active)

    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Any:
        return self._around(self._inner._kernel(params, fast, gaps), bool(fast))

    def _around(self, kernel: Any, is_fast: bool) -> Any:
        """With the Jacobian of the logarithm, which is what a fast kernel omits."""

        def evaluate(block: Rows) -> Any:
            found = kernel.evaluate(self._inside(block))
            return (
                found
                if is_fast
                else found._replace(log_prob=found.log_prob + self._fast_omitted(block)[None])
            )

        return kernel._replace(evaluate=evaluate)

    def _fast_error(self, params: Any) -> Array:
        return self._inner._fast_error(params)

    def _tensor_core_terms(self, params: Any) -> int:
        return self._inner._tensor_core_terms(params)

    def _update(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        return self._inner._update(params, statistics, self._inner_paths(fixed), active)

    def _recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        return self._inner._recentred(statistics, old, new)

    def _log_prior(self, params: Any, active: Active) -> Array | float:
        return self._inner._log_prior(params, active)

    def _unranked(self, params: Any, active: Active) -> Array | float:
        return self._inner._unranked(params, active)

    def _changes(self, old: Any, new: Any, shares: Array) -> list[Change]:
        return self._inner._changes(old, new, shares)

    def _health(self, params: Any, rows: Array) -> Health:
        return self._inner._health(params, rows)

    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any:
        return self._inner._apply_step(params, steps, self._inner_paths(fixed))

    def _extrapolated(self, params: Any, by: Any) -> Any:
        return self._inner._extrapolated(params, by)

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        return self._inner._interior_start(params, self._inner_paths(fixed))
