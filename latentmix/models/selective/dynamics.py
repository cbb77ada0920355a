"""The transition that a network selects at each step, from its covariates and the earlier observations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.autoencoder.networks import Network
from latentmix.models.gaussian_chain.roots import Rooted, Vectors, identity
from latentmix.models.gaussian_chain.steps import Transition
from latentmix.models.state_space.equations import Equation

_MOST_LOG_FACTOR = 20.0
# The network sees earlier observations clipped to this many standard deviations, so no feedback explodes.
_FARTHEST_LAG = 8.0

Recent = Float[Array, "lags d #slots"]
"""Each column's latest observed value at a step and at those before it, the latest first, standardised."""


class SelectiveSSMParams(NamedTuple):
    """Parameters of a state with n entries, observed in d columns.

    Attributes:
        rates: (n,) how fast each entry forgets at a step size of one.
        emission_matrix: (d, n).
        emission_covariance: (d, d), positive definite.
        emission_offset: (d,).
        emission_inputs: (d, terms) the covariates' direct effect, or None without covariates.
        network: its parameters, or None if it has no inputs. For the default, a list of layers.
        input_mean: the mean of each term of the covariates, and then with `lags` that of each column.
            The network's inputs are measured from it. A fit does not move it.
        input_scale: their standard deviations, likewise.
    """

    rates: Any
    emission_matrix: Any
    emission_covariance: Any
    emission_offset: Any
    emission_inputs: Any = None
    network: Any = None
    input_mean: Any = None
    input_scale: Any = None


class Working(NamedTuple):
    rates: Float[Array, "n"]
    emission: Equation
    network: Any
    input_mean: Any
    input_scale: Any

    def standardised(self, x: Vectors) -> Vectors:
        """Observations, as the network gets them."""
        mean, scale = (own[-len(x) :, None] for own in (self.input_mean, self.input_scale))
        return jnp.clip((x - mean) / scale, -_FARTHEST_LAG, _FARTHEST_LAG)


class Selection(NamedTuple):
    """An Ornstein-Uhlenbeck process for each entry, of which a step covers some length of time."""

    log_decays: Vectors
    """The step size times the rate: over the step, the entry shrinks by the exponential of this."""
    targets: Vectors
    deviations: Vectors
    """The mean and the standard deviation that the entry would settle at."""

    @classmethod
    def of(cls, network: Network, params: Working, terms: Vectors, recent: Recent) -> "Selection":
        n, p = len(params.rates), len(terms)
        outputs = jnp.zeros((3 * n, 1), params.rates.dtype)
        if params.network is not None:
            parts = [(terms - params.input_mean[:p, None]) / params.input_scale[:p, None]] * bool(p) + list(
                recent
            )
            outputs = network(params.network, jnp.concatenate(parts).T).T
        log_steps, targets, log_deviations = jnp.split(outputs, 3)
        steps, deviations = (
            jnp.exp(jnp.clip(own, -_MOST_LOG_FACTOR, _MOST_LOG_FACTOR)) for own in (log_steps, log_deviations)
        )
        return cls(steps * params.rates[:, None], targets, deviations)

    @property
    def stationary(self) -> Rooted:
        return Rooted(self.targets, _diagonal(self.deviations))

    @property
    def transition(self) -> Transition:
        noise = self.deviations * jnp.sqrt(-jnp.expm1(-2 * self.log_decays))
        return Transition(
            _diagonal(jnp.exp(-self.log_decays)),
            Rooted(-jnp.expm1(-self.log_decays) * self.targets, _diagonal(noise)),
        )


def recent_values(params: Working, lags: int, rows: Rows) -> Recent:
    """The last `lags` observations at each step. Before a sequence, they are its belief's or the means."""
    tracks, is_known = tracks_of(rows), rows.is_known
    first = jnp.zeros((lags, len(rows.x), 1), rows.x.dtype) if tracks.first is None else tracks.first.recent
    if not lags:
        return first
    found = [tracks.latest(jnp.where(is_known, params.standardised(rows.filled()), first[0]), is_known)]
    for earlier in first[1:]:
        found.append(jnp.where(tracks.starts[None], earlier, tracks.before(found[-1])))
    return jnp.stack(found)


def with_newest(params: Working, recent: Recent, x: Vectors) -> Recent:
    return jnp.concatenate([params.standardised(x)[None], recent[:-1]]) if len(recent) else recent


def _diagonal(entries: Vectors) -> Array:
    return identity(len(entries), entries.dtype) * entries[None]
