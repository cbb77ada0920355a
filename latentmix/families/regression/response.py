"""What a regression asks of the family of its response."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change
from latentmix.families.regression.lines import Coefficients, Lines, Sums
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps
from latentmix.parameters.description import Axis, Parameter
from latentmix.parameters.fixed import Fixed

Floors = Float[Array, "k d"]
"""The least variance of the noise, on the scale of the predictor."""


class Cells(NamedTuple):
    """A block at given predictors. Derivatives are in the predictors, in the response's `units`."""

    log_prob: Float[Array, "k rows"]
    scores: Float[Array, "k d c rows"]
    informations: Float[Array, "#k #d c c #rows"]
    noise_sums: Callable[[Float[Array, "k rows"]], Any] = lambda resp: None


@dataclass(frozen=True)
class Response(ABC):
    """The distribution of a row given its linear predictors. `noise` stands for any other parameters."""

    family: Any

    is_linear: ClassVar[bool] = False
    """Whether one step of weighted least squares is exact."""
    has_scale: ClassVar[bool] = False
    """Whether `units` is a standard deviation, which can collapse."""

    @property
    def categories(self) -> tuple[Axis, ...]:
        """The axis that the published coefficients have for each column's predictors, if it has several."""
        return ()

    @property
    def is_tied(self) -> bool:
        """Whether all the components have the same noise."""
        return False

    # The linear predictors

    @abstractmethod
    def levels(self, rows: Rows, centre: Float[Array, "d"]) -> Float[Array, "d c"]:
        """The predictors that suit all the rows, given the columns' medians."""

    @abstractmethod
    def cells(self, lines: Lines, rises: Float[Array, "k d c rows"], block: Rows) -> Cells:
        """At the predictors `lines.levels + rises`."""

    @abstractmethod
    def means(self, predictors: Float[Array, "k d c rows"], covariates: Any) -> Float[Array, "k d rows"]: ...

    def guesses(self, predictors: Array, noise: Any, resp: Float[Array, "k rows"], block: Rows) -> Array:
        """Of the missing cells."""
        return (resp[:, None] * self.means(predictors, block.covariates)).sum(0)

    def draw_missing(self, key: Array, predictors: Array, noise: Any, block: Rows, labels: Array) -> Array:
        own, covariates = predictors[labels, :, :, jnp.arange(len(labels))], jnp.transpose(block.covariates)  # type: ignore[arg-type]
        return self.draw(key, own, take(noise, labels), covariates).T

    @abstractmethod
    def draw(self, key: Array, predictors: Float[Array, "n d c"], noise: Any, covariates: Any) -> Array:
        """`noise` and `covariates` have a leading axis for the rows too."""

    def marginal(self, published: Any, column: int, means: Float[np.ndarray, "rows k"]) -> Any:
        """A column's distributions in the manner of SciPy's, or None. `published` is in NumPy."""
        return None

    def n_predictors(self, n_columns: int, shape: tuple[int, ...]) -> Any:
        """The free ones of a component, given the shape of its intercepts."""
        return n_columns

    def units(self, lines: Lines) -> Float[Array, "k d"]:
        return jnp.ones_like(lines.levels[..., 0])

    def precisions(self, noise: Any) -> Float[Array, "k d d"] | None:
        """Of the residuals in their `units`, if they are correlated."""
        return None

    def slope_of_mean(self, predictors: Float[Array, "k d"]) -> Float[Array, "k d"]:
        """For a response that `has_scale`."""
        return jnp.ones_like(predictors)

    def temporaries(self, d: int, gaps: int) -> int:
        """For each row and component."""
        return 6 * d

    # The noise. Published, it is a dict from a field of `RegressionParams` to an array

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {}

    def to_working(self, published: dict[str, Any], levels: Array) -> Any:
        return None

    def publish(self, noise: Any) -> dict[str, Array]:
        return {}

    def neutral(self, spreads: Float[Array, "k d"]) -> Any:
        return None

    def noise_after(self, sums: Sums, step: Coefficients) -> Any:
        """The sums of the noise, about the lines after a step."""
        return sums.noise

    def update(self, lines: Lines, sums: Sums, step: Coefficients, floors: Floors, fixed: Fixed) -> Any:
        """`lines` have taken the step, and `sums` are from before it."""
        return lines.noise

    def recentred(self, sums: Any, old: Any, new: Any) -> Any:
        return sums

    def changes(self, old: Any, new: Any, shares: Float[Array, "k"]) -> list[Change]:
        return []

    def extrapolated(self, noise: Any, by: Any) -> Any:
        return noise

    def apply_step(self, lines: Lines, steps: Steps, floors: Floors, fixed: Fixed) -> Any:
        return lines.noise

    def above(self, noise: Any, floors: Floors, fixed: Fixed) -> Any:
        return noise

    def lost_variances(self, noise: Any) -> Floors | float:
        """What is under the rounding of the noise's own parameters."""
        return 0.0


def squares_after(squares: Array, sums: Sums, step: Coefficients) -> Array:
    """Sums of the residuals' squares, (k, d), or of their products, (k, d, d), after a step."""
    before, after, step = sums.gradient[:, :, 0], sums.gradient_after(step)[:, :, 0], step[:, :, 0]
    if squares.ndim == 2:
        return squares - (step * (before + after)).sum(2)
    return squares - (step[:, :, None] * before[:, None] + after[:, :, None] * step[:, None]).sum(3)
