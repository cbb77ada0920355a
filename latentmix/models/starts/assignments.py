"""How a fit assigns the rows of a sample, and a move from there to a new start."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.models.base.objective import Joint
from latentmix.models.kmeans.lloyd import cluster_sums
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.probability import first_minimum, one_hot

LARGEST_LEAD = 1e30
"""In nats. It stands for infinity, where only one component can explain a row."""


class Assignments(NamedTuple):
    best: Int[Array, "rows"]
    second: Int[Array, "rows"]
    score: Float[Array, "rows"]
    """The log joint density of the row and its best component."""
    lead: Float[Array, "rows"]
    """What the row would lose without that component."""

    @classmethod
    def of(cls, joint: Joint, rows: Rows, used: Bool[Array, "k"]) -> "Assignments":
        def on_block(block: Rows) -> Assignments:
            scores = jnp.nan_to_num(joint.scores(block), nan=-jnp.inf)
            costs = jnp.where(used[:, None], -jnp.clip(scores, -LARGEST_LEAD, LARGEST_LEAD), jnp.inf)
            best, lowest = first_minimum(costs)
            second, next_lowest = first_minimum(jnp.where(one_hot(best, len(used), bool), jnp.inf, costs))
            return cls(best, second, -lowest, jnp.minimum(next_lowest - lowest, LARGEST_LEAD))

        return map_blocks(on_block, rows._replace(tracks=None), joint.floats_per_row * rows.lanes, axis=-1)

    def without(self, dissolved: Bool[Array, "k"]) -> Int[Array, "rows"]:
        return jnp.where(dissolved[self.best], self.second, self.best)


class Points(NamedTuple):
    """The rows of a sample as a start sees them, in coordinates where Euclidean distance suits the model."""

    x: Float[Array, "d rows"]
    weights: Float[Array, "rows"]
    is_complete: Bool[Array, "rows"]
    """The missing cells of other rows are filled in, which makes those rows look closer than they are."""

    @classmethod
    def of(cls, coordinates: Float[Array, "d rows"], sample: Rows) -> "Points":
        present = sample.weights > 0
        is_complete = present & ~sample.missing.any(0) if sample.gaps else present
        return cls(coordinates, sample.weights, jnp.where(is_complete.any(), is_complete, present))

    def totals(
        self, labels: Int[Array, "rows"], k: int, values: Float[Array, "m rows"]
    ) -> Float[Array, "m k"]:
        """Weighted sums by component."""

        def on_block(block: Rows, own: Array) -> Array:
            return cluster_sums(own, k, block.x, block.weights).first.T

        return Rows(values, self.weights).sum(on_block, labels, per_lane=k + len(values))


class Move(NamedTuple):
    """A start that varies a fit. Rows that it does not place keep their responsibilities."""

    labels: Int[Array, "rows"]
    """The component of a placed row, and the likeliest one of any other."""
    is_placed: Bool[Array, "rows"]
    dissolved: Bool[Array, "k"]
    """These components get only the rows that are placed in them."""
    is_left_out: Bool[Array, "rows"]
    """These rows have no say in the start, so the first E-step assigns them afresh."""

    @classmethod
    def to_partition(cls, labels: Int[Array, "rows"], k: int) -> "Move":
        return cls(labels, jnp.ones(len(labels), bool), jnp.zeros(k, bool), jnp.zeros(len(labels), bool))

    @classmethod
    def refilling(
        cls, fitted: Assignments, dissolved: Bool[Array, "k"], is_placed: Bool[Array, "rows"], targets: Array
    ) -> "Move":
        labels = jnp.where(is_placed, targets, fitted.without(dissolved)).astype(jnp.int32)
        return cls(labels, is_placed, dissolved, jnp.zeros_like(is_placed))
