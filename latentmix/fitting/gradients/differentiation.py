"""Attach derivatives to `fit`. Nothing of them is traced until JAX asks for one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.frames.header import named
from latentmix.data.input.weights import Weighting
from latentmix.data.layout.table import training_table
from latentmix.fitting.checks import checked_method, default_tol
from latentmix.fitting.gradients import implicit, unrolled
from latentmix.fitting.inputs import Inputs, checked_inputs
from latentmix.fitting.plan import make_plan
from latentmix.fitting.request import Request
from latentmix.fitting.result.record import Fit
from latentmix.fitting.search.starts import RunArguments
from latentmix.methods.base import Method
from latentmix.methods.custom.adapter import CustomMethod
from latentmix.models.base.input import read_documents
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.derivatives import partial_jvp
from latentmix.numerics.pytree import some_leaves

# A fit that stopped with more to gain for each unit of weight is not at an optimum, whatever its `tol`.
_LOOSEST_TOL = 1e-3


def with_derivatives(run: Callable[[Request], Fit], request: Request) -> Fit:
    """`run(request)`, with the derivatives of its optimum, or of its steps if their number is set.

    `request` may hold anything, such as a data frame. Only its tracers pass through JAX.
    """
    traced, filled = some_leaves(request, is_traced)
    if not traced:
        return run(request)

    @jax.custom_jvp
    def fit(values: dict[int, Any]) -> Fit:
        return run(filled(values))

    @partial(fit.defjvp, symbolic_zeros=True)
    def fit_and_tangents(primals: Any, tangents: Any) -> tuple[Fit, Fit]:
        result = with_derivatives(run, filled(*primals)._replace(needs_optimum=True))

        def as_fitted(values: dict[int, Any]) -> Request:
            request = filled(values)
            grid = request.model._objective.grid
            return request._replace(model=grid.as_fine_as(result.model)) if grid else request

        follow = _follower(as_fitted(*primals), result)

        def reported(values: dict[int, Any]) -> tuple[implicit.Outputs, Array]:
            request = as_fitted(values)
            weighting = _checked(request, False).weighting
            assert weighting is not None
            return _as_given(follow(request), weighting), jnp.asarray(weighting.scale)

        _, (moving, of_scale) = partial_jvp(reported, *primals, *tangents)
        still = jax.tree.map(_zero_tangent, result)
        return result, still._replace(
            # Only the fit has the headers, and only a running model has its transient fields.
            model=jax.tree.unflatten(jax.tree.structure(result.model), jax.tree.leaves(moving.model)),
            params=moving.params,
            objective=moving.objective,
            diagnostics=still.diagnostics._replace(effective_counts=moving.counts),
            _log_likelihood=moving.log_likelihood,
            _total_weight=moving.total_weight,
            _weighting=still._weighting._replace(scale=of_scale),
        )

    return fit(traced)


def _follower(request: Request, result: Fit) -> Callable[[Request], implicit.Outputs]:
    """The function of the request whose derivatives are those of `result`."""
    method = checked_method(request.method, result.model, result._n_columns)
    is_unrolled = _takes_set_steps(request, method, result)
    if request.model._objective.is_rough and not is_unrolled:
        raise ValueError(
            f"{request.model} is not fitted to an optimum, so the fit has no gradient; "
            "differentiate log_prob instead."
        )
    if method._kind is CustomMethod and not is_unrolled:
        raise ValueError(
            f"{request.method} need not stop at an optimum, so only a set number of its steps has a "
            "gradient; pass tol=0 and one start."
        )
    if method._batch_size:
        raise ValueError(
            "a fit in minibatches does not reach an optimum, so it has no gradient; "
            "leave batch_size out, or use method=lm.EM()."
        )
    # The checks run here, because values that are known now are traced in the differentiated function.
    checked = _checked(request, is_unrolled)
    (model, given, data_summary, init, *_), as_given = checked, checked.as_given or checked.given
    plan, held = make_plan(model, len(given.x), given.x.shape[1], 1, method), result._fixed
    plan = plan._replace(try_fast=False)
    # A frame's codes depend on which weights are zero.
    frame = given.header and named(as_given.x, given.header)
    lengths = checked.groups or (as_given.sequences and as_given.sequences.lengths)

    def inputs_of(request: Request) -> implicit.Inputs:
        if frame is not None:
            request = request._replace(x=frame, lengths=lengths)
        model, given, _, init, *_ = _checked(request, is_unrolled)
        # A row of weight zero is absent, so its weight has no effect either.
        sequences = given.sequences and given.sequences._replace(weights=_present(given.sequences.weights))
        given = given._replace(weights=_present(given.weights), sequences=sequences)
        return implicit.Inputs(model, training_table(given, data_summary, plan.scan_costs)[0], init)

    def through_steps(request: Request) -> implicit.Outputs:
        model, table, init = inputs_of(request)
        method = checked_method(request.method, result.model, result._n_columns)
        arguments = RunArguments(request.key, model, method, method, init)
        reached = result.objective * result.model._objective.scale(result._weighting)
        return unrolled.follow(arguments, table, reached, plan, held, int(request.max_iter))

    if is_unrolled:
        return through_steps
    inputs = implicit.Inputs(model, training_table(given, data_summary, plan.scan_costs)[0], init)
    optimum = implicit.polish(inputs, result.params, plan, held)
    # Newton's method may find an optimum that the fit stopped short of, whose derivative is not the fit's.
    limit = jnp.where(result.converged, _LOOSEST_TOL, default_tol("objective", method))
    has_arrived = result.diagnostics.remaining_gain < limit
    optimum = optimum._replace(is_stationary=optimum.is_stationary & has_arrived)
    return lambda request: implicit.follow(inputs_of(request), optimum, plan, held)


def _takes_set_steps(request: Request, method: Method, result: Fit) -> bool:
    """Whether the fit is exactly `max_iter` steps from one start, of a method that can be differentiated."""
    never_stops = request.tol is not None and not is_traced(request.tol) and np.asarray(request.tol) == 0
    is_alone = result.restart_objectives.shape[-1] == 1
    return bool(never_stops) and is_alone and method._has_smooth_steps


def _as_given(outputs: implicit.Outputs, weighting: Weighting) -> implicit.Outputs:
    """With totals for the weights that the user passed."""
    return outputs._replace(
        objective=outputs.objective / outputs.model._objective.scale(weighting),
        log_likelihood=outputs.log_likelihood / weighting.scale,
        counts=outputs.counts / weighting.scale,
    )


def _checked(request: Request, with_partition: bool) -> Inputs:
    row_arguments = (
        request.row_arguments if with_partition else request.row_arguments._replace(init_labels=None)
    )
    model, x, lengths = read_documents(request.model, request.x, request.lengths)
    return checked_inputs(model, x, lengths, row_arguments, request.init, "init").weighted(
        request.weights, request.weighting
    )


def _present(weights: Any) -> Any:
    return namespace(weights).where(weights > 0, weights, 0)


def _zero_tangent(value: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.zeros_like(value)
    return np.zeros(np.shape(value), jax.dtypes.float0)
