"""Random minibatches. The weighted sums of each are unbiased for those of all the rows.

For sequences, what is drawn is whole tracks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.data.rows import Rows

# Starts fold their own numbers into the same key.
_STREAM = 2**31 - 1


class Batches(NamedTuple):
    key: Array
    present: Int[Array, "rows"]
    """The positions of the rows of positive weight, then padding."""
    n_present: Int[Array, ""]

    @staticmethod
    @jax.jit
    def of(rows: Rows, key: Array) -> "Batches":
        is_present = (
            rows.weights > 0 if rows.tracks is None else rows.tracks.grid(rows.tracks.weights > 0).any(0)
        )
        (present,) = jnp.nonzero(is_present, size=len(is_present))
        return Batches(jax.random.fold_in(key, _STREAM), present, is_present.sum(dtype=jnp.int32))

    def per_epoch(self, rows: Rows, size: int) -> Int[Array, ""]:
        return -(-self.n_present // self._drawn(rows, size))

    def draw(self, rows: Rows, size: int, number: Int[Array, ""]) -> Rows:
        """One row from each of `size` runs of rows, so that a table sorted by cluster is covered evenly.

        An epoch goes once round each run, from a random place in it. That takes no shuffle, and its
        errors cancel over the epoch as those of independent draws would not.
        """
        turns, size = self.per_epoch(rows, size), self._drawn(rows, size)
        length, longer = jnp.divmod(self.n_present, size)
        runs = jnp.arange(size, dtype=jnp.int32)
        firsts = jax.random.randint(
            jax.random.fold_in(self.key, number // turns), (size,), 0, turns, jnp.int32
        )
        places = (firsts + number % turns) % turns
        is_inside = places < jnp.where(runs < longer, length + 1, length)
        drawn = self.present[jnp.where(is_inside, runs * length + jnp.minimum(runs, longer) + places, 0)]
        factors = jnp.where(is_inside, turns.astype(rows.x.dtype), 0)
        if rows.tracks is not None:
            drawn = rows.tracks.grid(jnp.arange(len(rows.weights)))[:, drawn].ravel()
            factors = jnp.tile(factors, len(drawn) // size)
        batch = rows.take(drawn)
        tracks = batch.tracks and batch.tracks._replace(weights=batch.tracks.weights * factors, count=size)
        return batch._replace(weights=batch.weights * factors, tracks=tracks)

    def _drawn(self, rows: Rows, size: int) -> int:
        return min(size if rows.tracks is None else -(-size // rows.tracks.depth), len(self.present))
