"""Attach implicit derivatives to `fit`. Nothing of them is traced until JAX asks for one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.table import training_table
from latentmix.fitting import implicit
from latentmix.fitting.arguments import Arguments, Options, checked_method
from latentmix.fitting.plan import make_plan
from latentmix.fitting.result import Fit
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.pytree import some_leaves


def with_derivatives(run: Callable[[Arguments], Fit], options: Options, arguments: Arguments) -> Fit:
    """`run(arguments)`, with the derivatives of its optimum.

    `arguments` may hold anything, such as a data frame. Only its tracers pass through JAX.
    """
    traced, filled = some_leaves(arguments, is_traced)
    if not traced:
        return run(arguments)

    @jax.custom_jvp
    def fit(values: dict[int, Any]) -> Fit:
        return run(filled(values))

    @partial(fit.defjvp, symbolic_zeros=True)
    def fit_and_tangents(primals: Any, tangents: Any) -> tuple[Fit, Fit]:
        result = fit(*primals)
        follow = _follower(options, filled(*primals), result)
        _, moving = implicit.partial_jvp(lambda values: follow(filled(values)), *primals, *tangents)
        still = jax.tree.map(_zero_tangent, result)
        return result, still._replace(
            model=moving.model,
            params=moving.params,
            objective=moving.objective,
            diagnostics=still.diagnostics._replace(effective_counts=moving.counts),
            _log_likelihood=moving.log_likelihood,
            _total_weight=moving.total_weight,
        )

    return fit(traced)


def _follower(options: Options, passed: Arguments, result: Fit) -> Callable[[Arguments], implicit.Outputs]:
    """The function of the arguments whose derivatives are those of `result`."""
    if passed.model._is_rough:
        raise ValueError(
            f"{passed.model} is not fitted to an optimum, so the fit has no gradient; differentiate log_prob."
        )
    if getattr(options.method, "_batch_size", None):
        raise ValueError(
            "a fit in minibatches does not reach an optimum, so it has no gradient; "
            "leave batch_size out, or use method=lm.EM()."
        )
    # Values that are known here are not in the function, where they are traced.
    model, given, findings, init, *_ = passed.checked()
    method = checked_method(options.method, model, given.x.shape[1])
    plan, held = make_plan(model, len(given.x), given.x.shape[1], 1, method), result._fixed
    plan = plan._replace(try_fast=False)
    inputs = implicit.Inputs(model, training_table(given, findings, plan.pace)[0], init)
    optimum = implicit.polish(inputs, result.params, plan, held)

    def follow(passed: Arguments) -> implicit.Outputs:
        model, given, _, init, *_ = passed.checked()
        # A row of weight zero is absent, so its weight has no effect either.
        sequences = given.sequences and given.sequences._replace(weights=_present(given.sequences.weights))
        given = given._replace(weights=_present(given.weights), sequences=sequences)
        table, _ = training_table(given, findings, plan.pace)
        return implicit.follow(implicit.Inputs(model, table, init), optimum, plan, held)

    return follow


def _present(weights: Any) -> Any:
    return namespace(weights).where(weights > 0, weights, 0)


def _zero_tangent(value: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.zeros_like(value)
    return np.zeros(np.shape(value), jax.dtypes.float0)
