"""The rounds of a search. The first tries many starts; each later one tries moves from the finalists.

A finalist is replaced only by its own moves, so the finalists stay independent witnesses of the optimum.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.fitting.loop import Stopping
from latentmix.fitting.plan import Plan
from latentmix.fitting.runners import climb, in_groups
from latentmix.fitting.search.ranking import RankedRuns, judge
from latentmix.fitting.search.starts import StartInputs, runs_from, start
from latentmix.methods.base import Method
from latentmix.models.starts.moves import Parent
from latentmix.numerics.batching import (
    any_lane,
    concatenate,
    namespace,
    select,
    take,
    to_host,
    zeros_like_result,
)
from latentmix.problem.problem import Problem

# How much longer a finalist climbs. On a sample, more would only fit its noise.
_SETTLING_FACTOR, _SAMPLE_SETTLING_FACTOR = 8, 2
_PATIENCE = 2
# In margins.
_SAME_OPTIMUM = 0.125


class Explored(NamedTuple):
    starts: RankedRuns
    """Every start, where the first round's short climb left it."""
    start_records: Float[Array, "starts steps"]
    chosen: Int[Array, "finalists"]
    finalists: RankedRuns
    records: Float[Array, "finalists steps"]
    rounds: Any
    idle_rounds: Any
    """Since the best merit last rose."""

    def within(self, margins: float) -> Bool[Array, "finalists"]:
        """The finalists that are as sound as the best, and this near it."""
        own = self.finalists.standing
        best = take(own, self.finalists.order()[0])
        return (own.merits >= best.merits - margins * best.margins) & (own.unsound == best.unsound)


class RoundInputs(NamedTuple):
    """What every round works with."""

    problem: Problem
    at_hand: Problem
    """From which starts are made."""
    method: Method
    stopping: Stopping
    origin: StartInputs
    seeds: Any
    """Working parameters that take the place of the first starts, or None."""


def exploring(inputs: RoundInputs, plan: Plan, state: Explored | None) -> Iterator[Explored]:
    """The state after each round that follows `state`. Traced, only the last."""
    turn = partial(_round, inputs, plan)

    def goes_on(state: Explored) -> Any:
        is_settled = (state.idle_rounds >= _PATIENCE) & (state.within(1).sum() > 1)
        return (state.rounds < plan.fewest_rounds) | (state.rounds < plan.most_rounds) & ~is_settled

    if plan.is_traced:
        # One body for all rounds, or each would be compiled anew.
        blank = zeros_like_result(lambda inputs: _round(inputs, plan, None), inputs)

        def live_turn(state: Explored) -> Explored:
            return jax.tree.map(partial(jax.numpy.where, goes_on(state)), turn(state), state)

        yield jax.lax.while_loop(lambda state: any_lane(goes_on(state)), live_turn, blank)
        return
    # Failed runs have infinite objectives, whose differences are never used.
    quietly = np.errstate(invalid="ignore")
    while state is None or quietly(goes_on)(state):
        yield (state := quietly(turn)(state))


def _round(inputs: RoundInputs, plan: Plan, state: Explored | None) -> Explored:
    """A state with no rounds behind it is as good as None."""
    problem, at_hand, method, stopping, origin, seeds = inputs
    rounds, numbers = state.rounds if state else np.int32(0), np.arange(plan.starts, dtype=np.int32)
    owners = numbers * plan.finalists // plan.starts
    base = jax.tree.map(lambda leaf: leaf[None], to_host(origin.base))
    parents = take(state.finalists.runs.report.params, owners) if state else take(base, 0 * owners)
    runs = in_groups(
        lambda group: start(at_hand, method, origin, group[0], Parent(group[1], rounds > 0), False),
        (rounds * plan.starts + numbers, parents),
        plan.lanes,
    )
    if seeds is not None and state is None:
        seeded = in_groups(lambda group: runs_from(at_hand, method, group), seeds, plan.lanes)
        runs = take(concatenate([seeded, runs]), slice(plan.starts))
    factor = _SAMPLE_SETTLING_FACTOR if plan.sample_operations else _SETTLING_FACTOR
    short, long = method._exploring_steps + 1, factor * method._exploring_steps
    runs, early = climb(problem, method, stopping, plan, runs, short)
    tried = judge(problem, runs, plan.lanes)
    chosen, xp = tried.order()[: plan.finalists], namespace(tried)
    if state:
        chosen = xp.where(
            rounds > 0, _best_moves(tried, state.finalists, owners).astype(chosen.dtype), chosen
        )
    runs, late = climb(problem, method, stopping, plan, take(runs, chosen), long)
    finalists, records = judge(problem, runs, plan.lanes), xp.concatenate([early[chosen], late], axis=1)
    starts = tried._replace(runs=tried.runs._replace(state=None))
    latest = Explored(starts, early, chosen, finalists, records, rounds + 1, np.int32(0))
    return select(rounds > 0, _improved(state, latest, plan), latest) if state else latest


def _best_moves(tried: RankedRuns, holders: RankedRuns, owners: np.ndarray) -> Int[Array, "finalists"]:
    """One for each finalist. A move that has found its way back has nothing to offer."""
    xp, held, n = namespace(tried), take(holders.standing, owners), len(holders.merits)
    is_back = xp.abs(tried.merits - held.merits) < _SAME_OPTIMUM * held.margins
    return xp.argsort(tried.order(last=is_back)).reshape(n, -1).argmin(1) + np.arange(n) * (len(owners) // n)


def _improved(state: Explored, latest: Explored, plan: Plan) -> Explored:
    wins = latest.finalists.beats(state.finalists, must_settle=not plan.sample_operations)
    finalists, records = select(wins, (latest.finalists, latest.records), (state.finalists, state.records))
    new, old = (take(judged.standing, judged.order()[0]) for judged in (finalists, state.finalists))
    is_idle = (new.merits < old.merits + old.margins) & (new.unsound == old.unsound)
    idle_rounds = namespace(is_idle).where(is_idle, state.idle_rounds + 1, 0)
    return state._replace(finalists=finalists, records=records, rounds=latest.rounds, idle_rounds=idle_rounds)
