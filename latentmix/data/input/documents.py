"""A table of counts as sequences, so that memory follows its non-zeros.

Each document is a sequence of pieces. A piece is one row: the numbers of `PIECE` words, then their counts.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from latentmix.data.distributed.sources import is_on_disk, is_streamed
from latentmix.data.frames.header import Names, column_label, names_of
from latentmix.data.frames.reading import header_of_numbers, named_columns
from latentmix.data.input.arrays import as_matrix, numeric_array, working_dtype
from latentmix.numerics.batching import is_traced

PIECE = 32
MOST_WORDS = 2**24
"""Float32 holds their numbers exactly."""


class Corpus(NamedTuple):
    pieces: Any
    lengths: np.ndarray
    n_words: int
    names: Names


def as_corpus(x: Any, vocabulary: Names = None) -> Corpus:
    """From (documents, words) counts, sparse or dense. A frame's columns are matched to `vocabulary`."""
    # At the top, this would slow down importing latentmix.
    from scipy import sparse

    if is_streamed(x, False) and not is_on_disk(x):
        raise TypeError(
            "x comes in chunks, but LDA needs all documents in one matrix; "
            "stack the chunks with scipy.sparse.vstack, or pass each to Fit.update."
        )
    x = named_columns(x, vocabulary, "x")
    header = header_of_numbers(x)
    x = x.sparse.to_coo() if hasattr(x, "sparse") else x
    x = x if sparse.issparse(x) else as_matrix(x)
    if x.ndim != 2 or not 0 < x.shape[1] <= MOST_WORDS:
        raise ValueError(f"x must be (documents, words), with 1 to {MOST_WORDS:,} words, not {x.shape}.")
    if is_traced(x):
        return _of_traced(x)
    dtype = working_dtype(x)
    # The copy keeps the caller's matrix as it is. scipy takes no half precision.
    table = sparse.csr_array(x if sparse.issparse(x) else np.asarray(x, np.float64), copy=True)
    table.sum_duplicates()
    counts = numeric_array(table.data, "x")
    if (bad := ~np.isfinite(counts) | (counts < 0) | (np.floor(counts) < counts)).any():
        place = int(bad.argmax())
        row, column = np.searchsorted(table.indptr, place, "right") - 1, int(table.indices[place])
        raise ValueError(
            f"x has the value {counts[place]:.10g} at row {row}, {column_label(column, header)}; "
            "LDA takes counts, which are whole numbers and not negative, so pass no tf-idf weights or NaN."
        )
    sizes = np.diff(table.indptr)
    lengths = np.maximum(-(-sizes // PIECE), 1)
    shifts = (np.cumsum(lengths) - lengths) * PIECE - table.indptr[:-1]
    rows, places = np.divmod(np.arange(len(counts)) + np.repeat(shifts, sizes), PIECE)
    pieces = np.zeros((lengths.sum(), 2 * PIECE), dtype)
    pieces[rows, places], pieces[rows, PIECE + places] = table.indices, counts
    return Corpus(pieces, lengths, x.shape[1], names_of(header))


def _of_traced(x: Any) -> Corpus:
    """The zeros are not known, so all words are kept."""
    (rows, n_words), dtype = x.shape, working_dtype(x)
    words = jnp.broadcast_to(jnp.arange(n_words, dtype=dtype)[None], x.shape)
    halves = [
        jnp.pad(half, [(0, 0), (0, -n_words % PIECE)]).reshape(-1, PIECE) for half in (words, x.astype(dtype))
    ]
    return Corpus(jnp.hstack(halves), np.full(rows, -(-n_words // PIECE)), n_words, None)
