"""Make a `Fit` of the winning run, and say what about it should be doubted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.frames.header import Headers
from latentmix.data.input.observations import Inspection
from latentmix.fitting.checks import Job, default_tol
from latentmix.fitting.loop import Run
from latentmix.fitting.online.drift import DriftMonitor
from latentmix.fitting.online.update import Memory
from latentmix.fitting.result.messages import (
    Message,
    degeneracies,
    doubts,
    fall,
    misspellings,
    separations,
    uncertainty,
    unfinished,
    users_steps,
)
from latentmix.fitting.result.record import Fit
from latentmix.fitting.search.sharing import own_params
from latentmix.fitting.search.stages import Outcome, Search
from latentmix.fitting.states.row_state import without_row_state
from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import Model, described, has_users_density, is_exchangeable, sharing_of
from latentmix.numerics.batching import namespace, to_host
from latentmix.numerics.compiling import compiled
from latentmix.numerics.pytree import without_transients
from latentmix.problem.problem import Problem


class Result(NamedTuple):
    fit: Fit
    """In NumPy arrays, unless it is traced."""
    messages: list[Message]
    """What to warn of. A traced fit has none."""


def report(job: Job, search: Search, outcome: Outcome) -> Result:
    fit = _as_fit(job, search, outcome)
    return Result(fit, [] if job.is_traced else _messages(job, fit, outcome))


def final_pass(job: Job, problem: Problem, winner: Run) -> "Published":
    init = job.inputs.params
    held = init if problem.fixed else None
    return problem.rows.reading(lambda: to_host(publish(problem, winner.report.params, held, init is None)))


def own_model(model: Model, search: Search) -> Model:
    """The model that was passed, with all that the fit has resolved."""
    resolved = search.prepared.whole.model
    return resolved if search.plan.shared_k is None else sharing_of(model).resolved_like(resolved)


def _as_fit(job: Job, search: Search, outcome: Outcome) -> Fit:
    inputs, problem, given = job.inputs, search.prepared.whole, job.inputs.given
    winner, diagnostics, trace, restart_objectives, has_fallen = outcome
    model, published = own_model(inputs.model, search), final_pass(job, problem, winner)
    if search.plan.shared_k is not None:
        used = np.arange(model._n_components)
        diagnostics = diagnostics._of_components(used)
        published = published._replace(
            params=own_params(model, problem.model, published.params),
            statistics=supported(problem.model._components).statistics_of(published.statistics, used),
        )
    if _has_arbitrary_order(job):
        order = _largest_first(published.params, published.statistics.counts / to_host(problem.row_weight))
        components, diagnostics = supported(model._components), diagnostics._of_components(order)
        assert components.reordered is not None
        published = published._replace(
            params=components.reordered(published.params, order),
            statistics=components.statistics_of(published.statistics, order),
        )
    valid, objective, xp = to_host(problem.valid), published.objective, namespace(published)
    of_x, of_covariates = (
        own and own._replace(declared=None) for own in (given.header, given.covariate_header)
    )
    headers = Headers(of_x, of_covariates, inputs.classes)
    assert inputs.weighting is not None
    scale, of_objective = inputs.weighting.scale, problem.model._objective.scale(inputs.weighting)
    fit = Fit(
        model=with_headers(without_transients(model), headers),
        params=published.params,
        objective=objective / of_objective,
        trace=trace / of_objective,
        n_iter=xp.maximum(winner.n_iter, 0),
        converged=winner.converged & xp.isfinite(objective) & xp.logical_not(has_fallen),
        restart_objectives=restart_objectives / of_objective,
        diagnostics=diagnostics,
        _log_likelihood=published.log_likelihood / scale,
        _total_weight=to_host(problem.total_weight),
        _weighting=inputs.weighting,
        _statistics=published.statistics,
        _is_updated=xp.asarray(False),
        _n_columns=given.x.shape[1],
        _header=headers.x,
        _covariate_header=headers.covariates,
        _classes=headers.classes,
        _fixed=problem.fixed,
        _online=Memory.of(
            published.params, to_host(problem.total_weight), published.statistics, published.watch
        ),
    )
    has_too_many = inputs.model._diagnosis.is_overparameterized if given.labels is None else None
    is_loose = has_too_many is not None and has_too_many(fit._count(), fit._n_columns, problem.fixed)
    if job.is_traced:
        # Only the input's own digits could tell columns that are collinear from those that nearly are.
        collinear = (diagnostics.collinear[:, None] & diagnostics.collapsed_columns).any(0)
        diagnostics = diagnostics._replace(imprecise_columns=diagnostics.imprecise_columns | collinear)
    diagnostics = diagnostics._replace(
        effective_counts=diagnostics.effective_counts / scale,
        overparameterized=xp.asarray(is_loose),
        invalid_input=~valid,
        non_finite=valid & (diagnostics.non_finite | ~xp.isfinite(objective)),
    )
    return fit._replace(diagnostics=diagnostics)


def _has_arbitrary_order(job: Job) -> bool:
    """A single run keeps its order, so that it can be followed step by step. A user's family may need its."""
    model, given = job.inputs.model, job.inputs.given
    is_told = job.inputs.params is not None or given.labels is not None or given.partition is not None
    can_move = (
        is_exchangeable(model) and supported(model._components).reordered and not has_users_density(model)
    )
    return bool(can_move) and not is_told and job.restarts != 1


def _largest_first(params: Any, rows: Float[Array, "k"]) -> Any:
    """Components of the same size, to the nearest row, go by the first of their own parameters."""
    own = (leaf for leaf in jax.tree.leaves(params[-1]) if leaf.shape[:1] == rows.shape and leaf.size)
    xp = namespace(rows)
    return xp.lexsort((next(own, rows).reshape(len(rows), -1)[:, 0], -xp.round(rows)))


def _messages(job: Job, fit: Fit, outcome: Outcome) -> list[Message]:
    if np.isfinite(fit.objective):
        _check_domains(fit, job.method)
    if outcome.has_fallen:
        return [fall(fit.model, job.method)]
    if fit.diagnostics.non_finite:
        return [unfinished(fit, job.method)]
    given, reader = job.inputs.given, job.inputs.reader
    data = Inspection(given, tuple(range(given.x.shape[1])), reader.combined if reader else None)
    messages = [
        *doubts(fit, data),
        *misspellings(fit),
        *degeneracies(fit),
        *separations(fit),
        *uncertainty(fit),
    ]
    # With tol=0 a fit never stops as converged, but one that got there is not doubtful.
    has_arrived = job.stopping.tol == 0 and fit.diagnostics.remaining_gain < default_tol(
        "objective", job.method
    )
    return messages if fit.converged or has_arrived else [*messages, unfinished(fit, job.method)]


def _check_domains(fit: Fit, method: Method) -> None:
    """Outside its domain a density is not normalised, so a user's step could raise the objective at will."""
    if steps := users_steps(fit.model, method):
        try:
            described(fit.model, fit.params).check_values()
        except ValueError as error:
            raise ValueError(f"{steps} gave parameters outside their domain: {error}") from None


class Published(NamedTuple):
    params: Any
    """As users get them."""
    log_likelihood: Float[Array, ""]
    objective: Float[Array, ""]
    statistics: Any
    watch: DriftMonitor


@compiled("is_own", data="problem", is_brief=True)
def publish(problem: Problem, working: Any, init: Any, is_own: bool) -> Published:
    """The final parameters, with an exact pass at them. `is_own` if no start was given."""
    model = problem.model
    params = problem.fixed.restore(init, model._publish(working))
    params = model._parameters.canonical(params) if is_own else params
    working, last = model._to_working(params), working
    if (em := model._em) and em.keeps_row_state:
        working = working._replace(memory=last.memory)
    of_data, statistics = without_row_state(problem.expect_at_end(working))
    results = params, of_data, of_data + model._objective.penalty(working), statistics
    params, of_data, objective, statistics = jax.tree.map(
        lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), results
    )
    watch = DriftMonitor.of(problem.sample, problem.total_weight / problem.row_weight)
    return Published(params, of_data, objective, statistics, watch)
