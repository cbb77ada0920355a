"""Plain expectation-maximization."""

from typing import Any, ClassVar, NamedTuple, final

import jax
from jaxtyping import Array

from latentmix.methods.base import Method
from latentmix.methods.generalized_em import GeneralizedEM
from latentmix.methods.safeguarded import safeguarded
from latentmix.methods.strides import measure, scaled_step
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import zeros_like_result
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report


class _State(NamedTuple):
    params: Any
    last_step: Array
    """The step that led to `params`, scaled so that half its square is its gain."""


@final
class EM(Method):
    """Expectation-maximization (Dempster, Laird and Rubin, 1977): an exact E-step, then an M-step.

    Near an optimum each step is the last one times a rate r, so the gain that remains is this
    step's gain in expected log-likelihood over 1 - r. Both are read from the steps themselves.
    Differences of the objective would sink into float32 noise long before a slow climb ends.

    For a family with no M-step of its own, this is `GeneralizedEM()`.
    """

    _is_em: ClassVar[bool] = True
    _can_run_padded: ClassVar[bool] = True

    def _for(self, model: Model) -> Method:
        if model._em:
            return safeguarded(self, model)
        supported(supported(model._gradients, "EM").expected_gain, "EM")
        return GeneralizedEM()._for(model)

    def _init(self, problem: Problem, params: Any) -> _State:
        return _State(params, zeros_like_result(lambda p: scaled_step(problem.changes(p, p)), params))

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        objective, statistics, params = problem.update(state.params)
        stride = measure(problem.changes(*jax.lax.stop_gradient((state.params, params))), state.last_step)
        report = Report(state.params, objective, statistics.counts, stride.remaining_gain, stride.movement)
        return _State(params, stride.step), report
