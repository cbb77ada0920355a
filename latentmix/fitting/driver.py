"""The path of a fit, which `fit`, `select` and the estimators all take."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_batching import sequential_vmap

from latentmix.data.distributed.packing import ChunkNeeds, evenly_divisible
from latentmix.data.input.arrays import cast
from latentmix.data.input.sparse import SparseMatrix
from latentmix.data.layout.rows import Rows
from latentmix.families.custom.wrapping import check_statistics
from latentmix.fitting.checks import (
    MOST_ITERATIONS,
    Job,
    check,
    check_enough_rows,
    checked_progress,
    method_on_samples,
)
from latentmix.fitting.plan import Plan, fits_at_once, make_plan
from latentmix.fitting.request import Request
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import Result, final_pass, own_model, report
from latentmix.fitting.retries import retry
from latentmix.fitting.search.sharing import can_be_padded, shared_form, shared_k, spare_rows
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.search.starts import RunArguments, set_up
from latentmix.fitting.states.state import State
from latentmix.methods.minibatch import MinibatchEM
from latentmix.models.base.model import Model, n_used
from latentmix.numerics.batching import is_traced, is_tracing
from latentmix.numerics.compiling import compiled, compiling_ahead, on_cpu
from latentmix.numerics.devices.memory import in_limited_batches, naming_remedies
from latentmix.numerics.meshes import on_each_device
from latentmix.numerics.precision import in_precision
from latentmix.numerics.programs.waiting import Status, waiting
from latentmix.numerics.pytree import some_leaves

_REHEARSED_CELLS = 2**22
# A fit with more arithmetic in a step fills a CPU's cache alone, so a caller's `vmap` runs such fits in turn.
_OPERATIONS_IN_CACHE = 2**26


def quiet_fit(request: Request) -> Result:
    """The fit and its messages. It issues no warning itself, as `select` and the estimators choose theirs."""
    progress = checked_progress(request.progress)
    with waiting("fit", not is_tracing(request) and progress) as status:
        while True:
            job = check(request)
            run = _fit if job.inputs.mesh is None else _fit_on_each_device
            result = in_precision(job.dtype, partial(run, job, status))
            # The result may show that float32, or a model's grid, was too coarse.
            if (again := retry(request, job, result.fit)) is None:
                return result
            request = again


def _within_limits_of_vmap(job: Job, plan: Plan, status: Status) -> Fit:
    """A caller's `vmap` takes these fits one at a time on a CPU, and as many as fit its memory on a GPU."""
    (traced, filled), structures = some_leaves(job, is_traced), []

    # Only leaves pass through the batching rule, which cannot rebuild a user's family around its flags.
    @compiled()
    def follow(values: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(_follow(filled(values), plan, status).fit)
        structures.append(structure)
        return leaves

    model, n_rows, n_columns = job.inputs.model, job.inputs.data_summary.n_rows, job.inputs.given.x.shape[1]
    most = 1 if on_cpu() else fits_at_once(model, n_rows, n_columns, plan)
    leaves = (sequential_vmap(follow) if most == 1 else in_limited_batches(follow, most))(traced)
    return jax.tree.unflatten(structures[0], leaves)


def _fit(job: Job, status: Status) -> Result:
    plan = plan_for(job)
    if job.is_traced and (not on_cpu() or plan.operations * plan.lanes > _OPERATIONS_IN_CACHE):
        return Result(_within_limits_of_vmap(job, plan, status), [])
    with compiling_ahead(partial(_rehearse, job, plan) if _is_quick_to_rehearse(job, plan) else None):
        return _follow(job, plan, status)


def _follow(job: Job, plan: Plan, status: Status) -> Result:
    with start(job, plan) as fitting:
        for _ in fitting.states(MOST_ITERATIONS, status):
            pass
        return report(job, fitting.search, fitting.search.choose(fitting.state._position))


def _is_quick_to_rehearse(job: Job, plan: Plan) -> bool:
    """A rehearsal lays the data out again."""
    is_at_hand = job.inputs.reader is None and job.restart_mesh is None and job.resume is None
    return is_at_hand and not job.is_traced and job.inputs.given.x.size <= _REHEARSED_CELLS


@np.errstate(all="ignore")
def _rehearse(job: Job, plan: Plan) -> None:
    """The shortest fit that calls the same programs."""
    plan = plan._replace(most_rounds=min(plan.most_rounds, 1), starts=min(plan.starts, max(plan.lanes, 2)))
    with start(job._replace(max_iter=0), plan) as fitting:
        *_, end = fitting.search.positions(Position(), MOST_ITERATIONS)
        winner = fitting.search.choose(end).winner
        final_pass(job, fitting.search.prepared.whole, winner)


def plan_for(job: Job) -> Plan:
    model, summary = job.inputs.model, job.inputs.data_summary
    devices = 1 if job.restart_mesh is None else job.restart_mesh.size
    n_rows, n_columns = summary.n_rows, job.inputs.given.x.shape[1]

    def planned(model: Model) -> Plan:
        return make_plan(model, n_rows, n_columns, job.restarts, job.method, job.brief_search_rounds, devices)

    plan = planned(model)._replace(is_traced=job.is_traced)
    if isinstance(job.inputs.given.x, SparseMatrix):
        plan = plan._replace(try_fast=False)
    if not is_traced(n_used(model)):
        # Given parameters need no row to seed each component.
        is_seeded = job.inputs.params is None or plan.starts > 1
        check_enough_rows(summary, max(n_used(model), model._starts.n_seeds) if is_seeded else 1)
    if (k := _shared_k(job, plan)) is not None:
        model = shared_form(model, k)
        padded = planned(model)
        # The search is planned for the model's own k. Only the fields that set shapes use the padded k.
        # On such small data, a GPU's spare lanes cost less than a program for each width.
        lanes = min(padded.lanes, plan.starts) if on_cpu() else padded.lanes
        plan = plan._replace(shared_k=k, lanes=lanes, scan_costs=padded.scan_costs)
    if plan.is_stochastic or (job.is_traced and job.inputs.params is not None):
        # These fits get no spare rows. A traced fit pads its rows only so that its random starts, which
        # depend on the layout, match an untraced fit's.
        return plan
    per_row = model._cost(n_columns).operations * job.method._passes
    return plan._replace(spare_rows=spare_rows(_usual_starts(model, plan), per_row))


def _shared_k(job: Job, plan: Plan) -> int | None:
    inputs, model = job.inputs, job.inputs.model
    if job.resume is not None:
        return job.resume._shared_k
    is_plain = inputs.params is None and inputs.given.labels is None and inputs.given.partition is None
    is_at_hand = plan.is_small and inputs.reader is None and job.restart_mesh is None and not job.is_traced
    # A variational model is not padded, because its default prior depends on k.
    if not (is_plain and is_at_hand and can_be_padded(model, job.method)) or model._objective.is_posterior:
        return None
    if not isinstance(n_used(model), int):
        # `select` has padded it already.
        return model._n_components
    return shared_k(model, inputs.data_summary.n_rows, inputs.given.x.shape[1], _usual_starts(model, plan))


def _usual_starts(model: Model, plan: Plan) -> int:
    """Searches of any length are padded alike, so that they share programs."""
    return model._starts.most if plan.most_rounds else plan.starts


class Fitting:
    """A fit that has been started. `state` is the last that it completed."""

    def __init__(self, search: Search, state: State) -> None:
        self.search, self.state = search, state

    def states(self, most_steps_between: int, status: Status) -> Iterator[State]:
        for position in self.search.positions(self.state._position, most_steps_between):
            self.state = self.state._replace(_position=position)
            status.stage = self.state._stage
            yield self.state


@contextmanager
def start(job: Job, plan: Plan) -> Iterator[Fitting]:
    """The data stays open while the context lasts. An exception that ends it carries the last state."""
    model, method, n_columns = job.inputs.model, job.method, job.inputs.given.x.shape[1]
    model, init = (
        (model, job.inputs.params) if plan.shared_k is None else (shared_form(model, plan.shared_k), None)
    )
    on_samples = method_on_samples(method, model, n_columns) if plan.sample_operations else method
    arguments = RunArguments(job.key, model, method, on_samples, init)
    runs_at_once = plan.finalists if plan.sample_operations else plan.starts
    needs = ChunkNeeds(plan.scan_costs, model._cost(n_columns).held * runs_at_once, method._batch_size)
    with naming_remedies(), job.inputs.table(needs, plan.spare_rows) as tables:
        # Popping the table frees its copy of the rows, once `set_up` has sorted them.
        prepared = set_up(arguments, tables.pop(), plan, job.fixed, job.restart_mesh)
        check_statistics(prepared.whole.model, "MinibatchEM" if method._kind is MinibatchEM else None)
        search = Search(arguments, prepared, job.stopping, plan, job.max_iter)
        fitting = Fitting(search, _first_state(job, search))
        try:
            # Again here, so that the state is attached to the error that the user sees.
            with naming_remedies():
                yield fitting
        except (Exception, KeyboardInterrupt) as error:
            if fitting.state._position.leading_runs is not None and not job.is_traced:
                error.state = fitting.state  # type: ignore[union-attr]
                error.add_note("The last completed state is this exception's `state`; pass it as resume=.")
            raise


def _first_state(job: Job, search: Search) -> State:
    inputs, problem, header = job.inputs, search.prepared.whole, job.inputs.given.header
    must_agree = {
        "model": job.fingerprint,
        "method": job.method._name,
        "set of fixed parameters": job.fixed,
        "number of columns": inputs.given.x.shape[1],
        "set of categories": header.categories if header and header.has_categories else None,
        "floating-point type": job.dtype,
        "search": (search.plan.starts, search.plan.sample_operations is None),
    }
    limits = inputs.data_summary.limits
    state = State(
        _model=own_model(inputs.model, search),
        _position=Position(),
        _init=inputs.params if job.fixed else None,
        _total_weight=problem.total_weight,
        _limits=None if limits is None else cast(limits, job.dtype),
        _weighting=inputs.weighting,  # type: ignore[arg-type]
        _max_iter=job.stopping.max_iter,  # type: ignore[arg-type]
        _restarts=job.restarts,
        _fixed=job.fixed,
        _origin=tuple(must_agree.items()),
    )
    if search.plan.shared_k is not None:
        state = state._replace(_shared_form=problem.model)
    return state if job.resume is None else state._replace(_position=job.resume._continued(state, search))


def _fit_on_each_device(job: Job, status: Status) -> Result:
    """For traced rows that are sharded. Every device runs the whole fit, and they add their sums."""
    inputs = job.inputs

    def on_device(own: Rows, shared: Any) -> Fit:
        key, method, stopping, model, init, weighting = shared
        local = inputs._replace(model=model, params=init, own=own, weighting=weighting)
        return _fit(job._replace(key=key, inputs=local, method=method, stopping=stopping), status).fit

    assert inputs.mesh is not None
    rows = evenly_divisible(inputs.given, inputs.data_summary, inputs.mesh.size)
    shared = job.key, job.method, job.stopping, inputs.model, inputs.params, inputs.weighting
    return Result(on_each_device(on_device, inputs.mesh, rows, shared), [])
