"""How much of the data lies in gaps that are long enough to hide switches."""

from typing import Any

import numpy as np

from latentmix.data.input.observations import Inspection, Observations

MOST_SHARE_IN_LONG_GAPS = 0.15
# A gap is long if the regime that is soonest left would be left this many times in it.
_SWITCHES_IN_LONG_GAP = 0.5
_FEWEST_STEPS_IN_LONG_GAP = 5


def share_in_long_gaps(data: Inspection, transitions: Any) -> float:
    """Of the steps up to each sequence's last observed one."""
    leaving = 1 - np.diagonal(np.asarray(transitions, float)).min()

    def counts(given: Observations) -> np.ndarray:
        assert given.sequences is not None
        lengths, seen = np.asarray(given.sequences.lengths), np.flatnonzero(np.asarray(given.weights) > 0)
        first_steps = np.repeat(np.cumsum(lengths) - lengths, lengths)[seen]
        gaps = seen - np.maximum(np.append(0, seen[:-1] + 1), first_steps)
        is_long = (gaps >= _FEWEST_STEPS_IN_LONG_GAP) & (gaps * leaving >= _SWITCHES_IN_LONG_GAP)
        return np.array([gaps[is_long].sum(), (gaps + 1).sum()])

    in_long_gaps, steps = data.combined(counts, np.add)
    return float(in_long_gaps / steps)
