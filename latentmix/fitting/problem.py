"""A model bound to its data, and the guard that chooses between its two kernels."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.batches import Batches
from latentmix.data.columns import Columns, summarise
from latentmix.data.fixed import Fixed
from latentmix.data.rows import Rows
from latentmix.data.survey import broken_rows
from latentmix.data.table import Table, is_in_range
from latentmix.families.base import Change
from latentmix.fitting.plan import Plan
from latentmix.fitting.surface import Surface
from latentmix.methods.base import Report, Update
from latentmix.models.base import Model
from latentmix.numerics.batching import any_lane, zeros_like_result
from latentmix.numerics.linalg import epsilon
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
    """The weight that counts as one row: one if the weights are frequencies, else their mean."""
    fast_constant: Float[Array, ""] | float
    valid: Bool[Array, ""]
    try_fast: bool = static()
    fixed: Fixed = static()
    running: Bool[Array, ""] | bool = True
    """A restart that has finished has no say in the choice of kernel."""
    batches: Batches | None = None
    check: Rows | None = None
    """Where `rows` is a sample: another, on which runs are compared, as the best fit to one is an overfit."""

    def in_lanes(self, lanes: int) -> "Problem":
        """The same problem, with blocks sized for this many restarts at once."""
        return self._replace(rows=self.rows._replace(lanes=lanes), sample=self.sample._replace(lanes=lanes))

    def on_sample(self, columns: Columns, size: int) -> "Problem":
        """The same problem on a stand-in of about this many rows."""
        if self.rows.tracks is None:
            rows, check = self.sample, self.model._stand_in(self.rows, columns, 2 * size)
        else:
            rows, check = self.rows.in_windows(size), self.rows.in_windows(2 * size)
        return self._replace(
            check=check,
            rows=rows,
            sample=rows,
            row_weight=self.total_weight / (rows.weights > 0).sum().astype(rows.weights.dtype),
            fast_constant=self.model._fast_constant(rows) if self.try_fast else 0.0,
        )

    def update(self, params: Any) -> Update:
        """One EM step, by the fast kernel where that is accurate for both its input and its output."""
        update = self._guarded(params) if self.try_fast else self._pass(params, fast=False)
        return update._replace(params=self.rearranged(update.params, update.statistics.counts))

    def changes(self, old: Any, new: Any) -> list[Change]:
        return self.model._changes(old, new)

    def extrapolated(self, params: Any, by: Any) -> Any:
        return self.model._extrapolated(params, by)

    def probes(self, params: Any) -> list[Any]:
        return self.model._probes(params, self.fixed)

    def rounding(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        return epsilon(objective) * (jnp.abs(objective) + self.total_weight)

    def rearranged(self, params: Any, counts: Float[Array, "k"]) -> Any:
        return self.model._rearrange(params, counts, self.sample, self.fixed)

    def entered(self, params: Any) -> Any:
        return self.model._entered(params, self.fixed)

    def unknown(self, params: Any) -> Report:
        """The report on parameters that have not been evaluated."""
        infinity = jnp.full_like(self.total_weight, jnp.inf)
        return Report(
            params, -infinity, jnp.zeros(self.model._n_components, infinity.dtype), infinity, infinity
        )

    def surface(self, params: Any, calibrate: bool = True) -> Surface:
        params = self.model._calibrated(params, self.sample) if calibrate else params
        return Surface(self.model, self.rows, params, self.total_weight, self.fixed, self.running)

    def n_batches(self, batch_size: int) -> Int[Array, ""]:
        assert self.batches is not None
        return self.batches.per_epoch(self.rows, batch_size)

    def batch(self, batch_size: int, number: Int[Array, ""]) -> "Problem":
        """A random stand-in for the rows. All restarts get the same ones."""
        assert self.batches is not None
        return self._replace(rows=self.batches.draw(self.rows, batch_size, number))

    def _pass(self, params: Any, fast: bool) -> Update:
        objective, statistics = self.model._expect(params, self.rows, fast)
        objective = objective + self.model._penalty(params) + (self.fast_constant if fast else 0)
        return Update(objective, statistics, self.model._maximize(params, statistics, self.fixed))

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


def pose(model: Model, table: Table, plan: Plan, fixed: Fixed) -> Problem:
    """Bind a model to a table."""
    rows = table.rows
    columns = summarise(rows, jnp.asarray(table.merged))
    model = model._resolve(columns, rows)
    total_weight = rows.weights.sum()
    mean_weight = total_weight / (rows.weights > 0).sum().astype(total_weight.dtype)
    return Problem(
        model=model,
        rows=rows,
        sample=jax.lax.stop_gradient(model._stand_in(rows, columns, plan.sample_rows)),
        total_weight=total_weight,
        row_weight=jnp.where((rows.weights == jnp.round(rows.weights)).all(), 1, mean_weight),
        fast_constant=model._fast_constant(rows) if plan.try_fast else 0.0,
        valid=jnp.array(True) if table.is_checked else _is_valid(model, rows),
        try_fast=plan.try_fast,
        fixed=fixed,
    )


def _is_valid(model: Model, rows: Rows) -> Bool[Array, ""]:
    """Repeat, as data, the checks that traced input escapes."""

    def count_broken(block: Rows) -> Array:
        return broken_rows(model._violations(block.x), block.x).sum()

    valid = is_in_range(rows) & (rows.sum(count_broken, per_lane=0, shared=2 * len(rows.x)) == 0)
    return valid if rows.labels is None else valid & (rows.labels < model._n_components).all()
