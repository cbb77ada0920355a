"""A model bound to its data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns, summarise
from latentmix.data.input.cells import broken_rows
from latentmix.data.layout.coreset import coreset
from latentmix.data.layout.rows import Data, Rows, row_weight
from latentmix.data.layout.table import Table, is_in_range
from latentmix.families.base import Change
from latentmix.fitting import guard
from latentmix.fitting.plan import Plan
from latentmix.fitting.surface import Surface
from latentmix.methods.base import Report, Update
from latentmix.models.base.abilities import EMStep, Gradients, supported
from latentmix.models.base.model import Model, rows_needed
from latentmix.numerics.batching import highest_lane
from latentmix.numerics.derivatives import constant_where
from latentmix.numerics.linalg import epsilon, tiny
from latentmix.numerics.pytree import Record, same_structure, static
from latentmix.parameters.fixed import Fixed

# Samples are drawn from the stand-ins of the parts, which together hold this many times as much.
_OVERSAMPLING = 4


class Problem(Record):
    model: Model
    rows: Data
    sample: Rows
    """A bounded stand-in for `rows`."""
    total_weight: Float[Array, ""]
    row_weight: Float[Array, ""]
    """The weight that counts as one row."""
    n_present: Float[Array, ""]
    fast_constant: Float[Array, ""] | float
    valid: Bool[Array, ""]
    try_fast: bool = static()
    fixed: Fixed = static()
    running: Bool[Array, ""] | bool = True
    """A restart that has finished has no say in the choice of kernel."""
    key: Array | None = None
    preview: Rows | None = None
    """For minibatches: what draws them, and a sample on which an E-step can be taken."""
    restart_mesh: Mesh | None = static(default=None)
    is_whole: bool = static(default=True)
    """False where `rows` only stands in for data in parts, to begin the runs."""
    check: Rows | None = None
    """Where `rows` is a sample: another, on which runs are compared, as the best fit to one is an overfit."""

    def in_lanes(self, lanes: int) -> "Problem":
        """The same problem, with blocks sized for this many restarts at once."""
        return self._replace(rows=self.rows._replace(lanes=lanes), sample=self.sample._replace(lanes=lanes))

    @property
    def em(self) -> EMStep:
        return supported(self.model._em)

    @property
    def gradients(self) -> Gradients:
        return supported(self.model._gradients)

    @property
    def n_restart_devices(self) -> int:
        return 1 if self.restart_mesh is None else self.restart_mesh.size

    @property
    def needed_share(self) -> Float[Array, ""]:
        return float(rows_needed(self.model, len(self.sample.x))) / self.n_present

    @property
    def has_whole_epochs(self) -> bool:
        return self.rows.has_whole_epochs

    def objective(self, params: Any) -> Float[Array, ""]:
        return self.expect(params)[0] + self.model._objective.penalty(params)

    def on_sample(self, at_hand: Rows, columns: Columns, size: int) -> "Problem":
        """The same problem on a stand-in of about this many rows."""
        rows = self.sample if at_hand.tracks is None else at_hand.in_windows(size)
        n_present = rows.weight_sums()[1]
        return self._replace(
            check=_shrunk(self.model, columns, at_hand, 2 * size),
            rows=rows,
            sample=rows,
            row_weight=self.total_weight / n_present,
            n_present=n_present,
            fast_constant=guard.fast_kernel(self.model).constant(rows) if self.try_fast else 0.0,
        )

    def expect(self, params: Any) -> tuple[Float[Array, ""], Any]:
        """By the exact kernel."""
        return self.rows.total(lambda part: self.model._expect(params, part, False))

    def update(self, params: Any) -> Update:
        update = self.blended_update(params, lambda statistics: statistics)
        return update._replace(params=self.rearranged(update.params, update.statistics.counts))

    def blended_update(self, params: Any, blend: Callable[[Any], Any]) -> Update:
        """By the fast kernel where that is accurate for both the input and the output."""

        def completed(objective: Array, statistics: Any) -> Update:
            improved = self.em.maximize(params, blend(statistics), self.fixed)
            return Update(objective + self.model._objective.penalty(params), statistics, improved)

        def step(exact: guard.ComponentMask) -> Update:
            return completed(*guard.expect(self.model, params, self.rows, self.fast_constant, exact))

        def needs_exact(params: Any) -> guard.ComponentMask:
            return self.running & self.valid & guard.inaccurate(self.model, params)

        if not self.try_fast:
            return completed(*self.expect(params))
        return guard.guarded_step(step, needs_exact, params)

    def tempered(self, params: Any, temperature: Array) -> tuple[Float[Array, ""], Any]:
        expect = supported(self.em.tempered, str(self.model))
        of_data, statistics = self.rows.total(lambda part: expect(params, part, temperature))
        return of_data + self.model._objective.penalty(params), statistics

    def maximized(self, params: Any, statistics: Any) -> Any:
        return self.rearranged(self.em.maximize(params, statistics, self.fixed), statistics.counts)

    def published(self, params: Any) -> Any:
        return self.model._publish(params)

    def working(self, published: Any, like: Any) -> Any:
        params = self.model._to_working(self.fixed.restore(self.published(like), published))
        has_row_state = not same_structure(params, like)
        return self.em.with_row_state(params, self.rows.outline) if has_row_state else params

    def recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        return self.em.recentred(statistics, old, new)

    def previewed(self, params: Any) -> tuple[Float[Array, ""], Any]:
        assert self.preview is not None
        objective, statistics = self.model._expect(params, self.preview._replace(is_part=True), False)
        return objective + self.model._objective.penalty(params), statistics

    def per_unit_weight(self, gain: Float[Array, ""], params: Any) -> Float[Array, ""]:
        return gain / (self.total_weight * self.model._objective.unit(params))

    def changes(self, old: Any, new: Any) -> list[Change]:
        # A relative change has no derivative where a probability stays at zero.
        is_zero = jax.tree.map(
            lambda a, b: jnp.maximum(abs(a), abs(b)) <= tiny(self.total_weight) ** 0.5, old, new
        )
        old, new = (jax.tree.map(constant_where, is_zero, params) for params in (old, new))
        return self.em.changes(old, new, self.sample)

    def extrapolated(self, params: Any, by: Any) -> Any:
        assert self.em.extrapolated is not None
        return self.em.extrapolated(params, by)

    def probes(self, params: Any) -> list[Any]:
        return self.em.probes(params, self.fixed)

    def rounding(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        return epsilon(objective) * (jnp.abs(objective) + self.total_weight)

    def rearranged(self, params: Any, counts: Float[Array, "k"]) -> Any:
        return em.rearranged(params, counts, self.sample, self.fixed) if (em := self.model._em) else params

    def interior_start(self, params: Any) -> Any:
        return self.gradients.interior_start(params, self.fixed)

    def unknown(self, params: Any) -> Report:
        """The report on parameters that have not been evaluated."""
        infinity = jnp.full_like(self.total_weight, jnp.inf)
        return Report(
            params, -infinity, jnp.zeros(self.model._n_components, infinity.dtype), infinity, infinity
        )

    def surface(self, params: Any, calibrate: bool = True) -> Surface:
        params = self.gradients.calibrated(params, self.sample) if calibrate else params
        return Surface(self.model, self.rows, params, self.total_weight, self.fixed, self.running)

    def over_batches(
        self, function: Callable[[Any, Any, Array], Any], carry: Any, size: int, epoch: Int[Array, ""]
    ) -> Any:
        """All restarts get the same batches."""

        assert self.key is not None
        key = jax.random.fold_in(self.key, highest_lane(epoch))

        def on_batch(carried: tuple[Array, Any], batch: Data, share: Array) -> tuple[Array, Any]:
            number, carry = carried
            reseeded = self.model._objective.reseeded
            model = reseeded(jax.random.fold_in(key, number)) if reseeded else self.model
            return number - 1, function(carry, self._replace(model=model, rows=batch), share)

        # Downward, as parts fold their own numbers into the same key.
        return self.rows.over_batches(on_batch, (jnp.int32(2**31 - 1), carry), size, key)[1]


def resolved(model: Model, table: Table) -> tuple[Model, Columns]:
    columns = summarise(table.rows, jnp.asarray(table.merged) if table.is_checked else None)
    return model._resolve(columns, table.rows), columns


def make_problem(model: Model, table: Table, plan: Plan, fixed: Fixed) -> Problem:
    """Bind a model to a table."""
    return make_resolved_problem(*resolved(model, table), table, plan, fixed)[0]


def make_resolved_problem(
    model: Model, columns: Columns, table: Table, plan: Plan, fixed: Fixed
) -> tuple[Problem, Rows]:
    """With the rows at hand: all of them, unless they are in parts and more than a sample."""

    def sums(part: Rows) -> Any:
        constant = guard.fast_kernel(model).constant(part) if plan.try_fast else None
        return part.weight_sums(), constant, None if table.is_checked else _n_invalid(model, part)

    size = None if plan.is_small else _OVERSAMPLING * plan.sample_rows
    (weights, constant, n_invalid), at_hand = table.rows.digest(sums, partial(_shrunk, model, columns), size)
    problem = Problem(
        model=model,
        rows=table.rows,
        sample=_stand_in(model, at_hand, columns, plan.sample_rows),
        total_weight=weights[0],
        row_weight=row_weight(*weights),
        n_present=weights[1],
        fast_constant=0.0 if constant is None else constant,
        valid=jnp.array(True) if table.is_checked else is_in_range(table.rows) & (n_invalid == 0),
        try_fast=plan.try_fast,
        fixed=fixed,
    )
    return problem, at_hand


def _stand_in(model: Model, rows: Rows, columns: Columns, size: int) -> Rows:
    """The sample from which starts are drawn and coordinates scaled."""
    starts = model._starts
    if starts.sample is not None:
        return starts.sample(rows, columns, size)
    return coreset(rows, columns.centre, starts.scales(columns), size, model._n_components)


def _shrunk(model: Model, columns: Columns, rows: Rows, size: int) -> Rows:
    """A stand-in on which an E-step can be taken."""
    return _stand_in(model, rows, columns, size) if rows.tracks is None else rows.in_windows(size)


def _n_invalid(model: Model, rows: Rows) -> Float[Array, ""]:
    """Repeat, as data, the checks of single rows that traced input escapes."""

    def count_broken(block: Rows) -> Array:
        return broken_rows(model._inputs.violations(block.x), block.x).sum()

    is_bad = ~(rows.weights >= 0)
    if rows.labels is not None:
        is_bad |= rows.labels >= model._n_components
    if rows.partition is not None:
        is_bad |= ((rows.partition < 0) | (rows.partition >= model._n_components)) & (rows.weights != 0)
    is_broken = rows.sum(count_broken, per_lane=0, shared=2 * len(rows.x)) > 0
    return (is_broken | is_bad.any()).astype(rows.x.dtype)
