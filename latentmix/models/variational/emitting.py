"""What variational models with a family share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data
from latentmix.families.conjugate.base import Posterior
from latentmix.families.conjugate.views import plain_of, posterior_of
from latentmix.families.health.collapse import floor_gains
from latentmix.families.health.degeneracy import judge
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.emitting import Emitting
from latentmix.models.starts.partitions import varied_size
from latentmix.models.variational.base import Variational

# An unused component still gets a little of every row, and one that holds an outlier gets a whole one.
_UNUSED_ROWS = 0.5


class VariationalEmitting(Variational, Emitting, repr=False):
    @property
    def k(self) -> int:
        return self.model.k

    @property
    def _n_components(self) -> int:
        return self.k

    @property
    def _n_used(self) -> Any:
        return self.model._n_used

    @property
    def _is_exchangeable(self) -> bool:
        return self.model._is_exchangeable

    def _padded(self, k: int) -> Self:
        return self._replace(model=self.model._padded(k))

    @property
    def _emission(self) -> Posterior:
        return posterior_of(self.model.family)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        with jax.ensure_compile_time_eval():
            plain = None if params is None else self._of_family(self.mean_params(params))
        return self._replace(model=self.model._replace(family=self.model.family._inspect(data, plain)))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        family = plain_of(self._emission._resolve(columns, rows, self.k))
        return self._replace(model=self.model._replace(family=family))

    def _start_size(self, index: Array) -> Array:
        """A spare component can settle on a few rows, where the bound would be higher without it."""
        return varied_size(index, self._n_used)

    def _diagnose(self, params: Any, counts: Array, row_weight: Array) -> Diagnostics:
        unused = (counts < _UNUSED_ROWS * row_weight) & (counts < counts.max())
        rows = jnp.where(unused, 0, counts / row_weight)
        health = self._emission._health(self._of_family(params), rows)
        # The bound is finite and charges for each component, so a small one has earned its place.
        never = jnp.zeros_like(unused)
        gains = floor_gains(health.widths, rows)
        found = judge(health, rows)._replace(small=never, spurious=never, spurious_gain=gains)
        return Diagnostics(effective_counts=counts, inactive=unused, empty=never, **found._asdict())
