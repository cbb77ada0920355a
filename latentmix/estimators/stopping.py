"""Plain EM under scikit-learn's rules for `tol`, which look at the last step and not at what is to come."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, final

import jax.numpy as jnp
from jaxtyping import Array

from latentmix.methods.base import Method
from latentmix.numerics.linalg import epsilon
from latentmix.problem.results import Report

_ROUNDING_EPSILONS = 4


class _State(NamedTuple):
    params: Any
    objective: Array
    """Per unit weight, before the step that led to `params`."""
    change: Array


class UntilSmall(Method):
    """Stops at the first change under `tol`, with the parameters of the M-step that follows it."""

    tol: float
    last_objective: float = -float("inf")
    """Per unit weight, for a warm start."""

    _can_run_padded: ClassVar[bool] = True

    @abstractmethod
    def _change(self, state: _State, objective: Array, params: Any, model: Any) -> Array: ...

    def _init(self, problem: Any, params: Any) -> _State:
        like = problem.total_weight
        return _State(params, jnp.full_like(like, self.last_objective), jnp.full_like(like, jnp.inf))

    def _step(self, problem: Any, state: _State) -> tuple[_State, Report]:
        objective, statistics, params = problem.update(state.params)
        mean = objective / problem.total_weight
        # The loop stops after two steps in a row under `tol`, and returns the parameters that went into the
        # second. So a change that is under `tol` is reported again.
        change = jnp.where(
            state.change < self.tol, state.change, self._change(state, mean, params, problem.model)
        )
        report = Report(state.params, objective, statistics.counts, change, change)
        return _State(params, mean, change), report


@final
class UntilSmallGain(UntilSmall):
    """For mixtures: the change of the objective per unit weight."""

    def _change(self, state: _State, objective: Array, params: Any, model: Any) -> Array:
        return jnp.abs(objective - state.objective)


@final
class UntilSmallShift(UntilSmall):
    """For k-means: the sum of the squared moves of the centres."""

    def _change(self, state: _State, objective: Array, params: Any, model: Any) -> Array:
        moves = jnp.where(model._used[:, None], params.centers - state.params.centers, 0)
        # Once no label changes, only rounding moves a centre.
        sizes = jnp.abs(params.centers) + jnp.sqrt(jnp.abs(objective))
        return (jnp.where(jnp.abs(moves) > _ROUNDING_EPSILONS * epsilon(moves) * sizes, moves, 0) ** 2).sum()
