"""The chance of each answer as a function of ability.

An item is held as its slope and the log-probabilities of its answers at ability zero. Those are free of the
order that intercepts must keep, and an answer that nobody gave is one with next to no probability.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

UNUSED = -30.0
"""The log-probability of an answer that nobody gave."""
STEEPEST = 10.0
"""Per standard deviation of ability. An item that another repeats would grow steeper without end."""


class Items(NamedTuple):
    slopes: Float[Array, "d"]
    logits: Float[Array, "d categories"]
    deviation: Float[Array, ""]
    """Of the abilities. Below, they are in this unit."""

    @classmethod
    def of(cls, slopes: Array, intercepts: Float[Array, "d thresholds"], deviation: Array) -> "Items":
        ends, gaps = [(0, 0), (1, 0)], intercepts[:, :-1] - intercepts[:, 1:]
        between = jnp.where(gaps > 0, jnp.log(-jnp.expm1(-jnp.where(gaps > 0, gaps, 1))), UNUSED)
        logits = (
            jnp.pad(jax.nn.log_sigmoid(intercepts), ends)
            + jnp.pad(jax.nn.log_sigmoid(-intercepts), [(0, 0), (0, 1)])
            + jnp.pad(between, [(0, 0), (1, 1)])
        )
        return cls(slopes, logits, deviation)

    @property
    def intercepts(self) -> Float[Array, "d thresholds"]:
        # The intercepts must not rise, but rounding could make them, so a running minimum is taken.
        return jax.lax.cummin(self._log_odds, axis=1)

    @property
    def is_possible(self) -> Array:
        return self.logits > UNUSED / 2

    @property
    def _log_odds(self) -> Float[Array, "d thresholds"]:
        size = self.logits.shape[1]
        is_above = (jnp.arange(size)[None] >= jnp.arange(1, size)[:, None])[None]
        above, below = (
            jax.nn.logsumexp(jnp.where(side, self.logits[:, None], -jnp.inf), axis=2)
            for side in (is_above, ~is_above)
        )
        return above - below

    def log_probs(self, abilities: Float[Array, "q"]) -> Float[Array, "d categories q"]:
        """The difference of two logistic curves, as a product in which nothing cancels."""
        log_odds = self._log_odds[:, :, None]
        moved = log_odds + (self.deviation * self.slopes)[:, None, None] * abilities[None, None]
        reaches, stays = (
            jax.nn.log_sigmoid(sign * moved) - jax.nn.log_sigmoid(sign * log_odds) for sign in (1, -1)
        )
        at_zero = jax.nn.log_softmax(self.logits, axis=1)[:, :, None]
        return at_zero + jnp.pad(reaches, [(0, 0), (1, 0), (0, 0)]) + jnp.pad(stays, [(0, 0), (0, 1), (0, 0)])

    def information(self, abilities: Float[Array, "q"]) -> Float[Array, "d q"]:
        """Fisher's, about the ability."""
        log_probs, scores = jax.jvp(self.log_probs, (abilities,), (jnp.ones_like(abilities),))
        return (jnp.exp(log_probs) * scores**2).sum(1)
