"""The rounds of a search. The first tries many starts; each later one tries moves from the finalists.

A finalist is replaced only by its own moves, though these may borrow a component from another run.
Rounds go on for as long as they keep finding better optima.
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

# How much longer a promising run climbs. On a sample, more would only fit its noise.
_SETTLING_FACTOR, _SAMPLE_SETTLING_FACTOR = 4, 2
# Two runs whose objectives differ by less than this share of the margin are at the same optimum.
_SAME_OPTIMUM = 0.125
# If this share of the starts and finalists agree on the best, two rounds of moves will confirm it.
_EASY_SHARE = 1 / 4


class Explored(NamedTuple):
    starts: RankedRuns
    """Every start, where the first round's short climb left it."""
    start_records: Float[Array, "starts steps"]
    chosen: Int[Array, "finalists"]
    finalists: RankedRuns
    records: Float[Array, "finalists steps"]
    parents: RankedRuns
    """Where each finalist's moves begin: its best optimum that no other finalist held already."""
    donors: Any
    """The parameters that the last round tried, best first."""
    rounds: Any
    idle_rounds: Any
    """Since the best merit last rose."""

    def near_best(self, runs: RankedRuns, margins: float) -> Bool[Array, "runs"]:
        """Those that are as sound as the best finalist, and this near it."""
        best = take(self.finalists.standing, self.finalists.order()[0])
        return (runs.merits >= best.merits - margins * best.margins) & (runs.unsound == best.unsound)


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
    turn, goes_on = partial(_round, inputs, plan), partial(_goes_on, plan)
    if plan.is_traced and plan.most_rounds == 1:
        yield turn(None)
    elif plan.is_traced:
        # One body for all rounds, or each would be compiled anew.
        blank = zeros_like_result(lambda inputs: _round(inputs, plan, None), inputs)

        def live_turn(state: Explored) -> Explored:
            return jax.tree.map(partial(jax.numpy.where, goes_on(state)), turn(state), state)

        yield jax.lax.while_loop(lambda state: any_lane(goes_on(state)), live_turn, blank)
    else:
        # Failed runs have infinite objectives, whose differences are never used.
        quietly = np.errstate(invalid="ignore")
        while state is None or quietly(goes_on)(state):
            yield (state := quietly(turn)(state))


def _goes_on(plan: Plan, state: Explored) -> Any:
    """The later the last gain came, the longer the next is waited for."""
    last_gain, xp = state.rounds - state.idle_rounds, namespace(state)
    n_agreeing = state.near_best(state.starts, 1).sum() + state.near_best(state.finalists, 1).sum()
    is_easy = (last_gain == 1) & (n_agreeing >= int(_EASY_SHARE * (plan.starts + plan.finalists)))
    patience = xp.where(is_easy, min(plan.patience, 2), plan.patience + last_gain * plan.patience // 8)
    return (state.rounds == 0) | (state.rounds < plan.most_rounds) & (state.idle_rounds < patience)


def _round(inputs: RoundInputs, plan: Plan, state: Explored | None) -> Explored:
    """The first round if `state` is None or, as in a traced loop, has no rounds behind it."""
    problem, _, method, stopping, _, _ = inputs
    rounds = state.rounds if state else np.int32(0)
    factor = _SAMPLE_SETTLING_FACTOR if plan.sample_operations else _SETTLING_FACTOR
    # A single start gets no longer run here: it has no others to be ranked against, and repairs work best
    # early.
    factor = 0 if plan.starts == 1 and not plan.sample_operations else factor
    short, long = method._exploring_steps + 1, factor * method._exploring_steps
    runs, early = climb(problem, method, stopping, plan, _new_runs(inputs, plan, state), short)
    tried = judge(problem, runs, plan.lanes)
    order, xp = tried.order(), namespace(tried)
    promising = order[: plan.finalists * plan.settled_moves]
    if state:
        promising = xp.where(
            rounds > 0, _best_moves(tried, state.parents, plan).astype(order.dtype), promising
        )
    runs, late = take(runs, promising), early[promising, :0]
    if long:
        runs, late = climb(problem, method, stopping, plan, runs, long)
    settled = judge(problem, runs, plan.lanes)
    records = xp.concatenate([early[promising], late], axis=1)

    donors = take(tried.runs.report.params, order)
    best = settled.order()[: plan.finalists]
    finalists = take(settled, best)
    first = Explored(
        starts=tried.without_states(),
        start_records=early,
        chosen=promising[best],
        finalists=finalists,
        records=records[best],
        parents=finalists.without_states(),
        donors=donors,
        rounds=np.int32(1),
        idle_rounds=np.int32(0),
    )
    if not state:
        return first
    return select(rounds > 0, _improved(state, settled, records, plan)._replace(donors=donors), first)


def _new_runs(inputs: RoundInputs, plan: Plan, state: Explored | None) -> Any:
    _, at_hand, method, _, origin, seeds = inputs
    rounds, places = state.rounds if state else np.int32(0), np.arange(plan.starts, dtype=np.int32)
    if state:
        fits = state.parents.runs.report.params
        # A move may copy a component from a second fit, its donor. Half of the donors are finalists. The rest
        # lost the last round, yet may hold a good component.
        partners = (_owners(plan) + 1 + (places // 2 + rounds) % max(plan.finalists - 1, 1)) % plan.finalists
        losers = (places // 2 + rounds) % max(plan.starts // 2, 1)
        donors = select(places % 2 == 0, take(fits, partners), take(state.donors, losers))
        parents = take(fits, _owners(plan))
    else:
        donors = parents = take(jax.tree.map(lambda leaf: leaf[None], to_host(origin.base)), 0 * places)

    def started(group: tuple[Any, Any, Any]) -> Any:
        parent = Parent(group[1], group[2], rounds > 0) if plan.starts > 1 else None
        return start(at_hand, method, origin, group[0], parent, False)

    runs = in_groups(started, (rounds * plan.starts + places, parents, donors), plan.lanes)
    if seeds is None or state is not None:
        return runs
    seeded = in_groups(lambda group: runs_from(at_hand, method, group), seeds, plan.lanes)
    return take(concatenate([seeded, runs]), slice(plan.starts))


def _owners(plan: Plan) -> Int[np.ndarray, "starts"]:
    return np.arange(plan.starts, dtype=np.int32) * plan.finalists // plan.starts


def _best_moves(tried: RankedRuns, parents: RankedRuns, plan: Plan) -> Int[Array, "promising"]:
    """Each finalist's best move, then each one's second. A move that found its way back offers nothing."""
    xp, held = namespace(tried), take(parents.standing, _owners(plan))
    has_returned = xp.abs(tried.merits - held.merits) < _SAME_OPTIMUM * held.margins
    ranks = xp.argsort(tried.order(last=has_returned)).reshape(plan.finalists, -1)
    firsts = np.arange(plan.finalists, dtype=np.int32) * ranks.shape[1]
    return (xp.argsort(ranks, axis=1)[:, : plan.settled_moves].T + firsts[None]).ravel()


def _improved(state: Explored, settled: RankedRuns, records: Array, plan: Plan) -> Explored:
    finalists, kept, parents = state.finalists, state.records, state.parents
    xp, must_settle = namespace(settled), not plan.sample_operations
    for own in np.arange(len(records), dtype=np.int32).reshape(-1, plan.finalists):
        moved = take(settled, own)
        finalists, kept = select(
            moved.beats(finalists, must_settle), (moved, records[own]), (finalists, kept)
        )
        # Moves copy components between parents, so a run that repeats another's optimum is not kept as one.
        rivals = xp.concatenate([parents.merits, moved.merits])
        is_same = xp.abs(moved.merits[:, None] - rivals[None]) < _SAME_OPTIMUM * moved.margins[:, None]
        is_duplicate = (is_same & np.tri(len(own), len(rivals), len(own) - 1, bool)).any(1)
        parents = select(moved.beats(parents, False) & ~is_duplicate, moved.without_states(), parents)
    new, old = (take(judged.standing, judged.order()[0]) for judged in (finalists, state.finalists))
    is_idle = (new.merits < old.merits + old.margins) & (new.unsound == old.unsound)
    return state._replace(
        finalists=finalists,
        records=kept,
        parents=parents,
        rounds=state.rounds + 1,
        idle_rounds=xp.where(is_idle, state.idle_rounds + 1, 0),
    )
