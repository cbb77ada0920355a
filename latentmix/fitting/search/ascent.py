"""Notice that the objective has fallen, as it cannot under a true M-step."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.fitting.loop import Run
from latentmix.numerics.batching import to_host

# Rounding can cause a fall of about this much per unit weight, plus this share of the objective.
_FALL_PER_WEIGHT, _FALL_SHARE = 1e-4, 1e-4


# Failed runs have infinite objectives, whose differences are never used.
@np.errstate(invalid="ignore")
def has_fallen(runs: Run, records: Any, total_weight: Float[Array, ""]) -> Bool[Array, ""]:
    """In the best run, or in most. `records` has each run's objective at its start and after each step."""
    before, after = records[:, :-1], records[:, 1:]
    is_taken = np.arange(after.shape[1], dtype=np.int32)[None] < runs.n_iter[:, None]
    margin = _FALL_PER_WEIGHT * to_host(total_weight) + _FALL_SHARE * abs(before)
    falls = (is_taken & (after < before - margin)).any(1)
    return falls[runs.report.objective.argmax()] | (2 * falls.sum() > len(falls))
