"""The base class of a user's own method."""

from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Array, Bool

from latentmix.families.custom.subclassing import UserClass
from latentmix.methods.custom.view import ProblemView


class Method(UserClass, ABC):
    """Subclass this to write a way of climbing the objective, for any model that has an M-step.

    A fit calls `step` for every start until the parameters settle, and ranks the starts by the model's own
    objective. The methods are traced by JAX. An instance is a pytree, as that of a `Family` is.

    Example:
        >>> import jax, latentmix as lm
        >>> class TwoSteps(lm.Method):
        ...     def step(self, problem, params, state):
        ...         for _ in range(2):
        ...             params = problem.m_step(problem.e_step(params)[1])
        ...         return params, state
        >>> model = lm.Mixture(lm.Poisson(), k=1)
        >>> fit = lm.fit(jax.random.key(0), model, [1, 2, 3, 4, 10], method=TwoSteps())
        >>> round(float(fit.params.components.rates[0, 0]), 3)
        4.0
    """

    def init(self, problem: ProblemView, params: Any) -> Any:
        """Optional: the first state, which is any pytree of arrays and PRNG keys."""
        return None

    @abstractmethod
    def step(self, problem: ProblemView, params: Any, state: Any) -> tuple[Any, Any]:
        """The next parameters and the next state, in the same shapes."""

    def may_stop(self, state: Any) -> Bool[Array, ""] | bool:
        """Optional: false while a schedule is under way, so that a pause is not taken for convergence."""
        return True
