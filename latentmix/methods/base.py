"""What the loop asks of a method, and what a method may ask of the problem."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from latentmix.families.custom.subclassing import refuse_ignored_overrides
from latentmix.models.base.model import Model
from latentmix.numerics.pytree import Record
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report


class Method(Record, ABC):
    """A way to climb the objective. The first step after `_init` evaluates the start itself."""

    _uses_gradients: ClassVar[bool] = False
    _can_run_padded: ClassVar[bool] = False
    """Whether unused components leave its steps as they are. Optimizers and users' methods would see them."""
    _is_em: ClassVar[bool] = False
    """Whether it takes the model's own M-step on all the rows, so that the objective should never fall."""
    _copies: ClassVar[int] = 1
    """The memory of a run, beside that of one under `EM`."""

    def __init_subclass__(cls, **options: Any) -> None:
        refuse_ignored_overrides(cls, ("init", "step", "may_stop"), "lm.Method")
        super().__init_subclass__(**options)

    def _for(self, model: Model) -> "Method":
        """The method as it runs on this model, or an error that names one that can."""
        return self

    @property
    def _kind(self) -> type["Method"]:
        """The public class whose steps it takes."""
        return type(self)

    @property
    def _name(self) -> str:
        """By which a fit that resumes knows it."""
        return self._kind.__name__

    @property
    def _batch_size(self) -> int | None:
        """For a method that takes random minibatches."""
        return None

    @property
    def _is_exact(self) -> bool:
        """Whether it can reach an optimum, and tell that it has."""
        return not self._batch_size

    @property
    def _has_smooth_steps(self) -> bool:
        """Whether its steps can be differentiated."""
        return not self._batch_size

    @property
    def _has_learning_rate(self) -> bool:
        return self._uses_gradients

    @property
    def _passes(self) -> int:
        """The cost of a step, in steps of EM."""
        return 1

    @property
    def _exploring_steps(self) -> int:
        """How many steps tell a promising start from a poor one."""
        return 20

    @abstractmethod
    def _init(self, problem: Problem, params: Any) -> Any: ...

    @abstractmethod
    def _step(self, problem: Problem, state: Any) -> tuple[Any, Report]: ...
