"""The finite mixture model."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count, numeric_array
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import (
    check_setting_shape,
    check_type,
    checked_setting,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Emission
from latentmix.families.covariates import Covariates, with_named_covariates
from latentmix.families.priors import Dirichlet, StickBreaking, check_prior
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.emitting import among, check_bounded_priors, checked_family, mixed_moments
from latentmix.models.base.model import MOST_COMPONENTS
from latentmix.models.base.sized import Sized
from latentmix.models.latent.softmax import Softmax
from latentmix.models.latent.weights import MixingWeights, Proportions
from latentmix.models.mixture.base import Mixing, MixtureParams, apart, joined
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Cursor, Steps
from latentmix.numerics.probability import log
from latentmix.numerics.pytree import resolved, static


class MixtureMoments(NamedTuple):
    """A mixture's mean, and its covariance as the sum of two parts.

    Attributes:
        within: the weighted mean of the components' covariances.
        between: the covariance of the components' means.
    """

    mean: Float[Array, "d"]
    covariance: Float[Array, "d d"]
    within: Float[Array, "d d"]
    between: Float[Array, "d d"]


@final
class Mixture(Sized, Mixing):
    """A finite mixture: p(x) = sum over j of weights[j] * p(x | components[j]).

    A component that `weights_prior` or `drop_below` takes to weight zero is inactive from then on.
    It keeps its place in the arrays, and counts in neither the prior nor `n_parameters`.

    Args:
        family: what one component emits, such as `lm.Gaussian("full")` or your own `Family`.
        k: the number of components.
        weights_prior: a `Dirichlet`, which makes the fit MAP. Under `Variational`, also `StickBreaking`.
        min_weight: hold every weight at this or more. It must be under 1 / k.
        drop_below: drop a component whose weight falls under this, one in each step.
        weights_on: covariates, by name or by position, on which the weights depend by a multinomial logit.
    """

    family: Any
    k: int = static()
    weights_prior: Any = None
    min_weight: Any = None
    drop_below: Any = None
    weights_on: Any = None
    _size: Any = resolved()
    _labelled: Bool[Array, "k"] | None = resolved()
    """Which components have rows of known class, and so cannot be dropped."""

    def __post_init__(self) -> None:
        vars(self)["family"] = checked_family(self.family)
        vars(self)["k"] = checked_count(self.k, "k", 1, MOST_COMPONENTS)
        check_prior(self.weights_prior, Dirichlet, StickBreaking, argument="weights_prior")
        if self.weights_prior is not None:
            check_setting_shape(self.weights_prior.concentration, (self.k,), "weights_prior's concentration")
        if self.weights_on is not None:
            vars(self)["weights_on"] = Covariates.of(self.weights_on, "weights_on")
            for name in "weights_prior", "min_weight", "drop_below":
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} is for weights that are the same in every row; leave it out.")
        if self.min_weight is not None and self.drop_below is not None:
            raise ValueError("min_weight keeps every component, so drop_below cannot act; pass only one.")
        for name, most in ("min_weight", 1 / self.k), ("drop_below", 1):
            if getattr(self, name) is not None:
                vars(self)[name] = value = checked_setting(getattr(self, name), name)
                if not is_traced(value) and value >= most:
                    raise ValueError(
                        f"{name} is a share of the rows, and must be under {most:.4g}, not {value:g}."
                    )

    def conditional(
        self, params: MixtureParams, given: Mapping[int, Any], *, covariates: Any = None
    ) -> tuple["Mixture", MixtureParams]:
        """The mixture of the other columns, in their order, when some are known.

        Args:
            params: the parameters.
            given: from a column's position to its value.
            covariates: one row of them, for a regression.
        """
        params, n_columns = self._checked_params(params, "params")
        if n_columns is None:
            raise ValueError(f"{self.family} cannot be conditioned on some of its columns; use posterior.")
        row = given_row(given, n_columns).astype(jax.tree.leaves(params)[0].dtype)
        unknown = tuple(column for column in range(n_columns) if column not in given)
        covariates = self._checked_covariates(covariates, 1, params)
        weights = self.posterior(params, row, covariates=covariates)[0]
        block = Rows.unweighted(
            row.T, covariates=None if covariates is None else covariates.T, gaps=n_columns
        )
        family, components = self.family._condition(
            self.family._to_working(params.components), block, unknown
        )
        return Mixture(family, self.k), MixtureParams(weights, components)

    def moments(self, params: MixtureParams) -> MixtureMoments:
        """The mean and covariance of a row, with the covariance split within and between components."""
        if self.weights_on is not None:
            raise ValueError(
                "with weights_on, the moments depend on the covariates; take them from a sample."
            )
        weights, components = jax.tree.map(jnp.asarray, self._checked_params(params, "params")[0])
        means, covariances = self.family._moments(self.family._to_working(components))
        mean, within, between = mixed_moments(means, covariances, weights)
        return MixtureMoments(mean, within + between, within, between)

    @property
    def _is_exchangeable(self) -> bool:
        return self.family._is_exchangeable and not any(map(np.ndim, jax.tree.leaves(self.weights_prior)))

    def _of_components(self, index: Any) -> Self:
        settings = {name: among(getattr(self, name), index) for name in ("weights_prior", "_labelled")}
        return self._replace(family=self.family._of_components(index), k=len(index), _size=None, **settings)

    def _subset(self, published: MixtureParams, index: Any, counts: Array) -> tuple[Self, MixtureParams]:
        components = self.family._subset(published.components, index, self.k)
        return self._of_components(index), MixtureParams(
            self._weights.subset(published.weights, index), components
        )

    @property
    def _emission(self) -> Emission:
        return self.family

    @property
    def _weights(self) -> MixingWeights:
        if self.weights_on is not None:
            return Softmax(self.k, self._n_used, self.weights_on)
        return Proportions(
            self.k, self._n_used, self.weights_prior, self.min_weight, self.drop_below, self._labelled
        )

    @property
    def _takes_newton_steps(self) -> bool:
        return self.weights_on is not None or self.family._takes_newton_steps

    @property
    def _uses_covariates(self) -> bool:
        return self.weights_on is not None or self.family._uses_covariates

    def _n_covariates(self, params: MixtureParams) -> int | None:
        if self.weights_on is None:
            return super()._n_covariates(params)
        return super()._n_covariates(params) or self.weights_on._n_covariates

    def _log_weights(self, params: MixtureParams) -> Array:
        return log(self._weights.shares(params.weights))

    def _log_weights_of(self, params: MixtureParams, block: Rows) -> Array:
        return self._weights.log_probs(params.weights, block)

    def _weight_sums(self, params: MixtureParams, block: Rows, resp: Array) -> Any:
        return self._weights.sums(params.weights, block, resp)

    def _parameter_counts(self, params: MixtureParams, n_columns: int) -> dict[str, Any]:
        n_active = self._weights.n_active(params.weights)
        k = self._n_used if n_active is None else n_active
        counts = self.family._parameter_counts(k, n_columns)
        return self._weights.parameter_counts(k) | {f"components.{path}": n for path, n in counts.items()}

    def _n_outcomes(self, n_columns: int) -> float:
        return float("inf") if self._uses_covariates else self.family._n_outcomes(n_columns)

    def _as_params(self, params: Any, path: str) -> tuple[MixtureParams, int | None]:
        check_type(params, MixtureParams, path)
        weights = self._weights.as_params(params.weights, f"{path}.weights")
        components, n_columns = self.family._as_params(params.components, self.k, f"{path}.components")
        return MixtureParams(weights, components), n_columns

    def _check_values(self, params: MixtureParams, path: str) -> None:
        self._weights.check_values(params.weights, f"{path}.weights")
        self.family._check_values(params.components, f"{path}.components")

    def _inspect(self, data: Inspection, params: MixtureParams | None) -> Self:
        if isinstance(self.weights_prior, StickBreaking):
            raise ValueError(
                "StickBreaking has no useful mode; fit lm.Variational(model), or use lm.Dirichlet."
            )
        data = with_named_covariates(data, self)
        family = self.family._inspect(data, None if params is None else params.components)
        return self._replace(family=family, weights_on=self.weights_on and self.weights_on.inspected(data))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        labelled = None
        if rows.outline.labels is not None and self._weights.can_drop:
            labelled = rows.total(self._label_counts) > 0
        family, weights_on = self.family._resolve(columns, rows, self._n_used), self.weights_on
        return self._replace(
            family=family, weights_on=weights_on and weights_on.resolved_on(rows), _labelled=labelled
        )

    def _label_counts(self, rows: Rows) -> Float[Array, "k"]:
        assert rows.labels is not None
        return jnp.zeros(self.k, rows.x.dtype).at[rows.labels].add(jnp.where(rows.labels >= 0, 1, 0))

    def _to_working(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(
            self._weights.to_working(params.weights), self.family._to_working(params.components)
        )

    def _publish(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(self._weights.publish(params.weights), self.family._publish(params.components))

    def _neutral(self, dtype: Any) -> MixtureParams:
        return MixtureParams(self._weights.neutral(dtype), self.family._neutral_params(self.k))

    def _start_step(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        # Every component gets its chance: dropping begins with the climb.
        weights = params.weights if fixed.under("weights") else self._weights.start(statistics.counts)
        sums = apart(statistics).components
        return MixtureParams(
            weights, self.family._start(params.components, sums, fixed.under("components"), self._all)
        )

    def _penalty(self, params: MixtureParams) -> Array | float:
        active = self._weights.active(params.weights)
        return self._weights.log_prior(params.weights) + self.family._log_prior(params.components, active)

    def _unranked(self, params: MixtureParams) -> Array | float:
        return self.family._unranked(params.components, self._weights.active(params.weights))

    def _maximize(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        sums = apart(statistics)
        weights = self._weights.update(params.weights, sums.counts, sums.weights, fixed.under("weights"))
        components = self.family._update(
            params.components, sums.components, fixed.under("components"), self._weights.active(weights)
        )
        return MixtureParams(weights, components)

    def _recentred(self, statistics: Any, old: MixtureParams, new: MixtureParams) -> Any:
        sums = apart(statistics)
        of_weights = self._weights.recentred(sums.weights, old.weights, new.weights)
        return joined(super()._recentred(sums.components, old, new), of_weights)

    def _statistics_of(self, statistics: Any, index: Any) -> Any:
        sums = apart(statistics)
        return joined(
            super()._statistics_of(sums.components, index), self._weights.sums_of(sums.weights, index)
        )

    def _changes(self, old: MixtureParams, new: MixtureParams) -> list[Change]:
        of_components = self.family._changes(
            old.components, new.components, self._weights.shares(new.weights)
        )
        return [*self._weights.changes(old.weights, new.weights), *of_components]

    def _extrapolated(self, params: MixtureParams, by: MixtureParams) -> MixtureParams:
        components = self.family._extrapolated(params.components, by.components)
        return MixtureParams(self._weights.extrapolated(params.weights, by.weights), components)

    def _check_smooth(self, method: str) -> None:
        remedy = "use lm.EM()" if self._has_update else "leave it out"
        if self.drop_below is not None:
            raise ValueError(f"{method} cannot drop components, so drop_below cannot act; {remedy}.")
        check_bounded_priors(self, method)

    def _interior_start(self, params: MixtureParams, fixed: Fixed) -> MixtureParams:
        weights = params.weights if "weights" in fixed else self._weights.interior_start(params.weights)
        return super()._interior_start(params._replace(weights=weights), fixed)

    def _apply_step(
        self, params: MixtureParams, cursor: Cursor, total_weight: Array, fixed: Fixed
    ) -> MixtureParams:
        steps = Steps(cursor, total_weight * self._weights.shares(params.weights), total_weight / self.k)
        weights = self._weights.apply_step(params.weights, steps, fixed.under("weights"))
        return MixtureParams(
            weights, self.family._apply_step(params.components, steps, fixed.under("components"))
        )

    def _diagnose(self, params: MixtureParams, counts: Array, row_weight: Array) -> Diagnostics:
        found, active = super()._diagnose(params, counts, row_weight), self._weights.active(params.weights)
        return found._replace(inactive=~active, empty=found.empty & active)

    def _sample(
        self, key: Array, params: MixtureParams, firsts: Array, covariates: Array | None
    ) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = self._weights.draw(label_key, params.weights, len(firsts), covariates)
        return self.family._sample(row_key, params.components, labels, covariates), labels


def given_row(given: Any, n_columns: int) -> Any:
    """One row, with NaN in the columns that are not given."""
    if not isinstance(given, Mapping):
        raise TypeError(f"given must map columns to values, as in {{0: 1.5}}, not {given!r:.60}.")
    for column in given:
        if not isinstance(column, numbers.Integral) or not 0 <= int(column) < n_columns:
            raise ValueError(f"given names the column {column!r:.60}, which the model does not have.")
    if len(given) == n_columns:
        raise ValueError("given has every column, so none is left; use posterior for the components.")
    row = numeric_array([given.get(column, float("nan")) for column in range(n_columns)], "given")
    return row[None]
