"""Check a request, and settle all that it leaves to defaults."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.arrays import checked_choice, checked_count, numeric_array
from latentmix.data.input.observations import DataSummary
from latentmix.data.input.sparse import SparseMatrix
from latentmix.data.input.weights import checked_weighting
from latentmix.fitting.inputs import Inputs, training_inputs
from latentmix.fitting.loop import Stopping
from latentmix.fitting.placement import checked_placement
from latentmix.fitting.request import Request
from latentmix.fitting.states.state import State
from latentmix.methods.accelerated import AcceleratedEM
from latentmix.methods.base import Method
from latentmix.methods.custom.adapter import adapted
from latentmix.methods.em import EM
from latentmix.methods.gradient import Gradient
from latentmix.methods.minibatch import MinibatchEM
from latentmix.methods.overrelaxed import OverrelaxedEM
from latentmix.methods.smoothed import Smoothed
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import read_documents
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_traced, is_tracing, to_host
from latentmix.numerics.pytree import fingerprint
from latentmix.parameters.fixed import Fixed, checked_fixed

_STOCHASTIC_TOL = {"objective": 1e-3, "parameters": 1e-2}
_DEFAULT_TOL = {"objective": 1e-6, "parameters": 1e-4}
MOST_ITERATIONS = 10_000_000
MOST_RESTARTS = 100_000
# Past this, the memory of recent steps would take a gigabyte for each start.
_MOST_ACCELERATED_PARAMETERS = 2**23
_MANY_COMPONENTS, _MANY_PARAMETERS, _COSTLY_PASS = 32, 2**13, 2**27
# Acceleration pays only if a pass takes more than this many operations for each parameter. A cheaper pass
# takes hardly longer than planning a leap does.
_LEAP_OPERATIONS = 2**16


class Job(NamedTuple):
    """A request that has been checked."""

    key: Array
    inputs: Inputs
    method: Method
    stopping: Stopping
    max_iter: int
    restarts: int | None
    """None for a search."""
    brief_search_rounds: int | None
    fixed: Fixed
    restart_mesh: Mesh | None
    resume: State | None
    fingerprint: Any
    """Of the model as it was passed, which a fit that resumes must pass again."""
    is_traced: bool
    """Whether the fit runs under `jit` or `vmap`. The host then reads no value, and steers no loop."""

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.given.weights.dtype


def check(request: Request) -> Job:
    max_iter = checked_count(request.max_iter, "max_iter", 0, MOST_ITERATIONS)
    is_traced_fit = is_tracing(request)
    resume = _checked_resume(request.resume, is_traced_fit)
    check_one_start(request.init, request.init_labels)
    inputs, restart_mesh = _inputs_in_enough_digits(request)
    model, given = inputs.model, inputs.given
    fixed = checked_fixed(request.fixed, inputs.params)
    method = checked_method(request.method, model, given.x.shape[1])
    if isinstance(given.x, SparseMatrix) and (method._uses_gradients or request.needs_optimum):
        raise TypeError(
            "x is sparse, and latentmix computes no gradients on sparse data; "
            "use an EM method outside jax.grad, or pass x.toarray()."
        )
    stopping = checked_stopping(request.tol, max_iter, request.stop_on, method, given.weights.dtype)
    if request.tol is None and not request.needs_optimum and _climbs_without_end(inputs, method, stopping):
        stopping = stopping._replace(when_level=True)
        if request.method is None and request.init is None and request.init_labels is None:
            method = _method_for_large_fit(method, inputs)
    restarts = checked_restarts(request.restarts, model, inputs.params, request.init_labels, fixed)
    return Job(
        key=request.key,
        inputs=inputs,
        method=method,
        stopping=stopping,
        max_iter=max_iter,
        restarts=restarts if resume is None else resume._restarts,
        brief_search_rounds=request.brief_search_rounds,
        fixed=fixed,
        restart_mesh=restart_mesh,
        resume=resume,
        fingerprint=fingerprint(request.model),
        is_traced=is_traced_fit,
    )


def _climbs_without_end(inputs: Inputs, method: Method, stopping: Stopping) -> bool:
    """Whether the fit is a costly one whose components would go on trading rows for hundreds of steps."""
    model, cost = inputs.model, inputs.model._cost(inputs.given.x.shape[1])
    is_large = model._n_components >= _MANY_COMPONENTS or cost.parameters >= _MANY_PARAMETERS
    is_costly = inputs.data_summary.n_rows * cost.operations >= _COSTLY_PASS
    is_plain_em = method._is_em and method._is_exact and not stopping.on_parameters
    return is_large and is_costly and is_plain_em and model._n_components > 1


def _method_for_large_fit(default: Method, inputs: Inputs) -> Method:
    model, x = inputs.model, inputs.given.x
    if supported(model._em).overrelaxed:
        return OverrelaxedEM()
    cost = model._cost(x.shape[1])
    repays_leaps = inputs.data_summary.n_rows * cost.operations > _LEAP_OPERATIONS * cost.parameters
    return default if repays_leaps and not isinstance(x, SparseMatrix) else EM()._for(model)


def _inputs_in_enough_digits(request: Request) -> tuple[Inputs, Mesh | None]:
    """In float64 if float32 plainly cannot resolve the input. A fit that resumes keeps its type."""
    resume = request.resume
    if not request.needs_float64 and (resume is None or resume._dtype != np.float64):
        inputs, restart_mesh = _inputs(request, None)
        rows, is_settled = inputs.data_summary.given_rows, request.keeps_type or resume is not None
        if rows is None or is_settled or inputs.given.weights.dtype == np.float64 or not rows.need_float64:
            return inputs, restart_mesh
    with jax.enable_x64(True):
        return _inputs(request, np.dtype(np.float64))


def _inputs(request: Request, dtype: Any) -> tuple[Inputs, Mesh | None]:
    """The checked data, and the mesh of the restarts if there is one."""
    check_aligned(request.x, **request.row_arguments._asdict())
    model, x, lengths = read_documents(request.model, request.x, request.lengths)
    x, row_mesh, restart_mesh = checked_placement(model, x, request.mesh, request.shard)
    inputs = training_inputs(model, x, lengths, request.row_arguments, request.init, row_mesh, dtype)
    weighting = checked_weighting(request.weighting)
    if weighting == "auto" and request.resume is not None:
        weighting = request.resume._weighting.choice
    return inputs.weighted(request.weights, weighting), restart_mesh


def checked_method(method: Any, model: Model, n_columns: int) -> Method:
    method = adapted(method)
    if method is not None and not isinstance(method, Method):
        raise TypeError(f"method must be None or a method such as lm.EM(), not {method!r:.60}.")
    if method is None and (gradients := model._gradients) and gradients.optimizer:
        method = Gradient(gradients.optimizer(), gradients.batch_size)
    if method is None:
        is_smooth = bool((em := model._em) and em.extrapolated)
        can_leap = is_smooth and model._cost(n_columns).parameters <= _MOST_ACCELERATED_PARAMETERS
        method = AcceleratedEM() if can_leap else EM()
    return Smoothed(method._for(model)) if model._objective.is_rough else method._for(model)


def method_on_samples(method: Method, model: Model, n_columns: int) -> Method:
    """The method for a sample, which is too small for minibatches of statistics to repay their noise."""
    return checked_method(None, model, n_columns) if isinstance(method, MinibatchEM) else method


def check_one_start(init: Any, init_labels: Any) -> None:
    if init is not None and init_labels is not None:
        raise ValueError("init and init_labels both give the start; pass only one.")


def checked_restarts(restarts: Any, model: Model, init: Any, init_labels: Any, fixed: Fixed) -> int | None:
    """The number of starts, or None for a search."""
    given = "init" if init is not None else "init_labels" if init_labels is not None else None
    if isinstance(restarts, str):
        if restarts != "auto":
            raise ValueError(f'restarts must be "auto" or an integer, not {restarts!r:.60}.')
        return 1 if given or model._starts.most == 1 else None
    count = checked_count(restarts, "restarts", 1, MOST_RESTARTS)
    if given and count > 1 and not fixed:
        raise ValueError(
            f"{given} gives one start, so restarts={count} would only repeat it; leave restarts out."
        )
    return count


def default_tol(stop_on: str, method: Method) -> float:
    return (_DEFAULT_TOL if method._is_exact else _STOCHASTIC_TOL)[stop_on]


def checked_stopping(tol: Any, max_iter: int, stop_on: Any, method: Method, dtype: np.dtype) -> Stopping:
    checked_choice(stop_on, "stop_on", _DEFAULT_TOL)
    tol = numeric_array(default_tol(stop_on, method) if tol is None else tol, "tol")
    if tol.ndim or (not is_traced(tol) and not 0 <= float(tol) < np.inf):
        raise ValueError(f"tol must be one finite number that is not negative, not {tol}.")
    return Stopping(to_host(tol).astype(dtype), np.asarray(max_iter, np.int32), stop_on == "parameters")


def checked_progress(progress: Any) -> bool | None:
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True or False, not {progress!r:.60}.")
    return progress


def _checked_resume(resume: Any, is_traced_fit: bool) -> State | None:
    if resume is not None and not isinstance(resume, State):
        raise TypeError(f"resume must be a state from lm.iterate, not {resume!r:.60}; for a fit, use init.")
    if resume is not None and is_traced_fit:
        raise TypeError("resume cannot be traced; resume outside jit, or pass init=state.params.")
    return resume


def check_enough_rows(data_summary: DataSummary, k: int) -> None:
    if (rows := data_summary.n_present) < k:
        qualifier = " with an observed cell and positive weight" if rows < data_summary.n_rows else ""
        raise ValueError(f"x has {rows} row(s){qualifier}, fewer than k={k}; lower k or add rows.")
