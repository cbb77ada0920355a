"""The gamma family, for positive values."""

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
from latentmix.numerics.newton import inverse_of_power_law
from latentmix.numerics.special import digamma_minus_log
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE


class GammaFamilyParams(NamedTuple):
    """Parameters of k components over d positive columns.

    Attributes:
        means: (k, d).
        shapes: (k, d). The scale is mean / shape, and the standard deviation mean / sqrt(shape).
    """

    means: Float[Array, "k d"]
    shapes: Float[Array, "k d"]


@final
class GammaFamily(ExponentialFamily):
    """Positive columns, such as durations and distances, independent within a component (Minka, 2002).

    x[c] ~ Gamma(shape=shapes[j, c], scale=means[j, c] / shapes[j, c])
    """

    _parameters = GammaFamilyParams(*[Parameter(("k", "columns"), POSITIVE)] * 2)
    _excludes_zero = True

    def _violations(self, x: Any) -> list[Violation]:
        return not_positive(x, "GammaFamily")

    def _sufficient(self, location: Array, x: Array) -> Terms:
        return ratios.ratio_terms(location, x)

    def _fast_sufficient(self, location: Array, x: Array) -> Terms:
        return ratios.fast_ratio_terms(location, x)

    def _shifted(self, terms: Terms, old: Array, new: Array) -> Terms:
        return terms[0], *ratios.shifted_terms(terms[0], terms[1], terms[2], old, new)

    def _natural(self, params: GammaFamilyParams) -> Terms:
        return ratios.log_gamma_peak(params.shapes), jnp.zeros_like(params.shapes), -params.shapes

    def _log_base(self, x: Array) -> Array:
        return -jnp.log(x)

    def _maximized(self, params: GammaFamilyParams, means: Terms, held: Held) -> Any:
        (old, shapes), (_, excess, before) = params, means
        new = old if held.location else jnp.maximum(old + old * excess, epsilon(old) * old)
        if not held.concentration:
            found = ratios.rounded_up(self._shifted(means, old, new)[2], before)
            shapes = inverse_of_power_law(lambda shape: -digamma_minus_log(shape), found, 0.7 / found)
        return GammaFamilyParams(new, shapes)

    def _concentration_for(self, location: Array, variance: Array) -> Array:
        return jnp.maximum(location**2 / variance, 1)

    def _cell_moments(self, params: GammaFamilyParams) -> tuple[Array, Array]:
        return params.means, params.means**2 / params.shapes

    def _errors(self, params: GammaFamilyParams) -> GammaFamilyParams:
        means, shapes = params
        return GammaFamilyParams(means * jax.lax.rsqrt(shapes), jax.lax.rsqrt(ratios.trigamma_excess(shapes)))

    def _draw(self, key: Array, params: GammaFamilyParams) -> Array:
        means, shapes = params
        return jnp.maximum(means * (jax.random.gamma(key, shapes, dtype=means.dtype) / shapes), tiny(means))

    def _start_coordinates(self, rows: Rows) -> Array:
        # The logarithm has the same spread at any mean.
        spreads = jnp.sqrt(ratios.trigamma_excess(self._overall.shapes) + 1 / self._overall.shapes)
        return jnp.log(rows.x / self._overall.means.T) / spreads.T

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        means, shapes = published
        return [
            Profile("positive", means, lambda i: from_scipy("gamma", shapes[:, i], 0, (means / shapes)[:, i]))
        ]
