"""The Watson family, for axes."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.directional import kummer
from latentmix.families.directional.rules import no_direction
from latentmix.families.discrete.tallies import partly_missing
from latentmix.families.health.degeneracy import Health
from latentmix.families.health.isotropic import highest_concentration, isotropic_health
from latentmix.families.profiles import Profile
from latentmix.numerics import linalg
from latentmix.numerics.batching import select, take
from latentmix.numerics.coordinates import Steps, at_origin
from latentmix.numerics.linalg import einsum, epsilon, unit_vectors
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import UNIT_VECTOR
from latentmix.parameters.fixed import Fixed

# With more columns, starts see a row through this many squared projections, not all its products.
_MOST_MULTIPLIED, _PROJECTIONS = 16, 256


class WatsonParams(NamedTuple):
    """Parameters of k distributions of axes in d dimensions.

    Attributes:
        axes: (k, d) unit vectors, whose sign has no meaning.
        concentrations: (k,) kappa. Rows gather along the axis if it is positive, and in a girdle at right
            angles to the axis if it is negative.
    """

    axes: Float[Array, "k d"]
    concentrations: Float[Array, "k"]


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    scatter: Float[Array, "k d d"]
    """Of the unit rows, in a frame that begins with the axis, so that small entries keep their digits."""


@final
class Watson(Emission):
    """Axes, where x and -x are the same, such as fibres, fold poles or unit quaternions (Sra and Karp, 2013).

        p(x) = exp(concentrations[j] * (axes[j] @ x) ** 2) / normaliser(concentrations[j])

    Each row is scaled to unit length first. The density is per unit of the whole sphere's surface.
    """

    _columns: Columns = resolved()

    _parameters = WatsonParams(Parameter(("k", "columns"), UNIT_VECTOR), Parameter(("k",)))

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * n_columns**2, 2 * k * n_columns * (n_columns + 6), 20 * k * n_columns**3)

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.SPHERE] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        return [partly_missing(x, "Watson"), *no_direction(x)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if len(data.columns) < 2:
            raise ValueError(
                "Watson needs two columns or more; for an axis as an angle, pass its cosine and sine."
            )
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    def _neutral_params(self, k: int) -> WatsonParams:
        d, dtype = len(self._columns.centre), self._columns.centre.dtype
        return WatsonParams(jnp.full((k, d), d**-0.5, dtype), jnp.zeros(k, dtype))

    def _start_coordinates(self, rows: Rows) -> Array:
        x, d = unit_vectors(rows.x, axis=0), len(rows.x)
        if d <= _MOST_MULTIPLIED:
            return (x[:, None] * x[None]).reshape(d * d, -1)
        return (
            einsum(
                "pd,dn->pn", jnp.asarray(np.random.default_rng(0).normal(size=(_PROJECTIONS, d)), x.dtype), x
            )
            ** 2
        )

    def _kernel(self, params: WatsonParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), (axes, kappa) = params.axes.shape, params
        log_normalisers, frames = kummer.angles(kappa, d).log_normaliser, _frames(axes)

        def evaluate(block: Rows) -> Evaluation:
            x, observed = block.filled(1), block.observed[:1]
            squares = (x**2).sum(0, keepdims=True)
            # Scaling a row that is of unit length already would only round it, but the derivative is needed.
            is_unit = jnp.abs(squares - 1) < 8 * epsilon(x)
            x = x * jnp.where(
                is_unit, 1 - (squares - jax.lax.stop_gradient(squares)) / 2, jax.lax.rsqrt(squares)
            )
            cosines = einsum("kd,dn->kn", frames[:, 0], x)
            nearer_end = jnp.sign(einsum("kd,dn->kn", axes, x))[:, None] * axes[:, :, None]
            across = einsum("ked,kdn->ken", frames[:, 1:], x[None] - nearer_end)
            deviations = jnp.where(kappa[:, None] > 0, (across**2).sum(1), -(cosines**2))

            def sums(resp: Array) -> _Sums:
                turned = jnp.concatenate([cosines[:, None], across], 1)
                return _Sums(resp.sum(1), einsum("kdn,ken->kde", (resp * observed)[:, None] * turned, turned))

            return Evaluation((-log_normalisers[:, None] - kappa[:, None] * deviations) * observed, sums)

        return Kernel(evaluate, 4 * k * (d + 1), 2 * d)

    def _update(self, params: WatsonParams, statistics: _Sums, fixed: Fixed, active: Active) -> WatsonParams:
        """The best axis is the first principal one, or for a negative concentration the last."""
        d, mass = params.axes.shape[1], linalg.diagonal(statistics.scatter).sum(1)
        means = statistics._replace(scatter=statistics.scatter / safe_counts(mass)[:, None, None])

        def along(axes: Array) -> tuple[WatsonParams, Array]:
            """With the mean log-density."""
            squares = linalg.diagonal(self._recentred(means, params, params._replace(axes=axes)).scatter)
            # A long turn loses digits to cancellation, so the spread is rounded up. The next step is exact.
            least = 4 * d * epsilon(axes) * ((axes - params.axes) ** 2).sum(1) + 0.5 / highest_concentration(
                axes, 1
            )
            cosines = jnp.maximum(squares[:, 0], least)
            sines = jnp.maximum(squares[:, 1:].sum(1), (d - 1) * least)
            kappa = (
                params.concentrations
                if "concentrations" in fixed
                else kummer.best_concentrations(cosines, sines, d)
            )
            fit = -kappa * jnp.where(kappa > 0, sines, -cosines) - kummer.angles(kappa, d).log_normaliser
            return WatsonParams(axes, kappa), fit

        if "axes" in fixed:
            return select(has_weight(mass), along(params.axes)[0], params)
        # An empty component gets distinct eigenvalues, so that its derivative is finite.
        scatter = select(has_weight(mass), means.scatter, jnp.diag(jnp.arange(d, dtype=mass.dtype))[None])
        ends = einsum(
            "kef,ked->fkd", jnp.linalg.eigh(scatter)[1][:, :, np.array([-1, 0])], _frames(params.axes)
        )
        ends = unit_vectors(jnp.where((ends * params.axes[None]).sum(2, keepdims=True) < 0, -ends, ends))
        both, (of_axis, of_girdle) = jax.vmap(along)(ends)
        # On a circle, a girdle is the same as an axis at right angles.
        is_girdle = (
            params.concentrations < 0 if "concentrations" in fixed else (of_girdle > of_axis) & (d > 2)
        )
        return select(has_weight(mass), select(is_girdle, take(both, 1), take(both, 0)), params)

    def _recentred(self, statistics: _Sums, old: WatsonParams, new: WatsonParams) -> _Sums:
        turn = einsum("kad,kbd->kab", _frames(new.axes), _frames(old.axes))
        return statistics._replace(scatter=einsum("kab,kbc,kdc->kad", turn, statistics.scatter, turn))

    def _changes(self, old: WatsonParams, new: WatsonParams, shares: Array) -> list[Change]:
        of_axis, of_concentration = _root_information(new)
        return [
            Change((new.axes - old.axes) * of_axis[:, None], shares[:, None]),
            Change((new.concentrations - old.concentrations) * of_concentration, shares),
        ]

    def _apply_step(self, params: WatsonParams, steps: Steps, fixed: Fixed) -> WatsonParams:
        (axes, kappa), (of_axis, of_concentration) = params, _root_information(at_origin(params))
        if "axes" not in fixed:
            axes = unit_vectors(axes + steps.each(axes.shape[1]) / jnp.maximum(of_axis, 1)[:, None])
        if "concentrations" not in fixed:
            # Steps in the inverse sinh are relative at a high concentration, and can change its sign.
            turns = steps.each() / (of_concentration * jnp.hypot(1, at_origin(kappa)))
            kappa = kappa + 2 * jnp.cosh(jnp.arcsinh(kappa) + turns / 2) * jnp.sinh(turns / 2)
            kappa = jnp.clip(kappa, -highest_concentration(kappa, 1), highest_concentration(kappa, 1))
        return WatsonParams(axes, kappa)

    def _extrapolated(self, params: WatsonParams, by: WatsonParams) -> WatsonParams:
        return WatsonParams(unit_vectors(params.axes + by.axes), params.concentrations + by.concentrations)

    def _health(self, params: WatsonParams, rows: Array) -> Health:
        (axes, kappa), d = params, params.axes.shape[1]
        pulls = jnp.abs(kummer.angles(kappa, d).along - 1 / d) * d / (d - 1)

        def squared_distances(hosts: Array) -> Array:
            own, of_hosts = axes * pulls[:, None], (axes * pulls[:, None])[hosts]
            nearer = jnp.minimum(((own - of_hosts) ** 2).sum(1), ((own + of_hosts) ** 2).sum(1))
            return jnp.where(kappa * kappa[hosts] < 0, pulls**2 + pulls[hosts] ** 2, nearer)

        shares = jnp.abs(kappa) / highest_concentration(kappa, 1)
        return isotropic_health(jnp.abs(axes), 2 * jnp.abs(kappa) + d, shares, d - 1, d, squared_distances)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("point", published.axes)]

    def _sample(self, key: Array, params: WatsonParams, labels: Array, covariates: Array | None) -> Array:
        (angle_key, sign_key, key), axes = jax.random.split(key, 3), params.axes[labels]
        z = kummer.draw_logits(angle_key, params.concentrations, labels, axes.shape[1])[:, None]
        tangents = jax.random.normal(key, axes.shape, axes.dtype)
        # Project twice: if a draw lies nearly along the axis, rounding spoils one projection.
        for _ in range(2):
            tangents = unit_vectors(tangents - axes * (tangents * axes).sum(1, keepdims=True))
        cosines = jax.random.rademacher(sign_key, z.shape, z.dtype) * jnp.exp(jax.nn.log_sigmoid(-z) / 2)
        return cosines * axes + jnp.exp(jax.nn.log_sigmoid(z) / 2) * tangents

    def _fill(self, params: WatsonParams, block: Rows, resp: Array) -> Array:
        """An axis has no mean, so this is a mode of the likeliest component."""
        modes = jnp.where(params.concentrations[:, None] < 0, _frames(params.axes)[:, 1], params.axes)
        return modes[resp.argmax(0)].T

    def _moments(self, params: WatsonParams) -> tuple[Array, Array]:
        (axes, kappa), d = params, params.axes.shape[1]
        _, along, across, _ = kummer.angles(kappa, d)
        sideways = linalg.diagonal_matrices(jnp.tile(across[:, None] / (d - 1), (1, d)))
        return 0 * axes, sideways + (along - across / (d - 1))[:, None, None] * axes[:, :, None] * axes[
            :, None
        ]


def _frames(axes: Float[Array, "k d"]) -> Float[Array, "k d d"]:
    """Householder reflections, whose first row is the axis or its opposite."""
    axes = unit_vectors(axes)
    normals = unit_vectors(axes.at[:, 0].add(jnp.where(axes[:, 0] < 0, -1, 1).astype(axes.dtype)))
    return jnp.eye(axes.shape[1], dtype=axes.dtype)[None] - 2 * normals[:, :, None] * normals[:, None]


def _root_information(params: WatsonParams) -> tuple[Array, Array]:
    """About a turn of the axis, and about the concentration."""
    kappa, d = params.concentrations, params.axes.shape[1]
    _, along, across, variance = kummer.angles(kappa, d)
    return jnp.sqrt(jnp.abs(2 * kappa * (along - across / (d - 1))) + epsilon(kappa)), jnp.sqrt(variance)
