"""What can be asked of a Gaussian chain and its evidence, in the order of the user's rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.models.base.continuous import Normal
from latentmix.models.base.overflow import or_undefined
from latentmix.models.gaussian_chain import diffuse, kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.gaussian_chain.kalman import Filtered
from latentmix.models.gaussian_chain.roots import Matrices, Rooted, squared
from latentmix.numerics.batching import is_traced
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum

# On a CPU, cutting a shorter sequence saves less time in a whole fit than it adds to compiling.
_FEWEST_CUT_STEPS, _FEWEST_CUT_ON_GPU = 2048, 256
_MOST_LOG_GROWTH = 8.0
# Matrices that vary are judged by this many of them.
_SAMPLED = 64
# With a larger state, one track's own matrices keep a CPU's vector units busy.
_LARGEST_CUT_STATE = 16


class StateMoments(NamedTuple):
    """Each step's state given its whole sequence.

    Attributes:
        mean: (rows, n).
        covariance: (rows, n, n).
        lag_one: (rows, n, n) the covariance of the state with the one a step before. A first step has zeros.
    """

    mean: Float[Array, "rows n"]
    covariance: Float[Array, "rows n n"]
    lag_one: Float[Array, "rows n n"]


def scan_costs(n: int, lanes: int, parallel: bool | None) -> ScanCosts:
    """For a state of n entries."""
    most_tracks = max((2**12 if on_cpu() else 2**20) // (lanes * n * n), 32)
    # Cutting adds about half to the arithmetic of a row. That is weighed against the turns that it saves.
    cutting = lanes * n**3 / 2**26 if not on_cpu() else 2**-3 if n <= _LARGEST_CUT_STATE else math.inf
    cutting = cutting if parallel is None else 0 if parallel else math.inf
    return ScanCosts(most_tracks, cutting, *((1, _FEWEST_CUT_STEPS) if on_cpu() else (4, _FEWEST_CUT_ON_GPU)))


def grows_too_fast_to_cut(matrix: Any, steps: int) -> Any:
    """Whether these transition matrices, (n, n) or (rows, n, n), grow the state by many digits.

    The scan filters from a known state. Where little noise enters, no evidence then holds such growth back.
    """
    xp: Any = jnp if is_traced(matrix) else np
    matrices = jax.lax.stop_gradient(matrix) if is_traced(matrix) else np.asarray(matrix, float)
    powers: Any = matrices.reshape(-1, *matrix.shape[-2:])
    powers, log_size, doublings = powers[:: -(-len(powers) // _SAMPLED)], 0, int(math.log2(steps))
    # The growth from one power to its square leaves out the polynomial growth of a trend.
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(doublings + 1):
            powers = (einsum if xp is jnp else np.einsum)("mab,mbc->mac", powers, powers)
            sizes = xp.maximum(xp.abs(powers).max((1, 2)), xp.finfo(powers.dtype).tiny)
            growth = log_size + xp.log(sizes)
            powers, log_size = powers / sizes[:, None, None], log_size + growth
        return xp.where(growth > 0, growth, 0).mean() * (steps / 2**doublings) > _MOST_LOG_GROWTH


def log_prob(chain: Chain, timeline: Timeline) -> Float[Array, "sequences"]:
    return timeline.totals(kalman.forward(chain).links.log_prob.ravel())


def filtered(chain: Chain, timeline: Timeline) -> Normal:
    found = kalman.forward(chain)
    states = jax.tree.map(Tracks.flat, found.links.filtered)
    return per_row(timeline, found, Normal(states.mean, covariances(states)))


def moments(chain: Chain, timeline: Timeline) -> StateMoments:
    found = kalman.forward(chain)
    smoothed = kalman.smooth(chain, found)
    covariance = _with_infinities(squared(smoothed.state.root), is_undetermined(found))
    return per_row(timeline, found, StateMoments(smoothed.state.mean, covariance, smoothed.lag_one))


def posterior(chain: Chain, timeline: Timeline) -> Normal:
    return Normal(*moments(chain, timeline)[:2])


def predict(chain: Chain, timeline: Timeline) -> Float[Array, "rows n"]:
    found = kalman.forward(chain)
    means = kalman.smooth(chain, found).state.mean
    return per_row(timeline, found, jnp.where(is_undetermined(found), jnp.nan, means))


def sample_posterior(chain: Chain, timeline: Timeline, key: Array, n: int) -> Float[Array, "n rows state"]:
    found = kalman.forward(chain)
    return per_row(timeline, found, draws(chain, found, jax.random.split(key, n))).swapaxes(0, 1)


def draws(chain: Chain, found: Filtered, keys: Array) -> Float[Array, "draws n slots"]:
    floats_per_draw = 4 * (found.links.rest if chain.is_cut else found.links.filtered.mean).size
    paths = jax.vmap(Tracks.flat)(map_blocks(jax.vmap(partial(kalman.draw, chain)), keys, floats_per_draw))
    return jnp.where(is_undetermined(found)[None], jnp.nan, paths)


def is_undetermined(found: Filtered) -> Bool[Array, "n #slots"]:
    """Which entries of a diffuse state their whole sequence leaves with an infinite variance."""
    directions = kalman.undetermined(found)
    return jnp.zeros((found.links.back.shape[1], 1), bool) if directions is None else directions != 0


def covariances(states: Rooted) -> Matrices:
    if states.diffuse is None:
        return squared(states.root)
    return _with_infinities(squared(states.root), diffuse.sizes(states.root, states.diffuse) > 0)


def last_states(timeline: Timeline, found: Filtered) -> Rooted:
    """The filtered state at the end of each sequence, with the sequences on the last axis."""
    return jax.tree.map(lambda grid: Tracks.flat(grid)[..., timeline.last_slots], found.links.filtered)


def per_row(timeline: Timeline, found: Filtered, per_slot: Any) -> Any:
    is_defined = timeline.is_defined(found.links.log_prob.ravel())
    return or_undefined(is_defined[timeline.sequences], jax.tree.map(timeline.per_row, per_slot))


def _with_infinities(covariance: Matrices, is_infinite: Array) -> Matrices:
    """An entry that is not determined has an infinite variance, and is given no covariance with others."""
    on_diagonal = jnp.eye(len(covariance), dtype=bool)[:, :, None]
    replacement = jnp.where(on_diagonal, jnp.inf, 0).astype(covariance.dtype)
    return jnp.where(is_infinite[None] | is_infinite[:, None], replacement, covariance)
