"""The von Mises-Fisher family, for directions."""

from typing import Any, Literal, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_choice
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.sparse import products, squared_lengths, unit_rows, weighted_sums
from latentmix.families.anchoring import Anchored, pairwise
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.directional.bessel import Bessel, bessel
from latentmix.families.directional.rules import no_direction
from latentmix.families.discrete.tallies import partly_missing
from latentmix.families.health.degeneracy import Health
from latentmix.families.health.isotropic import highest_concentration, isotropic_health
from latentmix.families.profiles import Profile
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.linalg import diagonal_matrices, einsum, epsilon, inner, tiny, unit_vectors
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import NON_NEGATIVE, UNIT_VECTOR
from latentmix.parameters.fixed import Fixed

# Angles are drawn within this many standard deviations of their mode, from a table of 2**9 cells.
_ANGLE_REACH, _ANGLE_BITS = 13, 9


class VonMisesFisherParams(NamedTuple):
    """Parameters of k distributions on the unit sphere in d dimensions.

    Attributes:
        directions: (k, d) unit vectors.
        concentrations: (k,) kappa. At zero a component is uniform.
    """

    directions: Float[Array, "k d"]
    concentrations: Float[Array, "k"]


class _Sums(NamedTuple):
    """Weighted sums of 1, r and |r|^2, where r is a unit row minus a component's current direction."""

    counts: Float[Array, "k"]
    mass: Float[Array, "k"]
    """The counts of the rows that are not missing."""
    first: Float[Array, "k d"]
    squares: Float[Array, "k"]


@final
class VonMisesFisher(Emission):
    """Directions, such as text embeddings (Banerjee, Dhillon, Ghosh and Sra, 2005).

        p(x) = exp(concentrations[j] * directions[j] @ x) / normaliser(concentrations[j])

    Each row is scaled to unit length first. The density is per unit of the sphere's surface, as in SciPy.

    Args:
        concentration: "free" for one in each component, or "tied" for one that all share. In many columns
            a free one lets a diffuse component take every row that lies between the others.
    """

    concentration: Literal["free", "tied"] = static(default="free")
    _columns: Columns = resolved()

    def __post_init__(self) -> None:
        checked_choice(self.concentration, "concentration", ("free", "tied"))

    @property
    def _is_tied(self) -> bool:
        return self.concentration == "tied"

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * (n_columns + 1), 8 * k * n_columns)

    @property
    def _parameters(self) -> Any:
        tied = (lambda *_: 1, _check_equal) if self._is_tied else ()
        return VonMisesFisherParams(
            Parameter(("k", "columns"), UNIT_VECTOR), Parameter(("k",), NON_NEGATIVE, *tied)
        )

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.SPHERE] * n_columns

    @property
    def _takes_sparse(self) -> bool:
        return True

    def _violations(self, x: Any) -> list[Violation]:
        return [partly_missing(x, "VonMisesFisher"), *no_direction(x)]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        if len(data.columns) < 2:
            raise ValueError("VonMisesFisher needs two columns or more; for an angle, use lm.VonMises().")
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    def _to_working(self, params: VonMisesFisherParams) -> VonMisesFisherParams:
        return params._replace(directions=unit_vectors(params.directions))

    def _neutral_params(self, k: int) -> VonMisesFisherParams:
        d, dtype = len(self._columns.centre), self._columns.centre.dtype
        return VonMisesFisherParams(jnp.full((k, d), d**-0.5, dtype), jnp.ones(k, dtype))

    def _start_coordinates(self, rows: Rows) -> Array:
        return unit_rows(rows.x) if rows.is_sparse else unit_vectors(rows.x, axis=0)

    def _kernel(self, params: VonMisesFisherParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, d), (directions, kappa) = params.directions.shape, params
        peaks = _log_peaks(params)[:, None]
        separations: Any = None if fast else pairwise(lambda a, b: (a - b) ** 2, directions)

        def evaluate(block: Rows) -> Evaluation:
            x, observed = block.filled(1), block.observed[:1]
            scales = jax.lax.rsqrt(squared_lengths(x))[None]
            cosines, is_exact = products(directions, x) * scales, not (fast or block.is_sparse)
            squares = 2 - 2 * cosines
            if is_exact:
                anchored = Anchored.of(directions, cosines)
                residuals = x * scales - anchored.anchors
                squares = (residuals**2).sum(0, keepdims=True) + anchored.pairs(separations)
                squares = squares - 2 * anchored.slopes(directions - directions[:1], residuals)

            def sums(resp: Array) -> _Sums:
                seen = resp * observed
                if is_exact:
                    first = anchored.centred_sums(seen, residuals)
                else:
                    first = weighted_sums(seen * scales, x) - seen.sum(1, keepdims=True) * directions
                return _Sums(resp.sum(1), seen.sum(1), first, inner(seen, squares, 1))

            return Evaluation((peaks - kappa[:, None] / 2 * squares) * observed, sums)

        return Kernel(evaluate, 3 * k if fast else 6 * k + 2 * d, 2 * d)

    def _fast_error(self, params: VonMisesFisherParams) -> Array:
        return 2 * epsilon(params.concentrations) * params.concentrations.max()

    def _update(self, params: VonMisesFisherParams, statistics: _Sums, fixed: Fixed, active: Active) -> Any:
        (directions, kappa), mass = params, safe_counts(statistics.mass)
        shifts, squares = statistics.first / mass[:, None], statistics.squares / mass
        present = has_weight(statistics.mass)
        # The mean's length along the direction, and one minus that, which is kept apart for precision.
        length, shortfall = 1 - squares / 2, squares / 2
        if "directions" not in fixed:
            mean, moved = directions + shifts, (shifts**2).sum(1)
            length = jnp.sqrt((mean**2).sum(1))
            # A long move of the mean loses digits to cancellation, so the spread is rounded up. The next step
            # is exact.
            shortfall = (jnp.maximum(squares - moved, 0) + 4 * epsilon(moved) * moved) / (1 + length)
            directions = jnp.where((present & (length > 0))[:, None], unit_vectors(mean), directions)
        if self._is_tied:
            shares = statistics.mass / safe_counts(statistics.mass.sum())
            length, shortfall = (jnp.full_like(own, (shares * own).sum()) for own in (length, shortfall))
            present = jnp.full_like(present, present.any())
        if "concentrations" not in fixed:
            kappa = jnp.where(present, best_concentrations(length, shortfall, directions.shape[1]), kappa)
        return VonMisesFisherParams(directions, kappa)

    def _recentred(self, statistics: _Sums, old: VonMisesFisherParams, new: VonMisesFisherParams) -> _Sums:
        by = old.directions - new.directions
        first = statistics.first + statistics.mass[:, None] * by
        return statistics._replace(
            first=first, squares=statistics.squares + (by * (statistics.first + first)).sum(1)
        )

    def _changes(self, old: VonMisesFisherParams, new: VonMisesFisherParams, shares: Array) -> list[Change]:
        kappa = jnp.maximum(old.concentrations, new.concentrations)
        of_direction, of_concentration = root_information(kappa, old.directions.shape[1])
        turns = (new.directions - old.directions) * of_direction[:, None]
        growth = (new.concentrations - old.concentrations) * of_concentration
        return [Change(turns, shares[:, None]), Change(growth, shares)]

    def _apply_step(self, params: VonMisesFisherParams, steps: Steps, fixed: Fixed) -> VonMisesFisherParams:
        (directions, kappa), d = params, params.directions.shape[1]
        of_direction, of_concentration = root_information(at_origin(kappa), d)
        if "directions" not in fixed:
            directions = unit_vectors(directions + steps.each(d) / jnp.maximum(of_direction, 1)[:, None])
        if "concentrations" not in fixed:
            # The reciprocal has a floor, where a component sits on one direction.
            least, spread = 1 / highest_concentration(kappa, d), 1 / jnp.maximum(kappa, epsilon(kappa))
            growth = (steps.pooled() if self._is_tied else steps.each()) / jnp.maximum(
                of_concentration * kappa, 1
            )
            kappa = 1 / above(spread, least, jnp.sqrt(spread) * growth / 2)
        return VonMisesFisherParams(directions, kappa)

    def _extrapolated(self, params: VonMisesFisherParams, by: VonMisesFisherParams) -> VonMisesFisherParams:
        directions = unit_vectors(params.directions + by.directions)
        return VonMisesFisherParams(directions, grown(params.concentrations, by.concentrations))

    def _health(self, params: VonMisesFisherParams, rows: Array) -> Health:
        """A component is much like a spherical Gaussian in the plane that touches the sphere."""
        (directions, kappa), d = params, params.directions.shape[1]
        means, shares = directions * _bessel(params).ratio[:, None], kappa / highest_concentration(kappa, d)
        return isotropic_health(means, kappa + d, shares, d - 1, d)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("point", published.directions)]

    def _sample(
        self, key: Array, params: VonMisesFisherParams, labels: Array, covariates: Array | None
    ) -> Array:
        angle_key, tangent_key = jax.random.split(key)
        directions = params.directions[labels]
        angles = draw_angles(angle_key, params.concentrations, labels, directions.shape[1])[:, None]
        tangents = jax.random.normal(tangent_key, directions.shape, directions.dtype)
        # Project twice: if a draw lies nearly along the mean direction, rounding spoils one projection.
        for _ in range(2):
            tangents = unit_vectors(tangents - directions * (tangents * directions).sum(1, keepdims=True))
        return jnp.cos(angles) * directions + jnp.sin(angles) * tangents

    def _fill(self, params: VonMisesFisherParams, block: Rows, resp: Array) -> Array:
        means = params.directions * _bessel(params).ratio[:, None]
        return unit_vectors(einsum("kd,kn->dn", means, resp), axis=0)

    def _moments(self, params: VonMisesFisherParams) -> tuple[Array, Array]:
        (directions, kappa), d = params, params.directions.shape[1]
        _, length, shortfall = _bessel(params)
        across = jnp.where(kappa > 0, length / kappa, 1 / d)
        along = (
            (shortfall * (1 + length) - d * across)[:, None, None]
            * directions[:, :, None]
            * directions[:, None]
        )
        return directions * length[:, None], diagonal_matrices(jnp.tile(across[:, None], (1, d))) + along


def _check_equal(concentrations: Any, path: str) -> None:
    if not np.allclose(concentrations, concentrations[..., :1]):
        raise ValueError(f'{path} differ, but concentration="tied" shares one; make them equal.')


def root_information(kappa: Array, d: int) -> tuple[Array, Array]:
    """About the direction and the concentration, in forms that are right for low and for high ones."""
    return kappa / jnp.sqrt(d / 2 + jnp.hypot(d / 2, kappa)), jax.lax.rsqrt(d + 2 * kappa**2 / (d - 1))


def _bessel(params: VonMisesFisherParams) -> Bessel:
    return bessel(params.directions.shape[1] / 2 - 1, params.concentrations)


def _log_peaks(params: VonMisesFisherParams) -> Float[Array, "k"]:
    """Each component's log-density in its own direction."""
    return -_bessel(params).log_scaled - params.directions.shape[1] / 2 * float(np.log(2 * np.pi))


def best_concentrations(length: Array, shortfall: Array, d: int) -> Array:
    """Where the ratio of Bessel functions equals `length`.

    The approximation of Banerjee and others (2005) is off by a factor that varies slowly, so dividing
    by its error at the current guess converges like Newton's method.
    """

    def approximate(length: Array, shortfall: Array) -> Array:
        return length * (d - length**2) / (shortfall * (1 + length))

    highest = highest_concentration(length, d)
    target = approximate(jnp.maximum(length, epsilon(length) ** 2), jnp.maximum(shortfall, 0.1 / highest))

    def refine(_: Array, kappa: Array) -> Array:
        return kappa * (target / approximate(*bessel(d / 2 - 1, kappa)[1:]))

    return jnp.minimum(jax.lax.fori_loop(0, 6 if epsilon(length) > 1e-10 else 14, refine, target), highest)


def draw_angles(key: Array, kappa: Float[Array, "k"], labels: Array, d: int) -> Float[Array, "n"]:
    """Angles to the direction, by inverting their distribution function.

    For one key a draw is smooth in the concentration, so its derivative is unbiased for that of an
    expectation. The derivative of a draw by rejection is not.
    """
    frozen, across = jax.lax.stop_gradient(kappa)[:, None], d - 2
    scale = jnp.maximum(across + jnp.hypot(across, 2 * frozen), epsilon(kappa))
    mode = jnp.arctan2(jnp.sqrt(2 * across / scale), 2 * frozen / scale)
    reach = _ANGLE_REACH * jax.lax.rsqrt(frozen * jnp.cos(mode) + scale / 2)
    low, high = jnp.maximum(mode - reach, 0), jnp.minimum(mode + reach, np.pi)

    def density(angles: Array, kappa: Array, mode: Array) -> Array:
        """Over that at the mode. The difference of the cosines is a product, so that nothing cancels."""
        logs = -2 * kappa * jnp.sin((angles + mode) / 2) * jnp.sin((angles - mode) / 2)
        return jnp.exp(logs + across * jnp.log(jnp.abs(jnp.sin(angles)) / jnp.sin(mode)) if across else logs)

    def mass(left: Array, right: Array, *of: Array) -> Array:
        """By Simpson's rule."""
        heights = density(left, *of) + 4 * density((left + right) / 2, *of) + density(right, *of)
        return (right - left) * heights / 6

    edges = low + (high - low) * jnp.linspace(0, 1, 2**_ANGLE_BITS + 1, dtype=kappa.dtype)[None]
    below = jnp.pad(mass(edges[:, :-1], edges[:, 1:], kappa[:, None], mode).cumsum(1), [(0, 0), (1, 0)])
    wanted = jax.random.uniform(key, labels.shape, kappa.dtype) * below[labels, -1]
    cells = jnp.zeros(labels.shape, jnp.int32)
    for bit in reversed(range(_ANGLE_BITS)):
        cells = jnp.where(below[labels, cells + 2**bit] < wanted, cells + 2**bit, cells)
    left, right, of = edges[labels, cells], edges[labels, cells + 1], (kappa[labels], mode[labels, 0])

    def newton_step(angles: Array) -> Array:
        heights = jax.lax.stop_gradient(jnp.maximum(density(angles, *of), tiny(angles) ** 0.5))
        return angles + (wanted - below[labels, cells] - mass(left, angles, *of)) / heights

    def refine(_: Array, angles: Array) -> Array:
        return jnp.clip(jax.lax.stop_gradient(newton_step(angles)), left + (right - left) / 64, right)

    # From the root, one more step has the derivative that the implicit function theorem gives.
    angles = newton_step(jax.lax.fori_loop(0, 3, refine, (left + right) / 2))
    return jnp.clip(angles, low[labels, 0], high[labels, 0])
