"""Gaussian and Student-t responses, which weighted least squares fits exactly."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change
from latentmix.families.continuous import tails
from latentmix.families.continuous.student_t import StudentT
from latentmix.families.gaussian.family import code_of
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.families.profiles import from_scipy
from latentmix.families.regression.lines import Coefficients, Lines, Sums
from latentmix.families.regression.response import Cells, Floors, Response, squares_after
from latentmix.numerics import linalg
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Steps, above, at_origin, grown
from latentmix.numerics.linalg import einsum, epsilon, inner
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

_STRUCTURES = "VVV", "EEE", "VVI", "EEI", "VII", "EII"
# Sums of products lose a conditional variance that is under this many epsilons of the marginal one.
_LOST_EPSILONS = 8


class Noise(NamedTuple):
    """Tied components each hold a copy."""

    deviations: Float[Array, "k d"]
    """With correlations, that of each column given those before it."""
    couplings: Float[Array, "k d d"] | None
    """The Cholesky factor of the covariance, with each row divided by its diagonal entry."""
    df: Any
    """(k,), or None for a Gaussian."""

    @property
    def roots(self) -> Float[Array, "k d d"]:
        if self.couplings is None:
            return linalg.diagonal_matrices(self.deviations)
        return self.deviations[:, :, None] * self.couplings

    def with_deviations(self, deviations: Float[Array, "k d"]) -> "Noise":
        """Each column keeps its regression on those before it."""
        if self.couplings is None:
            return self._replace(deviations=deviations)
        ratios = deviations / self.deviations
        return Noise(deviations, self.couplings * ratios[:, None] / ratios[:, :, None], self.df)


class NoiseSums(NamedTuple):
    squares: Float[Array, "k d *d"]
    """Of the residuals in standard deviations, or with correlations their products."""
    slope: Float[Array, "k"] | None = None
    curvature: Float[Array, "k"] | None = None
    """The first two derivatives in log(df), if that is fitted."""


@final
@dataclass(frozen=True)
class Elliptical(Response):
    """The residual of a missing cell is one more latent variable, and so is a Student-t row's precision."""

    field: str
    """What the published parameters call the covariances."""

    is_linear: ClassVar[bool] = True
    has_scale: ClassVar[bool] = True

    @property
    def _has_tails(self) -> bool:
        return isinstance(self.family, StudentT)

    @property
    def _fits_df(self) -> bool:
        return self._has_tails and self.family.df is None

    @property
    def _code(self) -> str:
        return code_of(self.family.covariance)

    @property
    def is_tied(self) -> bool:
        return self._code[0] == "E"

    @property
    def _is_spherical(self) -> bool:
        return self._code[1] == "I"

    @property
    def _is_dense(self) -> bool:
        return self._code[2] != "I"

    def levels(self, rows: Rows, centre: Array) -> Array:
        return centre[:, None]

    def units(self, lines: Lines) -> Array:
        return lines.noise.deviations

    def precisions(self, noise: Noise) -> Array | None:
        return None if noise.couplings is None else linalg.gram(linalg.invert_lower(noise.couplings).mT)

    def temporaries(self, d: int, gaps: int) -> int:
        return 2 * d + (4 * d * d if gaps and self._is_dense else 0)

    def cells(self, lines: Lines, rises: Array, block: Rows) -> Cells:
        noise, observed = lines.noise, block.observed[None]
        residuals = (block.filled()[None] - lines.levels) - rises[:, :, 0]
        residuals = residuals / noise.deviations[:, :, None] * observed
        log_prob = (-(jnp.log(noise.deviations) + LOG_ROOT_2PI)[:, :, None] * observed).sum(1)
        whitened, unseen = residuals, None
        if noise.couplings is not None:
            whiteners = linalg.invert_lower(noise.couplings)
            if block.gaps:
                residuals, unseen, of_gaps = _completed(linalg.gram(whiteners.mT), residuals, block)
                log_prob = log_prob + of_gaps
            whitened = einsum("kde,ken->kdn", whiteners, residuals)
        squares, precision = (whitened**2).sum(1), jnp.ones_like(log_prob[:1, :1])
        if noise.df is None:
            log_prob = log_prob - squares / 2
        else:
            n_observed = observed.sum(1) if block.gaps else jnp.full_like(precision, len(block.x))
            tail = tails.Tail.of(noise.df[:, None], n_observed, squares)
            log_prob, precision = log_prob + tail.log_kernel, tail.precision

        def noise_sums(resp: Array) -> NoiseSums:
            weighted = (resp * precision)[:, None] * residuals
            if noise.couplings is None:
                sums = inner(weighted, residuals, 2)
                sums = sums + einsum("kn,dn->kd", resp, 1 - block.observed) if block.gaps else sums
            else:
                sums = einsum("kdn,ken->kde", weighted, residuals)
                sums = sums if unseen is None else sums + einsum("kn,knde->kde", resp, unseen)
            return NoiseSums(sums, *(tail.derivatives(resp) if self._fits_df else ()))

        return Cells(
            log_prob, (precision[:, None] * residuals)[:, :, None], precision[:, None, None, None], noise_sums
        )

    def means(self, predictors: Array, covariates: Any) -> Array:
        return predictors[:, :, 0]

    def marginal(self, published: Any, column: int, means: np.ndarray) -> Any:
        given = getattr(published, self.field)
        variances = (
            given[..., column, column]
            if self._is_dense
            else given
            if self._is_spherical
            else given[:, column]
        )
        if self._has_tails:
            return from_scipy("t", published.df, means, np.sqrt(variances))
        return from_scipy("norm", means, np.sqrt(variances))

    def guesses(self, predictors: Array, noise: Noise, resp: Array, block: Rows) -> Array:
        means = predictors[:, :, 0]
        if noise.couplings is not None:
            means = means + noise.deviations[:, :, None] * self._given_observed(means, noise, block)[0]
        return inner(resp[:, None], means, 0)

    def draw_missing(self, key: Array, predictors: Array, noise: Noise, block: Rows, labels: Array) -> Array:
        if noise.couplings is None and noise.df is None:
            return super().draw_missing(key, predictors, noise, block, labels)
        means, rows = predictors[:, :, 0], jnp.arange(len(labels))
        residuals, unseen, squares = self._given_observed(means, noise, block)
        covariances = unseen[labels, rows] + linalg.diagonal_matrices(block.observed.T)
        roots = linalg.cholesky(covariances, linalg.diagonal(covariances))
        # Given its observed cells, a Student-t row has more degrees of freedom and another scale.
        df = None if noise.df is None else noise.df[labels] + block.observed.sum(0)
        scales = 1 if noise.df is None else jnp.sqrt((noise.df[labels] + squares[labels, rows]) / df)[:, None]
        centres = means[labels, :, rows] + noise.deviations[labels] * residuals[labels, :, rows]
        return self.draw(
            key, centres[:, :, None], Noise(scales * noise.deviations[labels], roots, df), None
        ).T

    def _given_observed(self, means: Array, noise: Noise, block: Rows) -> tuple[Array, Array, Array]:
        """Standardised residuals with the missing ones' means, their covariances, and squared distances."""
        known = (block.filled()[None] - means) / noise.deviations[:, :, None] * block.observed[None]
        precisions = self.precisions(noise)
        precisions = (
            linalg.diagonal_matrices(jnp.ones_like(noise.deviations)) if precisions is None else precisions
        )
        residuals, unseen, _ = _completed(precisions, known, block)
        return residuals, unseen, (residuals * einsum("kde,ken->kdn", precisions, residuals)).sum(1)

    def draw(self, key: Array, predictors: Array, noise: Noise, covariates: Any) -> Array:
        drawn = jax.random.normal(key, noise.deviations.shape, predictors.dtype)
        drawn = drawn if noise.couplings is None else (noise.couplings * drawn[:, None]).sum(2)
        if noise.df is not None:
            precision = jax.random.gamma(jax.random.fold_in(key, 1), noise.df / 2, dtype=drawn.dtype)
            drawn = drawn * jnp.sqrt(noise.df / 2 / jnp.maximum(precision, linalg.tiny(drawn)))[:, None]
        return predictors[:, :, 0] + noise.deviations * drawn

    @property
    def parameters(self) -> dict[str, Parameter]:
        own = self.family._parameters
        return {self.field: own[1]} | ({"df": own.df} if self._has_tails else {})

    def to_working(self, published: dict[str, Any], levels: Array) -> Noise:
        given, df, (k, d, _) = published[self.field], published.get("df"), levels.shape
        if not self._is_dense:
            return Noise(jnp.broadcast_to(jnp.sqrt(given).reshape(k, -1), (k, d)), None, df)
        matrices = jnp.broadcast_to(given, (k, d, d))
        return _of_roots(linalg.cholesky(matrices, linalg.diagonal(matrices)), df)

    def publish(self, noise: Noise) -> dict[str, Array]:
        if self._is_dense:
            values = linalg.gram(noise.roots)[0 if self.is_tied else ...]
        else:
            values = noise.deviations[:, 0 if self._is_spherical else slice(None)] ** 2
        return {self.field: values} | ({} if noise.df is None else {"df": noise.df})

    def neutral(self, spreads: Array) -> Noise:
        (k, d), df = spreads.shape, None
        if self._has_tails:
            given = tails.FIRST_DF if self.family.df is None else self.family.df
            df = jnp.broadcast_to(jnp.ravel(jnp.asarray(given, spreads.dtype))[:k], (k,))
        identity = linalg.diagonal_matrices(jnp.ones_like(spreads)) if self._is_dense and d > 1 else None
        return Noise(self._highest(spreads), identity, df)

    def noise_after(self, sums: Sums, step: Coefficients) -> NoiseSums:
        return sums.noise._replace(squares=squares_after(sums.noise.squares, sums, step))

    def update(self, lines: Lines, sums: Sums, step: Coefficients, floors: Floors, fixed: Fixed) -> Noise:
        noise, counts = lines.noise, sums.counts
        if self._fits_df and "df" not in fixed:
            noise = noise._replace(df=tails.improved_df(noise.df, counts, *sums.noise[1:]))
        if self.field in fixed:
            return noise
        before, after = sums.noise.squares, self.noise_after(sums, step).squares
        is_diagonal, is_used = after.ndim == 2, has_weight(counts)
        old, new = (own if is_diagonal else linalg.diagonal(own) for own in (before, after))
        # A long step loses digits to cancellation, so the variance is rounded up. The next step is exact.
        lift = jnp.maximum(-new, 0) + 4 * epsilon(new) * jnp.abs(old - new)
        after = after + (lift if is_diagonal else linalg.diagonal_matrices(lift))
        if self.is_tied:
            after, counts = (
                jnp.broadcast_to(own.sum(0, keepdims=True), own.shape) for own in (after, counts)
            )
        floors = self._highest(jnp.where(is_used[:, None], floors, 0))
        if is_diagonal:
            variances = noise.deviations**2 * after / safe_counts(counts)[:, None]
            variances = (
                jnp.tile(variances.mean(1, keepdims=True), (1, after.shape[1]))
                if self._is_spherical
                else variances
            )
            fitted = noise._replace(deviations=jnp.sqrt(jnp.maximum(variances, floors)))
        else:
            products = after / safe_counts(counts)[:, None, None]
            products += linalg.diagonal_matrices(
                jnp.minimum(floors / noise.deviations**2, 1) * epsilon(floors)
            )
            roots = noise.deviations[:, :, None] * linalg.cholesky(products, linalg.diagonal(products))
            fitted = _of_roots(roots, noise.df)
            least = jnp.maximum(floors, self.lost_variances(fitted))
            fitted = fitted.with_deviations(jnp.maximum(fitted.deviations, jnp.sqrt(least)))
        return select(has_weight(counts), fitted, noise)

    def lost_variances(self, noise: Noise) -> Floors | float:
        if noise.couplings is None:
            return 0.0
        return _LOST_EPSILONS * epsilon(noise.deviations) * (noise.roots**2).sum(2)

    def recentred(self, sums: NoiseSums, old: Noise, new: Noise) -> NoiseSums:
        ratios = old.deviations / new.deviations
        squares = sums.squares * (
            ratios**2 if sums.squares.ndim == 2 else ratios[:, :, None] * ratios[:, None]
        )
        if sums.slope is None:
            return NoiseSums(squares)
        return NoiseSums(squares, sums.slope + sums.curvature * jnp.log(new.df / old.df), sums.curvature)  # type: ignore[operator]

    def changes(self, old: Noise, new: Noise, shares: Array) -> list[Change]:
        changes = [Change(new.deviations / old.deviations - 1, 2 * shares[:, None])]
        if old.couplings is not None:
            strain = einsum(
                "kde,kef->kdf", linalg.invert_lower(old.couplings), new.roots / old.deviations[:, :, None]
            )
            changes.append(Change(jnp.tril(strain, -1), shares[:, None, None]))
        if old.df is not None and new.df is not None:
            changes.append(Change(jnp.log(new.df / old.df), shares * jnp.minimum(1 / new.df, 1)))
        return changes

    def extrapolated(self, noise: Noise, by: Noise) -> Noise:
        couplings = None if noise.couplings is None else noise.couplings + by.couplings  # type: ignore[operator]
        df = noise.df
        if self._fits_df:
            df = jnp.where(by.df == 0, df, jnp.clip(grown(df, by.df), *tails.DF_RANGE))
        return Noise(grown(noise.deviations, by.deviations), couplings, df)

    def apply_step(self, lines: Lines, steps: Steps, floors: Floors, fixed: Fixed) -> Noise:
        noise, d, take = lines.noise, floors.shape[1], steps.pooled if self.is_tied else steps.each
        if self.field not in fixed:
            moves = take(1) * d**-0.5 if self._is_spherical else take(d)
            least = at_origin(self._highest(floors))
            variances = above(noise.deviations**2, least, noise.deviations * moves * 2**-0.5)
            if noise.couplings is not None:
                values = take(d * (d - 1) // 2)
                shear = jnp.zeros_like(noise.couplings).at[:, *np.tril_indices(d, -1)].set(values)
                noise = noise._replace(
                    couplings=noise.couplings + einsum("kde,kef->kdf", noise.couplings, shear)
                )
            noise = noise.with_deviations(jnp.sqrt(variances))
        return (
            noise._replace(df=tails.moved_df(noise.df, d, steps))
            if self._fits_df and "df" not in fixed
            else noise
        )

    def above(self, noise: Noise, floors: Floors, fixed: Fixed) -> Noise:
        if self.field in fixed:
            return noise
        return noise.with_deviations(jnp.maximum(noise.deviations, jnp.sqrt(self._highest(floors))))

    def _highest(self, values: Float[Array, "k d"]) -> Float[Array, "k d"]:
        """The same for all entries that the structure makes equal."""
        axes = (0,) * self.is_tied + (1,) * self._is_spherical
        return jnp.broadcast_to(values.max(axes, keepdims=True), values.shape)


def check_structure(covariance: Any, name: str) -> None:
    if code_of(covariance) not in _STRUCTURES:
        raise ValueError(
            f'{name} takes the covariance "full", "tied", "diag" or "spherical", or "EEI" or "EII" for tied '
            f"forms of the last two, not {covariance!r:.60}."
        )


def _of_roots(roots: Float[Array, "k d d"], df: Any) -> Noise:
    deviations = linalg.diagonal(roots)
    return Noise(deviations, roots / deviations[:, :, None] if roots.shape[1] > 1 else None, df)


def _completed(
    precisions: Any, residuals: Float[Array, "k d rows"], block: Rows
) -> tuple[Array, Array, Array]:
    """With each missing one at its conditional mean; their covariances; and their part of the log-density."""
    (k, d, n), gaps = residuals.shape, 1 - block.observed.T
    both = (gaps[:, :, None] * gaps[:, None])[None]
    among = (precisions[:, None] * both + linalg.diagonal_matrices(1 - gaps)[None]).reshape(-1, d, d)
    roots = linalg.cholesky(among, linalg.diagonal(among))
    unseen = linalg.gram(linalg.invert_lower(roots).mT).reshape(k, n, d, d) * both
    pulls = einsum("kde,ken->kdn", precisions, residuals)
    log_determinants = jnp.log(linalg.diagonal(roots)).sum(1).reshape(k, n)
    return residuals - einsum("knde,ken->kdn", unseen, pulls), unseen, -log_determinants
