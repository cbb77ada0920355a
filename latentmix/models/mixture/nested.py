"""A mixture where a family goes: each of a model's k components or states is then a mixture of m.

Every array has the k outer components on its first axis, and each hook is the inner mixture's own, mapped
over that axis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, Names
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import (
    Active,
    Change,
    Cost,
    Doubt,
    Emission,
    Evaluation,
    Fast,
    Kernel,
    Measure,
    mixed_guesses,
)
from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, InnerFaults, Relation, judge
from latentmix.families.profiles import Profile, mixed
from latentmix.models.base.composite import mixed_moments
from latentmix.models.mixture.base import Mixing, MixtureParams
from latentmix.models.starts.partitions import draw_partition
from latentmix.numerics.batching import select, take
from latentmix.numerics.coordinates import Cursor, Steps
from latentmix.numerics.probability import has_weight, log, normalise
from latentmix.parameters.description import Given
from latentmix.parameters.fixed import Fixed


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    inner: Any


@final
class Nested(Emission):
    mixture: Any

    def __repr__(self) -> str:
        return repr(self.mixture)

    @property
    def _parts(self) -> Mixing:
        return self.mixture._parts

    @property
    def _family(self) -> Emission:
        return self.mixture.family

    def _with_family(self, family: Emission) -> Self:
        return self._replace(mixture=self.mixture._replace(family=family))

    # Description and input

    @property
    def _parameters(self) -> Any:
        return self._matched

    def _matched(self, given: Given) -> Any:
        return given.matched_for_each(self.mixture._parameters.description, self.mixture.k)

    def _cost(self, k: int, n_columns: int) -> Cost:
        parameters, operations, update, passes, _ = self.mixture._cost(n_columns)
        return Cost(k * parameters, k * operations, k * update, passes)

    @property
    def _has_update(self) -> bool:
        return self._family._has_update

    @property
    def _takes_newton_steps(self) -> bool:
        return self._family._takes_newton_steps

    @property
    def _is_rough(self) -> bool:
        return self._family._is_rough

    @property
    def _needs_seed(self) -> bool:
        return True

    @property
    def _uses_covariates(self) -> bool:
        return self._family._uses_covariates

    def _covariate_width(self, params: Any) -> int | None:
        return self._family._covariate_width(take(params.components, 0))

    @property
    def _column_names(self) -> Names:
        return self._family._column_names

    def _n_outcomes(self, n_columns: int) -> float:
        return self._family._n_outcomes(n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return self._family._measures(n_columns)

    @property
    def _takes_categories(self) -> bool:
        return self._family._takes_categories

    def _takes(self, n_columns: int) -> list[CellKind]:
        return self._family._takes(n_columns)

    def _violations(self, x: Any) -> list[Violation]:
        return self._family._violations(x)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        return self._with_family(self._family._inspect(data, params and take(params.components, 0)))

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        # Default priors and floors go by the number of all the components.
        size = self.mixture.k * (k if self._family._is_exchangeable and self._family._has_update else 1)
        return self._with_family(self._family._resolve(columns, rows, size))

    def _to_working(self, params: MixtureParams) -> MixtureParams:
        return jax.vmap(self._parts.to_working)(params)

    def _publish(self, params: MixtureParams) -> MixtureParams:
        return jax.vmap(self._parts.publish)(params)

    def _width(self, params: MixtureParams) -> int:
        return self._family._width(take(params.components, 0))

    # Starts

    def _neutral_params(self, k: int) -> MixtureParams:
        own = self._family._neutral_params(self.mixture.k)
        one = MixtureParams(self._parts.weights.neutral(jax.tree.leaves(own)[0].dtype), own)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (k, *leaf.shape)), one)

    def _start_coordinates(self, rows: Rows) -> Array:
        return self._family._start_coordinates(rows)

    def _seed(
        self, key: Array, params: MixtureParams, rows: Rows, resp: Array, fixed: Fixed
    ) -> MixtureParams:
        """Each outer component's rows are split among its inner ones, which would otherwise stay alike."""
        parts, m = self._parts, self.mixture.k
        rows = rows._replace(labels=None, tracks=None, partition=None, lanes=rows.lanes * len(resp))
        coordinates = parts.starter.start_coordinates(rows)

        def start(number: Array, own: MixtureParams, weights: Array) -> MixtureParams:
            own_key, kind_key, key_of_rows = jax.random.split(jax.random.fold_in(key, number), 3)
            # The first two kinds of partition are k-means and its seeds.
            kind = jax.random.randint(kind_key, (), 0, 2, jnp.int32)
            labels = draw_partition(key_of_rows, kind, coordinates._replace(weights=weights), m, m, m)
            return parts.starter.from_labels(
                own_key, own, rows._replace(weights=weights, partition=labels), fixed
            )

        return jax.vmap(start)(jnp.arange(len(resp), dtype=jnp.int32), params, resp)

    def _start(self, params: MixtureParams, statistics: _Sums, fixed: Fixed, active: Active) -> MixtureParams:
        return self._where_fitted(self._parts.start_step, params, statistics, fixed)

    # Steps

    def _kernel(self, params: MixtureParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        def kernel_of(own: MixtureParams) -> Kernel[Evaluation]:
            return self._family._kernel(own.components, bool(fast), gaps)

        def evaluate(block: Rows) -> Evaluation:
            def shared_out(own: MixtureParams) -> tuple[Array, Array]:
                return _normalised(kernel_of(own).evaluate(block).log_prob + log(own.weights)[:, None])

            shares, log_prob = jax.vmap(shared_out)(params)

            def sums(resp: Array) -> _Sums:
                # The compiler finds the work that this evaluation shares with the first.
                inner = jax.vmap(lambda own, resp: kernel_of(own).evaluate(block).sums(resp))
                return _Sums(resp.sum(1), inner(params, shares * resp[:, None]))

            return Evaluation(log_prob, sums)

        def statistics(totals: _Sums) -> _Sums:
            return totals._replace(
                inner=jax.vmap(lambda own, sums: kernel_of(own).statistics(sums))(params, totals.inner)
            )

        one, k = kernel_of(take(params, 0)), len(params.weights)
        return Kernel(evaluate, k * (one.per_lane + self.mixture.k), one.shared, statistics)

    def _fast_error(self, params: MixtureParams) -> Array:
        return jax.vmap(self._family._fast_error)(params.components).max()

    def _fast_omitted(self, block: Rows) -> Array:
        return self._family._fast_omitted(block)

    def _update(
        self, params: MixtureParams, statistics: _Sums, fixed: Fixed, active: Active
    ) -> MixtureParams:
        return self._where_fitted(self._parts.maximize, params, statistics, fixed)

    def _where_fitted(
        self, step: Callable[..., Any], params: MixtureParams, statistics: _Sums, fixed: Fixed
    ) -> Any:
        return select(
            has_weight(statistics.counts),
            jax.vmap(partial(step, fixed=fixed))(params, statistics.inner),
            params,
        )

    def _recentred(self, statistics: _Sums, old: MixtureParams, new: MixtureParams) -> _Sums:
        return statistics._replace(inner=jax.vmap(self._parts.recentred)(statistics.inner, old, new))

    def _log_prior(self, params: MixtureParams, active: Active) -> Array:
        return self._total(self.mixture._objective.penalty, params, active)

    def _unranked(self, params: MixtureParams, active: Active) -> Array:
        return self._total(self.mixture._objective.unranked, params, active)

    def _total(self, function: Callable[[Any], Any], params: MixtureParams, active: Active) -> Array:
        each = jax.vmap(lambda own: jnp.asarray(function(own), params.weights.dtype))(params)
        return jnp.where(active, each, 0).sum()

    def _changes(self, old: MixtureParams, new: MixtureParams, shares: Array) -> list[Change]:
        def of_one(old: MixtureParams, new: MixtureParams, share: Array) -> list[Change]:
            of_family = self._family._changes(old.components, new.components, new.weights)
            changes = *self._parts.latent_changes(old, new, new.weights), *of_family
            return [Change(steps, jnp.broadcast_to(share * own, steps.shape)) for steps, own in changes]

        return jax.vmap(of_one)(old, new, shares)

    def _apply_step(self, params: MixtureParams, steps: Steps, fixed: Fixed) -> MixtureParams:
        def moved(own: MixtureParams, cursor: Cursor, count: Array) -> MixtureParams:
            inner = Steps(cursor, count * own.weights, steps.average / self.mixture.k)
            return self._parts.map(
                lambda part, *own: part._apply_step(own[0], inner, own[1]),
                own,
                self._parts.fixed_by_part(fixed),
            )

        counter = Cursor(None, params.weights.dtype)
        moved(take(params, 0), counter, steps.counts[0])
        vectors = steps.cursor.take(len(params.weights), counter.size)
        return jax.vmap(lambda own, vector, count: moved(own, Cursor(vector, vector.dtype), count))(
            params, vectors, steps.counts
        )

    def _extrapolated(self, params: MixtureParams, by: MixtureParams) -> MixtureParams:
        weights, components = jax.vmap(
            lambda *own: self._parts.map(lambda part, *own: part._extrapolated(*own), *own)
        )(params, by)
        return MixtureParams(weights / weights.sum(1, keepdims=True), components)

    def _interior_start(self, params: MixtureParams, fixed: Fixed) -> MixtureParams:
        return jax.vmap(lambda own: self.mixture._gradients.interior_start(own, fixed))(params)

    def _calibrated(self, params: MixtureParams, rows: Rows, resp: Array) -> MixtureParams:
        def of_one(own: MixtureParams, resp: Array) -> MixtureParams:
            return self.mixture._gradients.calibrated(
                own, rows._replace(weights=rows.weights * resp, labels=None)
            )

        return jax.vmap(of_one)(params, resp)

    def _health(self, params: MixtureParams, rows: Array) -> Health:
        """A component is unsound if one of its own is. It is compared with others by its moments."""

        def of_one(own: MixtureParams, count: Array) -> tuple[Any, ...]:
            health, weights = self._family._health(own.components, count * own.weights), own.weights[:, None]
            means = (weights * health.widths.means).sum(0)
            variances = (weights * (health.widths.marginals + (health.widths.means - means[None]) ** 2)).sum(
                0
            )
            found = judge(health, count * own.weights)
            return means, variances, InnerFaults.of(found, own.weights), found.imprecise_columns

        means, variances, faults, imprecise = jax.vmap(of_one)(params, rows)
        one = self._family._health(take(params.components, 0), params.weights[0])
        zeros = jnp.zeros_like(means)

        def relate(hosts: Array) -> Relation:
            relation = Relation.between_diagonals(means - means[hosts], variances, variances[hosts])
            return relation._replace(divergence=jnp.full_like(rows, jnp.inf))

        widths = Widths(means, variances, variances, zeros, zeros, zeros + 1)
        return Health(relate, one.dimensions, 0, widths, zeros, one.constant, imprecise, within=faults)

    # Results

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        held, weights = fixed.under("components"), np.asarray(published.weights)
        each = [
            self._family._doubts(take(published.components, j), counts[j] * weights[j], held, n_columns)
            for j in np.flatnonzero(counts >= 1).tolist()
        ]
        return [
            alike[0]._replace(columns=np.logical_or.reduce([own.columns for own in alike]))
            for alike in zip(*each, strict=True)
        ]

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        each = [
            self._family._profiles(take(published.components, j), self.mixture.k, n_columns) for j in range(k)
        ]
        return mixed(each, published.weights)

    def _sample(self, key: Array, params: MixtureParams, labels: Array, covariates: Array | None) -> Array:
        def draw(key: Array, own: MixtureParams) -> Array:
            return self.mixture._density.sample(key, own, labels, covariates)[0]

        return _by_label(draw, key, params, labels, self._width(params))

    def _draw_missing(self, key: Array, params: MixtureParams, block: Rows, labels: Array) -> Array:
        def draw(key: Array, own: MixtureParams) -> Array:
            label_key, key = jax.random.split(key)
            inner = jax.random.categorical(label_key, log(self._shares(own, block)), 0)
            return self._family._draw_missing(key, own.components, block, inner).T

        return _by_label(draw, key, params, labels, len(block.x)).T

    def _shares(self, own: MixtureParams, block: Rows) -> Float[Array, "m rows"]:
        log_prob = self._family._kernel(own.components, False, block.gaps).evaluate(block).log_prob
        return _normalised(log_prob + log(own.weights)[:, None])[0]

    def _fill(self, params: MixtureParams, block: Rows, resp: Array) -> Array:
        guesses = jax.vmap(lambda own: self._family._fill(own.components, block, self._shares(own, block)))(
            params
        )
        return mixed_guesses(self, guesses, resp)

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple[Emission, Any]:
        given = {column: row.x[column, 0] for column in range(len(row.x)) if column not in kept}
        covariates = None if row.covariates is None else row.covariates.T
        each = [
            self.mixture.conditional(take(published, j), given, covariates=covariates)
            for j in range(len(published.weights))
        ]
        return Nested(each[0][0]), jax.tree.map(
            lambda *leaves: jnp.stack(leaves), *(params for _, params in each)
        )

    def _moments(self, params: MixtureParams) -> tuple[Array, Array]:
        mean, within, between = jax.vmap(
            lambda own: mixed_moments(*self._family._moments(own.components), own.weights)
        )(params)
        return mean, within + between


def _normalised(scores: Float[Array, "m rows"]) -> tuple[Array, Array]:
    """The inner responsibilities and the log-density. An impossible row gets -inf, and no NaN."""
    is_possible = ~(scores == -jnp.inf).all(0)
    shares, log_prob = normalise(jnp.where(is_possible[None], scores, 0))
    return shares, jnp.where(is_possible, log_prob, -jnp.inf)


def _by_label(
    draw: Callable[[Array, Any], Array], key: Array, params: MixtureParams, labels: Array, d: int
) -> Array:
    """(rows, d): for each row, its own component's draw. The components take turns, to save memory."""

    def put(rows: Array, given: tuple[Array, MixtureParams]) -> tuple[Array, None]:
        number, own = given
        return jnp.where((labels == number)[:, None], draw(jax.random.fold_in(key, number), own), rows), None

    numbers = jnp.arange(len(params.weights), dtype=labels.dtype)
    return jax.lax.scan(put, jnp.zeros((len(labels), d), params.weights.dtype), (numbers, params))[0]
