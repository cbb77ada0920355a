"""The variational autoencoder, as the driver fits it."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.columns import Columns, variance_floors
from latentmix.data.input.arrays import as_matrix, cast, checked_choice, checked_count
from latentmix.data.input.cells import gaps_of
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.table import in_bucket
from latentmix.families.base import Cost, Doubt, Fast, Measure
from latentmix.families.health.degeneracy import is_coarse
from latentmix.models.autoencoder.bounds import Coder
from latentmix.models.autoencoder.likelihoods import LIKELIHOODS, VAEParams
from latentmix.models.autoencoder.networks import (
    Network,
    checked_network,
    checked_widths,
    matched_weights,
    moved_weights,
    perceptron,
)
from latentmix.models.autoencoder.prior import MixturePrior, checked_prior
from latentmix.models.autoencoder.roles import Roles
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    Gradients,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    Unsupported,
    Words,
    rough_margin,
)
from latentmix.models.base.continuous import Continuous, Inference, Inferred
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.input import checked_rows
from latentmix.models.base.model import checked_params
from latentmix.models.base.objective import Terms, Totals
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Cursor
from latentmix.numerics.linalg import diagonal_matrices, inner
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import POSITIVE
from latentmix.parameters.fixed import Fixed

_FINAL_DRAWS, _FEWEST_DRAWS = 16, 2048
# Steps in the log of the noise are multiplied by this, because it has far to go at a learning rate that suits
# the networks' weights.
_NOISE_UNIT = 4.0
_LEAST_NOISE = 1e-6
_BATCH_SIZE, _LEARNING_RATE = 128, 3e-3


_WORDS: Words = {
    "collapsed_columns": (
        "the noise is at its floor in {}",
        "The ELBO then depends on that floor. Drop such columns, or pass shared_noise=True",
    )
}


@final
class VAE(Continuous):
    """A variational autoencoder (Kingma and Welling, 2014).

        z ~ N(0, I),   x ~ likelihood(decoder(z)),   q(z | x) = N(encoder(x))
        ELBO = sum over rows of E_q log p(x | z) - KL(q(z | x), N(0, I))

    It is fitted by `Gradient` in minibatches, and its objective is the ELBO. It stops early, on rows that
    it holds out, and leaves out gross outliers with a warning. See `VAEParams`.

    Args:
        latent_dim: the number of entries in the latent variable.
        likelihood: `"gaussian"`, `"bernoulli"` or `"poisson"`, of each cell given the decoder's output.
        hidden: the widths of the default networks' hidden layers. With none they are linear.
        encoder: your own `(init, apply)`. `init(key, row)` gives a pytree of arrays, and `apply(params, row)`
            the latent means and then their log-variances, as one vector or as two.
        decoder: likewise, from the latent variable to one number for each column.
        shared_noise: give all columns of a Gaussian likelihood one variance.
        draws: how many `log_prob` and `impute` take for each row.
        latent: a `Mixture` of a `Gaussian` or `StudentT` family, as the prior in place of N(0, I) (Jiang and
            others, 2017). EM refits it to the codes after every epoch. See `lm.cluster_posterior`.
    """

    latent_dim: int = static()
    likelihood: str = static(default="gaussian")
    hidden: tuple[int, ...] = static(default=(128,))
    encoder: Any = static(default=None)
    decoder: Any = static(default=None)
    shared_noise: bool = static(default=False)
    draws: int = static(default=128)
    latent: Any = None
    _columns: Columns = resolved()
    _means: Float[Array, "d"] = resolved()
    _scales: Float[Array, "d"] = resolved()
    _limits: Float[Array, "d"] = resolved()
    _cut: Float[Array, ""] = resolved()
    _held_share: Float[Array, ""] = resolved()
    """These three are the `Roles` of the rows."""
    _key: Array | None = resolved()
    """Of a minibatch. All else is scored with the same draws, so that steps and starts compare."""

    def __post_init__(self) -> None:
        checked_choice(self.likelihood, "likelihood", LIKELIHOODS)
        vars(self).update(
            latent_dim=checked_count(self.latent_dim, "latent_dim", 1, 2**12),
            hidden=checked_widths(self.hidden),
            encoder=checked_network(self.encoder, "encoder"),
            decoder=checked_network(self.decoder, "decoder"),
            shared_noise=bool(self.shared_noise),
            draws=checked_count(self.draws, "draws", 1, 2**20),
            latent=checked_prior(self.latent),
        )

    def __repr__(self) -> str:
        prior = "" if self.latent is None else f", latent={self.latent}"
        return f"VAE(latent_dim={self.latent_dim}, likelihood={self.likelihood!r}{prior})"

    def decode(self, params: VAEParams, z: ArrayLike) -> Float[Array, "rows d"]:
        """The mean of each cell, given the latent variable, (rows, latent_dim)."""
        params, matrix = checked_params(self, params), as_matrix(z, argument="z")
        check_width(matrix, self.latent_dim, "z")
        return in_bucket(partial(_decode, self, params), cast(matrix, params.mean.dtype))

    @property
    def _inputs(self) -> InputSpec:
        measure = Measure.DENSITY if self._is_gaussian else Measure.PROBABILITY
        return InputSpec(
            LIKELIHOODS[self.likelihood].violations, measures=lambda n_columns: [measure] * n_columns
        )

    @property
    def _parameters(self) -> ParameterSpec:
        return ParameterSpec(self._matched, canonical=self._canonical)

    @property
    def _objective(self) -> Objective:
        return Objective(
            unit=lambda params: float(len(params.mean)),
            margin=rough_margin,
            why_no_likelihood=(
                "is undefined for a VAE, whose objective is a bound; sum log_prob on held-out rows."
            ),
            is_rough=True,
            reseeded=lambda key: self._replace(_key=key),
        )

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start, most=1, n_seeds=self.latent.k if self.latent else 1)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(
            self._diagnose, words=_WORDS, doubts=self._doubts, doubts_of_components=self._small_clusters
        )

    @property
    def _density(self) -> Density:
        return Density(self._sample, self._terms)

    @property
    def _gradients(self) -> Gradients:
        reason = (
            "cannot fit a VAE, which has no E-step; "
            "leave method out, or use lm.Gradient(optimizer, batch_size)."
        )
        return Gradients(
            self._totals,
            self._apply_step,
            Unsupported(reason),
            optimizer=_default_optimizer,
            batch_size=_BATCH_SIZE,
            refitted=self.latent and self._with_refitted_prior,
        )

    @property
    def _is_gaussian(self) -> bool:
        return self.likelihood == "gaussian"

    @property
    def _prior(self) -> MixturePrior | None:
        return self.latent and MixturePrior(self.latent)

    def _networks(self, n_columns: int) -> tuple[Network, Network]:
        encoder = self.encoder or perceptron(self.hidden, 2 * self.latent_dim)
        return encoder, self.decoder or perceptron(self.hidden[::-1], n_columns)

    def _drawn(self, key: Array, n_columns: int, dtype: Any) -> tuple[Any, Any]:
        (encoder, decoder), keys = self._networks(n_columns), jax.random.split(key)
        return encoder.drawn(keys[0], n_columns, dtype), decoder.drawn(keys[1], self.latent_dim, dtype)

    def _layout(self, n_columns: int) -> tuple[Any, Any]:
        return jax.eval_shape(lambda: self._drawn(jax.random.key(0), n_columns, jnp.float32))

    def _coder(self, params: VAEParams) -> Coder:
        return Coder(*self._networks(len(params.mean)), LIKELIHOODS[self.likelihood], params, self._prior)

    def _cost(self, n_columns: int) -> Cost:
        size = sum(leaf.size for leaf in jax.tree.leaves(self._layout(n_columns))) + 3 * n_columns
        return Cost(size, 2 * size + 40 * n_columns)

    def _floats_per_row(self, params: VAEParams) -> int:
        return 4 * len(params.mean) + 2 * sum(math.isqrt(leaf.size) for leaf in jax.tree.leaves(params[:2]))

    def _matched(self, given: Given) -> VAEParams:
        scale = Parameter(("columns",), POSITIVE) if self._is_gaussian else None
        noise = Parameter((), POSITIVE) if scale and self.shared_noise else scale
        entries = given.matched(VAEParams(None, None, Parameter(("columns",)), scale, noise))
        if self.latent is not None:
            of_codes = given.under("latent", given.value.latent)._replace(
                sizes={"k": self.latent.k, "columns": self.latent_dim}
            )
            entries = entries._replace(latent=of_codes.matched(self.latent._parameters.description))
        encoder, decoder = matched_weights(given, given.value[:2], self._layout(given.sizes["columns"]))
        return entries._replace(encoder=encoder, decoder=decoder)

    def _canonical(self, published: VAEParams) -> VAEParams:
        return published._replace(latent=self._prior and self._prior.largest_first(published.latent))

    def _inspect(self, data: Inspection, params: Any) -> Self:
        d, n = len(data.columns), self.latent_dim
        sizes = ("encoder", d, 2 * n), ("decoder", n, d)
        for network, layout, (name, n_inputs, n_outputs) in zip(
            self._networks(d), self._layout(d), sizes, strict=True
        ):
            network.check_outputs(layout, n_inputs, n_outputs, name, f"{d} column(s)")
        return self

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        rows = jax.lax.stop_gradient(rows)
        roles = Roles.of(rows, columns, not self._is_gaussian)

        def standardised(part: Rows) -> Rows:
            return part._replace(x=(part.x - columns.centre[:, None]) / columns.spread[:, None])

        means, deviations = standardised(roles.without_outliers(rows.outline, columns)).means_and_deviations()
        return self._replace(
            latent=self._prior and self._prior.resolved(self.latent_dim, means.dtype),
            _columns=columns,
            _means=columns.centre + columns.spread * means,
            _scales=columns.spread * deviations,
            _limits=roles.limits,
            _cut=roles.cut,
            _held_share=roles.held_share,
        )

    @property
    def _roles(self) -> Roles:
        return Roles(self._limits, self._cut, self._held_share)

    @property
    def _floors(self) -> Array:
        floors = jnp.maximum(variance_floors(self._columns), _LEAST_NOISE * self._scales**2)
        return floors.min() if self.shared_noise else floors

    def _neutral(self, dtype: Any) -> VAEParams:
        encoder, decoder = jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, dtype), self._layout(len(self._means))
        )
        params = VAEParams(encoder, decoder, self._means, latent=self._prior and self._prior.neutral(dtype))
        if not self._is_gaussian:
            return params
        # The start is then independent columns, and an epoch is kept only if it does better.
        noise = self._scales**2
        return params._replace(scale=self._scales, noise=noise.mean() if self.shared_noise else noise)

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: VAEParams, fixed: Fixed) -> VAEParams:
        encoder, decoder = self._drawn(draw.key, len(base.mean), base.mean.dtype)
        return fixed.restore(base, base._replace(encoder=encoder, decoder=decoder))

    def _bound(self, params: VAEParams, rows: Rows, draws: int, weighed: Callable[[Rows], Rows]) -> Totals:
        coder, key = self._coder(params), jax.random.key(0) if self._key is None else self._key

        def on_block(block: Rows) -> Totals:
            block = self._roles.without_outliers(block, self._columns)
            bounds = coder.elbo(coder.encode(key, block, by_place=True), draws)
            return Totals(inner(weighed(block).weights, bounds, 0), block.weights.sum(keepdims=True))

        return rows.sum(on_block, per_lane=self._floats_per_row(params))

    def _totals(self, params: VAEParams, rows: Rows) -> Totals:
        if self._key is None:
            return self._bound(params, rows, _draws_for(rows), self._roles.for_judging)
        return self._bound(params, rows, 1, self._roles.for_training)

    def _expect(self, params: VAEParams, rows: Rows, fast: Fast) -> tuple[Array, Totals]:
        totals = self._bound(params, rows, _FINAL_DRAWS * _draws_for(rows), lambda block: block)
        return totals.objective, totals

    def _terms(self, params: VAEParams, rows: Rows, given: Array | None) -> Terms:
        coder = self._coder(params)

        def on_block(block: Rows) -> Terms:
            coded = coder.encode(jax.random.key(0), block, by_place=True)
            bounds = coder.elbo(coded, _FINAL_DRAWS * _draws_for(rows))
            parts = (
                bounds - coded.entropy,
                coded.entropy,
                coder.importance(coded, self.draws, coder.decode)[0] - bounds,
            )
            return Terms(*(inner(block.weights, part, 0) for part in parts))

        return rows.sum(on_block, per_lane=self._floats_per_row(params))

    def _apply_step(self, params: VAEParams, cursor: Cursor, total_weight: Array, fixed: Fixed) -> VAEParams:
        encoder, decoder = (
            moved_weights(getattr(params, name), cursor, fixed.under(name)) for name in params._fields[:2]
        )
        noise = params.noise
        if self._is_gaussian and "noise" not in fixed:
            # Lifted without a gradient, so that a variance on its floor can still leave it.
            noise = noise * jnp.exp(_NOISE_UNIT * cursor.take(*noise.shape))
            noise = noise + jax.lax.stop_gradient(jnp.maximum(self._floors - noise, 0))
        return params._replace(encoder=encoder, decoder=decoder, noise=noise)

    def _with_refitted_prior(self, key: Array, params: VAEParams, sample: Rows, fixed: Fixed) -> VAEParams:
        """To draws of the training rows' codes, so that each step of EM climbs the ELBO."""
        coder, keys = self._coder(params), jax.random.split(key)
        rows = self._roles.for_training(self._roles.without_outliers(sample, self._columns))

        def codes(block: Rows) -> Array:
            coded = coder.encode(keys[0], block, by_place=True)
            return jnp.stack([coded.draw(jnp.int32(number))[0].T for number in range(2)], 1)

        drawn = map_blocks(codes, rows, self._floats_per_row(params) * rows.lanes, axis=-1)
        drawn = Rows(drawn.reshape(self.latent_dim, -1), jnp.tile(rows.weights / 2, 2), lanes=rows.lanes)
        return params._replace(
            latent=MixturePrior(self.latent).refitted(keys[1], params.latent, drawn, fixed.under("latent"))
        )

    def _cluster_posterior(self, params: VAEParams, x: ArrayLike, *, covariates: Any = None) -> Array:
        params, matrix, _ = checked_rows(self, params, x, covariates)
        return in_bucket(partial(_clusters, gaps_of(matrix), self, params), matrix)

    def _diagnose(self, params: VAEParams, counts: Array, row_weight: Array) -> Diagnostics:
        no = jnp.zeros(len(params.mean), bool)
        if not self._is_gaussian:
            return Diagnostics._without_components(counts, no, no, no)
        constant = no if self.shared_noise else self._columns.constant
        collapsed = (no | (params.noise < 2 * self._floors)) & ~constant
        imprecise = is_coarse(params.mean, jnp.broadcast_to(params.noise, no.shape)) & ~self._columns.constant
        return Diagnostics._without_components(counts, collapsed, constant, imprecise)

    def _doubts(self, data: Inspection, published: VAEParams, fixed: Fixed) -> list[Doubt]:
        centre, limits = np.asarray(self._columns.centre), np.asarray(self._limits)
        columns, where = limits < np.finfo(limits.dtype).max, ""
        if columns.any() and data.over_chunks is None:
            is_far = (np.abs(np.asarray(data.given.x) - centre) > limits).any(1)
            where = f" (the first is row {np.argmax(is_far & (np.asarray(data.given.weights) > 0))})"
        finding = f"rows with a value far beyond all others in {{}} were left out of the fit{where}"
        return [Doubt(columns, finding, "If such values stand for missing ones, replace them with NaN")]

    def _small_clusters(
        self, published: VAEParams, rows: np.ndarray, fixed: Fixed, n_columns: int
    ) -> list[Doubt]:
        if self.latent is None or "" in fixed.under("latent") or "weights" in fixed.under("latent"):
            return []
        needed = self.latent_dim + 1
        is_small = np.asarray(published.latent.weights) * float(np.sum(rows)) < needed
        finding = (
            f"the prior has fewer than {needed} rows in its component(s) "
            f"{np.flatnonzero(is_small).tolist()}, so it found fewer than k={self.latent.k} clusters"
        )
        return [Doubt(is_small.any(keepdims=True), finding, "Lower k, or pass several restarts")]

    def _inference(self, params: VAEParams, gaps: int) -> Inference:
        coder = self._coder(params)

        def infer(block: Rows) -> Inferred:
            coded = coder.encode(jax.random.key(0), block, by_place=False)
            log_prob, means = coder.importance(coded, self.draws, coder.decode)
            covariances = jnp.moveaxis(diagonal_matrices(jnp.exp(coded.log_variance)), 0, 2)
            log_prob = jnp.where(block.missing.all(0), 0, log_prob)
            return Inferred(log_prob, coded.mean.T, covariances, coder.likelihood.guesses(means).T)

        def draw(key: Array, block: Rows) -> Array:
            code_key, choice_key, cell_key = jax.random.split(key, 3)
            z = coder.resampled(choice_key, coder.encode(code_key, block, by_place=True), self.draws)
            return coder.likelihood.draw(cell_key, params, coder.decode(z)).T

        return Inference(infer, self._floats_per_row(params), draw)

    def _sample(self, key: Array, params: VAEParams, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        latent_key, key = jax.random.split(key)
        if self._prior is None:
            z = jax.random.normal(latent_key, (len(firsts), self.latent_dim), params.mean.dtype)
        else:
            z = self._prior.draw(latent_key, params.latent, firsts)
        return LIKELIHOODS[self.likelihood].draw(key, params, _decode(self, params, z)), z


@cache
def _default_optimizer() -> Any:
    import optax

    return optax.adam(_LEARNING_RATE)


def _draws_for(rows: Rows) -> int:
    """Few rows take more each, or the luck of a draw would choose the best epoch."""
    return -(-_FEWEST_DRAWS // len(rows.weights))


@compiled()
def _decode(model: VAE, params: VAEParams, z: Array) -> Array:
    return map_blocks(model._coder(params).decode, z, model._floats_per_row(params))


@compiled("gaps")
def _clusters(gaps: int, model: VAE, params: VAEParams, x: Array) -> Array:
    coder, prior = model._coder(params), MixturePrior(model.latent)

    def on_block(x: Array) -> Array:
        coded = coder.encode(jax.random.key(0), Rows.unweighted(x.T, gaps=gaps), by_place=False)
        probs = coder.importance(coded, model.draws, partial(prior.posterior, params.latent))[1]
        # A row with no observed cell says nothing, which importance sampling would only estimate.
        return jnp.where(coded.observed.any(1, keepdims=True), probs, params.latent.weights[None])

    return map_blocks(on_block, x, model._floats_per_row(params))
