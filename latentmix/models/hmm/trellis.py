"""A chain with its evidence, on a grid of steps by states by tracks, and sums over its states."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.tracks import Tracks
from latentmix.families.discrete import IMPOSSIBLE, ruled_out
from latentmix.numerics.pytree import Record, static

# Up to this many states, a sum written out term by term fuses with its neighbours. A reduction does not.
FEW_STATES = 16

Message = Float[Array, "k tracks"]
Grid = Float[Array, "steps k tracks"]
Reduction = Callable[[Array], Array]
"""Over the first axis: `log_total` sums over paths, and `highest` finds the best."""


class Trellis(Record):
    """Logarithms, with `IMPOSSIBLE` for that of zero: no difference and no gradient is then NaN."""

    initial: Float[Array, "k"]
    transitions: Float[Array, "k k"]
    evidence: Grid
    """Log-likelihoods, less the highest of each step."""
    offsets: Float[Array, "steps tracks"]
    """That highest, or NaN where a log-likelihood is."""
    starts: Bool[Array, "steps tracks"]
    weights: Float[Array, "steps tracks"]
    is_cut: bool = static()

    @classmethod
    def of(
        cls, initial: Array, transitions: Array, log_likelihoods: Float[Array, "k slots"], tracks: Tracks
    ) -> "Trellis":
        # XLA's CPU code for `max` and `exp` can lose a NaN, so none goes through them.
        undefined = over_states(jnp.logical_or, ~(log_likelihoods < jnp.inf))
        clean = jnp.where(undefined[None], 0, log_likelihoods)
        top = jax.lax.stop_gradient(highest(clean))
        evidence = bounded(clean - jnp.where(top > -jnp.inf, top, 0)[None])
        grids = map(
            tracks.grid, (evidence, jnp.where(undefined, jnp.nan, top), tracks.starts, tracks.weights)
        )
        return cls(bounded(initial), bounded(transitions), *grids, tracks.is_cut)  # type: ignore[call-arg]

    def log_probs(self, normalisers: Float[Array, "steps tracks"]) -> Float[Array, "steps tracks"]:
        return ruled_out(normalisers) + self.offsets

    @property
    def pair_weights(self) -> Float[Array, "steps tracks"]:
        """The weight of the transition into each step."""
        return jnp.where(self.starts, 0, self.weights)


class Smoothed(NamedTuple):
    normalisers: Float[Array, "steps tracks"]
    """With the offsets, the log-density of each step given those before it."""
    marginals: Grid
    transitions: Float[Array, "k k"]
    """Weighted counts."""


def bounded(logs: Array) -> Array:
    return jnp.where(logs < IMPOSSIBLE, IMPOSSIBLE, logs)


def over_states(operation: jnp.ufunc, values: Array) -> Array:
    return reduce(operation, list(values)) if len(values) <= FEW_STATES else operation.reduce(values, axis=0)


def total(values: Array) -> Array:
    return over_states(jnp.add, values)


def highest(values: Array) -> Array:
    return over_states(jnp.maximum, values)


def log_total(logs: Array) -> Array:
    top = jax.lax.stop_gradient(highest(logs))
    return top + jnp.log(total(jnp.exp(logs - top[None])))


def normalised(logs: Array, reduction: Reduction = log_total) -> tuple[Array, Array]:
    """Logarithms less their reduction, and that. The highest goes first, or it would swallow the rest."""
    top = jax.lax.stop_gradient(highest(logs))
    rest = reduction(logs - top[None])
    return bounded(logs - top[None] - rest[None]), top + rest
