"""The finite mixture model."""

import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count, numeric_array
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import (
    check_setting_shape,
    checked_setting,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.conjugate.views import with_conjugate_prior
from latentmix.families.covariates import Covariates, with_named_covariates
from latentmix.families.custom.adapter import checked_family
from latentmix.families.priors import Dirichlet, StickBreaking, check_prior
from latentmix.models.base.composite import mixed_moments
from latentmix.models.base.independent import Independent
from latentmix.models.base.model import (
    MOST_COMPONENTS,
    checked_covariates,
    checked_params,
    described,
    forwarded,
)
from latentmix.models.latent.base import StatePrior
from latentmix.models.latent.posteriors import DirichletPosterior, Sticks
from latentmix.models.latent.softmax import SoftmaxWeights
from latentmix.models.latent.weights import Proportions
from latentmix.models.mixture.base import ByRow, Mixing, MixtureParams
from latentmix.models.mixture.groups import Grouped, check_groups
from latentmix.models.mixture.nested import Nested
from latentmix.numerics.batching import is_traced
from latentmix.numerics.compiling import compiled
from latentmix.numerics.pytree import resolved, static, transient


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
class Mixture(Independent):
    """A finite mixture (McLachlan and Peel, 2000): each row comes from one of k components.

        p(x) = sum over j of weights[j] * p(x | components[j])

    A component that `weights_prior` or `drop_below` takes to weight zero is inactive from then on.
    It keeps its place in the arrays, and counts in neither the prior nor `n_parameters`.

    Args:
        family: what one component emits, such as `lm.Gaussian("full")`, your own `Family`, or another
            `Mixture`.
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
    _is_grouped: bool | None = transient()

    _settings_by_component: ClassVar[tuple[str, ...]] = "weights_prior", "_labelled"

    def __post_init__(self) -> None:
        vars(self)["k"] = checked_count(self.k, "k", 1, MOST_COMPONENTS)
        vars(self)["family"] = checked_family(self.family)._for_components(self.k)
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
        params = checked_params(self, params)
        if (n_columns := described(self, params).n_columns) is None:
            raise ValueError(f"{self.family} cannot be conditioned on some of its columns; use posterior.")
        row = given_row(given, n_columns).astype(jax.tree.leaves(params)[0].dtype)
        unknown = tuple(column for column in range(n_columns) if column not in given)
        covariates = checked_covariates(self, covariates, 1, params)
        weights = self.posterior(params, row, covariates=covariates)[0]
        block = Rows.unweighted(
            row.T, covariates=None if covariates is None else covariates.T, gaps=n_columns
        )
        family, components = self.family._given(params.components, block, unknown)
        return Mixture(family, self.k), MixtureParams(weights, components)

    def moments(self, params: MixtureParams) -> MixtureMoments:
        """The mean and covariance of a row, with the covariance split within and between components."""
        if self.weights_on is not None:
            raise ValueError(
                "with weights_on, the moments depend on the covariates; take them from a sample."
            )
        return _moments(self.family, checked_params(self, params))

    @property
    def _parts(self) -> Mixing:
        return (Grouped if self._is_grouped else ByRow)(self, (self._weights,))

    @property
    def _weights(self) -> StatePrior:
        size = self.k, self.k if self._size is None else self._size
        if self.family._is_posterior:
            kind = Sticks if isinstance(self.weights_prior, StickBreaking) else DirichletPosterior
            return kind(*size, self.weights_prior)
        if self.weights_on is not None:
            return SoftmaxWeights(*size, self.weights_on)
        return Proportions(*size, self.weights_prior, self.min_weight, self.drop_below, self._labelled)

    # The driver's part of the model.
    _inputs = forwarded("_parts.inputs")
    _parameters = forwarded("_parts.parameters")
    _cost = forwarded("_parts.cost")
    _to_working = forwarded("_parts.to_working")
    _starts = forwarded("_parts.starts")
    _expect = forwarded("_parts.expect")
    _objective = forwarded("_parts.objective")
    _diagnosis = forwarded("_parts.diagnosis")
    _publish = forwarded("_parts.publish")
    _density = forwarded("_parts.density")
    _em = forwarded("_parts.em")
    _gradients = forwarded("_parts.gradients")
    _components = forwarded("_parts.components")

    @property
    def _n_components(self) -> int:
        return self.k

    _scorer = forwarded("_parts.scorer")

    def _as_family(self) -> Nested:
        if (
            self.weights_on is not None
            or self.drop_below is not None
            or isinstance(self.weights_prior, StickBreaking)
        ):
            raise ValueError(
                "a Mixture in the place of a family takes no weights_on, drop_below or StickBreaking."
            )
        return Nested(self._replace(_headers=None))

    def _with_conjugate_priors(self) -> Self:
        if self.min_weight is not None or self.drop_below is not None:
            raise ValueError(
                "lm.Variational does not support min_weight or drop_below; "
                "set weights_prior, and call prune on the fit."
            )
        if self.weights_on is not None:
            raise ValueError(
                "weights_on has no conjugate prior, so Variational cannot take it; fit the model itself."
            )
        return self._replace(
            family=with_conjugate_prior(self.family), weights_prior=self.weights_prior or Dirichlet(1.0)
        )

    def _inspect(self, data: Inspection, params: MixtureParams | None) -> Self:
        if isinstance(self.weights_prior, StickBreaking) and not self.family._is_posterior:
            raise ValueError(
                "StickBreaking has no useful mode, so it gives no MAP estimate; "
                "fit lm.Variational(model), or use lm.Dirichlet."
            )
        data = with_named_covariates(data, self)
        family = self.family._inspect(data, None if params is None else params.components)
        weights_on = self.weights_on and self.weights_on.inspected(data)
        if self._is_grouped:
            check_groups(data, weights_on)
        return self._replace(family=family, weights_on=weights_on)

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        labelled, weights = None, self._parts.weights
        if rows.outline.labels is not None and isinstance(weights, Proportions) and weights.can_drop:
            labelled = rows.total(self._label_counts) > 0
        family, weights_on = self._parts.resolved_family(columns, rows), self.weights_on
        return self._replace(
            family=family, weights_on=weights_on and weights_on.resolved_on(rows), _labelled=labelled
        )

    def _label_counts(self, rows: Rows) -> Float[Array, "k"]:
        assert rows.labels is not None
        return jnp.bincount(rows.labels + 1, length=self.k + 1)[1:].astype(rows.x.dtype)


@compiled(is_brief=True)
def _moments(family: Any, params: MixtureParams) -> MixtureMoments:
    means, covariances = family._moments(family._to_working(params.components))
    mean, within, between = mixed_moments(means, covariances, params.weights)
    return MixtureMoments(mean, within + between, within, between)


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
