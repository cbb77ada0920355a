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
    check_probabilities,
    check_setting_shape,
    check_type,
    checked_setting,
    parameter_array,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Emission
from latentmix.families.priors import Dirichlet, StickBreaking, check_prior, spread_like
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.emitting import among, check_bounded_priors, checked_family, mixed_moments
from latentmix.models.base.model import MOST_COMPONENTS
from latentmix.models.base.sized import Sized
from latentmix.models.mixture.base import Mixing, MixtureParams, weights_change
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Cursor, Steps, on_simplex
from latentmix.numerics.probability import log, proportions
from latentmix.numerics.pytree import resolved, static

# An optimizer starts this far from `min_weight`, toward equal weights.
_CLEARANCE = 0.01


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
    """

    family: Any
    k: int = static()
    weights_prior: Any = None
    min_weight: Any = None
    drop_below: Any = None
    _size: Any = resolved()
    _labelled: Bool[Array, "k"] | None = resolved()
    """Which components have rows of known class, and so cannot be dropped."""

    def __post_init__(self) -> None:
        vars(self)["family"] = checked_family(self.family)
        vars(self)["k"] = checked_count(self.k, "k", 1, MOST_COMPONENTS)
        check_prior(self.weights_prior, Dirichlet, StickBreaking, argument="weights_prior")
        if self.weights_prior is not None:
            check_setting_shape(self.weights_prior.concentration, (self.k,), "weights_prior's concentration")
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
        row = given_row(given, n_columns).astype(params.weights.dtype)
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
        return self._of_components(index), MixtureParams(published.weights[index], components)

    @property
    def _emission(self) -> Emission:
        return self.family

    def _log_weights(self, params: MixtureParams) -> Array:
        return log(params.weights)

    def _parameter_counts(self, params: MixtureParams, n_columns: int) -> dict[str, Any]:
        k = (params.weights > 0).sum(-1) if self._can_drop else self._n_used
        counts = self.family._parameter_counts(k, n_columns)
        return {"weights": k - 1} | {f"components.{path}": count for path, count in counts.items()}

    def _n_outcomes(self, n_columns: int) -> float:
        return self.family._n_outcomes(n_columns)

    def _as_params(self, params: Any, path: str) -> tuple[MixtureParams, int | None]:
        check_type(params, MixtureParams, path)
        weights = parameter_array(params.weights, (self.k,), f"{path}.weights")
        components, n_columns = self.family._as_params(params.components, self.k, f"{path}.components")
        return MixtureParams(weights, components), n_columns

    def _check_values(self, params: MixtureParams, path: str) -> None:
        check_probabilities(params.weights, f"{path}.weights")
        self.family._check_values(params.components, f"{path}.components")

    def _inspect(self, data: Inspection, params: MixtureParams | None) -> Self:
        if isinstance(self.weights_prior, StickBreaking):
            raise ValueError(
                "StickBreaking has no useful mode; fit lm.Variational(model), or use lm.Dirichlet."
            )
        return self._replace(family=self.family._inspect(data, None if params is None else params.components))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        labelled = None
        if rows.outline.labels is not None and self._can_drop:
            labelled = rows.total(self._label_counts) > 0
        return self._replace(family=self.family._resolve(columns, rows, self._n_used), _labelled=labelled)

    def _label_counts(self, rows: Rows) -> Float[Array, "k"]:
        assert rows.labels is not None
        return jnp.zeros(self.k, rows.x.dtype).at[rows.labels].add(jnp.where(rows.labels >= 0, 1, 0))

    def _to_working(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(params.weights, self.family._to_working(params.components))

    def _publish(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(params.weights, self.family._publish(params.components))

    def _neutral(self, dtype: Any) -> MixtureParams:
        return MixtureParams(jnp.full(self.k, 1 / self.k, dtype), self.family._neutral_params(self.k))

    def _start_step(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        # Every component gets its chance: dropping begins with the climb.
        weights = params.weights if "weights" in fixed else self._best_weights(statistics.counts)
        return MixtureParams(
            weights, self.family._start(params.components, statistics, fixed.under("components"), self._all)
        )

    def _penalty(self, params: MixtureParams) -> Array | float:
        active = self._active(params.weights)
        of_weights = (
            0.0 if self.weights_prior is None else self.weights_prior._log_density(params.weights, active)
        )
        return of_weights + self.family._log_prior(params.components, active)

    def _unranked(self, params: MixtureParams) -> Array | float:
        return self.family._unranked(params.components, self._active(params.weights))

    def _maximize(self, params: MixtureParams, statistics: Any, fixed: Fixed) -> MixtureParams:
        weights = params.weights
        if "weights" not in fixed:
            weights = self._best_weights(self._support(statistics.counts, self._active(weights)))
        components = self.family._update(
            params.components, statistics, fixed.under("components"), self._active(weights)
        )
        return MixtureParams(weights, components)

    @property
    def _can_drop(self) -> bool:
        return self.drop_below is not None or (self.weights_prior is not None and self.min_weight is None)

    def _active(self, weights: Array) -> Active:
        return weights > 0 if self._can_drop else self._used

    def _support(self, counts: Array, active: Active) -> Array:
        """The counts with the prior's, and zero for a component that is dropped. The largest never is."""
        support, needed = counts, jnp.zeros(self.k, bool) if self._labelled is None else self._labelled
        if self.weights_prior is not None:
            support = jnp.where(active, jnp.maximum(counts + self.weights_prior._pseudo_counts(counts), 0), 0)
            support = jnp.where(needed & (support == 0), counts, support)
        if self.drop_below is not None:
            # One at a time, as its rows may lift another over the bar.
            shares = jnp.where((support > 0) & ~needed, support / support.sum(), jnp.inf)
            is_last = jnp.arange(self.k) == shares.argmin()
            support = jnp.where(is_last & (shares < spread_like(self.drop_below, shares)), 0, support)
        return jnp.where(
            support.max() > 0, support, jnp.where(jnp.arange(self.k) == counts.argmax(), counts, 0)
        )

    def _best_weights(self, counts: Array) -> Array:
        if self.min_weight is None:
            return counts / counts.sum()
        return proportions(counts, jnp.where(self._used, spread_like(self.min_weight, counts), 0))

    def _changes(self, old: MixtureParams, new: MixtureParams) -> list[Change]:
        weights = weights_change(old.weights, new.weights)
        # A drop changes the objective itself, however small the component was.
        dropped = self._active(old.weights) & ~self._active(new.weights)
        weights = weights._replace(shares=jnp.where(dropped, 1, weights.shares))
        return [weights, *self.family._changes(old.components, new.components, new.weights)]

    def _check_smooth(self, method: str) -> None:
        remedy = "use lm.EM()" if self._has_update else "leave it out"
        if self.drop_below is not None:
            raise ValueError(f"{method} cannot drop components, so drop_below cannot act; {remedy}.")
        check_bounded_priors(self, method)

    def _interior_start(self, params: MixtureParams, fixed: Fixed) -> MixtureParams:
        weights = params.weights
        if self.min_weight is not None and "weights" not in fixed:
            weights = (1 - _CLEARANCE) * self._best_weights(weights) + _CLEARANCE / self.k
        return super()._interior_start(params._replace(weights=weights), fixed)

    def _apply_step(
        self, params: MixtureParams, cursor: Cursor, total_weight: Array, fixed: Fixed
    ) -> MixtureParams:
        weights = params.weights
        steps = Steps(cursor, total_weight * weights, total_weight / self.k)
        if "weights" not in fixed:
            least = spread_like(0 if self.min_weight is None else self.min_weight, weights)
            weights = on_simplex(weights, least, weights > 0, steps.pooled(self.k)[0])
        return MixtureParams(
            weights, self.family._apply_step(params.components, steps, fixed.under("components"))
        )

    def _diagnose(self, params: MixtureParams, counts: Array, row_weight: Array) -> Diagnostics:
        found, active = super()._diagnose(params, counts, row_weight), self._active(params.weights)
        return found._replace(inactive=~active, empty=found.empty & active)

    def _sample(
        self, key: Array, params: MixtureParams, firsts: Array, covariates: Array | None
    ) -> tuple[Array, Array]:
        return self._draw_rows(key, params.weights, params.components, len(firsts), covariates)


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
