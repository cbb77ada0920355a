"""Stop on the gain of many steps together, where one step says little of what is left."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from latentmix.methods.wrapping import WrappedMethod
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report

_MOST_STEPS = 100
# An optimizer in minibatches can wander this long between two gains.
_FEWEST_UPDATES = 400


@final
class Smoothed(WrappedMethod):
    """Another method, whose remaining gain is taken to be that of its last ten steps or more."""

    def _init(self, problem: Problem, params: Any) -> tuple[Any, Array]:
        return self.method._init(problem, params), jnp.full(_MOST_STEPS, problem.unknown(params).objective)

    def _step(self, problem: Problem, state: tuple[Any, Array]) -> tuple[tuple[Any, Array], Report]:
        own, report = self.method._step(problem, state[0])
        window: Any = problem.model._objective.patience
        if self._uses_gradients and self._batch_size:
            epochs = float(_FEWEST_UPDATES * self._batch_size) / problem.n_present
            window = jnp.clip(epochs, window, _MOST_STEPS).astype(jnp.int32)
        gain = problem.per_unit_weight(jnp.abs(report.objective - state[1][-window]), report.params)
        return (own, jnp.append(state[1][1:], report.objective)), report._replace(remaining_gain=gain)

    @property
    def _is_exact(self) -> bool:
        return False

    @property
    def _exploring_steps(self) -> int:
        return self.method._exploring_steps // 2
