"""Where each column lies and how finely it is measured. Nothing in a fit uses the data's units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.rows import Rows

_SUMMARY_ROWS = 1024
_NORMAL_IQR = 1.349


class Columns(NamedTuple):
    """A robust summary of every column."""

    centre: Float[Array, "columns"]
    """The weighted median."""
    spread: Float[Array, "columns"]
    """A standard deviation from the quartiles; if that is zero, the root mean square; then one."""
    resolution: Float[Array, "columns"]
    """The smallest gap between distinct values, or one for a constant column."""
    constant: Bool[Array, "columns"]
    merged: Bool[Array, "columns"]
    """Whether the cast to the working type made distinct values equal."""


def summarise(rows: Rows, merged: Bool[Array, "columns"]) -> Columns:
    """Summarise the columns from a bounded sample. The result carries no gradient."""
    rows = jax.lax.stop_gradient(rows)
    ordered = jax.lax.sort(rows.x[:, rows.representatives(_SUMMARY_ROWS)], is_stable=False)
    lower, centre, upper = (ordered[:, quarter * _SUMMARY_ROWS // 4] for quarter in (1, 2, 3))
    low, high = rows.limits()
    extent = high - low
    constant = extent == 0
    extent = jnp.where(constant, 1, extent)

    deviations = (ordered - centre[:, None]) / extent[:, None]
    spread = jnp.where(
        upper > lower, (upper - lower) / _NORMAL_IQR, extent * jnp.sqrt((deviations**2).mean(1))
    )
    # The bound keeps the square of every standardised value finite.
    spread = jnp.where(spread > 0, jnp.maximum(spread, 1e-12 * extent), extent)

    gaps = jnp.diff(ordered, axis=1)
    resolution = jnp.where(gaps > 0, gaps, extent[:, None]).min(1)
    return Columns(centre, spread, resolution, constant, merged)


def common_spread(columns: Columns) -> Float[Array, ""]:
    """One scale for models that are not free of each column's own."""
    largest = jnp.where(columns.constant, 0, columns.spread).max()
    return jnp.where(largest > 0, largest, 1)
