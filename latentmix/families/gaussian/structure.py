"""What the Gaussian and Student-t families ask of a covariance structure, and the types they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns, variance_floors
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Cost, Fast, Kernel
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import epsilon
from latentmix.parameters.fixed import Fixed

LOG_ROOT_2PI = 0.5 * float(np.log(2 * np.pi))
# An optimizer only comes near a floor, so a variance counts as on it within this factor.
_FLOOR_REACH = 1.05
# An optimizer starts this factor above a floor, where its gradient would be zero.
CLEARANCE = 1.1


class Factored(NamedTuple):
    """The working form of Gaussian components.

    Carrying the factor from step to step keeps thin directions that the entries of a float32
    covariance would round away.
    """

    means: Float[Array, "k d"]
    remainders: Float[Array, "k d"]
    """What rounding took from `means`. Without it, small steps at a large offset would stall."""
    factors: Any
    """Square roots of the covariances, in the structure's own form."""
    whiteners: Any
    """Their inverses."""

    def moved(self, by: Float[Array, "k d"]) -> "Factored":
        steps = self.remainders + by
        means = self.means + steps
        return self._replace(means=means, remainders=steps - (means - self.means))

    def less(self, other: "Factored") -> Float[Array, "k d"]:
        """The difference of the means."""
        return (self.means - other.means) + (self.remainders - other.remainders)

    def offsets(self, block: Rows) -> Float[Array, "k d rows"]:
        """Rows minus means, and zero in a missing cell."""
        offsets = (block.filled()[None] - self.means[:, :, None]) - self.remainders[:, :, None]
        return jnp.where(block.missing[None], 0, offsets) if block.gaps else offsets

    def centred_means(self, columns: Columns) -> Float[Array, "k d"]:
        return (self.means - columns.centre[None]) + self.remainders


class Distances(NamedTuple):
    """The observed cells of a block under every component."""

    log_normalisers: Float[Array, "#k #rows"]
    squares: Float[Array, "k rows"]
    """Squared Mahalanobis distances."""
    sums: Callable[[Float[Array, "k rows"], Float[Array, "k rows"]], Any]
    """Additive sums, from responsibilities and from those times each row's expected precision, which
    is one for a Gaussian. As statistics, their totals are the fields `counts` and `mass`."""


class Limits(NamedTuple):
    """What an M-step must respect."""

    fixed: Fixed
    """Of "means" and "covariances"."""
    columns: Columns
    min_variance: Float[Array, "d"] | None
    """A floor in every direction."""
    rounding: Float[Array, "d"] | None
    """A floor on each column's own variance, which is zero unless the column is rounded."""


def is_on_floor(variances: Array, floors: Array, reach: float = _FLOOR_REACH) -> Array:
    """A variance well under its floor is one that the user fixed."""
    return (floors < _FLOOR_REACH * variances) & (variances < reach * floors)


class Structure(ABC):
    """A constraint on covariances, with the algebra that it makes cheap.

    `#k` is k, or 1 where components share a factor.
    """

    shared: bool = False
    """Whether the statistics and factors of all components are one."""
    equal_volumes: bool = False
    is_fast_with_gaps: bool = False
    """Whether the fast kernel takes rows with missing cells."""

    # Description

    @property
    @abstractmethod
    def parameters(self) -> Any:
        """The description of the published covariances."""

    @abstractmethod
    def cost(self, k: int, d: int) -> Cost: ...

    @abstractmethod
    def rows_needed(self, d: int) -> int:
        """How many rows a component needs for its covariance to be credible."""

    def check_fit(self, d: int) -> None:
        """Refuse a number of columns that cannot be fitted."""
        return

    # Published covariances

    @abstractmethod
    def factor(self, covariances: Any, d: int) -> Any: ...

    @abstractmethod
    def covariances(self, factors: Any) -> Any: ...

    @abstractmethod
    def matrices(self, factors: Any) -> Float[Array, "#k d d"]: ...

    def spelled_out(self, covariances: Any, k: int, d: int) -> Any:
        """Tied and spherical ones in the shapes of full and diagonal ones, in NumPy."""
        if np.ndim(jax.tree.leaves(covariances)[0]) == 1:
            return np.broadcast_to(covariances[:, None], (k, d))
        return np.broadcast_to(covariances, (k, d, d)) if self.shared else covariances

    # Algebra

    @abstractmethod
    def neutral(self, columns: Columns, k: int) -> Any:
        """Factors of about the data's own scale."""

    @abstractmethod
    def invert(self, factors: Any) -> Any: ...

    def with_factors(self, params: Factored, factors: Any) -> Factored:
        return params._replace(factors=factors, whiteners=self.invert(factors))

    @abstractmethod
    def whiten(self, whiteners: Any, vectors: Float[Array, "k d rows"]) -> Float[Array, "k e rows"]:
        """A linear map to where lengths are Mahalanobis distances."""

    @abstractmethod
    def log_normalisers(self, whiteners: Any) -> Float[Array, "#k"]: ...

    @abstractmethod
    def variances(self, factors: Any) -> Float[Array, "#k d"]: ...

    @abstractmethod
    def precisions(self, whiteners: Any) -> Float[Array, "#k d"]:
        """The diagonals of the inverse covariances."""

    @abstractmethod
    def trace(self, whiteners: Any, factors: Any) -> Float[Array, "#k"]:
        """The total variance of `factors` in the metric of `whiteners`."""

    # Steps

    @abstractmethod
    def kernel(self, params: Factored, columns: Columns, fast: Fast, gaps: int) -> Kernel[Distances]: ...

    @abstractmethod
    def fast_error(self, params: Factored, columns: Columns) -> Float[Array, "k"]: ...

    def exact_statistics(
        self, params: Factored, columns: Columns, gaps: int, block: Rows, resp: Array, scaled: Array
    ) -> Any:
        """Of a block whose responsibilities are known already. This is never differentiated."""
        kernel = self.kernel(params, columns, False, gaps)
        return kernel.statistics(kernel.evaluate(block).sums(resp, scaled))

    def tensor_core_terms(self, d: int) -> int:
        return 0

    @abstractmethod
    def improve(self, params: Factored, statistics: Any, limits: Limits) -> Factored:
        """The M-step."""

    @abstractmethod
    def recentred(self, statistics: Any, old: Factored, new: Factored) -> Any: ...

    @abstractmethod
    def changes(self, old: Factored, new: Factored, shares: Float[Array, "k"]) -> list[Change]: ...

    @abstractmethod
    def moved(self, params: Factored, steps: Steps, limits: Limits) -> Factored:
        """The parameters after a step in unconstrained coordinates."""

    @abstractmethod
    def extrapolated(self, factors: Any, by: Any) -> Any:
        """About `factors + by`, and invertible."""

    @abstractmethod
    def interior_start(self, params: Factored, limits: Limits) -> Factored:
        """The nearest covariances that keep to the structure and to `min_variance`."""

    # Inference

    @abstractmethod
    def draw(self, key: Array, params: Factored, labels: Int[Array, "n"]) -> Float[Array, "n d"]:
        """Gaussian rows about zero."""

    @abstractmethod
    def expected_offsets(self, params: Factored, block: Rows) -> Float[Array, "k d rows"]:
        """How far the observed cells move the mean of each missing one."""

    @abstractmethod
    def condition(self, params: Factored, row: Rows, kept: Array) -> tuple[Any, Any]:
        """The argument `covariance`, and k published covariances, of the kept columns given the rest."""

    # Regularisation

    def jitter(self, d: int) -> float:
        """The ridge, in units of epsilon times a variance, that survives rounding the covariance."""
        return 0.0

    def floors(self, columns: Columns) -> Float[Array, "d"]:
        """The least variance of each column."""
        return variance_floors(columns)

    def rounding_ridge(self, remainders: Array, variances: Array, counts: Array) -> Float[Array, "#k d"]:
        """Enough variance that a component still covers its rows once its parameters are rounded."""
        misses = remainders**2
        if len(variances) < len(misses):
            misses = (counts[:, None] * misses).sum(0, keepdims=True) / counts.sum()
        return misses + self.jitter(misses.shape[1]) * epsilon(misses) * variances

    def ridge(
        self, params: Factored, variances: Array, counts: Array, columns: Columns
    ) -> Float[Array, "#k d"]:
        """What an M-step must add to these variances."""
        shortfall = jnp.maximum(self.floors(columns)[None] - variances, 0)
        return shortfall + self.rounding_ridge(params.remainders, variances, counts)

    def held_up(self, params: Factored, counts: Array, columns: Columns) -> Float[Array, "#k d"]:
        """The most that regularisation adds to each variance."""
        rounding = self.rounding_ridge(params.remainders, self.variances(params.factors), counts)
        return self.floors(columns)[None] + rounding

    def rounding_floors(self, variances: Float[Array, "d"], columns: Columns) -> Float[Array, "d"]:
        """The floors of rounded columns, as this structure can keep to them."""
        return variances

    def is_on_floor(self, params: Factored, floors: Float[Array, "d"]) -> Bool[Array, "#k d"]:
        return is_on_floor(self.variances(params.factors), floors[None])

    def conditional_variances(self, params: Factored) -> Float[Array, "#k d"]:
        """Variances along one direction for each column, which vanish as the component collapses."""
        return 1 / self.precisions(params.whiteners)

    def conditional_shares(self, params: Factored, added: Float[Array, "#k d"]) -> Float[Array, "#k d"]:
        """The share of `conditional_variances` that comes of these additions to the diagonal."""
        return added * self.precisions(params.whiteners)

    def least_variances(self, params: Factored, counts: Array, limits: Limits) -> Float[Array, "#k d"]:
        """The floor for an optimizer, which has no M-step to add a ridge."""
        floors = at_origin(self.held_up(params, counts, limits.columns))
        return floors if limits.min_variance is None else jnp.maximum(floors, limits.min_variance[None])

    def start_scales(self, columns: Columns) -> Float[Array, "d"]:
        """Units for the distances from which starts are drawn."""
        return columns.spread
