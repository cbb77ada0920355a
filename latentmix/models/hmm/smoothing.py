"""Smoothing by the faster recursion that is right, and the log-likelihood with its gradient."""

import math
from typing import Any

import jax
from jaxtyping import Array, Float

from latentmix.data.layout.tracks import ScanCosts
from latentmix.models.hmm import logs, scaled
from latentmix.models.hmm.trellis import Smoothed, Trellis
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import power_of_two_below
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, inner

# With fewer pairs of states over all steps, a second recursion cannot repay compiling it.
_FEW_PAIRS = 2**13


def scan_costs(k: int, lanes: int, parallel: bool | None) -> ScanCosts:
    # The floats that one loop iteration should handle, and the cost per row of cutting sequences across
    # tracks, as a share of an iteration.
    # A GPU's figures are from `benchmarks.modelled`: k^3 operations for a row, and k^2 floats moved.
    floats, added = (2**10, k * k / 2**12) if on_cpu() else (2**20, k * k * (k + 180) / 2**30)
    cutting = lanes * added if parallel is None else 0 if parallel else math.inf
    # On a GPU, this balances the loop's iterations against the products of the tracks' transfer matrices.
    per_root = None if on_cpu() else 2**9 / (k * lanes**0.5)
    return ScanCosts(max(power_of_two_below(floats // (k * lanes)), 64), cutting, per_root)


@jax.custom_jvp
def smooth(trellis: Trellis) -> Smoothed:
    if trellis.evidence.size * len(trellis.initial) <= _FEW_PAIRS:
        return logs.smooth(trellis)
    smoothed, is_doubtful = scaled.smooth(trellis)
    return jax.lax.cond(any_lane(is_doubtful), lambda: logs.smooth(trellis), lambda: smoothed)


@smooth.defjvp
def _smooth_tangents(primals: tuple[Trellis], tangents: tuple[Trellis]) -> tuple[Smoothed, Smoothed]:
    return smooth(*primals), jax.jvp(logs.smooth, primals, tangents)[1]


def first_counts(trellis: Trellis, marginals: Array) -> Float[Array, "k"]:
    """The weight of the sequences that start in each state."""
    return einsum("kn,n->k", marginals, trellis.tracks.first_weights)


@jax.custom_jvp
def log_likelihood(trellis: Trellis, smoothed: Smoothed) -> Float[Array, ""]:
    """The weighted total. Its gradient is the posterior, so no recursion is differentiated for it."""
    return inner(trellis.tracks.weights, trellis.log_probs(smoothed.normalisers), 0)


@log_likelihood.defjvp
def _log_likelihood_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (trellis, smoothed), (moved, _) = primals, tangents
    tangent = (
        (first_counts(trellis, smoothed.marginals) * moved.initial).sum()
        + (smoothed.transitions * moved.transitions).sum()
        + (smoothed.marginals * trellis.tracks.weights[None] * moved.evidence).sum()
        + (trellis.log_probs(smoothed.normalisers) * moved.tracks.weights).sum()
    )
    return log_likelihood(trellis, smoothed), tangent
