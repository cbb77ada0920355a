"""A fit's position as a file holds it: each run's published parameters and counters.

The position itself, with working parameters and the methods' states, is an extra of bare arrays. A fit
resumes from it step for step if its layout is still the driver's, and otherwise from the parameters.
"""

import re
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.fitting.loop import Run, begin
from latentmix.fitting.runners import climb, in_groups
from latentmix.fitting.search.ranking import RankedRuns
from latentmix.fitting.search.rounds import Explored
from latentmix.fitting.search.sharing import padded_params
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.search.starts import runs_from
from latentmix.fitting.states.foreign import Foreign
from latentmix.fitting.states.row_state import without_row_state
from latentmix.methods.base import Method
from latentmix.models.base.model import Model
from latentmix.numerics.batching import to_host
from latentmix.numerics.compiling import compiled
from latentmix.numerics.pytree import Record, static

# Change this name whenever a field of a position, or of a method's state, gets a new meaning.
_EXTRA_NAME = "position 2"


class Checkpoint(Record):
    """Each array has a leading axis for the runs. While a search is under way, those are its finalists."""

    params: Any
    objective: Float[Array, "runs"]
    n_iter: Int[Array, "runs"]
    converged: Bool[Array, "runs"]
    traces: Float[Array, "runs steps"]
    """The objective at the start and after each step."""
    is_searching: bool = static()
    extra: Foreign | None

    @classmethod
    def of(cls, position: Position, params: Any, shared_k: int | None) -> "Checkpoint":
        position = without_row_state(position)
        runs, explored = position.leading_runs, position.explored
        records: Any = explored.records if explored and position.runs is None else position.records
        extra = Foreign.of(position)._replace(name=_extra_name(shared_k))
        return cls(
            params, runs.report.objective, runs.n_iter, runs.converged, records, position.runs is None, extra
        )

    @property
    def shared_k(self) -> int | None:
        """That of the shared form whose position the extra is."""
        found = self.extra and re.fullmatch(
            rf"{_EXTRA_NAME} of a shared form with k=(\d{{1,4}})", self.extra.name
        )
        return int(found[1]) if found else None

    def exact_position(self, search: Search) -> Position | None:
        """None if the extra is missing, or was laid out by a driver that has since changed."""
        if self.extra is None or self.extra.name != _extra_name(search.plan.shared_k):
            return None
        like = _position_like(search, {path.partition(".")[0] for path in self.extra.layout})
        saved, wanted = (
            dict(zip(tree.layout, tree.leaves, strict=False)) for tree in (self.extra, Foreign.of(like))
        )
        shared = saved.keys() & wanted.keys()
        unsuited = (saved.keys() | wanted.keys()) - {
            at for at in shared if _is_batch_of(saved[at], wanted[at])
        }
        if unsuited and all(".optimizer" in path for path in unsuited):
            raise ValueError("resume is from a fit with another optimizer; pass the same method as then.")
        if unsuited:
            return None
        return jax.tree.unflatten(jax.tree.structure(like), [np.asarray(saved[path]) for path in wanted])

    def position_from_params(self, search: Search, model: Model) -> Position:
        """The method begins afresh, from the last parameters of each run. A search takes them as starts."""
        params, k = self.params, search.plan.shared_k
        params = params if k is None else padded_params(model, params, k, self.n_iter.shape)
        params = to_host(_working(search.prepared.whole.model, params))
        if self.is_searching and search.plan.most_rounds:
            return Position(seeds=params)
        problem, method = search.prepared.whole, search.arguments.method
        runs = in_groups(lambda group: runs_from(problem, method, group), params, search.plan.lanes)
        if self.is_searching:
            return Position(runs=runs, records=runs.report.objective[:, None])
        # One pass evaluates the same parameters again. A run that had converged goes no further.
        runs = runs._replace(n_iter=np.maximum(self.n_iter - 1, -1).astype(np.int32))
        runs, _ = climb(problem, method, search.stopping, search.plan, runs, 1)
        records = np.array(self.traces)
        records[np.arange(len(records)), np.maximum(runs.n_iter, 0)] = runs.report.objective
        return Position(runs=runs.marked_converged(self.converged), records=records)  # type: ignore[arg-type]


def _extra_name(shared_k: int | None) -> str:
    return _EXTRA_NAME if shared_k is None else f"{_EXTRA_NAME} of a shared form with k={shared_k}"


def _position_like(search: Search, fields: set[str]) -> Position:
    """The structure of a position with these fields, and the shapes of one run."""
    whole = search.prepared.whole
    base = search.prepared.base
    _, _, method, method_on_samples, _ = search.arguments
    number, count, flag = np.zeros((), whole.total_weight.dtype), np.int32(0), np.False_

    def run_of(method: Method) -> Run:
        return without_row_state(jax.eval_shape(begin, whole, method, base))

    explored: Any = None
    if "explored" in fields:
        run = run_of(method_on_samples)
        found = jax.eval_shape(whole.model._diagnosis.diagnose, base, run.report.counts, number)
        finalists = RankedRuns._make([run, found, number, number, flag])
        starts, donors = finalists.without_states(), run.report.params
        explored = Explored._make([starts, number, count, finalists, number, starts, donors, count, count])
    on_all_rows: Any = (run_of(method), number) if "runs" in fields else (None, None)
    leader, repairs_left = (count if name in fields else None for name in ("leader", "repairs_left"))
    return Position._make([explored, *on_all_rows, leader, None, repairs_left])


def _is_batch_of(leaf: Any, like: Any) -> bool:
    shape = np.shape(leaf)[max(np.ndim(leaf) - len(like.shape), 0) :]
    return shape == like.shape and jax.dtypes.result_type(leaf) == like.dtype


@compiled()
def _working(model: Model, published: Any) -> Any:
    return jax.vmap(model._to_working)(published)
