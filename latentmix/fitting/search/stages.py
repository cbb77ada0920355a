"""Bring a fit's runs to their end, and choose the winner."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.fitting.loop import Run, Stopping
from latentmix.fitting.plan import Plan
from latentmix.fitting.runners import climbing, extended, in_groups
from latentmix.fitting.search.ascent import has_fallen
from latentmix.fitting.search.ranking import RankedRuns, judge
from latentmix.fitting.search.repairing import MOST_REPAIRS, Leader, repairing
from latentmix.fitting.search.rounds import Explored, RoundInputs, exploring
from latentmix.fitting.search.starts import Prepared, RunArguments, StartInputs, given_starts, runs_from
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import has_users_density
from latentmix.numerics.batching import namespace, select, take

# Each finalist of a sample gets this many passes over all rows, which tell a good fit from an overfit.
_TRIAL_PASSES = 3
# A finalist that is still climbing goes on if it is within this many margins of the best.
_CATCHING_MARGINS = 20


class Position(NamedTuple):
    """How far a fit has come. Between compiled stages it is NumPy arrays, unless the fit is traced."""

    explored: Explored | None = None
    runs: Any = None
    """Those on all the rows, once any search has ended."""
    records: Float[Array, "runs steps"] | None = None
    """The objective at the start and after each step."""
    leader: Int[Array, ""] | None = None
    """Which finalist of a sample was best on all the rows, and alone goes on."""
    seeds: Any = None
    """Working parameters from a checkpoint, which take the place of a search's first starts."""
    repairs_left: Int[Array, ""] | None = None
    """None until repairs begin."""

    @property
    def leading_runs(self) -> Run:
        """The finalists of a search that is under way, and afterwards the runs on all the rows."""
        return self.explored.finalists.runs if self.runs is None and self.explored is not None else self.runs


class Outcome(NamedTuple):
    winner: Run
    diagnostics: Diagnostics
    trace: Float[Array, "max_iter"]
    restart_objectives: Float[Array, "restarts"]
    has_fallen: Bool[Array, ""] | bool = False
    """Whether a user's M-step lowered the objective."""


class Search(NamedTuple):
    arguments: RunArguments
    prepared: Prepared
    stopping: Stopping
    plan: Plan
    max_iter: int

    def positions(self, position: Position, most_at_once: int) -> Iterator[Position]:
        """Go on from a position, and give each later one. The last is the end."""
        (key, _, _, method_on_samples, _), plan = self.arguments, self.plan
        if position.runs is None:
            if plan.most_rounds:
                sampled, origin = self.prepared.sampled, StartInputs(key, self.prepared.base)
                problem, at_hand = sampled or self.prepared.whole, sampled or self.prepared.for_starts()
                inputs = RoundInputs(
                    problem, at_hand, method_on_samples, self.stopping, origin, position.seeds
                )
                for explored in exploring(inputs, plan.exploring, position.explored):
                    yield (position := Position(explored))
            position = self.prepared.whole.rows.agreed(self._first_position(position.explored))
        if plan.sample_operations and position.leader is None:
            taken = 0 if plan.is_traced else int(position.runs.n_iter.max()) + 1
            for position in self._climbing(position, _TRIAL_PASSES - taken, most_at_once):  # noqa: B020
                yield position
            leader = judge(self.prepared.whole, position.runs, plan.lanes).order()[:1]
            runs, records = take((position.runs, position.records), leader)
            position = self.prepared.whole.rows.agreed(Position(position.explored, runs, records, leader[0]))
        if plan.repair_rows and position.explored is not None:
            for position in self._repairing(position):  # noqa: B020
                yield position
        has_moved = False
        for position in self._climbing(position, self.max_iter + 1, most_at_once):  # noqa: B020
            has_moved = True
            yield position
        if not has_moved:
            yield position

    def choose(self, end: Position) -> Outcome:
        outcome, problem = self._ranked(end), self.prepared.whole
        if not (has_users_density(problem.model) and self.arguments.method._is_em):
            return outcome
        fell = has_fallen(end.runs, end.records, problem.total_weight)
        if end.explored is not None:
            fell = fell | has_fallen(end.explored.finalists.runs, end.explored.records, problem.total_weight)
        return outcome._replace(has_fallen=fell)

    # Failed runs have infinite objectives, whose differences are never used.
    @np.errstate(invalid="ignore")
    def _ranked(self, position: Position) -> Outcome:
        (explored, runs, records, leader, *_), xp = position, namespace(position)
        assert records is not None
        if explored is None:
            judged = judge(self.prepared.whole, runs, self.plan.lanes)
            best = judged.order()[0]
            return self._outcome(take(judged, best), records[best], judged, best)
        if leader is not None:
            winner = take(judge(self.prepared.whole, runs, self.plan.lanes), 0)
            # The other starts' objectives are estimated by how far they fell short of the winner on a sample.
            judged, best = _with_finalists(explored, explored.finalists), explored.chosen[leader]
            objectives = winner.runs.report.objective + xp.minimum(judged.merits - judged.merits[best], 0)
            estimated = judged.runs._replace(report=judged.runs.report._replace(objective=objectives))
            return self._outcome(winner, records[0], judged._replace(runs=estimated), best)

        finalists = judge(self.prepared.whole, runs._replace(running=_dropped(explored)), self.plan.lanes)
        judged = _with_finalists(explored, finalists)
        best = judged.order(last=judged.runs.running)[0]
        # A start that was passed over can still win, if it had finished and all finalists turned spurious.
        is_own, early = explored.chosen == best, explored.start_records[best]
        record = records[is_own.argmax()]
        record = xp.where(is_own.any(), record, xp.pad(early, (0, len(record) - len(early))))
        return self._outcome(take(judged, best), record, judged, best)

    def _first_position(self, explored: Explored | None) -> Position:
        if explored is None:
            runs = given_starts(self.arguments, self.prepared, self.plan)
        elif self.plan.sample_operations:
            problem, params = self.prepared.whole, explored.finalists.runs.report.params
            runs = in_groups(lambda group: runs_from(problem, self.arguments.method, group), params, 1)
        else:
            runs = explored.finalists.runs
            return Position(
                explored, runs._replace(running=runs.running & ~_dropped(explored)), explored.records
            )
        return Position(explored, runs, runs.report.objective[:, None])

    def _repairing(self, position: Position) -> Iterator[Position]:
        assert position.records is not None
        left = np.int32(MOST_REPAIRS) if position.repairs_left is None else position.repairs_left
        best, xp = judge(self.prepared.whole, position.runs, self._lanes).order()[:1], namespace(position)
        is_best = np.arange(len(position.records), dtype=np.int32) == best.astype(np.int32)
        key, _, method, _, _ = self.arguments
        first = Leader(take(position.runs, best), position.records[best], left)
        for run, record, left in repairing(self.prepared, method, self.stopping, self.plan, key, first):
            records = xp.pad(position.records, [(0, 0), (0, record.shape[1] - position.records.shape[1])])
            runs, records = select(is_best, (run, record), (position.runs, records))
            yield position._replace(runs=runs, records=records, repairs_left=left)

    @property
    def _lanes(self) -> int:
        """On all the rows."""
        return 1 if self.plan.sample_operations else self.plan.lanes

    def _climbing(self, position: Position, passes: int, most_at_once: int) -> Iterator[Position]:
        plan = self.plan._replace(lanes=self._lanes)
        problem, method = self.prepared.whole, self.arguments.method
        for runs, record in climbing(
            problem, method, self.stopping, plan, position.runs, passes, most_at_once
        ):
            records = extended(position.records, position.runs.n_iter + 1, record)
            yield (position := position._replace(runs=runs, records=records))

    def _outcome(self, winner: RankedRuns, record: Array, starts: RankedRuns, best: Array) -> Outcome:
        run, xp = winner.runs, namespace((winner, record))
        # The first record is the start itself. After a run's last step, its trace repeats the final value.
        record = xp.concatenate([record, run.report.objective[None]])
        trace = record[xp.minimum(np.arange(1, self.max_iter + 1, dtype=np.int32), run.n_iter)]
        is_alike = (starts.unsound == starts.unsound[best]) & ~starts.runs.failed
        diagnostics = winner.diagnostics._replace(
            non_finite=run.failed,
            remaining_gain=run.report.remaining_gain,
            restart_converged=starts.runs.converged,
            restart_spurious=starts.diagnostics.spurious.any(1),
            restart_reached=is_alike & (starts.merits >= starts.merits[best] - starts.margins[best]),
        )
        return Outcome(run, diagnostics, trace, starts.runs.report.objective)


@np.errstate(invalid="ignore")
def _dropped(explored: Explored) -> Any:
    return explored.finalists.runs.running & ~explored.near_best(explored.finalists, _CATCHING_MARGINS)


def _with_finalists(explored: Explored, finalists: RankedRuns) -> RankedRuns:
    """Every start, where it ended."""
    is_finalist = explored.chosen[None] == np.arange(len(explored.starts.merits), dtype=np.int32)[:, None]
    finalists = finalists.without_states()
    return select(is_finalist.any(1), take(finalists, is_finalist.argmax(1)), explored.starts)
