"""Groups of rows, which are given by an id in each row and may lie in any order."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from latentmix.data.frames.reading import category_of, check_aligned, is_column, listed_cells
from latentmix.data.input.arrays import numeric_array
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.pytree import listed


class Groups:
    """Numbered in the order of their first rows. Inside the library, this is passed in place of `lengths`."""

    def __init__(self, ids: list[Hashable], of_rows: np.ndarray) -> None:
        self.ids, self.of_rows = ids, of_rows.astype(np.int32)
        self.lengths = np.bincount(of_rows, minlength=len(ids)).astype(np.int32)
        self.is_in_order = bool((np.diff(of_rows) >= 0).all())
        self._order = np.argsort(of_rows, kind="stable")

    @classmethod
    def of(cls, groups: Any) -> "Groups":
        """From the argument `groups`."""
        cells = _cells(groups)
        if cells.dtype == object:
            numbers: dict[Hashable, int] = {}
            of_rows = np.array([numbers.setdefault(cell, len(numbers)) for cell in cells], int)
            ids = list(numbers)
        else:
            _, firsts, of_rows = np.unique(cells, return_index=True, return_inverse=True)
            ids, of_rows = cells[np.sort(firsts)].tolist(), np.argsort(np.argsort(firsts))[of_rows]
        for number in (number for number, own in enumerate(ids) if category_of(own) is None):
            raise ValueError(
                f"groups is missing at row {(of_rows == number).argmax()}; "
                "drop such rows, or give each an id of its own."
            )
        return cls(ids, of_rows)

    @classmethod
    def end_to_end(cls, lengths: Any) -> "Groups":
        return cls(list(range(len(lengths))), np.repeat(np.arange(len(lengths)), lengths))

    @property
    def first_rows(self) -> np.ndarray:
        return self._order[np.cumsum(self.lengths) - self.lengths]

    @property
    def places(self) -> np.ndarray:
        """Where each row lies after `together`."""
        return np.argsort(self._order)

    def together(self, per_row: Any) -> Any:
        """Arrays with each group's rows next to each other. Within a group they keep their order."""
        return per_row if self.is_in_order else jax.tree.map(lambda leaf: leaf[self._order], per_row)

    def check_rows(self, rows: int, argument: str = "x") -> None:
        if len(self.of_rows) != rows:
            raise ValueError(
                f"groups has {len(self.of_rows)} id(s), but {argument} has {rows} row(s); give one for each."
            )

    def check_in_order(self) -> None:
        if not self.is_in_order:
            row = int((np.diff(self.of_rows) < 0).argmax()) + 1
            raise ValueError(
                f"group {self.ids[self.of_rows[row]]!r:.60} comes back at row {row}, but rows that are "
                "streamed or sharded must have each group together; sort them by group."
            )

    def weights(self, weights: Any) -> Any:
        """One for each group, from one for each group, for each row, or for each id."""
        if isinstance(weights, Mapping) or self._is_indexed_by_id(weights):
            if absent := [own for own in self.ids if own not in weights]:
                raise ValueError(f"weights has none for the group {absent[0]!r:.60}; give one for each.")
            return [weights[own] for own in self.ids]
        weights = numeric_array(weights, "weights")
        if weights.shape != self.of_rows.shape:
            return weights
        weights = weights if is_traced(weights) else np.asarray(weights)
        own = weights[self.first_rows]
        differs = (own[self.of_rows] != weights) & (weights == weights)
        if is_traced(weights):
            return namespace(weights).where(differs.any(), np.nan, own)
        if differs.any():
            raise ValueError(
                f"weights differ within the group {self.ids[self.of_rows[differs.argmax()]]!r:.60}, "
                "which is one unit; give all its rows the same weight."
            )
        return own

    def _is_indexed_by_id(self, weights: Any) -> bool:
        is_short = is_column(weights) and hasattr(weights, "index") and len(weights) < len(self.of_rows)
        return is_short and set(self.ids) <= set(weights.index)


def lengths_or_groups(x: Any, lengths: Any, groups: Any) -> Any:
    """Whichever of the two arguments was given."""
    if groups is None:
        return lengths
    if lengths is not None:
        raise ValueError("lengths and groups both say which rows belong together; pass only one.")
    if isinstance(groups, Groups):
        return groups
    check_aligned(x, groups=groups)
    return Groups.of(groups)


def with_unit_weights(x: Any, lengths: Any, groups: Any, weights: Any) -> tuple[Any, Any]:
    """`lengths_or_groups`, and the weights with one for each group."""
    lengths = lengths_or_groups(x, lengths, groups)
    if groups is None or weights is None:
        return lengths, weights
    check_aligned(x, weights=weights)
    return lengths, lengths.weights(listed(weights))


def in_units(lengths: Any, per_row: Any) -> Any:
    """Arrays in the order in which their sequences or groups lie end to end."""
    return lengths.together(per_row) if isinstance(lengths, Groups) else per_row


def _cells(groups: Any) -> np.ndarray:
    if is_traced(groups if isinstance(groups, jax.Array) else ()):
        raise TypeError("groups set the shapes of a program, so they cannot be traced; close over them.")
    cells = listed_cells(groups) if is_column(groups) else listed(groups)
    cells = np.fromiter(cells, object, len(cells)) if isinstance(cells, list | tuple) else np.asarray(cells)
    if cells.ndim != 1 or (cells.dtype == object and not all(isinstance(c, Hashable) for c in cells[:1])):
        raise TypeError(f'groups must hold one id for each row, as frame["id"] does, not {groups!r:.60}.')
    return cells
