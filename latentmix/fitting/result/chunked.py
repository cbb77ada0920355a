"""Score data that is streamed or sharded, a chunk or a shard at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from latentmix.data.distributed.processes import mesh_of
from latentmix.data.distributed.shards import row_devices, row_shards
from latentmix.data.distributed.sources import Chunk, Source, sliceable, taken
from latentmix.data.frames.header import named
from latentmix.data.frames.reading import header_of_numbers
from latentmix.data.input.groups import Groups
from latentmix.data.input.sequences import alongside, checked_lengths
from latentmix.numerics.batching import concatenate
from latentmix.numerics.meshes import along_all
from latentmix.numerics.programs import threads

Score = Callable[[Any, Any, Any], Any]
"""From rows in memory, their lengths and their covariates, to a tree of arrays."""


def score_streamed(score: Score, source: Source, lengths: Any, covariates: Any) -> Any:
    """The results are joined on the host."""
    are_groups = isinstance(lengths, Groups)
    if are_groups:
        lengths.check_in_order()
        lengths = lengths.lengths
    if lengths is not None:
        lengths = sliceable(lengths, "lengths")
        lengths = checked_lengths(lengths, max(int(np.nansum(lengths)), 1))
        covariates = alongside(covariates, lengths, "covariates")
    header, covariates = header_of_numbers(covariates), sliceable(covariates, "covariates")

    def scored(chunk: Chunk, own: Any) -> Any:
        with source.naming(chunk.number, chunk.places[0].start):
            units = Groups.end_to_end(chunk.lengths) if are_groups else chunk.lengths
            return jax.device_get(score(named(chunk.x, chunk.header), units, own))

    # Each chunk is scored in the background while this thread reads the next, as a source may be bound to it.
    results: list[Any] = []
    scoring: list[Future[Any]] = []
    chunks, rows = source.chunks(), 0
    for chunk in _of_whole_sequences(chunks, lengths) if source.is_sequential else chunks:
        own = None if covariates is None else named(taken(covariates, chunk.places), header)
        results += threads.results(scoring)
        scoring = [threads.in_background(partial(scored, chunk, own))] if len(chunk.x) else []
        rows += len(chunk.x)
    results += threads.results(scoring)
    if not results:
        raise ValueError("x has no rows; pass at least one.")
    if covariates is not None and covariates.shape[0] != rows:
        raise ValueError(f"covariates has {covariates.shape[0]} row(s), but x has {rows}; make them agree.")
    return concatenate(results)


def score_sharded(score: Score, x: jax.Array, covariates: Any) -> Any:
    """For independent rows. The result is sharded as they are."""
    shards, covariates = row_shards(x), sliceable(covariates, "covariates")
    if covariates is not None and covariates.shape[0] != sum(map(len, shards)):
        raise ValueError(f"covariates has {covariates.shape[0]} row(s), but x has {len(x)}; make them agree.")
    own = [None] * len(shards) if covariates is None else np.split(covariates[:], len(shards))
    source, results = Source(shards, False, is_streamed=False), []
    for number, (shard, part) in enumerate(zip(shards, own, strict=True)):
        with source.naming(number, number * len(shard)):
            results.append(score(shard, None, part))
    mesh = mesh_of(row_devices(x))
    sharding = NamedSharding(mesh, along_all(mesh))

    def joined(*parts: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays((len(x), *parts[0].shape[1:]), sharding, list(parts))

    return jax.tree.map(joined, *results)


def _of_whole_sequences(chunks: Iterator[Chunk], lengths: Any) -> Iterator[Chunk]:
    """Cut anew, with the `lengths` that the source gives unless the caller does."""
    waiting: list[Any] = []
    left, first = np.zeros(0, int) if lengths is None else lengths, 0
    for chunk in chunks:
        waiting.append(np.asarray(chunk.x))
        left = np.append(left, [n for n in chunk.lengths if n]).astype(int) if lengths is None else left
        if whole := int(np.searchsorted(np.cumsum(left), sum(map(len, waiting)), "right")):
            x, size = np.concatenate(waiting), int(left[:whole].sum())
            yield Chunk(chunk.number, [slice(first, first + size)], x[:size], chunk.header, left[:whole])
            waiting, left, first = [x[size:]], left[whole:], first + size
    if len(left) or sum(map(len, waiting)):
        rows = first + sum(map(len, waiting))
        raise ValueError(f"lengths sum to {first + left.sum()}, but x has {rows} row(s); make them agree.")
