"""Linear factor models: one Gaussian with a low-rank covariance, whose factors are the latent variable."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Cost, Fast
from latentmix.families.gaussian import factors
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.low_rank import (
    LowRank,
    LowRankCovariances,
    LowRankStructure,
    SphericalLowRank,
)
from latentmix.families.gaussian.structure import Factored
from latentmix.families.health.collapse import COLLAPSED_SHARE, floor_gains
from latentmix.families.passes import sum_statistics
from latentmix.families.profiles import Profile, elliptical
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    EMStep,
    FastKernel,
    Gradients,
    ParameterSpec,
    Starts,
    Words,
)
from latentmix.models.base.continuous import Inference, Inferred, Normal, imputed, inferred, marginal_totals
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import Model, checked_params
from latentmix.models.base.probes import Probes
from latentmix.models.factors import rotation
from latentmix.models.factors.starts import principal_components
from latentmix.numerics import linalg
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Cursor, Steps
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import Fixed

_FAMILY_PATHS = {"mean": "means", "loadings": "covariances.loadings", "noise": "covariances.noise"}
# Of a column's variance given all the others, the share that is its own noise.
_HEYWOOD_SHARE, _DOUBTFUL_SHARE = 0.005, 0.2
_NARROWING = 0.3
_START_NOISE, _FAVOUR = 0.1, 0.1
_FACTOR_WORDS: Words = {
    "collapsed_columns": (
        "the uniqueness is at zero (a Heywood case) for {}",
        "The factors reproduce such a column exactly. Lower the rank, drop collinear ones, or add rows",
    ),
    "overparameterized": (
        "the factors have more parameters than the covariances of the columns can determine",
        "Many different loadings fit equally well. Lower the rank",
    ),
}
_PPCA_WORDS: Words = {
    "collapsed_columns": (
        "the noise variance left by the factors is too small for the floating-point type, in {}",
        "A floor holds up the variance and sets the log-likelihood. Lower the rank, or rescale columns",
    )
}


class FactorParams(NamedTuple):
    """x = mean + loadings @ z + e, where z is standard normal and e is independent noise.

    Attributes:
        mean: (d,).
        loadings: (d, rank), in the data's units.
        noise: (d,) the variance of e in each column, or for `PPCA` one number.
    """

    mean: Any
    loadings: Any
    noise: Any


class FactorModel(Model):
    """What `FactorAnalysis` and `PPCA` share. The work is done by a `Gaussian` family with one component."""

    rank: int = static()
    _columns: Columns = resolved()
    _kind: ClassVar[type[LowRank]]
    _most_starts: ClassVar[int]

    def __post_init__(self) -> None:
        vars(self)["rank"] = self._structure.rank

    def log_prob(self, params: FactorParams, x: ArrayLike, *, covariates: Any = None) -> Float[Array, "rows"]:
        """The log-density of each row's observed cells."""
        return inferred(self, ("log_prob",), params, x, covariates)[0]

    def posterior(self, params: FactorParams, x: ArrayLike, *, covariates: Any = None) -> Normal:
        """The `mean` (rows, rank) and `covariance` (rows, rank, rank) of each row's factors."""
        return Normal(*inferred(self, ("mean", "covariance"), params, x, covariates))

    def predict(
        self, params: FactorParams, x: ArrayLike, *, covariates: Any = None
    ) -> Float[Array, "rows rank"]:
        """Each row's factor scores: the posterior mean."""
        return inferred(self, ("mean",), params, x, covariates)[0]

    def impute(
        self, params: FactorParams, x: ArrayLike, *, covariates: Any = None, key: Array | None = None
    ) -> Float[Array, "rows d"]:
        """`x` with each missing cell at its posterior mean; or with `key`, drawn from its posterior."""
        return imputed(self, params, x, covariates, key)

    def varimax(self, params: FactorParams, *, normalize: bool = True) -> FactorParams:
        """The same distribution, with the factors turned so that each column loads on few of them.

        Args:
            params: the parameters.
            normalize: give every column an equal say, as Kaiser did. The turn is then free of their units.
        """
        return self._turned(checked_params(self, params), None, bool(normalize))[0]

    def _turned(self, params: FactorParams, sums: Any, normalize: bool) -> tuple[FactorParams, Any]:
        """By varimax, with any statistics of the factors."""
        turn = _varimax_turn(params, normalize)
        params = params._replace(loadings=einsum("dr,rs->ds", params.loadings, turn))
        return params, sums and sums._replace(regression=sums.regression.turned(turn))

    @property
    def _structure(self) -> LowRankStructure:
        return self._kind(self.rank)._structure

    @property
    def _family(self) -> Gaussian:
        return Gaussian(self._kind(self.rank))._replace(_columns=self._columns)

    def _cost(self, n_columns: int) -> Cost:
        return self._structure.cost(1, n_columns)

    @property
    def _parameters(self) -> ParameterSpec:
        return ParameterSpec(self._matched, canonical=self._canonical, profiles=_profiles)

    @property
    def _starts(self) -> Starts:
        return Starts(
            lambda dtype: self._family._neutral_params(1),
            self._start,
            self._most_starts,
            self._structure.start_scales,
        )

    @property
    def _density(self) -> Density:
        return Density(self._sample)

    @property
    def _em(self) -> EMStep:
        family = self._family
        return EMStep(
            self._maximize,
            self._changes,
            family._recentred,
            family._extrapolated,
            self._probes,
            fast=FastKernel(family._fast_error),
        )

    @property
    def _gradients(self) -> Gradients:
        return Gradients(partial(marginal_totals, self), self._apply_step)

    def _matched(self, given: Given) -> FactorParams:
        of_family: Any = self._structure.parameters
        loadings = Parameter(
            ("columns", self.rank), n_free=of_family.loadings.n_free, names=("columns", "factors")
        )
        noise = Parameter(() if self._structure.is_spherical else ("columns",), POSITIVE)
        entries = given.matched(FactorParams(Parameter(("columns",)), loadings, noise))
        self._check_rank(given.sizes["columns"])
        return entries

    def _check_rank(self, n_columns: int) -> None:
        if self.rank >= n_columns:
            raise ValueError(f"rank must be under the {n_columns} column(s), not {self.rank}; lower it.")

    def _inspect(self, data: Inspection, params: Any) -> Self:
        self._check_rank(len(data.columns))
        return self

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(_columns=columns)

    def _to_working(self, params: FactorParams) -> Factored:
        noise = jnp.broadcast_to(params.noise, params.mean.shape)
        covariances = LowRankCovariances(params.loadings[None], noise[None])
        return self._family._to_working(GaussianParams(params.mean[None], covariances))

    def _publish(self, params: Factored) -> FactorParams:
        means, (loadings, noise) = self._family._publish(params)
        return FactorParams(means[0], loadings[0], noise[0, 0] if self._structure.is_spherical else noise[0])

    def _canonical(self, published: FactorParams) -> FactorParams:
        turn = rotation.principal(published.loadings / jnp.sqrt(published.noise).reshape(-1, 1))
        return published._replace(loadings=einsum("dr,rs->ds", published.loadings, turn))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Factored, fixed: Fixed) -> Factored:
        """Optima differ in which columns the factors serve, so later starts stretch the columns at random."""
        (scale_key, key), given = jax.random.split(draw.key), self._publish(base)
        mean = given.mean if "mean" in fixed else sample.means()
        scales = self._structure.start_scales(self._columns)
        if not self._structure.is_spherical:
            stretches = jnp.exp(jax.random.normal(scale_key, scales.shape, scales.dtype))
            # At a Heywood optimum one factor reproduces a single column. To find those, odd-numbered starts
            # favour a few columns.
            is_favoured = stretches <= jnp.sort(stretches)[draw.number // 2 % self.rank]
            stretches = jnp.where(draw.number % 2 == 0, stretches, jnp.where(is_favoured, _FAVOUR, 1))
            scales = jnp.where(draw.number == 0, scales, scales * stretches)
        loadings, left = principal_components(key, sample, mean, scales, self.rank)
        floors = self._structure.floors(self._columns)
        if self._structure.is_spherical:
            noise = left.sum() / (len(left) - self.rank) + floors[0]
        else:
            added = jnp.where(is_favoured & (draw.number % 2 == 1), _FAVOUR**2, _START_NOISE)
            noise = left + added.astype(left.dtype) * (loadings**2).sum(1) + floors
        return self._to_working(fixed.restore(given, FactorParams(mean, loadings, noise)))

    def _expect(self, params: Factored, rows: Rows, fast: Fast) -> tuple[Array, factors.Sums]:
        def respond(log_prob: Array, block: Rows) -> tuple[Array, Array]:
            return inner(block.weights, log_prob[0], 0), block.weights[None]

        return sum_statistics(self._family, params, rows, fast, respond)

    def _maximize(self, params: Factored, statistics: factors.Sums, fixed: Fixed) -> Factored:
        return self._family._update(params, statistics, _of_family(fixed), jnp.ones(1, bool))

    def _changes(self, old: Factored, new: Factored, sample: Rows) -> list[Change]:
        return self._family._changes(old, new, jnp.ones(1, old.means.dtype))

    def _apply_step(self, params: Factored, cursor: Cursor, total_weight: Array, fixed: Fixed) -> Factored:
        return self._family._apply_step(
            params, Steps(cursor, total_weight[None], total_weight), _of_family(fixed)
        )

    def _own_shares(self, params: Factored) -> Float[Array, "1 d"]:
        return self._structure.precisions(params.whiteners) * params.factors.deviations**2

    def _probes(self, params: Factored, fixed: Fixed) -> list[Probes]:
        """EM nears a uniqueness of zero ever more slowly, and soon looks like convergence."""
        if "noise" in fixed or self._structure.is_spherical:
            return []
        shares, deviations = self._own_shares(params), params.factors.deviations

        def narrowed(number: Array) -> Factored:
            is_chosen = jnp.where(number == 0, shares == shares.min(), shares < _DOUBTFUL_SHARE)
            by = jnp.where(is_chosen & (shares > _HEYWOOD_SHARE**2), _NARROWING, 1).astype(deviations.dtype)
            narrow = params.factors._replace(deviations=by * deviations)
            return params._replace(factors=narrow, whiteners=self._structure.invert(narrow))

        return [Probes(jnp.ones(2, bool), narrowed)]

    def _diagnose(self, params: Factored, counts: Array, row_weight: Array) -> Diagnostics:
        health = self._family._health(params, counts / row_weight)
        held_up = self._structure.held_up(params, counts, self._columns) / params.factors.deviations**2
        collapsed, constant = held_up[0] > COLLAPSED_SHARE, health.constant
        if self._structure.is_spherical:
            collapsed, constant = jnp.broadcast_to(collapsed.any(), collapsed.shape), jnp.zeros_like(constant)
        else:
            collapsed = (collapsed | (self._own_shares(params)[0] < _HEYWOOD_SHARE)) & ~constant
        found = Diagnostics._without_components(counts, collapsed, constant, health.imprecise[0])
        # In a Heywood case the factors still give the column its variance, so the floor adds no likelihood.
        gain, is_collinear = floor_gains(health.widths, counts), health.widths.is_collinear.any(1)
        return found._replace(spurious_gain=gain, collinear=is_collinear & found.collapsed)

    def _inference(self, params: Factored, gaps: int) -> Inference:
        kernel = self._family._kernel(params, False, gaps)

        def infer(block: Rows) -> Inferred:
            if gaps:
                _, z, covariances, _ = factors.infer(params, block)
            else:
                z = factors.split(params.whiteners, params.offsets(block))[1]
                covariances = jnp.repeat(linalg.gram(params.whiteners.root)[..., None], z.shape[2], 3)
            guesses = params.means.T + einsum("dr,rn->dn", params.factors.loadings[0], z[0])
            return Inferred(kernel.evaluate(block).log_prob[0], z[0], covariances[0], guesses)

        def draw(key: Array, block: Rows) -> Array:
            return self._family._draw_missing(key, params, block, jnp.zeros(len(block.weights), jnp.int32))

        return Inference(infer, kernel.per_lane + kernel.shared, draw)

    def _sample(self, key: Array, params: Factored, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        (loadings, deviations), d = params.factors, params.means.shape[1]
        noise, z = jnp.split(
            jax.random.normal(key, (len(firsts), d + self.rank), loadings.dtype), [d], axis=1
        )
        return params.means + (einsum("nr,dr->nd", z, loadings[0]) + deviations * noise), z


@final
class FactorAnalysis(FactorModel):
    """Factor analysis, by EM (Rubin and Thayer, 1982): a few common factors, and noise in each column.

        z ~ N(0, I),   x ~ N(mean + loadings @ z, diag(noise))

    The parameters are a `FactorParams`.

    Args:
        rank: the number of factors, which must be under the number of columns.

    Example:
        >>> import jax, numpy as np, latentmix as lm
        >>> key, model = jax.random.key(0), lm.FactorAnalysis(1)
        >>> x, _ = model.sample(key, lm.FactorParams(np.zeros(3), [[1], [2], [3]], np.ones(3)), 5000)
        >>> [round(value) for value in lm.fit(key, model, x).params.loadings[:, 0].tolist()]
        [1, 2, 3]
    """

    _kind: ClassVar[type[LowRank]] = LowRank
    _most_starts: ClassVar[int] = 32

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, words=_FACTOR_WORDS, is_overparameterized=self._is_overparameterized)

    def _is_overparameterized(self, n_free: Any, n_columns: int, fixed: Fixed) -> bool:
        return not fixed - {"mean"} and (n_columns - self.rank) ** 2 < n_columns + self.rank


@final
class PPCA(FactorModel):
    """Probabilistic PCA (Tipping and Bishop, 1999): factor analysis with one noise variance for all columns.

        z ~ N(0, I),   x ~ N(mean + loadings @ z, noise * I)

    The fitted loadings are the principal axes, largest first. See `FactorParams`.

    Args:
        rank: the number of factors, which must be under the number of columns.
    """

    _kind: ClassVar[type[LowRank]] = SphericalLowRank
    _most_starts: ClassVar[int] = 2

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, words=_PPCA_WORDS)


@compiled("normalize")
def _varimax_turn(params: FactorParams, normalize: bool) -> Float[Array, "rank rank"]:
    """It is ordered by the share of each column's variance that a factor explains."""
    deviations = jnp.sqrt((params.loadings**2).sum(1) + params.noise)[:, None]
    return rotation.varimax(params.loadings / deviations if normalize else params.loadings, normalize)


def _of_family(fixed: Fixed) -> Fixed:
    return Fixed(path for name, path in _FAMILY_PATHS.items() if name in fixed)


def _profiles(published: FactorParams, n_columns: int) -> list[Profile]:
    noise: Any = np.broadcast_to(published.noise, (1, n_columns))
    return [elliptical(published.mean[None], LowRankCovariances(published.loadings[None], noise))]
