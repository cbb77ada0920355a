"""How well each component survives resampling."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from latentmix.analysis import refitting
from latentmix.analysis.alignment import best_order
from latentmix.analysis.arguments import concrete_key
from latentmix.analysis.dataset import FEWEST_SEQUENCES, Dataset
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.fitting.result.record import Fit
from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.numerics.precision import in_own_precision


@in_own_precision
def stability(
    key: Array,
    fit: Fit,
    x: Any,
    *,
    n: int = 50,
    restarts: int = 8,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    covariates: Any = None,
    method: Method | None = None,
) -> Float[np.ndarray, "n k"]:
    """The Jaccard index of each component with its match, in `n` fits to resampled data (Hennig, 2007).

    It is the rows that both hold, over those that either does. A mean above about 0.85 marks a stable
    component, and one under 0.6 a doubtful one. A component with no rows gets NaN. Unlike those of
    `bootstrap`, the refits start afresh.

    Args:
        key: a JAX PRNG key.
        fit: a fit of `x`, with nothing fixed.
        x, weights, lengths, groups, covariates: as they were passed to `fit`. Sequences must be 20 or more.
        n: the number of refits.
        restarts, method: those of each refit.
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    data, key = Dataset.for_fit(fit, x, weights, lengths, covariates), concrete_key(key)
    fit._check_grouped_alike(lengths)
    supported(fit.model._components, "stability")
    n, restarts = checked_count(n, "n", 1, refitting.MOST_REPLICATES), refitting.checked_restarts(restarts)
    if fit._fixed:
        raise ValueError(
            "stability starts every parameter afresh, but the fit has fixed ones; use bootstrap."
        )
    if data.has_few_sequences:
        raise ValueError(
            f"resampling fewer than {FEWEST_SEQUENCES} sequences cannot measure stability; "
            "cut them into pieces with lengths=."
        )
    probe = refitting.Probe.of(fit, data, hard=True)
    padded = refitting.with_spare_rows(fit.model, data, restarts)
    variants = refitting.resampled(key, data, padded, n, refitting.batch_size(fit.model, padded, restarts, n))
    job = refitting.RefitInputs.of(fit.model, padded, method, restarts, probe=probe)
    overlaps = job.run(key, variants, n, "stability").overlaps
    unions = overlaps.sum(1, keepdims=True) + overlaps.sum(2, keepdims=True) - overlaps
    indices = overlaps / np.where(unions > 0, unions, 1)
    matched = np.stack([table[np.arange(len(table)), best_order(table)] for table in indices])
    return np.where(overlaps.sum(2) > 0, matched, np.nan)
