"""The arguments of `fit`, and the checks on those that are not data."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from latentmix.data.distributed.reader import RowArguments
from latentmix.data.input.arrays import checked_choice, checked_count, numeric_array
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.observations import DataSummary
from latentmix.fitting.inputs import Inputs, checked_inputs
from latentmix.fitting.loop import Stopping
from latentmix.fitting.states.state import State
from latentmix.methods.accelerated import AcceleratedEM
from latentmix.methods.base import Method
from latentmix.methods.custom.adapter import adapted
from latentmix.methods.em import EM
from latentmix.methods.gradient import Gradient
from latentmix.methods.minibatch import MinibatchEM
from latentmix.methods.smoothed import Smoothed
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_traced, is_tracing

_STOCHASTIC_TOL = {"objective": 1e-3, "parameters": 1e-2}
_DEFAULT_TOL = {"objective": 1e-6, "parameters": 1e-4}
_DEFAULT_BATCH_SIZE, _DEFAULT_LEARNING_RATE = 128, 3e-3
MOST_ITERATIONS = 10_000_000
MOST_RESTARTS = 100_000
# Past this, the memory of recent steps would take a gigabyte for each start.
_MOST_ACCELERATED_PARAMETERS = 2**23


class Arguments(NamedTuple):
    """Those of `fit` that may be traced."""

    key: Array
    model: Model
    x: Any
    weights: Any = None
    lengths: Any = None
    labels: Any = None
    covariates: Any = None
    init: Any = None
    init_labels: Any = None
    tol: Any = None

    @property
    def row_arguments(self) -> RowArguments:
        return RowArguments(self.weights, self.labels, self.covariates, self.init_labels)

    def checked(self) -> Inputs:
        """In memory, and without the partition."""
        row_arguments = self.row_arguments._replace(init_labels=None)
        return checked_inputs(self.model, self.x, self.lengths, row_arguments, self.init, "init")


class Options(NamedTuple):
    method: Any
    restarts: Any
    fixed: Any
    max_iter: int
    stop_on: Any
    mesh: Any = None
    shard: Any = "rows"
    resume: Any = None
    progress: Any = False
    narrow_rounds: int | None = None
    """For a search among many: a narrower one than usual, of at most this many rounds."""
    weighting: Any = "auto"
    keeps_type: bool = False
    """Whether the result must be in the type of the input, as that of a traced call must."""


def checked_method(method: Any, model: Model, n_columns: int) -> Method:
    method = adapted(method)
    if method is not None and not isinstance(method, Method):
        raise TypeError(f"method must be None or a method such as lm.EM(), not {method!r:.60}.")
    if method is None and model._is_noisy:
        method = Gradient(_default_optimizer(), _DEFAULT_BATCH_SIZE)
    if method is None:
        can_leap = model._is_smooth and model._cost(n_columns).parameters <= _MOST_ACCELERATED_PARAMETERS
        method = AcceleratedEM() if can_leap else EM()
    return Smoothed(method._for(model)) if model._is_rough else method._for(model)


@cache
def _default_optimizer() -> Any:
    import optax

    return optax.adam(_DEFAULT_LEARNING_RATE)


def explorer(method: Method, model: Model, n_columns: int) -> Method:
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
        return 1 if given or model._most_starts == 1 else None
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
    return Stopping(tol.astype(dtype), np.asarray(max_iter, np.int32), stop_on == "parameters")


def checked_resume(resume: Any, passed: Any) -> State | None:
    if resume is not None and not isinstance(resume, State):
        raise TypeError(f"resume must be a state from lm.iterate, not {resume!r:.60}; for a fit, use init.")
    if resume is not None and is_tracing((resume, passed)):
        raise TypeError("resume cannot be traced; resume outside jit, or pass init=state.params.")
    return resume


def check_enough_rows(data_summary: DataSummary, k: int) -> None:
    if (rows := data_summary.n_present) < k:
        qualifier = " with an observed cell and positive weight" if rows < data_summary.n_rows else ""
        raise ValueError(f"x has {rows} row(s){qualifier}, fewer than k={k}; lower k or add rows.")
