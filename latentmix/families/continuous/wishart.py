"""The Wishart family, for positive definite matrices."""

import math
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.input.parameters import check_range
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.continuous import ratios
from latentmix.families.discrete.tallies import partly_missing
from latentmix.families.health.degeneracy import Health
from latentmix.families.health.isotropic import highest_concentration, isotropic_health
from latentmix.families.profiles import Profile
from latentmix.numerics import linalg
from latentmix.numerics.batching import namespace, select
from latentmix.numerics.coordinates import Steps, at_origin, grown
from latentmix.numerics.linalg import einsum, epsilon, inner, tiny
from latentmix.numerics.newton import inverse_of_power_law
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.pytree import resolved
from latentmix.numerics.special import digamma_minus_log, log_gamma_ratio
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import COVARIANCE, POSITIVE
from latentmix.parameters.fixed import Fixed

# As a share of the root of the two diagonal entries' product.
_MOST_ASYMMETRY = 1e-4


class WishartParams(NamedTuple):
    """Parameters of k distributions over p x p matrices.

    Attributes:
        means: (k, p, p). SciPy's `scale` is the mean over `df`.
        df: (k,) degrees of freedom, above p - 1.
    """

    means: Float[Array, "k p p"]
    df: Float[Array, "k"]


class _Sums(NamedTuple):
    counts: Float[Array, "k"]
    mass: Float[Array, "k"]
    """The counts of the rows that are not missing."""
    offsets: Float[Array, "k p p"]
    """Of the rows from a component's current mean M."""
    losses: Float[Array, "k"]
    """Stein's loss from that mean: trace(X / M) - log det(X / M) - p."""


@final
class Wishart(Emission):
    """Flattened p x p positive definite matrices, such as covariances (Hidot and Saint-Jean, 2010).

        x.reshape(p, p) ~ Wishart(df[j], scale=means[j] / df[j])

    The density is that of the entries on and above the diagonal, as in SciPy.
    """

    _columns: Columns = resolved()

    @property
    def _parameters(self) -> Any:
        return _matched

    def _cost(self, k: int, n_columns: int) -> Cost:
        return Cost(k * (n_columns + 1), 8 * k * n_columns * math.isqrt(n_columns))

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.MATRICES] * n_columns

    def _width(self, params: WishartParams) -> int:
        return params.means[0].size

    def _violations(self, x: Any) -> list[Violation]:
        xp, p = namespace(x), _side(len(x))
        matrices = x.reshape(p, p, -1)
        scales = xp.sqrt(abs(matrices[np.arange(p), np.arange(p)]))
        is_skew = abs(matrices - matrices.swapaxes(0, 1)) > _MOST_ASYMMETRY * scales[:, None] * scales[None]
        is_flat = (_pivots(matrices)[0] <= 0).any(0, keepdims=True)
        return [
            partly_missing(x, "Wishart"),
            Violation(
                is_skew.reshape(x.shape), "that row's matrix is not symmetric; average it with its transpose"
            ),
            Violation(
                xp.broadcast_to(is_flat, x.shape),
                "that row's matrix is not positive definite; estimate it from more observations than it has "
                "columns, or add to its diagonal",
            ),
        ]

    def _inspect(self, data: Inspection, params: Any) -> Self:
        _side(len(data.columns))
        return self

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    @property
    def _typical_diagonal(self) -> Float[Array, "p"]:
        return self._columns.centre[:: _side(len(self._columns.centre)) + 1]

    def _neutral_params(self, k: int) -> WishartParams:
        diagonal = self._typical_diagonal
        return WishartParams(
            jnp.tile(jnp.diag(diagonal)[None], (k, 1, 1)), jnp.full(k, len(diagonal) + 1, diagonal.dtype)
        )

    def _start_coordinates(self, rows: Rows) -> Array:
        """The logarithms of the variances, and the correlations."""
        p = _side(len(rows.x))
        diagonal, (down, across) = rows.x[:: p + 1], np.triu_indices(p, 1)
        correlations = (
            rows.x[down * p + across] * jax.lax.rsqrt(diagonal[down]) * jax.lax.rsqrt(diagonal[across])
        )
        return jnp.concatenate([jnp.log(diagonal) / 2**0.5, correlations])

    def _kernel(self, params: WishartParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        (k, p, _), (means, df) = params.means.shape, params
        whiteners, peaks = _whiteners(means), _log_peaks(df, p)

        def evaluate(block: Rows) -> Evaluation:
            x = block.filled(jnp.eye(p, dtype=df.dtype).reshape(-1, 1)).reshape(p, p, -1)
            observed = block.observed[:1]
            x = (x + x.swapaxes(0, 1)) / 2
            offsets, log_determinants = x[None] - means[..., None], _log_determinants(x)
            losses = _losses(whiteners, offsets, log_determinants[None])

            def sums(resp: Array) -> _Sums:
                seen = resp * observed
                return _Sums(
                    resp.sum(1), seen.sum(1), inner(seen[:, None, None], offsets, 3), inner(seen, losses, 1)
                )

            log_prob = peaks[:, None] - df[:, None] / 2 * losses - (p + 1) / 2 * log_determinants[None]
            return Evaluation(log_prob * observed, sums)

        return Kernel(evaluate, 4 * k * (p * p + 1), 3 * p * p)

    def _update(
        self, params: WishartParams, statistics: _Sums, fixed: Fixed, active: Active
    ) -> WishartParams:
        (means, df), p, mass = params, params.means.shape[1], safe_counts(statistics.mass)
        if "means" not in fixed:
            # A mean that shrinks by orders of magnitude could be left indefinite by cancellation.
            moves = statistics.offsets / mass[:, None, None]
            means = (
                means + moves + linalg.diagonal_matrices(4 * epsilon(df) * jnp.abs(linalg.diagonal(moves)))
            )
        if "df" not in fixed:
            after = self._recentred(statistics, params, WishartParams(means, df)).losses
            found = ratios.rounded_up(after / mass, statistics.losses / mass)
            spare = inverse_of_power_law(
                lambda spare: _expected_loss(spare, p), found, p * (p + 1) / 2 / found
            )
            df = p - 1 + jnp.clip(spare, 4 * p * epsilon(df), highest_concentration(df, 1))
        return select(has_weight(statistics.mass), WishartParams(means, df), params)

    def _recentred(self, statistics: _Sums, old: WishartParams, new: WishartParams) -> _Sums:
        moves, before, after = old.means - new.means, _whiteners(old.means), _whiteners(new.means)
        of_move = _losses(after, moves[..., None], _log_determinant_of(before)[:, None])[:, 0]
        precisions = linalg.gram(after.mT), linalg.gram(before.mT)
        # The difference of the two precisions, as a product in which nothing cancels.
        change = einsum("kab,kbc,kcd->kad", precisions[0], moves, precisions[1])
        return statistics._replace(
            offsets=statistics.offsets + statistics.mass[:, None, None] * moves,
            losses=statistics.losses + (change * statistics.offsets).sum((1, 2)) + statistics.mass * of_move,
        )

    def _changes(self, old: WishartParams, new: WishartParams, shares: Array) -> list[Change]:
        whiteners, p = _whiteners(new.means), new.means.shape[1]
        strain = einsum("kab,kbc,kdc->kad", whiteners, new.means - old.means, whiteners)
        return [
            Change(strain * jnp.sqrt(new.df / 2)[:, None, None], shares[:, None, None]),
            Change(jnp.log((new.df - p + 1) / (old.df - p + 1)) * (p * (p + 1) / 4) ** 0.5, shares),
        ]

    def _apply_step(self, params: WishartParams, steps: Steps, fixed: Fixed) -> WishartParams:
        (means, df), p = params, params.means.shape[1]
        if "means" not in fixed:
            means = COVARIANCE.moved(means, steps.each(p, p) * jnp.sqrt(2 / at_origin(df))[:, None, None])
        if "df" not in fixed:
            spare = (df - p + 1) * jnp.exp(steps.each() / (p * (p + 1) / 4) ** 0.5)
            df = p - 1 + jnp.minimum(spare, highest_concentration(df, 1))
        return WishartParams(means, df)

    def _extrapolated(self, params: WishartParams, by: WishartParams) -> WishartParams:
        least = params.means.shape[1] - 1
        return WishartParams(params.means + by.means, least + grown(params.df - least, by.df))

    def _health(self, params: WishartParams, rows: Array) -> Health:
        (k, p, _), (means, df), whiteners = params.means.shape, params, _whiteners(params.means)

        def squared_distances(hosts: Array) -> Array:
            own = jnp.broadcast_to(whiteners[hosts], whiteners.shape)
            return (einsum("kab,kbc,kdc->kad", own, means - means[hosts], own) ** 2).sum((1, 2))

        scales = jax.lax.rsqrt(self._typical_diagonal)
        centres = (means * jnp.outer(scales, scales)[None]).reshape(k, -1)
        shares = df / highest_concentration(df, 1)
        return isotropic_health(centres, df / 2, shares, p * (p + 1) // 2, p * p, squared_distances)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("point", published.means.reshape(k, -1))]

    def _sample(self, key: Array, params: WishartParams, labels: Array, covariates: Array | None) -> Array:
        """By Bartlett's decomposition."""
        (diagonal_key, key), df, p = jax.random.split(key), params.df[labels], params.means.shape[1]
        halves = (df[:, None] - jnp.arange(p, dtype=df.dtype)[None]) / 2
        diagonals = jnp.sqrt(2 * jax.random.gamma(diagonal_key, halves, dtype=df.dtype))
        white = jnp.tril(jax.random.normal(key, (len(df), p, p), df.dtype), -1) + linalg.diagonal_matrices(
            diagonals
        )
        roots = linalg.cholesky(params.means, linalg.diagonal(params.means))
        x = linalg.gram(einsum("kab,kbc->kac", roots[labels], white)) / df[:, None, None]
        # A draw that is nearly singular must stay definite once it is rounded.
        return (x + linalg.diagonal_matrices(2 * p * epsilon(x) * linalg.diagonal(x))).reshape(len(df), p * p)

    def _fill(self, params: WishartParams, block: Rows, resp: Array) -> Array:
        return einsum("kd,kn->dn", params.means.reshape(len(resp), -1), resp)

    def _moments(self, params: WishartParams) -> tuple[Array, Array]:
        (k, p, _), (means, df) = params.means.shape, params
        products = means[:, :, None, :, None] * means[:, None, :, None, :]
        covariances = (products + products.swapaxes(3, 4)).reshape(k, p * p, p * p) / df[:, None, None]
        return means.reshape(k, -1), covariances


def _matched(given: Given) -> WishartParams:
    def check_df(df: Any, path: str) -> None:
        check_range(df, path, given.sizes["p"] - 1, strict=True)

    description = WishartParams(
        Parameter(("k", "p", "p"), COVARIANCE), Parameter(("k",), POSITIVE, check=check_df)
    )
    entries = given.matched(description)
    if len(set(entries.means.value.shape[-2:])) > 1:
        raise ValueError(f"{given.path}.means must hold square matrices.")
    given.sizes["columns"] = given.sizes["p"] ** 2
    return entries


def _side(n_columns: int) -> int:
    if (p := math.isqrt(n_columns)) ** 2 != n_columns:
        raise ValueError(
            f"Wishart takes a whole square matrix in each row, and {n_columns} columns are not one; "
            "pass matrices.reshape(len(matrices), -1)."
        )
    return p


def _pivots(matrices: Any, base: float = 0.0) -> tuple[Any, Any]:
    """Gaussian elimination of (p, p, ...) matrices + base * I.

    It gives each pivot minus `base`, and each diagonal entry minus its pivot, both without cancellation.
    """
    xp, rest, pivots = namespace(matrices), matrices, []
    taken, lost = xp.zeros_like(matrices[0]), []
    for _ in range(len(matrices)):
        pivot, column = rest[0, 0], rest[1:, 0]
        pivots.append(pivot)
        lost.append(taken[0])
        multipliers = column / xp.where(pivot + base > 0, pivot + base, 1)[None]
        rest, taken = rest[1:, 1:] - multipliers[:, None] * column[None], taken[1:] + multipliers * column
    return xp.stack(pivots), xp.stack(lost)


def _log_determinants(x: Float[Array, "p p rows"]) -> Float[Array, "rows"]:
    """The cast to float32 may have left a nearly singular matrix with a pivot that is not positive."""
    least = epsilon(x) / 4 * jnp.abs(x[np.arange(len(x)), np.arange(len(x))]) + tiny(x)
    return jnp.log(jnp.maximum(_pivots(x)[0], least)).sum(0)


def _whiteners(means: Float[Array, "k p p"]) -> Float[Array, "k p p"]:
    return linalg.invert_lower(linalg.cholesky(means, linalg.diagonal(means)))


def _log_determinant_of(whiteners: Float[Array, "k p p"]) -> Float[Array, "k"]:
    """Of the matrices that they whiten."""
    return -2 * jnp.log(linalg.diagonal(whiteners)).sum(1)


def _losses(
    whiteners: Array, offsets: Float[Array, "k p p rows"], log_determinants: Array
) -> Float[Array, "k rows"]:
    """Stein's loss. Near the mean its two terms cancel, so there it is a sum of small positive ones."""
    strain = einsum("kcb,kabn->kacn", whiteners, einsum("kab,kbcn->kacn", whiteners, offsets))
    far = jnp.trace(strain, axis1=1, axis2=2) - (log_determinants - _log_determinant_of(whiteners)[:, None])
    is_near = (strain**2).sum((1, 2)) < 0.25
    excess, lost = _pivots(jnp.moveaxis(jnp.where(is_near[:, None, None], strain, 0), 0, 2), 1.0)
    near = (lost + ratios.ratio_terms(jnp.ones_like(excess), 1 + excess, excess)[1]).sum(0)
    return jnp.where(is_near, near, far)


def _log_peaks(df: Float[Array, "k"], p: int) -> Float[Array, "k"]:
    halves = jnp.arange(p, dtype=df.dtype)[None] / 2
    shapes = df[:, None] / 2 - halves
    lowered = (log_gamma_ratio(*jnp.broadcast_arrays(shapes, halves)) + halves * jnp.log(shapes)).sum(1)
    return p * ratios.log_gamma_peak(df / 2) + lowered - p * (p - 1) / 4 * math.log(math.pi)


def _expected_loss(spare: Float[Array, "k"], p: int) -> Float[Array, "k"]:
    """Under df = p - 1 + spare."""
    steps = jnp.arange(p, dtype=spare.dtype)[None]
    shapes = (spare[:, None] + steps) / 2
    return (jnp.log1p((p - 1 - steps) / (2 * shapes)) - digamma_minus_log(shapes)).sum(1)
