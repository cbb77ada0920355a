"""The beta family, for proportions."""

from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Rows
from latentmix.families.continuous import ratios
from latentmix.families.continuous.rules import not_positive
from latentmix.families.exponential import ExponentialFamily, Held, Terms
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.linalg import epsilon, tiny
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import INNER_PROBABILITY, POSITIVE


class BetaFamilyParams(NamedTuple):
    """Parameters of k components over d columns of proportions.

    Attributes:
        means: (k, d).
        concentrations: (k, d) the sum of the two shapes, which are mean and 1 - mean times this.
    """

    means: Float[Array, "k d"]
    concentrations: Float[Array, "k d"]


@final
class BetaFamily(ExponentialFamily):
    """Columns between 0 and 1, independent within a component (Ferrari and Cribari-Neto, 2004).

    x[c] ~ Beta(means[j, c] * concentrations[j, c], (1 - means[j, c]) * concentrations[j, c])
    """

    _parameters = BetaFamilyParams(
        *(Parameter(("k", "columns"), own) for own in (INNER_PROBABILITY, POSITIVE))
    )
    _excludes_zero = True

    def _violations(self, x: Any) -> list[Violation]:
        rule = (
            "BetaFamily takes proportions under one; divide percentages by 100, and move exact ones "
            "a little down"
        )
        return [Violation(x >= 1, rule), *not_positive(x, "BetaFamily")]

    def _sufficient(self, location: Array, x: Array) -> Terms:
        return *ratios.ratio_terms(location, x), *ratios.ratio_terms(1 - location, _rest(x), location - x)

    def _fast_sufficient(self, location: Array, x: Array) -> Terms:
        return *ratios.fast_ratio_terms(location, x), *ratios.fast_ratio_terms(1 - location, _rest(x))

    def _shifted(self, terms: Terms, old: Array, new: Array) -> Terms:
        of_rest = ratios.shifted_terms(terms[0], terms[3], terms[4], 1 - old, 1 - new, new - old)
        return terms[0], *ratios.shifted_terms(terms[0], terms[1], terms[2], old, new), *of_rest

    def _natural(self, params: BetaFamilyParams) -> Terms:
        (a, b), zeros = _shapes(params), jnp.zeros_like(params.means)
        return (
            ratios.log_gamma_peak(a) + ratios.log_gamma_peak(b) - ratios.log_gamma_peak(a + b),
            zeros,
            -a,
            zeros,
            -b,
        )

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x) - jnp.log(_rest(x))

    def _maximized(self, params: BetaFamilyParams, means: Terms, held: Held) -> Any:
        both = jnp.stack([params.means, 1 - params.means])
        excess, deviances = jnp.stack(means[1::2]), jnp.stack(means[2::2])
        both, concentrations = ratios.best_dirichlets(both, params.concentrations, excess, deviances, held)
        return BetaFamilyParams(jnp.minimum(both[0], 1 - epsilon(both)), concentrations)

    def _concentration_for(self, location: Array, variance: Array) -> Array:
        # With a shape under one, the density is not a spike but a pole at the bound.
        return jnp.maximum(location * (1 - location) / variance - 1, 1 / jnp.minimum(location, 1 - location))

    def _cell_moments(self, params: BetaFamilyParams) -> tuple[Array, Array]:
        return params.means, params.means * (1 - params.means) / (params.concentrations + 1)

    def _errors(self, params: BetaFamilyParams) -> BetaFamilyParams:
        spread = jnp.sqrt(self._cell_moments(params)[1])
        return BetaFamilyParams(
            jnp.minimum(spread, jnp.minimum(params.means, 1 - params.means)), 2**0.5 * params.concentrations
        )

    def _draw(self, key: Array, params: BetaFamilyParams) -> Array:
        x = jax.random.beta(key, *_shapes(params), dtype=params.means.dtype)
        return jnp.clip(x, tiny(x), 1 - epsilon(x) / 2)

    def _start_coordinates(self, rows: Rows) -> Array:
        variances = sum(ratios.trigamma_excess(shape) + 1 / shape for shape in _shapes(self._overall))
        return jnp.log(rows.x / _rest(rows.x)) / jnp.sqrt(variances).T

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        a, b = _shapes(published)
        return [Profile("positive", published.means, lambda i: from_scipy("beta", a[:, i], b[:, i]))]


def _shapes(params: BetaFamilyParams) -> tuple[Array, Array]:
    return params.means * params.concentrations, (1 - params.means) * params.concentrations


def _rest(x: Array) -> Array:
    """1 - x. The cast to float32 may have rounded x up to one."""
    return jnp.maximum(1 - x, epsilon(x) / 4)
