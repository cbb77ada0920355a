"""What goes wrong in the first steps of a sequence, under a first state that is too certain."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Rows
from latentmix.models.state_space import kalman
from latentmix.models.state_space.observations import whiten
from latentmix.models.state_space.parameters import LinearGaussianSSMParams, System

# In standard deviations.
_FAR = 5.0
_MOST_STEPS = 256


def spurious_gain(system: System) -> Float[Array, ""]:
    """How much higher the densities of the first steps peak than those of later ones.

    The likelihood has no bound: a certain first state can meet as many observations as it has entries,
    with no noise. The peaks follow from the covariances, so the filter runs on observations of zero.
    """
    n, zeros = len(system.centre), jnp.zeros_like(system.emission_offset)
    system = system._replace(initial_mean=0 * system.initial_mean, emission_offset=zeros)
    seen, yes = whiten(system, Rows.unweighted(zeros[:, None])), jnp.ones(1, bool)

    def step(before: kalman.Rooted, number: Array) -> tuple[kalman.Rooted, Array]:
        link = kalman.advance(system, before, yes & (number == 0), yes, seen)
        return link.filtered, link.log_prob[0]

    first = kalman.Rooted(system.initial_mean[:, None], system.initial_root[:, :, None])
    peaks = jax.lax.scan(step, first, jnp.arange(2 * n + 1))[1]
    return jnp.maximum(peaks[:n] - peaks[-1], 0).sum()


def far_columns(
    data: Inspection, params: LinearGaussianSSMParams, spreads: Float[Array, "d"]
) -> Bool[np.ndarray, "d"]:
    """The columns in which the sequences' first observed cells are far from what the model expects.

    A fit explains such a jump by more noise, so the noise counts only up to the column's robust spread.
    """
    mean, covariance, transition, pushes, emission, noise = (np.asarray(leaf, float) for leaf in params[:6])
    offset = 0 if params.emission_offset is None else np.asarray(params.emission_offset, float)
    noise = np.minimum(np.diagonal(noise), np.asarray(spreads, float) ** 2)

    def sums(given: Observations) -> np.ndarray:
        assert given.sequences is not None
        x, weights, lengths = map(np.asarray, (given.x, given.weights, given.sequences.lengths))
        rows, ends = np.cumsum(lengths) - lengths, np.cumsum(lengths)
        state, spread, totals = mean, covariance, np.zeros((2, x.shape[1]))
        for _ in range(_MOST_STEPS):
            is_seen = weights[rows] > 0
            variances = np.einsum("dn,nm,dm->d", emission, spread, emission) + noise
            squares = (x[rows[is_seen]] - offset - emission @ state) ** 2 / variances
            totals += weights[rows[is_seen]] @ np.stack([np.nan_to_num(squares), squares == squares])
            waits = ~is_seen & (rows + 1 < ends)
            if not waits.any():
                break
            rows, ends = rows[waits] + 1, ends[waits]
            state, spread = transition @ state, transition @ spread @ transition.T + pushes
        return totals

    with np.errstate(all="ignore"):
        squares, counts = data.combined(sums, np.add)
    return squares > _FAR**2 * counts
