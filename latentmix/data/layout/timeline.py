"""Sequences folded for inference, with the way back to the user's order."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.input.cells import gaps_of
from latentmix.data.input.sequences import are_lengths_valid, in_slots, sequence_of_rows, with_step_before
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import pad_rows
from latentmix.data.layout.tracks import ScanCosts, Tracks, fold
from latentmix.data.layout.transposing import lay_out
from latentmix.numerics.batching import any_lane, is_traced, namespace
from latentmix.numerics.blocks import LARGEST_BUCKET, SPARE_IN_ONE_PASS, bucket
from latentmix.numerics.devices.segments import segment_sums
from latentmix.numerics.pytree import Record, static

_RUN = 256


class Timeline(Record):
    """Results for rows and for sequences are padded, so that similar sizes share a program."""

    x: Float[Array, "slots columns"]
    covariates: Float[Array, "slots p"] | None
    folded: Tracks
    slots: Int[Array, "rows"]
    sequences: Int[Array, "rows"]
    """Of each row. Padding has one of its own."""
    last_slots: Int[Array, "sequences"]
    is_valid: Bool[Array, "#sequences"]
    gaps: int = static()

    @classmethod
    def of(cls, x: Any, covariates: Any, lengths: Any, scan_costs: ScanCosts) -> "Timeline":
        rows, n = len(x), len(lengths)
        folding, xp = fold(lengths, rows, scan_costs), namespace(lengths)
        last_slots = folding.slots[xp.cumsum(lengths) - 1]
        padded = rows if rows > LARGEST_BUCKET else len(folding.sources)
        return cls(
            *jax.tree.map(folding.arranged, (x, covariates)),  # type: ignore[call-arg]
            folding.tracks,
            pad_rows(folding.slots, padded),
            xp.pad(sequence_of_rows(lengths, rows), (0, padded - rows), constant_values=n),
            pad_rows(last_slots, n if n == 1 else bucket(n, SPARE_IN_ONE_PASS)),
            are_lengths_valid(lengths, rows),
            gaps_of(x, but_empty_rows=True),
        )

    @classmethod
    def continuing(
        cls, belief: Any, x: Any, covariates: Any, lengths: Any, scan_costs: ScanCosts
    ) -> "Timeline":
        """Of sequences that go on from a `belief`, which has them on its first axis."""
        rows, n = len(x), len(lengths)
        x, covariates = with_step_before(x, lengths, np.nan), with_step_before(covariates, lengths, 0)
        longer, xp = cls.of(x, covariates, lengths + 1, scan_costs), namespace(lengths)
        first = in_slots(belief, lengths + 1, rows + n, fold(lengths + 1, rows + n, scan_costs).arranged)
        # The added steps have no results.
        sequences, padded = sequence_of_rows(lengths, rows), len(longer.slots)
        is_known = reduce(and_, [(leaf == leaf).reshape(n, -1).all(1) for leaf in jax.tree.leaves(belief)])
        return longer._replace(
            folded=longer.folded._replace(first=first),
            slots=pad_rows(longer.slots[xp.arange(rows, dtype=np.int32) + sequences + 1], padded),
            sequences=xp.pad(sequences, (0, padded - rows), constant_values=n),
            is_valid=pad_rows(is_known, len(longer.last_slots)) & longer.is_valid,
        )

    @property
    def tracks(self) -> Tracks:
        return self.folded._replace(weights=self.folded.weights.astype(self.x.dtype))

    @property
    def rows(self) -> Rows:
        """As in a fit: a missing step has no weight, and holds a copy of another."""
        weights = jnp.where(jnp.isnan(self.x).all(1), 0, self.tracks.weights)
        x, covariates = jax.tree.map(lambda matrix: lay_out(matrix, weights), (self.x, self.covariates))
        return Rows(x, weights, covariates, gaps=self.gaps, tracks=self.tracks)

    @property
    def raw_rows(self) -> Rows:
        """With the missing steps as they are."""
        covariates = None if self.covariates is None else self.covariates.T
        return Rows.unweighted(self.x.T, covariates=covariates, gaps=self.x.shape[1])

    def per_row(self, per_slot: Array) -> Array:
        """From (..., slots) to (rows, ...)."""
        return jnp.moveaxis(per_slot, -1, 0)[self.slots]

    def filled(self, guesses: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        x = self.x[self.slots]
        return jnp.where(jnp.isnan(x), guesses, x)

    def at_ends(self, per_slot: Array) -> Array:
        """From (..., slots) to (sequences, ...)."""
        return jnp.moveaxis(per_slot, -1, 0)[self.last_slots]

    def totals(self, per_slot: Float[Array, "slots"]) -> Float[Array, "sequences"]:
        """Sums in runs of runs, as one running total would lose a long sequence's digits."""
        values, n = self.per_row(per_slot), len(self.last_slots)
        owners, runs = self.sequences, jnp.arange(len(values), dtype=jnp.int32)
        for _ in range(2):
            runs = runs // _RUN
            pieces, size = owners + runs, n + 1 + len(self.slots) // _RUN
            values = segment_sums(values, pieces, size)
            owners, runs = (jnp.zeros(size, jnp.int32).at[pieces].max(ids) for ids in (owners, runs))
        return jnp.where(self.is_valid, segment_sums(values, owners, n), jnp.nan)

    def is_defined(self, log_probs: Float[Array, "slots"]) -> Bool[Array, "sequences"]:
        """Whether a sequence has a posterior: it has none if it is impossible."""
        return jnp.isfinite(self.totals(jax.lax.stop_gradient(log_probs)))


class Layout(NamedTuple):
    """A timeline for a scan that some values make inaccurate. If those are traced, it has one in reserve."""

    timeline: Timeline
    uncut: Timeline | None = None
    must_not_cut: Any = False

    @classmethod
    def of(
        cls, lay_out: Callable[[ScanCosts], Timeline], costs: ScanCosts, must_not_cut: Callable[[], Any]
    ) -> "Layout":
        timeline = lay_out(costs)
        flag = timeline.folded.is_cut and must_not_cut()
        if not is_traced(flag) and not flag:
            return cls(timeline)
        uncut, size = lay_out(costs._replace(cutting=math.inf)), len(timeline.slots)
        if not is_traced(flag):
            return cls(uncut)
        padded_alike = uncut._replace(slots=pad_rows(uncut.slots[:size], size), sequences=timeline.sequences)
        return cls(timeline, padded_alike, flag)

    def run(self, function: Callable[[Timeline], Any]) -> Any:
        if self.uncut is None:
            return function(self.timeline)
        branches = partial(function, self.uncut), partial(function, self.timeline)
        return jax.lax.cond(any_lane(self.must_not_cut), *branches)
