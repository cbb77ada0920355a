"""Fold sequences into tracks of equal length, which one loop over time walks side by side.

A track holds whole sequences one after another, so no sequence is padded to another's length. Or the
rows are cut into equal tracks wherever that falls, and a model must then carry its messages across the cuts.
Slot `t * count + i` holds step t of track i.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.input.sequences import sequence_of_rows
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import (
    LARGEST_BUCKET,
    SPARE_IN_ONE_PASS,
    bucket,
    power_of_two_above,
    power_of_two_below,
)
from latentmix.numerics.pytree import Record, static

_SHORTEST_CUT_TRACK, _FEWEST_SLOTS = 16, 32


class ScanCosts(NamedTuple):
    """What a model's loop over time costs, from which the folding is chosen."""

    tracks: int
    """The most that are worth walking side by side."""
    cutting: float = math.inf
    """What cuts add for each row, in turns of the loop. At zero or less, even short sequences are cut."""
    tracks_per_root: float | None = None
    """If given, sequences are cut into about this times sqrt(rows) tracks, whatever `tracks` is."""
    fewest_cut_steps: int = 0
    """A shorter loop is cut only if `cutting` is zero or less."""

    def cut_tracks(self, rows: int) -> int:
        most = self.tracks if self.tracks_per_root is None else int(self.tracks_per_root * rows**0.5)
        return max(power_of_two_below(min(most, rows // _SHORTEST_CUT_TRACK)), 2)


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
    span: int | None = static(default=None)
    """If known, a number of tracks in a row among which some sequence is sure to start."""
    first: Any = None
    """For sequences that continue: their first state, in place of the model's, with slots on the last axis.

    That first step is a missing one, which stands for the last step of the block before.
    """
    covariates_at_gaps: bool = static(default=False)
    """Whether a missing step keeps its own covariates."""

    @property
    def first_weights(self) -> Float[Array, "slots"]:
        """The weight of each step whose state is drawn from the model's first state."""
        return jnp.where(self.starts & (self.first is None), self.weights, 0)

    @property
    def pair_weights(self) -> Float[Array, "slots"]:
        """The weight of the transition into each step."""
        return jnp.where(self.starts, 0, self.weights)

    def before(self, values: Float[Array, "*shape slots"]) -> Array:
        """The values of the step before each, which at a start belongs to another sequence."""
        last = jnp.roll(values[..., -self.count :], 1, axis=-1)
        return jnp.concatenate([last, values[..., : -self.count]], axis=-1)

    def after(self, values: Float[Array, "*shape slots"]) -> Array:
        """Likewise those of the next step."""
        first = jnp.roll(values[..., : self.count], -1, axis=-1)
        return jnp.concatenate([values[..., self.count :], first], axis=-1)

    def latest(self, values: Float[Array, "d slots"], is_known: Bool[Array, "d slots"]) -> Array:
        """At each step, its sequence's latest known value, or else that of its first step."""
        d, count = len(values), self.count
        values, counts = (
            own.reshape(d, -1, count).mT.reshape(d, -1) for own in (values, is_known | self.starts[None])
        )
        places = jax.lax.cummax(jnp.where(counts, jnp.arange(values.shape[1], dtype=jnp.int32)[None], 0), 1)
        return jnp.take_along_axis(values, places, 1).reshape(d, count, -1).mT.reshape(d, -1)

    def trailing(self, is_seen: Bool[Array, "slots"]) -> Bool[Array, "slots"]:
        """The steps after their sequence's last observed one."""
        is_seen, starts = (own.reshape(-1, self.count).T.ravel() for own in (is_seen, self.starts))
        places, end = jnp.arange(len(is_seen), dtype=jnp.int32), len(is_seen)
        next_seen, last_step = (
            jax.lax.cummin(jnp.where(flags, places, end), reverse=True)
            for flags in (is_seen, jnp.roll(starts, -1).at[-1].set(True))
        )
        return (next_seen > last_step).reshape(self.count, -1).T.ravel()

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


class Grid(NamedTuple):
    """The shape of a folding. See `Tracks`."""

    tracks: int
    steps: int
    depth: int
    is_cut: bool
    span: int | None = None


def fold(lengths: Any, rows: int, scan_costs: ScanCosts) -> Folding:
    """For one pass, as in scoring."""
    return fold_into(lengths, rows, shared_grid(lengths, rows, scan_costs, SPARE_IN_ONE_PASS))


def shared_grid(lengths: Any, rows: int, scan_costs: ScanCosts, spare: int) -> Grid:
    """A shape in powers of two, which suits many other lengths too, if that adds at most `spare` slots."""
    own = common_grid([lengths], rows, scan_costs)
    if not spare or is_traced(lengths) or rows > LARGEST_BUCKET:
        return own
    n, most_tracks = power_of_two_above(len(lengths)), power_of_two_below(scan_costs.tracks)
    if own.is_cut:
        slots = bucket(rows, spare)
        count = scan_costs.cut_tracks(slots)
        return Grid(count, slots // count, -(-n // count), True)
    # With a track for each sequence, the shape depends only on their number and the longest.
    for count in min(n, most_tracks), min(power_of_two_above(own.tracks), most_tracks):
        steps = power_of_two_above(max(_dealt(lengths, count)[0], _FEWEST_SLOTS // count))
        if count * steps <= own.tracks * own.steps + spare:
            return Grid(count, steps, -(-n // count), False)
    return own


def common_grid(groups: list[Any], rows: int, scan_costs: ScanCosts) -> Grid:
    """A shape for each of these groups of lengths, which have at most `rows` rows.

    It packs whole sequences, or cuts them where that is faster.
    """
    # Lengths that are traced can only stay in one track, or be cut.
    count, steps, n = 1, rows, max(map(len, groups))
    if not is_traced(groups):
        depth = -(-n // min(scan_costs.tracks, int(rows / max(map(np.max, groups)) + 0.5)))
        count = -(-n // depth)
        steps = max(_dealt(lengths, count)[0] for lengths in groups)
    cut_count = scan_costs.cut_tracks(rows)
    cut_steps = -(-rows // cut_count)
    turns_if_cut = scan_costs.cutting * rows + 2 * (cut_steps + _SHORTEST_CUT_TRACK)
    is_cut = scan_costs.cutting <= 0 or max(turns_if_cut, scan_costs.fewest_cut_steps) < steps
    if is_cut:
        count, steps = cut_count, cut_steps
    grid = Grid(count, bucket(count * steps) // count, -(-n // count), bool(is_cut))
    if not is_cut or scan_costs.tracks_per_root is None or is_traced(groups):
        return grid
    # Forward and backward messages only need to cross the tracks of one sequence. A GPU has so many tracks
    # that it pays to compile that limit into the program.
    longest = int(max(map(np.max, groups)))
    return grid._replace(span=power_of_two_above(-(-longest // grid.steps) + 1))


def fold_into(lengths: Any, rows: int, grid: Grid) -> Folding:
    count, steps, depth, is_cut, span = grid
    xp, sequence = namespace(lengths), sequence_of_rows(lengths, rows)
    row = xp.arange(rows, dtype=np.int32)
    place = row - (xp.cumsum(lengths, dtype=np.int32) - lengths)[sequence]
    if is_cut or is_traced(lengths):
        slots = row % steps * count + row // steps
    else:
        slots = _dealt(lengths, count)[1][sequence] + place * count

    def scattered(values: Any, padding: Any) -> Any:
        filled = xp.full(steps * count, padding, values.dtype)
        if xp is jnp:
            return filled.at[slots].set(values)
        filled[slots] = values
        return filled

    progress = (place.astype(np.float32) + 0.5) / lengths.astype(np.float32)[sequence]
    per_slot = scattered(row >= 0, False), scattered(place == 0, True), scattered(progress, 0)
    return Folding(Tracks(*per_slot, count, depth, is_cut, span), slots, scattered(row, 0))


def _dealt(lengths: np.ndarray, count: int) -> tuple[int, np.ndarray]:
    """Deal sequences out, longest first and back and forth. Give the steps needed, and their first slots."""
    n = len(lengths)
    depth = -(-n // count)
    dealt = np.full((depth, count), n)
    dealt.flat[:n] = np.argsort(-lengths, kind="stable")
    dealt[1::2] = dealt[1::2, ::-1]
    sizes = np.pad(lengths, (0, 1))[dealt]
    ends = np.cumsum(sizes, axis=0)
    firsts = np.zeros(n + 1, np.int32)
    firsts[dealt] = (ends - sizes) * count + np.arange(count)
    return int(ends.max()), firsts[:n]
