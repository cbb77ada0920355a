"""The Student-t family: a Gaussian whose precision varies from row to row."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import (
    check_setting_shape,
    checked_setting,
    finite_values,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.rounding import Rounding
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.continuous.tails import DF_RANGE, FIRST_DF, Tail, by_dimension, improved_df, moved_df
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.low_rank import LowRank
from latentmix.families.gaussian.structure import Factored
from latentmix.families.health.degeneracy import Health
from latentmix.families.priors import spread_like
from latentmix.families.profiles import Profile, elliptical
from latentmix.numerics.coordinates import Steps, grown
from latentmix.numerics.probability import has_weight
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE_WITH_LIMIT
from latentmix.parameters.fixed import Fixed

# A scale matrix counts as floored once its ridge shares add up to this.
_FLOORED_SHARE = 0.01


class StudentTParams(NamedTuple):
    """Parameters of k Student-t distributions over d columns.

    Attributes:
        locations: (k, d).
        scales: scale matrices, in the shape of `GaussianParams.covariances`. A component's covariance
            is its scale matrix times df / (df - 2).
        df: (k,) degrees of freedom.
    """

    locations: Float[Array, "k d"]
    scales: Any
    df: Float[Array, "k"]


class _Working(NamedTuple):
    core: Factored
    df: Float[Array, "k"]


class _Statistics(NamedTuple):
    counts: Float[Array, "k"]
    mass: Float[Array, "k"]
    """The counts, with each row weighted by its expected precision."""
    core: Any
    slope: Float[Array, "k"]
    curvature: Float[Array, "k"]
    """The first two derivatives of the components' log-likelihoods in log(df)."""


@final
class StudentT(Emission):
    """Heavy-tailed components, which give outliers little weight (Peel and McLachlan, 2000).

        u ~ Gamma(df[j] / 2, rate=df[j] / 2),   x ~ N(locations[j], scales[j] / u)

    Args:
        covariance: the structure of the scale matrices, as for `Gaussian`.
        df: the degrees of freedom: one number, or one for each component. None estimates them
            for each component, between 0.5 and 10,000.
        min_variance: a floor on the scale matrices, as for `Gaussian`.
    """

    covariance: str | LowRank = static(default="full")
    df: Any = None
    min_variance: Any = None
    _columns: Columns = resolved()
    _rounding: Rounding | None = resolved()

    def __post_init__(self) -> None:
        vars(self)["min_variance"] = Gaussian(self.covariance, min_variance=self.min_variance).min_variance
        if self.df is not None:
            vars(self)["df"] = checked_setting(self.df, "df", most_dimensions=1)

    @property
    def _core(self) -> Gaussian:
        return Gaussian(self.covariance)._replace(
            min_variance=self.min_variance, _columns=self._columns, _rounding=self._rounding
        )

    def _cost(self, k: int, n_columns: int) -> Cost:
        cost = self._core._cost(k, n_columns)
        return cost._replace(operations=cost.operations + 100 * k, start_passes=cost.start_passes + 2)

    @property
    def _parameters(self) -> Any:
        df = Parameter(("k",), POSITIVE_WITH_LIMIT, lambda k, *_: k if self.df is None else 0, self._check_df)
        return StudentTParams(Parameter(("k", "columns")), self._core._structure.parameters, df)

    def _check_df(self, df: Any, path: str) -> None:
        if self.df is None:
            return
        check_setting_shape(self.df, df.shape, "df")
        given, stated = finite_values(df, path), finite_values(self.df, "df")
        if given is not None and stated is not None and (abs(given / stated - 1) > 1e-6).any():
            raise ValueError(f"{path} is {given}, but the family holds df at {stated}; make them agree.")

    def _inspect(self, data: Inspection, params: Any) -> Self:
        self._core._inspect(data, None)
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        check_setting_shape(self.df, (k,), "df")
        # Heavy tails let even a single component shrink onto a column's commonest value.
        return self._replace(_columns=columns, _rounding=self._core._find_rounding(columns, rows, True))

    def _to_working(self, params: StudentTParams) -> _Working:
        return _Working(self._core._to_working(GaussianParams(params.locations, params.scales)), params.df)

    def _publish(self, params: _Working) -> StudentTParams:
        return StudentTParams(*self._core._publish(params.core), params.df)

    @property
    def _is_exchangeable(self) -> bool:
        return np.ndim(self.df) == 0

    def _of_components(self, index: Any) -> Self:
        return self if self._is_exchangeable else self._replace(df=self.df[index])

    def _neutral_params(self, k: int) -> _Working:
        core = self._core._neutral_params(k)
        return _Working(core, spread_like(FIRST_DF if self.df is None else self.df, core.means[:, 0]))

    def _start_coordinates(self, rows: Rows) -> Array:
        # Seeding by squared distance would spend its seeds on the outliers that this family discounts.
        return 3 * jnp.arcsinh(self._core._start_coordinates(rows) / 3)

    def _start(self, params: _Working, statistics: _Statistics, fixed: Fixed, active: Active) -> _Working:
        return self._update(params, statistics, Fixed(fixed | {"df"}), active)

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        kernel, d = self._core._distances(params.core, fast, gaps), params.core.means.shape[1]
        df = params.df[:, None]
        # The terms that depend only on df and the number of observed cells are tabulated for each number.
        halves = jnp.arange(d - gaps, d + 1, dtype=df.dtype)[None] / 2
        tables = by_dimension(*jnp.broadcast_arrays(df / 2, halves))

        def evaluate(block: Rows) -> Evaluation:
            log_normalisers, squares, sums = kernel.evaluate(block)
            n_missing = block.missing.sum(0) if gaps else jnp.zeros(1, int)
            terms: Any = tuple(table[:, gaps - n_missing] for table in tables)
            tail = Tail(df, (d - n_missing).astype(df.dtype)[None], jnp.maximum(squares, 0), terms)

            def all_sums(resp: Array) -> _Statistics:
                slope = curvature = jnp.zeros_like(params.df)
                if self.df is None:
                    slope, curvature = tail.derivatives(resp)
                scaled = resp * tail.precision
                return _Statistics(resp.sum(1), scaled.sum(1), sums(resp, scaled), slope, curvature)

            return Evaluation(log_normalisers + tail.log_kernel, all_sums)

        def statistics(totals: _Statistics) -> _Statistics:
            return totals._replace(core=kernel.statistics(totals.core))

        return Kernel(evaluate, kernel.per_lane + 4 * len(df), kernel.shared, statistics)

    def _fast_error(self, params: _Working) -> Array:
        return self._core._fast_error(params.core) * (1 + params.core.means.shape[1] / params.df) ** 0.5

    def _tensor_core_terms(self, params: _Working) -> int:
        return self._core._tensor_core_terms(params.core)

    def _update(self, params: _Working, statistics: _Statistics, fixed: Fixed, active: Active) -> _Working:
        core = statistics.core
        if not any(path.startswith("scales") for path in fixed) and self.min_variance is None:
            core = core._replace(counts=self._expanded_counts(params, statistics))
        df = (
            params.df
            if self.df is not None or "df" in fixed
            else improved_df(params.df, statistics.counts, *statistics[3:])
        )
        return _Working(self._core._update(params.core, core, _of_core(fixed), active), df)

    def _expanded_counts(self, params: _Working, statistics: _Statistics) -> Array:
        """Dividing by the mass, not the count, has the same fixed points and reaches them much sooner
        (Kent, Tyler and Vardi, 1994). That holds only while no floor keeps a scale from shrinking."""
        counts, mass, core = statistics.counts, statistics.mass, self._core
        on_ridge = core._ridge_shares(params.core, counts).sum(1) > _FLOORED_SHARE
        on_floor = core._structure.is_on_floor(params.core, core._rounding_floors).any(1)
        floored = has_weight(counts) & (on_ridge | on_floor)
        if core._structure.equal_volumes:
            # All components share one scale factor, and each informs it in proportion to its df.
            return counts * jnp.where(floored.any(), 1, (params.df * mass).sum() / (params.df * counts).sum())
        return jnp.where(floored, counts, mass)

    def _recentred(self, statistics: _Statistics, old: _Working, new: _Working) -> _Statistics:
        return statistics._replace(
            core=self._core._recentred(statistics.core, old.core, new.core),
            slope=statistics.slope + statistics.curvature * jnp.log(new.df / old.df),
        )

    def _changes(self, old: _Working, new: _Working, shares: Array) -> list[Change]:
        of_df = Change(jnp.log(new.df / old.df), shares * jnp.minimum(1 / new.df, 1))
        return [*self._core._changes(old.core, new.core, shares), of_df]

    def _apply_step(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        df, d = params.df, params.core.means.shape[1]
        if self.df is not None:
            # The value is the same, but taking it from `self.df` lets a gradient reach that setting.
            df = spread_like(self.df, df)
        elif "df" not in fixed:
            df = moved_df(df, d, steps)
        return _Working(self._core._apply_step(params.core, steps, _of_core(fixed)), df)

    def _extrapolated(self, params: _Working, by: _Working) -> _Working:
        df = jnp.where(by.df == 0, params.df, jnp.clip(grown(params.df, by.df), *DF_RANGE))
        return _Working(self._core._extrapolated(params.core, by.core), df)

    def _interior_start(self, params: _Working, fixed: Fixed) -> _Working:
        return params._replace(core=self._core._interior_start(params.core, _of_core(fixed)))

    def _health(self, params: _Working, rows: Array) -> Health:
        health = self._core._health(params.core, rows)

        def relate(hosts: Array) -> Any:
            relation = health.relate(hosts)
            return relation._replace(
                divergence=relation.divergence + (1 / params.df - 1 / params.df[hosts]) ** 2
            )

        return health._replace(relate=relate)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        scales = self._core._structure.spelled_out(published.scales, k, n_columns)
        return [elliptical(published.locations, scales, published.df)]

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        gaussian_key, precision_key = jax.random.split(key)
        half = params.df[labels][:, None] / 2
        log_precisions = jax.random.loggamma(precision_key, half, dtype=half.dtype) - jnp.log(half)
        offsets = self._core._structure.draw(gaussian_key, params.core, labels)
        return params.core.means[labels] + offsets * jnp.exp(-log_precisions / 2)

    def _fill(self, params: _Working, block: Rows, resp: Array) -> Array:
        return self._core._fill(params.core, block, resp)

    def _draw_missing(self, key: Array, params: _Working, block: Rows, labels: Array) -> Array:
        """The squared scale of the missing cells grows as df + the squared distance of the observed ones."""
        drawn = self._sample(key, params, labels, None).T
        distances = self._core._distances(params.core, False, block.gaps)

        def squared_scales(rows: Rows) -> Array:
            squares = jnp.take_along_axis(distances.evaluate(rows).squares, labels[None], 0)
            return params.df[labels][None] + jnp.maximum(squares, 0)

        scale = jnp.sqrt(squared_scales(block) / squared_scales(block.with_gaps_in(drawn)))
        return self._core._conditioned_draw(params.core, block, drawn, labels, scale)

    def _condition(self, params: _Working, row: Rows, kept: Array) -> tuple["StudentT", StudentTParams]:
        gaussian, (locations, scales) = self._core._condition(params.core, row, kept)
        df = params.df + row.observed.sum()
        squares = self._core._distances(params.core, False, row.gaps).evaluate(row).squares[:, 0]
        growth = (params.df + squares) / df
        structure = gaussian._structure
        factors = structure.factor(scales, len(kept))
        factors = jax.tree.map(lambda leaf: jax.vmap(jnp.multiply)(leaf, jnp.sqrt(growth)), factors)
        return StudentT(gaussian.covariance), StudentTParams(locations, structure.covariances(factors), df)

    def _moments(self, params: _Working) -> tuple[Array, Array]:
        (means, scales), df = self._core._moments(params.core), params.df
        covariances = jnp.where((df > 2)[:, None, None], scales * (df / (df - 2))[:, None, None], jnp.inf)
        return jnp.where((df > 1)[:, None], means, jnp.nan), covariances


def _of_core(fixed: Fixed) -> Fixed:
    """The same paths by the Gaussian's names."""
    return Fixed(path.replace("locations", "means").replace("scales", "covariances") for path in fixed)
