"""Bring a fit's runs to their end, and choose the winner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.fitting.exploring import Explored, explore
from latentmix.fitting.groups import climb, in_groups
from latentmix.fitting.loop import Run, Stopping
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem
from latentmix.fitting.ranking import Judged, judge
from latentmix.fitting.starts import Origin, Posed, Setting, given_starts, resume
from latentmix.methods.base import Method
from latentmix.models.diagnostics import Diagnostics
from latentmix.numerics.batching import namespace, select, take
from latentmix.numerics.compiling import program

# Each finalist of a sample gets this many passes over all rows, which tell a good fit from an overfit.
_TRIAL_PASSES = 3
# A finalist that is still climbing goes on if it is within this many margins of the best.
_CATCHING_MARGINS = 20


class Outcome(NamedTuple):
    winner: Run
    diagnostics: Diagnostics
    trace: Float[Array, "max_iter"]
    restart_objectives: Float[Array, "restarts"]


# Failed runs have infinite objectives, whose differences are never used.
@np.errstate(invalid="ignore")
def search(setting: Setting, posed: Posed, stopping: Stopping, plan: Plan, max_iter: int) -> Outcome:
    """Run a plan. Between compiled stages the runs are NumPy arrays, unless the fit is traced."""
    problem, method = posed.whole, setting.method
    if not plan.most_rounds:
        runs, records = climb(
            problem, method, stopping, plan, given_starts(setting, posed, plan), max_iter + 1
        )
        judged = judge(problem, runs, plan.lanes)
        best = judged.order()[0]
        return _outcome(take(judged, best), records[best], judged, best, max_iter)

    explored = explore(
        posed.sampled or problem, method, stopping, plan.exploring, Origin(setting.key, posed.base)
    )
    if posed.sampled:
        return _finish_on_all_rows(problem, method, stopping, plan, explored, max_iter)
    runs, xp = explored.finalists.runs, namespace(explored)
    is_dropped = runs.running & ~explored.within(_CATCHING_MARGINS)
    runs, later = climb(
        problem, method, stopping, plan, runs._replace(running=runs.running & ~is_dropped), max_iter
    )
    judged = _with_finalists(explored, judge(problem, runs._replace(running=is_dropped), plan.lanes))
    best = judged.order(last=judged.runs.running)[0]
    # A start that was passed over can still win, if it had finished and every finalist has turned spurious.
    is_own, early = explored.chosen == best, explored.start_records[best]
    record = xp.concatenate(take([explored.records, later], is_own.argmax()))
    record = xp.where(is_own.any(), record, xp.pad(early, (0, len(record) - len(early))))
    return _outcome(take(judged, best), record, judged, best, max_iter)


def _finish_on_all_rows(
    problem: Problem, method: Method, stopping: Stopping, plan: Plan, explored: Explored, max_iter: int
) -> Outcome:
    alone, params = plan._replace(lanes=1), explored.finalists.runs.report.params
    runs = in_groups(lambda group: resume(problem, method, group), params, alone.lanes)
    runs, early = climb(problem, method, stopping, alone, runs, _TRIAL_PASSES, _TRIAL_PASSES)
    leader = judge(problem, runs, plan.lanes).order()[:1]
    run, late = climb(
        problem, method, stopping, alone, take(runs, leader), max(max_iter + 1 - _TRIAL_PASSES, 1)
    )
    winner, xp = take(judge(problem, run, plan.lanes), 0), namespace(run)

    # The other starts are known by how far they fell short on a sample.
    judged, best = _with_finalists(explored, explored.finalists), explored.chosen[leader[0]]
    report = judged.runs.report
    objectives = winner.runs.report.objective + xp.minimum(judged.merits - judged.merits[best], 0)
    judged = judged._replace(runs=judged.runs._replace(report=report._replace(objective=objectives)))
    return _outcome(winner, xp.concatenate([early[leader[0]], late[0]]), judged, best, max_iter)


def _with_finalists(explored: Explored, finalists: Judged) -> Judged:
    """Every start, where it ended."""
    is_finalist = explored.chosen[None] == np.arange(len(explored.starts.merits), dtype=np.int32)[:, None]
    finalists = finalists._replace(runs=finalists.runs._replace(state=None))
    return select(is_finalist.any(1), take(finalists, is_finalist.argmax(1)), explored.starts)


def _outcome(winner: Judged, record: Array, starts: Judged, best: Array, max_iter: int) -> Outcome:
    run, xp = winner.runs, namespace((winner, record))
    # The first record is the start itself. Past its last step, a trace stays level.
    record = xp.concatenate([record, run.report.objective[None]])
    trace = record[xp.minimum(np.arange(1, max_iter + 1, dtype=np.int32), run.n_iter)]
    is_alike = (starts.unsound == starts.unsound[best]) & ~starts.runs.failed
    diagnostics = winner.diagnostics._replace(
        non_finite=run.failed,
        remaining_gain=run.report.remaining_gain,
        restart_converged=starts.runs.converged,
        restart_spurious=starts.diagnostics.spurious.any(1),
        restart_reached=is_alike & (starts.merits >= starts.merits[best] - starts.margins[best]),
    )
    return Outcome(run, diagnostics, trace, starts.runs.report.objective)


@program(is_brief=True)
def publish(problem: Problem, working: Any, init: Any) -> tuple[Any, Array, Array]:
    """The parameters as users get them, and their exact objective without and with the prior."""
    model = problem.model
    params = problem.fixed.restore(init, model._publish(working))
    working = model._to_working(params)
    of_data, _ = model._expect(working, problem.rows, fast=False)
    result = params, of_data, of_data + model._penalty(working)
    return jax.tree.map(lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), result)
