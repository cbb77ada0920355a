"""More zeros than a family of counts gives, or zeros in a family of positive values."""

from functools import partial
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, summarise
from latentmix.data.frames.header import column_label
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Doubt, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.cells import CellFamily
from latentmix.families.custom.adapter import adapted
from latentmix.families.discrete.bernoulli import Bernoulli, BernoulliParams
from latentmix.families.discrete.tallies import IMPOSSIBLE, Tallies, hellinger, ruled_out
from latentmix.families.health.degeneracy import Health, Relation
from latentmix.families.profiles import DensityOnly, MassOnly, Profile
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import diagonal, diagonal_matrices, einsum
from latentmix.numerics.probability import log, one_hot
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import PROBABILITY
from latentmix.parameters.fixed import Fixed


class ZeroInflatedParams(NamedTuple):
    """Parameters of k components over d columns.

    Attributes:
        zero_probs: (k, d) the probability that a cell is zero without a draw from the family.
        family: the parameters of that family.
    """

    zero_probs: Float[Array, "k d"]
    family: Any


class _Sums(NamedTuple):
    zeros: Tallies
    """Of the cells that came from the family, and of the added zeros."""
    family: Any

    @property
    def counts(self) -> Float[Array, "k"]:
        return self.zeros.counts


@final
class ZeroInflated(Emission):
    """Each cell is zero with some probability, and otherwise comes from a family (Lambert, 1992).

        p(x[c]) = zero_probs[j, c] * [x[c] = 0] + (1 - zero_probs[j, c]) * p(x[c] | the family)

    For a family of positive values, which gives no zeros itself, this is a hurdle model (Cragg, 1971).

    Args:
        family: `Poisson`, `NegativeBinomial` or `Binomial` with a number of trials; or `GammaFamily`,
            `LogNormal` or `BetaFamily`.
    """

    family: Any

    def __post_init__(self) -> None:
        family = adapted(self.family)
        is_count = isinstance(family, CellFamily) and family._measures(1) == [Measure.PROBABILITY]
        is_count = is_count and not (family._uses_covariates or family._takes_categories)
        if not (is_count or getattr(family, "_excludes_zero", False)):
            raise TypeError(
                "ZeroInflated takes lm.Poisson(), lm.NegativeBinomial(), lm.Binomial(trials), "
                f"lm.GammaFamily(), lm.LogNormal() or lm.BetaFamily(), not {self.family!r:.60}."
            )

    def __repr__(self) -> str:
        return f"ZeroInflated({self.family})"

    @property
    def _is_hurdle(self) -> bool:
        return self.family._excludes_zero

    @property
    def _parameters(self) -> Any:
        return ZeroInflatedParams(Parameter(("k", "columns"), PROBABILITY), self.family._parameters)

    def _cost(self, k: int, n_columns: int) -> Cost:
        cost, cells = self.family._cost(k, n_columns), k * n_columns
        return cost._replace(parameters=cost.parameters + cells, operations=cost.operations + 8 * cells)

    def _n_outcomes(self, n_columns: int) -> float:
        return self.family._n_outcomes(n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.HURDLE if self._is_hurdle else Measure.PROBABILITY] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        return self.family._violations(namespace(x).where(x == 0, np.nan, x))

    def _inspect(self, data: Inspection, params: ZeroInflatedParams | None) -> Self:
        def has_positive(given: Observations) -> np.ndarray:
            return (np.asarray(given.x)[given.weights > 0][:, list(data.columns)] > 0).any(0)

        if self._is_hurdle and not is_traced(data.given):
            for at in np.flatnonzero(~data.combined(has_positive, np.logical_or))[:1]:
                column = column_label(data.columns[at], data.given.header)
                raise ValueError(
                    f"x has only zeros in {column}, which leaves {self.family} nothing; drop it."
                )
        return self._replace(family=self.family._inspect(data, params and params.family))

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        if self._is_hurdle:
            rows = rows.mapped(_without_zeros)
            columns = summarise(rows.outline._replace(tracks=None), columns.merged)
        return self._replace(family=self.family._resolve(columns, rows, k))

    def _to_working(self, params: ZeroInflatedParams) -> ZeroInflatedParams:
        return params._replace(family=self.family._to_working(params.family))

    def _publish(self, params: ZeroInflatedParams) -> ZeroInflatedParams:
        return params._replace(family=self.family._publish(params.family))

    @property
    def _is_exchangeable(self) -> bool:
        return self.family._is_exchangeable

    @property
    def _has_prior_locations(self) -> bool:
        return self.family._has_prior_locations

    def _of_components(self, index: Any) -> Self:
        return self._replace(family=self.family._of_components(index))

    def _neutral_params(self, k: int) -> ZeroInflatedParams:
        own = self.family._neutral_params(k)
        return ZeroInflatedParams(jnp.full_like(jax.tree.leaves(own)[0], 0.25), own)

    def _start_coordinates(self, rows: Rows) -> Array:
        if not self._is_hurdle:
            return self.family._start_coordinates(rows)
        is_zero = jnp.where(rows.missing, jnp.nan, (rows.x == 0).astype(rows.x.dtype))
        return jnp.concatenate([self.family._start_coordinates(_without_zeros(rows)), is_zero])

    def _kernel(self, params: ZeroInflatedParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        """The family sees the zeros as missing. Its share of them is added to its sums afterwards."""
        (k, d), probs = params.zero_probs.shape, params.zero_probs
        kernel = self.family._kernel(params.family, bool(fast), d)
        log_kept, log_zero, of_a_zero = log(1 - probs), log(probs), None
        if not self._is_hurdle:
            of_family, of_a_zero = self._at_zero(params.family, k, d)
            log_zero = jnp.logaddexp(log_zero, log_kept + of_family)
        logs = jnp.maximum(jnp.hstack([log_kept, log_zero]), IMPOSSIBLE)

        def evaluate(block: Rows) -> Evaluation:
            log_prob, sums = kernel.evaluate(_without_zeros(block))
            flags = jnp.concatenate([block.x > 0, block.x == 0]).astype(probs.dtype)
            return Evaluation(
                log_prob + ruled_out(einsum("kt,tn->kn", logs, flags)),
                lambda resp: (resp.sum(1), einsum("kn,tn->kt", resp, flags), sums(resp)),
            )

        def statistics(totals: tuple[Array, Array, Any]) -> _Sums:
            (counts, tallies, sums), drawn = totals, jnp.zeros_like(probs)
            sums, (positives, zeros) = kernel.statistics(sums), jnp.split(tallies, 2, 1)
            if of_a_zero is not None:
                drawn = zeros * jnp.exp(log_kept + of_family - log_zero)
                added = jax.tree.map(
                    lambda leaf: leaf * drawn.reshape(k, *[1] * (leaf.ndim - 2), d), of_a_zero[1:]
                )
                sums = type(sums)(sums.counts, *jax.tree.map(jnp.add, sums[1:], added))
                zeros = zeros * jnp.exp(log(probs) - log_zero)
            return _Sums(Tallies(counts, jnp.stack([positives + drawn, zeros], 1)), sums)

        return Kernel(evaluate, kernel.per_lane + k, kernel.shared + 3 * d, statistics)

    def _at_zero(self, params: Any, k: int, d: int) -> tuple[Float[Array, "k d"], Any]:
        """The family's log-probability of a zero in each column, and its statistics of one."""
        kernel, dtype = self.family._kernel(params, False, d), params[0].dtype
        sums = kernel.evaluate(Rows.unweighted(jnp.zeros((d, 1), dtype), gaps=d)).sums(
            jnp.ones((k, 1), dtype)
        )
        return self.family._log_zero_probs(params), kernel.statistics(sums)

    def _fast_error(self, params: ZeroInflatedParams) -> Array:
        return self.family._fast_error(params.family).max()

    def _fast_omitted(self, block: Rows) -> Array:
        return self.family._fast_omitted(_without_zeros(block))

    def _start(self, params: ZeroInflatedParams, statistics: _Sums, fixed: Fixed, active: Active) -> Any:
        return self._by_part("_start", params, statistics, fixed, active)

    def _update(self, params: ZeroInflatedParams, statistics: _Sums, fixed: Fixed, active: Active) -> Any:
        return self._by_part("_update", params, statistics, fixed, active)

    def _by_part(
        self, step: str, params: ZeroInflatedParams, sums: _Sums, fixed: Fixed, active: Active
    ) -> Any:
        (probs,) = getattr(Bernoulli(), step)(_of_zeros(params), sums.zeros, _held_zeros(fixed), active)
        return ZeroInflatedParams(
            probs, getattr(self.family, step)(params.family, sums.family, fixed.under("family"), active)
        )

    def _recentred(self, statistics: _Sums, old: ZeroInflatedParams, new: ZeroInflatedParams) -> _Sums:
        return statistics._replace(family=self.family._recentred(statistics.family, old.family, new.family))

    def _log_prior(self, params: ZeroInflatedParams, active: Active) -> Array | float:
        return self.family._log_prior(params.family, active)

    def _unranked(self, params: ZeroInflatedParams, active: Active) -> Array | float:
        return self.family._unranked(params.family, active)

    def _changes(self, old: ZeroInflatedParams, new: ZeroInflatedParams, shares: Array) -> list[Change]:
        of_zeros = Bernoulli()._changes(_of_zeros(old), _of_zeros(new), shares)
        return [*of_zeros, *self.family._changes(old.family, new.family, shares)]

    def _apply_step(self, params: ZeroInflatedParams, steps: Steps, fixed: Fixed) -> ZeroInflatedParams:
        (probs,) = Bernoulli()._apply_step(_of_zeros(params), steps, _held_zeros(fixed))
        return ZeroInflatedParams(probs, self.family._apply_step(params.family, steps, fixed.under("family")))

    def _extrapolated(self, params: ZeroInflatedParams, by: ZeroInflatedParams) -> ZeroInflatedParams:
        (probs,) = Bernoulli()._extrapolated(_of_zeros(params), _of_zeros(by))
        return ZeroInflatedParams(probs, self.family._extrapolated(params.family, by.family))

    def _interior_start(self, params: ZeroInflatedParams, fixed: Fixed) -> ZeroInflatedParams:
        return params._replace(family=self.family._interior_start(params.family, fixed.under("family")))

    def _health(self, params: ZeroInflatedParams, rows: Array) -> Health:
        health, divergence = self.family._health(params.family, rows), hellinger(params.zero_probs)

        def relate(hosts: Array) -> Relation:
            relation, more = health.relate(hosts), divergence(hosts)
            return relation._replace(
                affinity=relation.affinity - more / 2, divergence=relation.divergence + more
            )

        return health._replace(relate=relate)

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        return self.family._doubts(published.family, counts, fixed.under("family"), n_columns)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        (own,), probs = self.family._profiles(published.family, k, n_columns), published.zero_probs

        def marginal(i: int) -> Any:
            given = own.marginal(i)

            def cdf(x: Any) -> Any:
                return (1 - probs[:, i]) * given.cdf(x) + probs[:, i] * (x >= 0)

            if self._is_hurdle:
                return DensityOnly(lambda x: (1 - probs[:, i]) * given.pdf(x), cdf)
            return MassOnly(lambda x: (1 - probs[:, i]) * given.pmf(x) + probs[:, i] * (x == 0), cdf)

        return [Profile("hurdle" if self._is_hurdle else "point", (1 - probs) * own.centres, marginal)]

    def _sample(
        self, key: Array, params: ZeroInflatedParams, labels: Array, covariates: Array | None
    ) -> Array:
        zero_key, key = jax.random.split(key)
        is_zero = jax.random.bernoulli(zero_key, params.zero_probs[labels], mode="high")
        return jnp.where(is_zero, 0, self.family._sample(key, params.family, labels, None))

    def _draw_missing(self, key: Array, params: ZeroInflatedParams, block: Rows, labels: Array) -> Array:
        zero_key, key = jax.random.split(key)
        is_zero = jax.random.bernoulli(zero_key, params.zero_probs[labels].T, mode="high")
        return jnp.where(
            is_zero, 0, self.family._draw_missing(key, params.family, _without_zeros(block), labels)
        )

    def _fill(self, params: ZeroInflatedParams, block: Rows, resp: Array) -> Array:
        fill = partial(self.family._fill, params.family, _without_zeros(block))

        def add(j: Array, total: Array) -> Array:
            own = resp * one_hot(j[None], len(resp), resp.dtype)
            guesses = fill(jnp.broadcast_to(one_hot(j[None], len(resp), resp.dtype), resp.shape))
            return total + (1 - params.zero_probs[j])[:, None] * own.sum(0, keepdims=True) * guesses

        return jax.lax.fori_loop(0, len(resp), add, jnp.zeros_like(block.x))

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple["ZeroInflated", Any]:
        family, own = self.family._given(published.family, _without_zeros(row), kept)
        return ZeroInflated(family), ZeroInflatedParams(published.zero_probs[:, np.array(kept)], own)

    def _moments(self, params: ZeroInflatedParams) -> tuple[Array, Array]:
        (means, covariances), kept = self.family._moments(params.family), 1 - params.zero_probs
        of_zeros = diagonal_matrices(kept * params.zero_probs * (diagonal(covariances) + means**2))
        return kept * means, kept[:, :, None] * kept[:, None] * covariances + of_zeros


def _without_zeros(rows: Rows) -> Rows:
    return rows._replace(x=jnp.where(rows.x == 0, jnp.nan, rows.x), gaps=len(rows.x))


def _of_zeros(params: ZeroInflatedParams) -> BernoulliParams:
    return BernoulliParams(params.zero_probs)


def _held_zeros(fixed: Fixed) -> Fixed:
    return Fixed(["probs"] * ("zero_probs" in fixed))
