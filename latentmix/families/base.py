"""What a model asks of a family.

A family has two forms of parameters. The *published* form is what users see. The *working* form is
whatever keeps a fit accurate and cheap, such as Cholesky factors for covariances. Methods take the
working form unless they say otherwise, and all are batched over the k components.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.rows import Rows
from latentmix.numerics.linalg import einsum
from latentmix.numerics.pytree import Record


class Evaluation(NamedTuple):
    """A block under every component. Its two parts share their intermediate arrays."""

    log_prob: Float[Array, "k rows"]
    sums: Callable[[Float[Array, "k rows"]], Any]
    """Additive sums of the block, given responsibilities that already carry the row weights."""


class Kernel(NamedTuple):
    """One way to pass over the data at given parameters."""

    evaluate: Callable[[Rows], Evaluation]
    statistics: Callable[[Any], Any]
    """From the total of `sums` to what `update` takes. The result has a field `counts`."""
    per_lane: int
    shared: int
    """Temporaries per row, as in `Rows.sum`."""


def two_products(natural: Float[Array, "k t"], features: Float[Array, "t rows"]) -> Evaluation:
    """An exponential family. The features do not depend on the parameters, so restarts share them."""
    return Evaluation(
        einsum("kt,tn->kn", natural, features), lambda resp: einsum("kn,tn->kt", resp, features)
    )


class Change(NamedTuple):
    """How far some parameters moved in a step, in units that do not depend on the data's.

    Half the sum of `shares * steps**2` is the step's gain in expected log-likelihood per unit
    weight, to second order.
    """

    steps: Array
    shares: Array


class Cost(NamedTuple):
    """Rough sizes of one start, from which a fit plans its batches."""

    parameters: int
    """How many numbers the parameters take."""
    operations: int
    """Arithmetic per row and pass."""
    update: int = 0
    """The time of an M-step, in the same units, where it can rival a pass."""


class Degeneracy(NamedTuple):
    """What is wrong with each component. The fit's `Diagnostics` explains the fields."""

    small: Bool[Array, "k"]
    collapsed: Bool[Array, "k"]
    spurious: Bool[Array, "k"]
    duplicate: Bool[Array, "k"]
    collapsed_columns: Bool[Array, "k columns"]
    constant_columns: Bool[Array, "columns"]
    imprecise_columns: Bool[Array, "columns"]


class Family(Record, ABC):
    """The distribution of a row given its component."""

    @abstractmethod
    def n_parameters(self, k: int, n_columns: int) -> int: ...

    @abstractmethod
    def cost(self, k: int, n_columns: int) -> Cost: ...

    @abstractmethod
    def as_params(self, params: Any, k: int, path: str) -> tuple[Any, int]:
        """Published parameters as arrays of the right shapes, and their number of columns."""

    @abstractmethod
    def check_values(self, params: Any, path: str) -> None:
        """Refuse published parameters outside their domain, where their values are known."""

    @abstractmethod
    def resolve(self, columns: Columns) -> Self:
        """The family with what it needs to know of the data. Scoring and sampling work without."""

    @abstractmethod
    def to_working(self, params: Any) -> Any: ...

    @abstractmethod
    def publish(self, params: Any) -> Any: ...

    @abstractmethod
    def neutral(self, k: int) -> Any:
        """Parameters that know nothing of the components, about which to take first statistics."""

    @abstractmethod
    def start_coordinates(self, x: Float[Array, "columns rows"]) -> Float[Array, "columns rows"]:
        """Rows in coordinates where Euclidean distance suits the family, for drawing partitions."""

    @abstractmethod
    def exact_kernel(self, params: Any) -> Kernel:
        """A kernel that is accurate at any parameters."""

    @abstractmethod
    def fast_kernel(self, params: Any) -> Kernel:
        """A kernel of two matrix products, which is accurate where `fast_error` is small."""

    @abstractmethod
    def fast_error(self, params: Any) -> Float[Array, ""]:
        """An estimate of the fast kernel's error in a log-density."""

    @abstractmethod
    def update(self, params: Any, statistics: Any) -> Any:
        """The M-step. A component with no weight keeps its parameters."""

    @abstractmethod
    def changes(self, old: Any, new: Any, shares: Float[Array, "k"]) -> list[Change]: ...

    @abstractmethod
    def degeneracy(self, params: Any, rows: Float[Array, "k"]) -> Degeneracy:
        """Judge components that hold these effective numbers of rows."""

    @abstractmethod
    def sample(self, key: Array, params: Any, labels: Int[Array, "n"]) -> Float[Array, "n columns"]: ...
