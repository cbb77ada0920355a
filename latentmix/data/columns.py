"""Where each column lies and how finely it is measured. Nothing in a fit uses the data's units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Data, Rows, representatives
from latentmix.data.layout.sparse import weighted_sums
from latentmix.numerics.compiling import compiled
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import epsilon, tiny

_SUMMARY_ROWS = 1024
_NORMAL_IQR = 1.349
# The floor is far under the smallest spacing of a column's values, so only a collapse reaches it.
_FLOOR_PER_RESOLUTION = 1e-3


class Columns(NamedTuple):
    """A robust summary of every column."""

    centre: Float[Array, "columns"]
    """The weighted median."""
    spread: Float[Array, "columns"]
    """A standard deviation from the quartiles; if that is zero, the root mean square; then one."""
    resolution: Float[Array, "columns"]
    """The smallest gap between distinct values, or one for a constant column."""
    constant: Bool[Array, "columns"]
    """Whether the column has one value, or `is_negligible`."""
    merged: Bool[Array, "columns"]
    """Whether the cast to the working type made distinct values equal."""


@compiled("with_derivatives")
def summarise(data: Data, merged: Bool[Array, "columns"] | None, with_derivatives: bool = False) -> Columns:
    """Summarise the columns from a bounded sample. By default the result is a constant.

    `merged` is None for traced input, which was cast before it came.
    """
    data = data if with_derivatives else jax.lax.stop_gradient(data)
    if data.outline.is_sparse:
        return _of_sparse(data.outline)
    (low, high), (ordered, n_observed) = data.limits(), sorted_sample(data, with_derivatives)
    lower, centre, upper = jnp.take_along_axis(ordered, jnp.arange(1, 4)[None] * n_observed // 4, axis=1).T
    extent = high - low
    constant = (extent == 0) | is_negligible(extent / 2, extent.dtype)
    extent = jnp.where(constant, 1, extent)

    observed = jnp.arange(_SUMMARY_ROWS)[None] < n_observed
    deviations = jnp.where(observed, (ordered - centre[:, None]) / extent[:, None], 0)
    spread = jnp.where(
        upper > lower, (upper - lower) / _NORMAL_IQR, extent * safe_sqrt((deviations**2).mean(1))
    )
    # The bound keeps the square of every standardised value finite.
    spread = jnp.where((spread > 0) & ~constant, jnp.maximum(spread, 1e-12 * extent), extent)

    gaps = jnp.diff(jax.lax.stop_gradient(ordered), axis=1)
    resolution = jnp.where((gaps > 0) & ~constant[:, None], gaps, extent[:, None]).min(1)
    merged = _may_be_merged(ordered, gaps) if merged is None else merged
    return Columns(centre, spread, resolution, constant, merged)


def _of_sparse(rows: Rows) -> Columns:
    """Most cells are zero, so that is the centre. No model that takes such rows has floors to resolve."""
    cells: Any = rows.x
    (squares,) = weighted_sums(rows.weights[None] / rows.weights.sum(), cells.mapped(jnp.square))
    ones, constant = jnp.ones_like(squares), squares == 0
    return Columns(0 * ones, jnp.where(constant, 1, jnp.sqrt(squares)), ones, constant, constant & False)


def _may_be_merged(ordered: Float[Array, "columns rows"], gaps: Array) -> Bool[Array, "columns"]:
    """Whether many of a column's values are adjacent floats, or most are past the exact whole numbers."""
    spacings = epsilon(ordered) * jnp.abs(ordered)
    n_adjacent = ((gaps > 0) & (gaps <= spacings[:, 1:])).sum(1)
    return (4 * n_adjacent > (gaps > 0).sum(1)) | (2 * (spacings > 2).sum(1) > ordered.shape[1])


def sorted_sample(
    data: Data, with_derivatives: bool = False
) -> tuple[Float[Array, "columns rows"], Int[Array, "columns 1"]]:
    """Each column of a bounded sample in order, and how many of its cells are observed.

    Missing cells come last, and hold the column's highest value.
    """
    rows = data.outline
    drawn = rows.take(representatives(rows.weights, _SUMMARY_ROWS))
    ordered = (jnp.sort if with_derivatives else _sorted)(drawn.filled(jnp.inf))
    return jnp.minimum(ordered, data.limits()[1][:, None]), (~drawn.missing).sum(1, keepdims=True)


def is_too_narrow(half_extents: Any, dtype: np.dtype) -> Any:
    """Whether a column varies, but so little that its variance would underflow."""
    return (half_extents > 0) & (half_extents < 256 * float(np.finfo(dtype).tiny) ** 0.5)


def is_negligible(half_extents: Any, dtype: np.dtype) -> Any:
    """Whether a column is too narrow, and lost in the rounding of another, as an embedding's dead unit is."""
    is_lost = half_extents < float(np.finfo(dtype).eps) * half_extents.max()
    return is_too_narrow(half_extents, dtype) & is_lost


def _sorted(values: Float[Array, "columns rows"]) -> Float[Array, "columns rows"]:
    """By their bits, once those of negative numbers are flipped: on a CPU, XLA sorts integers far faster."""

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    keys = flipped(values.view(f"int{8 * values.dtype.itemsize}"))
    return flipped(jax.lax.sort(keys, is_stable=False)).view(values.dtype)


def variance_floors(columns: Columns) -> Float[Array, "columns"]:
    """The least variance of each column in a component."""
    return jnp.maximum((_FLOOR_PER_RESOLUTION * columns.resolution) ** 2, 16 * tiny(columns.resolution))


def with_floors_under(columns: Columns, variance: Any) -> Columns:
    """A variance that the user adds to every column takes the place of higher floors, unless it is zero."""
    finest = jnp.sqrt(jnp.asarray(variance, columns.resolution.dtype)) / _FLOOR_PER_RESOLUTION
    return columns._replace(
        resolution=jnp.minimum(columns.resolution, jnp.where(finest > 0, finest, jnp.inf))
    )


def common_spread(columns: Columns) -> Float[Array, ""]:
    """One scale for models that are not free of each column's own."""
    largest = jnp.where(columns.constant, 0, columns.spread).max()
    return jnp.where(largest > 0, largest, 1)
