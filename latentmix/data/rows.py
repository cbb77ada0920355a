"""Weighted rows in the layout that kernels read."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.numerics.blocks import map_blocks, sum_blocks
from latentmix.numerics.probability import inverse_cdf
from latentmix.numerics.pytree import Record, static

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Rows(Record):
    """A data set, or one block of it. Rows lie on the last axis, along which kernels vectorise."""

    x: Float[Array, "columns rows"]
    weights: Float[Array, "rows"]
    lanes: int = static(default=1)
    """How many restarts read these rows at once. More of them get shorter blocks."""

    @classmethod
    def unweighted(cls, x: Float[Array, "columns rows"]) -> "Rows":
        return cls(x, jnp.ones(x.shape[1], x.dtype))

    def sum(self, function: Callable[..., Any], *per_row: Array, per_lane: int, shared: int = 0) -> Any:
        """Sum `function(block, *blocks_of_per_row)` over blocks.

        `per_lane` and `shared` count the temporaries of one row: those that each restart
        needs for itself, and those that serve all.
        """

        def on_block(arrays: Any, fresh: Array) -> Any:
            block, rest = arrays
            return function(block._replace(weights=jnp.where(fresh, block.weights, 0)), *rest)

        return sum_blocks(on_block, (self, per_row), per_lane * self.lanes + shared)

    def map(self, function: Callable[[Array], Array], *, per_lane: int) -> Array:
        """`function(block.x)` over blocks, for results with rows on their last axis."""
        return map_blocks(function, self.x, per_lane * self.lanes, axis=-1)

    def limits(self) -> Float[Array, "2 columns"]:
        """Each column's lowest and highest value, or NaN if it has one."""
        return self.x[jnp.arange(len(self.x))[None], self._extremes()]

    def _extremes(self) -> Int[Array, "2 columns"]:
        # Unlike `min` and `max` on a CPU, these always find a NaN.
        return jnp.stack([self.x.argmin(1), self.x.argmax(1)])

    def representatives(self, count: int) -> Int[Array, "count"]:
        """One row from each of `count` strata of equal weight.

        Strata cover a table that is sorted by cluster, and uneven offsets one that is periodic.
        """
        strata = np.arange(count)
        quantiles = (strata + (0.5 + strata * _GOLDEN_RATIO) % 1) / count
        return inverse_cdf(self.weights, jnp.asarray(quantiles, self.weights.dtype))

    def sample(self, count: int) -> "Rows":
        """About `count` rows that stand for all of them in initialisation.

        Each column's extremes come along at their own weight. A start that had not seen a gross
        outlier would leave it to wreck a component.
        """
        rows = len(self.weights)
        if rows <= count:
            return self
        drawn = self.representatives(count)
        extremes = self._extremes().ravel().astype(drawn.dtype)
        share = self.weights.sum() / count
        weights = [jnp.full(count, share), jnp.minimum(self.weights[extremes], share)]
        return self._replace(
            x=self.x[:, jnp.concatenate([drawn, extremes])], weights=jnp.concatenate(weights)
        )
