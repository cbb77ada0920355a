"""A user's SciPy sparse matrix on the host, once a model has agreed to take it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_CELLS_PER_PIECE = 2**17


class SparseMatrix:
    """It has what the checks need of a (rows, columns) array. A row that is indexed comes out dense."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        # At the top, this would slow down importing latentmix.
        from scipy import sparse

        if matrix.ndim != 2 or not matrix.shape[1]:
            raise ValueError(f"x is sparse, so it must be (rows, columns), not {matrix.shape}.")
        if matrix.dtype.kind not in "biuf":
            raise TypeError(f"x has type {matrix.dtype}; convert it to real numbers first.")
        self.table = sparse.csr_array(matrix)
        if not self.table.has_canonical_format:
            self.table = self.table.copy()
            self.table.sum_duplicates()
        self.shape, self.dtype, self.size = self.table.shape, self.table.dtype, self.table.nnz

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> np.ndarray:
        return self.table[[row]].toarray()[0]

    def toarray(self) -> np.ndarray:
        return self.table.toarray()

    def limits(self, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = self.table if present.all() else self.table[present]
        values = table.data.astype(float)
        is_full = np.bincount(table.indices, None, self.shape[1]) == table.shape[0]
        low, high = np.where(is_full, np.inf, 0.0), np.where(is_full, -np.inf, 0.0)
        np.fmin.at(low, table.indices, values)
        np.fmax.at(high, table.indices, values)
        return low, high

    def packed_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers of some rows, and their stored cells as (cells, rows), padded with zeros.

        A rule that treats all columns alike can judge these in place of the rows.
        """
        sizes = np.diff(self.table.indptr)
        order, first = np.argsort(-sizes), 0
        dtype = np.float32 if self.dtype == np.float32 else np.float64
        values = np.pad(self.table.data.astype(dtype, copy=False), (0, 1))
        while first < len(order):
            cells = np.arange(max(sizes[order[first]], 1))[:, None]
            rows = order[first : first + max(_CELLS_PER_PIECE // len(cells), 1)]
            yield rows, values[np.where(cells < sizes[rows], self.table.indptr[rows] + cells, -1)]
            first += len(rows)


def as_sparse(x: Any, is_taken: bool) -> Any:
    """Anything but a sparse matrix that the model takes stays as it is."""
    return SparseMatrix(x) if is_taken and hasattr(type(x), "tocsr") else x
