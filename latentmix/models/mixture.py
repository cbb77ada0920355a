"""The finite mixture model."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.arrays import checked_count
from latentmix.data.columns import Columns
from latentmix.data.parameters import check_type, finite_values, parameter_array
from latentmix.data.rows import Rows
from latentmix.families.base import Change, Cost, Family
from latentmix.models.base import MOST_COMPONENTS, Assignment, Model, Scorer
from latentmix.models.diagnostics import Diagnostics
from latentmix.models.partitions import draw_partition
from latentmix.numerics.linalg import tiny
from latentmix.numerics.probability import inverse_cdf, normalise
from latentmix.numerics.pytree import static

_EMPTY_ROWS = 1e-3
_SOFTMAX_OPERATIONS = 40


class MixtureParams(NamedTuple):
    """Parameters of a mixture.

    Attributes:
        weights: (k,) mixing proportions that sum to one.
        components: the family's parameters, such as `GaussianParams`, for all k components.
    """

    weights: Float[Array, "k"]
    components: Any


@final
class Mixture(Model):
    """A finite mixture: p(x) = sum over j of weights[j] * p(x | components[j]).

    Args:
        family: what one component emits, such as `lm.Gaussian("full")`.
        k: the number of components.
    """

    family: Family
    k: int = static()

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise TypeError(f'family must be a family such as lm.Gaussian("full"), not {self.family!r:.60}.')
        vars(self)["k"] = checked_count(self.k, "k", 1, MOST_COMPONENTS)

    @property
    def _n_components(self) -> int:
        return self.k

    def _n_parameters(self, n_columns: int) -> int:
        return self.k - 1 + self.family.n_parameters(self.k, n_columns)

    def _cost(self, n_columns: int) -> Cost:
        parameters, operations, update = self.family.cost(self.k, n_columns)
        return Cost(parameters + self.k, operations + _SOFTMAX_OPERATIONS * self.k, update)

    def _as_params(self, params: Any, path: str) -> tuple[MixtureParams, int]:
        check_type(params, MixtureParams, path)
        weights = parameter_array(params.weights, (self.k,), f"{path}.weights")
        components, n_columns = self.family.as_params(params.components, self.k, f"{path}.components")
        return MixtureParams(weights, components), n_columns

    def _check_values(self, params: MixtureParams, path: str) -> None:
        weights = finite_values(params.weights, f"{path}.weights")
        if weights is not None and (weights.min() < 0 or abs(weights.sum() - 1) > 1e-3):
            raise ValueError(
                f"{path}.weights must be at least 0 and sum to 1, but the least is {weights.min():.4g} "
                f"and the sum {weights.sum():.4g}; normalise them."
            )
        self.family.check_values(params.components, f"{path}.components")

    def _resolve(self, columns: Columns) -> Self:
        return self._replace(family=self.family.resolve(columns))

    def _to_working(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(params.weights, self.family.to_working(params.components))

    def _publish(self, params: MixtureParams) -> MixtureParams:
        return MixtureParams(params.weights, self.family.publish(params.components))

    def _start(self, key: Array, index: Array, sample: Rows) -> MixtureParams:
        coordinates = sample._replace(x=self.family.start_coordinates(sample.x))
        return self._from_partition(sample, draw_partition(key, index, coordinates, self.k))

    def _from_partition(self, rows: Rows, labels: Array) -> MixtureParams:
        neutral = MixtureParams(jnp.full(self.k, 1 / self.k, rows.x.dtype), self.family.neutral(self.k))
        return self._refit(neutral, rows, labels)

    def _expect(self, params: MixtureParams, rows: Rows, fast: bool) -> tuple[Array, Any]:
        kernel = (self.family.fast_kernel if fast else self.family.exact_kernel)(params.components)
        log_weights = jnp.log(params.weights)[:, None]

        def on_block(block: Rows) -> tuple[Array, Any]:
            log_prob, sums = kernel.evaluate(block)
            resp, log_prob = normalise(log_prob + log_weights, block.weights)
            return (block.weights * log_prob).sum(), sums(resp)

        value, sums = rows.sum(on_block, per_lane=kernel.per_lane, shared=kernel.shared)
        return value, kernel.statistics(sums)

    def _fast_error(self, params: MixtureParams) -> Array:
        return self.family.fast_error(params.components)

    def _collect(self, params: MixtureParams, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        kernel = self.family.exact_kernel(params.components)

        def on_block(block: Rows, given: Array) -> Any:
            return kernel.evaluate(block).sums(assign(given) * block.weights[None])

        return kernel.statistics(rows.sum(on_block, per_row, per_lane=kernel.per_lane, shared=kernel.shared))

    def _maximize(self, params: MixtureParams, statistics: Any) -> MixtureParams:
        weights = statistics.counts / statistics.counts.sum()
        return MixtureParams(weights, self.family.update(params.components, statistics))

    def _changes(self, old: MixtureParams, new: MixtureParams) -> list[Change]:
        larger = jnp.maximum(jnp.maximum(old.weights, new.weights), tiny(new.weights))
        weights = Change((new.weights - old.weights) / larger, larger)
        return [weights, *self.family.changes(old.components, new.components, new.weights)]

    def _diagnose(self, params: MixtureParams, counts: Array, row_weight: Array) -> Diagnostics:
        empty = counts < _EMPTY_ROWS * row_weight
        degeneracy = self.family.degeneracy(params.components, jnp.where(empty, 0, counts / row_weight))
        return Diagnostics(effective_counts=counts, empty=empty, **degeneracy._asdict())

    def _scorer(self, params: MixtureParams) -> Scorer:
        kernel = self.family.exact_kernel(params.components)
        log_weights = jnp.log(params.weights)[:, None]
        return Scorer(
            lambda x: kernel.evaluate(Rows.unweighted(x)).log_prob + log_weights, normalise, kernel.per_lane
        )

    def _sample(self, key: Array, params: MixtureParams, n: int) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = inverse_cdf(params.weights, jax.random.uniform(label_key, (n,), params.weights.dtype))
        return self.family.sample(row_key, params.components, labels), labels
