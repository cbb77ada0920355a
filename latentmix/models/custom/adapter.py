"""Make the few methods of a user's model into all that the driver asks of one."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.data.layout.table import in_bucket
from latentmix.families.base import Change, Cost, Fast
from latentmix.families.custom.parameters import check_shapes, step_units
from latentmix.families.custom.statistics import Counts, Faults, Sums, as_floats
from latentmix.families.custom.subclassing import UserClass, defines
from latentmix.families.custom.wrapping import Wrapper
from latentmix.models.base import objective
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    EMStep,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    Unsupported,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.independent import gradients_of
from latentmix.models.base.input import checked_rows, with_given_cells, with_headers
from latentmix.models.base.model import NO_M_STEP, Model
from latentmix.models.custom import model as public
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Cursor, at_origin
from latentmix.numerics.pytree import resolved
from latentmix.parameters.fixed import Fixed

_PROBE_ROWS = 256
# Guesses at what the user's methods need for each row and parameter, and at the parameters for each column.
_OPERATIONS, _TEMPORARIES, _PARAMETERS = 64, 8, 8
# The stopping rule needs a step's gain in the expected complete log-likelihood, which a user's model does
# not give. Where EM is slow, that can be this many times what the change in the log-densities suggests.
_FLATNESS = 100


class _Working(NamedTuple):
    values: Any
    units: Any
    """For each value, the scale of its coordinates. It is zero until they have been calibrated."""


@final
class CustomModel(Wrapper, Model):
    definition: public.Model
    _n_columns: int | None = resolved(is_static=True)
    _covariate_count: int | None = resolved(is_static=True)
    _columns: Columns = resolved()
    _zeros: Any = resolved()
    """In the shapes of the parameters."""
    _faults: Faults | None = resolved()

    _em_methods: ClassVar[tuple[str, str]] = "e_step", "m_step"

    def __post_init__(self) -> None:
        if not self._has_update and not defines(self.definition, "log_prob"):
            raise TypeError(f"{self._name} cannot be fitted; give it e_step and m_step, or log_prob.")

    def log_prob(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        return self._per_row("log_prob", params, x, covariates)

    def posterior(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Any:
        return self._per_row("posterior", params, x, covariates)

    def predict(self, params: Any, x: ArrayLike, *, covariates: Any = None) -> Any:
        return self._per_row("predict", params, x, covariates)

    def impute(
        self, params: Any, x: ArrayLike, *, covariates: Any = None, key: Array | None = None
    ) -> Float[Array, "rows columns"]:
        if key is not None:
            raise ValueError(f"{self._name} gives only the best guess of a missing cell; leave key out.")
        return with_given_cells(self, x, self._per_row("impute", params, x, covariates))

    def _per_row(self, method: str, params: Any, x: ArrayLike, covariates: Any) -> Any:
        params, matrix, covariates = checked_rows(self, params, x, covariates)
        return in_bucket(partial(_in_blocks, method, with_headers(self, None), params), matrix, covariates)

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec(
            self._violations,
            self._takes,
            takes_categories=True,
            measures=self._measures,
            uses_covariates=self._uses_covariates,
            n_covariates=lambda published: self._covariate_count,
        )

    @property
    def _parameters(self) -> ParameterSpec:
        return ParameterSpec(self._matched)

    @property
    def _objective(self) -> Objective:
        return Objective(self._penalty)

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose)

    @property
    def _density(self) -> Density:
        return Density(self._sample)

    @property
    def _em(self) -> EMStep | Unsupported:
        return (
            EMStep(self._maximize, self._changes, extrapolated=self._extrapolated)
            if self._has_update
            else NO_M_STEP
        )

    @property
    def _gradients(self) -> Gradients:
        return gradients_of(
            self._joint, self._apply_step, interior_start=self._interior_start, calibrated=self._calibrated
        )

    @property
    def _components(self) -> Unsupported:
        return Unsupported(f"cannot be used with {self}, as only lm.Mixture and lm.HMM take it.")

    def _cost(self, n_columns: int) -> Cost:
        return Cost(_PARAMETERS * n_columns, _OPERATIONS * _PARAMETERS * n_columns)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        count = data.given.covariates.shape[1] if self._uses_covariates else 0
        return self._replace(_n_columns=len(data.columns), _covariate_count=count)

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        frozen, outline = jax.lax.stop_gradient((self, rows.outline))
        few = outline.take(representatives(outline.weights, _PROBE_ROWS))
        values = frozen._init(jax.random.key(0), few._replace(weights=jnp.ones_like(few.weights)))
        faults = frozen._faults_on(few, frozen._e_step, values, lambda result: result[1])
        return self._replace(_columns=columns, _zeros=jax.tree.map(jnp.zeros_like, values), _faults=faults)

    def _to_working(self, params: Any) -> _Working:
        if self._zeros is not None:
            check_shapes(params, self._zeros, f"the parameters of {self._name} must have")
        return _Working(params, jax.tree.map(jnp.zeros_like, params))

    def _publish(self, params: _Working) -> Any:
        return params.values

    def _neutral(self, dtype: Any) -> _Working:
        return self._to_working(self._zeros)

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: _Working, fixed: Fixed) -> _Working:
        return self._to_working(fixed.restore(base.values, self._init(draw.key, sample)))

    def _expect(self, params: _Working, rows: Rows, fast: Fast) -> tuple[Array, Counts | Sums]:
        if self._faults is None:
            total, counts = objective.totals(self._joint(params), rows)
            return total, Counts(counts)

        def on_block(block: Rows) -> tuple[Array, Sums]:
            total, statistics = self._e_step(params.values, block)
            return total, Sums(block.weights.sum(keepdims=True), statistics)

        return self._faults.nan_unless_additive(
            rows.sum(on_block, per_lane=_floats_per_row(params.values, rows))
        )

    def _penalty(self, params: _Working) -> Array:
        dtype = jax.tree.leaves(params.values)[0].dtype
        return jnp.sum(jnp.asarray(self.definition.log_prior(params.values), dtype))

    def _maximize(self, params: _Working, statistics: Sums, fixed: Fixed) -> _Working:
        if self._is_wholly_fixed(params.values, fixed):
            return params
        return params._replace(values=self._m_step(params.values, statistics.own))

    def _changes(self, old: _Working, new: _Working, rows: Rows) -> list[Change]:
        change = objective.change(self._joint(old), self._joint(new), rows)
        return [change._replace(shares=_FLATNESS * change.shares)]

    def _diagnose(self, params: _Working, counts: Array, row_weight: Array) -> Diagnostics:
        nowhere = jnp.zeros_like(self._columns.constant)
        return Diagnostics._without_components(counts, nowhere, nowhere, nowhere)

    def _extrapolated(self, params: _Working, by: _Working) -> _Working:
        return params._replace(values=self._described(params.values).extrapolated(by.values))

    def _apply_step(self, params: _Working, cursor: Cursor, total_weight: Array, fixed: Fixed) -> _Working:
        return params._replace(values=self._moved(params.values, params.units, cursor, fixed))

    def _interior_start(self, params: _Working, fixed: Fixed) -> _Working:
        return params._replace(values=self._described(params.values).inside(fixed))

    def _calibrated(self, params: _Working, sample: Rows) -> _Working:
        frozen, values = at_origin((self, params.values))
        resp, floats_per_row = jnp.ones_like(sample.weights)[None], _floats_per_row(values, sample)
        units = step_units(
            self._described(values), frozen._scores, sample, resp, params.units, floats_per_row
        )
        return params._replace(units=units)

    def _sample(self, key: Array, params: _Working, firsts: Array, covariates: Array | None) -> Any:
        drawn = self.definition.sample(key, params.values, len(firsts), **self._keywords(covariates))
        if not isinstance(drawn, tuple) or len(drawn) != 2 or jnp.shape(drawn[0])[:1] != firsts.shape:
            raise ValueError(
                f"{self._name}.sample must give a pair: n rows, and their latent variables or None."
            )
        rows = jnp.asarray(drawn[0], jax.tree.leaves(params.values)[0].dtype)
        return rows.reshape(len(firsts), -1), drawn[1]

    def _joint(self, params: _Working) -> objective.Joint:
        """As a mixture of one component."""
        size = sum(leaf.size for leaf in jax.tree.leaves(params.values)) + (self._n_columns or 1)
        return objective.Joint(
            partial(self._scores, params.values),
            lambda scores: (jnp.ones_like(scores), scores[0]),
            _TEMPORARIES * size,
        )

    def _init(self, key: Array, rows: Rows) -> Any:
        values = self._call("init", key, rows, rows.weights)
        return self._described(values, f"{self._name}.init(...)").arrays(rows.x.dtype)

    def _e_step(self, values: Any, block: Rows) -> tuple[Array, Any]:
        result = self._call("e_step", values, block, block.weights)
        if not isinstance(result, tuple) or len(result) != 2 or jax.tree.map(jnp.shape, result[0]) != ():
            raise ValueError(
                f"{self._name}.e_step must give a pair: the log-likelihood as one number, and the statistics."
            )
        return as_floats(result, block.x.dtype)

    def _scores(self, values: Any, block: Rows) -> Float[Array, "1 rows"]:
        """Each row's log-density. Without a `log_prob`, it is the objective of that row alone."""

        def of_row(row: Rows) -> Array:
            return self._e_step(values, jax.tree.map(lambda leaf: leaf[..., None], row))[0]

        if not defines(self.definition, "log_prob"):
            return jax.vmap(of_row, -1)(block._replace(weights=jnp.ones_like(block.weights)))[None]
        log_prob = jnp.asarray(self._call("log_prob", values, block), block.x.dtype)
        if log_prob.shape != block.weights.shape:
            raise ValueError(
                f"{self._name}.log_prob must give shape (rows,), but gave {log_prob.shape} for "
                f"{len(block.weights)} row(s); sum it over the columns."
            )
        return log_prob[None]


def adapted(model: Any) -> Any:
    """A user's model in its adapter, and anything else as it is."""
    return CustomModel(model) if isinstance(model, public.Model) and isinstance(model, UserClass) else model


# The library's models count as instances of the public base.
public.Model.register(Model)  # type: ignore[type-abstract]


def _floats_per_row(values: Any, rows: Rows) -> int:
    return _TEMPORARIES * (sum(leaf.size for leaf in jax.tree.leaves(values)) + len(rows.x))


@compiled("method")
def _in_blocks(method: str, model: CustomModel, params: Any, x: Array, covariates: Array | None) -> Any:
    values, rows = model._to_working(params).values, Rows.unweighted(x.T, gaps=x.shape[1])
    rows = rows._replace(covariates=None if covariates is None else covariates.T)

    def on_block(block: Rows) -> Any:
        if method == "log_prob":
            return model._scores(values, block)[0]
        if method == "impute" and not model.definition.takes_missing:
            return block.x
        result = jax.tree.map(jnp.asarray, model._call(method, values, block))
        if any(leaf.shape[:1] != block.weights.shape for leaf in jax.tree.leaves(result)):
            raise ValueError(f"{model._name}.{method} must give arrays with the rows on their first axis.")
        result = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), result)
        return block.filled(result.astype(x.dtype)) if method == "impute" else result

    results = map_blocks(on_block, rows, _floats_per_row(values, rows), axis=-1)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), results)
