"""A sparse (columns, rows) matrix whose rows can be cut into blocks or drawn, and products with it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.numerics.blocks import Uncut, cut
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.devices.segments import added_at
from latentmix.numerics.linalg import einsum
from latentmix.numerics.probability import count_at_most
from latentmix.numerics.pytree import Record, static

PIECE = 8

CellFunction = Callable[[Float[Array, "pieces width"], Int[Array, "pieces width"], Int[Array, "pieces"]], Any]
"""From the values of some pieces, their columns and their rows. Padding has the value zero."""


class Sparse(Record):
    """Each row's non-zero cells lie in consecutive pieces of equal width, so a long row pads no other."""

    firsts: Int[Array, "rows"]
    n_pieces: Int[Array, "rows"]
    scales: Float[Array, "rows"]
    """What each row's stored values are multiplied by."""
    pieces: Uncut
    """The values and the columns of all the pieces. The last is padding."""
    n_columns: int = static()

    @classmethod
    def of(cls, table: Any, dtype: Any, present: np.ndarray) -> "Sparse":
        """From a CSR table without duplicates. `present` may be longer. Other rows copy a present one."""
        sizes = np.diff(table.indptr)
        n_pieces = -(-sizes // PIECE)
        firsts = np.cumsum(n_pieces) - n_pieces
        places = np.arange(table.nnz) + np.repeat(firsts * PIECE - table.indptr[:-1], sizes)
        # Tables of about the same size share programs.
        step = 2 ** max(int(n_pieces.sum()).bit_length() - 3, 8)
        size = step * (int(n_pieces.sum()) // step + 1) * PIECE
        values, columns = np.zeros(size, dtype), np.zeros(size, np.int32)
        with np.errstate(over="ignore"):
            values[places], columns[places] = table.data, table.indices
        rows = np.where(present, np.arange(len(present)), present.argmax())
        pieces = Uncut((values.reshape(-1, PIECE), columns.reshape(-1, PIECE)))
        of_rows = np.int32(firsts[rows]), np.int32(n_pieces[rows]), np.ones(len(rows), dtype)
        return cls(*of_rows, pieces, table.shape[1])  # type: ignore[arg-type]

    @property
    def dtype(self) -> Any:
        return self.scales.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_columns, len(self.scales)

    def __len__(self) -> int:
        return self.n_columns

    def scaled(self, factors: Float[Array, "rows"]) -> "Sparse":
        return self._replace(scales=self.scales * factors)

    def mapped(self, power: Callable[[Array], Array]) -> "Sparse":
        """Each cell to a positive power, such as its square or its root."""
        values, columns = self.pieces.value
        return self._replace(scales=power(self.scales), pieces=Uncut((power(values), columns)))

    def row_sums(self, function: CellFunction, width: int) -> Float[Array, "width rows"]:
        """`function` gives (pieces, `width`) sums, each over one piece."""

        def add(totals: Array, values: Array, columns: Array, rows: Array) -> Array:
            return added_at(totals, rows, function(values, columns, rows), are_sorted=True)

        return self.fold(add, jnp.zeros((len(self.scales), width), self.dtype), width).T

    def totals(self, function: Callable[[Array], Array] = lambda values: values) -> Float[Array, "rows"]:
        """Of a function of the cells that is zero at zero."""
        return self.row_sums(lambda values, *_: function(values).sum(1, keepdims=True), 1)[0]

    def fold(self, function: Callable[[Any, Array, Array, Array], Any], carry: Any, width: int) -> Any:
        """Over some pieces at a time. `function` takes what is carried, then as a `CellFunction`."""
        (all_values, all_columns), ends = map(jnp.asarray, self.pieces.value), jnp.cumsum(self.n_pieces)
        floats_at_once, most_pieces = (2**18, 2**12) if on_cpu() else (2**25, 2**17)
        size = min(max(floats_at_once // (PIECE * width), 64), most_pieces, len(all_values))
        shifts, scales = self.firsts + self.n_pieces - ends, jnp.asarray(self.scales)

        def step(number: Array, carry: Any) -> Any:
            places = number * size + jnp.arange(size, dtype=jnp.int32)
            rows = jnp.minimum(count_at_most(ends, places), len(ends) - 1).astype(jnp.int32)
            pieces = jnp.where(places < ends[-1], places + shifts[rows], len(all_values) - 1)
            return function(carry, all_values[pieces] * scales[rows][:, None], all_columns[pieces], rows)

        return jax.lax.fori_loop(jnp.int32(0), (ends[-1].astype(jnp.int32) + size - 1) // size, step, carry)


Cells = Any
"""A (columns, rows) array, or a `Sparse`."""


def products(matrix: Float[Array, "k d"], x: Cells) -> Float[Array, "k rows"]:
    if not isinstance(x, Sparse):
        return einsum("kd,dn->kn", matrix, x)
    by_column = matrix.T

    def of_pieces(values: Array, columns: Array, _: Array) -> Array:
        return sum(values[:, cell, None] * by_column[columns[:, cell]] for cell in range(PIECE))  # type: ignore[return-value]

    return x.row_sums(of_pieces, len(matrix))


def weighted_sums(weights: Float[Array, "k rows"], x: Cells) -> Float[Array, "k d"]:
    if not isinstance(x, Sparse):
        return einsum("kn,dn->kd", weights, x)
    by_row = weights.T

    def add(totals: Array, values: Array, columns: Array, rows: Array) -> Array:
        return added_at(totals, columns, values[:, :, None] * by_row[rows][:, None])

    return x.fold(add, jnp.zeros((len(x), len(weights)), x.dtype), len(weights)).T


def sums_by_label(labels: Int[Array, "rows"], k: int, weights: Array, x: Sparse) -> Float[Array, "k d"]:
    def add(totals: Array, values: Array, columns: Array, rows: Array) -> Array:
        return added_at(totals, labels[rows][:, None] * len(x) + columns, values * weights[rows][:, None])

    return x.fold(add, jnp.zeros(k * len(x), x.dtype), 1).reshape(k, len(x))


def squared_lengths(x: Cells) -> Float[Array, "rows"]:
    return x.totals(jnp.square) if isinstance(x, Sparse) else (x * x).sum(0)


def unit_rows(x: Cells) -> Cells:
    """A row of zeros becomes NaN."""
    scales = jax.lax.rsqrt(squared_lengths(x))
    return x.scaled(scales) if isinstance(x, Sparse) else x * scales[None]


def rows_at(x: Cells, index: Int[Array, "m"]) -> Float[Array, "d m"]:
    return dense(cut(lambda leaf: leaf[..., index], x))


def dense(x: Cells) -> Float[Array, "d rows"]:
    """For a few rows, or a few columns."""
    if not isinstance(x, Sparse):
        return x

    def add(cells: Array, values: Array, columns: Array, rows: Array) -> Array:
        # Padding is left out, so that each cell is written once.
        return cells.at[jnp.where(values == 0, len(x), columns), rows[:, None]].set(values, mode="drop")

    return x.fold(add, jnp.zeros(x.shape, x.dtype), 1)
