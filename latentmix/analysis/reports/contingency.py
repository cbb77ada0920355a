"""Compare a model of categorical columns with the table of their observed patterns."""

import math
from itertools import combinations
from typing import Any

import jax
import numpy as np

from latentmix.analysis.dataset import Dataset
from latentmix.analysis.table import Table
from latentmix.fitting.result.estimates import column_names
from latentmix.fitting.result.record import Fit
from latentmix.models.items.model import ItemResponse
from latentmix.models.mixture.model import Mixture

# The chi-squared distribution holds only if the average pattern is expected about this often.
_ROWS_PER_PATTERN = 5
_MOST_PAIRED_COLUMNS = 100


def n_patterns(fit: Fit, data: Dataset) -> float:
    """How many a row can have. Infinite unless the rows are independent, unlabelled and all categorical."""
    if data.lengths is not None or data.labels is not None:
        return math.inf
    if isinstance(fit.model, ItemResponse):
        return math.prod(float(size) for size in np.asarray(fit.model._given).sum(1))
    tables = _class_tables(fit)
    return math.inf if tables is None else fit.model.family._n_outcomes(fit._n_columns)  # type: ignore[attr-defined]


def pattern_indices(fit: Fit, data: Dataset) -> dict[str, Any]:
    """The likelihood-ratio statistic G² and Pearson's X², over the rows that have no missing cell."""
    from scipy.special import chdtrc, logsumexp

    is_whole = ~np.isnan(data.x).any(1) & (data.row_weights > 0)
    if math.isinf(cells := n_patterns(fit, data)) or not is_whole.any():
        return {}
    rows = np.ascontiguousarray(data.x[is_whole].astype(np.uint16))
    _, firsts, of_rows = np.unique(
        rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    weights = data.weights[is_whole].astype(float) * float(fit._weighting.scale)
    patterns, observed, n = rows[firsts], np.bincount(of_rows, weights), weights.sum()
    if (tables := _class_tables(fit)) is None:
        logs = np.asarray(fit.log_prob(patterns), float)
    else:
        # With covariates, a pattern's probability is the mean of those that the rows give it.
        priors = (
            fit.posterior(np.full(data.x.shape, np.nan, data.x.dtype), **data.options)
            if data.covariates is not None
            else None
        )
        shares = (
            np.asarray(fit.params.weights, float)
            if priors is None
            else weights @ np.asarray(priors, float)[is_whole] / n
        )
        with np.errstate(divide="ignore"):
            of_classes = sum(np.log(table[:, codes]) for table, codes in zip(tables, patterns.T, strict=True))
            logs = logsumexp(of_classes + np.log(shares)[:, None], axis=0)
    with np.errstate(over="ignore"):
        found: dict[str, Any] = {
            "g_squared": float(2 * observed @ (np.log(observed / n) - logs)),
            "chi_squared": float(observed**2 @ np.exp(-logs) / n - n),
        }
    if data.covariates is None and cells < 2**53:
        found["df"] = df = int(cells) - 1 - fit.n_parameters
        if df > 0 and n >= _ROWS_PER_PATTERN * cells:
            found["p_value"] = float(chdtrc(df, found["g_squared"]))
    return found


def bivariate_residuals(fit: Fit, data: Dataset) -> dict[str, Table]:
    """For each pair of columns, Pearson's X² of their two-way table over its degrees of freedom.

    One well above 3.84 marks a pair that is related within classes (Vermunt and Magidson, 2005).
    """
    tables = _class_tables(fit)
    if tables is None or not 1 < len(tables) <= _MOST_PAIRED_COLUMNS:
        return {}
    weights = data.row_weights * float(fit._weighting.scale)
    is_seen = ~np.isnan(data.x) & (data.row_weights > 0)[:, None]
    members = np.asarray(fit.posterior(data.x, **data.options), float) * weights[:, None]
    names, codes, rows = column_names(fit), np.nan_to_num(data.x).astype(int), []
    for a, b in combinations(range(len(tables)), 2):
        both = is_seen[:, a] & is_seen[:, b]
        expected = np.einsum("k,ki,kj->ij", members[both].sum(0), tables[a], tables[b])
        observed = np.bincount(
            codes[both, a] * expected.shape[1] + codes[both, b], weights[both], expected.size
        )
        observed = observed.reshape(expected.shape)
        used = np.ix_(observed.any(1), observed.any(0))
        if df := math.prod(max(size - 1, 0) for size in observed[used].shape):
            rows.append(
                (names[a], names[b], float(((observed - expected)[used] ** 2 / expected[used]).sum() / df))
            )
    columns = zip(*sorted(rows, key=lambda row: -row[2]), strict=True)
    return (
        {"bivariate_residuals": Table(zip(("first", "second", "residual"), map(list, columns), strict=True))}
        if rows
        else {}
    )


def _class_tables(fit: Fit) -> list[np.ndarray] | None:
    """For a latent class model, each column's (k, codes) probabilities."""
    if not isinstance(fit.model, Mixture):
        return None
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), fit.params)
    tables: dict[int, np.ndarray] = {}
    if math.isinf(fit.model.family._n_outcomes(fit._n_columns)) or not np.all(
        fit.model.family._kinds_of_components(fit.model.k) == 0
    ):
        return None
    for part in fit.model._parameters.profiles(params, fit._n_columns):
        if part.kind not in ("binary", "category") or not part.are_independent:
            return None
        probs = np.stack([1 - part.centres, part.centres], 2) if part.probs is None else part.probs
        tables.update(zip(part.at or range(fit._n_columns), probs.swapaxes(0, 1), strict=True))
    return [tables[column] for column in range(fit._n_columns)]
