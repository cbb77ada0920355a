"""The course of a fit, from the arguments of `fit` or `iterate` to its states and its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from latentmix.data.distributed.packing import ChunkNeeds, evenly_divisible
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.arrays import cast, checked_count
from latentmix.data.input.fixed import checked_fixed
from latentmix.data.input.observations import Inspection
from latentmix.data.input.weights import checked_weighting
from latentmix.data.layout.rows import Rows
from latentmix.families.custom.wrapping import check_statistics
from latentmix.fitting import request as arguments
from latentmix.fitting.inputs import Inputs, training_inputs
from latentmix.fitting.placement import checked_placement
from latentmix.fitting.plan import make_plan
from latentmix.fitting.request import Arguments, Options
from latentmix.fitting.result.messages import Message, doubts
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.report import as_fit, messages_of
from latentmix.fitting.retries import lost_digits
from latentmix.fitting.search.stages import Position, Search
from latentmix.fitting.search.starts import Setting, set_up
from latentmix.fitting.states.progress import checked_progress, shown
from latentmix.fitting.states.state import State
from latentmix.methods.minibatch import MinibatchEM
from latentmix.numerics.batching import is_traced, is_tracing
from latentmix.numerics.meshes import on_each_device
from latentmix.numerics.precision import in_precision
from latentmix.numerics.pytree import blueprint


class Course:
    """A fit that is set up. `state` is where it stands."""

    def __init__(self, inputs: Inputs, search: Search, state: State, progress: bool | None) -> None:
        self._inputs, self._search, self.state, self._progress = inputs, search, state, progress

    def states(self, most_at_once: int) -> Iterator[State]:
        is_eager = not is_tracing(self._search)
        return shown(self._states(most_at_once), is_eager and self._progress)

    def result(self) -> tuple[Fit, list[Message]]:
        """After the last state: the fit in NumPy arrays and what to warn of, unless it is traced."""
        result = as_fit(self._search, self.state._position, self._inputs)
        if is_traced(result):
            return result, []
        messages = messages_of(result, self._search, self.state._position)
        if not result.diagnostics.non_finite:
            given, reader = self._inputs.given, self._inputs.reader
            data = Inspection(given, tuple(range(given.x.shape[1])), reader.combined if reader else None)
            messages = [*doubts(result, data), *messages]
        return result, messages

    def _states(self, most_at_once: int) -> Iterator[State]:
        for position in self._search.positions(self.state._position, most_at_once):
            self.state = self.state._replace(_position=position)
            yield self.state


def placed(options: Options, passed: Arguments, dtype: Any) -> tuple[Inputs, Any]:
    """The checked input, and the mesh of the restarts if there is one."""
    checked_count(options.max_iter, "max_iter", 0, arguments.MOST_ITERATIONS)
    checked_progress(options.progress)
    arguments.check_one_start(passed.init, passed.init_labels)
    arguments.checked_resume(options.resume, passed)
    check_aligned(passed.x, **passed.row_arguments._asdict())
    model, x, lengths = passed.model._read(passed.x, passed.lengths)
    x, row_mesh, restart_mesh = checked_placement(model, x, options.mesh, options.shard)
    inputs = training_inputs(model, x, lengths, passed.row_arguments, passed.init, row_mesh, dtype)
    choice = checked_weighting(options.weighting)
    if choice == "auto" and options.resume is not None:
        choice = options.resume._weighting.choice
    return inputs.weighted(passed.weights, choice), restart_mesh


def placed_precisely(options: Options, passed: Arguments) -> tuple[Inputs, Any]:
    """In float64 if float32 plainly cannot resolve the input. A fit that resumes keeps its type."""
    if isinstance(options.resume, State) and options.resume._dtype == np.float64:
        return _placed_in_float64(options, passed)
    inputs, restart_mesh = placed(options, passed, None)
    rows, is_settled = inputs.data_summary.given_rows, options.keeps_type or options.resume is not None
    if rows is None or is_settled or inputs.given.weights.dtype == np.float64 or not rows.need_float64:
        return inputs, restart_mesh
    return _placed_in_float64(options, passed)


def _placed_in_float64(options: Options, passed: Arguments) -> tuple[Inputs, Any]:
    with jax.enable_x64(True):
        return placed(options, passed, np.dtype(np.float64))


@contextmanager
def opened(options: Options, passed: Arguments, inputs: Inputs, restart_mesh: Any) -> Iterator[Course]:
    """Whatever stops the course after it has begun carries the last state."""
    max_iter, progress, resumed = int(options.max_iter), options.progress, options.resume
    model, given, data_summary, init, *_ = inputs
    header, n_columns, held = given.header, given.x.shape[1], checked_fixed(options.fixed, init)
    method = arguments.checked_method(options.method, model, n_columns)
    stopping = arguments.checked_stopping(passed.tol, max_iter, options.stop_on, method, given.weights.dtype)
    restarts = arguments.checked_restarts(options.restarts, model, init, passed.init_labels, held)
    restarts = restarts if resumed is None else resumed._restarts
    devices = 1 if restart_mesh is None else restart_mesh.size
    plan = make_plan(model, data_summary.n_rows, n_columns, restarts, method, options.narrow_rounds, devices)
    arguments.check_enough_rows(data_summary, model._n_used)
    explorer = arguments.explorer(method, model, n_columns) if plan.sample_operations else method
    setting = Setting(passed.key, model, method, explorer, init)

    at_once = plan.finalists if plan.sample_operations else plan.starts
    chunk_needs = ChunkNeeds(plan.scan_costs, model._cost(n_columns).held * at_once, method._batch_size)
    with inputs.table(chunk_needs) as tables:
        # Once the rows are sorted, the first copy can go.
        prepared = set_up(setting, tables.pop(), plan, held, restart_mesh)
        check_statistics(prepared.whole.model, "MinibatchEM" if method._kind is MinibatchEM else None)
        origin = {
            "model": blueprint(passed.model),
            "method": method._kind,
            "set of fixed parameters": held,
            "number of columns": n_columns,
            "set of categories": header.categories if header and header.has_categories else None,
            "floating-point type": given.weights.dtype,
            "search": (plan.starts, plan.sample_operations is None),
        }
        state = State(
            prepared.whole.model,
            Position(),
            init if held else None,
            prepared.whole.total_weight,
            None if data_summary.limits is None else cast(data_summary.limits, given.weights.dtype),
            inputs.weighting,  # type: ignore[arg-type]
            stopping.max_iter,  # type: ignore[arg-type]
            restarts,
            held,
            tuple(origin.items()),
        )
        search = Search(setting, prepared, stopping, plan, max_iter)
        if resumed is not None:
            state = state._replace(_position=resumed._continued(state, search))
        course = Course(inputs, search, state, progress)
        try:
            yield course
        except (Exception, KeyboardInterrupt) as error:
            if course.state._runs is not None and not is_traced(course.state):
                error.state = course.state  # type: ignore[union-attr]
                error.add_note("The last completed state is this exception's `state`; pass it as resume=.")
            raise


def quiet_fit(options: Options, passed: Arguments) -> tuple[Fit, list[Message]]:
    """A fit whose grid turns out too coarse is made again on a finer one."""
    fit, messages = _on_one_grid(options, passed)
    while not is_traced(fit) and (finer := fit.model._finer(fit.params)) is not fit.model:
        passed = passed._replace(model=passed.model._on_grid_of(finer))
        fit, messages = _on_one_grid(options._replace(resume=None), passed)
    return fit, messages


def _on_one_grid(options: Options, passed: Arguments) -> tuple[Fit, list[Message]]:
    """A float32 fit that turns out too coarse for its input is made again in float64."""
    inputs, restart_mesh = placed_precisely(options, passed)
    fit, messages = _fitted(options, passed, inputs, restart_mesh)
    if options.keeps_type or is_traced(fit) or not lost_digits(fit, inputs.data_summary.given_rows):
        return fit, messages
    options = options._replace(resume=None)
    return _fitted(options, passed, *_placed_in_float64(options, passed))


def _fitted(
    options: Options, passed: Arguments, inputs: Inputs, restart_mesh: Any
) -> tuple[Fit, list[Message]]:
    if inputs.mesh is None:
        return in_precision(
            inputs.given.weights.dtype, lambda: _finished(options, passed, inputs, restart_mesh)
        )

    def on_device(own: Rows, shared: Any) -> Fit:
        options, key, tol, model, init, weighting = shared
        at_hand = inputs._replace(model=model, params=init, own=own, weighting=weighting)
        return _finished(options, passed._replace(key=key, tol=tol), at_hand, None)[0]

    rows = evenly_divisible(inputs.given, inputs.data_summary, inputs.mesh.size)
    shared = options, passed.key, passed.tol, inputs.model, inputs.params, inputs.weighting
    return on_each_device(on_device, inputs.mesh, rows, shared), []


def _finished(
    options: Options, passed: Arguments, inputs: Inputs, restart_mesh: Any
) -> tuple[Fit, list[Message]]:
    with opened(options, passed, inputs, restart_mesh) as course:
        for _ in course.states(arguments.MOST_ITERATIONS):
            pass
        return course.result()
