"""Attach implicit derivatives to `fit`. Nothing of them is traced until JAX asks for one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.fitting.implicit import Outputs, partial_jvp
from latentmix.fitting.result import Fit
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import some_leaves


def with_derivatives(
    run: Callable[[Any], Fit], follower: Callable[[Any, Fit], Callable[[Any], Outputs]], arguments: Any
) -> Fit:
    """`run(arguments)`, with the derivatives of `follower(arguments, fit)`.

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
        follow = follower(filled(*primals), result)
        _, moving = partial_jvp(lambda values: follow(filled(values)), *primals, *tangents)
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


def _zero_tangent(value: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.zeros_like(value)
    return np.zeros(np.shape(value), jax.dtypes.float0)
