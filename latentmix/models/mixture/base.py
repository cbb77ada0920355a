"""What a mixture does with its rows, whether its parameters are points or distributions."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import broken_rows
from latentmix.data.input.fixed import Fixed
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Evaluation, Fast, Kernel
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.models.base.emitting import Emitting, within_labels
from latentmix.models.base.independent import Independent
from latentmix.models.base.model import Assignment, Draw
from latentmix.models.base.objective import Joint
from latentmix.models.base.scoring import Scorer
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import normalise


class MixtureParams(NamedTuple):
    """Parameters of a mixture.

    Attributes:
        weights: (k,) mixing proportions that sum to one; or with `weights_on`, `SoftmaxParams`.
        components: the family's parameters, such as `GaussianParams`, for all k components.

    Under `Variational` both are distributions: see there.
    """

    weights: Any
    components: Any


class WithWeights(NamedTuple):
    """The statistics of a mixture whose weights need more than the counts. Others have the family's alone."""

    components: Any
    weights: Any

    @property
    def counts(self) -> Float[Array, "k"]:
        return self.components.counts


def joined(of_components: Any, of_weights: Any) -> Any:
    return of_components if of_weights is None else WithWeights(of_components, of_weights)


def apart(statistics: Any) -> WithWeights:
    return statistics if isinstance(statistics, WithWeights) else WithWeights(statistics, None)


class Mixing(Emitting, Independent):
    _branch: ClassVar[str] = "components"

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: MixtureParams, fixed: Fixed) -> Any:
        parted = sample._replace(partition=self._partition(draw, sample, fixed))
        return self._from_partition(draw.key, base, parted, fixed)

    def _expect(self, params: MixtureParams, rows: Rows, fast: Fast) -> tuple[Array, Any]:
        return self._expect_at_power(params, rows, fast, 1)

    def _expect_tempered(self, params: MixtureParams, rows: Rows, temperature: Array) -> tuple[Array, Any]:
        objective, statistics = self._expect_at_power(params, rows, False, 1 / temperature)
        return temperature * objective, statistics

    def _expect_at_power(
        self, params: MixtureParams, rows: Rows, fast: Fast, power: Any
    ) -> tuple[Array, Any]:
        def respond(log_prob: Array, block: Rows) -> tuple[tuple[Array, Any], Array]:
            scores = power * (log_prob + self._log_weights_of(params, block))
            resp, log_prob = normalise(within_labels(scores, block), block.weights)
            return (inner(block.weights, log_prob, 0), self._weight_sums(params, block, resp)), resp

        (objective, of_weights), sums = sum_statistics(self._emission, params.components, rows, fast, respond)
        return objective, joined(sums, of_weights)

    def _collect(self, params: MixtureParams, rows: Rows, assign: Assignment, per_row: Array) -> Any:
        def respond(_: Array, block: Rows, given: Array) -> tuple[Any, Array]:
            resp = assign(given) * block.weights[None]
            return self._weight_sums(params, block, resp), resp

        of_weights, sums = sum_statistics(self._emission, params.components, rows, False, respond, per_row)
        return joined(sums, of_weights)

    def _weight_sums(self, params: MixtureParams, block: Rows, resp: Float[Array, "k rows"]) -> Any:
        """What the M-step of the weights needs beside the counts, if anything."""
        return None

    def _joint(self, params: MixtureParams) -> Joint:
        return self._as_mixture(params)

    def _scorer(self, params: MixtureParams) -> Scorer:
        kernel = partial(self._emission._kernel, params.components, False)
        return self._scorer_of(params, kernel, partial(self._log_weights_of, params))

    def _scorer_of(
        self,
        params: MixtureParams,
        kernel: Callable[[int], Kernel[Evaluation]],
        log_weights: Callable[[Rows], Array],
    ) -> Scorer:
        of_components, floats_per_row = log_densities(kernel)

        def scores(block: Rows) -> Array:
            outside = broken_rows(self._violations(block.x), block.x)
            return jnp.where(outside[None], jnp.nan, of_components(block) + log_weights(block))

        return Scorer(scores, normalise, partial(self._emission._fill, params.components), floats_per_row)
