"""What the Gaussian family asks of a covariance structure, and the types they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.families.base import Change, Kernel
from latentmix.numerics.linalg import tiny

# Far enough under the gap between a column's values that only a collapse reaches it.
_FLOOR_PER_RESOLUTION = 1e-3


class Factored(NamedTuple):
    """The working form of Gaussian components.

    Carrying the factor from step to step keeps thin directions that the entries of a float32
    covariance would round away.
    """

    means: Float[Array, "k d"]
    remainders: Float[Array, "k d"]
    """What rounding took from `means`. Without it, small steps at a large offset would stall."""
    factors: Array
    """Square roots of the covariances, in the structure's own shape."""
    whiteners: Array
    """Their inverses."""


class Moments(NamedTuple):
    """Weighted sums of 1, w and w w', where w is a row whitened about a component's current mean."""

    counts: Float[Array, "k"]
    first: Float[Array, "k d"]
    second: Array


Ridge = Callable[[Float[Array, "#k d"]], Float[Array, "#k d"]]
"""From the columns' variances to what must be added to them."""


class Structure(ABC):
    """A constraint on covariances, with the algebra that it makes cheap.

    A `matrix` is a factor or a whitener. `#k` is k, or 1 where components share it.
    """

    @abstractmethod
    def shape(self, k: int, d: int) -> tuple[int, ...]:
        """The shape of the published covariances."""

    @abstractmethod
    def n_parameters(self, k: int, d: int) -> int: ...

    @abstractmethod
    def rows_needed(self, d: int) -> int:
        """How many rows a component needs for its covariance to be credible."""

    @abstractmethod
    def jitter(self, d: int) -> float:
        """The ridge, in units of epsilon times a variance, that survives rounding the covariance."""

    @abstractmethod
    def is_valid(self, covariances: np.ndarray) -> np.ndarray:
        """Whether each published covariance is symmetric and positive definite."""

    @abstractmethod
    def factor(self, covariances: Array, d: int) -> Array: ...

    @abstractmethod
    def covariances(self, factors: Array) -> Array: ...

    @abstractmethod
    def axis_aligned(self, deviations: Float[Array, "d"], k: int) -> Array:
        """Factors with the given standard deviations and no correlation."""

    @abstractmethod
    def invert(self, factors: Array) -> Array: ...

    @abstractmethod
    def apply(self, matrix: Array, vectors: Float[Array, "k d rows"]) -> Float[Array, "k d rows"]: ...

    @abstractmethod
    def compose(self, left: Array, right: Array) -> Array: ...

    @abstractmethod
    def diagonal(self, matrix: Array) -> Float[Array, "#k d"]: ...

    @abstractmethod
    def variances(self, factors: Array) -> Float[Array, "#k d"]: ...

    @abstractmethod
    def precisions(self, whiteners: Array) -> Float[Array, "#k d"]:
        """The diagonals of the inverse covariances."""

    @abstractmethod
    def second_moments(
        self, weighted: Float[Array, "k d rows"], white: Float[Array, "k d rows"]
    ) -> Array: ...

    @abstractmethod
    def refactor(
        self, params: Factored, moments: Moments, shifts: Float[Array, "k d"], ridge: Ridge
    ) -> Array:
        """The best factors, once the means have moved by `shifts` in whitened units."""

    @abstractmethod
    def change(self, old: Factored, new: Factored, shares: Float[Array, "k"]) -> Change: ...

    @abstractmethod
    def fast_kernel(self, params: Factored, columns: Columns) -> Kernel: ...

    def update_cost(self, k: int, d: int) -> int:
        return 0

    def floors(self, columns: Columns) -> Float[Array, "d"]:
        """The least variance of each column."""
        return jnp.maximum((_FLOOR_PER_RESOLUTION * columns.resolution) ** 2, 16 * tiny(columns.resolution))

    def start_scales(self, columns: Columns) -> Float[Array, "d"]:
        """Units for the distances from which starts are drawn."""
        return columns.spread

    def log_normalisers(self, params: Factored) -> Float[Array, "#k"]:
        return jnp.log(self.diagonal(params.whiteners) * (2 * np.pi) ** -0.5).sum(1)


def centred_means(params: Factored, columns: Columns) -> Float[Array, "k d"]:
    """The means relative to the data's centre."""
    return (params.means - columns.centre[None]) + params.remainders


def standardise(x: Float[Array, "d rows"], columns: Columns) -> Float[Array, "d rows"]:
    return (x - columns.centre[:, None]) * (1 / columns.spread)[:, None]


def products(x: Float[Array, "d rows"], columns: Columns, left: np.ndarray, right: np.ndarray) -> Array:
    """Products of entries of (1, z), with z a standardised row. XLA gathers faster than it concatenates."""
    z = standardise(x, columns)
    padded = jnp.concatenate([jnp.ones_like(z[:1]), z])
    return padded[left] * padded[right]


def safe_counts(counts: Array) -> Array:
    """Counts that can be divided by."""
    return jnp.where(has_weight(counts), counts, 1)


def has_weight(counts: Array) -> Array:
    """Whether sums with these counts are clear of underflow."""
    return counts > tiny(counts) ** 0.75
