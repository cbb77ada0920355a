"""The von Mises family, for angles."""

import math
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Doubt, Emission, Measure
from latentmix.families.directional.bessel import bessel
from latentmix.families.directional.von_mises_fisher import best_concentrations, draw_angles, root_information
from latentmix.families.exponential import ExponentialFamily, Held, Terms
from latentmix.families.health.isotropic import highest_concentration
from latentmix.families.profiles import Profile, from_scipy
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import NON_NEGATIVE
from latentmix.parameters.fixed import Fixed

# Two turns leave room for any convention of where the circle starts, and for a sum of two angles.
_WIDEST_ANGLE = 4 * math.pi
# A full turn, with room for angles that were rounded.
_WIDEST_SPAN = 2 * math.pi + 0.1


class VonMisesParams(NamedTuple):
    """Parameters of k components over d columns of angles.

    Attributes:
        means: (k, d) in radians. Fitted ones are from -pi to pi.
        concentrations: (k, d) kappa. At zero a component is uniform, and at high ones nearly Gaussian.
    """

    means: Float[Array, "k d"]
    concentrations: Float[Array, "k d"]


@final
class VonMises(ExponentialFamily):
    """Columns of angles in radians, independent within a component (Mardia and Jupp, 2000).

    p(x[c]) = exp(concentrations[j, c] * cos(x[c] - means[j, c])) / (2 pi I0(concentrations[j, c]))
    """

    _limits: Float[Array, "2 d"] = resolved()
    """The lowest and the highest fitted angle, which show where the data's circle starts."""

    _parameters = VonMisesParams(Parameter(("k", "columns")), Parameter(("k", "columns"), NON_NEGATIVE))

    def _violations(self, x: Any) -> list[Violation]:
        rule = (
            "VonMises takes radians, and this looks like degrees; convert the column with np.radians, "
            "or if it is a running total of radians take it modulo 2 pi"
        )
        return [Violation(abs(x) > _WIDEST_ANGLE, rule)]

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.CIRCLE] * n_columns

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return super()._resolve(columns, rows, k)._replace(_limits=jax.lax.stop_gradient(rows.limits()))

    def _as_in_data(self, angles: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        """From -pi to pi, or in a column whose fitted angles were so, from zero to 2 pi."""
        if self._limits is None:
            return angles
        starts_at_zero = (self._limits[:1] >= 0) & (self._limits[1:] > math.pi)
        return jnp.where(starts_at_zero & (angles < 0), angles + 2 * math.pi, angles)

    def _doubts(self, published: Any, counts: np.ndarray, fixed: Fixed, n_columns: int) -> list[Doubt]:
        spans = np.zeros(n_columns) if self._limits is None else np.ptp(np.asarray(self._limits), axis=0)
        advice = "VonMises takes radians. If these are degrees, hours or months, scale a full turn to 2 pi"
        return [Doubt(spans > _WIDEST_SPAN, "the angles span more than a full turn in {}", advice)]

    def _sufficient(self, location: Array, x: Array) -> Terms:
        """The sine and the versine, which is one less the cosine."""
        angle = _between(x, location)
        return jnp.sin(angle), 2 * jnp.sin(angle / 2) ** 2

    def _shifted(self, terms: Terms, old: Array, new: Array) -> Terms:
        (weight, sines, versines), (sine, versine) = terms, self._sufficient(new, old)
        cosines = weight - versines
        return weight, sines * (1 - versine) + cosines * sine, versines + cosines * versine + sines * sine

    def _natural(self, params: VonMisesParams) -> Terms:
        kappa = params.concentrations
        return -bessel(0, kappa).log_scaled - math.log(2 * math.pi), jnp.zeros_like(kappa), -kappa

    def _maximized(self, params: VonMisesParams, means: Terms, held: Held) -> Any:
        (old, kappa), (_, sine, before) = params, means
        new = old if held.location else _between(old + jnp.arctan2(sine, 1 - before), jnp.zeros_like(old))
        if not held.concentration:
            versine = self._shifted(means, old, new)[2]
            # A long turn loses digits to cancellation, so the spread is rounded up. The next step is exact.
            versine = jnp.clip(versine + 4 * epsilon(old) * jnp.abs(before - versine), 0, 1)
            kappa = best_concentrations(1 - versine, versine, 2)
        return VonMisesParams(new, kappa)

    def _concentration_for(self, location: Array, variance: Array) -> Array:
        return 1 / jnp.broadcast_to(variance, location.shape)

    def _numerical_floors(self, location: Array) -> Array:
        return jnp.maximum(super()._numerical_floors(location), 1 / highest_concentration(location, 2))

    def _cell_moments(self, params: VonMisesParams) -> tuple[Array, Array]:
        """Along the circle from the mean. The variance is right for low concentrations and for high ones."""
        return params.means, jax.lax.rsqrt(params.concentrations**2 + (3 / math.pi**2) ** 2)

    def _errors(self, params: VonMisesParams) -> VonMisesParams:
        of_mean, of_concentration = root_information(params.concentrations, 2)
        return VonMisesParams(1 / jnp.maximum(of_mean, 1 / math.pi), 1 / of_concentration)

    def _difference(self, new: VonMisesParams, old: VonMisesParams) -> VonMisesParams:
        return VonMisesParams(_between(new.means, old.means), new.concentrations - old.concentrations)

    def _draw(self, key: Array, params: VonMisesParams) -> Array:
        return self._sample(key, params, jnp.arange(len(params.means)), None)

    def _sample(self, key: Array, params: VonMisesParams, labels: Array, covariates: Array | None) -> Array:
        (size_key, sign_key), (means, kappa), d = jax.random.split(key), params, params.means.shape[1]
        cells = labels[:, None] * d + jnp.arange(d, dtype=labels.dtype)[None]
        sizes = draw_angles(size_key, kappa.ravel(), cells.ravel(), 2).reshape(cells.shape)
        turns = sizes * jax.random.rademacher(sign_key, cells.shape, means.dtype)
        return self._as_in_data(_between(means[labels], turns))

    def _fill(self, params: VonMisesParams, block: Rows, resp: Array) -> Array:
        """The direction of the mean on the circle."""
        lengths = bessel(0, params.concentrations).ratio
        sines, cosines = (einsum("kd,kn->nd", lengths * f(params.means), resp) for f in (jnp.sin, jnp.cos))
        return self._as_in_data(jnp.arctan2(sines, cosines)).T

    def _moments(self, params: VonMisesParams) -> tuple[Array, Array]:
        return Emission._moments(self, params)

    def _start_coordinates(self, rows: Rows) -> Array:
        spreads = jnp.sqrt(jnp.minimum(self._cell_moments(self._overall)[1], 1)).T
        return jnp.concatenate([jnp.cos(rows.x) / spreads, jnp.sin(rows.x) / spreads])

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        means, kappa = published
        return [Profile("angle", means, lambda i: from_scipy("vonmises", kappa[:, i], means[:, i]))]


def _between(angle: Array, origin: Array) -> Array:
    """angle - origin, from -pi to pi. Whole turns come off the larger one first, which rounds nothing."""
    turns, turn = jnp.round((angle - origin) / (2 * math.pi)), float(np.array(2 * math.pi, angle.dtype))
    is_larger = jnp.abs(angle) > jnp.abs(origin)
    rough = jnp.where(is_larger, (angle - turns * turn) - origin, angle - (origin + turns * turn))
    return rough - turns * (2 * math.pi - turn)
