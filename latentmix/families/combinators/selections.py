"""Which columns each family of a `Product` takes."""

import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from latentmix.data.frames.header import Header, Names
from latentmix.data.frames.reading import check_unique
from latentmix.data.input.arrays import is_integer, read
from latentmix.families.base import Emission
from latentmix.families.custom.adapter import CustomFamily, adapted
from latentmix.families.custom.family import Family
from latentmix.families.discrete.categorical import Categorical
from latentmix.families.gaussian.family import Gaussian
from latentmix.numerics.pytree import Record, resolved, static

Positions = tuple[int, ...]

_BINARY_CODES = (0, 1), (1, 2)
_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlist, _ABRIDGED.maxstring = 8, 40


class Part(Record):
    selection: Any = static()
    """Positions, or a slice's start, stop and step: a slice itself cannot be hashed."""
    is_slice: bool = static()
    family: Emission
    names: Names = static(default=None)
    """If the columns were given by name, these lie at `selection`."""
    is_placed: bool = resolved(is_static=True)
    """Whether a fit has found them. An array may then stand for the frame."""

    def positions(self, n_columns: int) -> Positions:
        if self.is_slice:
            return tuple(range(n_columns)[slice(*self.selection)])
        for position in self.selection:
            if not -n_columns <= position < n_columns:
                raise ValueError(
                    f"Product names column {position}, but there are only {n_columns}, counted from 0."
                )
        return tuple(position % n_columns for position in self.selection)

    def __iter__(self) -> Iterator[Any]:
        """It unpacks as the pair that it was given as."""
        yield slice(*self.selection) if self.is_slice else list(self.names or self.selection)
        yield self.family

    def __repr__(self) -> str:
        columns, family = self
        return f"({_ABRIDGED.repr(columns)}, {family})"


def checked_parts(pairs: Any) -> tuple[Part, ...]:
    """The argument `parts`, which may also be those of another `Product`."""
    if not isinstance(pairs, list | tuple) or not pairs or not all(map(_is_pair, pairs)):
        raise TypeError(f"parts must be pairs such as [([0, 1], lm.Gaussian()), ...], not {pairs!r:.60}.")
    parts: list[Part] = []
    names: list[Any] = []
    for pair in pairs:
        parts.append(pair if isinstance(pair, Part) else _part(pair[0], pair[1], len(names)))
        names.extend(parts[-1].names or ())
    if len({part.names is None for part in parts}) > 1:
        raise TypeError("Product has columns both by name and by position; give all of them one way.")
    check_unique(names, "Product")
    return tuple(parts)


def parts_by_type(x: Any, covariance: Any) -> list[tuple[list[Any], Emission]]:
    matrix, header = read(x)
    header = header or Header.of_numbers(range(matrix.shape[1]))
    are_named = all(isinstance(name, str) for name in header.names)
    continuous: list[Any] = []
    discrete: list[Any] = []
    for at, cells in enumerate(np.asarray(matrix).T):
        is_declared = header.categories[at] is not None or bool(header.declared_codes(at))
        is_binary = any(np.isin(cells[cells == cells], codes).all() for codes in _BINARY_CODES)
        (discrete if is_declared or is_binary else continuous).append(header.names[at] if are_named else at)
    parts = [(continuous, Gaussian(covariance)), (discrete, Categorical())]
    return [(columns, family) for columns, family in parts if columns]


def positions_of(parts: tuple[Part, ...], n_columns: int) -> list[Positions]:
    """Each part's columns. Together they must be every column, once."""
    positions = [part.positions(n_columns) for part in parts]
    uses = Counter(position for at in positions for position in at)
    for column in range(n_columns):
        if uses[column] != 1:
            raise ValueError(
                f"Product gives {uses[column]} families to column {column}; give it exactly one, or drop it."
            )
    if not all(positions):
        raise ValueError(f"a part of Product has none of the {n_columns} column(s); remove it.")
    return positions


def _is_pair(part: Any) -> bool:
    return isinstance(part, Part) or (
        isinstance(part, list | tuple) and len(part) == 2 and isinstance(adapted(part[1]), Family)
    )


def _part(columns: Any, family: Any, n_named: int) -> Part:
    """Named columns are taken in the order given, so these come after the `n_named` of earlier parts."""
    names: Names = None
    selection: tuple[Any, ...]
    if isinstance(columns, slice):
        selection = columns.start, columns.stop, columns.step
        is_valid = all(bound is None or is_integer(bound) for bound in selection) and columns.step != 0
    else:
        listed = [columns] if isinstance(columns, str) or not np.iterable(columns) else columns
        selection = tuple(listed.tolist() if hasattr(listed, "tolist") else listed)
        if any(isinstance(column, str | tuple) for column in selection):
            names = tuple(str(name) if isinstance(name, str) else name for name in selection)
            selection = tuple(range(n_named, n_named + len(names)))
        is_valid = bool(selection) and all(map(is_integer, selection))
    if not is_valid:
        raise TypeError(
            f"a part's columns must be names, or positions like [0, 1] or slice(2, 5), not {columns!r:.60}."
        )
    family = adapted(family)
    if family._column_names:
        raise TypeError("a Product inside another cannot name columns; move its parts to the outer one.")
    if isinstance(family, CustomFamily):
        # Its parameters need not show how many columns they are for.
        if isinstance(columns, slice):
            raise TypeError(f"the columns of {family} must be a list or a range, not a slice.")
        family = family._replace(_n_columns=len(selection))
    return Part(selection, isinstance(columns, slice), family, names)
