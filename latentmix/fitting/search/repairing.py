"""Repair the leading run on all the rows, where the rounds had too few rows or moves to find a defect."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.fitting.loop import Run, Stopping
from latentmix.fitting.plan import Plan
from latentmix.fitting.runners import climb, extended, in_groups
from latentmix.fitting.search.ranking import judge
from latentmix.fitting.search.starts import Prepared, StartInputs, start
from latentmix.methods.base import Method
from latentmix.models.base.abilities import RepairOptions
from latentmix.models.starts.moves import Parent
from latentmix.models.starts.repairs import Repair
from latentmix.numerics.batching import any_lane, concatenate, namespace, select, take, to_host
from latentmix.numerics.compiling import compiled
from latentmix.problem.problem import Problem

MOST_REPAIRS = 8
# Repairs derive their keys from numbers that no start uses.
_FIRST_NUMBER = 2**30


class Leader(NamedTuple):
    run: Run
    """A batch of one."""
    record: Float[Array, "1 steps"]
    repairs_left: Any


def repairing(
    prepared: Prepared, method: Method, stopping: Stopping, plan: Plan, key: Array, leader: Leader
) -> Iterator[Leader]:
    """The leader after each attempt, until one gains too little. Traced, only the last."""
    turn = partial(_attempt, prepared, method, stopping, plan._replace(lanes=1), key)
    if plan.is_traced:
        room = leader.record.shape[1] + MOST_REPAIRS * _trial_steps(method)

        def with_room(leader: Leader) -> Leader:
            record = jnp.pad(leader.record, [(0, 0), (0, room)])[:, :room]
            return leader._replace(record=record, repairs_left=jnp.int32(leader.repairs_left))

        def live_turn(leader: Leader) -> Leader:
            return select(leader.repairs_left > 0, with_room(turn(leader)), leader)

        yield jax.lax.while_loop(lambda own: any_lane(own.repairs_left > 0), live_turn, with_room(leader))
        return
    while leader.repairs_left > 0:
        with np.errstate(invalid="ignore"):
            leader = prepared.whole.rows.agreed(turn(leader))
        yield leader


def _trial_steps(method: Method) -> int:
    return method._exploring_steps // 3


def _attempt(
    prepared: Prepared, method: Method, stopping: Stopping, plan: Plan, key: Array, leader: Leader
) -> Leader:
    """The promising repairs take some steps, and the best run wins. The leader takes as many."""
    problem, (run, record, left) = prepared.whole, leader
    at_hand, params = prepared.for_repairs(), take(run.report.params, 0)
    number = np.int32(_FIRST_NUMBER) + left
    repairs = to_host(_propose(at_hand, key, number, params, plan.looks_for_rare))
    is_promising = (repairs.gain > judge(problem, run, 1).margins) & ~run.failed
    xp = namespace(is_promising)
    if not plan.is_traced:
        if not is_promising.any():
            return leader._replace(repairs_left=np.int32(0))
        repairs, is_promising = take((repairs, is_promising), is_promising)

    def started(move: Any) -> Run:
        parent = Parent(run.report.params, None, True, move)
        return start(at_hand, method, StartInputs(key, prepared.base), number[None], parent, False)

    tried = in_groups(started, repairs.move, 1)
    tried = tried._replace(running=tried.running & is_promising, failed=tried.failed | ~is_promising)
    # A large fit's steps are costly, so its best run does not step while the repairs are tried. It is
    # credited with an estimate of what those steps would gain.
    takes_steps = is_promising.any() & (not stopping.when_level)
    runs = concatenate([run._replace(running=run.running & takes_steps), tried])
    climbed, steps = climb(problem, method, stopping, plan, runs, _trial_steps(method))
    records = extended(xp.tile(record, (len(steps), 1)), runs.n_iter + 1, steps)
    has_waited = (np.arange(len(steps)) == 0) & run.running & ~takes_steps
    ranked = judge(problem, climbed._replace(running=climbed.running | has_waited), 1)
    last_gain = xp.maximum(run.report.objective - record[0, xp.maximum(run.n_iter - 1, 0)], 0)
    credit = xp.where(has_waited, last_gain * (_trial_steps(method) // 2), 0)
    ranked = ranked._replace(merits=ranked.merits + credit)
    best, first = ranked.order()[:1], np.zeros(1, np.int32)
    new, old = take(ranked, best), take(ranked, first)
    has_gained = (new.merits > old.merits + old.margins) | (new.unsound != old.unsound)
    return Leader(new.runs, records[best], xp.where(has_gained[0], left - 1, 0).astype(np.int32))


@compiled("looks_for_rare", data="problem")
def _propose(problem: Problem, key: Array, number: Array, params: Any, looks_for_rare: bool) -> Repair:
    propose = problem.model._starts.repairs
    assert propose is not None
    options = RepairOptions(problem.row_weight, looks_for_rare, problem.try_fast)
    repairs = propose(jax.random.fold_in(key, number), params, problem.sample, options)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *repairs)
