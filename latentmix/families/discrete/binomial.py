"""The binomial family, for successes out of some trials."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.frames.header import column_label
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.cells import CellFamily
from latentmix.families.covariates import Covariates
from latentmix.families.discrete.bernoulli import Bernoulli, BernoulliParams
from latentmix.families.discrete.tallies import Tallies, not_counts
from latentmix.families.priors import Beta, check_prior
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.batching import is_traced
from latentmix.numerics.linalg import einsum, epsilon, tiny
from latentmix.numerics.pytree import resolved, static
from latentmix.numerics.special import deviance, less_product, log_poisson_peak
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import PROBABILITY
from latentmix.parameters.fixed import Fixed

# Float32 holds every whole number up to this.
_MOST_TRIALS = 2**24


class BinomialParams(NamedTuple):
    """Parameters of k components over d columns of successes.

    Attributes:
        probs: (k, d) the probability of success in one trial.
    """

    probs: Float[Array, "k d"]


@final
class Binomial(CellFamily):
    """Columns of successes in a known number of trials, independent within a component (Blischke, 1964).

        P(x[c] = s) = choose(n, s) * probs[j, c]^s * (1 - probs[j, c])^(n - s)

    Args:
        trials: n, as one number or one for each column.
        trials_on: in place of `trials`, the name or position of the covariate that holds each row's n,
            or one for each column.
        prior: a `Beta`, which makes the fit MAP.
    """

    trials: Any = static(default=None)
    trials_on: Any = None
    prior: Beta | None = None
    _mean_trials: Float[Array, "d"] = resolved()

    _parameters = BinomialParams(Parameter(("k", "columns"), PROBABILITY))

    def __post_init__(self) -> None:
        check_prior(self.prior, Beta)
        if (self.trials is None) == (self.trials_on is None):
            raise ValueError(
                'Binomial needs either trials=10, or trials_on="name" for a column of covariates.'
            )
        if self.trials is None:
            vars(self)["trials_on"] = Covariates.of(self.trials_on, "trials_on")
            return
        sizes = tuple(checked_count(n, "trials", 1, _MOST_TRIALS) for n in np.ravel(self.trials))
        vars(self)["trials"] = sizes if np.ndim(self.trials) else sizes[0]

    @property
    def _uses_covariates(self) -> bool:
        return self.trials is None

    def _covariate_width(self, params: Any) -> int | None:
        return self.trials_on._n_covariates if self._uses_covariates else 0

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.PROBABILITY] * n_columns

    def _n_outcomes(self, n_columns: int) -> float:
        sizes = np.full(1, np.inf) if self._uses_covariates else self._trials(None, n_columns, float) + 1
        return float(2.0 ** np.minimum(np.log2(sizes).sum(), 1000).round(9))

    def _violations(self, x: Any) -> list[Violation]:
        if self._uses_covariates:
            return [not_counts(x, "Binomial")]
        rule = f"Binomial takes at most trials={self.trials} successes; correct the cell, or raise trials"
        return [not_counts(x, "Binomial"), Violation(x > self._trials(None, len(x), x.dtype), rule)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        Bernoulli(self.prior)._inspect(data, None)
        if not self._uses_covariates:
            return self
        family = self._replace(trials_on=self.trials_on.of_numbers(data, "trials_on"))
        if not is_traced(data.given):
            data.combined(lambda given: family._check_trials(given, data.columns), lambda *_: None)
        return family

    def _check_trials(self, given: Observations, columns: tuple[int, ...]) -> None:
        x = np.asarray(given.x)[:, list(columns)].T
        n = self._trials(np.asarray(given.covariates).T, len(x), float)
        for row, column in np.argwhere(((x > n) | (n % 1 > 0) & (x == x)).T & (given.weights > 0)[:, None])[
            :1
        ]:
            raise ValueError(
                f"x has {x[column, row]:g} successes at row {row}, "
                f"{column_label(columns[column], given.header)}, out of {n[column, row]:g} trials; "
                "the trials must be a whole number, and at least the successes."
            )

    def _trials(self, covariates: Any, d: int, dtype: Any) -> Any:
        """(d, #rows)."""
        n = np.array(self.trials, dtype).reshape(-1, 1) if self.trials else self.trials_on.used(covariates)
        if len(n) not in (1, d):
            raise ValueError(
                f"Binomial has trials for {len(n)} columns, but x has {d}; give one, or one each."
            )
        return n.repeat(d // len(n), 0)

    def _resolve(self, columns: Any, rows: Any, k: int) -> Self:
        def of_trials(part: Rows) -> Rows:
            n = self._trials(part.covariates, len(part.x), part.x.dtype)
            return Rows(jnp.broadcast_to(n, part.x.shape), part.weights)

        return self._replace(_columns=columns, _mean_trials=of_trials(rows.outline).means())

    def _neutral_params(self, k: int) -> BinomialParams:
        return BinomialParams(jnp.tile(jnp.full_like(self._columns.centre, 0.5)[None], (k, 1)))

    def _start_coordinates(self, rows: Rows) -> Array:
        # This angle has about the same variance at any probability.
        n = self._trials(rows.covariates, len(rows.x), rows.x.dtype)
        return jnp.arcsin(jnp.sqrt((rows.x + 3 / 8) / (n + 3 / 4))) * jnp.sqrt(self._mean_trials + 1)[:, None]

    def _outcomes(self, block: Rows) -> Float[Array, "2 d rows"]:
        """The failures and the successes, which are zero in a missing cell."""
        n, x = self._trials(block.covariates, len(block.x), block.x.dtype), block.filled()
        return jnp.stack([(n - x) * block.observed, x])

    def _kernel(self, params: BinomialParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), p = params.probs.shape, params.probs[:, :, None]
        logs = jnp.stack([jnp.log1p(-params.probs), jnp.log(params.probs)], 1)

        def exactly(failures: Array, successes: Array) -> Array:
            """In deviances (Loader, 2000), which do not cancel at large counts."""
            n = failures + successes
            excess = less_product(successes, n, p)
            peaks = log_poisson_peak(successes) + log_poisson_peak(failures) - log_poisson_peak(n)
            cells = peaks - deviance(successes, n * p, excess) - deviance(failures, n * (1 - p), -excess)
            return jnp.where(failures < 0, -jnp.inf, cells).sum(1)

        def evaluate(block: Rows) -> Evaluation:
            both = self._outcomes(block)
            log_prob = einsum("kod,odn->kn", logs, both) if fast else exactly(both[:1], both[1:])
            return Evaluation(log_prob, lambda resp: Tallies(resp.sum(1), einsum("kn,odn->kod", resp, both)))

        return Kernel(evaluate, 2 * k * (1 if fast else 2 * d), 4 * d)

    def _fast_error(self, params: BinomialParams) -> Array:
        p = params.probs
        entropies = -(p * jnp.log(p) + (1 - p) * jnp.log1p(-p))
        return epsilon(p) * (self._mean_trials[None] * entropies).sum(1).max()

    def _fast_omitted(self, block: Rows) -> Array:
        failures, successes = self._outcomes(block)
        logs = [jax.scipy.special.gammaln(count + 1) for count in (failures + successes, failures, successes)]
        return (logs[0] - logs[1] - logs[2]).sum(0)

    @property
    def _of_one_trial(self) -> Bernoulli:
        return Bernoulli(self.prior)

    def _start(
        self, params: BinomialParams, statistics: Tallies, fixed: Fixed, active: Active
    ) -> BinomialParams:
        return BinomialParams(*self._of_one_trial._start(BernoulliParams(*params), statistics, fixed, active))

    def _update(
        self, params: BinomialParams, statistics: Tallies, fixed: Fixed, active: Active
    ) -> BinomialParams:
        return BinomialParams(
            *self._of_one_trial._update(BernoulliParams(*params), statistics, fixed, active)
        )

    def _log_prior(self, params: BinomialParams, active: Active) -> Array | float:
        return self._of_one_trial._log_prior(BernoulliParams(*params), active)

    def _log_zero_probs(self, params: BinomialParams) -> Array:
        return self._trials(None, params.probs.shape[1], params.probs.dtype).T * jnp.log1p(-params.probs)

    def _errors(self, params: BinomialParams) -> BinomialParams:
        p = params.probs
        return BinomialParams(jnp.sqrt(p * (1 - p) / jnp.maximum(self._mean_trials[None], 1) + tiny(p)))

    def _cell_moments(self, params: BinomialParams) -> tuple[Array, Array]:
        p = params.probs
        n = self._trials(None, p.shape[1], p.dtype).T
        return n * p, n * p * (1 - p)

    def _moments(self, params: BinomialParams) -> tuple[Array, Array]:
        return Emission._moments(self, params) if self._uses_covariates else super()._moments(params)

    def _draw(self, key: Array, params: BinomialParams) -> Array:
        return self._sample(key, params, jnp.arange(len(params.probs)), None)

    def _sample(self, key: Array, params: BinomialParams, labels: Array, covariates: Array | None) -> Array:
        p = params.probs[labels]
        n = self._trials(None if covariates is None else covariates.T, p.shape[1], p.dtype).T
        return jax.random.binomial(key, jnp.broadcast_to(n, p.shape), p, dtype=p.dtype)

    def _fill(self, params: BinomialParams, block: Rows, resp: Array) -> Array:
        return self._trials(block.covariates, len(block.x), resp.dtype) * einsum(
            "kd,kn->dn", params.probs, resp
        )

    def _given(self, published: Any, row: Rows, kept: tuple[int, ...]) -> tuple[Emission, Any]:
        n = np.asarray(self._trials(row.covariates, len(row.x), float))[list(kept), 0]
        return Binomial(n.astype(int)), BinomialParams(published.probs[:, np.array(kept)])

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        if self._uses_covariates:
            return [Profile("point", published.probs)]
        p, n = published.probs, self._trials(None, n_columns, float).T
        return [
            Profile("count", n * p, lambda i: from_scipy("binom", int(n[0, i]), p[:, i]), n * p * (1 - p))
        ]
