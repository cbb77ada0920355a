"""A chain with its evidence, and sums over its states."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.tracks import Tracks
from latentmix.families.discrete.tallies import IMPOSSIBLE, ruled_out
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.reducing import highest, total

Message = Float[Array, "k tracks"]
Grid = Float[Array, "steps k tracks"]
Reduction = Callable[[Array], Array]
"""Over the first axis: `log_total` sums over paths, and `highest` finds the best."""


class Trellis(NamedTuple):
    """Logarithms, with `IMPOSSIBLE` for that of zero: no difference and no gradient is then NaN."""

    initial: Float[Array, "k"]
    transitions: Float[Array, "k k *slots"]
    """One matrix, or for each step the one that leads into it."""
    evidence: Float[Array, "k slots"]
    """Log-likelihoods, less the highest of each step."""
    offsets: Float[Array, "slots"]
    """That highest, or NaN where a log-likelihood is."""
    tracks: Tracks

    @classmethod
    def of(
        cls, initial: Array, transitions: Array, log_likelihoods: Float[Array, "k slots"], tracks: Tracks
    ) -> "Trellis":
        if tracks.first is not None:
            # Each sequence has a first state of its own, so that enters as evidence at its first step.
            initial = jnp.zeros_like(initial)
            log_likelihoods = jnp.where(tracks.starts[None], ruled_out(tracks.first), log_likelihoods)
        # XLA's CPU code for `max` and `exp` can lose a NaN, so none goes through them.
        top = highest(jnp.where(jnp.isnan(log_likelihoods), jnp.inf, log_likelihoods))
        evidence = jnp.where(jnp.isfinite(top)[None], bounded(log_likelihoods - top[None]), 0)
        return cls(
            bounded(initial), bounded(transitions), evidence, jnp.where(top < jnp.inf, top, jnp.nan), tracks
        )

    @property
    def varies(self) -> bool:
        return self.transitions.ndim == 3

    def moves(self, of_step: Float[Array, "k k tracks"] | None) -> Float[Array, "k k #tracks"]:
        """A step's own transitions, if it has any."""
        return self.transitions[:, :, None] if of_step is None else of_step

    def log_probs(self, normalisers: Float[Array, "slots"]) -> Float[Array, "slots"]:
        return ruled_out(normalisers) + self.offsets


class Smoothed(NamedTuple):
    normalisers: Float[Array, "slots"]
    """With the offsets, the log-density of each step given those before it."""
    marginals: Float[Array, "k slots"]
    transitions: Float[Array, "k k *slots"]
    """Weighted counts: in all, or if the transitions vary, at each step."""


def chain_counts(tracks: Tracks, resp: Float[Array, "k slots"]) -> tuple[Array, Array]:
    """The counts of first states and of transitions, if the steps have these independent distributions."""
    transitions = einsum("in,jn->ij", tracks.before(resp), resp * tracks.pair_weights[None])
    return inner(resp, tracks.first_weights[None], 1), transitions


def bounded(logs: Array) -> Array:
    return jnp.where(logs < IMPOSSIBLE, IMPOSSIBLE, logs)


def log_total(logs: Array) -> Array:
    top = highest(logs)
    return top + jnp.log(total(jnp.exp(logs - top[None])))


def normalised(logs: Array, reduction: Reduction = log_total) -> tuple[Array, Array]:
    """Logarithms less their reduction, and that. The highest goes first, or it would swallow the rest."""
    top = highest(logs)
    rest = reduction(logs - top[None])
    return bounded(logs - top[None] - rest[None]), top + rest
