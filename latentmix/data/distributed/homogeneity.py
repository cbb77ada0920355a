"""Test whether the parts of a stream are alike, as they are not if its rows are sorted or drift."""

import numpy as np

from latentmix.data.layout.rows import Rows

_MOST_COLUMNS, _PROJECTIONS = 256, 16
# A false alarm only costs time, and a miss leaves a difference too small to see in thousands of rows.
_FALSE_ALARMS = 1e-3


def are_alike(sample: Rows, n_parts: int) -> bool:
    """From equally many rows of each part, in order, by an analysis of variance of their features' ranks."""
    # Importing it would add half a second to every program's start.
    from scipy import stats

    is_drawn = np.asarray(sample.weights) > 0
    parts = np.repeat(np.arange(n_parts), len(is_drawn) // n_parts)[is_drawn]
    firsts = np.flatnonzero(np.diff(parts, prepend=-1))
    if len(firsts) < 2:
        return True
    x = np.asarray(sample.x)[:: -(-len(sample.x) // _MOST_COLUMNS)]
    columns = np.vstack([leaf for leaf in (x, sample.covariates, sample.labels) if leaf is not None])
    features = _standard_ranks(_features(columns[:, is_drawn].astype(float)))
    between = (np.add.reduceat(features, firsts, axis=1) ** 2 / np.diff([*firsts, len(parts)])).sum(1)
    return bool(between.max() <= stats.chi2.isf(_FALSE_ALARMS / len(features), len(firsts) - 1))


def _features(columns: np.ndarray) -> np.ndarray:
    """Parts may differ in their locations, spreads, correlations or gaps."""
    is_missing = np.isnan(columns)
    ranks = _standard_ranks(np.where(is_missing, np.inf, columns))
    projections = np.random.default_rng(0).normal(size=(_PROJECTIONS, len(ranks))) @ ranks
    return np.vstack([ranks, projections, np.abs(ranks), np.abs(projections)])


def _standard_ranks(values: np.ndarray) -> np.ndarray:
    from scipy import stats

    ranks = stats.rankdata(values, axis=1) - (values.shape[1] + 1) / 2
    return ranks / np.maximum(ranks.std(1, keepdims=True), 1e-9)
