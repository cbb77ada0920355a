"""The Gaussian family."""

from dataclasses import replace
from typing import Any, NamedTuple, Self, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, with_floors_under
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import (
    check_setting_shape,
    checked_setting,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.rounding import Rounding, find_rounding, no_rounding
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, FastWith, Kernel
from latentmix.families.gaussian.default_scale import Flat
from latentmix.families.gaussian.dense import Dense
from latentmix.families.gaussian.diagonal import Diagonal
from latentmix.families.gaussian.low_rank import LowRank
from latentmix.families.gaussian.mostly_fast import mostly_fast_kernel
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.gaussian.rooted import Rooted
from latentmix.families.gaussian.spectra import CODES, Code, Constraint
from latentmix.families.gaussian.structure import CLEARANCE, Distances, Factored, Limits, Structure
from latentmix.families.health.collapse import Widths
from latentmix.families.health.degeneracy import Health, Relation, loses_detail
from latentmix.families.priors import check_prior, spread_like
from latentmix.families.profiles import Profile, elliptical
from latentmix.numerics.batching import take
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import one_hot
from latentmix.numerics.pytree import resolved, static, unsaved
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

_ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
_ROOTED: dict[str, Rooted] = {
    name: (Diagonal if code.endswith("I") else Dense)(Code(*code), Constraint.of(Code(*code)))
    for name, code in (_ALIASES | {code: code for code in CODES}).items()
}
# An added variance above this share of a column's own is meant to smooth, and hides no collapse.
_MERE_FLOOR = 1e-4


def code_of(covariance: Any) -> Any:
    """mclust's name for a structure, if it has one."""
    return _ALIASES.get(covariance, covariance) if isinstance(covariance, str) else None


class GaussianParams(NamedTuple):
    """Parameters of k Gaussians over d columns.

    Attributes:
        means: (k, d).
        covariances: (k, d, d) if full, (d, d) if tied, (k, d) if diag, (k,) if spherical. A code has
            the shape of the narrowest of these that contains it. `LowRank` has `LowRankCovariances`.
    """

    means: Float[Array, "k d"]
    covariances: Any


@final
class Gaussian(Emission):
    """Multivariate normal components, with the covariance structures of Celeux and Govaert (1995).

        x ~ N(means[j], covariances[j])

    Args:
        covariance: `"full"` for any covariance, `"tied"` for one that all components share, `"diag"`
            for a variance per column, `"spherical"` for one variance per component, one of mclust's
            14 codes such as `"VEV"`, or `LowRank(rank)`.
        prior: a `NormalInverseWishart`, which makes the fit MAP. `LowRank` takes none.
        min_variance: a floor in the data's units: one number, or one for each column. It holds in
            every direction. For `LowRank` it is a floor on the noise. It replaces the default floor of
            a rounded column, which is the lesser of its step squared over 12 and its own variance.

    Example:
        >>> import latentmix as lm
        >>> lm.Mixture(lm.Gaussian("diag"), k=3)
        Mixture(family=Gaussian(covariance='diag'), k=3)
    """

    covariance: str | LowRank = static(default="full")
    prior: NormalInverseWishart | None = None
    min_variance: Any = None
    _columns: Columns = resolved()
    _rounding: Rounding | None = resolved()
    """None where the user chose a floor, and in a factor model, whose noise may rightly vanish."""
    _added_variance: Any = resolved()
    """What each M-step adds to every variance. Only the estimators set it, for `reg_covar`."""
    _flat: Flat | None = resolved()
    """For a variational fit with the default scale: the directions that its model leaves out."""
    _constraint: Constraint | None = unsaved(is_static=False)
    """In a generic family, that of the code for which it stands in."""

    def __post_init__(self) -> None:
        is_low_rank = isinstance(self.covariance, LowRank)
        if not is_low_rank and (not isinstance(self.covariance, str) or self.covariance not in _ROOTED):
            raise ValueError(
                f"covariance must be one of {list(_ROOTED)} or lm.LowRank(rank), not {self.covariance!r:.60}."
            )
        check_prior(self.prior, NormalInverseWishart)
        if is_low_rank and self.prior is not None:
            raise ValueError("LowRank has no conjugate prior; use min_variance to keep its noise off zero.")
        if self.min_variance is not None:
            vars(self)["min_variance"] = checked_setting(self.min_variance, "min_variance", most_dimensions=1)
            if not is_low_rank and self._rooted.code.is_mixed:
                raise ValueError(
                    f"min_variance would break the constraint {self.covariance!r}; "
                    "use prior=lm.NormalInverseWishart() instead."
                )

    @property
    def _structure(self) -> Structure:
        return self.covariance._structure if isinstance(self.covariance, LowRank) else self._rooted

    @property
    def _rooted(self) -> Rooted:
        rooted = _ROOTED[str(self.covariance)]
        return rooted if self._constraint is None else replace(rooted, constraint=self._constraint)

    def _generic(self) -> Self:
        """The six diagonal codes differ only in their M-steps, and so do the six constrained dense ones."""
        if isinstance(self.covariance, LowRank) or self.prior is not None or self.min_variance is not None:
            return self
        rooted = self._rooted
        if isinstance(rooted, Dense) and not rooted.is_constrained:
            return self._replace(covariance="".join(rooted.code))
        constraint = Constraint(*map(np.asarray, rooted.constraint))
        return self._replace(covariance="VEV" if isinstance(rooted, Dense) else "VVI", _constraint=constraint)

    def _resolved_like(self, generic: Self) -> Self:
        return generic._replace(covariance=self.covariance, _constraint=None)

    def _params_from_generic(self, published: GaussianParams) -> GaussianParams:
        is_spherical = isinstance(self._structure, Diagonal) and self._structure.spherical
        if is_spherical and published.covariances.ndim == published.means.ndim:
            return published._replace(covariances=published.covariances[..., 0])
        return published

    def _cost(self, k: int, n_columns: int) -> Cost:
        return self._structure.cost(k, n_columns)

    @property
    def _parameters(self) -> Any:
        return GaussianParams(Parameter(("k", "columns")), self._structure.parameters)

    def _inspect(self, data: Inspection, params: Any) -> Self:
        d = len(data.columns)
        self._structure.check_fit(d)
        check_setting_shape(self.min_variance, (d,), "min_variance")
        if self.prior is not None:
            self.prior._check_fit(self._rooted.code, d)
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        prior = None if self.prior is None else self.prior._resolve(self._rooted.code, columns, rows, k)
        if self._added_variance is not None:
            # A prior's own rows dilute what is added.
            columns = with_floors_under(columns, self._added_variance / (1 if prior is None else prior.dof))
        # A single component has the columns' own variances, so it needs no floor for rounded columns.
        rounding = self._find_rounding(columns, rows, k > 1)
        return self._replace(_columns=columns, _rounding=rounding, prior=prior)

    def _find_rounding(self, columns: Columns, rows: Data, is_needed: Any) -> Rounding | None:
        if self.min_variance is not None or self._added_variance is not None:
            return None
        return no_rounding(columns) if is_needed is False else find_rounding(rows, columns).only_if(is_needed)

    def _to_working(self, params: GaussianParams) -> Factored:
        return self._factored(params.means, self._structure.factor(params.covariances, params.means.shape[1]))

    def _publish(self, params: Factored) -> GaussianParams:
        return GaussianParams(params.means, self._structure.covariances(params.factors))

    def _neutral_params(self, k: int) -> Factored:
        means = jnp.tile(self._columns.centre[None], (k, 1))
        if self.prior is not None and self._has_prior_locations:
            means = self.prior._means_of(k)
        return self._factored(means, self._structure.neutral(self._columns, k))

    @property
    def _has_prior_locations(self) -> bool:
        return self.prior is not None and np.ndim(self.prior.mean) == 2

    @property
    def _is_exchangeable(self) -> bool:
        return not self._has_prior_locations

    def _of_components(self, index: Any) -> Self:
        if self.prior is None or self._is_exchangeable:
            return self
        return self._replace(prior=self.prior._replace(mean=self.prior.mean[index]))

    def _start_coordinates(self, rows: Rows) -> Array:
        return (rows.x - self._columns.centre[:, None]) / self._structure.start_scales(self._columns)[:, None]

    def _distances(self, params: Factored, fast: Fast, gaps: int) -> Kernel[Distances]:
        structure = self._structure
        if gaps and not structure.is_fast_with_gaps:
            fast = False
        if isinstance(fast, FastWith) and fast.exceptions is not None:
            return mostly_fast_kernel(structure, params, self._columns, fast, gaps)
        return structure.kernel(params, self._columns, fast, gaps)

    def _kernel(self, params: Factored, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        kernel = self._distances(params, fast, gaps)

        def evaluate(block: Rows) -> Evaluation:
            log_normalisers, squares, sums = kernel.evaluate(block)
            return Evaluation(log_normalisers - 0.5 * squares, lambda resp: sums(resp, resp))

        return Kernel(evaluate, kernel.per_lane, kernel.shared, kernel.statistics)

    def _fast_error(self, params: Factored) -> Array:
        return self._structure.fast_error(params, self._columns)

    def _tensor_core_terms(self, params: Factored) -> int:
        return self._structure.tensor_core_terms(params.means.shape[1])

    def _update(self, params: Factored, statistics: Any, fixed: Fixed, active: Active) -> Factored:
        statistics = self._widened(params, statistics)
        if self.prior is not None:
            statistics = self.prior._add_to(statistics, self._rooted, params, active)
        return self._structure.improve(params, statistics, self._limits(params, fixed))

    def _recentred(self, statistics: Any, old: Factored, new: Factored) -> Any:
        return self._structure.recentred(statistics, old, new)

    def _log_prior(self, params: Factored, active: Active) -> Array | float:
        return 0.0 if self.prior is None else self.prior._log_density(self._rooted, params, active)

    def _unranked(self, params: Factored, active: Active) -> Array | float:
        # The prior's density is highest for a narrow component with no rows, so ranking starts by it would
        # favour those with tiny components.
        # But only its density of the means tells whether components have the numbers that it gave them.
        if self.prior is None or self._is_exchangeable:
            return self._log_prior(params, active)
        distances = self.prior.shrinkage * self.prior._squared_distances(self._rooted, params)
        return self._log_prior(params, active) + jnp.where(active, distances, 0).sum() / 2

    def _changes(self, old: Factored, new: Factored, shares: Array) -> list[Change]:
        steps = self._structure.whiten(old.whiteners, new.less(old)[:, :, None])[:, :, 0]
        return [Change(steps, shares[:, None]), *self._structure.changes(old, new, shares)]

    def _apply_step(self, params: Factored, steps: Steps, fixed: Fixed) -> Factored:
        return self._structure.moved(params, steps, self._limits(params, fixed))

    def _extrapolated(self, params: Factored, by: Factored) -> Factored:
        factors = self._structure.extrapolated(params.factors, by.factors)
        return self._structure.with_factors(params.moved(by.means + by.remainders), factors)

    def _interior_start(self, params: Factored, fixed: Fixed) -> Factored:
        if "covariances" in fixed:
            return params
        return self._structure.interior_start(params, self._limits(params, fixed, margin=CLEARANCE))

    def _ridges(self, params: Factored, counts: Array) -> Float[Array, "#k d"]:
        """The most that is added to each variance against numerical collapse."""
        ridges = self._structure.held_up(params, counts, self._columns)
        if self._added_variance is None:
            return ridges
        return ridges + jnp.minimum(self._added_variance, _MERE_FLOOR * self._columns.spread**2)[None]

    def _ridge_shares(self, params: Factored, counts: Array) -> Float[Array, "k d"]:
        """Summed over columns, this counts the directions that only a ridge holds open."""
        shares = self._ridges(params, counts) * self._structure.precisions(params.whiteners)
        return jnp.broadcast_to(shares, params.means.shape)

    @property
    def _rounding_floors(self) -> Float[Array, "d"]:
        if self._rounding is None:
            return jnp.zeros_like(self._columns.centre)
        return self._structure.rounding_floors(self._rounding.variance, self._columns)

    def _widths(self, params: Factored, rows: Array) -> Widths:
        structure, floors = self._structure, self._rounding_floors
        scatter = (self._rounding or no_rounding(self._columns)).least_scatter(params.means, self._columns)
        if structure.shared:
            scatter = (rows[:, None] * scatter).sum(0, keepdims=True) / rows.sum()
        lifts = jnp.where(structure.is_on_floor(params, floors), jnp.maximum(floors[None] - scatter, 0), 0)
        return Widths.of(
            params.means,
            structure.variances(params.factors),
            structure.conditional_variances(params),
            structure.conditional_shares(params, self._ridges(params, rows)),
            structure.conditional_shares(params, lifts),
            self._columns,
        )

    def _health(self, params: Factored, rows: Array) -> Health:
        structure, columns, d = self._structure, self._columns, params.means.shape[1]
        floors = structure.held_up(params, rows, columns) + self._rounding_floors[None]

        def relate(hosts: Array) -> Relation:
            own = params.factors, params.whiteners
            factors, whiteners = own if structure.shared else take(own, hosts)
            white = structure.whiten(whiteners, (params.means - params.means[hosts])[:, :, None])
            width = structure.trace(whiteners, params.factors)
            thinness = structure.trace(params.whiteners, factors)
            distance = (white**2).sum((1, 2))
            return Relation.between_gaussians(
                structure.log_normalisers(whiteners), distance, width, thinness, d
            )

        return Health(
            relate=relate,
            dimensions=d,
            rows_needed=structure.rows_needed(d),
            widths=self._widths(params, rows),
            ridge_shares=self._ridge_shares(params, rows),
            constant=columns.constant,
            imprecise=loses_detail(params.means, structure.variances(params.factors), floors, columns),
        )

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [elliptical(published.means, self._structure.spelled_out(published.covariances, k, n_columns))]

    def _sample(self, key: Array, params: Factored, labels: Array, covariates: Array | None) -> Array:
        return params.means[labels] + self._structure.draw(key, params, labels)

    def _fill(self, params: Factored, block: Rows, resp: Array) -> Array:
        # About the likeliest mean, so that rounding in `resp` is not multiplied by an offset.
        base = params.means[resp.argmax(0)].T
        offsets = (params.means[:, :, None] - base[None]) + self._structure.expected_offsets(params, block)
        return base + inner(resp[:, None], offsets, 0)

    def _draw_missing(self, key: Array, params: Factored, block: Rows, labels: Array) -> Array:
        drawn = self._sample(key, params, labels, None).T
        return self._conditioned_draw(params, block, drawn, labels, 1.0)

    def _conditioned_draw(
        self, params: Factored, block: Rows, drawn: Array, labels: Array, scale: Any
    ) -> Array:
        """Matheron's rule: the conditional mean, plus its error on a whole row that was `drawn`."""
        members = one_hot(labels, len(params.means), drawn.dtype)
        errors = drawn - self._fill(params, block.with_gaps_in(drawn), members)
        return self._fill(params, block, members) + scale * errors

    def _condition(self, params: Factored, row: Rows, kept: Array) -> tuple["Gaussian", GaussianParams]:
        means = params.means + self._structure.expected_offsets(params, row)[:, :, 0]
        covariance, covariances = self._structure.condition(params, row, kept)
        return Gaussian(covariance), GaussianParams(means[:, kept], covariances)

    def _moments(self, params: Factored) -> tuple[Array, Array]:
        k, d = params.means.shape
        return params.means, jnp.broadcast_to(self._structure.matrices(params.factors), (k, d, d))

    def _widened(self, params: Factored, statistics: Any) -> Any:
        """As if every row had noise of `_added_variance` in each column."""
        if self._added_variance is None:
            return statistics
        structure, roots = self._rooted, params.whiteners.reshape(*params.whiteners.shape[:2], -1)
        counts = statistics.counts.sum(keepdims=True) if structure.shared else statistics.counts
        added = structure.second_moments((self._added_variance * counts)[:, None, None] * roots, roots)
        return statistics._replace(second=statistics.second + added)

    def _limits(self, params: Factored, fixed: Fixed, margin: float = 1.0) -> Limits:
        least = (
            None if self.min_variance is None else margin * spread_like(self.min_variance, params.means[0])
        )
        rounding = None if self._rounding is None else margin * self._rounding_floors
        return Limits(fixed, self._columns, least, rounding)

    def _factored(self, means: Array, factors: Any) -> Factored:
        return Factored(means, jnp.zeros_like(means), factors, self._structure.invert(factors))
