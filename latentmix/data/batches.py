"""Random minibatches. The weighted sums of each are unbiased for those of all the rows."""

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
        is_present = rows.weights > 0
        (present,) = jnp.nonzero(is_present, size=len(is_present))
        return Batches(jax.random.fold_in(key, _STREAM), present, is_present.sum(dtype=jnp.int32))

    def per_epoch(self, size: int) -> Int[Array, ""]:
        return -(-self.n_present // size)

    def draw(self, rows: Rows, size: int, number: Int[Array, ""]) -> Rows:
        """One row from each of `size` runs of rows, so that a table sorted by cluster is covered evenly.

        An epoch goes once round each run, from a random place in it. That takes no shuffle, and its
        errors cancel over the epoch as those of independent draws would not.
        """
        size = min(size, len(self.present))
        turns, (length, longer) = self.per_epoch(size), jnp.divmod(self.n_present, size)
        runs = jnp.arange(size, dtype=jnp.int32)
        firsts = jax.random.randint(
            jax.random.fold_in(self.key, number // turns), (size,), 0, turns, jnp.int32
        )
        places = (firsts + number % turns) % turns
        is_inside = places < jnp.where(runs < longer, length + 1, length)
        batch = rows.take(
            self.present[jnp.where(is_inside, runs * length + jnp.minimum(runs, longer) + places, 0)]
        )
        return batch._replace(weights=jnp.where(is_inside, batch.weights * turns.astype(rows.x.dtype), 0))
