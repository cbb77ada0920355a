"""Read `x` in chunks: by slices of an array on disk, from a source that can be replayed, or by shards."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from itertools import count, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from latentmix.data.distributed.shards import is_sharded, row_shards
from latentmix.data.frames.absent import without_absent_categories
from latentmix.data.frames.header import Header, Names, Unknown, named, names_of, recoded
from latentmix.data.frames.reading import check_is_eager, check_unique, column_names
from latentmix.data.frames.records import as_records
from latentmix.data.input.arrays import Taking, in_native_order, numeric_array, read, read_for, unmasked
from latentmix.data.input.sequences import end_to_end, with_columns
from latentmix.numerics.blocks import streamed_rows

# Arrays that have any of these are in memory already.
_RESIDENT = "__dlpack__", "to_numpy", "toarray", "columns"
_SLABS = 64

REPLAY_REMEDY = (
    "pass a list of chunks, or a function that opens them afresh, as in lambda: file.iter_batches()"
)


def is_on_disk(x: Any) -> bool:
    """Whether `x` is an array to be read by slices."""
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        return getattr(x, "filename", None) is not None
    is_array = hasattr(type(x), "__getitem__") and bool(getattr(x, "shape", ()))
    return is_array and not any(hasattr(x, name) for name in _RESIDENT)


def is_streamed(x: Any, is_sequential: bool) -> bool:
    check_is_eager(x, "x")
    if isinstance(x, list | tuple):
        is_chunks = len(x) > 0 and not is_sequential and len(getattr(x[0], "shape", ())) == 2
        return is_chunks or (len(x) > 0 and is_on_disk(x[0]) and (is_sequential or len(x[0].shape) == 2))
    is_whole = isinstance(x, Sequence | Mapping | Set) or any(
        hasattr(x, name) for name in ("shape", "__array__", "get_group", *_RESIDENT)
    )
    return is_on_disk(x) or (not is_whole and (isinstance(x, Iterable) or callable(x)))


def is_in_chunks(x: Any, is_sequential: bool) -> bool:
    """Whether `x` is streamed, and is not one array that could be loaded whole."""
    return is_streamed(x, is_sequential) and not (is_on_disk(x) or hasattr(x, "__array__"))


def is_one_off(x: Any) -> bool:
    """Whether `x` is an iterator of chunks. A PyTables array is an iterator too, but is read by slices."""
    return isinstance(x, Iterator) and not is_on_disk(x)


def replayable(x: Any) -> Any:
    if is_one_off(x):
        raise ValueError(
            f"x is an iterator, so chunk 0 cannot be replayed for a second pass; {REPLAY_REMEDY}."
        )
    return x


class Chunk(NamedTuple):
    number: int
    places: list[slice]
    """Its rows among all."""
    x: Any
    header: Header | None
    lengths: Any = None
    """Of the sequences that the source starts here."""


class Source:
    """Chunks with the same columns as the first. Errors name the chunk, unless it is all there is.

    Frames are brought to the columns and codes of `header`, or else of `prepare`.
    """

    def __init__(
        self,
        x: Any,
        is_sequential: bool,
        header: Header | None = None,
        *,
        is_streamed: bool = True,
        unknown: Unknown = "error",
    ) -> None:
        self._unknown = unknown
        self._x, self.is_sequential, self.is_streamed = x, is_sequential, is_streamed
        self._header, self._names, self._n_columns, self._is_whole = header, names_of(header), 0, False
        self._takes: Taking | None = None
        self._is_gathering, self._has_own_codes = False, header is None
        self._is_present: Callable[[slice], np.ndarray] | None = None

    @classmethod
    def of_whole(
        cls, matrix: Any, is_sequential: bool, own: Header | None, header: Header | None
    ) -> "Source":
        source = cls([named(matrix, own)], is_sequential, own and header, is_streamed=False)
        source._header, source._is_whole = source._header or own, True
        return source

    def prepare(self, names: Names, takes: Taking, takes_categories: bool) -> None:
        """For a fit. Codes must be settled before its first pass, so it may take one more to gather them."""
        self._names, self._takes = names or self._names, takes
        if takes_categories and self.is_streamed and self._has_own_codes and not is_on_disk(self._x):
            self._gather()

    def leave_out_absent(self, is_present: Callable[[slice], np.ndarray]) -> None:
        """From now on, a category that only absent rows have is a missing cell."""
        self._is_present = is_present
        if self._has_own_codes and self._header is not None and self._header.has_categories:
            self._header = None
            self._gather()

    def _gather(self) -> None:
        self._is_gathering = True
        deque(self.chunks(), maxlen=0)
        self._is_gathering = False

    @property
    def has_had_rows(self) -> bool:
        return self._n_columns > 0

    @property
    def can_scatter(self) -> bool:
        return is_on_disk(self._x) and not self.is_sequential

    def lengths_of_whole(self) -> list[int] | None:
        """For chunks in memory that are one sequence together, unless each is a stack of them."""
        return [sum(map(len, self._x))] if self.is_sequential and self._x[0].ndim < 3 else None

    def chunks(self, scattered: bool = False) -> Iterator[Chunk]:
        """If `scattered`, each is of slabs from all over the file, so that a sorted one is mixed."""
        pieces, first = self._slabs() if scattered else self._pieces(), 0
        for number in count():
            with self.naming(number, first):
                with _read_errors():
                    if (piece := next(pieces, None)) is None:
                        return
                value, lengths = piece.x, None
                if self.is_sequential:
                    value, lengths = end_to_end(with_columns(value, self._names, "x"), None)
                matrix = self._matrix(value, first, piece.is_borrowed)
            if lengths is None and self.is_sequential:
                lengths = [len(matrix)] if piece.lengths is None else piece.lengths
            places = piece.places or [slice(first, first + len(matrix))]
            yield Chunk(number, places, matrix, self._header, lengths)
            first += len(matrix)

    @contextmanager
    def naming(self, number: int, first: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, OSError) as error:
            if self._is_whole:
                raise
            kind = next(kind for kind in (TypeError, ValueError, OSError) if isinstance(error, kind))
            raise kind(f"in chunk {number}, whose row 0 is row {first} of all: {error}") from error

    def _pieces(self) -> Iterator["_Piece"]:
        x = self._x
        x = x if is_on_disk(x) or isinstance(x, Iterable) else x()
        if hasattr(x, "fetchmany") and hasattr(x, "description"):
            yield from map(_Piece, _fetched(x, self.is_sequential))
            return
        for item in [x] if hasattr(x, "shape") else x:
            if not is_on_disk(item):
                yield _Piece(item, is_borrowed=self.is_streamed and not isinstance(x, list | tuple))
                continue
            step = streamed_rows(math.prod(item.shape[1:]))
            for first in range(0, max(item.shape[0], 1), step):
                yield _Piece(taken(item, [slice(first, first + step)]), () if first else item.shape[:1])

    def _slabs(self) -> Iterator["_Piece"]:
        x, rows = self._x, self._x.shape[0]
        n_chunks = -(-rows // streamed_rows(math.prod(x.shape[1:])))
        edges = (np.arange(n_chunks * _SLABS + 1) * rows // (n_chunks * _SLABS)).tolist()
        slabs = [slice(*ends) for ends in pairwise(edges)]
        for number in range(n_chunks):
            yield _Piece(taken(x, slabs[number::n_chunks]), places=slabs[number::n_chunks])

    def _matrix(self, value: Any, first: int, is_borrowed: bool) -> Any:
        if isinstance(value, tuple) and len(value) > 0 and np.ndim(value[0]) > 1:
            raise TypeError("x is a tuple of arrays; give the rows alone, and pass the others as arguments.")
        value = as_records(value, self._names)
        if is_borrowed and not self.is_sequential and column_names(value) is None and np.ndim(value) == 1:
            raise ValueError("x is 1-D, which may be a row or a column; yield chunks of (rows, columns).")
        if getattr(value, "shape", None) == (0, 0):
            return np.zeros((0, 1))
        matrix, own = (
            read(value, self._names) if self._takes is None else read_for(value, self._takes, self._names)
        )
        if not len(matrix):
            return matrix
        if matrix.shape[1] != (width := self._n_columns or matrix.shape[1]):
            raise ValueError(f"x has {matrix.shape[1]} column(s), but had {width}; make them agree.")
        if own is not None and own.has_categories and self._is_present is not None:
            present = self._is_present(slice(first, first + len(matrix)))
            # If there are too few weights, the reader raises the error.
            if len(present) == len(matrix):
                matrix, own = without_absent_categories(matrix, own, present)
        if own is not None and (self._is_gathering or (self._takes is not None and self._header is None)):
            self._header, self._names = (self._header or own).joined(own), self._names or own.names
        self._n_columns, matrix = width, recoded(matrix, own, self._header, "x", unknown=self._unknown)
        return np.array(matrix, copy=is_borrowed or None) if self.is_streamed else matrix


class _Piece(NamedTuple):
    x: Any
    lengths: Any = None
    """Of the sequences that start here, if not one that also ends here."""
    places: list[slice] | None = None
    is_borrowed: bool = False
    """From an iterator, which may write its next chunk into the same memory."""


def _fetched(cursor: Any, is_sequential: bool) -> Iterator[Any]:
    """The rows of a DB-API cursor, in chunks with their columns' names. A sequence is one chunk."""
    # Until they are converted, cells are Python objects, each about as large as eight floats.
    size = streamed_rows(8 * len(cursor.description or [None]))
    while rows := cursor.fetchall() if is_sequential else cursor.fetchmany(size):
        names = tuple(column[0] for column in cursor.description)
        check_unique(names, "x")
        yield named(numeric_array(np.array(list(map(tuple, rows)), object), "x"), Header.of_numbers(names))


def taken(array: Any, places: list[slice]) -> np.ndarray:
    pieces = [unmasked(np.asanyarray(array[place]), "x") for place in places]
    return in_native_order(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))


def sliceable(value: Any, argument: str) -> Any:
    """An argument with an entry for each of this process's rows, left on disk if it is there."""
    if value is None or is_on_disk(value):
        return value
    if is_sharded(value):
        return np.concatenate(jax.device_get(row_shards(value)))
    return np.asarray(numeric_array(value, argument))


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"x could not be read: {error!r}") from error
