"""What a mixture does with its rows, whether its parameters are points or distributions."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import broken_rows
from latentmix.data.input.fixed import Fixed
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Evaluation, Fast, Kernel
from latentmix.families.passes import log_densities, sum_statistics
from latentmix.models.base.emitting import Emitting, within_labels
from latentmix.models.base.independent import Independent
from latentmix.models.base.model import Draw
from latentmix.models.base.objective import Joint
from latentmix.models.base.scoring import Scorer
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.probability import inverse_cdf, normalise


class MixtureParams(NamedTuple):
    """Parameters of a mixture.

    Attributes:
        weights: (k,) mixing proportions that sum to one.
        components: the family's parameters, such as `GaussianParams`, for all k components.

    Under `Variational` both are distributions: see there.
    """

    weights: Any
    components: Any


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
        log_weights = self._log_weights(params)[:, None]

        def respond(log_prob: Array, block: Rows) -> tuple[Array, Array]:
            resp, log_prob = normalise(within_labels(power * (log_prob + log_weights), block), block.weights)
            return inner(block.weights, log_prob, 0), resp

        return sum_statistics(self._emission, params.components, rows, fast, respond)

    def _joint(self, params: MixtureParams) -> Joint:
        return self._as_mixture(params)

    def _scorer(self, params: MixtureParams) -> Scorer:
        kernel = partial(self._emission._kernel, params.components, False)
        return self._scorer_of(params, kernel, self._log_weights(params))

    def _scorer_of(
        self, params: MixtureParams, kernel: Callable[[int], Kernel[Evaluation]], log_weights: Array
    ) -> Scorer:
        of_components, floats_per_row = log_densities(kernel)

        def scores(block: Rows) -> Array:
            outside = broken_rows(self._violations(block.x), block.x)
            return jnp.where(outside[None], jnp.nan, of_components(block) + log_weights[:, None])

        return Scorer(scores, normalise, partial(self._emission._fill, params.components), floats_per_row)

    def _draw_rows(
        self, key: Array, weights: Array, components: Any, n: int, covariates: Array | None
    ) -> tuple[Array, Array]:
        label_key, row_key = jax.random.split(key)
        labels = inverse_cdf(weights, jax.random.uniform(label_key, (n,), weights.dtype))
        return self._emission._sample(row_key, components, labels, covariates), labels


def weights_change(old: Float[Array, "k"], new: Float[Array, "k"]) -> Change:
    """Each weight's change in proportion to itself, which counts for its own share of the rows."""
    larger = jnp.maximum(jnp.maximum(old, new), tiny(new))
    return Change((new - old) / larger, larger)
