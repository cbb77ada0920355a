"""A model bound to its data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.layout.coreset import coreset
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change
from latentmix.models.base.abilities import EMStep, Gradients, supported
from latentmix.models.base.model import Model, rows_needed
from latentmix.numerics.batching import highest_lane
from latentmix.numerics.compiling import compiled
from latentmix.numerics.derivatives import constant_where
from latentmix.numerics.linalg import epsilon, tiny
from latentmix.numerics.pytree import Record, same_structure, static
from latentmix.parameters.fixed import Fixed
from latentmix.problem import guard
from latentmix.problem.results import Report, RunningMean, Update
from latentmix.problem.surface import Surface

# Each parameter gains about half a nat by fitting noise. One nat for 32 parameters is thus a sixteenth of a
# large model's overfit.
_FEW_PARAMETERS, _PARAMETERS_PER_NAT = 2**11, 32
# The most that chance may widen the margin to, as a share of the objective.
_WIDEST_MARGIN = 3e-3
# The exact kernel's own error is a few roundings for each column.
_MANY_COLUMNS, _EXACT_ROUNDINGS = 64, 8


class Problem(Record):
    """A model with its data. Blocks and kernels are its business, not the method's."""

    model: Model
    rows: Data
    sample: Rows
    """A bounded stand-in for `rows`."""
    total_weight: Float[Array, ""]
    row_weight: Float[Array, ""]
    """The weight that counts as one row."""
    n_present: Float[Array, ""]
    """The rows that count."""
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
        """How much of the data it takes to determine the parameters."""
        return float(rows_needed(self.model, len(self.sample.x))) / self.n_present

    @property
    def chance_spread(self) -> float:
        """In nats, how far the optima of a large model differ by what each fits of the noise."""
        parameters = self.model._cost(len(self.sample.x)).parameters
        return max(parameters - _FEW_PARAMETERS, 0) / _PARAMETERS_PER_NAT

    def margin(self, report: Report) -> Float[Array, ""]:
        return margin(self.model, report, self.row_weight, self.total_weight, self.chance_spread)

    @property
    def has_whole_epochs(self) -> bool:
        """Whether an epoch's batches hold every row, rather than a random share of them."""
        return self.rows.has_whole_epochs

    def objective(self, params: Any) -> Float[Array, ""]:
        """On all the rows, by the exact kernel."""
        return self.expect(params)[0] + self.model._objective.penalty(params)

    def on_sample(self, at_hand: Rows, columns: Columns, size: int) -> "Problem":
        """The same problem on a stand-in of about this many rows."""
        rows = self.sample if at_hand.tracks is None else at_hand.in_windows(size)
        n_present = rows.weight_sums()[1]
        return self._replace(
            check=shrunk(self.model, columns, at_hand, 2 * size),
            rows=rows,
            sample=rows,
            row_weight=self.total_weight / n_present,
            n_present=n_present,
            fast_constant=guard.fast_kernel(self.model).constant(rows) if self.try_fast else 0.0,
        )

    def expect(self, params: Any) -> tuple[Float[Array, ""], Any]:
        """By the exact kernel."""
        return self.rows.total(lambda part: self.model._expect(params, part, False))

    def expect_at_end(self, params: Any) -> tuple[Float[Array, ""], Any]:
        """As accurately as by the exact kernel. In many columns the fast one often is, and far quicker."""
        n_columns = len(self.sample.x)
        if not self.try_fast or n_columns < _MANY_COLUMNS:
            return self.expect(params)
        errors = guard.fast_kernel(self.model).error(params).max(keepdims=True).reshape(1)
        is_rough = ~(errors < _EXACT_ROUNDINGS * n_columns * epsilon(errors))
        return guard.expect(self.model, params, self.rows, self.fast_constant, guard.Needs(is_rough))

    def update(self, params: Any) -> Update:
        update = self.blended_update(params, None)
        return update._replace(
            objective=update.objective + self.model._objective.penalty(params),
            params=self.rearranged(update.params, update.statistics.counts),
        )

    def blended_update(self, params: Any, memory: RunningMean | None) -> Update:
        """An M-step from the statistics, blended with any memory of others. No rearranging, and no penalty.

        It takes the fast kernel where that is accurate for both the input and the output.
        """
        if not self.try_fast:
            return self._completed(params, memory, *self.expect(params))

        # The loop over attempts and the shape of its result share one trace of the step.
        @compiled()
        def step(given: tuple[Problem, Any, RunningMean | None], needs: guard.Needs) -> Update:
            problem, params, memory = given
            expected = guard.expect(problem.model, params, problem.rows, problem.fast_constant, needs)
            return problem._completed(params, memory, *expected)

        return guard.guarded_step(
            step, lambda given, own: given[0]._needs(own), (self, params, memory), params
        )

    def _completed(
        self, params: Any, memory: RunningMean | None, objective: Array, statistics: Any
    ) -> Update:
        blended = statistics if memory is None else memory.blended(statistics)
        return Update(objective, statistics, self.em.maximize(params, blended, self.fixed))

    def _needs(self, params: Any) -> guard.Needs:
        needs = guard.needs_of(self.model, params, self.sample.lanes)
        return jax.tree.map(lambda mask: self.running & self.valid & mask, needs)

    def tempered(self, params: Any, temperature: Array) -> tuple[Float[Array, ""], Any]:
        """The free energy and the statistics of an E-step at this temperature."""
        expect = supported(self.em.tempered, str(self.model))
        of_data, statistics = self.rows.total(lambda part: expect(params, part, temperature))
        return of_data + self.model._objective.penalty(params), statistics

    def maximized(self, params: Any, statistics: Any) -> Any:
        return self.rearranged(self.em.maximize(params, statistics, self.fixed), statistics.counts)

    def published(self, params: Any) -> Any:
        return self.model._publish(params)

    def working(self, published: Any, like: Any) -> Any:
        """Published parameters in the working form of `like`, and with its fixed values."""
        params = self.model._to_working(self.fixed.restore(self.published(like), published))
        has_row_state = not same_structure(params, like)
        return self.em.with_row_state(params, self.rows.outline) if has_row_state else params

    def recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        return self.em.recentred(statistics, old, new)

    def previewed(self, params: Any) -> tuple[Float[Array, ""], Any]:
        """The objective and the statistics, as a sample gives them."""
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
        """About how far rounding moves an objective of this size."""
        return epsilon(objective) * (jnp.abs(objective) + self.total_weight)

    def rearranged(self, params: Any, counts: Float[Array, "k"]) -> Any:
        return em.rearranged(params, counts, self.sample, self.fixed) if (em := self.model._em) else params

    def refitted(self, params: Any, step: Int[Array, ""]) -> Any:
        """After a step of an optimizer, with any part that it does not move fitted to the others."""
        if (refitted := self.gradients.refitted) is None:
            return params
        assert self.key is not None
        return refitted(jax.random.fold_in(self.key, -1 - step), params, self.sample, self.fixed)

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
        """An epoch, with the same batches for all restarts.

        Each batch is weighted to stand for all the data, and comes with its share of that.
        """

        assert self.key is not None
        key = jax.random.fold_in(self.key, highest_lane(epoch))

        def on_batch(carried: tuple[Array, Any], batch: Data, share: Array) -> tuple[Array, Any]:
            number, carry = carried
            reseeded = self.model._objective.reseeded
            model = reseeded(jax.random.fold_in(key, number)) if reseeded else self.model
            return number - 1, function(carry, self._replace(model=model, rows=batch), share)

        # Batch numbers count down from the top, because parts fold numbers from zero up into the same key.
        return self.rows.over_batches(on_batch, (jnp.int32(2**31 - 1), carry), size, key)[1]


def margin(model: Model, report: Report, row_weight: Array, total_weight: Array, spread: float) -> Array:
    """An objective that differs from this one by less is as good."""
    own = model._objective.margin(report.objective, row_weight, total_weight)
    by_chance = spread * row_weight * model._objective.unit(report.params)
    return jnp.maximum(own, jnp.minimum(by_chance, _WIDEST_MARGIN * jnp.abs(report.objective)))


def stand_in(model: Model, rows: Rows, columns: Columns, size: int) -> Rows:
    """The sample from which starts are drawn and coordinates scaled."""
    starts = model._starts
    if starts.sample is not None:
        return starts.sample(rows, columns, size)
    return coreset(rows, columns.centre, starts.scales(columns), size, model._n_components)


def shrunk(model: Model, columns: Columns, rows: Rows, size: int) -> Rows:
    """A stand-in on which an E-step can be taken."""
    return stand_in(model, rows, columns, size) if rows.tracks is None else rows.in_windows(size)
