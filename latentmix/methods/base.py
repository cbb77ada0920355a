"""What the loop asks of a method, and what a method may ask of the problem."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float

from latentmix.families.base import Change
from latentmix.numerics.pytree import Record


class Update(NamedTuple):
    """One pass over the data."""

    objective: Float[Array, ""]
    statistics: Any
    params: Any
    """What the M-step makes of `statistics`."""


class Problem(Protocol):
    """A model with its data. Blocks and kernels are its business, not the method's."""

    def update(self, params: Any) -> Update: ...

    def changes(self, old: Any, new: Any) -> list[Change]: ...


class Report(NamedTuple):
    """What a step tells the loop. All of it describes `params`, which the step has just evaluated."""

    params: Any
    objective: Float[Array, ""]
    counts: Float[Array, "k"]
    remaining_gain: Float[Array, ""]
    """An estimate of how much further the objective can rise, per unit weight."""
    movement: Float[Array, ""]
    """The largest change of a parameter in the next step, free of the data's units."""


class Method(Record, ABC):
    """A way to climb the objective. The first step after `_init` evaluates the start itself."""

    @abstractmethod
    def _init(self, problem: Problem, params: Any) -> Any: ...

    @abstractmethod
    def _step(self, problem: Problem, state: Any) -> tuple[Any, Report]: ...
