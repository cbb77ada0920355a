"""Generalized linear models: any family with a link, whose mean then follows covariates."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Link, Measure
from latentmix.families.covariates import Covariates
from latentmix.families.health.degeneracy import Health
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.newton import Quadratic
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import Parameter, describe
from latentmix.parameters.fixed import NOTHING, Fixed

# The Newton steps that take a start from the overall mean, and the cost in operations of the link function
# for one cell.
_START_STEPS, _LINK_OPERATIONS = 6, 100

_Coefficients = Float[Array, "k d 1+p"]


class RegressionParams(NamedTuple):
    """Parameters of k regressions of d columns on p covariates, on the scale of the link.

    Attributes:
        intercepts: (k, d).
        coefficients: (k, d, p), in the order of `on`, or else of the table.
    """

    intercepts: Float[Array, "k d"]
    coefficients: Float[Array, "k d p"]


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    gradient: Float[Array, "k d 1+p"]
    curvature: Float[Array, "k d 1+p 1+p"]

    @property
    def quadratic(self) -> Quadratic:
        return Quadratic(*(leaf.reshape(-1, *leaf.shape[2:]) for leaf in (self.gradient, self.curvature)))


@final
class Regression(Emission):
    """Components that are generalized linear models (Nelder and Wedderburn, 1972).

        link(mean of x[c]) = intercepts[j, c] + coefficients[j, c] @ covariates

    The M-step is one Newton step, which the fit shortens if it lowers the objective.

    Args:
        family: `Poisson()`, with the log link, or `Bernoulli()`, with the logit.
        on: the covariates, by name or by position. By default, those that no other part of the model names.

    Example:
        >>> import jax, numpy as np, latentmix as lm
        >>> model = lm.Mixture(lm.Regression(lm.Poisson()), k=1)
        >>> fit = lm.fit(jax.random.key(0), model, [1, 3, 9] * 2, covariates=[0, 1, 2] * 2)
        >>> round(float(np.exp(fit.params.components.coefficients[0, 0, 0])), 2)
        3.0
    """

    family: Any
    on: Any = None
    _columns: Columns = resolved()
    _levels: Float[Array, "d"] = resolved()
    """The link of each column's mean."""

    def __post_init__(self) -> None:
        if not isinstance(self.family, Emission) or self.family._link is None:
            raise TypeError(
                f"Regression takes lm.Poisson() or lm.Bernoulli(), without a prior, not {self.family!r:.60}; "
                "for a Gaussian response use lm.LinearRegression()."
            )
        vars(self)["on"] = Covariates.of(self.on, "on")

    def __repr__(self) -> str:
        return f"Regression({self.family}{f', on={self.on}' * (self.on.on is not None)})"

    @property
    def _of_family(self) -> Link:
        return self.family._link

    @property
    def _uses_covariates(self) -> bool:
        return True

    @property
    def _takes_newton_steps(self) -> bool:
        return True

    def _covariate_width(self, params: Any) -> int | None:
        return self.on._n_covariates

    def _cost(self, k: int, n_columns: int) -> Cost:
        size, each = 1 + (self.on.size or 1), k * n_columns
        return Cost(
            each * size**2, each * (2 * size**2 + _LINK_OPERATIONS), 16 * each * size**3, _START_STEPS
        )

    def _takes(self, n_columns: int) -> list[CellKind]:
        return self.family._takes(n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return self.family._measures(n_columns)

    def _violations(self, x: Any) -> list[Violation]:
        return self.family._violations(x)

    @property
    def _parameters(self) -> Any:
        return RegressionParams(
            Parameter(("k", "columns")), Parameter(("k", "columns", self.on.size or "slopes"))
        )

    def _inspect(self, data: Inspection, params: Any) -> Self:
        family = self._replace(family=self.family._inspect(data, None), on=self.on.inspected(data))
        if params is not None:
            describe(family._parameters, params, "the regression's parameters")
        return family

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        levels = self._of_family.of_mean(rows.means())
        return self._replace(on=self.on.resolved_on(rows), _columns=columns, _levels=levels)

    def _to_working(self, params: RegressionParams) -> _Coefficients:
        return self.on.to_working(*params)

    def _publish(self, params: _Coefficients) -> RegressionParams:
        return RegressionParams(*self.on.publish(params))

    def _neutral_params(self, k: int) -> _Coefficients:
        return jnp.pad(jnp.tile(self._levels[None, :, None], (k, 1, 1)), [(0, 0), (0, 0), (0, self.on.size)])

    def _start_coordinates(self, rows: Rows) -> Array:
        """Each row's pull on one regression through them all: it parts parallel curves, and crossing ones."""

        def refit(_: Array, params: _Coefficients) -> _Coefficients:
            sums = self._kernel(params, False, rows.gaps).evaluate(rows).sums(rows.weights[None])
            return self._update(params, sums, NOTHING, jnp.ones(1, bool))

        params, link = jax.lax.fori_loop(0, _START_STEPS, refit, self._neutral_params(1)), self._of_family
        design, (predictors,) = self._predictors(params, rows.covariates)
        information = jnp.maximum(link.information(predictors), tiny(design) ** 0.5)
        residuals = jnp.arcsinh(link.score(predictors, rows.x) * jax.lax.rsqrt(information))
        pulls = residuals[:, None] * jnp.tanh(design[None, 1:]) / (len(design) - 1) ** 0.5
        return jnp.concatenate([residuals, pulls.reshape(-1, len(rows.weights))])

    def _kernel(self, params: _Coefficients, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d, size), link = params.shape, self._of_family

        def evaluate(block: Rows) -> Evaluation:
            design, predictors = self._predictors(params, block.covariates)
            x, observed = block.filled()[None], block.observed[None]

            def sums(resp: Array) -> _Sums:
                weights, products = resp[:, None] * observed, design[:, None] * design[None]
                gradient = einsum("kdn,pn->kdp", weights * link.score(predictors, x), design)
                curvature = einsum("kdn,pqn->kdpq", weights * link.information(predictors), products)
                return _Sums(resp.sum(1), gradient, curvature)

            return Evaluation((observed * link.log_prob(predictors, x)).sum(1), sums)

        return Kernel(evaluate, 6 * k * d, size * (size + 1))

    def _update(
        self, params: _Coefficients, statistics: _Sums, fixed: Fixed, active: Active
    ) -> _Coefficients:
        if not (basis := self.on.free_directions(fixed)).size:
            return params
        quadratic = statistics.quadratic
        return params + quadratic.step(basis, quadratic.curvature[:, 0, 0]).reshape(params.shape)

    def _recentred(self, statistics: _Sums, old: _Coefficients, new: _Coefficients) -> _Sums:
        gradient, _ = statistics.quadratic.recentred((new - old).reshape(-1, old.shape[2]))
        return statistics._replace(gradient=gradient.reshape(old.shape))

    def _changes(self, old: _Coefficients, new: _Coefficients, shares: Array) -> list[Change]:
        """Only rows can tell how much a change matters."""
        return []

    def _extrapolated(self, params: _Coefficients, by: _Coefficients) -> _Coefficients:
        return params + by

    def _apply_step(self, params: _Coefficients, steps: Steps, fixed: Fixed) -> _Coefficients:
        basis, information = self.on.free_directions(fixed), self._of_family.information(self._levels)
        units = jax.lax.rsqrt(at_origin(information))[None, :, None]
        return params + einsum("kdf,pf->kdp", units * steps.each(params.shape[1], basis.shape[1]), basis)

    def _health(self, params: _Coefficients, rows: Array) -> Health:
        information = self._of_family.information(self._levels)[None, :, None]

        def divergence(hosts: Array) -> Array:
            return (information * (params - params[hosts]) ** 2).sum((1, 2))

        return Health.of_bounded(divergence, len(rows), self._columns)._replace(
            rows_needed=2 * params.shape[2]
        )

    def _sample(self, key: Array, params: _Coefficients, labels: Array, covariates: Any) -> Array:
        design = self.on.design(covariates.T, params.shape[2] - 1)
        return self._of_family.draw(key, einsum("ndp,pn->nd", params[labels], design))

    def _fill(self, params: _Coefficients, block: Rows, resp: Array) -> Array:
        means = self._of_family.mean(self._predictors(params, block.covariates)[1])
        return (resp[:, None] * means).sum(0)

    def _predictors(self, params: _Coefficients, covariates: Any) -> tuple[Array, Float[Array, "k d rows"]]:
        """With the design matrix first."""
        design = self.on.design(covariates, params.shape[2] - 1)
        return design, einsum("kdp,pn->kdn", params, design)
