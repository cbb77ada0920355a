"""What the driver asks of a model, and the pure methods that every model offers its users.

As for families, parameters have a published form and a working form. The driver's part of a model,
whose names start with an underscore, takes the working form. It is internal and may change.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count, checked_key
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.observations import Inspection
from latentmix.data.input.weights import Weighting
from latentmix.data.layout.coreset import coreset
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.tracks import ScanCosts
from latentmix.families.base import Change, Cost, Fast, Measure
from latentmix.families.custom.wrapping import wrappers_in
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.input import ModelInput
from latentmix.models.base.objective import Terms, Totals
from latentmix.models.base.probes import Probes
from latentmix.models.starts.moves import Parent
from latentmix.numerics.batching import any_lane, select
from latentmix.numerics.coordinates import Cursor
from latentmix.numerics.probability import one_hot

MOST_COMPONENTS = 2**20
_MARGIN, _MARGIN_PER_WEIGHT = 0.5, 1e-4
# A climb that creeps stops about this far from its end.
_ROUGH_MARGIN_PER_WEIGHT = 0.01
_SETTLED, _MOST_START_PASSES = 1e-8, 20
_ROWS_PER_PARAMETER, _ROWS_PER_COMPONENT = 4, 64

Assignment = Callable[[Array], Float[Array, "k rows"]]
"""From a block of some per-row array to responsibilities."""

Words = Mapping[str, tuple[str, str]]
"""From a field of the diagnostics to a finding, with a place for the columns, and advice."""


class Doubt(NamedTuple):
    """Something in the data that the user's choice of model goes against."""

    columns: Bool[np.ndarray, "columns"]
    finding: str
    """With a place for the columns."""
    advice: str


class Draw(NamedTuple):
    """What one start is made from. A model may vary its kind with the number, the most reliable first."""

    key: Array
    number: Int[Array, ""]
    parent: Parent | None


class Model(ModelInput):
    """An immutable description of a model. It holds no fitted state.

    The public methods are pure: they check shapes but not values, and work under `jit`, `vmap`
    and `grad`. `x` is (rows, columns), or 1-D for one column, with NaN in missing cells.
    """

    _has_likelihood: ClassVar[bool] = True
    _has_fast_kernel: ClassVar[bool] = True
    _is_smooth: ClassVar[bool] = True
    """Whether an EM step is a smooth function of the parameters, so that it can be extrapolated."""
    _has_components: ClassVar[bool] = True
    """If not, the latent variable is continuous, and the driver counts it as one component."""
    _is_bound: ClassVar[bool] = False
    """Whether the objective is an ELBO, with no likelihood beside it."""
    _is_posterior: ClassVar[bool] = False
    """Whether the parameters are distributions over those of another model."""
    _is_noisy: ClassVar[bool] = False
    """Whether the objective is estimated from random draws, which `_reseeded` renews."""
    _noun: ClassVar[str] = "component"
    """What messages call one of the k."""
    _revives: ClassVar[bool] = False
    """Whether `_rearrange` is part of the M-step that users call."""
    _most_starts: ClassVar[int] = 64
    """The most starts in one round of a search. At one, the default is a single run."""
    _words: ClassVar[Words] = {}
    """How a model without components words its warnings."""

    def sample(
        self, key: Array, params: Any, n: int, *, covariates: Any = None
    ) -> tuple[Float[Array, "n columns"], Array]:
        """Draw `n` rows and the latent variable of each. For a model of sequences, they are one sequence."""
        self._require_likelihood("sample")
        params, _ = self._checked_params(params, "params")
        n = checked_count(n, "n", 0, 2**31 - 1)
        return _sample(checked_key(key), self, params, n, self._checked_covariates(covariates, n, params))

    def _require_likelihood(self, member: str) -> None:
        if not self._has_likelihood:
            raise ValueError(
                f"{member} is undefined for {type(self).__name__}, which is not a probability model; "
                'use lm.Mixture(lm.Gaussian("spherical"), k).'
            )

    def _require_point_estimate(self, member: str) -> None:
        """Refuse what is undefined where the parameters are a distribution."""

    def _require_components(self, argument: str) -> None:
        if not self._has_components:
            raise ValueError(
                f"{argument} cannot be used with {self}, whose latent variable is continuous; "
                "use lm.Mixture or lm.HMM."
            )

    # Description

    @property
    @abstractmethod
    def _n_components(self) -> int: ...

    @property
    def _n_used(self) -> Any:
        """Fewer than `_n_components` if the model is padded."""
        return self._n_components

    @property
    def _used(self) -> Bool[Array, "k"]:
        return jnp.arange(self._n_components, dtype=jnp.int32) < self._n_used

    @property
    def _can_search_a_sample(self) -> bool:
        """Whether a search may explore a sample of the rows, or stretches of the sequences."""
        return True

    @property
    def _is_rough(self) -> bool:
        """Whether a climb creeps on without end, so that it must stop on the gain of many steps."""
        return False

    def _rows_needed(self, n_columns: int) -> int:
        """How many rows it takes to determine the parameters."""
        return max(
            _ROWS_PER_PARAMETER * self._cost(n_columns).parameters, _ROWS_PER_COMPONENT * self._n_components
        )

    @property
    def _is_exchangeable(self) -> bool:
        """Whether no setting tells one component from another."""
        return False

    def _padded(self, k: int) -> Self:
        """An exchangeable model in the shapes of one with k components, so that both share their programs."""
        raise TypeError(f"{type(self).__name__} has no components.")

    def _subset(self, published: Any, index: Any, counts: Float[Array, "m"]) -> tuple[Self, Any]:
        """The model and published parameters of some components, in this order, which hold these counts."""
        raise TypeError(f"{type(self).__name__} has no components.")

    @abstractmethod
    def _parameter_counts(self, params: Any, n_columns: int) -> dict[str, Any]:
        """The free parameters of each leaf of published parameters, by its path."""

    def _n_redundant(self, fixed: Fixed) -> int:
        """In how many directions the free parameters can move without changing the distribution."""
        return 0

    @abstractmethod
    def _cost(self, n_columns: int) -> Cost: ...

    def _scan_costs(self, lanes: int) -> ScanCosts | None:
        """For a model of sequences, with this many restarts at once."""
        return None

    @property
    def _has_update(self) -> bool:
        """Whether `_maximize` is an M-step. If not, only an optimizer can improve the parameters."""
        return True

    @property
    def _takes_newton_steps(self) -> bool:
        """Whether `_maximize` may overshoot, so that the loop must be ready to shorten its step."""
        return False

    @property
    def _has_users_density(self) -> bool:
        """If so, nothing is known of its support, its accuracy, or how it can collapse."""
        return bool(wrappers_in(self))

    def _n_outcomes(self, n_columns: int) -> float:
        """How many different rows there can be."""
        return float("inf")

    def _objective_scale(self, weighting: Weighting) -> Any:
        """What the objective is divided by, to be for the weights as given. A log evidence is for rows."""
        return 1 if self._is_posterior else weighting.scale

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.DENSITY] * n_columns

    def _is_overparameterized(self, n_free: Any, n_columns: int, fixed: Fixed) -> Any:
        return n_free > int(min(self._n_outcomes(n_columns) - 1, 2**31 - 1))

    # Settling

    def _inspect(self, data: Inspection, params: Any) -> Self:
        """The model with its shapes settled, from the data and any published parameters to start from."""
        return self

    @abstractmethod
    def _resolve(self, columns: Columns, rows: Data) -> Self: ...

    @abstractmethod
    def _to_working(self, params: Any) -> Any: ...

    @abstractmethod
    def _publish(self, params: Any) -> Any: ...

    def _canonical(self, published: Any) -> Any:
        """Of the parameters that give the same distribution, those that a fit from its own starts reports."""
        return published

    def _finer(self, published: Any) -> Self:
        """This very model, unless it sums over a grid that is too coarse for these known parameters."""
        return self

    def _on_grid_of(self, other: Self) -> Self:
        return self

    # Starts

    def _start_scales(self, columns: Columns) -> Float[Array, "columns"]:
        """The units in which a row counts as far from the rest."""
        return columns.spread

    def _stand_in(self, rows: Rows, columns: Columns, size: int) -> Rows:
        """The sample from which starts are drawn and coordinates scaled."""
        return coreset(rows, columns.centre, self._start_scales(columns), size, self._n_components)

    @abstractmethod
    def _neutral(self, dtype: Any) -> Any:
        """Parameters that know nothing of the components."""

    @abstractmethod
    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Any, fixed: Fixed) -> Any:
        """A start, from neutral parameters that hold the fixed values."""

    def _start_step(self, params: Any, statistics: Any, fixed: Fixed) -> Any:
        return self._maximize(params, statistics, fixed)

    def _seed(self, key: Array, base: Any, rows: Rows, fixed: Fixed) -> Any:
        """The part of a start from a partition that statistics cannot give."""
        return base

    def _from_partition(self, key: Array, base: Any, rows: Data, fixed: Fixed, settle: bool = False) -> Any:
        """With `settle`, the passes go on until nothing is left of `base`, which depends on a sample."""
        assign = partial(one_hot, k=self._n_components, dtype=rows.outline.x.dtype)

        def step(params: Any) -> Any:
            statistics = rows.total(lambda part: self._collect(params, part, assign, part.starting_labels))
            return self._start_step(params, statistics, fixed)

        passes, seeded = (
            self._cost(len(rows.outline.x)).start_passes,
            self._seed(key, base, rows.outline, fixed),
        )
        if not settle or passes == 1:
            return jax.lax.fori_loop(0, passes, lambda _, params: step(params), seeded)

        def measured_step(carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            taken, was_moving, old = carried
            new = select(was_moving, step(old), old)
            gain = sum(
                (change.shares * change.steps**2).sum() for change in self._changes_on(old, new, rows.outline)
            )
            return taken + 1, (taken + 1 < passes) | (gain > _SETTLED), new

        def turn(_: Array, carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            return jax.lax.cond(any_lane(carried[1]), measured_step, lambda carried: carried, carried)

        # A loop of set length has a reverse derivative.
        return jax.lax.fori_loop(0, _MOST_START_PASSES, turn, (jnp.int32(0), jnp.array(True), seeded))[2]

    def _remembering(self, params: Any, rows: Rows) -> Any:
        """A start with any state for each row, which a run carries if every step sees these same rows."""
        return params

    # Steps

    def _reseeded(self, key: Array) -> Self:
        return self

    @abstractmethod
    def _expect(self, params: Any, rows: Rows, fast: Fast) -> tuple[Float[Array, ""], Any]:
        """The E-step: the data's part of the objective, and additive statistics with a field `counts`."""

    def _expect_tempered(self, params: Any, rows: Rows, temperature: Array) -> tuple[Float[Array, ""], Any]:
        """The E-step under the joint density to the power 1 / temperature, with its free energy."""
        raise ValueError(f"{self} takes no temperature; only mixtures and HMMs do.")

    def _fast_error(self, params: Any) -> Float[Array, "*k"]:
        """An estimate of the error of `_expect(..., fast=True)` in a log-density, overall or by component."""
        raise TypeError(f"{type(self).__name__} has no fast kernel.")

    def _fast_constant(self, rows: Rows) -> Float[Array, ""] | float:
        """What `_expect(..., fast=True)` leaves out."""
        return 0.0

    def _penalty(self, params: Any) -> Float[Array, ""] | float:
        """The rest of the objective, such as a log prior."""
        return 0.0

    def _unranked(self, params: Any) -> Float[Array, ""] | float:
        """The part of `_penalty` that is left out when starts are compared."""
        return 0.0

    def _collect(self, params: Any, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        """Statistics under responsibilities that come from outside."""
        raise TypeError(f"{type(self).__name__} has no components.")

    @abstractmethod
    def _recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        """Statistics that were taken about `old`, as an M-step from `new` needs them."""

    def _statistics_of(self, statistics: Any, index: Any) -> Any:
        """Those of some components, in this order. A leaf without a leading axis of k is shared."""
        k = self._n_components
        return jax.tree.map(lambda leaf: leaf[index] if leaf.shape[:1] == (k,) else leaf, statistics)

    @abstractmethod
    def _maximize(self, params: Any, statistics: Any, fixed: Fixed) -> Any:
        """The M-step. It need only improve the expected objective."""

    def _rearrange(self, params: Any, counts: Float[Array, "k"], sample: Rows, fixed: Fixed) -> Any:
        """A jump that no step would make and that cannot lower the objective, as for an empty cluster."""
        return params

    @abstractmethod
    def _changes(self, old: Any, new: Any) -> list[Change]: ...

    def _changes_on(self, old: Any, new: Any, rows: Rows) -> list[Change]:
        """With the changes that only log-densities can measure: of coefficients, or a user's parameters."""
        return self._changes(old, new)

    @abstractmethod
    def _diagnose(self, params: Any, counts: Float[Array, "k"], row_weight: Float[Array, ""]) -> Diagnostics:
        """Judge the components, when a weight of `row_weight` counts as one row."""

    def _doubts(self, data: Inspection, published: Any, fixed: Fixed) -> list[Doubt]:
        """After a fit that is not traced: what only a look at the rows, on the host, can tell."""
        return []

    def _margin(self, objective: Array, row_weight: Array, total_weight: Array) -> Float[Array, ""]:
        """Optima whose objectives differ by less are equally good."""
        per_weight = _ROUGH_MARGIN_PER_WEIGHT if self._is_rough else _MARGIN_PER_WEIGHT
        return jnp.maximum(_MARGIN * row_weight, per_weight * total_weight)

    # Unconstrained coordinates

    @abstractmethod
    def _objective(self, params: Any, rows: Rows) -> Totals:
        """What `_expect` computes, without statistics and in a form that can be differentiated."""

    def _expected_gain(self, params: Any, reference: Any, rows: Rows) -> tuple[Array, Totals]:
        """Q(params) - Q(reference), with the E-step at the reference; and `_objective` there."""
        raise TypeError(f"{type(self).__name__} has no M-step by gradients.")

    def _terms(self, params: Any, rows: Rows, given: Float[Array, "k rows"] | None) -> Terms:
        """The parts of the bound at given responsibilities, or else at the posterior."""
        raise ValueError(f"elbo is not offered for {self}; its E-step is exact, so use log_prob.")

    @abstractmethod
    def _apply_step(self, params: Any, cursor: Cursor, total_weight: Float[Array, ""], fixed: Fixed) -> Any:
        """The parameters after a step from `params`. A unit step costs about `_unit` / 2k per unit weight."""

    def _extrapolated(self, params: Any, by: Any) -> Any:
        """About `params + by`, as far as an E-step can be taken there. An M-step always follows."""
        raise TypeError(f"{type(self).__name__} cannot be extrapolated.")

    def _probes(self, params: Any, fixed: Fixed) -> list[Probes]:
        """Leaps that are worth trying before a climb is taken for finished."""
        return []

    def _unit(self, params: Any) -> Float[Array, ""] | float:
        """What counts as one nat of the objective."""
        return 1.0

    def _check_smooth(self, method: str) -> None:
        """Refuse settings under which gradients do not lead to an optimum."""
        if method == "GeneralizedEM" and not self._has_components:
            raise ValueError(
                f"{self} has its own M-step and no other; use lm.EM() or lm.Gradient(optimizer)."
            )

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        """A start that keeps to the constraints, and clear of floors, where its gradient would be zero."""
        return params

    def _calibrated(self, params: Any, sample: Rows) -> Any:
        """The same parameters, with those scales of their coordinates that only the rows can give."""
        return params

    # Inference

    def _for_new_data(self, published: Any, statistics: Any, fixed: Fixed) -> Any:
        """The parameters with which a fit meets new data, given the statistics of what it has seen."""
        return published

    def _expect_new(self, published: Any, statistics: Any, fixed: Fixed, rows: Rows) -> tuple[Array, Any]:
        """The E-step of an update. Its statistics are about `published`, and add to the earlier ones."""
        return self._expect(self._to_working(published), rows._replace(is_part=True), False)

    def _sample(
        self, key: Array, params: Any, firsts: Bool[Array, "n"], covariates: Array | None
    ) -> tuple[Array, Array]:
        """`firsts` marks the rows at which a sequence starts."""
        raise TypeError(f"{type(self).__name__} cannot draw samples.")


@partial(jax.jit, static_argnums=3)
def _sample(key: Array, model: Model, params: Any, n: int, covariates: Any) -> tuple[Array, Array]:
    return model._sample(key, model._to_working(params), jnp.arange(n) == 0, covariates)
