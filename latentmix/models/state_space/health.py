"""What goes wrong in a state-space model: noise that collapses, and a first state that is too certain."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.layout.rows import Rows
from latentmix.families.covariates import Covariates
from latentmix.families.health.collapse import COLLAPSED_SHARE
from latentmix.families.health.degeneracy import is_coarse
from latentmix.models.base.abilities import Words
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.gaussian_chain import kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.state_space.learning import noise_floors, ridge
from latentmix.models.state_space.observations import whitened
from latentmix.models.state_space.parameters import LinearGaussianSSMParams, System
from latentmix.numerics.probability import safe_counts

# In standard deviations.
_FAR = 5.0
_MOST_STEPS = 256
# The noise has collapsed if its share of a column's variance is under this, and the log-densities of the
# first steps peak this much higher than those of later ones.
_VANISHED_SHARE, _SPIKE_GAIN = 1e-5, 8.0
# Where the first state is not fitted, a floor on the noise matters only above this share of the variance.
_TELLING_SHARE = 1e-2

WORDS: Words = {
    "collapsed_columns": (
        "the noise of the observations has collapsed along {}",
        "A floor holds up the variance and inflates the log-likelihood. "
        "Use a smaller state, drop collinear columns, or give a known noise in init and fixed",
    )
}


def diagnose(
    system: System, columns: Columns, counts: Array, row_weight: Array, fits_first_state: bool
) -> Diagnostics:
    emission, gain = system.emission, jnp.zeros_like(row_weight)
    precisions, of_noise = (emission.whitener**2).sum(0), emission.noise_shares(system.recent_pushes)
    collapsed = ridge(emission, noise_floors(columns)) * precisions > COLLAPSED_SHARE
    variances = 1 / precisions
    if fits_first_state:
        gain = _spurious_gain(system)
        collapsed |= (gain > _SPIKE_GAIN) & (of_noise < _VANISHED_SHARE)
    else:
        collapsed &= of_noise > _TELLING_SHARE
        variances = variances / jnp.maximum(of_noise, _VANISHED_SHARE)
    collapsed, reach = collapsed & ~columns.constant, jnp.abs(columns.centre) + 2 * columns.spread
    imprecise = is_coarse(reach, variances) & ~columns.constant & (~collapsed | columns.merged)
    gain = jnp.where(collapsed.any(), row_weight * gain, 0)
    found = Diagnostics._without_components(counts, collapsed, columns.constant, imprecise)
    return found._replace(
        spurious_gain=gain / safe_counts(counts), collinear=collapsed.sum(keepdims=True) > 1
    )


def _spurious_gain(system: System) -> Float[Array, ""]:
    """How much higher the densities of the first steps peak than those of later ones.

    The likelihood has no bound: a certain first state can meet as many observations as it has entries,
    with no noise. The peaks follow from the covariances, so the filter runs with every mean at zero.
    """
    (d, n), dtype = system.emission.matrix.shape, system.centre.dtype
    evidence = whitened(system.emission, Rows.unweighted(jnp.zeros((d, 2 * n + 1), dtype)))
    first = system.first_state()._replace(mean=jnp.zeros((n, 1), dtype))
    transition = system.transition.as_transition(first.mean[:0])
    transition = transition._replace(push=transition.push._replace(mean=first.mean))
    chain = Chain(first, transition, evidence, jnp.ones(1, bool), jnp.arange(2 * n + 1) == 0, 1, False, None)
    peaks = kalman.forward(chain).links.log_prob[:, 0]
    return jnp.maximum(peaks[:n] - peaks[-1], 0).sum()


def far_columns(
    data: Inspection, params: LinearGaussianSSMParams, spreads: Float[Array, "d"], on: Covariates | None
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
        if on is not None and params.emission_inputs is not None:
            x = (
                x
                - on.coded(cast(Any, np.asarray(given.covariates).T)).T @ np.asarray(params.emission_inputs).T
            )
        rows, ends = np.cumsum(lengths) - lengths, np.cumsum(lengths)
        state, spread, totals = mean, covariance, np.zeros((2, x.shape[1]))
        for _ in range(_MOST_STEPS):
            is_seen = weights[rows] > 0
            variances = np.einsum("dn,nm,dm->d", emission, spread, emission) + noise
            squares = (x[rows[is_seen]] - offset - emission @ state) ** 2 / variances
            totals += weights[rows[is_seen]] @ np.stack([np.nan_to_num(squares), squares == squares])
            waits = ~is_seen & (rows + 1 < ends)
            if not waits.any() or params.transition_inputs is not None:
                break
            rows, ends = rows[waits] + 1, ends[waits]
            state, spread = transition @ state, transition @ spread @ transition.T + pushes
        return totals

    with np.errstate(all="ignore"):
        squares, counts = data.combined(sums, np.add)
    return squares > _FAR**2 * counts
