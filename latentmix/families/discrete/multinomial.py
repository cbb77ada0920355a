"""The multinomial family."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import (
    check_setting_shape,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.sparse import Cells, Sparse, products, weighted_sums
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.discrete.tallies import (
    IMPOSSIBLE,
    Tallies,
    count_deviances,
    hellinger,
    not_counts,
    off_zero,
    partly_missing,
    rate_floor,
    relative_change,
    ruled_out,
)
from latentmix.families.health.degeneracy import Health
from latentmix.families.priors import Dirichlet, check_prior
from latentmix.families.profiles import Profile
from latentmix.numerics.coordinates import Steps, on_simplex
from latentmix.numerics.linalg import diagonal_matrices, einsum, epsilon
from latentmix.numerics.probability import has_weight, log, safe_counts
from latentmix.numerics.pytree import resolved, static
from latentmix.numerics.special import log_factorial, log_poisson_peak
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import SIMPLEX
from latentmix.parameters.fixed import Fixed


class MultinomialParams(NamedTuple):
    """Parameters of k components over d columns of counts.

    Attributes:
        probs: (k, d) each column's share of a row's total.
    """

    probs: Float[Array, "k d"]


@final
class Multinomial(Emission):
    """Rows of counts, such as the words of a document, given each row's total (Nigam and others, 2000).

        P(x) = total! * product over c of probs[j, c]^x[c] / x[c]!

    Fitted probabilities are at least epsilon squared, so that any row has a finite score.

    Args:
        prior: a `Dirichlet`, which makes the fit MAP.
        trials: the total of a row that is sampled or imputed. By default, the data's mean total.
    """

    prior: Dirichlet | None = None
    trials: int | None = static(default=None)
    _columns: Columns = resolved()
    _means: Float[Array, "d"] = resolved()

    def __post_init__(self) -> None:
        check_prior(self.prior, Dirichlet)
        if self.trials is not None:
            vars(self)["trials"] = checked_count(self.trials, "trials", 1, 2**24)

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * n_columns, 16 * k * n_columns)

    @property
    def _parameters(self) -> Any:
        return MultinomialParams(Parameter(("k", "columns"), SIMPLEX))

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.GIVEN_TOTAL] * n_columns

    @property
    def _takes_sparse(self) -> bool:
        return True

    def _violations(self, x: Any) -> list[Violation]:
        return [not_counts(x, "Multinomial"), partly_missing(x, "Multinomial")]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if len(data.columns) < 2:
            raise ValueError(
                "Multinomial needs two columns or more; for one column of counts, use lm.Poisson."
            )
        if self.prior is not None:
            check_setting_shape(self.prior.concentration, (len(data.columns),), "the prior's concentration")
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns, _means=rows.means())

    def _neutral_params(self, k: int) -> MultinomialParams:
        return MultinomialParams(jnp.tile(jnp.full_like(self._means, 1 / len(self._means))[None], (k, 1)))

    def _start_coordinates(self, rows: Rows) -> Cells:
        # These coordinates give the Hellinger distance, which does not depend on a row's total count. A row
        # of zeros has no proportions, and so no position.
        if isinstance(rows.x, Sparse):
            return rows.x.scaled(1 / safe_counts(rows.x.totals())).mapped(jnp.sqrt)
        return jnp.sqrt(rows.x / rows.x.sum(0, keepdims=True))

    def _start(self, params: MultinomialParams, statistics: Tallies, fixed: Fixed, active: Active) -> Any:
        outcomes = off_zero(statistics.outcomes, 10 * statistics.counts[:, None] * self._means[None])
        return self._update(params, statistics._replace(outcomes=outcomes), fixed, active)

    def _kernel(self, params: MultinomialParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        k, d = params.probs.shape
        deviances = None if fast else count_deviances(params.probs)

        def evaluate(block: Rows) -> Evaluation:
            x = block.filled()
            if isinstance(x, Sparse):
                orders = log_factorial(x.totals()) - x.totals(log_factorial)
                log_prob = ruled_out(products(log(params.probs, IMPOSSIBLE), x)) + orders[None]
            elif deviances is None:
                log_prob = einsum("kd,dn->kn", jnp.log(params.probs), x)
            else:
                # Independent Poisson counts, given their total.
                totals = x.sum(0, keepdims=True)
                peaks = log_poisson_peak(x).sum(0, keepdims=True) - log_poisson_peak(totals)
                log_prob = peaks - deviances(x, totals)[0]
            return Evaluation(log_prob, lambda resp: Tallies(resp.sum(1), weighted_sums(resp, x)))

        return Kernel(evaluate, 2 * k if fast else 6 * k + 3 * d, 2 * d)

    def _fast_error(self, params: MultinomialParams) -> Array:
        probs = params.probs
        terms = self._means.sum() * (1 - xlogy(probs, probs).sum(1).min())
        return jnp.where(probs.min() > 0, epsilon(probs) * terms, jnp.inf)

    def _fast_omitted(self, block: Rows) -> Array:
        x = block.filled()
        return log_factorial(x.sum(0)) - log_factorial(x).sum(0)

    def _update(self, params: MultinomialParams, statistics: Tallies, fixed: Fixed, active: Active) -> Any:
        if "probs" in fixed:
            return params
        tallies = statistics.outcomes
        if self.prior is not None:
            tallies = jnp.maximum(tallies + self.prior._pseudo_counts(tallies), 0)
        totals = tallies.sum(1, keepdims=True)
        probs = jnp.where(has_weight(totals) & active[:, None], tallies / safe_counts(totals), params.probs)
        return MultinomialParams(jnp.maximum(probs, rate_floor(probs)))

    def _log_prior(self, params: MultinomialParams, active: Active) -> Array | float:
        if self.prior is None:
            return 0.0
        densities = self.prior._log_density(params.probs, params.probs > 0, floor=rate_floor(params.probs))
        return jnp.where(active, densities, 0).sum()

    def _changes(self, old: MultinomialParams, new: MultinomialParams, shares: Array) -> list[Change]:
        return [relative_change(old.probs, new.probs, shares[:, None] * self._means.sum())]

    def _apply_step(self, params: MultinomialParams, steps: Steps, fixed: Fixed) -> MultinomialParams:
        if "probs" in fixed:
            return params
        probs, steps = params.probs, steps._replace(counts=steps.counts * self._means.sum())
        possible = jnp.ones(probs.shape, bool)
        return MultinomialParams(on_simplex(probs, rate_floor(probs), possible, steps.each(probs.shape[1])))

    def _health(self, params: MultinomialParams, rows: Array) -> Health:
        return Health.of_bounded(hellinger(params.probs, self._means.sum()), len(rows), self._columns)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("share", published.probs)]

    def _sample(
        self, key: Array, params: MultinomialParams, labels: Array, covariates: Array | None
    ) -> Array:
        trials = jnp.full(len(labels), self._trials(), params.probs.dtype)
        return jax.random.multinomial(key, trials, params.probs[labels], dtype=params.probs.dtype)

    def _fill(self, params: MultinomialParams, block: Rows, resp: Array) -> Array:
        return self._trials() * einsum("kd,kn->dn", params.probs, resp)

    def _moments(self, params: MultinomialParams) -> tuple[Array, Array]:
        probs, trials = params.probs, self._trials()
        return trials * probs, trials * (diagonal_matrices(probs) - probs[:, :, None] * probs[:, None])

    def _trials(self) -> Any:
        if self.trials is None and self._means is None:
            raise ValueError(
                "the total count of a row is not known; use a fit's model, or lm.Multinomial(trials=...)."
            )
        return self.trials or jnp.round(self._means.sum())
