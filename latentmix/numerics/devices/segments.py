"""Sums by label that add in a fixed order.

A GPU's scatter adds in whatever order its threads arrive, so its rounding differs from run to run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.numerics.batching import select
from latentmix.numerics.compiling import compiled, on_cpu
from latentmix.numerics.probability import count_at_most


def added_at(
    totals: Float[Array, "k *rest"], labels: Int[Array, "*n"], values: Array, are_sorted: bool = False
) -> Float[Array, "k *rest"]:
    """`totals.at[labels].add(values)`, for labels that are not negative. Those past the end are dropped."""
    if on_cpu():
        return totals.at[labels].add(values, indices_are_sorted=are_sorted)
    return _added_in_order(totals, labels.ravel(), values.reshape(labels.size, *totals.shape[1:]), are_sorted)


def segment_sums(values: Array, labels: Int[Array, "n"], k: int, are_sorted: bool = False) -> Array:
    return added_at(jnp.zeros((k, *values.shape[1:]), values.dtype), labels, values, are_sorted)


@compiled("are_sorted")
def _added_in_order(totals: Array, labels: Int[Array, "n"], values: Array, are_sorted: bool) -> Array:
    """By a segmented scan of the sorted values, which leaves each label's sum at its last value."""
    if not are_sorted:
        labels, order = _sorted(labels)
        values = values.at[order].get(unique_indices=True)

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], select(earlier[0] == later[0], earlier[1] + later[1], later[1])

    _, running = jax.lax.associative_scan(join, (labels, values))
    is_last = jnp.pad(labels[:-1] != labels[1:], (0, 1), constant_values=True)
    places = jnp.where(is_last, labels, len(totals) + jnp.arange(len(labels), dtype=labels.dtype))
    return totals.at[places].set(totals[labels] + running, mode="drop", unique_indices=True)


class Pieces(NamedTuple):
    """Rows in pieces of equal length that each have one label. A label's last piece is padded."""

    rows: Int[Array, "pieces length"]
    is_row: Bool[Array, "pieces length"]
    labels: Int[Array, "pieces"]


def in_pieces(labels: Int[Array, "rows"], k: int, length: int) -> Pieces:
    """For labels under k."""
    in_order, order = _sorted(labels)
    bounds = count_at_most(in_order, jnp.arange(-1, k, dtype=labels.dtype))
    n_pieces = -(-jnp.diff(bounds) // length)
    firsts = jnp.cumsum(n_pieces, dtype=jnp.int32) - n_pieces
    pieces = jnp.arange(len(labels) // length + k, dtype=jnp.int32)
    owners = count_at_most(firsts, pieces) - 1
    starts = bounds[owners] + (pieces - firsts[owners]) * length
    places = starts[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    is_row = places < bounds[owners + 1][:, None]
    return Pieces(order[jnp.where(is_row, places, 0)], is_row, owners)


def _sorted(labels: Int[Array, "n"]) -> tuple[Array, Int[Array, "n"]]:
    """The labels in order, and where each came from. Equal ones keep their order."""
    return jax.lax.sort_key_val(labels, jnp.arange(len(labels), dtype=jnp.int32))
