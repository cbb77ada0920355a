"""Compare runs. The likelihood is unbounded, so soundness comes before the objective."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.fitting.loop import Run
from latentmix.fitting.runners import in_groups
from latentmix.models.base.abilities import supported
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import Model, has_users_density
from latentmix.numerics.batching import namespace
from latentmix.numerics.compiling import compiled
from latentmix.problem.guard import fast_kernel
from latentmix.problem.problem import Problem, margin
from latentmix.problem.results import Report

# A run with more remaining gain than this may be collapsing. It is about the estimate for a collapsing
# component with a thousandth of the rows, however narrow that has become.
_STEEP_GAIN = 0.05
# The largest error in a log-density that is accepted from the fast kernel on sparse rows.
_SPARSE_ERROR = 3e-3


class Standing(NamedTuple):
    merits: Float[Array, "runs"]
    margins: Float[Array, "runs"]
    unsound: Bool[Array, "runs"]


class RankedRuns(NamedTuple):
    """A batch of runs, and what ranks them."""

    runs: Run
    diagnostics: Diagnostics
    merits: Float[Array, "runs"]
    margins: Float[Array, "runs"]
    """A merit that differs by less is as good."""
    unsound: Bool[Array, "runs"]

    @property
    def standing(self) -> Standing:
        return Standing(self.merits, self.margins, self.unsound)

    def without_states(self) -> "RankedRuns":
        """For runs that will not go on."""
        return self._replace(runs=self.runs._replace(state=None))

    def order(self, last: Any = False) -> Any:
        """Best first, and those marked `last` after all others."""
        n_idle = self._n_idle(self.diagnostics.collapsed.any())
        keys = -self.merits, n_idle, self.unsound, self.runs.failed, self.unsound & False | last
        return namespace(keys).lexsort(keys)

    def beats(self, other: "RankedRuns", must_settle: bool) -> Bool[Array, "runs"]:
        """Run by run. With `must_settle`, one that may yet collapse never displaces a converged one."""
        mine, theirs = (self.unsound | self.runs.failed), (other.unsound | other.runs.failed)
        xp, has_collapse = namespace(mine), (self.diagnostics.collapsed | other.diagnostics.collapsed).any(1)
        my_idle, their_idle = self._n_idle(has_collapse), other._n_idle(has_collapse)
        is_higher = xp.where(my_idle == their_idle, self.merits > other.merits, my_idle < their_idle)
        if must_settle:
            is_higher = is_higher & (self.runs.converged | ~other.runs.converged)
        return ~self.runs.failed & xp.where(mine == theirs, is_higher, theirs)

    def _n_idle(self, has_collapse: Any) -> Int[Array, "runs"]:
        """A collapse is credited so little that a run could otherwise win by leaving components unused."""
        idle = self.diagnostics.empty | self.diagnostics.duplicate
        return namespace(idle).where(has_collapse, idle.sum(1), 0)


def judge(problem: Problem, runs: Run, lanes: int) -> RankedRuns:
    model, weights = problem.model, (problem.row_weight, problem.total_weight, problem.chance_spread)
    sample = problem.sample if has_users_density(model) else None
    diagnostics, merits, margins = in_groups(
        lambda group: _judge(group, model, sample, *weights), runs.report, lanes
    )
    if problem.check is not None:
        estimates = in_groups(
            lambda params: _objectives(problem.check, model, params), runs.report.params, lanes
        )
        merits = namespace(merits).where(runs.failed, merits, estimates - (runs.report.objective - merits))
    if problem.sample.is_sparse:
        is_rough = in_groups(lambda params: _are_rough(model, params), runs.report.params, lanes)
        diagnostics = diagnostics._replace(
            imprecise_columns=diagnostics.imprecise_columns | is_rough[:, None]
        )
    unsound = diagnostics.spurious.any(1)
    if has_users_density(model):
        # A user's family cannot report a collapse, but a collapsing run's objective keeps rising steeply.
        is_steep = ~runs.converged & (runs.report.remaining_gain > _STEEP_GAIN)
        unsound = unsound | (runs.converged.any() & is_steep)
    return RankedRuns(runs, diagnostics, merits, margins, unsound)


@compiled()
def _are_rough(model: Model, params: Any) -> Bool[Array, "lanes"]:
    """Sparse rows have no kernel but the fast one, whose terms can cancel."""
    return jax.vmap(lambda own: fast_kernel(model).error(own).max() > _SPARSE_ERROR)(params)


@compiled(data="rows")
def _objectives(rows: Rows, model: Model, params: Any) -> Float[Array, "lanes"]:
    rows = rows._replace(lanes=len(jax.tree.leaves(params)[0]))
    return jax.vmap(
        lambda params: model._expect(params, rows, fast=False)[0] + model._objective.penalty(params)
    )(params)


@compiled(data="reports", is_brief=True)
def _judge(
    reports: Report, model: Model, sample: Rows | None, row_weight: Array, total_weight: Array, spread: float
) -> Any:
    """A user's components can be compared only on a sample."""

    def one(report: Report) -> tuple[Diagnostics, Array, Array]:
        params = (
            report.params if sample is None else supported(model._gradients).calibrated(report.params, sample)
        )
        found = model._diagnosis.diagnose(params, report.counts, row_weight)
        merit = report.objective - model._objective.unranked(report.params) - found._total_spurious_gain
        return found, merit, margin(model, report, row_weight, total_weight, spread)

    return jax.vmap(one)(reports)
