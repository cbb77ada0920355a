"""Starts for a mixture or an HMM: a partition of the rows, fresh or moved from a fit, and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.data.layout.rows import Data, Rows
from latentmix.models.base.abilities import (
    Draw,
    RepairOptions,
)
from latentmix.models.base.model import has_users_density
from latentmix.models.starts import wide
from latentmix.models.starts.assignments import Assignments, Move, Points
from latentmix.models.starts.moves import random_move
from latentmix.models.starts.partitions import draw_partition, partition_with_noise, varied_size
from latentmix.models.starts.repairs import (
    Repair,
    covering_clump,
    covering_outliers,
    covering_spell,
    splitting,
)
from latentmix.numerics.batching import any_lane, select, take
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.probability import normalise, one_hot
from latentmix.parameters.fixed import Fixed

# A user's `init` divides by each component's weight, so none gets exactly zero.
_STRAY_SHARE = 1e-6
# An error in the log-densities that cannot mislead a move.
_ROUGH_ERROR = 0.1
# Data is wide if it has at least this many columns, and the model has at least this many parameters for each
# row, but at most this many for each component and column.
_WIDE_COLUMNS, _WIDE_PER_ROW, _WIDE_PER_CELL = 64, 4, 32
_SETTLED, _MOST_START_PASSES = 1e-8, 20


@dataclass(frozen=True)
class Starter:
    parts: Any
    """The `Composite` to be started."""

    @property
    def family(self) -> Any:
        return self.parts.family

    @property
    def k(self) -> int:
        return self.parts.k

    def all_coordinates(self, rows: Rows) -> Rows:
        coordinates = rows._replace(x=self.family._start_coordinates(rows), covariates=None, gaps=0)
        if coordinates.is_sparse:
            return coordinates
        coordinates = coordinates._replace(gaps=1)
        return coordinates._replace(x=coordinates.filled(coordinates.means()[:, None]), gaps=0)

    def start_coordinates(self, sample: Rows) -> Rows:
        rows = self.all_coordinates(sample)
        return rows._replace(x=wide.start_coordinates(rows.x, rows.weights, self.k))

    def move(self, draw: Draw, sample: Rows, fixed: Fixed) -> Move:
        """A fresh start is a move that places every row."""
        (key, number, parent, _), size = draw, self.parts.n_used
        if parent is not None and parent.move is not None:
            return parent.move
        if self.family._is_posterior and sample.labels is None and not fixed:
            # A spare component can settle on a few rows, where the bound would be higher without it.
            size = varied_size(number, size)
        coordinates, used = self.start_coordinates(sample), self.parts.latents[0].used

        def fresh() -> Move:
            is_flat = self.family._flat_components(self.k)
            if is_flat.any() and not is_flat.all() and sample.labels is None:
                return Move.to_partition(partition_with_noise(key, number, coordinates, is_flat), self.k)
            labels = draw_partition(key, number, coordinates, self.k, self.parts.n_used, size)
            if self.family._has_prior_locations:
                # A random partition would seldom number its parts as the prior does.
                at_prior = self.parts.as_mixture(self.parts.neutral(sample.x.dtype))
                scores = map_blocks(at_prior.scores, sample, at_prior.floats_per_row * sample.lanes, axis=-1)
                labels = jnp.where(number == 0, scores.argmax(0).astype(labels.dtype), labels)
            return Move.to_partition(labels, self.k)

        if parent is None or self.k == 1:
            return fresh()

        def moved() -> Move:
            fits = jax.tree.map(lambda *leaves: jnp.stack(leaves), parent.params, parent.donor)
            both = jax.lax.map(
                lambda params: Assignments.of(self.parts.as_mixture(params), sample, used), fits
            )
            return random_move(key, Points.of(coordinates.x, sample), take(both, 0), take(both, 1), used)

        return jax.lax.cond(any_lane(parent.is_known), moved, fresh)

    def repairs(self, key: Array, params: Any, sample: Rows, options: RepairOptions) -> list[Repair]:
        points, used = Points.of(self.start_coordinates(sample).x, sample), self.parts.latents[0].used

        def assigned(fast: bool) -> Assignments:
            return Assignments.of(self.parts.as_mixture(params, fast), sample, used)

        # The fast kernel leaves out terms that tell how well a row is explained.
        if options.try_fast and not options.looks_for_rare:
            is_rough = any_lane(~(self.family._fast_error(params[-1]).max() < _ROUGH_ERROR))
            fitted = jax.lax.cond(is_rough, lambda: assigned(False), lambda: assigned(True))
        else:
            fitted = assigned(False)
        overfit = options.row_weight * (self.parts.cost(len(sample.x)).parameters / self.k / 2)
        repairs = [splitting(key, points, fitted, used, overfit)]
        if options.looks_for_rare:
            repairs += [covering_outliers(points, fitted, used), covering_clump(points, fitted, used)]
            repairs += [covering_spell(points, fitted, used, sample.tracks)] if sample.tracks else []
        return repairs

    def from_move(self, draw: Draw, move: Move, sample: Rows, base: Any, fixed: Fixed) -> Any:
        weights = jnp.where(move.is_left_out, _STRAY_SHARE, 1) * sample.weights
        rows, parent = sample._replace(tracks=None, partition=move.labels, weights=weights), draw.parent
        if parent is not None and self._is_wide(sample):
            rows = rows._replace(
                partition=self._cross_validated(draw, rows, base, fixed), weights=sample.weights
            )
        if parent is None or self._is_wide(sample):
            return self.from_labels(draw.key, base, rows, fixed, is_rough=draw.try_fast)
        # In many columns, exact passes would take longer than the climb that follows.
        is_rough = draw.try_fast and len(sample.x) >= _WIDE_COLUMNS
        joint = self.parts.as_mixture(parent.params, is_rough)
        is_open = self.parts.latents[0].used & ~move.dissolved

        def assign(per_row: tuple[Rows, Array]) -> Array:
            block, is_placed = per_row
            resp, _ = normalise(jnp.where(is_open[:, None], joint.scores(block), -jnp.inf))
            is_soft = ~is_placed & ~jnp.isnan(resp[0])
            return jnp.where(is_soft[None], resp, one_hot(block.starting_labels, self.k, resp.dtype))

        def collected(params: Any, fast: bool) -> Any:
            return self.parts.collect(params, rows, assign, (rows, move.is_placed), fast)

        return self._fitted_to(collected, self._seeded(draw.key, base, rows, fixed), rows, fixed, is_rough)

    def _is_wide(self, sample: Rows) -> bool:
        """Whether EM would hardly move a row. Part of a component's rows must still be able to fit it."""
        (d, n), parameters = sample.x.shape, self.parts.cost(len(sample.x)).parameters
        is_plain = (
            not self.family._needs_seed and not has_users_density(self.parts.model) and sample.labels is None
        )
        return (
            is_plain and d >= _WIDE_COLUMNS and _WIDE_PER_ROW * n <= parameters <= _WIDE_PER_CELL * self.k * d
        )

    def _cross_validated(self, draw: Draw, rows: Rows, base: Any, fixed: Fixed) -> Int[Array, "rows"]:
        def scores_of(labels: Array, weights: Array) -> Array:
            kept = rows._replace(partition=labels, weights=weights)
            params = self.from_labels(draw.key, base, kept, fixed, is_rough=draw.try_fast)
            joint = self.parts.as_mixture(params, draw.try_fast)
            scores = map_blocks(joint.scores, rows, joint.floats_per_row * rows.lanes, axis=-1)
            return jnp.where(self.parts.latents[0].used[:, None], scores, -jnp.inf)

        return wide.cross_validated(draw.key, rows.starting_labels, rows.weights, scores_of)

    def from_labels(self, key: Array, base: Any, rows: Data, fixed: Fixed, **options: bool) -> Any:
        assign = partial(one_hot, k=self.k, dtype=rows.outline.x.dtype)

        def collected(params: Any, fast: bool) -> Any:
            return rows.total(
                lambda part: self.parts.collect(params, part, assign, part.starting_labels, fast)
            )

        return self._fitted_to(
            collected, self._seeded(key, base, rows.outline, fixed), rows, fixed, **options
        )

    def _fitted_to(
        self,
        collected: Callable[[Any, bool], Any],
        seeded: Any,
        rows: Data,
        fixed: Fixed,
        is_rough: bool = False,
        settle: bool = False,
    ) -> Any:
        """With `settle`, the passes go on until nothing is left of `seeded`, which depends on a sample."""

        def step(params: Any, fast: bool = False) -> Any:
            return self.parts.start_step(params, collected(params, fast), fixed)

        passes = self.parts.cost(len(rows.outline.x)).start_passes
        if is_rough and passes == 2 and not fixed:
            # The fast kernel is accurate for neutral parameters, which are as wide as the data. Its rounding
            # can leave a narrow component too wide, which does no harm in a rough start.
            return step(seeded, True)
        if not settle or passes == 1:
            return jax.lax.fori_loop(0, passes, lambda _, params: step(params), seeded)

        def measured_step(carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            taken, was_moving, old = carried
            new = select(was_moving, step(old), old)
            gain = sum(
                (shares * steps**2).sum() for steps, shares in self.parts.changes(old, new, rows.outline)
            )
            return taken + 1, (taken + 1 < passes) | (gain > _SETTLED), new

        def turn(_: Array, carried: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            return jax.lax.cond(any_lane(carried[1]), measured_step, lambda carried: carried, carried)

        # A loop of set length has a reverse derivative.
        return jax.lax.fori_loop(0, _MOST_START_PASSES, turn, (jnp.int32(0), jnp.array(True), seeded))[2]

    def _seeded(self, key: Array, base: Any, rows: Rows, fixed: Fixed) -> Any:
        """The part of a start from a partition that statistics cannot give."""
        if not (self.family._needs_seed or has_users_density(self.parts.model)):
            return base
        members = one_hot(rows.starting_labels, self.k, rows.x.dtype)
        resp = jnp.maximum(members, _STRAY_SHARE) * rows.weights[None]
        return self.parts.with_family(
            base, self.family._seed(key, base[-1], rows, resp, self.parts.fixed_by_part(fixed)[-1])
        )
