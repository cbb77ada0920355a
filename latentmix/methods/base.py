"""What the loop asks of a method, and what a method may ask of the problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Float, Int

from latentmix.families.base import Change
from latentmix.families.custom.subclassing import refuse_ignored_overrides
from latentmix.models.base.model import Model
from latentmix.models.base.objective import Totals
from latentmix.numerics.pytree import Record


class Update(NamedTuple):
    """One pass over the data."""

    objective: Float[Array, ""]
    statistics: Any
    params: Any
    """What the M-step makes of `statistics`."""


class Surface(Protocol):
    """The objective about some parameters, over a flat vector of unconstrained coordinates.

    A loss is minus the objective, scaled so that its curvature is about one along every coordinate.
    """

    @property
    def params(self) -> Any: ...

    @property
    def origin(self) -> Float[Array, "size"]: ...

    def at(self, step: Float[Array, "size"]) -> Any: ...

    def loss(self, step: Float[Array, "size"]) -> tuple[Float[Array, ""], Totals]: ...

    def expected_loss(self, step: Float[Array, "size"]) -> tuple[Float[Array, ""], Totals]:
        """Minus the gain in Q since the origin, scaled alike; and the totals at the origin."""

    def scaled(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """An objective as a loss."""

    def rounding(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """About how far rounding moves a loss near this objective."""

    def doubt(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """How far it might, for a density not known to be accurate. Gradients are then the better guide."""

    def newton_gain(self, gradient: Float[Array, "size"]) -> Float[Array, ""]:
        """What a step down this gradient gains per unit weight, at a curvature of one."""


class Problem(Protocol):
    """A model with its data. Blocks and kernels are its business, not the method's."""

    def update(self, params: Any) -> Update: ...

    def tempered(self, params: Any, temperature: Array) -> tuple[Float[Array, ""], Any]:
        """The free energy and the statistics of an E-step at this temperature."""

    def maximized(self, params: Any, statistics: Any) -> Any: ...

    def published(self, params: Any) -> Any: ...

    def working(self, published: Any, like: Any) -> Any:
        """Published parameters in the working form of `like`, and with its fixed values."""

    @property
    def total_weight(self) -> Float[Array, ""]: ...

    def changes(self, old: Any, new: Any) -> list[Change]: ...

    def extrapolated(self, params: Any, by: Any) -> Any: ...

    def probes(self, params: Any) -> list[Any]: ...

    def rounding(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """About how far rounding moves an objective of this size."""

    def unknown(self, params: Any) -> "Report": ...

    def surface(self, params: Any, calibrate: bool = True) -> Surface: ...

    def interior_start(self, params: Any) -> Any: ...

    def rearranged(self, params: Any, counts: Float[Array, "k"]) -> Any: ...

    def over_batches(
        self, function: Callable[[Any, "Problem", Array], Any], carry: Any, size: int, epoch: Int[Array, ""]
    ) -> Any:
        """An epoch. Each batch is weighted to stand for all the data, and comes with its share of that."""

    @property
    def has_whole_epochs(self) -> bool:
        """Whether an epoch's batches hold every row, rather than a random share of them."""

    def objective(self, params: Any) -> Float[Array, ""]:
        """On all the rows, by the exact kernel."""

    def blended_update(self, params: Any, blend: Callable[[Any], Any]) -> Update:
        """An M-step from what `blend` makes of the statistics, with no rearranging."""

    def recentred(self, statistics: Any, old: Any, new: Any) -> Any: ...

    def previewed(self, params: Any) -> tuple[Float[Array, ""], Any]:
        """The objective and the statistics, as a sample gives them."""

    def per_unit_weight(self, gain: Float[Array, ""], params: Any) -> Float[Array, ""]: ...

    @property
    def n_present(self) -> Float[Array, ""]:
        """The rows that count."""

    @property
    def needed_share(self) -> Float[Array, ""]:
        """How much of the data it takes to determine the parameters."""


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

    _uses_gradients: ClassVar[bool] = False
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
