"""A variational fit carries each row's posterior from step to step. Files leave that out, as it is data."""

from collections.abc import Callable
from typing import Any

import jax

from latentmix.data.layout.rows import Rows
from latentmix.methods.base import Method
from latentmix.models.switching import model as switching
from latentmix.models.topics import model as topics
from latentmix.numerics.compiling import compiled
from latentmix.problem.problem import Problem

# Each holds it in its field `memory`.
_CARRIERS = topics.Working, switching.Working, switching.Statistics


def without_row_state(tree: Any) -> Any:
    return _over_carriers(lambda params: params._replace(memory=None), tree)


def with_row_state(runs: Any, problem: Problem, method: Method) -> Any:
    """Batches of runs from a file, with that state inferred again wherever a run would carry them."""
    if not isinstance(problem.rows, Rows) or method._batch_size:
        return runs

    def restored(params: Any) -> Any:
        if params.memory is not None:
            return params
        return jax.device_get(_inferred(problem.model, params, problem.rows))

    return _over_carriers(restored, runs)


@compiled()
def _inferred(model: Any, params: Any, rows: Rows) -> Any:
    return jax.lax.map(lambda own: model._em.with_row_state(own, rows), params)


def _over_carriers(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, _CARRIERS) else node,
        tree,
        is_leaf=lambda node: isinstance(node, _CARRIERS),
    )
