"""The normal-inverse-Wishart posterior of Gaussian components.

The expected log-density is that of the Gaussian with the expected precision, plus a constant for each
component. So a step costs what a step of EM does, and has the same kernels, for missing cells too.

Under the default scale, the bound is that of the directions in which the data varies, plus a constant for
each row. In the flat ones, every component keeps the prior's variance.
"""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.parameters import check_range
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Evaluation, Fast, Kernel
from latentmix.families.conjugate.base import Conjugate, is_held
from latentmix.families.conjugate.divergences import log_shortfall, shape_divergence
from latentmix.families.conjugate.groups import Groups, separated_groups
from latentmix.families.gaussian.default_scale import FLAT_SHARE, Scale, default_scale
from latentmix.families.gaussian.family import Gaussian, GaussianParams
from latentmix.families.gaussian.prior import NormalInverseWishart
from latentmix.families.gaussian.rooted import Moments, Rooted
from latentmix.families.gaussian.structure import LOG_ROOT_2PI, Factored
from latentmix.families.health.degeneracy import Health
from latentmix.families.profiles import Profile, elliptical
from latentmix.numerics import linalg
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Steps, at_origin, grown
from latentmix.numerics.special import log_gamma_ratio
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import NOTHING, Fixed

# Default priors are scaled as if there were this many components. They do not use k, which is only an upper
# limit in a variational fit, so that fits with different k can be compared.
_NOMINAL_K = 4
# A row more robust standard deviations out than this has no say in a default prior.
_FARTHEST = 20
# The default prior takes its scale from the whole table, unless that is over about this many times the scale
# within groups of rows.
_WIDEST_PRIOR = 8
# A direction has collapsed if the prior gives this share of its variance, though the rows are many.
_RULING_SHARE, _MANY_ROWS = 0.9, 20


class _Working(NamedTuple):
    core: Factored
    """The mean, and the covariance whose inverse is the expected precision."""
    shrinkage: Float[Array, "k"]
    dof: Float[Array, "k"]


class _Blocks(NamedTuple):
    """A covariance is `number` independent Wishart blocks of this `size`, each for `columns` columns."""

    number: int
    size: int
    columns: int

    @property
    def dof_per_row(self) -> int:
        return self.columns // self.size


@final
class GaussianPosterior(Conjugate):
    @property
    def _structure(self) -> Rooted:
        return self.family._rooted

    def _blocks(self, d: int) -> _Blocks:
        code = self._structure.code
        if code.orientation != "I":
            return _Blocks(1, d, d)
        return _Blocks(1, 1, d) if code.shape == "I" else _Blocks(d, 1, 1)

    @property
    def _parameters(self) -> Any:
        return self._matched

    def _matched(self, given: Given) -> Any:
        def check_dof(dof: Any, path: str) -> None:
            check_range(dof, path, self._blocks(given.sizes["columns"]).size - 1, strict=True)

        return given.matched(
            NormalInverseWishart()._replace(
                mean=Parameter(("k", "columns")),
                shrinkage=Parameter(("k",), POSITIVE),
                dof=Parameter(() if self._structure.shared else ("k",), check=check_dof),
                scale=self._structure.parameters,
            )
        )

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        """Defaults leave out far outliers, one of which would widen every component until all merged."""

        def near(part: Rows) -> Rows:
            distances = jnp.abs(part.x - columns.centre[:, None])
            is_near = ~(distances > _FARTHEST * columns.spread[:, None]).any(0)
            return part._replace(weights=jnp.where(is_near, part.weights, 0))

        def tally(part: Rows) -> tuple[Array, Array]:
            weights, differs = near(part).weights, jnp.abs(part.x - columns.centre[:, None]) > 0
            return weights.sum() - part.weights.sum() / 2, jnp.where(differs, weights[None], 0).sum(1)

        # In a column that is nearly constant, the far rows are all the spread there is.
        majority, varying = rows.total(tally)
        suffice = (majority > 0) & ((varying > 0) | columns.constant).all()
        typical = rows.mapped(
            lambda part: part._replace(weights=jnp.where(suffice, near(part).weights, part.weights))
        )
        prior, code = self.family.prior, self._structure.code
        if prior.scale is not None:
            return super()._resolve(columns, typical, _NOMINAL_K)
        scale, flat = default_scale(typical, columns, code, _NOMINAL_K, FLAT_SHARE)
        family = self.family._replace(prior=prior._replace(scale=scale), _flat=flat)
        family = family._resolve(columns, typical, _NOMINAL_K)
        return self._replace(family=self._within(separated_groups(rows, columns, code, FLAT_SHARE), family))

    def _within(self, groups: Groups, family: Gaussian) -> Gaussian:
        """With the prior at the scale of the groups, if the gaps between them would make it far too wide.

        The mean's prior adds its own distance to a component's scatter, so it widens with the gaps.
        """
        prior: Any = family.prior
        offsets = jnp.where(
            groups.is_used[:, None], groups.centres - jnp.atleast_2d(prior.mean).mean(0)[None], 0
        )
        has_groups = (groups.is_used.sum() > 1) & jnp.isfinite(groups.within.value).all()
        scale = jnp.where(has_groups, groups.within.value, prior.scale)
        if scale.ndim == 2:
            root = linalg.cholesky(scale[None], jnp.diagonal(scale)[None])
            squares = (linalg.einsum("de,ge->gd", linalg.invert_lower(root)[0], offsets) ** 2).sum(1)
        else:
            squares = offsets**2 / scale[None] if scale.ndim else (offsets**2).mean(1) / scale
        farthest, n_varying = squares.max(), offsets.shape[1] - groups.within.flat.n_directions
        are_apart = has_groups & (farthest > _WIDEST_PRIOR * _NOMINAL_K ** (2 / n_varying))
        scale, flat = select(are_apart, groups.within, Scale(prior.scale, family._flat))  # type: ignore[arg-type]
        shrinkage = prior.shrinkage
        if self.family.prior.shrinkage is None:
            shrinkage = jnp.minimum(shrinkage, 1 / jnp.where(are_apart, farthest, 1))
        return family._replace(prior=prior._replace(scale=scale, shrinkage=shrinkage), _flat=flat)

    # Flat directions

    def _n_flat(self, dtype: Any) -> Any:
        return 0 if self.family._flat is None else jnp.asarray(self.family._flat.n_directions, dtype)

    def _n_flat_in_block(self, dtype: Any) -> Any:
        """A flat direction shrinks a dense covariance's one block. In a diagonal one it is a whole block."""
        return 0 if self._structure.code.orientation == "I" else self._n_flat(dtype)

    def _marginal(self, dof: Array) -> Array:
        """The degrees of freedom of the covariance in the other directions."""
        return dof - self._n_flat_in_block(dof.dtype)

    def _flat_noise(self, core: Factored) -> Array:
        """A whitened root of the noise that rows are taken to have in flat directions: the prior's own."""
        root, dof = (
            jnp.asarray(own, core.means.dtype) for own in (self.family._flat.root, self.family.prior.dof)
        )
        white = self._structure.compose(core.whiteners, root[None] * jax.lax.rsqrt(self._marginal(dof)))
        return white.reshape(*white.shape[:2], -1)

    def _with_flat_noise(self, core: Factored, moments: Moments) -> Moments:
        if self.family._flat is None:
            return moments
        structure, roots = self._structure, self._flat_noise(core)
        counts = moments.counts.sum(keepdims=True) if structure.shared else moments.counts
        added = structure.second_moments(counts[:, None, None] * roots, roots)
        return moments._replace(second=moments.second + added)

    # Forms and steps

    def _to_working(self, params: NormalInverseWishart) -> _Working:
        dof = jnp.broadcast_to(params.dof, params.shrinkage.shape)
        covariances = self._times(params.scale, 1 / self._marginal(dof))
        return _Working(
            self.family._to_working(GaussianParams(params.mean, covariances)), params.shrinkage, dof
        )

    def _publish(self, params: _Working) -> NormalInverseWishart:
        means, covariances = self.family._publish(params.core)
        return NormalInverseWishart()._replace(
            mean=means,
            shrinkage=params.shrinkage,
            dof=params.dof[0] if self._structure.shared else params.dof,
            scale=self._times(covariances, self._marginal(params.dof)),
        )

    def typical(self, params: _Working) -> Factored:
        return params.core

    def _neutral_params(self, k: int) -> _Working:
        prior = self.family.prior
        return _Working(self.family._neutral_params(k), jnp.full(k, prior.shrinkage), jnp.full(k, prior.dof))

    def _kernel(self, params: _Working, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        kernel, d = self.family._kernel(params.core, fast, gaps), params.core.means.shape[1]
        n_flat, unused = self._n_flat(params.dof.dtype), self._n_flat_in_block(params.dof.dtype)
        size, n_varying = self._blocks(d).size, d - n_flat
        shortfalls = log_shortfall(self._marginal(params.dof) / 2, size, unused)
        constants = n_varying / (size - unused) * shortfalls - n_varying / params.shrinkage
        if self.family._flat is not None:
            constants -= (self._flat_noise(params.core) ** 2).sum((1, 2)) - n_flat

        def evaluate(block: Rows) -> Evaluation:
            log_prob, sums = kernel.evaluate(block)
            return Evaluation(log_prob + constants[:, None] / 2, sums)

        return kernel._replace(evaluate=evaluate)

    def _tensor_core_terms(self, params: _Working) -> int:
        return self.family._tensor_core_terms(params.core)

    def _update(self, params: _Working, statistics: Moments, fixed: Fixed, active: Active) -> _Working:
        if is_held(fixed):
            return params
        prior, counts, core = self.family.prior, statistics.counts, params.core
        rate, sharers = self._blocks(core.means.shape[1]).dof_per_row, self._sharers(len(counts))
        moments = self._with_flat_noise(core, self.family._widened(core, statistics))
        moments = prior._add_to(moments, self._structure, core, active)
        moments = moments._replace(counts=counts + self._marginal(prior.dof) / (rate * sharers))
        core = self._structure.improve(core, moments, self.family._limits(core, NOTHING))
        rows = counts if sharers == 1 else jnp.full_like(counts, counts.sum())
        return _Working(core, prior.shrinkage + counts, prior.dof + rate * rows)

    def _log_prior(self, params: _Working, active: Active) -> Array:
        prior, structure, core = self.family.prior, self._structure, params.core
        k, d = core.means.shape
        blocks, ratios = self._blocks(d), prior.shrinkage / params.shrinkage
        squares = prior._squared_distances(structure, core)
        dof, prior_dof = self._marginal(params.dof), self._marginal(prior.dof)
        n_flat, unused = self._n_flat(dof.dtype), self._n_flat_in_block(dof.dtype)
        of_means = ((d - n_flat) * (ratios - 1 - jnp.log(ratios)) + prior.shrinkage * squares) / 2

        # The prior's own scale / dof, whitened.
        root = structure.compose(core.whiteners, prior._form().root)
        root = root * jnp.sqrt(blocks.dof_per_row / prior_dof)
        stretch = (root**2).reshape(len(root), -1).sum(1) - d - 2 * jnp.log(structure.diagonal(root)).sum(1)
        of_dof = shape_divergence(dof / 2, jnp.full(k, prior_dof / 2), blocks.size, unused)
        n_blocks = blocks.number - (n_flat - unused)
        of_covariances = prior_dof / (2 * blocks.dof_per_row) * stretch + n_blocks * of_dof
        return -(of_means + of_covariances / self._sharers(k)).sum()

    def _extrapolated(self, params: _Working, by: _Working) -> _Working:
        least = self._blocks(params.core.means.shape[1]).size - 1
        return _Working(
            self.family._extrapolated(params.core, by.core),
            grown(params.shrinkage, by.shrinkage),
            least + grown(params.dof - least, by.dof),
        )

    def _apply_step(self, params: _Working, steps: Steps, fixed: Fixed) -> _Working:
        if is_held(fixed):
            return params
        (k, d), (core, shrinkage, dof) = params.core.means.shape, params
        blocks, sharers = self._blocks(d), self._sharers(k)
        rows = shrinkage + self.family.prior.dof / (blocks.dof_per_row * sharers)
        core = self.family._apply_step(core, steps._replace(counts=at_origin(rows)), NOTHING)
        of_dof = jnp.full(k // sharers, blocks.number * blocks.size * (blocks.size + 1) / 4, dof.dtype)
        least = blocks.size - 1
        return _Working(
            core,
            shrinkage * jnp.exp(steps.given(jnp.full_like(shrinkage, d / 2))),
            least + (dof - least) * jnp.exp(steps.given(of_dof)),
        )

    def _health(self, params: _Working, rows: Array) -> Health:
        """What holds a direction open is the prior, where even many rows add next to nothing to its scale."""
        prior, structure, d = self.family.prior, self._structure, params.core.means.shape[1]
        whiteners = params.core.whiteners
        root = structure.compose(whiteners, prior._form().root)
        if structure.code.orientation == "I":
            shares = root**2 * (self._blocks(d).dof_per_row / params.dof[:, None])
            shares = ruled = jnp.where(shares > _RULING_SHARE, 1, 0 * shares)
        else:
            # Constant columns are reported as such.
            varying = ~self.family._columns.constant[None, None]
            spectra, axes = jnp.linalg.eigh(linalg.gram(jnp.where(varying, root, 0)))
            is_ruled = spectra / self._marginal(params.dof)[: len(root), None] > _RULING_SHARE
            normals = (
                linalg.einsum("kea,ked->kad", axes, whiteners) ** 2
                * structure.variances(params.core.factors)[:, None]
            )
            shares = jnp.where(is_ruled[:, :, None], normals / normals.sum(2, keepdims=True), 0).sum(1)
            # Each such direction is counted at the last column that takes part in it.
            of_prior = (jnp.where(varying, root, 0) ** 2).sum(2) / params.dof[: len(root), None]
            places = jnp.argsort(jnp.argsort(-of_prior, axis=1), axis=1)
            ruled = (places < is_ruled.sum(1, keepdims=True)).astype(shares.dtype)
        has_many = (rows > jnp.maximum(prior.dof, _MANY_ROWS + 2 * d))[:, None]
        health, is_varying = super()._health(params, rows), ~self.family._columns.constant[None]
        widths = health.widths._replace(ridge_shares=jnp.where(has_many & is_varying, ruled, 0))
        return health._replace(widths=widths, ridge_shares=jnp.where(has_many, shares, 0))

    def _interior_start(self, params: _Working, fixed: Fixed) -> _Working:
        if is_held(fixed) or self._sharers(len(params.dof)) == 1:
            return params
        core = self.family._interior_start(params.core, NOTHING)
        return params._replace(core=core, dof=jnp.full_like(params.dof, params.dof.mean()))

    def predictive(self, params: _Working, gaps: int) -> Kernel[Evaluation]:
        """A Student-t for each block."""
        core, (k, d) = params.core, params.core.means.shape
        df, widening = self._tails(params)
        distances = self.family._distances(core, False, gaps)

        def log_density(log_normalisers: Array, squares: Array, observed: Array) -> Array:
            """Against the Gaussian's; the first axis is the components'."""
            nu, scale = (values.reshape(k, *[1] * (squares.ndim - 1)) for values in (df, widening))
            constant = log_gamma_ratio(nu / 2, observed / 2) - observed / 2 * jnp.log(scale)
            return log_normalisers + constant - (nu + observed) / 2 * jnp.log1p(squares / (scale * nu))

        def jointly(block: Rows) -> Evaluation:
            log_normalisers, squares, _ = distances.evaluate(block)
            observed = block.observed.sum(0, keepdims=True) if gaps else jnp.full((1, 1), d, df.dtype)
            return Evaluation(log_density(log_normalisers, squares, observed), jnp.sum)

        def by_cell(block: Rows) -> Evaluation:
            white = core.whiteners[:, :, None] * core.offsets(block)
            log_normalisers = jnp.log(core.whiteners)[:, :, None] - LOG_ROOT_2PI
            densities = log_density(log_normalisers, white**2, jnp.ones((1, 1, 1), df.dtype))
            return Evaluation(linalg.inner(densities, block.observed[None], 1), jnp.sum)

        return Kernel(
            jointly if self._blocks(d).number == 1 else by_cell, distances.per_lane, distances.shared
        )

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        scales = self._structure.spelled_out(published.scale, k, n_columns)
        df = np.broadcast_to(published.dof - (n_columns - 1 if scales.ndim == 3 else 0), (k,))
        return [elliptical(published.mean, (scales.T * (1 + 1 / published.shrinkage) / df).T, df)]

    def _sample(self, key: Array, params: _Working, labels: Array, covariates: Array | None) -> Array:
        (df, widening), d = self._tails(params), params.core.means.shape[1]
        gaussian_key, precision_key = jax.random.split(key)
        precisions = _mean_one_gamma(precision_key, df[labels][:, None] / 2, self._blocks(d).number)
        offsets = self._structure.draw(gaussian_key, params.core, labels)
        return params.core.means[labels] + offsets * jnp.sqrt(widening[labels][:, None] / precisions)

    def mean(self, params: _Working) -> GaussianParams:
        means, covariances = self.family._publish(params.core)
        spare = params.dof - (self._blocks(means.shape[1]).size + 1)
        return GaussianParams(
            means, self._times(covariances, jnp.where(spare > 0, self._marginal(params.dof) / spare, jnp.inf))
        )

    def draw(self, key: Array, params: _Working) -> GaussianParams:
        (k, d), structure, core = params.core.means.shape, self._structure, params.core
        blocks, dof = self._blocks(d), params.dof[: k // self._sharers(k), None]
        mean_key, gamma_key, normal_key = jax.random.split(key, 3)
        if structure.code.orientation == "I":
            roots = core.factors * jax.lax.rsqrt(_mean_one_gamma(gamma_key, dof / 2, blocks.number))
        else:
            # Bartlett's decomposition of the whitened precision.
            lowered = dof - jnp.arange(d, dtype=dof.dtype)[None]
            diagonals = jnp.sqrt(lowered * _mean_one_gamma(gamma_key, lowered / 2, d))
            below = jnp.tril(jax.random.normal(normal_key, (len(dof), d, d), dof.dtype), -1)
            bartlett = (below + linalg.diagonal_matrices(diagonals)) / jnp.sqrt(self._marginal(dof))[
                :, :, None
            ]
            roots = structure.compose(core.factors, linalg.invert_lower(bartlett).mT)
        noise = jax.random.normal(mean_key, (k, d, 1), dof.dtype) / jnp.sqrt(params.shrinkage)[:, None, None]
        return GaussianParams(
            core.means + structure.apply(roots, noise)[:, :, 0], structure.covariances(roots)
        )

    def _sharers(self, k: int) -> int:
        """How many components have the same covariance."""
        return k if self._structure.code.is_common else 1

    def _tails(self, params: _Working) -> tuple[Float[Array, "k"], Float[Array, "k"]]:
        """The predictive's degrees of freedom, and its scale over that of `params.core`."""
        df = params.dof - (self._blocks(params.core.means.shape[1]).size - 1)
        return df, (1 + 1 / params.shrinkage) * self._marginal(params.dof) / df

    def _times(self, covariances: Array, factors: Float[Array, "k"]) -> Array:
        if self._structure.shared:
            return covariances * factors[0]
        return covariances * factors.reshape(-1, *[1] * (covariances.ndim - 1))


def _mean_one_gamma(key: Array, shape: Float[Array, "n #width"], width: int) -> Float[Array, "n width"]:
    shape = jnp.broadcast_to(shape, (len(shape), width))
    return jnp.maximum(jax.random.gamma(key, shape, dtype=shape.dtype) / shape, linalg.tiny(shape) ** 0.5)
