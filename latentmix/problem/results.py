"""What a step gives."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float


class Update(NamedTuple):
    """One pass over the data."""

    objective: Float[Array, ""]
    statistics: Any
    params: Any
    """What the M-step makes of `statistics`."""


class Report(NamedTuple):
    """What a step tells the loop. All of it describes `params`, which the step has just evaluated."""

    params: Any
    objective: Float[Array, ""]
    counts: Float[Array, "k"]
    remaining_gain: Float[Array, ""]
    """An estimate of how much further the objective can rise, per unit weight."""
    movement: Float[Array, ""]
    """The largest change of a parameter in the next step, free of the data's units."""


class RunningMean(NamedTuple):
    """The statistics of earlier minibatches, and the weight that the next one's get."""

    statistics: Any
    rate: Float[Array, ""]

    def blended(self, statistics: Any) -> Any:
        return jax.tree.map(lambda old, new: old + self.rate * (new - old), self.statistics, statistics)
