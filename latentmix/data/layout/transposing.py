"""Lay a (rows, columns) matrix out as kernels read it, with one copy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.input.arrays import aligned_empty
from latentmix.data.input.sparse import SparseMatrix
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.sparse import Sparse
from latentmix.numerics.batching import is_traced
from latentmix.numerics.compiling import compiled

_CELLS_PER_PIECE = 2**16


def laid_out(rows: Rows) -> Rows:
    """From rows whose `x` and covariates are still as users hold them."""
    return _over_matrices(lay_out, rows)


def cleaned(rows: Rows) -> Rows:
    """The first half of `laid_out`, on the host, where a part with no absent row costs nothing."""
    if rows.weights.all():
        return rows

    def filled(matrix: Any, weights: Any) -> Any:
        return np.where(weights[:, None] > 0, matrix, matrix[(weights > 0).argmax()])

    return _over_matrices(filled, rows)


def transposed(rows: Rows) -> Rows:
    """The second half. Alone, XLA does it three times as fast."""
    return _over_matrices(lambda matrix, _: jnp.transpose(matrix), rows)


def _over_matrices(function: Callable[[Any, Any], Any], rows: Rows) -> Rows:
    """`function` also gets the weights that tell which of the matrix's rows count."""
    of_steps = rows.tracks.weights if rows.tracks and rows.tracks.covariates_at_gaps else rows.weights
    covariates = None if rows.covariates is None else function(rows.covariates, of_steps)
    return rows._replace(x=function(rows.x, rows.weights), covariates=covariates)


def lay_out(x: Any, weights: Any) -> Float[Array, "columns padded_rows"]:
    """Transpose `x`, and give it the type and length of `weights`.

    Rows of zero weight may hold anything, and 0 * NaN is NaN: they become copies of a real row.
    """
    if isinstance(x, SparseMatrix):
        return jax.device_put(Sparse.of(x.table, weights.dtype, weights > 0))
    if isinstance(x, jax.Array) or is_traced(weights):
        return _on_device(x if isinstance(x, jax.Array) else _on_host(x, weights.dtype, len(x)).T, weights)
    laid_out, present = _on_host(x, weights.dtype, len(weights)), weights > 0
    laid_out[:, ~present] = laid_out[:, [present.argmax()]]
    return jax.device_put(laid_out)


@compiled()
def _on_device(x: Array, weights: Array) -> Array:
    present = weights > 0
    x = jnp.pad(x.astype(weights.dtype), [(0, len(weights) - len(x)), (0, 0)])
    return jnp.where(present[None], x.T, x[jnp.argmax(present)][:, None])


def _on_host(x: np.ndarray, dtype: np.dtype, rows: int) -> np.ndarray:
    laid_out = aligned_empty((x.shape[1], rows), dtype)
    laid_out[:, len(x) :] = 0
    # Pieces that fit the cache transpose several times faster.
    step = max(_CELLS_PER_PIECE // x.shape[1], 16)
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(x), step):
            piece = x[first : first + step]
            laid_out[:, first : first + len(piece)] = piece.T
    return laid_out
