"""The linear regression family, for mixtures of regressions."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns, summarise, variance_floors
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.data.rounding import Rounding, find_rounding, no_rounding
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel
from latentmix.families.covariates import check_independent
from latentmix.families.gaussian.structure import CLEARANCE, LOG_ROOT_2PI, is_on_floor
from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, Relation, is_coarse, loses_detail
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.devices.factorisations import principal_axes
from latentmix.numerics.least_squares import Regression, correct
from latentmix.numerics.linalg import diagonal, einsum, epsilon, inner, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved, unsaved
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import NOTHING, Fixed

# The least spread assumed for a component's covariates, as a share of their spread over all rows. It may
# later take in rows beyond those it started with.
_LEAST_REACH = 0.3
# The normal equations lose a direction whose variance is under this many epsilons.
_BLURRED_EPSILONS = 10
_CHECKED_ROWS = 4096
# The least standard deviation of the noise, as a share of the response's spread.
_LEAST_NOISE = 1e-9


class LinearRegressionParams(NamedTuple):
    """Parameters of k regressions of d columns on p covariates.

    Attributes:
        intercepts: (k, d).
        coefficients: (k, d, p).
        variances: (k, d) of the residuals.
    """

    intercepts: Float[Array, "k d"]
    coefficients: Float[Array, "k d p"]
    variances: Float[Array, "k d"]


class _Lines(NamedTuple):
    """The working form. Each line is held at its own covariates' mean, where nothing cancels."""

    levels: Float[Array, "k d"]
    origins: Float[Array, "k p"]
    slopes: Float[Array, "k d p"]
    deviations: Float[Array, "k d"]
    reach: Float[Array, "k p"]
    """The standard deviations of each component's covariates."""

    def at(self, covariates: Float[Array, "#k p"]) -> Float[Array, "k d"]:
        return self.levels + (self.slopes * (covariates - self.origins)[:, None]).sum(2)


@final
class LinearRegression(Emission):
    """Components that are linear regressions on `covariates` (DeSarbo and Cron, 1988).

        x[c] ~ N(intercepts[j, c] + coefficients[j, c] @ covariates, variances[j, c])

    Pass the responses as `x` and the inputs as `covariates`, without a column of ones.
    """

    _n_covariates: int = resolved(is_static=True)
    _columns: Columns = resolved()
    _inputs: Columns = resolved()
    _rounding: Rounding = resolved()
    _sees_a_part: bool | None = unsaved()
    """Whether other rows, with other spreads, will add their statistics to those of the rows it has seen."""

    @property
    def _units(self) -> Float[Array, "p"]:
        """Of the covariates in the statistics."""
        return jnp.ones_like(self._inputs.spread) if self._sees_a_part else self._inputs.spread

    @property
    def _uses_covariates(self) -> bool:
        return True

    def _covariate_width(self, params: LinearRegressionParams) -> int:
        return params.coefficients.shape[2]

    def _cost(self, k: int, n_columns: int) -> Cost:
        p = self._n_covariates + 1
        return Cost(k * p * (n_columns + p), 4 * k * p * (n_columns + p), 16 * k * p**3, start_passes=3)

    @property
    def _parameters(self) -> Any:
        return LinearRegressionParams(
            intercepts=Parameter(("k", "columns")),
            coefficients=Parameter(("k", "columns", "covariates")),
            variances=Parameter(("k", "columns"), POSITIVE),
        )

    def _inspect(self, data: Inspection, params: Any) -> Self:
        check_independent(data, tuple(range(data.given.covariates.shape[1])))
        return self._replace(_n_covariates=data.given.covariates.shape[1])

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        inputs = rows.mapped(Rows.of_covariates)
        # With one component, rounding sets no floor, so that the fit equals ordinary least squares.
        rounding = no_rounding(columns) if (k > 1) is False else find_rounding(rows, columns).only_if(k > 1)
        summary = summarise(inputs, jnp.zeros(len(inputs.outline.x), bool))
        summary = summary._replace(
            merged=summary.merged | _are_collinear_within_rounding(inputs.outline, summary)
        )
        sees_a_part = rows.outline.is_part or None
        return self._replace(_columns=columns, _inputs=summary, _rounding=rounding, _sees_a_part=sees_a_part)

    def _to_working(self, params: LinearRegressionParams) -> _Lines:
        intercepts, slopes, variances = params
        zeros = jnp.zeros_like(slopes[:, 0])
        return _Lines(intercepts, zeros, slopes, jnp.sqrt(variances), zeros)

    def _publish(self, params: _Lines) -> LinearRegressionParams:
        return LinearRegressionParams(
            params.at(jnp.zeros_like(params.origins)), params.slopes, params.deviations**2
        )

    def _neutral_params(self, k: int) -> _Lines:
        columns, inputs = self._columns, self._inputs
        slopes = jnp.zeros((len(columns.centre), len(inputs.centre)), columns.centre.dtype)
        line = _Lines(columns.centre, inputs.centre, slopes, columns.spread, inputs.spread)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (k, *leaf.shape)), line)

    def _start_coordinates(self, rows: Rows) -> Array:
        """Each row's pull on one line through them all: it parts parallel lines, and crossing ones."""

        def refit(_: Array, line: _Lines) -> _Lines:
            sums = self._kernel(line, False, rows.gaps).evaluate(rows).sums(rows.weights[None])
            return self._update(line, sums, NOTHING, jnp.ones(1, bool))

        residuals, inputs = self._whiten(jax.lax.fori_loop(0, 2, refit, self._neutral_params(1)), rows)
        pulls = residuals[0][:, None] * jnp.tanh(inputs) / inputs.shape[1] ** 0.5
        return jnp.concatenate([residuals[0], 2 * pulls.reshape(-1, len(rows.weights))])

    def _kernel(self, params: _Lines, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        """The residual of a missing cell is one more latent variable, independent of all else."""
        k, d, p = params.slopes.shape
        by_cell = -(jnp.log(params.deviations) + LOG_ROOT_2PI)[:, :, None]

        def evaluate(block: Rows) -> Evaluation:
            residuals = _residuals(params, block)

            def sums(resp: Array) -> Regression:
                sums = Regression.of(resp, *self._whiten(params, block))
                if not gaps:
                    return sums
                return sums._replace(ee=sums.ee + einsum("kn,dn->kd", resp, 1 - block.observed))

            return Evaluation((by_cell * block.observed[None] - residuals**2 / 2).sum(1), sums)

        return Kernel(evaluate, 2 * k * (d + p + 1), d + p)

    def _update(self, params: _Lines, statistics: Regression, fixed: Fixed, active: Active) -> _Lines:
        spread, counts = self._inputs.spread[None], safe_counts(statistics.counts)[:, None]
        if self._sees_a_part:
            statistics = statistics.turned(jnp.diag(1 / self._inputs.spread))
        pinned = "intercepts" in fixed
        # With a fixed intercept, a change of slope pivots the line where the covariates are zero.
        pivots = jnp.zeros_like(params.origins) if pinned else params.origins
        sums = statistics.shifted((params.origins - pivots) / spread) if pinned else statistics
        shifts, turns, squares = correct(sums, intercepts=not pinned, slopes="coefficients" not in fixed)

        centre = statistics.v / counts
        origins = params.origins + centre * spread
        turns = params.deviations[:, :, None] * turns / spread[:, None]
        rise = params.deviations * shifts + (turns * (origins - pivots)[:, None]).sum(2)
        reach = spread * jnp.sqrt(jnp.maximum(diagonal(statistics.vv) / counts - centre**2, 0))
        new = _Lines(params.at(origins) + rise, origins, params.slopes + turns, params.deviations, reach)
        if "variances" not in fixed:
            variances = jnp.maximum(params.deviations**2 * squares / counts, self._floors(new))
            new = new._replace(deviations=jnp.sqrt(variances))
        return select(has_weight(statistics.counts), new, params)

    def _recentred(self, statistics: Regression, old: _Lines, new: _Lines) -> Regression:
        units, scales = self._units[None], 1 / new.deviations
        return statistics.shifted((old.origins - new.origins) / units).corrected(
            scales * old.deviations,
            scales * (old.at(new.origins) - new.levels),
            scales[:, :, None] * (old.slopes - new.slopes) * units[:, None],
        )

    def _changes(self, old: _Lines, new: _Lines, shares: Array) -> list[Change]:
        turns = (new.slopes - old.slopes) * new.reach[:, None] / old.deviations[:, :, None]
        return [
            Change((new.levels - old.at(new.origins)) / old.deviations, shares[:, None]),
            Change(turns, shares[:, None, None]),
            Change(new.deviations / old.deviations - 1, 2 * shares[:, None]),
        ]

    def _extrapolated(self, params: _Lines, by: _Lines) -> _Lines:
        # A level is the line's value at its origin. The new line keeps the origin of `params`.
        levels = params.levels + by.levels - (params.slopes * by.origins[:, None]).sum(2)
        deviations = grown(params.deviations, by.deviations)
        return params._replace(levels=levels, slopes=params.slopes + by.slopes, deviations=deviations)

    def _apply_step(self, params: _Lines, steps: Steps, fixed: Fixed) -> _Lines:
        levels, origins, slopes, deviations, _ = params
        (_, d, p), (pivots, reach) = slopes.shape, self._placed(params)
        if "intercepts" in fixed:
            pivots, reach = jnp.zeros_like(pivots), jnp.hypot(pivots, reach)
        else:
            levels = levels + deviations * steps.each(d)
        if "coefficients" not in fixed:
            turns = deviations[:, :, None] * steps.each(d, p) / reach[:, None]
            levels, slopes = levels + (turns * (origins - pivots)[:, None]).sum(2), slopes + turns
        if "variances" not in fixed:
            floors = at_origin(self._floors(params))
            deviations = jnp.sqrt(above(deviations**2, floors, deviations * steps.each(d) * 2**-0.5))
        return params._replace(levels=levels, slopes=slopes, deviations=deviations)

    def _interior_start(self, params: _Lines, fixed: Fixed) -> _Lines:
        origins, reach = self._placed(params)
        if "variances" not in fixed:
            clear = jnp.sqrt(CLEARANCE * self._rounding.variance)[None]
            params = params._replace(deviations=jnp.maximum(params.deviations, clear))
        return params._replace(levels=params.at(origins), origins=origins, reach=reach)

    def _health(self, params: _Lines, rows: Array) -> Health:
        (_, d, p), variances = params.slopes.shape, params.deviations**2

        def relate(hosts: Array) -> Relation:
            host = jax.tree.map(lambda leaf: leaf[hosts], params)
            distance = (((params.levels - host.at(params.origins)) / host.deviations) ** 2).sum(1)
            turns = (params.slopes - host.slopes) * params.reach[:, None] / host.deviations[:, :, None]
            ratios = (params.deviations / host.deviations) ** 2
            log_normalisers = -jnp.log(host.deviations).sum(1)
            relation = Relation.between_gaussians(
                log_normalisers, distance, ratios.sum(1), (1 / ratios).sum(1), d
            )
            return relation._replace(divergence=relation.divergence + (turns**2).sum((1, 2)))

        columns, floors = self._columns, self._rounding.variance[None]
        # A line that rises across its rows does not sit on one rounded value.
        explained = ((params.slopes * params.reach[:, None]) ** 2).sum(2)
        scatter = self._rounding.least_scatter(params.levels, columns) + explained
        lifts = jnp.where(is_on_floor(variances, floors), jnp.maximum(floors - scatter, 0), 0)
        widths = Widths.of(
            params.levels,
            variances + explained,
            variances,
            self._ridges(params) / variances,
            lifts / variances,
            columns,
        )
        imprecise = loses_detail(_magnitudes(params), variances, self._floors(params), columns)
        imprecise |= self._inputs.merged.any()
        return Health(relate, d, 2 * (p + 1), widths, widths.ridge_shares, columns.constant, imprecise)

    def _sample(self, key: Array, params: _Lines, labels: Array, covariates: Any) -> Array:
        lines = jax.tree.map(lambda leaf: leaf[labels], params)
        noise = jax.random.normal(key, lines.levels.shape, lines.levels.dtype)
        return lines.at(covariates) + lines.deviations * noise

    def _fill(self, params: _Lines, block: Rows, resp: Array) -> Array:
        return inner(resp[:, None], params.levels[:, :, None] + _rises(params, block), 0)

    def _condition(self, params: _Lines, row: Rows, kept: Array) -> tuple["LinearRegression", Any]:
        return LinearRegression(), jax.tree.map(lambda leaf: leaf[:, kept], self._publish(params))

    def _placed(self, params: _Lines) -> tuple[Float[Array, "k p"], Float[Array, "k p"]]:
        """Where each component's covariates lie, and how widely. Published parameters do not say."""
        known, inputs = params.reach > 0, self._inputs
        reach = jnp.maximum(params.reach, _LEAST_REACH * inputs.spread[None])
        origins = jnp.where(known, params.origins, inputs.centre[None])
        return origins, jnp.where(known, reach, inputs.spread[None])

    def _whiten(
        self, params: _Lines, block: Rows
    ) -> tuple[Float[Array, "k d rows"], Float[Array, "k p rows"]]:
        inputs = (_covariates(block)[None] - params.origins[:, :, None]) / self._units[None, :, None]
        return _residuals(params, block), inputs

    def _floors(self, params: _Lines) -> Float[Array, "k d"]:
        return jnp.maximum(self._ridges(params), self._rounding.variance[None])

    def _ridges(self, params: _Lines) -> Float[Array, "k d"]:
        """A line must still cover its rows once its published parameters are rounded."""
        rounding = (epsilon(params.levels) / 2 * _magnitudes(params)) ** 2
        # The spacing of a response's values may come from its trend, and be far wider than its noise. So the
        # floor that follows from that spacing is capped.
        columns, floors = self._columns, variance_floors(self._columns)
        least = (max(_LEAST_NOISE, epsilon(floors)) * columns.spread) ** 2 + 16 * tiny(floors)
        return jnp.maximum(jnp.where(columns.constant, floors, jnp.minimum(floors, least))[None], rounding)


def _covariates(block: Rows) -> Float[Array, "p rows"]:
    assert block.covariates is not None
    return block.covariates


def _rises(params: _Lines, block: Rows) -> Float[Array, "k d rows"]:
    return einsum("kdp,kpn->kdn", params.slopes, _covariates(block)[None] - params.origins[:, :, None])


def _residuals(params: _Lines, block: Rows) -> Float[Array, "k d rows"]:
    """In standard deviations, and zero in a missing cell."""
    offsets = (block.filled()[None] - params.levels[:, :, None]) - _rises(params, block)
    return offsets / params.deviations[:, :, None] * block.observed[None]


def _magnitudes(params: _Lines) -> Float[Array, "k d"]:
    """The size of the terms in a prediction from the published parameters."""
    farthest = jnp.abs(params.origins) + params.reach
    return jnp.abs(params.levels) + (jnp.abs(params.slopes) * farthest[:, None]).sum(2)


def _are_collinear_within_rounding(covariates: Rows, summary: Columns) -> Bool[Array, ""]:
    """Whether the covariates are too coarse or too nearly collinear for their floating-point type."""
    drawn = jax.lax.stop_gradient(covariates.x[:, representatives(covariates.weights, _CHECKED_ROWS)])
    centred = (drawn - summary.centre[:, None]) / summary.spread[:, None]
    centred = centred - centred.mean(1, keepdims=True)
    # A rare covariate can be constant in a sample. It then gets an axis of its own.
    is_varying = drawn.max(1) > drawn.min(1)
    units = jnp.where(is_varying[:, None], centred / jnp.linalg.norm(centred, axis=1, keepdims=True), 0)
    units = jnp.concatenate([units, jnp.diag(~is_varying).astype(units.dtype)], axis=1)
    narrowest = (einsum("p,pn->n", principal_axes(units[None])[0, -1], units) ** 2).sum()
    is_collinear = narrowest < _BLURRED_EPSILONS * epsilon(units)
    return is_collinear | is_coarse(summary.centre, summary.spread**2).any()
