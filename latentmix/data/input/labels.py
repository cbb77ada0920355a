"""Checks on the two kinds of labels: known classes, and a partition to start from."""

from typing import Any

import numpy as np

from latentmix.data.input.arrays import per_row_array
from latentmix.numerics.batching import is_traced, namespace


def checked_labels(labels: Any, weights: Any, k: int) -> Any:
    """Known classes as integers, with -1 where unknown or missing. Rows of zero weight may hold anything."""
    labels = per_row_array(labels, "labels", len(weights))
    labels = namespace(labels).where(labels != labels, -1, labels.astype(np.float32))
    _check_range(labels, weights, -1, k, "labels", ", and -1 where the class is unknown")
    return _as_integers(labels, k)


def checked_partition(labels: Any, weights: Any, k: int) -> Any:
    """`init_labels` as integers. Rows of zero weight may hold anything."""
    labels = partition_codes(labels, weights, k)
    if not is_traced((labels, weights)):
        check_every_part(labels[weights > 0], k)
    return labels


def partition_codes(labels: Any, weights: Any, k: int) -> Any:
    labels = per_row_array(labels, "init_labels", len(weights))
    _check_range(labels, weights, 0, k, "init_labels")
    return _as_integers(labels.astype(np.float32), k)


def check_every_part(used: Any, k: int) -> None:
    if len(unused := np.setdiff1d(np.arange(k), used)):
        raise ValueError(f"init_labels gives component {unused[0]} no rows; use every label, or lower k.")


def _check_range(labels: Any, weights: Any, least: int, k: int, argument: str, more: str = "") -> None:
    if is_traced((labels, weights)):
        return
    bad = (weights > 0) & ~np.isin(labels, np.arange(least, k))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"{argument} has {float(labels[row]):g} at row {row}; use the integers 0 to {k - 1}{more}."
        )


def _as_integers(labels: Any, k: int) -> Any:
    """Anything but a label becomes k, which compiled code reports on a row that counts."""
    xp = namespace(labels)
    return xp.where((labels >= -1) & (labels < k) & (xp.floor(labels) == labels), labels, k).astype(np.int32)
