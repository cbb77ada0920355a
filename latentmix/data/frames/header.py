"""What a data frame says of its columns: their names, and the categories behind their codes."""

import enum
import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from latentmix.numerics.pytree import Record, static, unsaved

Names = tuple[Hashable, ...] | None
Categories = tuple[str | float, ...] | None
"""The value of each code, or None for a column of numbers."""
Unknown = Literal["error", "missing"]
"""What becomes of a category that a fit does not have."""
_TEXT_REMEDIES = {
    "covariates": "convert it to numbers if it holds those, and otherwise to one column of zeros and ones "
    "for each level but the first, as pandas.get_dummies(drop_first=True) does"
}
_UNKNOWN_CODES = {"error": None, "missing": np.nan}


class CellKind(enum.Enum):
    """What a model can read in a column beside numbers, with the remedy if it holds something else."""

    NUMBERS = "convert the column to numbers, drop it, or if it holds categories give it to lm.Categorical()"
    ORDERED = "convert the column to numbers, or to an ordered categorical with its categories in order"
    CATEGORIES = ""


class Header(Record):
    names: tuple[Hashable, ...] = static()
    categories: tuple[Categories, ...] = static()
    ordered: tuple[bool, ...] = static()
    """Whether the frame declared that the order of the categories has a meaning."""
    declared: tuple[frozenset[Any], ...] | None = unsaved()
    """For each column, the values that its type lists, whether or not a row has them. A fit keeps none."""

    @classmethod
    def of_numbers(cls, names: Sequence[Hashable]) -> Self:
        return cls(tuple(names), (None,) * len(names), (False,) * len(names))

    @property
    def has_categories(self) -> bool:
        return any(categories is not None for categories in self.categories)

    def declared_codes(self, column: int) -> tuple[int, ...]:
        values, categories = self._declared[column], self.categories[column]
        if categories is not None:
            return tuple(code for code, value in enumerate(categories) if value in values)
        return tuple(sorted(map(int, values)))

    @property
    def _declared(self) -> tuple[frozenset[Any], ...]:
        return self.declared or (frozenset(),) * len(self.names)

    def of_columns(self, positions: Sequence[int]) -> "Header":
        fields: tuple[Any, ...] = self.names, self.categories, self.ordered, self._declared
        names, categories, ordered, declared = (tuple(field[at] for at in positions) for field in fields)
        return Header(names, categories, ordered)._replace(declared=declared)

    def joined(self, other: "Header") -> "Header":
        """With the categories of more rows of the same columns."""
        if len(other.names) != len(self.names) or not (other.has_categories or other.declared):
            return self
        pairs = map(_joined, self.categories, self.ordered, other.categories, other.ordered)
        categories, ordered = zip(*pairs, strict=True)
        declared = tuple(map(frozenset.union, self._declared, other._declared))
        return self._replace(categories=categories, ordered=ordered, declared=declared)

    def taken(self, takes: Sequence[CellKind]) -> "Header":
        """Without the categories of those columns in which a model needs numbers."""
        kept = [
            kind is CellKind.CATEGORIES or (kind is CellKind.ORDERED and is_ordered)
            for kind, is_ordered in zip(takes, self.ordered, strict=True)
        ]
        categories = tuple(own if keep else None for own, keep in zip(self.categories, kept, strict=True))
        declared = tuple(
            frozenset() if own and not keep else values
            for own, keep, values in zip(self.categories, kept, self._declared, strict=True)
        )
        return self._replace(categories=categories, declared=self.declared and declared)


class Headers(NamedTuple):
    """Those of the frames that a model was fitted to."""

    x: Header | None = None
    covariates: Header | None = None
    classes: tuple[Any, ...] | None = None
    """The names of the known classes, if the labels had any."""


class NamedMatrix:
    """A data frame, or several end to end, as numbers and codes."""

    def __init__(self, matrix: np.ndarray, header: Header) -> None:
        self.matrix, self.header, self.columns = matrix, header, header.names

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.matrix, dtype, copy=copy)

    def select(self, names: list[Hashable]) -> "NamedMatrix":
        positions = [self.columns.index(name) for name in names]
        return NamedMatrix(self.matrix[:, positions], self.header.of_columns(positions))


def named(matrix: Any, header: Header | None) -> Any:
    return matrix if header is None or matrix is None else NamedMatrix(matrix, header)


def names_of(header: Header | None) -> Names:
    return None if header is None else header.names


def column_label(index: int, header: Header | None) -> str:
    """How a message refers to a column."""
    return f"column {index if header is None else header.names[index]!r}"


def lookalikes(categories: Categories) -> tuple[str, str] | None:
    """The first two categories that may be one, spelled in two ways."""
    spellings: dict[str, str] = {}
    for text in (value for value in categories or () if isinstance(value, str)):
        plain = unicodedata.normalize("NFKC", text).strip()
        # In a short symbol, such as an allele, the case has a meaning.
        plain = plain.casefold().removesuffix(".") if len(plain) > 2 else plain
        if (other := spellings.setdefault(plain, text)) != text:
            return other, text
    return None


def in_order(values: Any) -> tuple[Any, ...]:
    return tuple(sorted(values, key=lambda value: (isinstance(value, str), value)))


def recoded(
    matrix: Any,
    own: Header | None,
    wanted: Header | None,
    argument: str,
    takes: Sequence[CellKind] = (),
    unknown: Unknown = "error",
) -> Any:
    """A frame's matrix in the codes of another header, or in numbers alone. An array holds codes already."""
    if own is None:
        return matrix
    targets = (None,) * len(own.names) if wanted is None else wanted.categories
    # If the numbers of columns differ, the caller raises the error.
    if own.categories == targets or len(targets) != len(own.names):
        return matrix
    # Float32 holds every code, but not every number that a category may be.
    has_numbers = any(source and not target for source, target in zip(own.categories, targets, strict=True))
    result = np.array(matrix, np.promote_types(matrix.dtype, np.float64 if has_numbers else np.float32))
    for column, (source, target) in enumerate(zip(own.categories, targets, strict=True)):
        if source == target:
            continue
        cells = result[:, column]
        rows = np.flatnonzero(cells == cells)
        if source is None:
            distinct, codes = np.unique(cells[rows], return_inverse=True)
            values = distinct.tolist()
        else:
            codes, values = cells[rows].astype(np.intp), list(source)
        known, other = {value: code for code, value in enumerate(target or ())}, _UNKNOWN_CODES[unknown]
        new = [_as_number(value) if target is None else known.get(value, other) for value in values]
        if None in new and (is_refused := np.array([value is None for value in new])[codes]).any():
            # Prefer to report a value that does not parse as a number: it is why the column was read as text.
            is_text = is_refused & ~np.array(list(map(_reads_as_number, values)))[codes]
            first = (is_text if is_text.any() else is_refused).argmax()
            place = f"{values[codes[first]]!r:.60} at row {rows[first]}, {column_label(column, own)}"
            raise _refusal(argument, place, target, takes[column] if takes else None)
        cells[rows] = np.array(new, float)[codes]
    return result


def _refusal(argument: str, place: str, categories: Categories, takes: CellKind | None) -> Exception:
    finding = f"{argument} holds {place}"
    if categories is None:
        remedy = (
            _TEXT_REMEDIES.get(argument, "convert it to numbers or codes") if takes is None else takes.value
        )
        return TextError(f"{finding}, which is text and not a number; {remedy}.")
    listed = ", ".join([f"{value!r:.30}" for value in categories[:8]] + ["..."] * (len(categories) > 8))
    if argument in ("covariates", "labels"):
        return ValueError(f"{finding}, which is not among those fitted, {listed}; correct it, or fit again.")
    return ValueError(
        f"{finding}, which is not one of the categories {listed}; correct it, or make the cell missing, "
        'as unknown="missing" does in a fit\'s methods, and handle_unknown="ignore" in an estimator.'
    )


class TextError(TypeError, ValueError):
    """Text, or the like, among numbers: a column of the wrong type to some, and a bad value to others."""


def _as_number(value: Any) -> Any:
    return None if isinstance(value, str) else value


def _reads_as_number(value: Any) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True


def _joined(a: Categories, a_ordered: bool, b: Categories, b_ordered: bool) -> tuple[Categories, bool]:
    if not a or not b:
        return (a, a_ordered) if a else (b, b_ordered)
    for categories, is_ordered, other in (a, a_ordered, b), (b, b_ordered, a):
        if categories == other or (is_ordered and set(other) <= set(categories)):
            return categories, is_ordered
    return in_order({*a, *b}), False
