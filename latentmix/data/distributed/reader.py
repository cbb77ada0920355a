"""Checked chunks of `x` and of the arguments that run beside it, pass after pass."""

import zlib
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from latentmix.data.distributed.processes import in_unison
from latentmix.data.distributed.shards import is_sharded
from latentmix.data.distributed.sources import REPLAY_REMEDY, Chunk, Source, is_on_disk, sliceable, taken
from latentmix.data.frames.header import Header
from latentmix.data.input.arrays import as_matrix, cast, cast_if_needed, working_dtype
from latentmix.data.input.cells import Rules
from latentmix.data.input.groups import Groups
from latentmix.data.input.labels import check_every_part, checked_labels, partition_codes
from latentmix.data.input.observations import DataSummary, Observations, checked_cells, without_empty_rows
from latentmix.data.input.sequences import Sequences, alongside, checked_lengths
from latentmix.data.input.weights import UNWEIGHTED, WeightSums, check_largest_weight, valid_weights

_STRIDE = 64


class RowArguments(NamedTuple):
    """Arguments with an entry for each row. For sequences, `weights` has one for each of those."""

    weights: Any
    labels: Any
    covariates: Any
    init_labels: Any

    def end_to_end(self, lengths: Any) -> "RowArguments":
        joined = (alongside(value, lengths, name) for name, value in list(self._asdict().items())[1:])
        return RowArguments(self.weights, *joined)


class RowNeeds(NamedTuple):
    """What a model asks of the arguments that run beside `x`."""

    k: int
    read_covariates: Callable[[Any], tuple[Any, Header | None]]
    covariates_at_gaps: bool


class _Tally(NamedTuple):
    data_summary: DataSummary
    row: Observations | None
    """The first that counts."""
    largest_weight: float
    parts: set[int]
    weight_sums: WeightSums

    def joined(self, other: "_Tally") -> "_Tally":
        largest, parts = max(self.largest_weight, other.largest_weight), self.parts | other.parts
        data_summary = self.data_summary.joined(other.data_summary)
        sums = self.weight_sums.joined(other.weight_sums)
        return _Tally(data_summary, self.row or other.row, largest, parts, sums)


class _Print(NamedTuple):
    """Tells a chunk that has been checked from one that has not."""

    rows: int
    checksum: int
    """Which the order of the rows does not change."""
    order: int


class Reader:
    """This process's rows. `summarise_cells` comes first, and later passes must find the same rows."""

    def __init__(
        self,
        source: Source,
        row_arguments: RowArguments,
        lengths: Any,
        needs: RowNeeds,
        mesh: Mesh | None,
        dtype: Any,
    ) -> None:
        self.source, self.mesh, self._k, self._needs = source, mesh, needs.k, needs
        self.lengths: Any = None
        self.sizes: list[int] = []
        self.weight_sums = UNWEIGHTED
        self.scale: Any = 1
        """What every weight is multiplied by."""
        self._dtype = dtype
        self._covariate_header: Header | None = None
        in_unison(mesh, lambda: self._take_arguments(row_arguments, lengths))

    def leave_out_absent_categories(self) -> None:
        weights = self._beside.weights

        def is_present(place: slice) -> np.ndarray:
            if self.lengths is None:
                return taken(weights, [place]) > 0
            return self._sequences(place, np.dtype(float)).weights > 0

        if weights is not None and len(weights.shape) == 1:
            in_unison(self.mesh, lambda: self.source.leave_out_absent(is_present))

    def summarise_cells(self, rules: Rules) -> tuple[Observations, DataSummary]:
        """Check every chunk in every process. Give one row that counts, and the summary of all."""
        self._rules, self._prints, self._checked = rules, list[_Print](), set[_Print]()
        tallies = [tally for tally in in_unison(self.mesh, self._tally) if tally is not None]
        if not tallies:
            raise ValueError(_ended(0) if self.source.has_had_rows else "x has no rows; pass at least one.")
        _check_alike([tally.row for tally in tallies if tally.row is not None])
        data_summary, row, largest_weight, parts, self.weight_sums = reduce(_Tally.joined, tallies)
        check_largest_weight(largest_weight, "row" if self.lengths is None else "sequence")
        if row is None:
            raise ValueError("x has no observed value in column 0, nor in any other; pass some.")
        data_summary.check(row)
        if row.partition is not None:
            check_every_part(sorted(parts), self._k)
        self._has_empty_rows = data_summary.n_present < data_summary.n_rows
        return row, data_summary

    def longest(self) -> int:
        """The most steps that a sequence has, in any process."""
        own = 1 if self.lengths is None else int(self.lengths.max(initial=1))
        return max(in_unison(self.mesh, lambda: own))

    def combined(self, function: Callable[[Observations], Any], combine: Callable[[Any, Any], Any]) -> Any:
        def own() -> list[Any]:
            found: list[Any] = []
            for chunk, given in self._replayed(False):
                with self._naming(chunk):
                    found = [reduce(combine, [*found, function(given)])]
            return found

        return reduce(combine, [part for found in in_unison(self.mesh, own) for part in found])

    def replay(self, scattered: bool = False) -> Iterator[Observations]:
        return (given for _, given in self._replayed(scattered and self.source.can_scatter))

    def _take_arguments(self, row_arguments: RowArguments, lengths: Any) -> None:
        if isinstance(lengths, Groups):
            lengths.check_in_order()
            lengths = lengths.lengths
        if self.source.is_sequential:
            chunks = [(len(chunk.x), chunk.lengths) for chunk in self.source.chunks()]
            rows = sum(size for size, _ in chunks)
            if lengths is None:
                lengths = [length for size, started in chunks if size for length in started]
            self.lengths = (
                checked_lengths(sliceable(lengths, "lengths"), rows) if rows else np.zeros(0, np.int32)
            )
            self._ends = np.cumsum(self.lengths, dtype=np.int64)
            weights = sliceable(row_arguments.weights, "weights")
            if weights is not None:
                weights = valid_weights(weights, len(self.lengths), "sequence")
            row_arguments = row_arguments._replace(weights=weights).end_to_end(self.lengths)
        if not (is_on_disk(row_arguments.covariates) or is_sharded(row_arguments.covariates)):
            covariates, self._covariate_header = self._needs.read_covariates(row_arguments.covariates)
            row_arguments = row_arguments._replace(covariates=covariates)
        self._beside = RowArguments(
            *(sliceable(value, name) for name, value in row_arguments._asdict().items())
        )

    def _tally(self) -> _Tally | None:
        total, self.sizes = None, []
        for chunk in self._filled(False):
            with self._naming(chunk):
                raw = self._observations(chunk)
                given, data_summary = checked_cells(raw, self._rules)
            self._prints.append(self._print(raw))
            self.sizes.append(len(chunk.x))
            present = given.weights > 0
            parts = set() if given.partition is None else set(np.unique(given.partition[present]).tolist())
            is_first = present.any() and (total is None or total.row is None)
            row = rows_of(given, present.argmax(), present.argmax() + 1, np.array) if is_first else None
            sums = self._weight_sums(chunk, present)
            tally = _Tally(data_summary, row, float(raw.weights.max()), parts, sums)
            total = tally if total is None else total.joined(tally)
        self._checked.update(self._prints)
        if self.lengths is not None and self.lengths.sum() != sum(self.sizes):
            raise ValueError(_ended(len(self.sizes)))
        for name, value in self._per_row().items():
            if value.shape[:1] != (sum(self.sizes),):
                raise ValueError(
                    f"{name} has shape {value.shape}, but x has {sum(self.sizes)} row(s); make them agree."
                )
        return total

    def _weight_sums(self, chunk: Chunk, present: np.ndarray) -> WeightSums:
        """A sequence counts in the chunk where it ends."""
        weights, place = self._beside.weights, chunk.places[0]
        if weights is None:
            return UNWEIGHTED
        if self.lengths is None:
            return WeightSums.of(valid_weights(taken(weights, chunk.places), len(present), "row"), present)
        return WeightSums.of(weights[slice(*np.searchsorted(self._ends, [place.start, place.stop], "right"))])

    def _replayed(self, scattered: bool) -> Iterator[tuple[Chunk, Observations]]:
        """The chunks may come in another order, unless something runs beside them."""
        is_ordered = not scattered and (bool(self._per_row()) or self.lengths is not None)
        expected, n_rows, changed, index = sum(self.sizes), 0, None, -1
        balance = sum(known.checksum for known in self._prints)
        for index, chunk in enumerate(self._filled(scattered)):
            with self._naming(chunk):
                if (n_rows := n_rows + len(chunk.x)) > expected:
                    raise ValueError(f"x goes on past the {expected} row(s) of the first pass; {_SAME_ROWS}")
                given = self._observations(chunk)
                if (found := self._print(given)) not in self._checked:
                    checked_cells(given, self._rules)
                    self._checked.add(found)
                if [found] != self._prints[index : index + 1]:
                    changed = changed or chunk._replace(x=None)
                    if is_ordered:
                        raise ValueError(f"x differs from the first pass; {_SAME_ROWS}")
            balance -= found.checksum
            if self._has_empty_rows:
                given = without_empty_rows(given, np.asarray((given.x != given.x).all(1)))
            yield chunk, given
        if n_rows < expected:
            raise ValueError(_ended(index + 1))
        if balance % 2**32 and changed is not None:
            with self._naming(changed):
                raise ValueError(f"x differs from the first pass, in this chunk or a later one; {_SAME_ROWS}")

    def _print(self, given: Observations) -> _Print:
        if not self.source.is_streamed:
            return _Print(len(given.x), 0, 0)
        matrices = (matrix for matrix in (given.x, given.covariates) if matrix is not None)
        sums = np.hstack([_bit_sums(cast_if_needed(matrix, given.weights.dtype)) for matrix in matrices])
        by_column = sums.sum(0, dtype=np.uint32) * (2 * np.arange(sums.shape[1], dtype=np.uint32) + 1)
        return _Print(len(given.x), int(by_column.sum(dtype=np.uint32)), zlib.crc32(sums.tobytes()))

    def _filled(self, scattered: bool) -> Iterator[Chunk]:
        return (chunk for chunk in self.source.chunks(scattered) if len(chunk.x))

    def _naming(self, chunk: Chunk) -> Any:
        return self.source.naming(chunk.number, chunk.places[0].start)

    def _per_row(self) -> dict[str, Any]:
        row_arguments = self._beside if self.lengths is None else self._beside._replace(weights=None)
        return {name: value for name, value in row_arguments._asdict().items() if value is not None}

    def _observations(self, chunk: Chunk) -> Observations:
        rows, dtype = len(chunk.x), self._dtype or working_dtype(chunk.x)
        self._dtype = dtype
        own = {name: taken(value, chunk.places) for name, value in self._per_row().items()}
        for name, value in own.items():
            if len(value) < rows:
                raise ValueError(
                    f"{name} has ended before the last row of x; "
                    "pass one array with an entry for every row of every chunk."
                )
        sequences, weights = None, np.ones(rows, dtype)
        if self.lengths is not None:
            sequences = self._sequences(chunk.places[0], dtype)
            weights = sequences.weights
        elif "weights" in own:
            weights = cast(valid_weights(own["weights"], rows, "row"), dtype) * self.scale
        labels, covariates, partition = own.get("labels"), own.get("covariates"), own.get("init_labels")
        return Observations(
            chunk.x,
            weights,
            chunk.header,
            None if covariates is None else as_matrix(covariates, "covariates"),
            self._covariate_header,
            None if labels is None else checked_labels(labels, weights, self._k),
            sequences,
            None if partition is None else partition_codes(partition, weights, self._k),
            self._needs.covariates_at_gaps,
        )

    def _sequences(self, place: slice, dtype: np.dtype) -> Sequences:
        """Those that meet these rows, cut to them."""
        first, last = np.searchsorted(self._ends, [place.start, place.stop - 1], "right")
        lengths = np.diff(np.minimum(self._ends[first : last + 1], place.stop), prepend=place.start)
        if lengths.sum() < place.stop - place.start:
            raise ValueError(f"x goes on past the {self._ends[-1]} row(s) of the first pass; {_SAME_ROWS}")
        weights = (
            np.ones(len(lengths)) if self._beside.weights is None else self._beside.weights[first : last + 1]
        )
        return Sequences(lengths, np.repeat(cast(weights, dtype) * self.scale, lengths))


_SAME_ROWS = (
    "each pass must give the same rows, and in the same order if another argument has a value for each row."
)


def rows_of(given: Observations, first: Any, end: Any, convert: Callable[[Any], Any]) -> Observations:
    """Some of the rows. Their sequences' lengths are left to the caller."""
    return over_arrays(lambda array: convert(array[first:end]), given)


def over_arrays(function: Callable[..., Any], *given: Observations) -> Observations:
    """`function` of each array that has an entry for each row."""
    first = given[0]
    arrays = {
        name: function(*(getattr(one, name) for one in given))
        for name in ("x", "weights", "covariates", "labels", "partition")
        if getattr(first, name) is not None
    }
    weights = [one.sequences.weights for one in given if one.sequences]
    return first._replace(**arrays, sequences=Sequences(None, function(*weights)) if weights else None)


def _bit_sums(matrix: np.ndarray) -> np.ndarray:
    """Of each column, in rows that are a fixed stride apart. This is several times faster than a hash."""
    bits = np.ascontiguousarray(matrix).view(np.uint32)
    whole = len(bits) // _STRIDE * _STRIDE
    sums = bits[:whole].reshape(-1, _STRIDE, bits.shape[1]).sum(0, dtype=np.uint32)
    sums[: len(bits) - whole] += bits[whole:]
    return sums


def _ended(number: int) -> str:
    return (
        f"x ended at chunk {number}, short of the rows of its first pass, so it cannot be replayed; "
        f"{REPLAY_REMEDY}."
    )


def _check_alike(rows: list[Observations]) -> None:
    def described(row: Observations) -> str:
        others = [name for name in ("covariates", "labels", "partition") if getattr(row, name) is not None]
        header = row.header
        columns: Any = row.x.shape[1] if header is None else list(header.names)
        if header is not None and header.has_categories:
            columns = dict(zip(header.names, header.categories, strict=True))
        if row.covariate_header is not None and row.covariate_header.has_categories:
            columns = columns, row.covariate_header.categories
        return f"{columns} columns of {row.weights.dtype}" + "".join(
            f", {name} {getattr(row, name).shape[1:] or ''}".rstrip() for name in others
        )

    if len(kinds := sorted({described(row) for row in rows})) > 1:
        raise ValueError(f"one process has {kinds[0]}, and another {kinds[1]}; make them agree.")
