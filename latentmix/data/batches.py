"""Random minibatches whose weighted sums are unbiased for those of all the rows."""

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

    def draw(self, rows: Rows, size: int, number: Int[Array, ""]) -> Rows:
        """One row from each of `size` runs of rows, so a table sorted by cluster is covered evenly."""
        strata = jnp.arange(min(size, len(self.present)) + 1, dtype=jnp.int32)
        length, longer = jnp.divmod(self.n_present, len(strata) - 1)
        edges = strata * length + jnp.minimum(strata, longer)
        drawn = jax.random.randint(
            jax.random.fold_in(self.key, number), (len(strata) - 1,), edges[:-1], edges[1:], jnp.int32
        )
        batch = rows.take(self.present[jnp.minimum(drawn, self.n_present - 1)])
        return batch._replace(weights=batch.weights * jnp.diff(edges).astype(batch.weights.dtype))
