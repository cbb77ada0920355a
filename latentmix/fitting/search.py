"""Climb from every start, spend the effort on the promising ones, and choose the winner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.fitting.groups import climb, map_groups
from latentmix.fitting.loop import Run, Stopping
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem
from latentmix.methods.base import Method, Report
from latentmix.models.diagnostics import Diagnostics
from latentmix.numerics.batching import concatenate, namespace, take, to_host
from latentmix.numerics.compiling import program

# About what a collapsing component with a thousandth of the rows still promises, however far it has gone.
_STEEP_GAIN = 0.05


class Outcome(NamedTuple):
    winner: Run
    diagnostics: Diagnostics
    trace: Float[Array, "max_iter"]
    restart_objectives: Float[Array, "restarts"]


def search(
    problem: Problem, method: Method, stopping: Stopping, plan: Plan, runs: Run, max_iter: int
) -> Outcome:
    """Run a plan. Between compiled stages the runs are NumPy arrays, unless the fit is traced."""
    staged = plan.finalists < plan.starts and max_iter > method._exploring_steps
    first_steps = method._exploring_steps if staged else max_iter
    runs, records = climb(problem, method, stopping, plan, to_host(runs), first_steps + 1)
    xp = namespace(runs)
    if staged:
        order = _ranking(
            problem, runs, *_diagnose(problem, runs, plan), abandoned=xp.zeros_like(runs.running)
        )
        chosen, others = order[: plan.finalists], order[plan.finalists :]
        finalists, later = climb(problem, method, stopping, plan, take(runs, chosen), max_iter - first_steps)
        later = xp.pad(later, [(0, len(others)), (0, 0)])
        runs, later = take((concatenate([finalists, take(runs, others)]), later), xp.argsort(order))
        records = xp.concatenate([records, later], axis=1)

    diagnostics, merits = _diagnose(problem, runs, plan)
    best = _ranking(problem, runs, diagnostics, merits, abandoned=runs.running)[0]
    winner = take(runs, best)
    # The first record is the start itself. Past its last step, a trace stays level.
    records = xp.concatenate([records[best], winner.report.objective[None]])
    trace = records[xp.minimum(np.arange(1, max_iter + 1), winner.n_iter)]
    summary = take(diagnostics, best)._replace(
        non_finite=winner.failed,
        remaining_gain=winner.report.remaining_gain,
        restart_converged=runs.converged,
        restart_spurious=diagnostics.spurious.any(1),
    )
    return Outcome(winner, summary, trace, runs.report.objective)


@program()
def publish(problem: Problem, working: Any, init: Any) -> tuple[Any, Array, Array]:
    """The parameters as users get them, and their exact objective without and with the prior."""
    model = problem.model
    params = problem.fixed.restore(init, model._publish(working))
    working = model._to_working(params)
    of_data, _ = model._expect(working, problem.rows, fast=False)
    result = params, of_data, of_data + model._penalty(working)
    return jax.tree.map(lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), result)


def _ranking(
    problem: Problem,
    runs: Run,
    diagnostics: Diagnostics,
    merits: Float[Array, "runs"],
    abandoned: Bool[Array, "runs"],
) -> Any:
    """Best first. The likelihood is unbounded, so soundness comes before the objective."""
    unsound = diagnostics.spurious.any(1)
    if not problem.model._has_update:
        # A user's family cannot say that it has collapsed, but such a start never levels off.
        unsound = unsound | (
            runs.converged.any() & ~runs.converged & (runs.report.remaining_gain > _STEEP_GAIN)
        )
    keys = -merits, unsound, runs.failed, abandoned
    return namespace(keys).lexsort(keys)


def _diagnose(problem: Problem, runs: Run, plan: Plan) -> tuple[Diagnostics, Array]:
    return to_host(_diagnose_reports(problem, runs.report, plan.lanes))


@program("lanes")
def _diagnose_reports(problem: Problem, reports: Report, lanes: int) -> tuple[Diagnostics, Array]:
    def diagnose(report: Report) -> tuple[Diagnostics, Array]:
        merit = report.objective - problem.model._unranked(report.params)
        return problem.model._diagnose(report.params, report.counts, problem.row_weight), merit

    return map_groups(jax.vmap(diagnose), reports, lanes)
