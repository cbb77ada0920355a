"""The Bernoulli family."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, column_label
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import check_setting_shape
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.sparse import Sparse, products, weighted_sums
from latentmix.families.base import Active, Change, Cost, Evaluation, Fast, Kernel, Measure
from latentmix.families.cells import CellFamily
from latentmix.families.discrete.tallies import (
    IMPOSSIBLE,
    Tallies,
    hellinger,
    off_zero,
    relative_change,
    ruled_out,
)
from latentmix.families.health.degeneracy import Health
from latentmix.families.priors import Beta, check_prior, spread_like
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.coordinates import Steps, between
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.probability import has_weight, log, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import PROBABILITY
from latentmix.parameters.fixed import Fixed


class BernoulliParams(NamedTuple):
    """Parameters of k components over d binary columns.

    Attributes:
        probs: (k, d) the probability of a one.
    """

    probs: Float[Array, "k d"]


@final
class Bernoulli(CellFamily):
    """Columns of zeros and ones, independent within a component (Lazarsfeld and Henry, 1968).

        P(x[c] = 1) = probs[j, c]

    Fitted probabilities stay one epsilon from 0 and 1, so that any row has a finite score.

    Args:
        prior: a `Beta`, which makes the fit MAP.
    """

    prior: Beta | None = None

    def __post_init__(self) -> None:
        check_prior(self.prior, Beta)

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * n_columns, 8 * k * n_columns)

    def _n_outcomes(self, n_columns: int) -> float:
        return 2.0 ** min(n_columns, 1000)

    @property
    def _parameters(self) -> Any:
        return BernoulliParams(Parameter(("k", "columns"), PROBABILITY))

    def _from_means(self, means: Array) -> BernoulliParams:
        return BernoulliParams(jnp.clip(means, epsilon(means), 1 - epsilon(means)))

    def _cell_moments(self, params: BernoulliParams) -> tuple[Array, Array]:
        return params.probs, params.probs * (1 - params.probs)

    def _draw(self, key: Array, params: BernoulliParams) -> Array:
        return jax.random.bernoulli(key, params.probs, mode="high")

    def _takes(self, n_columns: int) -> list[CellKind]:
        return [CellKind.CATEGORIES] * n_columns

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.PROBABILITY] * n_columns

    @property
    def _takes_sparse(self) -> bool:
        return True

    def _violations(self, x: Any) -> list[Violation]:
        cells = (x != 0) & (x != 1) & (x == x)
        remedy = "so recode the column, or use lm.Categorical for more codes and lm.Binomial for proportions"
        return [Violation(cells, f"Bernoulli takes 0 and 1, {remedy}")]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        _check_two_categories(data)
        if self.prior is not None:
            check_setting_shape(self.prior.a, (len(data.columns),), "the prior's a")
            check_setting_shape(self.prior.b, (len(data.columns),), "the prior's b")
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    def _neutral_params(self, k: int) -> BernoulliParams:
        return BernoulliParams(jnp.tile(jnp.full_like(self._columns.centre, 0.5)[None], (k, 1)))

    def _start_coordinates(self, rows: Rows) -> Array:
        return rows.x

    def _start(
        self, params: BernoulliParams, statistics: Tallies, fixed: Fixed, active: Active
    ) -> BernoulliParams:
        outcomes = off_zero(statistics.outcomes, statistics.outcomes.sum(1, keepdims=True))
        return self._update(params, statistics._replace(outcomes=outcomes), fixed, active)

    def _kernel(self, params: BernoulliParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), probs = params.probs.shape, params.probs
        if fast and not gaps:
            return _fast_kernel(probs)
        logs = log(_both(probs).reshape(k, 2 * d), at_zero=IMPOSSIBLE)

        def evaluate(block: Rows) -> Evaluation:
            if isinstance(block.x, Sparse):
                return _evaluate_sparse(probs, block.x)
            # A missing cell equals neither.
            indicators = (block.x[None] == jnp.arange(2, dtype=probs.dtype)[:, None, None]).reshape(2 * d, -1)
            indicators = indicators.astype(probs.dtype)
            return Evaluation(
                ruled_out(einsum("kt,tn->kn", logs, indicators)),
                lambda resp: Tallies(resp.sum(1), einsum("kn,tn->kt", resp, indicators).reshape(k, 2, d)),
            )

        return Kernel(evaluate, 2 * k, 2 * d)

    def _fast_error(self, params: BernoulliParams) -> Array:
        probs = params.probs
        return jnp.where(probs.min() > 0, -epsilon(probs) * jnp.log1p(-probs).sum(1).min(), jnp.inf)

    def _update(
        self, params: BernoulliParams, statistics: Tallies, fixed: Fixed, active: Active
    ) -> BernoulliParams:
        if "probs" in fixed:
            return params
        zeros, ones = statistics.outcomes[:, 0], statistics.outcomes[:, 1]
        if self.prior is not None:
            ones = jnp.maximum(ones + (spread_like(self.prior.a, ones) - 1), 0)
            zeros = jnp.maximum(zeros + (spread_like(self.prior.b, ones) - 1), 0)
        probs = jnp.where(
            has_weight(ones + zeros) & active[:, None], ones / safe_counts(ones + zeros), params.probs
        )
        return self._from_means(probs)

    def _log_prior(self, params: BernoulliParams, active: Active) -> Array | float:
        if self.prior is None:
            return 0.0
        densities = self.prior._log_density(params.probs, floor=epsilon(params.probs))
        return jnp.where(active[:, None], densities, 0).sum()

    def _changes(self, old: BernoulliParams, new: BernoulliParams, shares: Array) -> list[Change]:
        return [relative_change(_both(old.probs), _both(new.probs), shares[:, None, None])]

    def _apply_step(self, params: BernoulliParams, steps: Steps, fixed: Fixed) -> BernoulliParams:
        if "probs" in fixed:
            return params
        probs = params.probs
        return BernoulliParams(between(probs, epsilon(probs), 1 - epsilon(probs), steps.each(probs.shape[1])))

    def _extrapolated(self, params: BernoulliParams, by: BernoulliParams) -> BernoulliParams:
        return BernoulliParams(jnp.clip(params.probs + by.probs, params.probs / 2, (1 + params.probs) / 2))

    def _health(self, params: BernoulliParams, rows: Array) -> Health:
        return Health.of_bounded(hellinger(_both(params.probs)), len(rows), self._columns)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("binary", published.probs, lambda i: from_scipy("bernoulli", published.probs[:, i]))]


def _check_two_categories(data: Inspection) -> None:
    """A lone category has the code 0 whatever it means, and leaves a one with no name."""
    header = data.given.header
    for column in data.columns:
        if header is not None and len(categories := header.categories[column] or ()) == 1:
            raise ValueError(
                f"x has only the category {categories[0]!r:.60} in {column_label(column, header)}, but "
                "Bernoulli needs two; make it a categorical column that declares both, or drop it."
            )


def _both(probs: Float[Array, "k d"]) -> Float[Array, "k 2 d"]:
    return jnp.stack([1 - probs, probs], axis=1)


def _evaluate_sparse(probs: Float[Array, "k d"], x: Sparse) -> Evaluation:
    log_zeros, certain = log(1 - probs, 0), (probs == 1).astype(probs.dtype)
    log_zeros = jnp.where(probs < 0.5, jnp.log1p(-jnp.minimum(probs, 0.5)), log_zeros)
    slopes = jnp.vstack([log(probs, 0) - log_zeros, (probs == 0).astype(probs.dtype) - certain])
    log_prob, contradictions = jnp.split(
        products(slopes, x) + jnp.vstack([log_zeros, certain]).sum(1, keepdims=True), 2
    )

    def sums(resp: Array) -> Tallies:
        return _from_ones((resp.sum(1), weighted_sums(resp, x)))

    return Evaluation(jnp.where(contradictions > 0, -jnp.inf, log_prob), sums)


def _from_ones(totals: tuple[Array, Array]) -> Tallies:
    counts, ones = totals
    return Tallies(counts, jnp.stack([jnp.maximum(counts[:, None] - ones, 0), ones], axis=1))


def _fast_kernel(probs: Float[Array, "k d"]) -> Kernel[Evaluation]:
    """Half the arithmetic: the zeros are what the ones leave."""
    log_zeros = jnp.log1p(-probs)
    logits, constants = log(probs) - log_zeros, log_zeros.sum(1, keepdims=True)

    def evaluate(block: Rows) -> Evaluation:
        log_prob = einsum("kd,dn->kn", logits, block.x) + constants
        return Evaluation(log_prob, lambda resp: (resp.sum(1), einsum("kn,dn->kd", resp, block.x)))

    return Kernel(evaluate, 2 * len(probs), probs.shape[1], _from_ones)
