"""The path of a fit, which `fit`, `select` and the estimators all take."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from latentmix.data.distributed.packing import ChunkNeeds, evenly_divisible
from latentmix.data.input.arrays import cast
from latentmix.data.layout.rows import Rows
from latentmix.families.custom.wrapping import check_statistics
from latentmix.fitting.checks import MOST_ITERATIONS, Job, check, check_enough_rows, method_on_samples
from latentmix.fitting.plan import Plan, make_plan
from latentmix.fitting.request import Request
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import Result, report
from latentmix.fitting.retries import retry
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.search.starts import RunArguments, set_up
from latentmix.fitting.states.progress import shown
from latentmix.fitting.states.state import State
from latentmix.methods.minibatch import MinibatchEM
from latentmix.models.base.model import n_used
from latentmix.numerics.meshes import on_each_device
from latentmix.numerics.precision import in_precision


def quiet_fit(request: Request) -> Result:
    """The fit and its messages. It issues no warning itself, as `select` and the estimators choose theirs."""
    while True:
        job = check(request)
        result = in_precision(
            job.dtype, partial(_fit if job.inputs.mesh is None else _fit_on_each_device, job)
        )
        # The result may show that float32, or a model's grid, was too coarse.
        if (again := retry(request, job, result.fit)) is None:
            return result
        request = again


def _fit(job: Job) -> Result:
    with start(job, plan_for(job)) as fitting:
        fitting.run()
        outcome = fitting.search.choose(fitting.state._position)
        return report(job, fitting.search, outcome)


def plan_for(job: Job) -> Plan:
    model, summary = job.inputs.model, job.inputs.data_summary
    devices = 1 if job.restart_mesh is None else job.restart_mesh.size
    n_columns = job.inputs.given.x.shape[1]
    planned = make_plan(
        model, summary.n_rows, n_columns, job.restarts, job.method, job.brief_search_rounds, devices
    )
    check_enough_rows(summary, n_used(model))
    return planned._replace(is_traced=job.is_traced)


class Fitting:
    """A fit that has been started. `state` is the last that it completed."""

    def __init__(self, search: Search, state: State, progress: bool | None) -> None:
        self.search, self.state, self._progress = search, state, progress

    def run(self) -> None:
        for _ in self.states(MOST_ITERATIONS):
            pass

    def states(self, most_steps_between: int) -> Iterator[State]:
        return shown(self._states(most_steps_between), self._progress)

    def _states(self, most_steps_between: int) -> Iterator[State]:
        for position in self.search.positions(self.state._position, most_steps_between):
            self.state = self.state._replace(_position=position)
            yield self.state


@contextmanager
def start(job: Job, plan: Plan) -> Iterator[Fitting]:
    """The data stays open while the context lasts. An exception that ends it carries the last state."""
    model, method, n_columns = job.inputs.model, job.method, job.inputs.given.x.shape[1]
    on_samples = method_on_samples(method, model, n_columns) if plan.sample_operations else method
    arguments = RunArguments(job.key, model, method, on_samples, job.inputs.params)
    runs_at_once = plan.finalists if plan.sample_operations else plan.starts
    needs = ChunkNeeds(plan.scan_costs, model._cost(n_columns).held * runs_at_once, method._batch_size)
    with job.inputs.table(needs) as tables:
        # Popping the table frees its copy of the rows, once `set_up` has sorted them.
        prepared = set_up(arguments, tables.pop(), plan, job.fixed, job.restart_mesh)
        check_statistics(prepared.whole.model, "MinibatchEM" if method._kind is MinibatchEM else None)
        search = Search(arguments, prepared, job.stopping, plan, job.max_iter)
        fitting = Fitting(search, _first_state(job, search), job.progress)
        try:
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
        "method": job.method._kind.__name__,
        "set of fixed parameters": job.fixed,
        "number of columns": inputs.given.x.shape[1],
        "set of categories": header.categories if header and header.has_categories else None,
        "floating-point type": job.dtype,
        "search": (search.plan.starts, search.plan.sample_operations is None),
    }
    limits = inputs.data_summary.limits
    state = State(
        _model=problem.model,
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
    return state if job.resume is None else state._replace(_position=job.resume._continued(state, search))


def _fit_on_each_device(job: Job) -> Result:
    """For traced rows that are sharded. Every device runs the whole fit, and they add their sums."""
    inputs = job.inputs

    def on_device(own: Rows, shared: Any) -> Fit:
        key, method, stopping, model, init, weighting = shared
        local = inputs._replace(model=model, params=init, own=own, weighting=weighting)
        return _fit(job._replace(key=key, inputs=local, method=method, stopping=stopping)).fit

    assert inputs.mesh is not None
    rows = evenly_divisible(inputs.given, inputs.data_summary, inputs.mesh.size)
    shared = job.key, job.method, job.stopping, inputs.model, inputs.params, inputs.weighting
    return Result(on_each_device(on_device, inputs.mesh, rows, shared), [])
