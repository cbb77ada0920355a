"""The Dirichlet family, for shares of a whole."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.continuous import ratios
from latentmix.families.continuous.rules import LEAST_POSITIVE
from latentmix.families.discrete.tallies import partly_missing
from latentmix.families.exponential import CellSums
from latentmix.families.health.degeneracy import Health
from latentmix.families.health.isotropic import highest_concentration, isotropic_health
from latentmix.families.profiles import Profile
from latentmix.numerics.batching import namespace, select
from latentmix.numerics.coordinates import Steps, at_origin, grown
from latentmix.numerics.linalg import diagonal_matrices, einsum, inner, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import INNER_SIMPLEX, POSITIVE
from latentmix.parameters.fixed import Fixed

_OPERATIONS_PER_CELL = 40


class DirichletFamilyParams(NamedTuple):
    """Parameters of k components over d shares.

    Attributes:
        means: (k, d) which sum to one.
        concentrations: (k,) the sum of the usual parameters alpha, which are the means times this.
    """

    means: Float[Array, "k d"]
    concentrations: Float[Array, "k"]


@final
class DirichletFamily(Emission):
    """Rows of positive shares, such as a composition or a budget (Minka, 2000).

        x ~ Dirichlet(concentrations[j] * means[j])

    Each row is scaled to sum to one first, so percentages will do. The density is that of all shares but one,
    as in SciPy. A row that is drawn or imputed has the mean total of the fitted rows.
    """

    _columns: Columns = resolved()
    _mean_total: Float[Array, ""] = resolved()

    _parameters = DirichletFamilyParams(
        Parameter(("k", "columns"), INNER_SIMPLEX), Parameter(("k",), POSITIVE)
    )

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * (n_columns + 1), _OPERATIONS_PER_CELL * k * n_columns)

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.SIMPLEX] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        rule = (
            "DirichletFamily takes shares above zero; merge such columns, put a zero at half the least "
            "value that can be detected, or for counts use lm.Multinomial"
        )
        least = LEAST_POSITIVE * namespace(x).maximum(x.sum(0, keepdims=True), 1)
        return [partly_missing(x, "DirichletFamily"), Violation(x < least, rule)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if len(data.columns) < 2:
            raise ValueError(
                "DirichletFamily needs two columns or more; for one proportion use lm.BetaFamily()."
            )
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns, _mean_total=rows.means().sum())

    def _neutral_params(self, k: int) -> DirichletFamilyParams:
        centre = self._columns.centre
        return DirichletFamilyParams(
            jnp.tile(centre[None] / centre.sum(), (k, 1)), jnp.full(k, len(centre), centre.dtype)
        )

    def _start_coordinates(self, rows: Rows) -> Array:
        # The root of a share has about the same variance at any mean.
        return jnp.sqrt(rows.x / rows.x.sum(0, keepdims=True))

    def _kernel(self, params: DirichletFamilyParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), (means, concentrations) = params.means.shape, params
        shapes = means * concentrations[:, None]
        peaks = ratios.log_gamma_peak(shapes).sum(1) - ratios.log_gamma_peak(concentrations)

        def evaluate(block: Rows) -> Evaluation:
            x, observed = block.filled(1), block.observed[:1]
            x = x / x.sum(0, keepdims=True)
            terms = ratios.ratio_terms(means[:, :, None], x[None])
            log_prob = (
                peaks[:, None] - inner(shapes[:, :, None], terms[1], 1) - jnp.log(x).sum(0, keepdims=True)
            )

            def sums(resp: Array) -> CellSums:
                seen = (resp * observed)[:, None]
                return CellSums(resp.sum(1), (seen.sum(2), *(inner(seen, term, 2) for term in terms)))

            return Evaluation(log_prob * observed, sums)

        return Kernel(evaluate, 3 * k * (d + 1), 2 * d)

    def _update(
        self, params: DirichletFamilyParams, statistics: CellSums, fixed: Fixed, active: Active
    ) -> Any:
        mass, *totals = statistics.totals
        excess, deviances = ((total / safe_counts(mass)).T for total in totals)
        holds = "means" in fixed, "concentrations" in fixed
        means, concentrations = ratios.best_dirichlets(
            params.means.T, params.concentrations, excess, deviances, holds
        )
        highest = jnp.inf if holds[1] else highest_concentration(means, 1)
        new = DirichletFamilyParams(means.T, jnp.minimum(concentrations, highest))
        return select(has_weight(mass[:, 0]), new, params)

    def _recentred(
        self, statistics: CellSums, old: DirichletFamilyParams, new: DirichletFamilyParams
    ) -> CellSums:
        mass, excess, deviances = statistics.totals
        return statistics._replace(
            totals=(mass, *ratios.shifted_terms(mass, excess, deviances, old.means, new.means))
        )

    def _changes(self, old: DirichletFamilyParams, new: DirichletFamilyParams, shares: Array) -> list[Change]:
        of_means, of_concentration = _root_information(new)
        return [
            Change(jnp.log(new.means / old.means) * of_means, shares[:, None]),
            Change(jnp.log(new.concentrations / old.concentrations) * of_concentration, shares),
        ]

    def _apply_step(self, params: DirichletFamilyParams, steps: Steps, fixed: Fixed) -> DirichletFamilyParams:
        (means, concentrations), (of_means, of_concentration) = params, _root_information(at_origin(params))
        if "means" not in fixed:
            means = means * jnp.exp(steps.each(means.shape[1]) / of_means)
            means = means / means.sum(1, keepdims=True)
        if "concentrations" not in fixed:
            grown_by = jnp.exp(steps.each() / of_concentration)
            concentrations = jnp.minimum(concentrations * grown_by, highest_concentration(means, 1))
        return DirichletFamilyParams(means, concentrations)

    def _extrapolated(
        self, params: DirichletFamilyParams, by: DirichletFamilyParams
    ) -> DirichletFamilyParams:
        means, concentrations = jax.tree.map(grown, params, by)
        return DirichletFamilyParams(means / means.sum(1, keepdims=True), concentrations)

    def _health(self, params: DirichletFamilyParams, rows: Array) -> Health:
        (means, concentrations), d = params, params.means.shape[1]
        shares = concentrations / highest_concentration(means, 1)
        return isotropic_health(2 * jnp.sqrt(means), concentrations + 1, shares, d - 1, d)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        # The rows may be in any units, so a column has no density of its own.
        return [Profile("share", published.means)]

    def _sample(
        self, key: Array, params: DirichletFamilyParams, labels: Array, covariates: Array | None
    ) -> Array:
        shapes = (params.means * params.concentrations[:, None])[labels]
        shares = jax.random.dirichlet(key, shapes, dtype=shapes.dtype)
        return jnp.maximum(self._total * shares, 2 * tiny(shapes) * jnp.maximum(self._total, 1))

    @property
    def _total(self) -> Any:
        """Of a row that is drawn or imputed."""
        return 1.0 if self._mean_total is None else self._mean_total

    def _fill(self, params: DirichletFamilyParams, block: Rows, resp: Array) -> Array:
        return self._total * einsum("kd,kn->dn", params.means, resp)

    def _moments(self, params: DirichletFamilyParams) -> tuple[Array, Array]:
        means, concentrations = params
        products = diagonal_matrices(means) - means[:, :, None] * means[:, None]
        return self._total * means, self._total**2 * products / (concentrations[:, None, None] + 1)


def _root_information(params: DirichletFamilyParams) -> tuple[Array, float]:
    """About the logarithms of the means and of the concentration, roughly."""
    means, concentrations = params
    return jnp.sqrt(means * concentrations[:, None] + 1), ((means.shape[1] - 1) / 2) ** 0.5
