"""What all regressions share: the linear predictors, their M-step, and their floors."""

import re
from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns, summarise, variance_floors
from latentmix.data.frames.header import CellKind
from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.data.rounding import Rounding, find_rounding, no_rounding
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.covariates import extents_of
from latentmix.families.gaussian.structure import CLEARANCE, is_on_floor
from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, Relation, is_coarse, loses_detail
from latentmix.families.profiles import Profile
from latentmix.families.regression.lines import Freedom, Lines, Sums, newton_step
from latentmix.families.regression.response import Cells, Floors, Response
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.devices.factorisations import principal_axes
from latentmix.numerics.linalg import diagonal, einsum, epsilon, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved, unsaved
from latentmix.parameters.fixed import NOTHING, Fixed

# The least spread assumed for a component's covariates, as a share of their spread over all rows. It may
# later take in rows beyond those it started with.
_LEAST_REACH = 0.3
# The normal equations lose a direction whose variance is under this many epsilons.
_BLURRED_EPSILONS = 10
_CHECKED_ROWS = 4096
# The least standard deviation of the noise, as a share of the response's spread.
_LEAST_NOISE = 1e-9
# The passes that take a start from the overall mean: by least squares, and by Newton's method.
_LINEAR_PASSES, _NEWTON_PASSES = 3, 6
# The cost of a link function for one cell, in operations.
_LINK_OPERATIONS = 100


class NullModel(NamedTuple):
    """For a response with a link: the fit of one intercept to all the rows."""

    levels: Float[Array, "d c"]
    information: Float[Array, "d c"]
    """Of an average row about those levels, in the response's units. It is zero for one that is not free."""
    extents: Float[Array, "p"]
    """The range of each covariate."""


class RegressionFamily(Emission):
    """A family whose predictors are linear in some inputs, which this calls the design."""

    _columns: Columns = resolved()
    _inputs: Columns = resolved()
    _rounding: Rounding | None = resolved()
    _overall: NullModel | None = resolved()
    _typical_offset: Float[Array, "#d"] | None = resolved()
    _sees_a_part: bool | None = unsaved()
    """Whether other rows, with other spreads, will add their statistics to those of the rows it has seen."""

    @property
    @abstractmethod
    def _response(self) -> Response: ...

    @abstractmethod
    def _design(self, covariates: Any, d: int, p: int | None = None) -> Float[Array, "p rows"]: ...

    @abstractmethod
    def _n_inputs(self, d: int) -> int:
        """The size of the design, as far as it is known."""

    @abstractmethod
    def _is_shared(self, p: int) -> Bool[np.ndarray, "1+p"]:
        """For the intercept and each slope, whether all the components have the same."""

    @property
    def _positions(self) -> tuple[int, ...]:
        """In the user's table of covariates, those of the design."""
        return ()

    def _offsets(self, covariates: Any, d: int) -> Float[Array, "#d rows"] | None:
        return None

    # Description

    @property
    def _takes_newton_steps(self) -> bool:
        return not self._response.is_linear

    @property
    def _is_exchangeable(self) -> bool:
        return self._response.family._is_exchangeable

    def _cost(self, k: int, n_columns: int) -> Cost:
        size, response = 1 + self._n_inputs(n_columns), self._response
        if response.is_linear:
            each = k * size * (n_columns + size)
            return Cost(each, 4 * each, 16 * k * size**3, _LINEAR_PASSES)
        each = k * response.temporaries(n_columns, 0) // 6
        return Cost(
            each * size**2, each * (2 * size**2 + _LINK_OPERATIONS), 16 * each * size**3, _NEWTON_PASSES
        )

    def _takes(self, n_columns: int) -> list[CellKind]:
        return self._response.family._takes(n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return self._response.family._measures(n_columns)

    def _violations(self, x: Any) -> list[Violation]:
        # ZeroInflated takes no regression, so its part is a second fit.
        hurdle = "fit the other rows, and whether a value is zero by lm.Regression(lm.Bernoulli())"
        return [
            found._replace(rule=re.sub(r"use lm\.ZeroInflated.*", hurdle, found.rule))
            for found in self._response.family._violations(x)
        ]

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        response, d, outline = self._response, len(columns.centre), rows.outline
        inputs = rows.mapped(lambda part: Rows(self._design(part.covariates, d), part.weights))
        rounding = None
        if response.has_scale:
            # With one component, rounding sets no floor, so that the fit equals ordinary least squares.
            rounding = (
                no_rounding(columns) if (k > 1) is False else find_rounding(rows, columns).only_if(k > 1)
            )
        offsets = self._offsets(outline.covariates, d)
        family = self._replace(
            _columns=columns,
            _inputs=_summary(inputs),
            _rounding=rounding,
            _typical_offset=None
            if offsets is None
            else jax.lax.stop_gradient(Rows(offsets, outline.weights).means()),
            _sees_a_part=outline.is_part or None,
            _overall=None,
        )
        if response.is_linear:
            return family
        levels = response.levels(outline, columns.centre) - family._offset_column
        lines = family._flat(levels, 1)
        few = outline._replace(tracks=None).take(representatives(outline.weights, _CHECKED_ROWS))
        information = jnp.diagonal(family._cells(lines, few).informations[0].mean(-1), axis1=1, axis2=2)
        extents = extents_of(inputs) if len(inputs.outline.x) else family._inputs.spread
        return family._replace(_overall=jax.lax.stop_gradient(NullModel(levels, information, extents)))

    # Forms

    def _lines(self, intercepts: Array, slopes: Array, noise: dict[str, Any]) -> Lines:
        """From published values with axes (k, d, c) and (k, d, c, p)."""
        zeros = jnp.zeros_like(slopes[:, 0, 0])
        lines = Lines(intercepts, zeros, slopes, zeros, self._response.to_working(noise, intercepts))
        if self._overall is None or self._sees_a_part:
            return lines
        # An update has only one step, which needs the covariates centred to be of any use.
        origins = zeros + self._inputs.centre[None]
        return lines._replace(levels=lines.at(origins), origins=origins)

    def _coefficients(self, params: Lines) -> tuple[Float[Array, "k d c"], Float[Array, "k d c p"]]:
        """The published intercepts and slopes. Rounding may have left shared ones slightly apart."""
        intercepts = params.at(jnp.zeros_like(params.origins))
        is_shared = self._is_shared(params.reach.shape[1])
        slopes = jnp.where(is_shared[None, None, None, 1:], params.slopes[:1], params.slopes)
        return jnp.where(is_shared[0], intercepts[:1], intercepts), slopes

    # Starts

    def _neutral_params(self, k: int) -> Lines:
        if self._overall is not None:
            return self._flat(self._overall.levels, k)
        return self._flat(self._columns.centre[:, None] - self._offset_column, k)

    def _flat(self, levels: Float[Array, "d c"], k: int) -> Lines:
        inputs = self._inputs
        line = (
            levels,
            inputs.centre,
            jnp.zeros((*levels.shape, len(inputs.centre)), levels.dtype),
            inputs.spread,
        )
        *lines, spreads = (jnp.broadcast_to(leaf, (k, *leaf.shape)) for leaf in (*line, self._columns.spread))
        return Lines(*lines, self._response.neutral(spreads))  # type: ignore[call-arg]

    def _start_coordinates(self, rows: Rows) -> Array:
        """Each row's pull on one regression through them all: it parts parallel lines, and crossing ones."""

        def refit(_: Array, line: Lines) -> Lines:
            sums = self._kernel(line, False, rows.gaps).evaluate(rows).sums(rows.weights[None])
            return self._start(line, sums, NOTHING, jnp.ones(1, bool))

        is_linear = self._response.is_linear
        line = jax.lax.fori_loop(0, 2 if is_linear else _NEWTON_PASSES, refit, self._neutral_params(1))
        cells, (inputs,) = self._cells(line, rows), self._standardised(line, rows)
        informations = jnp.moveaxis(jnp.diagonal(cells.informations[0], axis1=1, axis2=2), 2, 1)
        residuals = cells.scores[0] * jax.lax.rsqrt(jnp.maximum(informations, tiny(inputs) ** 0.5))
        residuals = (residuals if is_linear else jnp.arcsinh(residuals)).reshape(-1, len(rows.weights))
        pulls = residuals[:, None] * jnp.tanh(inputs[None]) / max(len(inputs), 1) ** 0.5
        return jnp.concatenate([residuals, (1 + is_linear) * pulls.reshape(-1, len(rows.weights))])

    def _start(self, params: Lines, statistics: Sums, fixed: Fixed, active: Active) -> Lines:
        return self._update(params, statistics, Fixed(fixed | {"df"}), active)

    # Steps

    def _kernel(self, params: Lines, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d, c, p), response = params.slopes.shape, self._response

        def evaluate(block: Rows) -> Evaluation:
            log_prob, scores, informations, noise_sums = self._cells(params, block)

            def sums(resp: Array) -> Sums:
                return Sums.of(
                    resp, scores, informations, self._standardised(params, block), noise_sums(resp)
                )

            return Evaluation(log_prob, sums)

        of_curvature = (p + 1) * (2 if response.is_linear else 2 + d * c * c)
        return Kernel(evaluate, k * (response.temporaries(d, gaps) + of_curvature), d + p)

    def _update(self, params: Lines, statistics: Sums, fixed: Fixed, active: Active) -> Lines:
        response, spread, freedom = self._response, self._inputs.spread[None], self._freedom(params, fixed)
        sums = statistics.scaled(1 / spread[0]) if self._sees_a_part else statistics
        units, precisions = response.units(params), response.precisions(params.noise)
        step = newton_step(sums, freedom, params.origins / spread, units, precisions, not response.is_linear)

        weights, is_used = safe_counts(sums.gram[:, :1, 0]), has_weight(sums.gram[:, :1, 0])
        centre = sums.gram[:, 0, 1:] / weights
        reach = spread * jnp.sqrt(jnp.maximum(diagonal(sums.gram)[:, 1:] / weights - centre**2, 0))
        # An intercept that is not free stays linear in the working form only if the origins stay.
        origins = jnp.where(is_used & freedom.own[0], params.origins + centre * spread, params.origins)
        per_spread = jnp.pad(1 / spread, [(0, 0), (1, 0)], constant_values=1)[:, None, None]
        lines = params.moved(units[:, :, None, None] * step * per_spread, origins)
        lines = lines._replace(reach=jnp.where(is_used, reach, params.reach))
        return lines._replace(noise=response.update(lines, sums, step, self._floors(lines), fixed))

    def _recentred(self, statistics: Sums, old: Lines, new: Lines) -> Sums:
        response, units = self._response, self._response.units(old)[:, :, None, None]
        sums = statistics.shifted((old.origins - new.origins) / self._units[None])
        turns = (new.slopes - old.slopes) * self._units[None, None, None]
        step = jnp.concatenate([(new.levels - old.at(new.origins))[..., None], turns], axis=3) / units
        return sums._replace(
            gradient=sums.gradient_after(step) * (units / response.units(new)[:, :, None, None]),
            noise=response.recentred(response.noise_after(sums, step), old.noise, new.noise),
        )

    def _changes(self, old: Lines, new: Lines, shares: Array) -> list[Change]:
        """With a link, only rows can tell how much a change of coefficients matters."""
        of_noise, units = self._response.changes(old.noise, new.noise, shares), self._response.units(old)
        if not self._response.is_linear:
            return of_noise
        turns = (new.slopes - old.slopes)[:, :, 0] * new.reach[:, None] / units[:, :, None]
        of_levels = Change((new.levels - old.at(new.origins))[:, :, 0] / units, shares[:, None])
        return [of_levels, Change(turns, shares[:, None, None]), *of_noise]

    # Unconstrained coordinates

    def _extrapolated(self, params: Lines, by: Lines) -> Lines:
        # A level is the line's value at its origin. The new line keeps the origin of `params`.
        return params._replace(
            levels=params.levels + by.levels - Lines.rise(params.slopes, by.origins),
            slopes=params.slopes + by.slopes,
            noise=self._response.extrapolated(params.noise, by.noise),
        )

    def _apply_step(self, params: Lines, steps: Steps, fixed: Fixed) -> Lines:
        (_, d, c, _), freedom, units = params.slopes.shape, self._freedom(params, fixed), self._errors(params)
        pivots, reach = self._placed(params)
        if not freedom.own[0]:
            pivots, reach = jnp.zeros_like(pivots), jnp.hypot(pivots, reach)
        scales = units[..., None] * jnp.pad(1 / reach, [(0, 0), (1, 0)], constant_values=1)[:, None, None]
        own, shared = map(np.flatnonzero, freedom)
        change = jnp.zeros_like(scales).at[..., own].set(scales[..., own] * steps.each(d, c, len(own)))
        common = at_origin(scales[..., shared]).min(0, keepdims=True) * steps.pooled(d, c, len(shared))
        change = change.at[..., shared].set(jnp.broadcast_to(common, change[..., shared].shape))
        change = change.at[..., 0].add(Lines.rise(change[..., 1:], params.origins - pivots))
        noise = self._response.apply_step(params, steps, self._floors(params), fixed)
        return params._replace(
            levels=params.levels + change[..., 0], slopes=params.slopes + change[..., 1:], noise=noise
        )

    def _interior_start(self, params: Lines, fixed: Fixed) -> Lines:
        origins, reach = self._placed(params)
        lines = params._replace(levels=params.at(origins), origins=origins, reach=reach)
        return lines._replace(
            noise=self._response.above(lines.noise, CLEARANCE * self._rounding_floors(lines), fixed)
        )

    # Results

    def _health(self, params: Lines, rows: Array) -> Health:
        (k, d, _, p), response, columns = params.slopes.shape, self._response, self._columns
        errors, is_blurred = self._errors(params), self._inputs.merged.any()
        rows_needed = int((~self._is_shared(p)).sum()) * (1 if response.is_tied else 2)

        def distances(hosts: Array) -> tuple[Array, Array]:
            host, scales = take(params, hosts), jnp.where(errors > 0, 1 / errors, 0)[hosts]
            turns = (params.slopes - host.slopes) * params.reach[:, None, None] * scales[..., None]
            return (((params.levels - host.at(params.origins)) * scales) ** 2).sum((1, 2)), (turns**2).sum(
                (1, 2, 3)
            )

        if not response.has_scale:
            health = Health.of_bounded(
                lambda hosts: sum(distances(hosts)) + self._unlike(params, hosts), k, columns
            )
            return health._replace(rows_needed=rows_needed, imprecise=health.imprecise | is_blurred)

        deviations, gains = response.units(params), self._slope_of_mean(params)

        def relate(hosts: Array) -> Relation:
            (distance, of_slopes), ratios = distances(hosts), (deviations / deviations[hosts]) ** 2
            log_normalisers = -jnp.log(deviations * gains)[hosts].sum(1)
            relation = Relation.between_gaussians(
                log_normalisers, distance, ratios.sum(1), (1 / ratios).sum(1), d
            )
            return relation._replace(divergence=relation.divergence + of_slopes + self._unlike(params, hosts))

        assert self._rounding is not None
        variances, floors = (gains * deviations) ** 2, self._rounding.variance[None]
        centres = response.means((params.levels + self._offset_column[None])[..., None], None)[..., 0]
        # A line that rises across its rows does not sit on one rounded value.
        explained = gains**2 * ((params.slopes[:, :, 0] * params.reach[:, None]) ** 2).sum(2)
        scatter = self._rounding.least_scatter(centres, columns) + explained
        lifts = jnp.where(is_on_floor(variances, floors), jnp.maximum(floors - scatter, 0), 0)
        ridges = jnp.maximum(self._ridges(params), response.lost_variances(params.noise)) / deviations**2
        widths = Widths.of(centres, variances + explained, variances, ridges, lifts / variances, columns)
        imprecise = loses_detail(
            gains * params.magnitudes, variances, gains**2 * self._floors(params), columns
        )
        return Health(
            relate, d, rows_needed, widths, widths.ridge_shares, columns.constant, imprecise | is_blurred
        )

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        given_means = partial(self._response.marginal, published)
        return [Profile("unknown", covariates=self._positions, given_means=given_means)]

    def _unlike(self, params: Lines, hosts: Array) -> Float[Array, "k"]:
        """How far each component's noise is from its host's."""
        hosts = jnp.broadcast_to(hosts, len(params.levels))
        ones = jnp.ones_like(params.levels[:, 0, 0])
        changes = self._response.changes(take(params.noise, hosts), params.noise, ones)
        return sum(((shares * steps**2).reshape(len(ones), -1).sum(1) for steps, shares in changes), 0 * ones)

    def _sample(self, key: Array, params: Lines, labels: Array, covariates: Any) -> Array:
        lines, (_, d, _, p) = take(params, labels), params.slopes.shape
        predictors, offsets = lines.at(self._design(covariates.T, d, p).T), self._offsets(covariates.T, d)
        predictors = predictors if offsets is None else predictors + offsets.T[:, :, None]
        return self._response.draw(key, predictors, lines.noise, covariates)

    def _fill(self, params: Lines, block: Rows, resp: Array) -> Array:
        return self._response.guesses(self._predictors(params, block), params.noise, resp, block)

    def _draw_missing(self, key: Array, params: Lines, block: Rows, labels: Array) -> Array:
        return self._response.draw_missing(key, self._predictors(params, block), params.noise, block, labels)

    # What those share

    @property
    def _units(self) -> Float[Array, "p"]:
        """Of the covariates in the statistics."""
        return jnp.ones_like(self._inputs.spread) if self._sees_a_part else self._inputs.spread

    @property
    def _offset_column(self) -> Float[Array, "#d 1"]:
        typical = (
            jnp.zeros_like(self._columns.centre) if self._typical_offset is None else self._typical_offset
        )
        return typical[:, None]

    def _freedom(self, params: Lines, fixed: Fixed) -> Freedom:
        p = params.reach.shape[1]
        is_free = np.array(["intercepts" not in fixed] + ["coefficients" not in fixed] * p)
        return Freedom(is_free & ~self._is_shared(p), is_free & self._is_shared(p))

    def _rises(self, params: Lines, block: Rows) -> Float[Array, "k d c rows"]:
        _, d, _, p = params.slopes.shape
        rises = params.rises(self._design(block.covariates, d, p))
        offsets = self._offsets(block.covariates, d)
        return rises if offsets is None else rises + offsets[None, :, None]

    def _predictors(self, params: Lines, block: Rows) -> Float[Array, "k d c rows"]:
        return params.levels[..., None] + self._rises(params, block)

    def _cells(self, params: Lines, block: Rows) -> Cells:
        return self._response.cells(params, self._rises(params, block), block)

    def _standardised(self, params: Lines, block: Rows) -> Float[Array, "k p rows"]:
        design = self._design(block.covariates, *params.slopes.shape[1::2])
        return (design[None] - params.origins[:, :, None]) / self._units[None, :, None]

    def _errors(self, params: Lines) -> Float[Array, "k d c"]:
        """Each predictor's standard error from one row, or zero if it is not free."""
        units = self._response.units(params)[:, :, None]
        if self._overall is None:
            return units
        information = self._overall.information[None]
        return jnp.where(information > 0, units * jax.lax.rsqrt(safe_counts(information)), 0)

    def _placed(self, params: Lines) -> tuple[Float[Array, "k p"], Float[Array, "k p"]]:
        """Where each component's covariates lie, and how widely. Published parameters do not say."""
        known, inputs = params.reach > 0, self._inputs
        reach = jnp.maximum(params.reach, _LEAST_REACH * inputs.spread[None])
        origins = jnp.where(known, params.origins, inputs.centre[None])
        return origins, jnp.where(known, reach, inputs.spread[None])

    def _slope_of_mean(self, params: Lines) -> Float[Array, "k d"]:
        return self._response.slope_of_mean(params.levels[..., 0] + self._offset_column.T)

    def _floors(self, params: Lines) -> Floors:
        return jnp.maximum(self._ridges(params), self._rounding_floors(params))

    def _rounding_floors(self, params: Lines) -> Floors:
        gains, stated = self._slope_of_mean(params), getattr(self._response.family, "min_variance", None)
        if stated is not None:
            return jnp.broadcast_to(jnp.asarray(stated, gains.dtype), gains.shape)
        return 0 * gains if self._rounding is None else self._rounding.variance[None] / gains**2

    def _ridges(self, params: Lines) -> Floors:
        """A line must still cover its rows once its published parameters are rounded."""
        magnitudes = params.magnitudes + (0 if self._response.is_linear else 4)
        # The spacing of a response's values may come from its trend, and be far wider than its noise. So the
        # floor that follows from that spacing is capped.
        columns, floors = self._columns, variance_floors(self._columns)
        least = (max(_LEAST_NOISE, epsilon(floors)) * columns.spread) ** 2 + 16 * tiny(floors)
        of_values = jnp.where(columns.constant, floors, jnp.minimum(floors, least))[None]
        return jnp.maximum(
            of_values / self._slope_of_mean(params) ** 2, (epsilon(floors) / 2 * magnitudes) ** 2
        )


def _summary(inputs: Data) -> Columns:
    x = inputs.outline.x
    if not len(x):
        return Columns(x[:, 0], x[:, 0], x[:, 0], x[:, 0] > 0, x[:, 0] > 0)
    summary = summarise(inputs, jnp.zeros(len(x), bool))
    return summary._replace(merged=summary.merged | _are_collinear_within_rounding(inputs.outline, summary))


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
