"""What a decoder's outputs say of a row. All are measured from the columns' own means. Rows come first."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.cells import Violation
from latentmix.families.discrete.tallies import draw_counts, not_counts
from latentmix.families.gaussian.structure import LOG_ROOT_2PI
from latentmix.numerics.special import deviance, log_poisson_peak

Cells = Float[Array, "rows d"]
_LEAST_MEAN = 1e-4
_MOST_LOG_RATIO = 30.0


class VAEParams(NamedTuple):
    """Parameters of a variational autoencoder over d columns.

    Attributes:
        encoder: its network's, from a standardised row to the latent means and then their log-variances.
        decoder: its network's, from the latent variable to one number for each column.
        mean: (d,) the columns' means, from which both networks measure. A fit does not move them.
        scale: (d,) the columns' standard deviations, likewise. None unless the likelihood is Gaussian.
        noise: (d,) the variance of each column about the decoder's mean, or one number if that is shared.
            None unless the likelihood is Gaussian.
        latent: the `MixtureParams` of the codes' prior, or None for a standard normal one.
    """

    encoder: Any
    decoder: Any
    mean: Any
    scale: Any = None
    noise: Any = None
    latent: Any = None


class Likelihood(ABC):
    @abstractmethod
    def violations(self, x: Any) -> list[Violation]: ...

    @abstractmethod
    def inputs(self, params: VAEParams, x: Cells) -> Cells:
        """For the encoder: zero at the columns' means."""

    @abstractmethod
    def means(self, params: VAEParams, outputs: Cells) -> Cells: ...

    @abstractmethod
    def log_prob(self, params: VAEParams, outputs: Cells, x: Cells) -> Cells: ...

    @abstractmethod
    def draw(self, key: Array, params: VAEParams, means: Cells) -> Cells: ...

    def guesses(self, means: Cells) -> Cells:
        return means


class _Gaussian(Likelihood):
    def violations(self, x: Any) -> list[Violation]:
        return []

    def inputs(self, params: VAEParams, x: Cells) -> Cells:
        return (x - params.mean[None]) / params.scale[None]

    def means(self, params: VAEParams, outputs: Cells) -> Cells:
        return params.mean[None] + params.scale[None] * outputs

    def log_prob(self, params: VAEParams, outputs: Cells, x: Cells) -> Cells:
        deviations = jnp.sqrt(params.noise).reshape(1, -1)
        white = (self.inputs(params, x) - outputs) * (params.scale[None] / deviations)
        return -(white**2) / 2 - jnp.log(deviations) - LOG_ROOT_2PI

    def draw(self, key: Array, params: VAEParams, means: Cells) -> Cells:
        white = jax.random.normal(key, means.shape, means.dtype)
        return means + jnp.sqrt(params.noise).reshape(1, -1) * white


class _Bernoulli(Likelihood):
    def violations(self, x: Any) -> list[Violation]:
        return [
            Violation((x != 0) & (x != 1) & (x == x), "a Bernoulli likelihood takes 0 and 1, so binarise x")
        ]

    def inputs(self, params: VAEParams, x: Cells) -> Cells:
        return x - params.mean[None]

    def means(self, params: VAEParams, outputs: Cells) -> Cells:
        return jax.nn.sigmoid(self._logits(params, outputs))

    def log_prob(self, params: VAEParams, outputs: Cells, x: Cells) -> Cells:
        return jax.nn.log_sigmoid((2 * x - 1) * self._logits(params, outputs))

    def draw(self, key: Array, params: VAEParams, means: Cells) -> Cells:
        return jax.random.bernoulli(key, means).astype(means.dtype)

    def guesses(self, means: Cells) -> Cells:
        return jnp.round(means)

    def _logits(self, params: VAEParams, outputs: Cells) -> Cells:
        return outputs + jax.scipy.special.logit(jnp.clip(params.mean, _LEAST_MEAN, 1 - _LEAST_MEAN))[None]


class _Poisson(Likelihood):
    def violations(self, x: Any) -> list[Violation]:
        return [not_counts(x, "a Poisson likelihood")]

    def inputs(self, params: VAEParams, x: Cells) -> Cells:
        return jnp.log((1 + x) / (1 + params.mean[None]))

    def means(self, params: VAEParams, outputs: Cells) -> Cells:
        ratios = jnp.exp(jnp.clip(outputs, -_MOST_LOG_RATIO, _MOST_LOG_RATIO))
        return jnp.maximum(params.mean, _LEAST_MEAN)[None] * ratios

    def log_prob(self, params: VAEParams, outputs: Cells, x: Cells) -> Cells:
        return log_poisson_peak(x) - deviance(x, self.means(params, outputs))

    def draw(self, key: Array, params: VAEParams, means: Cells) -> Cells:
        return draw_counts(key, means)


LIKELIHOODS = {"gaussian": _Gaussian(), "bernoulli": _Bernoulli(), "poisson": _Poisson()}
