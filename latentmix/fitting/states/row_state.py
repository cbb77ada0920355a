"""LDA carries each document's topic counts from step to step. Files leave them out, as they are data."""

from collections.abc import Callable
from typing import Any

import jax

from latentmix.data.layout.rows import Rows
from latentmix.methods.base import Method
from latentmix.models.topics.model import LDA, Working
from latentmix.numerics.compiling import compiled
from latentmix.problem.problem import Problem


def without_row_state(tree: Any) -> Any:
    return _over_topics(lambda params: params._replace(memory=None), tree)


def with_row_state(runs: Any, problem: Problem, method: Method) -> Any:
    """Batches of runs from a file, with the counts inferred again wherever a run would carry them."""
    if not isinstance(problem.rows, Rows) or method._batch_size:
        return runs

    def restored(params: Working) -> Working:
        if params.memory is not None:
            return params
        return jax.device_get(_inferred(problem.model, params, problem.rows))

    return _over_topics(restored, runs)


@compiled()
def _inferred(model: LDA, params: Working, rows: Rows) -> Working:
    return jax.lax.map(lambda own: model._with_inferred_memory(own, rows), params)


def _over_topics(function: Callable[[Working], Working], tree: Any) -> Any:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, Working) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Working),
    )
