"""Lloyd's algorithm with longer steps."""

from typing import Any, ClassVar, final

import jax

from latentmix.methods.base import Method
from latentmix.methods.em import EM
from latentmix.methods.strides import measure, scaled_step
from latentmix.numerics.batching import zeros_like_result
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report


@final
class OverrelaxedEM(Method):
    """Each step goes past the M-step's result, by as much as the model can without lowering its objective.

    Its state is the parameters, the last M-step's result, and the last step.
    """

    _is_em: ClassVar[bool] = True
    _can_run_padded: ClassVar[bool] = True

    @property
    def _kind(self) -> type[Method]:
        return EM

    def _init(self, problem: Problem, params: Any) -> Any:
        return params, params, zeros_like_result(lambda p: scaled_step(problem.changes(p, p)), params)

    def _step(self, problem: Problem, state: Any) -> tuple[Any, Report]:
        params, last_result, last_step = state
        objective, statistics, result = problem.update(params)
        stride = measure(problem.changes(*jax.lax.stop_gradient((params, result))), last_step)
        report = Report(params, objective, statistics.counts, stride.remaining_gain, stride.movement)
        assert problem.em.overrelaxed is not None
        return (problem.em.overrelaxed(params, result, last_result, statistics), result, stride.step), report
