"""Monte Carlo bounds on the likelihood of a block of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.models.autoencoder.likelihoods import Cells, Likelihood, VAEParams
from latentmix.models.autoencoder.networks import Network
from latentmix.models.autoencoder.prior import MixturePrior
from latentmix.numerics.batching import any_lane, select, zeros_like_result
from latentmix.numerics.linalg import inner

_MOST_LOG_VARIANCE = 20.0
_FILLINGS = 6


class Coded(NamedTuple):
    """A block with its encoder's distribution. Rows come first."""

    x: Cells
    """With the columns' means in missing cells."""
    observed: Cells
    mean: Float[Array, "rows n"]
    log_variance: Float[Array, "rows n"]
    keys: Array

    @property
    def entropy(self) -> Float[Array, "rows"]:
        return (self.log_variance / 2 + LOG_ROOT_2PI + 0.5).sum(1)

    @property
    def divergence(self) -> Float[Array, "rows"]:
        """From a standard normal."""
        return (self.mean**2 + jnp.expm1(self.log_variance) - self.log_variance).sum(1) / 2

    def draw(self, number: Array) -> tuple[Array, Array]:
        """The latent variable, and its standardised value. Each odd draw mirrors the one before."""

        def normal(key: Array) -> Array:
            return jax.random.normal(
                jax.random.fold_in(key, number // 2), self.mean.shape[1:], self.mean.dtype
            )

        white = jax.vmap(normal)(self.keys) * (1 - 2 * (number % 2)).astype(self.mean.dtype)
        return self.mean + jnp.exp(self.log_variance / 2) * white, white


class Coder(NamedTuple):
    encoder: Network
    decoder: Network
    likelihood: Likelihood
    params: VAEParams
    prior: MixturePrior | None
    """None for a standard normal one."""

    def encode(self, key: Array, block: Rows, by_place: bool) -> Coded:
        """A row's draws follow from its values. In a total also from its place, so that repeats differ."""
        x, observed = block.filled(self.params.mean[:, None]).T, block.observed.T
        seeds = hashes(x) + jnp.arange(len(x), dtype=jnp.uint32) * jnp.uint32(by_place)
        filled = x
        if block.gaps:
            frozen = self._replace(params=jax.lax.stop_gradient(self.params))
            filled = jax.lax.cond(
                any_lane(block.missing.any()), lambda: frozen._filled(x, observed), lambda: x
            )
        mean, log_variance = self._encoded(filled)
        if block.gaps:
            # The encoder takes the filled cells for observed ones, so it is too sure.
            share = observed.mean(1, keepdims=True)
            mean = jnp.where(share > 0, mean, 0)
            log_variance = -jnp.log(1 - share + share * jnp.exp(-log_variance))
        return Coded(x, observed, mean, log_variance, jax.vmap(jax.random.fold_in, (None, 0))(key, seeds))

    def _encoded(self, x: Cells) -> tuple[Array, Array]:
        mean, log_variance = jnp.split(
            self.encoder(self.params.encoder, self.likelihood.inputs(self.params, x)), 2, axis=1
        )
        return mean, jnp.clip(log_variance, -_MOST_LOG_VARIANCE, _MOST_LOG_VARIANCE)

    def _filled(self, x: Cells, observed: Cells) -> Cells:
        """With each missing cell at what the row decodes to, again and again."""
        return jax.lax.fori_loop(
            0,
            _FILLINGS,
            lambda _, last: jnp.where(observed > 0, last, self.decode(self._encoded(last)[0])),
            jax.lax.stop_gradient(x),
        )

    def decode(self, z: Array) -> Cells:
        return self.likelihood.means(self.params, self.decoder(self.params.decoder, z))

    def log_likelihood(self, coded: Coded, z: Array) -> Float[Array, "rows"]:
        outputs = self.decoder(self.params.decoder, z)
        return inner(self.likelihood.log_prob(self.params, outputs, coded.x), coded.observed, 1)

    def _log_prior_ratio(self, z: Array) -> Any:
        """Of the prior to a standard normal, from which the divergence has a closed form."""
        if self.prior is None:
            return 0
        return self.prior.log_prob(self.params.latent, z) + (z**2 / 2 + LOG_ROOT_2PI).sum(1)

    def elbo(self, coded: Coded, draws: int) -> Float[Array, "rows"]:
        def one(number: Array) -> Array:
            z = coded.draw(number)[0]
            return self.log_likelihood(coded, z) + self._log_prior_ratio(z)

        fits = (
            one(jnp.int32(0)) if draws == 1 else jax.lax.map(one, jnp.arange(draws, dtype=jnp.int32)).mean(0)
        )
        return fits - coded.divergence

    def importance(self, coded: Coded, draws: int, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The bound of Burda and others (2016), and the posterior mean of a function of the code."""

        def add(carried: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
            (total, means), (z, log_weight) = carried, self._weighted_draw(coded, number)
            total = jnp.logaddexp(total, log_weight)
            return (total, means + jnp.exp(log_weight - total)[:, None] * (function(z) - means)), None

        first = jnp.full_like(coded.mean[:, 0], -jnp.inf), zeros_like_result(function, coded.mean)
        total, means = jax.lax.scan(add, first, jnp.arange(draws, dtype=jnp.int32))[0]
        return total - jnp.log(jnp.asarray(draws, total.dtype)), means

    def resampled(self, key: Array, coded: Coded, draws: int) -> Float[Array, "rows n"]:
        """One of the encoder's draws, chosen by its importance weight, so about a draw from the posterior."""

        def keep_best(best: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
            z, log_weight = self._weighted_draw(coded, number)
            score = log_weight + jax.random.gumbel(jax.random.fold_in(key, number), (len(z),), z.dtype)
            return select(score > best[0], (score, z), best), None

        first = jnp.full_like(coded.mean[:, 0], -jnp.inf), coded.mean
        return jax.lax.scan(keep_best, first, jnp.arange(draws, dtype=jnp.int32))[0][1]

    def _weighted_draw(self, coded: Coded, number: Array) -> tuple[Array, Float[Array, "rows"]]:
        z, white = coded.draw(number)
        log_ratio = (white**2 - z**2 + coded.log_variance).sum(1) / 2 + self._log_prior_ratio(z)
        return z, self.log_likelihood(coded, z) + log_ratio


def hashes(x: Cells) -> Array:
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
    factors = jax.random.bits(jax.random.key(0), (1, x.shape[1]), jnp.uint32) | jnp.uint32(1)
    return ((bits ^ (bits >> jnp.uint32(16))) * factors).sum(1, dtype=jnp.uint32)
