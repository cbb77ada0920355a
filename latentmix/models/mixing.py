"""What a mixture does with its rows, whether its parameters are points or distributions."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.fixed import Fixed
from latentmix.data.rows import Rows
from latentmix.data.survey import Violation, broken_rows
from latentmix.families.base import Cost, Emission, Evaluation, Kernel
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.models.base import Assignment, Model
from latentmix.models.objective import Joint
from latentmix.models.partitions import draw_partition
from latentmix.models.scoring import Scorer
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import normalise, one_hot

_SOFTMAX_OPERATIONS = 40
# A user's `init` divides by each component's weight, so none gets exactly zero.
_STRAY_SHARE = 1e-6


class MixtureParams(NamedTuple):
    """Parameters of a mixture.

    Attributes:
        weights: (k,) mixing proportions that sum to one.
        components: the family's parameters, such as `GaussianParams`, for all k components.

    Under `Variational` both are distributions: see there.
    """

    weights: Any
    components: Any


class Mixing(Model):
    @property
    @abstractmethod
    def _emission(self) -> Emission: ...

    @abstractmethod
    def _log_weights(self, params: MixtureParams) -> Float[Array, "k"]:
        """What the E-step adds to each component's log-density."""

    @property
    def _has_update(self) -> bool:
        return self._emission.has_update

    def _cost(self, n_columns: int) -> Cost:
        k = self._n_components
        cost = self._emission.cost(k, n_columns)
        return cost._replace(
            parameters=cost.parameters + k, operations=cost.operations + _SOFTMAX_OPERATIONS * k
        )

    @property
    def _uses_covariates(self) -> bool:
        return self._emission.uses_covariates

    def _n_covariates(self, params: MixtureParams) -> int | None:
        return self._emission.n_covariates(params.components)

    def _violations(self, x: Any) -> list[Violation]:
        return self._emission.violations(x)

    def _start(self, key: Array, index: Array, sample: Rows, base: MixtureParams, fixed: Fixed) -> Any:
        coordinates = sample._replace(x=self._emission.start_coordinates(sample), covariates=None, gaps=1)
        coordinates = coordinates._replace(x=coordinates.filled(coordinates.means()[:, None]), gaps=0)
        size = self._start_size(index) if sample.labels is None and not fixed else None
        labels = draw_partition(key, index, coordinates, self._n_components, size)
        return self._from_partition(key, base, sample, labels, fixed)

    def _start_size(self, index: Array) -> Array | None:
        """How many components get rows in start number `index`, if not all."""
        return None

    def _seed(
        self, key: Array, base: MixtureParams, rows: Rows, labels: Array, fixed: Fixed
    ) -> MixtureParams:
        if self._has_update:
            return base
        resp = (
            jnp.maximum(one_hot(labels, self._n_components, rows.x.dtype), _STRAY_SHARE) * rows.weights[None]
        )
        components = self._emission.seed(key, base.components, rows, resp, fixed.under("components"))
        return base._replace(components=components)

    def _expect(self, params: MixtureParams, rows: Rows, fast: bool) -> tuple[Array, Any]:
        log_weights = self._log_weights(params)[:, None]

        def respond(log_prob: Array, block: Rows) -> tuple[Array, Array]:
            resp, log_prob = normalise(_within_labels(log_prob + log_weights, block), block.weights)
            return inner(block.weights, log_prob, 0), resp

        return sum_statistics(self._emission, params.components, rows, fast, respond)

    def _fast_error(self, params: MixtureParams) -> Array:
        return self._emission.fast_error(params.components)

    def _fast_constant(self, rows: Rows) -> Array:
        return self._emission.fast_constant(rows)

    def _collect(self, params: MixtureParams, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        def respond(_: Array, block: Rows, given: Array) -> tuple[None, Array]:
            return None, assign(given) * block.weights[None]

        return sum_statistics(self._emission, params.components, rows, False, respond, per_row)[1]

    def _joint(self, params: MixtureParams) -> Joint:
        of_components, floats_per_row = log_densities(
            partial(self._emission.kernel, params.components, False)
        )
        log_weights = self._log_weights(params)[:, None]
        return Joint(
            lambda block: _within_labels(of_components(block) + log_weights, block), normalise, floats_per_row
        )

    def _scorer(self, params: MixtureParams) -> Scorer:
        kernel = partial(self._emission.kernel, params.components, False)
        return self._scorer_of(params, kernel, self._log_weights(params))

    def _scorer_of(
        self, params: MixtureParams, kernel: Callable[[int], Kernel[Evaluation]], log_weights: Array
    ) -> Scorer:
        of_components, floats_per_row = log_densities(kernel)

        def scores(block: Rows) -> Array:
            outside = broken_rows(self._violations(block.x), block.x)
            return jnp.where(outside[None], jnp.nan, of_components(block) + log_weights[:, None])

        return Scorer(scores, normalise, partial(self._emission.fill, params.components), floats_per_row)


def _within_labels(logits: Float[Array, "k rows"], block: Rows) -> Float[Array, "k rows"]:
    if block.labels is None:
        return logits
    return jnp.where((block.labels < 0)[None] | one_hot(block.labels, len(logits), bool), logits, -jnp.inf)
