"""A model bound to its data, and the guard that chooses between its two kernels."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import summarise
from latentmix.data.rows import Rows
from latentmix.data.table import Table
from latentmix.families.base import Change
from latentmix.methods.base import Update
from latentmix.models.base import Model
from latentmix.numerics.batching import any_lane, zeros_like_result
from latentmix.numerics.pytree import Record, static

# The fast kernel's largest estimated error in a log-density.
_FAST_ERROR_LIMIT = {jnp.dtype("float32"): 1e-3, jnp.dtype("float64"): 1e-8}


class Problem(Record):
    model: Model
    rows: Rows
    sample: Rows
    """A bounded stand-in for `rows`."""
    total_weight: Float[Array, ""]
    row_weight: Float[Array, ""]
    """The weight that counts as one row: one, unless the weights are on a smaller scale."""
    valid: Bool[Array, ""]
    try_fast: bool = static()
    running: Bool[Array, ""] | bool = True
    """A restart that has finished has no say in the choice of kernel."""

    def in_lanes(self, lanes: int) -> "Problem":
        """The same problem, with blocks sized for this many restarts at once."""
        return self._replace(rows=self.rows._replace(lanes=lanes), sample=self.sample._replace(lanes=lanes))

    def update(self, params: Any) -> Update:
        """One EM step, by the fast kernel where that is accurate for both its input and its output."""
        update = self._guarded(params) if self.try_fast else self._pass(params, fast=False)
        return update._replace(params=self.model._revive(update.params, update.statistics, self.sample))

    def changes(self, old: Any, new: Any) -> list[Change]:
        return self.model._changes(old, new)

    def _pass(self, params: Any, fast: bool) -> Update:
        objective, statistics = self.model._expect(params, self.rows, fast)
        return Update(objective, statistics, self.model._maximize(params, statistics))

    def _guarded(self, params: Any) -> Update:
        exact = jax.jit(partial(self._pass, fast=False))

        def unsafe(params: Any) -> Array:
            accurate = self.model._fast_error(params) < _FAST_ERROR_LIMIT[self.total_weight.dtype]
            return any_lane(self.running & self.valid & ~accurate)

        def attempt() -> tuple[Update, Array]:
            update = self._pass(params, fast=True)
            return update, unsafe(update.params)

        def decline() -> tuple[Update, Array]:
            return zeros_like_result(exact, params), jnp.array(True)

        update, redo = jax.lax.cond(unsafe(params), decline, attempt)
        return jax.lax.cond(redo, lambda: exact(params), lambda: update)


def pose(model: Model, table: Table, sample_rows: int, try_fast: bool) -> Problem:
    """Bind a model to a table. `valid` repeats, as data, the checks that traced input escapes."""
    rows = table.rows
    total_weight = rows.weights.sum()
    n_present = (rows.weights > 0).sum()
    finite = jnp.isfinite(rows.limits()).all() & jnp.isfinite(total_weight)
    return Problem(
        model=model._resolve(summarise(rows, jnp.asarray(table.merged))),
        rows=rows,
        sample=jax.lax.stop_gradient(rows.sample(sample_rows)),
        total_weight=total_weight,
        row_weight=jnp.minimum(total_weight / n_present.astype(total_weight.dtype), 1),
        valid=finite & (rows.weights.min() >= 0) & (n_present > 0),
        try_fast=try_fast,
    )
