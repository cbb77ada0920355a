"""Take back a step that lowered the objective, as a Newton step can, and try half of it."""

from typing import Any, final

import jax
import jax.numpy as jnp

from latentmix.methods.base import Method
from latentmix.methods.wrapping import WrappedMethod
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import select
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report

# A fall in the objective of less than this many times its rounding error is ignored.
_ROUNDINGS = 16


@final
class Safeguarded(WrappedMethod):
    """Its state is the wrapped method's, and the report on the last parameters that were accepted."""

    def _init(self, problem: Problem, params: Any) -> tuple[Any, Report]:
        return self.method._init(problem, params), problem.unknown(params)

    def _step(self, problem: Problem, state: tuple[Any, Report]) -> tuple[tuple[Any, Report], Report]:
        own, accepted = state
        own, report = self.method._step(problem, own)
        holds = report.objective >= accepted.objective - _ROUNDINGS * problem.rounding(accepted.objective)
        holds |= ~jnp.isfinite(accepted.objective)
        half = jax.tree.map(lambda new, old: (new - old) / 2, report.params, accepted.params)
        retreat = self.method._init(problem, problem.extrapolated(accepted.params, half)), accepted
        state = select(holds, (own, report), retreat)
        return state, state[1]


def safeguarded(method: Method, model: Model) -> Method:
    return Safeguarded(method) if supported(model._em).may_overshoot else method
