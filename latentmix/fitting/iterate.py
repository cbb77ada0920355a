"""The steps of a fit, for those who drive it themselves."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from latentmix.data.distributed.sources import replayable
from latentmix.data.input.arrays import checked_key
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.checks import Job, check, checked_progress
from latentmix.fitting.driver import plan_for, start
from latentmix.fitting.inputs import checked_model
from latentmix.fitting.placement import chosen_mesh
from latentmix.fitting.request import Request
from latentmix.fitting.states.state import State
from latentmix.methods.base import Method
from latentmix.models.base.model import Model
from latentmix.numerics.batching import is_tracing
from latentmix.numerics.meshes import apart_from_context
from latentmix.numerics.precision import in_precision
from latentmix.numerics.programs.waiting import Status, drawn, waiting


def iterate(
    key: Array,
    model: Model,
    x: Any,
    *,
    method: Method | None = None,
    restarts: int | Literal["auto"] = 1,
    init: Any = None,
    init_labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weighting: Literal["auto", "counts", "relative"] = "auto",
    lengths: ArrayLike | None = None,
    groups: Any = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    fixed: Iterable[str] = (),
    max_iter: int = 1000,
    tol: float | None = None,
    stop_on: Literal["objective", "parameters"] = "objective",
    mesh: Mesh | None = None,
    shard: Literal["rows", "restarts"] = "rows",
    resume: State | None = None,
    progress: bool | None = False,
) -> Iterator[State]:
    """The `State` of a fit at its start and after each step, until it stops.

    The arguments are those of `fit`, but by default there is one start and no bar. Under `restarts="auto"`
    the first states are one for each round of the search. To make a `Fit` of any state, or to finish it,
    pass it to `fit` as `resume`, with the same other arguments.

    Example:
        >>> import jax, latentmix as lm
        >>> key, model, x = jax.random.key(0), lm.KMeans(2), [0.0, 1.0, 10.0, 11.0]
        >>> for state in lm.iterate(key, model, x, init=lm.KMeansParams([[0.0], [1.0]])):
        ...     if state.objective > -50:
        ...         break
        >>> int(state.n_iter), float(lm.fit(key, model, x, resume=state).objective)
        (1, -1.0)
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    model = checked_model(model)
    request = Request(
        key=checked_key(key),
        model=model,
        x=replayable(x),
        weights=weights,
        weighting=weighting,
        lengths=lengths,
        labels=labels,
        covariates=covariates,
        init=init,
        init_labels=init_labels,
        fixed=fixed,
        method=method,
        restarts=restarts,
        max_iter=max_iter,
        tol=tol,
        stop_on=stop_on,
        mesh=chosen_mesh(model, x, mesh),
        shard=shard,
        resume=resume,
        progress=progress,
    ).with_lists()
    if is_tracing(request):
        raise TypeError("iterate is a Python loop, so it cannot be traced; use fit, or e_step and m_step.")
    job = apart_from_context(check, request)
    states = _states(job, checked_progress(progress))

    def step() -> State | None:
        # The caller's mesh and precision hold again between the steps.
        with waiting("fit", None if progress is None else False):
            return in_precision(job.dtype, partial(apart_from_context, lambda _: next(states, None), None))

    # Bad input is refused now, and not at the first step.
    step()
    return iter(step, None)


def _states(job: Job, progress: bool | None) -> Iterator[State]:
    with start(job, plan_for(job)) as fitting:
        yield fitting.state
        # A bar that was not asked for would go on while the caller does something else.
        with drawn(status := Status("fit"), bool(progress)):
            yield from fitting.states(1, status)
