"""Make the few methods of a user's family into all that a model asks of one."""

from typing import Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.custom.family import Family
from latentmix.families.custom.parameters import check_shapes, step_units
from latentmix.families.custom.statistics import Counts, Faults, Sums, as_floats
from latentmix.families.custom.subclassing import UserClass
from latentmix.families.custom.wrapping import Wrapper
from latentmix.families.health.degeneracy import Health
from latentmix.families.priors import Beta, Dirichlet, Gamma
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.probability import has_weight
from latentmix.numerics.pytree import resolved, same_structure
from latentmix.parameters.fixed import Fixed, path_text

_PROBE_ROWS = 32
# Guesses at what `log_prob` needs for one cell under one component.
_OPERATIONS, _TEMPORARIES = 64, 8


class _Working(NamedTuple):
    values: Any
    units: Any
    """For each value, the scale of its coordinates. It is zero until they have been calibrated."""
    signatures: Float[Array, "#k probe_rows"]
    """Log-densities of a few rows, by which identical components are known."""


@final
class CustomFamily(Wrapper, Emission):
    definition: Family
    _n_columns: int | None = resolved(is_static=True)
    _n_covariates: int | None = resolved(is_static=True)
    _k: int | None = resolved(is_static=True)
    _shared: tuple[str, ...] | None = resolved(is_static=True)
    """The paths of the parameters that all components share, where that is known."""
    _columns: Columns = resolved()
    _first_values: Any = resolved()
    """What the user's `init` gives for components that all hold the same rows."""
    _faults: Faults | None = resolved()

    _em_methods: ClassVar[tuple[str, str]] = "statistics", "update"

    def _covariate_width(self, params: Any) -> int | None:
        return self._n_covariates

    def _width(self, params: Any) -> int:
        assert self._n_columns is not None
        return self._n_columns

    @property
    def _parameters(self) -> Any:
        return self._matched

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(_TEMPORARIES * k * n_columns, _OPERATIONS * k * n_columns, start_passes=1)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        n_covariates = data.given.covariates.shape[1] if self._uses_covariates else 0
        return self._replace(_n_columns=len(data.columns), _n_covariates=n_covariates)

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        frozen, outline = jax.lax.stop_gradient((self, rows.outline._replace(tracks=None)))
        few = outline.take(representatives(outline.weights, _PROBE_ROWS))
        values = self._init(jax.random.key(0), few, jnp.ones((k, _PROBE_ROWS), few.x.dtype))
        shape = jax.eval_shape(self._log_prob, values, few).shape
        if shape[0] != k:
            raise ValueError(f"{self._name}.log_prob must give shape (rows, {k}), not (rows, {shape[0]}).")

        def statistics(values: Any, part: Rows) -> Any:
            return frozen._statistics(values, part, jnp.tile(part.weights, (k, 1)))

        return self._replace(
            _columns=columns,
            _first_values=values,
            _k=k,
            _shared=self._shared if self._k else frozen._shared_paths(values, few, k),
            _faults=frozen._faults_on(few, statistics, jax.lax.stop_gradient(values)),
        )

    def _shared_paths(self, values: Any, rows: Rows, k: int) -> tuple[str, ...] | None:
        """Those whose shapes stay the same for one more component. A shape alone may equal k by chance."""
        resp = jnp.ones((k + 1, _PROBE_ROWS), rows.x.dtype)
        try:
            more = jax.eval_shape(self._init, jax.random.key(0), rows, resp)
        except Exception:
            # The user's class is written for one k.
            return None
        pairs = zip(jax.tree.leaves_with_path(values), jax.tree.leaves(more), strict=False)
        shared = tuple(path_text(path) for (path, own), other in pairs if own.shape == other.shape)
        return shared if same_structure(values, more) and len(shared) < len(jax.tree.leaves(more)) else None

    def _to_working(self, params: Any) -> _Working:
        signatures: Any = None
        if self._k is not None:
            signatures = jnp.zeros((self._k, _PROBE_ROWS), self._columns.centre.dtype)
            check_shapes(params, self._first_values, f"the parameters of {self._name} must have")
        return _Working(params, jax.tree.map(jnp.zeros_like, params), signatures)

    def _publish(self, params: _Working) -> Any:
        return params.values

    def _neutral_params(self, k: int) -> _Working:
        return self._to_working(self._first_values)

    def _start_coordinates(self, rows: Rows) -> Array:
        return (rows.x - self._columns.centre[:, None]) / self._columns.spread[:, None]

    def _seed(self, key: Array, params: _Working, rows: Rows, resp: Array, fixed: Fixed) -> _Working:
        return params._replace(values=fixed.restore(params.values, self._init(key, rows, resp)))

    def _start(self, params: _Working, statistics: Any, fixed: Fixed, active: Active) -> _Working:
        """A run starts from what `init` gave, so that the trace shows if the first M-step lowers it."""
        return params

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        def evaluate(block: Rows) -> Evaluation:
            def sums(resp: Array) -> Counts | Sums:
                if self._faults is None:
                    return Counts(resp.sum(1))
                return self._faults.nan_unless_additive(
                    Sums(resp.sum(1), self._statistics(params.values, block, resp))
                )

            return Evaluation(self._log_prob(params.values, block), sums)

        size = sum(value.size for value in jax.tree.leaves(params.values))
        return Kernel(evaluate, _TEMPORARIES * max(size, 1), 0)

    def _update(self, params: _Working, statistics: Sums, fixed: Fixed, active: Active) -> _Working:
        if self._is_wholly_fixed(params.values, fixed):
            return params
        # The user's M-step may divide by the zero weight of an empty component, which keeps its parameters.
        has_empty = (~has_weight(statistics.counts)).any() & jnp.isfinite(statistics.counts).all()
        values = jax.tree.map(
            lambda new, old: jnp.where(has_empty & ~jnp.isfinite(new), old, new),
            self._m_step(params.values, statistics.own),
            params.values,
        )
        return params._replace(values=values)

    def _log_prior(self, params: _Working, active: Active) -> Array:
        return jnp.sum(
            jnp.asarray(self.definition.log_prior(params.values), jax.tree.leaves(params.values)[0].dtype)
        )

    def _changes(self, old: _Working, new: _Working, shares: Array) -> list[Change]:
        """Only rows can tell how much a change matters."""
        return []

    def _extrapolated(self, params: _Working, by: _Working) -> _Working:
        return params._replace(values=self._described(params.values).extrapolated(by.values))

    def _apply_step(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        values = self._moved(params.values, params.units, steps.cursor, fixed)
        return params._replace(values=values)

    def _interior_start(self, params: _Working, fixed: Fixed) -> _Working:
        return params._replace(values=self._described(params.values).inside(fixed))

    def _calibrated(self, params: _Working, rows: Rows, resp: Array) -> _Working:
        frozen, values = at_origin((self, params.values))
        floats_per_row = self._kernel(params, False, 0).per_lane
        units = step_units(
            self._described(values), frozen._log_prob, rows, resp, params.units, floats_per_row
        )
        signatures = frozen._log_prob(values, rows.take(representatives(rows.weights, _PROBE_ROWS)))
        return _Working(params.values, units, signatures)

    def _health(self, params: _Working, rows: Array) -> Health:
        def divergence(hosts: Array) -> Array:
            own, others = params.signatures, params.signatures[hosts]
            return jnp.minimum(jnp.where(own == others, 0, own - others) ** 2, 1e6).mean(1)

        return Health.of_bounded(divergence, len(rows), self._columns)

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        rows = jnp.asarray(self.definition.sample(key, params.values, labels, **self._keywords(covariates)))
        return (rows[:, None] if rows.ndim == 1 else rows).astype(jax.tree.leaves(params.values)[0].dtype)

    def _draw_missing(self, key: Array, params: _Working, block: Rows, labels: Array) -> Array:
        if self.definition.takes_missing and len(block.x) > 1:
            raise ValueError(
                f"{self._name} does not say how its columns depend on one another, so its missing cells "
                "cannot be drawn; if they are independent, give each a part of its own in lm.Product."
            )
        return super()._draw_missing(key, params, block, labels)

    def _fill(self, params: _Working, block: Rows, resp: Array) -> Array:
        if not self.definition.takes_missing:
            return block.x
        return jnp.asarray(self._call("impute", params.values, block, resp.T), block.x.dtype).T

    def _init(self, key: Array, rows: Rows, resp: Array) -> Any:
        values = self._call("init", key, rows, resp.T)
        return self._described(values, f"{self._name}.init(...)").arrays(rows.x.dtype)

    def _statistics(self, values: Any, block: Rows, resp: Array) -> Any:
        return as_floats(self._call("statistics", values, block, resp.T), block.x.dtype)

    def _log_prob(self, values: Any, block: Rows) -> Float[Array, "k rows"]:
        log_prob = jnp.asarray(self._call("log_prob", values, block), block.x.dtype)
        if log_prob.ndim != 2 or len(log_prob) != len(block.weights):
            raise ValueError(
                f"{self._name}.log_prob must give shape (rows, k), but gave {log_prob.shape} for "
                f"{len(block.weights)} row(s); sum it over the columns."
            )
        return log_prob.T


def adapted(family: Any) -> Any:
    """A user's family or a mixture in its adapter, and anything else as it is."""
    if isinstance(family, Beta | Dirichlet | Gamma):
        name = type(family).__name__
        raise TypeError(
            f"lm.{name}() is a prior, not a family; for rows of that distribution use lm.{name}Family()."
        )
    if hasattr(type(family), "_as_family"):
        return family._as_family()
    return CustomFamily(family) if isinstance(family, Family) and isinstance(family, UserClass) else family


def checked_family(family: Any) -> Emission:
    family = adapted(family)
    if not isinstance(family, Emission):
        raise TypeError(f'family must be a family such as lm.Gaussian("full"), not {family!r:.60}.')
    return family


# The library's families count as instances of the public base.
Family.register(Emission)  # type: ignore[type-abstract]
