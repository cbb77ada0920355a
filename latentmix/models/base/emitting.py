"""What every model does with a family of k components, whatever ties its rows together."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.frames.header import Names, Takes
from latentmix.data.input.cells import Violation
from latentmix.data.input.fixed import Fixed
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Cost, Emission, Fast, Measure
from latentmix.families.custom.adapter import adapted
from latentmix.families.health.degeneracy import judge
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.families.priors import Beta, Dirichlet, Gamma
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import Assignment, Draw, Model
from latentmix.models.base.objective import Joint, change
from latentmix.models.starts.moves import split_and_merge
from latentmix.models.starts.partitions import draw_partition
from latentmix.numerics.batching import any_lane
from latentmix.numerics.coordinates import at_origin, grown
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import normalise, one_hot

_SOFTMAX_OPERATIONS = 40
# A user's `init` divides by each component's weight, so none gets exactly zero.
_STRAY_SHARE = 1e-6
_EMPTY_ROWS = 1e-3


class Emitting(Model):
    _branch: ClassVar[str]
    """The field of the parameters that holds the family's."""

    @property
    @abstractmethod
    def _emission(self) -> Emission: ...

    def _of_family(self, params: Any) -> Any:
        return getattr(params, self._branch)

    def _with_family(self, params: Any, of_family: Any) -> Any:
        return params._replace(**{self._branch: of_family})

    @property
    def _all(self) -> Array:
        return jnp.ones(self._n_components, bool)

    @property
    def _has_update(self) -> bool:
        return self._emission._has_update

    @property
    def _takes_newton_steps(self) -> bool:
        return self._emission._takes_newton_steps

    @property
    def _is_rough(self) -> bool:
        return self._emission._is_rough

    def _cost(self, n_columns: int) -> Cost:
        k = self._n_components
        cost = self._emission._cost(k, n_columns)
        return cost._replace(
            parameters=cost.parameters + k, operations=cost.operations + _SOFTMAX_OPERATIONS * k
        )

    @property
    def _column_names(self) -> Names:
        return self._emission._column_names

    def _takes(self, n_columns: int) -> list[Takes]:
        return self._emission._takes(n_columns)

    @property
    def _takes_categories(self) -> bool:
        return self._emission._takes_categories

    @property
    def _uses_covariates(self) -> bool:
        return self._emission._uses_covariates

    def _n_covariates(self, params: Any) -> int | None:
        return self._emission._covariate_width(self._of_family(params))

    def _measures(self, n_columns: int) -> list[Measure]:
        return self._emission._measures(n_columns)

    def _violations(self, x: Any) -> list[Violation]:
        return self._emission._violations(x)

    def _start_coordinates(self, rows: Rows) -> Rows:
        coordinates = rows._replace(x=self._emission._start_coordinates(rows), covariates=None, gaps=1)
        return coordinates._replace(x=coordinates.filled(coordinates.means()[:, None]), gaps=0)

    def _partition(self, draw: Draw, sample: Rows, fixed: Fixed) -> Int[Array, "rows"]:
        key, number, parent = draw
        size = self._start_size(number) if sample.labels is None and not fixed else self._n_used
        coordinates = self._start_coordinates(sample)
        fresh = partial(draw_partition, key, number, coordinates, self._n_components, size)
        if parent is None or self._n_components == 1:
            return fresh()

        def moved() -> Array:
            joint = self._as_mixture(parent.params)
            return split_and_merge(
                key, number, joint, sample._replace(tracks=None), coordinates.x, self._used
            )

        return jax.lax.cond(any_lane(parent.is_known), moved, fresh)

    @abstractmethod
    def _log_weights(self, params: Any) -> Float[Array, "k"]:
        """The log of each component's share, for a row of which nothing else is known."""

    def _log_weights_of(self, params: Any, block: Rows) -> Float[Array, "k #rows"]:
        """The same given each row's covariates."""
        return self._log_weights(params)[:, None]

    def _as_mixture(self, params: Any) -> Joint:
        kernel = partial(self._emission._kernel, self._of_family(params), False)
        of_components, floats_per_row = log_densities(kernel)

        def scores(block: Rows) -> Array:
            return within_labels(of_components(block) + self._log_weights_of(params, block), block)

        return Joint(scores, normalise, floats_per_row)

    def _start_size(self, index: Array) -> Any:
        """How many components get rows in start number `index`."""
        return self._n_used

    def _seed(self, key: Array, base: Any, rows: Rows, fixed: Fixed) -> Any:
        if self._has_update and not self._has_users_density:
            return base
        members = one_hot(rows.starting_labels, self._n_components, rows.x.dtype)
        resp = jnp.maximum(members, _STRAY_SHARE) * rows.weights[None]
        seeded = self._emission._seed(key, self._of_family(base), rows, resp, fixed.under(self._branch))
        return self._with_family(base, seeded)

    def _fast_error(self, params: Any) -> Array:
        return self._emission._fast_error(self._of_family(params))

    def _fast_constant(self, rows: Rows) -> Array:
        return self._emission._fast_constant(rows)

    def _collect(self, params: Any, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        return self._family_statistics(params, rows, False, assign, per_row)

    def _family_statistics(
        self, params: Any, rows: Rows, fast: Fast, assign: Assignment, per_row: Array
    ) -> Any:
        def respond(_: Array, block: Rows, given: Array) -> tuple[None, Array]:
            return None, assign(given) * block.weights[None]

        return sum_statistics(self._emission, self._of_family(params), rows, fast, respond, per_row)[1]

    def _recentred(self, statistics: Any, old: Any, new: Any) -> Any:
        return self._emission._recentred(statistics, self._of_family(old), self._of_family(new))

    def _changes_on(self, old: Any, new: Any, rows: Rows) -> list[Change]:
        changes = self._changes(old, new)
        if not (self._has_users_density or self._takes_newton_steps):
            return changes
        return [*changes, change(self._as_mixture(old), self._as_mixture(new), rows)]

    def _extrapolated(self, params: Any, by: Any) -> Any:
        of_latents = jax.tree.map(grown, self._with_family(params, None), self._with_family(by, None))
        return self._with_family(
            of_latents, self._emission._extrapolated(self._of_family(params), self._of_family(by))
        )

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        interior_start = self._emission._interior_start(self._of_family(params), fixed.under(self._branch))
        return self._with_family(params, interior_start)

    def _calibrated(self, params: Any, sample: Rows) -> Any:
        if not self._has_users_density:
            return params
        # The sample has no order, so even a chain's rows are weighed as a mixture's would be.
        joint = self._as_mixture(params)
        resp = at_origin(joint.assign(joint.scores(sample))[0])
        return self._with_family(params, self._emission._calibrated(self._of_family(params), sample, resp))

    def _diagnose(self, params: Any, counts: Array, row_weight: Array) -> Diagnostics:
        empty = counts < _EMPTY_ROWS * row_weight
        rows = jnp.where(empty, 0, counts / row_weight)
        degeneracy = judge(self._emission._health(self._of_family(params), rows), rows)
        return Diagnostics(
            effective_counts=counts, inactive=~self._used, empty=empty & self._used, **degeneracy._asdict()
        )


def checked_family(family: Any) -> Emission:
    family = adapted(family)
    if not isinstance(family, Emission):
        raise TypeError(f'family must be a family such as lm.Gaussian("full"), not {family!r:.60}.')
    return family


def check_bounded_priors(model: Model, method: str) -> None:
    """A mode at zero is out of an optimizer's reach."""
    remedy = "use lm.EM()" if model._has_update else "leave it out"
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Dirichlet | Beta | Gamma)):
        if isinstance(node, Dirichlet | Beta | Gamma) and node._is_unbounded:
            raise ValueError(f"{node} is infinite at zero, where {method} would climb without end; {remedy}.")


def among(tree: Any, index: Any) -> Any:
    """Arrays whose every axis runs over the components, for some of those."""
    return jax.tree.map(lambda leaf: leaf[np.ix_(*[index] * np.ndim(leaf))] if np.ndim(leaf) else leaf, tree)


def mixed_moments(
    means: Float[Array, "k d"], covariances: Float[Array, "k d d"], weights: Float[Array, "k"]
) -> tuple[Array, Array, Array]:
    """A mixture's mean, and the parts of its covariance within and between the components."""
    means = jnp.where(weights[:, None] > 0, means, 0)
    mean = means[weights.argmax()] + einsum("k,kd->d", weights, means - means[weights.argmax()][None])
    within = jnp.where(weights[:, None, None] > 0, weights[:, None, None] * covariances, 0).sum(0)
    return mean, within, einsum("kd,ke->de", weights[:, None] * (means - mean[None]), means - mean[None])


def within_labels(logits: Float[Array, "k rows"], block: Rows) -> Float[Array, "k rows"]:
    if block.labels is None:
        return logits
    return jnp.where((block.labels < 0)[None] | one_hot(block.labels, len(logits), bool), logits, -jnp.inf)
