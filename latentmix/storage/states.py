"""Check that the parts of a loaded state agree with each other."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from latentmix.data.input.arrays import checked_count
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.weights import Weighting
from latentmix.families.custom.subclassing import UserClass
from latentmix.fitting.checks import explorer
from latentmix.fitting.loop import Run
from latentmix.fitting.search.ranking import RankedRuns
from latentmix.fitting.search.rounds import Explored
from latentmix.fitting.search.stages import Position
from latentmix.fitting.states.foreign import abstract, conformed
from latentmix.fitting.states.state import State
from latentmix.methods.base import Method
from latentmix.methods.custom.adapter import CustomMethod
from latentmix.methods.optimizing import Optimizing
from latentmix.methods.smoothed import Smoothed
from latentmix.models.autoencoder.model import VAE
from latentmix.models.topics.model import LDA
from latentmix.numerics.pytree import blueprint
from latentmix.storage.fits import COUNT, FLAG, NUMBER, check_fixed, check_precision
from latentmix.storage.outline import DataForm, Outline, made_up_problem, outline_of
from latentmix.storage.tags import fields_of

_ORIGIN = (
    "model",
    "method",
    "set of fixed parameters",
    "number of columns",
    "set of categories",
    "floating-point type",
    "search",
)
_COUNTERS: Any = COUNT, COUNT, FLAG, FLAG


class _Stateless(UserClass):
    """Stands for an optimizer or a user's method, whose state can be checked only when a fit resumes."""

    def init(self, *arguments: Any) -> None:
        return None


_STATELESS = _Stateless()


def checked_state(state: Any) -> State:
    """With the user's own types of parameters put back, outside the methods' states."""
    origin = dict(state._origin)
    if tuple(origin) != _ORIGIN:
        raise ValueError(f"origin must list {_ORIGIN}")
    if isinstance(state._model, VAE):
        # The file has only marks where these networks were.
        origin["model"] = blueprint(state._model)
    form = DataForm(origin["number of columns"], state._total_weight.dtype)
    outline = outline_of(state._model, state._init, form, whole=state)
    check_fixed(state._fixed, outline.params)
    if state._restarts is not None:
        checked_count(state._restarts, "restarts", 1, 2**31 - 1)
    like = state._replace(
        _model=outline.model,
        _position=None,
        _init=outline.params if state._fixed else None,
        _total_weight=NUMBER,
        _weighting=Weighting(FLAG, NUMBER),
        _limits=None if state._limits is None else ShapeDtypeStruct((2, form.n_columns), form.dtype),
        _max_iter=COUNT,
    )
    checked = conformed(state._replace(_position=None), like, "state")
    runs = _Runs(outline, form, state._fixed, origin["method"], *origin["search"])
    return checked._replace(_position=runs.checked(state._position), _origin=tuple(origin.items()))


class _Runs:
    """What the runs of one fit must be like."""

    def __init__(
        self, outline: Outline, form: DataForm, fixed: Fixed, kind: Any, n_starts: int, explores_all: bool
    ) -> None:
        if not isinstance(kind, type) or not issubclass(kind, Method):
            raise ValueError("origin names no method")
        # No setting of a method changes the shapes of its state.
        method: Any = object.__new__(kind)
        vars(method).update(dict.fromkeys(attribute for attribute, _ in fields_of(kind).values()))
        if issubclass(kind, Optimizing):
            method = method._replace(optimizer=_STATELESS)
        if kind is CustomMethod:
            method = method._replace(definition=_STATELESS)
        model = outline.model
        self._outline, self._form, self._fixed, self._n_starts = outline, form, fixed, n_starts
        method = method._for(model) if kind._is_em and model._has_update else method
        self._method = Smoothed(method) if model._is_rough else method
        self._explorer = self._method if explores_all else explorer(self._method, model, form.n_columns)

    def checked(self, position: Any) -> Position:
        if not isinstance(position, Position) or (position.explored is None and position.runs is None):
            raise ValueError("position has no runs")
        explored, runs, records, leader = position
        lacks_runs = runs is None and (records is not None or leader is not None)
        if lacks_runs or (explored is None and leader is not None):
            raise ValueError("position has records or a leader without their runs")
        count = self._n_starts
        if explored is not None:
            explored = self._explored(explored)
            count = len(explored.chosen)
        if leader is not None:
            _check_indices(conformed(leader, COUNT, "leader"), 0, count, "leader")
            count = 1
        if runs is not None:
            runs = self._runs(runs, count, self._method, "runs")
            _check_records(records, runs, "records")
        return Position(explored, runs, records, leader)

    def _explored(self, explored: Explored) -> Explored:
        count = len(explored.chosen)
        conformed(explored.chosen, COUNT, "chosen", (count,))
        conformed((explored.rounds, explored.idle_rounds), (COUNT, COUNT), "rounds")
        _check_indices(explored.chosen, 0, self._n_starts, "chosen")
        starts = self._judged(explored.starts, self._n_starts, None, "starts")
        finalists = self._judged(explored.finalists, count, self._explorer, "finalists")
        _check_records(explored.start_records, starts.runs, "start_records")
        _check_records(explored.records, finalists.runs, "explored.records")
        return Explored(*explored)._replace(starts=starts, finalists=finalists)

    def _judged(self, judged: RankedRuns, count: int, method: Method | None, where: str) -> RankedRuns:
        like = RankedRuns(None, self._outline.diagnostics, NUMBER, NUMBER, FLAG)  # type: ignore[arg-type]
        conformed(judged._replace(runs=None), like, where, (count,))  # type: ignore[arg-type]
        return judged._replace(runs=self._runs(judged.runs, count, method, f"{where}.runs"))

    def _runs(self, runs: Run, count: int, method: Method | None, where: str) -> Run:
        model, working = self._outline.model, self._outline.working
        if isinstance(model, LDA):
            # Version 1 saved it, in a shape that follows from the documents.
            working = working._replace(memory=abstract(runs.report.params.memory, (count,)))
        like = Run(*_begun.eval_shape(model, working, method, self._form, self._fixed), *_COUNTERS)
        checked = conformed(
            jax.tree.map(_without_others_state, runs, is_leaf=lambda node: bool(_others_field(node))),
            like,
            where,
            (count,),
        )
        check_precision({where: checked.report}, self._form.dtype)
        return checked._replace(state=runs.state)


@partial(jax.jit, static_argnums=(3, 4))
def _begun(model: Any, working: Any, method: Method | None, form: DataForm, fixed: Fixed) -> Any:
    problem = made_up_problem(model, form, fixed)
    state = method and method._init(problem, working)
    return state, problem.unknown(working)


def _others_field(node: Any) -> str | None:
    """The field of a method's state that belongs to an optimizer or to a user's method, if it has one."""
    return next((name for name in ("optimizer", "users_state") if name in getattr(node, "_fields", ())), None)


def _without_others_state(node: Any) -> Any:
    return node._replace(**{field: None}) if (field := _others_field(node)) else node


def _check_records(records: Any, runs: Run, where: str) -> None:
    steps = np.shape(records)[-1:] or (1,)
    conformed(records, ShapeDtypeStruct(steps, np.float32), where, runs.n_iter.shape)
    _check_indices(runs.n_iter, -1, steps[0], f"n_iter, beside {where},")


def _check_indices(indices: Any, least: int, count: int, where: str) -> None:
    if not least <= np.min(indices) <= np.max(indices) < count:
        raise ValueError(f"{where} must be from {least} to {count - 1}")
