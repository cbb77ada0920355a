"""Mistakes in how the answers are coded, which the likelihood cannot show."""

from itertools import pairwise

import numpy as np
from jaxtyping import Bool

from latentmix.data.frames.header import column_label
from latentmix.data.input.observations import Inspection, Observations
from latentmix.numerics.batching import is_traced

MOST_CATEGORIES = 32
# One unused code may be an answer that nobody chose.
_UNUSED_CODES = 2
_MOST_ROWS = 2**14
# An item is reversed if it opposes the rest by this many standard errors. The limit is high because the signs
# were chosen from the same rows, which makes unrelated items look related.
_SIGNIFICANT = 4.0


def n_categories(data: Inspection) -> int:
    """One more than the highest answer. A code far beyond the others is refused, unless it is declared."""
    used = data.combined(_used_codes, np.logical_or)
    header, codes = data.given.header, np.flatnonzero(used.any(0))
    declared = [() if header is None else header.declared_codes(column) for column in data.columns]
    # Unordered categories that are just the answers given may have been inferred by astype("category").
    is_declared = np.array(
        [
            header is not None
            and bool(own)
            and (header.ordered[column] or set(own) != set(np.flatnonzero(seen)))
            for column, own, seen in zip(data.columns, declared, used, strict=True)
        ]
    )
    for below, code in pairwise(codes):
        columns = np.flatnonzero(used[:, code:].any(1) & ~is_declared)
        if code - below > _UNUSED_CODES and len(columns):
            answer = code + used[columns[0], code:].argmax()
            raise ValueError(
                f"x has the answer {answer} in {column_label(int(columns[0]), header)}, but no item has any "
                f'from {below + 1} to {code - 1}. If {answer} stands for "don\'t know" or no answer, replace '
                f"it with NaN; if it is on the scale, pass n_categories={codes[-1] + 1}."
            )
    possible = [code for own in declared for code in own if code < MOST_CATEGORIES]
    return max([1, *codes.tolist(), *possible]) + 1


def reversed_items(data: Inspection) -> Bool[np.ndarray, "d"]:
    """The items that clearly fall as most others rise, by the first principal axis of their correlations."""
    scores = data.combined(_covariances, np.add)
    scales = np.sqrt(np.where(np.diagonal(scores) > 0, np.diagonal(scores), 1))
    correlations = scores / np.outer(scales, scales) * (1 - np.eye(len(scores)))
    # Lacking others to tell by, the first item sets the direction.
    signs = np.sign(np.linalg.eigh(correlations)[1][:, -1]) * (np.diagonal(scores) > 0)
    signs = signs * (np.sign(signs.sum()) or signs[np.abs(signs).argmax()])
    products, squares = data.combined(lambda given: _with_the_rest(given, signs), np.add)
    return products < -_SIGNIFICANT * np.sqrt(squares)


def _used_codes(given: Observations) -> Bool[np.ndarray, "d categories"]:
    x = np.asarray(given.x)[slice(None) if is_traced(given.weights) else given.weights > 0]
    # Under traced weights, rows that may be absent have not been checked.
    codes = np.where((x >= 0) & (x < MOST_CATEGORIES), x, MOST_CATEGORIES).astype(np.uint8)
    return np.stack([np.bincount(column, minlength=MOST_CATEGORIES + 1)[:-1] > 0 for column in codes.T])


def _centred(given: Observations) -> tuple[np.ndarray, np.ndarray]:
    """A bounded number of rows less their means, with zeros in the gaps; and their weights."""
    rows = np.flatnonzero(given.weights > 0)
    rows = rows[:: len(rows) // _MOST_ROWS + 1]
    x, weights = np.asarray(given.x)[rows].astype(float), np.asarray(given.weights, float)[rows]
    counts = weights @ (x == x)
    means = weights @ np.nan_to_num(x) / np.where(counts > 0, counts, 1)
    centred = np.nan_to_num(x - means)
    return np.where(np.abs(centred) < 1e-9, 0, centred), weights


def _covariances(given: Observations) -> np.ndarray:
    x, weights = _centred(given)
    return (x.T * weights) @ x


def _with_the_rest(given: Observations, signs: np.ndarray) -> np.ndarray:
    """Each item's summed product with the signed total of the others, and the variance of that sum."""
    x, weights = _centred(given)
    products = x * ((x @ signs)[:, None] - x * signs)
    are_counts = (weights == np.round(weights)).all()
    return np.stack([weights @ products, (weights if are_counts else weights**2) @ products**2])
