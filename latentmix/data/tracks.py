"""Fold sequences into tracks of equal length, which one loop over time walks side by side.

A track holds whole sequences one after another, so no sequence is padded to another's length. Or the
rows are cut into equal tracks wherever that falls, and a model must then carry its messages across the cuts.
Slot `t * count + i` holds step t of track i.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.sequences import sequence_of_rows
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import bucket, power_of_two_below
from latentmix.numerics.pytree import Record, static

_SHORTEST_CUT_TRACK = 16


class Pace(NamedTuple):
    """What a model's loop over time costs, from which the folding is chosen."""

    tracks: int
    """The most that are worth walking side by side."""
    cutting: float = math.inf
    """What cuts add for each row, in turns of the loop. At zero or less, even short sequences are cut."""


class Tracks(Record):
    """Where the rows lie in their sequences."""

    weights: Float[Array, "slots"]
    """The sequence's weight, or zero in padding."""
    starts: Bool[Array, "slots"]
    """Whether a sequence starts here. Each slot of padding is one."""
    progress: Float[Array, "slots"]
    """The place in the sequence, from zero to one."""
    count: int = static()
    depth: int = static()
    """About how many sequences a track holds."""
    is_cut: bool = static()

    @property
    def first_weights(self) -> Float[Array, "slots"]:
        return jnp.where(self.starts, self.weights, 0)

    @property
    def pair_weights(self) -> Float[Array, "slots"]:
        """The weight of the transition into each step."""
        return jnp.where(self.starts, 0, self.weights)

    def grid(self, array: Array) -> Array:
        """From (..., slots) to (steps, ..., tracks)."""
        return jnp.moveaxis(array.reshape(*array.shape[:-1], -1, self.count), -2, 0)

    @staticmethod
    def flat(array: Array) -> Array:
        """The inverse of `grid`."""
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)


class Folding(NamedTuple):
    tracks: Tracks
    """With weights of one, as booleans."""
    slots: Int[Array, "rows"]
    sources: Int[Array, "slots"]
    """The row in each slot. Padding repeats the first."""

    def arranged(self, per_row: Any, padding: Any = None) -> Any:
        """From (rows, ...) to (slots, ...)."""
        xp = namespace((self, per_row))
        gathered = xp.asarray(per_row)[self.sources]
        return gathered if padding is None else xp.where(self.tracks.weights, gathered, padding)


def fold(lengths: Any, rows: int, pace: Pace) -> Folding:
    """Pack whole sequences, or cut them where that is faster."""
    # Lengths that are traced can only stay in one track, or be cut.
    count, steps, firsts = (1, rows, None) if is_traced(lengths) else _packed(lengths, pace.tracks)
    cut_count = max(min(pace.tracks, power_of_two_below(rows // _SHORTEST_CUT_TRACK)), 2)
    cut_steps = -(-rows // cut_count)
    is_cut = pace.cutting <= 0 or pace.cutting * rows + 2 * (cut_steps + _SHORTEST_CUT_TRACK) < steps
    if is_cut:
        count, steps = cut_count, cut_steps
    steps = -(-bucket(count * steps) // count)

    xp, sequence = namespace(lengths), sequence_of_rows(lengths, rows)
    row = xp.arange(rows, dtype=np.int32)
    place = row - (xp.cumsum(lengths, dtype=np.int32) - lengths)[sequence]
    slots = (
        row % steps * count + row // steps if is_cut or firsts is None else firsts[sequence] + place * count
    )

    def scattered(values: Any, padding: Any) -> Any:
        filled = xp.full(steps * count, padding, values.dtype)
        if xp is jnp:
            return filled.at[slots].set(values)
        filled[slots] = values
        return filled

    progress = (place.astype(np.float32) + 0.5) / lengths.astype(np.float32)[sequence]
    per_slot = scattered(row >= 0, False), scattered(place == 0, True), scattered(progress, 0)
    return Folding(
        Tracks(*per_slot, count, -(-len(lengths) // count), bool(is_cut)), slots, scattered(row, 0)
    )


def _packed(lengths: np.ndarray, most_tracks: int) -> tuple[int, int, np.ndarray]:
    """Deal sequences out, longest first and back and forth. Give the tracks, their steps and first slots."""
    n = len(lengths)
    depth = -(-n // min(most_tracks, int(lengths.sum() / lengths.max() + 0.5)))
    count = -(-n // depth)
    dealt = np.full((depth, count), n)
    dealt.flat[:n] = np.argsort(-lengths, kind="stable")
    dealt[1::2] = dealt[1::2, ::-1]
    sizes = np.append(lengths, 0)[dealt]
    ends = np.cumsum(sizes, axis=0)
    firsts = np.zeros(n + 1, np.int32)
    firsts[dealt] = (ends - sizes) * count + np.arange(count)
    return count, int(ends.max()), firsts[:n]
