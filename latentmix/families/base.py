"""What a model asks of a family.

A family has two forms of parameters. The *published* form is what users see. The *working* form is
whatever keeps a fit accurate and cheap, such as Cholesky factors for covariances. Methods take the
working form unless they say otherwise, and all are batched over the k components. They are internal, as
their underscores say.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, Names
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.custom.subclassing import refuse_ignored_overrides
from latentmix.families.health.degeneracy import Health
from latentmix.families.profiles import DensityOnly, Profile
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Steps, grown
from latentmix.numerics.devices.tensor_cores import tensor_einsum
from latentmix.numerics.linalg import Einsum, einsum
from latentmix.numerics.pytree import Record, static
from latentmix.parameters.fixed import Fixed

Active = Bool[Array, "k"]
"""Which components take part in a fit. The others get no weight from a prior."""

_Result = TypeVar("_Result")


class UndefinedMoments(ValueError):
    """A family has no mean and covariance to give."""


class Measure(Enum):
    """What a likelihood gives for a column. Scores compare only where it is the same."""

    DENSITY = "a density"
    SPHERE = "a density on the sphere"
    CIRCLE = "a density on the circle"
    SIMPLEX = "a density of shares"
    MATRICES = "a density of matrices"
    HURDLE = "a probability at zero and a density above it"
    PROBABILITY = "a probability"
    GIVEN_TOTAL = "a probability given the row's total"
    UNKNOWN = "whatever a user's family gives"


class Evaluation(NamedTuple):
    """A block under every component. Its two parts share their intermediate arrays."""

    log_prob: Float[Array, "k rows"]
    sums: Callable[[Float[Array, "k rows"]], Any]
    """Additive sums of the block, given responsibilities that already carry the row weights."""


class Kernel(NamedTuple, Generic[_Result]):
    """One way to pass over the data at given parameters."""

    evaluate: Callable[[Rows], _Result]
    per_lane: int
    shared: int
    """Temporaries per row, as in `Rows.sum`."""
    statistics: Callable[[Any], Any] = lambda sums: sums
    """From the total of `sums` to what `_update` takes: additive, with a field `counts`."""


class FastWith(Record):
    """Asks for the fast kernel, with options. A family that has no use for them treats it as `True`."""

    exceptions: Bool[Array, "k"] | None = None
    """The components that need the exact kernel, for a family whose `_fast_error` is for each component."""
    tensor_cores: bool = static(default=False)
    """For a family that has `_tensor_core_terms`."""


Fast = bool | FastWith


def fast_einsum(fast: Fast) -> Einsum:
    """For the products of a fast kernel with the rows."""
    return tensor_einsum if isinstance(fast, FastWith) and fast.tensor_cores else einsum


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
    start_passes: int = 2
    """Passes that turn a partition into a start: one finds the components, the next is exact."""
    held: int = 0
    """Numbers for each row that a pass holds all at once, as a model of sequences must."""


class Doubt(NamedTuple):
    """Something in the data that the user's choice of model goes against."""

    columns: Bool[np.ndarray, "columns"]
    finding: str
    """With a place for the columns."""
    advice: str


class Separation(NamedTuple):
    """Covariates that predict an outcome perfectly, so that their coefficients have no finite estimate."""

    outcome: str
    positions: tuple[int, ...]
    """In the table of covariates."""


class Emission(Record, ABC):
    """The distribution of a row given its component."""

    _is_posterior: ClassVar[bool] = False
    """Whether its parameters are a distribution over those of another: see `conjugate/base.py`."""
    _excludes_zero: ClassVar[bool] = False
    """Whether its values are positive, so that `ZeroInflated` makes a hurdle of it."""

    def __init_subclass__(cls, **options: Any) -> None:
        methods = "init", "log_prob", "constraints", "log_prior", "sample", "impute"
        refuse_ignored_overrides(cls, methods, "lm.Family")
        super().__init_subclass__(**options)

    # Description

    @property
    @abstractmethod
    def _parameters(self) -> Any:
        """The description of the published parameters: see `parameters/description.py`."""

    @abstractmethod
    def _cost(self, k: int, n_columns: int) -> Cost: ...

    @property
    def _has_update(self) -> bool:
        """Whether `_update` is an M-step. If not, only an optimizer can improve the parameters."""
        return True

    @property
    def _takes_newton_steps(self) -> bool:
        """Whether `_update` may overshoot, so that the loop must be ready to shorten its step."""
        return False

    @property
    def _is_rough(self) -> bool:
        """Whether a climb creeps on without end, as that of a neural network does."""
        return False

    def _n_outcomes(self, n_columns: int) -> float:
        """How many different rows there can be."""
        return float("inf")

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.DENSITY] * n_columns

    # Input

    def _for_components(self, k: int) -> Self:
        """The family as a model with k components holds it."""
        return self

    @property
    def _uses_covariates(self) -> bool:
        return False

    def _covariate_width(self, params: Any) -> int | None:
        """How many covariates published parameters are for, if they show it."""
        return 0

    @property
    def _column_names(self) -> Names:
        """The columns that the family asks of a data frame, if it names any."""
        return None

    def _takes(self, n_columns: int) -> list[CellKind]:
        """What each column of a data frame may hold."""
        return [CellKind.NUMBERS] * n_columns

    @property
    def _takes_sparse(self) -> bool:
        """Whether its kernel and starts take a `Sparse`. Its rules must then treat all columns alike."""
        return False

    @property
    def _takes_categories(self) -> bool:
        return self._takes(1) != [CellKind.NUMBERS]

    def _violations(self, x: Any) -> list[Violation]:
        """The cells of a (columns, rows) array, of NumPy or JAX, that lie outside the support."""
        return []

    def _inspect(self, data: Inspection, params: Any) -> Self:
        """The family with its shapes settled, from the data and any published parameters to start from."""
        return self

    @abstractmethod
    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        """The family with the scales of the data and default priors. Scoring works without.

        For an exchangeable family of the library's with an `_update`, `k` may be traced.
        """

    # Forms

    def _to_working(self, params: Any) -> Any:
        return params

    def _publish(self, params: Any) -> Any:
        return params

    def _width(self, params: Any) -> int:
        return jax.tree.leaves(params)[0].shape[1]

    @property
    def _is_exchangeable(self) -> bool:
        """Whether no setting tells one component from another."""
        return True

    @property
    def _has_prior_locations(self) -> bool:
        """Whether a prior says where each component lies. The neutral parameters then lie there."""
        return False

    def _of_components(self, index: Int[Array, "m"]) -> Self:
        """The family with the settings of some of its components."""
        return self

    def _kinds_of_components(self, k: int) -> Int[np.ndarray, "k"]:
        """Only components of one kind can change places."""
        return np.zeros(k, int)

    def _generic(self) -> Self:
        """For EM: the family with its variant as data, so that variants share programs."""
        return self

    def _resolved_like(self, generic: Self) -> Self:
        """This family, with all that a fit has resolved in its generic form."""
        return generic

    def _params_from_generic(self, published: Any) -> Any:
        """Parameters of the generic form, with any leading axes, in this family's shapes."""
        return published

    # Starts

    @abstractmethod
    def _neutral_params(self, k: int) -> Any:
        """Parameters that know nothing of the components, about which to take first statistics."""

    @abstractmethod
    def _start_coordinates(self, rows: Rows) -> Float[Array, "coordinates rows"]:
        """Rows in coordinates where Euclidean distance suits the family, with NaN where unknown."""

    def _flat_components(self, k: int) -> Bool[np.ndarray, "k"]:
        """Those that have no location, and so start from the rows that lie far from the others'."""
        return np.zeros(k, bool)

    @property
    def _needs_seed(self) -> bool:
        """Whether a start needs more than the statistics of a partition."""
        return not self._has_update

    def _seed(self, key: Array, params: Any, rows: Rows, resp: Float[Array, "k rows"], fixed: Fixed) -> Any:
        """If it `_needs_seed`: parameters for a partition, from the rows themselves."""
        return params

    def _start(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        """The M-step for a partition, which may keep away from boundaries that EM is slow to leave."""
        return self._update(params, statistics, fixed, active)

    # Steps

    @abstractmethod
    def _kernel(self, params: Any, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        """A kernel for rows with at most `gaps` missing cells.

        An exact one is accurate at any parameters. A fast one may be two matrix products, accurate
        where `_fast_error` is small, and leaves `_fast_omitted` out of its log-densities.
        """

    def _fast_error(self, params: Any) -> Float[Array, "*k"]:
        """An estimate of the fast kernel's error in a log-density: zero, if the exact one serves for both.

        It is one number, or one for each component if the kernel heeds `FastWith.exceptions`.
        """
        return jnp.zeros((), jax.tree.leaves(params)[0].dtype)

    def _tensor_core_terms(self, params: Any) -> int:
        """How many products the fast kernel adds for a log-density, or zero if it keeps off tensor cores."""
        return 0

    def _fast_omitted(self, block: Rows) -> Float[Array, "rows"]:
        """The terms of a log-density that depend on no parameter, and are costly to repeat."""
        return jnp.zeros_like(block.weights)

    @abstractmethod
    def _update(self, params: Any, statistics: Any, fixed: Fixed, active: Active) -> Any:
        """The M-step. A component with no weight keeps its parameters."""

    def _recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        """Statistics that were taken about `old`, as `_update` needs them at `new`. Tallies stay."""
        return statistics

    def _log_prior(self, params: Any, active: Active) -> Float[Array, ""] | float:
        return 0.0

    def _unranked(self, params: Any, active: Active) -> Float[Array, ""] | float:
        """The part of `_log_prior` that is left out when starts are compared."""
        return 0.0

    @abstractmethod
    def _changes(self, old: Any, new: Any, shares: Float[Array, "k"]) -> list[Change]: ...

    @abstractmethod
    def _health(self, params: Any, rows: Float[Array, "k"]) -> Health:
        """What is needed to judge components that hold these effective numbers of rows."""

    # Unconstrained coordinates

    @abstractmethod
    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any:
        """The parameters after a step from `params`. Only the free ones have coordinates."""

    def _extrapolated(self, params: Any, by: Any) -> Any:
        """About `params + by`, as far as an E-step can be taken there. By default all leaves are positive.

        An M-step always follows, so the result need not keep to constraints, nor sum to one.
        """
        return jax.tree.map(grown, params, by)

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        """A start that keeps to the constraints, and clear of floors, where its gradient would be zero."""
        return params

    def _calibrated(self, params: Any, rows: Rows, resp: Float[Array, "k rows"]) -> Any:
        """For a user's family: the same parameters, with coordinates scaled to these rows."""
        return params

    # Inference

    @abstractmethod
    def _sample(
        self, key: Array, params: Any, labels: Int[Array, "n"], covariates: Float[Array, "n p"] | None
    ) -> Float[Array, "n columns"]: ...

    @abstractmethod
    def _fill(self, params: Any, block: Rows, resp: Float[Array, "k rows"]) -> Float[Array, "columns rows"]:
        """The best guess of each missing cell. What it gives for an observed cell is not used."""

    def _draw_missing(
        self, key: Array, params: Any, block: Rows, labels: Int[Array, "rows"]
    ) -> Float[Array, "columns rows"]:
        """A draw of each missing cell given its row's component, and the observed cells if they matter."""
        return self._sample(key, params, labels, None if block.covariates is None else block.covariates.T).T

    def _doubts(
        self, published: Any, counts: Float[np.ndarray, "k"], fixed: Fixed, n_columns: int
    ) -> list[Doubt]:
        """What to warn of in fitted parameters, given each component's number of rows."""
        return []

    def _separations(self, published: Any, statistics: Any) -> list[Separation]:
        """After a fit, in NumPy."""
        return []

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        """For plots and summaries, from published parameters in NumPy."""
        if n_columns > 1 or self._uses_covariates:
            return [Profile("unknown")]
        return [Profile("unknown", marginal=lambda _: DensityOnly(partial(_densities, self, published)))]

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple["Emission", Any]:
        """The family and published parameters of the `kept` columns, which are missing in `row`."""
        return _conditioned(self, published, row, np.array(kept, np.int32))

    def _condition(self, params: Any, row: Rows, kept: Int[Array, "m"]) -> tuple["Emission", Any]:
        """The same from working parameters. The columns are traced, so any m of them share a program."""
        raise ValueError(f"{self} cannot be conditioned on some of its columns; give all or none.")

    def _moments(self, params: Any) -> tuple[Float[Array, "k d"], Float[Array, "k d d"]]:
        """Each component's mean and covariance."""
        raise UndefinedMoments(
            f"moments are undefined for {self}; take them from a sample, or of other columns."
        )


def _densities(family: Emission, published: Any, values: np.ndarray) -> Float[np.ndarray, "n k"]:
    """Of a family of one column. Outside its support it may give NaN, which counts as zero."""
    given = family, published, np.asarray(values, float).reshape(1, -1)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return np.nan_to_num(np.exp(np.asarray(_log_densities(*given)))).T


@compiled()
def _log_densities(family: Emission, published: Any, x: Array) -> Float[Array, "k n"]:
    return family._kernel(family._to_working(published), False, 0).evaluate(Rows.unweighted(x)).log_prob


@compiled(is_brief=True)
def _conditioned(family: Emission, published: Any, row: Rows, kept: Array) -> tuple[Emission, Any]:
    return family._condition(family._to_working(published), row, kept)


def mixed_guesses(
    family: Emission, guesses: Float[Array, "m d rows"], shares: Float[Array, "m rows"]
) -> Array:
    """The mean of several guesses of missing cells, or for a category or an angle the likeliest guess."""
    kinds = zip(family._takes(guesses.shape[1]), family._measures(guesses.shape[1]), strict=True)
    has_mean = np.array(
        [kind is CellKind.NUMBERS and own not in (Measure.CIRCLE, Measure.SPHERE) for kind, own in kinds]
    )
    likeliest = jnp.take_along_axis(guesses, shares.argmax(0)[None, None], 0)[0]
    return jnp.where(
        has_mean[:, None], jnp.where(shares[:, None] > 0, shares[:, None] * guesses, 0).sum(0), likeliest
    )
