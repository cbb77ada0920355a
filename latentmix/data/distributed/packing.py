"""Pack checked chunks into parts of one shape, so that one program serves them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from latentmix.data.distributed.feed import Feed
from latentmix.data.distributed.homogeneity import are_alike
from latentmix.data.distributed.parts import Parts
from latentmix.data.distributed.processes import in_unison
from latentmix.data.distributed.reader import Reader, over_arrays, rows_of
from latentmix.data.input.arrays import cast_if_needed
from latentmix.data.input.observations import DataSummary, Observations
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import arrange, pad_rows
from latentmix.data.layout.tracks import Grid, ScanCosts, common_grid
from latentmix.data.layout.transposing import laid_out
from latentmix.numerics.blocks import bucket, streamed_rows
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.meshes import along_all


class ChunkNeeds(NamedTuple):
    """What a fit needs of a part."""

    scan_costs: ScanCosts | None
    held: int
    """The numbers for each row that a pass holds at once."""
    batch_size: int | None


class _Cuts(NamedTuple):
    sizes: list[int]
    lengths: list[Any]
    """For each of this process's parts."""
    shape: int | Grid
    turns: int
    """How many parts each device gets, with empty ones to make up the number."""


@contextmanager
def packed(
    reader: Reader, row: Observations, data_summary: DataSummary, chunk_needs: ChunkNeeds
) -> Iterator[Parts]:
    if not reader.source.is_streamed:
        yield _resident(reader, row, data_summary, chunk_needs).outlined()
        return
    width = row.x.shape[1] + (0 if row.covariates is None else row.covariates.shape[1])
    most = max(streamed_rows(width + chunk_needs.held // 8), chunk_needs.batch_size or 0)
    cuts, scattered = _cuts(reader, chunk_needs, width, most), chunk_needs.batch_size is not None
    empty = _empty(row, data_summary, cuts)
    feed = Feed(lambda: _packed(reader.replay(scattered), data_summary, cuts), empty, cuts.turns, reader.mesh)
    with feed.opened() as stream:
        parts = Parts(stream, reader.mesh).outlined()
        has_batches_in_turn = chunk_needs.batch_size is not None and cuts.turns > 1
        yield parts._replace(are_alike=not has_batches_in_turn or are_alike(parts.outline, parts.n_parts))


def evenly_divisible(given: Observations, data_summary: DataSummary, devices: int) -> Rows:
    """Rows that the host cannot see, ready to be split along their first axis and then `laid_out`."""
    if given.sequences is not None:
        raise TypeError(
            "sequences are divided among devices in Python, so they cannot be traced when sharded; "
            "fit outside jit."
        )
    return _part(given, None, data_summary, _Cuts([], [], -(-len(given.x) // devices) * devices, 1))


def _resident(reader: Reader, row: Observations, data_summary: DataSummary, chunk_needs: ChunkNeeds) -> Parts:
    """One part on each device."""
    mesh = reader.mesh
    assert mesh is not None
    cuts = _cuts(reader, chunk_needs, row.x.shape[1], None)
    parts, empty = _packed(reader.replay(), data_summary, cuts), _empty(row, data_summary, cuts)
    placed = [laid_out(jax.device_put(next(parts, empty), device)) for device in mesh.local_devices]

    def joined(*shards: jax.Array) -> jax.Array:
        *leading, size = shards[0].shape
        sharding = NamedSharding(mesh, along_all(mesh, len(leading)))
        return jax.make_array_from_single_device_arrays((*leading, size * mesh.size), sharding, list(shards))

    return Parts(jax.tree.map(joined, *placed), mesh)


def _cuts(reader: Reader, chunk_needs: ChunkNeeds, width: int, most: int | None) -> _Cuts:
    """Parts of about `most` rows at most, or one for each device."""
    devices, rows = 1 if reader.mesh is None else len(reader.mesh.local_devices), sum(reader.sizes)
    size = -(-rows // devices) if most is None else min(bucket(-(-rows // devices)), most)
    if reader.lengths is None:
        is_placed = most is None and len(reader.sizes) == devices
        sizes = reader.sizes if is_placed else np.diff([*range(0, rows, max(size, 1)), rows]).tolist()
        lengths: list[Any] = [None] * len(sizes)
    else:
        ends = np.cumsum(reader.lengths, dtype=np.int64)
        # A sequence goes to the part in which its middle falls.
        owners = (ends - (reader.lengths + 1) // 2) // max(size, 1)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
        lengths = [reader.lengths[first:end] for first, end in pairwise([*firsts, len(ends)])]
        sizes = [int(own.sum()) for own in lengths]
    found = in_unison(reader.mesh, lambda: (-(-len(sizes) // devices), max(sizes, default=0), lengths))
    turns, largest = (max(own[field] for own in found) for field in (0, 1))
    if chunk_needs.scan_costs is None:
        return _Cuts(sizes, lengths, bucket(largest), turns)
    groups = [group for own in found for group in own[2]]
    _check_longest(max(map(np.max, groups)), width + chunk_needs.held)
    return _Cuts(sizes, lengths, common_grid(groups, largest, chunk_needs.scan_costs), turns)


def _check_longest(longest: int, floats_per_step: int) -> None:
    most = (2**27 if on_cpu() else 2**31) // floats_per_step
    if longest > most:
        raise ValueError(
            f"a sequence has {longest:,} steps, and one that is streamed or sharded whole may have {most:,} "
            "with this model and these restarts; split it by lengths, or load it and fit it on one device."
        )


def _packed(chunks: Iterator[Observations], data_summary: DataSummary, cuts: _Cuts) -> Iterator[Rows]:
    """The last comes only once the source has ended, as its checks do then."""
    waiting: list[Observations] = []
    for index, (size, lengths) in enumerate(zip(cuts.sizes, cuts.lengths, strict=True)):
        pieces, needed = [], size
        while needed:
            given = waiting.pop() if waiting else next(chunks)
            if len(given.x) > needed:
                waiting.append(rows_of(given, needed, None, _as_it_is))
                given = rows_of(given, 0, needed, _as_it_is)
            pieces.append(given)
            needed -= len(given.x)
        if index == len(cuts.sizes) - 1:
            next(chunks, None)
        given = over_arrays(lambda *arrays: np.concatenate(arrays), *pieces) if pieces[1:] else pieces[0]
        yield _part(given, lengths, data_summary, cuts)


def _part(given: Observations, lengths: Any, data_summary: DataSummary, cuts: _Cuts) -> Rows:
    """With `x` and the covariates as users hold them: compiled code transposes faster."""
    sequences = given.sequences and given.sequences._replace(lengths=lengths)
    rows, _ = arrange(given._replace(sequences=sequences), data_summary.gaps, cuts.shape)
    x, covariates = jax.tree.map(
        lambda matrix: pad_rows(cast_if_needed(matrix, rows.weights.dtype), len(rows.weights)),
        (rows.x, rows.covariates),
    )
    return rows._replace(x=x, covariates=covariates)


def _empty(row: Observations, data_summary: DataSummary, cuts: _Cuts) -> Rows:
    weights = np.zeros_like(row.weights)
    sequences = row.sequences and row.sequences._replace(weights=weights)
    return _part(row._replace(weights=weights, sequences=sequences), np.ones(1, np.int32), data_summary, cuts)


def _as_it_is(array: Any) -> Any:
    return array
