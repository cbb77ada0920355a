"""Random minibatches. The weighted sums of each are unbiased for those of all the rows.

For sequences, what is drawn is whole tracks.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from latentmix.data.layout.rows import Rows

OnBatch = Callable[[Any, Any, Float[Array, ""]], Any]
"""From what is carried, a batch and the share of the data that it is, to what is carried on."""


def over_batches(
    rows: "Rows",
    function: OnBatch,
    carry: Any,
    size: int,
    key: Array,
    share: Any = 1.0,
    agreed: Callable[[Array], Array] = jnp.asarray,
) -> Any:
    """One epoch over rows that are some `share` of the data. Devices take an `agreed` number of turns."""
    turns, batch = _epoch(rows, size, key, agreed)
    share = share / turns.astype(rows.x.dtype)
    return jax.lax.fori_loop(
        jnp.int32(0), turns, lambda number, carry: function(carry, batch(number, 1 / share), share), carry
    )


def one_batch(rows: "Rows", size: int, key: Array) -> "Rows":
    """A batch that is weighted to stand for these rows."""
    turns, batch = _epoch(rows, size, key, lambda turns: jnp.maximum(turns, 1))
    return batch(jnp.int32(0), turns.astype(rows.x.dtype))


def _epoch(
    rows: "Rows", size: int, key: Array, agreed: Callable[[Array], Array]
) -> tuple[Array, Callable[[Array, Array], "Rows"]]:
    """How many batches there are, and a function from a batch's number and a factor on its weights to it.

    A batch has one row from each of `size` runs of rows, so that a table sorted by cluster is covered evenly.
    An epoch goes once round each run, from a random place in it. That takes no shuffle, and its errors
    cancel over the epoch as those of independent draws would not.
    """
    tracks = rows.tracks
    is_present = rows.weights > 0 if tracks is None else tracks.grid(tracks.weights > 0).any(0)
    (present,), n_present = jnp.nonzero(is_present, size=len(is_present)), is_present.sum(dtype=jnp.int32)
    size = min(size if tracks is None else -(-size // tracks.depth), len(present))
    turns, runs = agreed(-(-n_present // size)), jnp.arange(size, dtype=jnp.int32)
    length, longer = jnp.divmod(n_present, size)
    firsts = jax.random.randint(key, (size,), 0, turns, jnp.int32)

    def batch(number: Array, factor: Array) -> "Rows":
        places = (firsts + number) % turns
        is_inside = places < jnp.where(runs < longer, length + 1, length)
        drawn = present[jnp.where(is_inside, runs * length + jnp.minimum(runs, longer) + places, 0)]
        factors = jnp.where(is_inside, factor, 0)
        if tracks is not None:
            drawn = tracks.grid(jnp.arange(len(rows.weights)))[:, drawn].ravel()
            factors = jnp.tile(factors, len(drawn) // size)
        taken = rows.take(drawn)
        own = taken.tracks and taken.tracks._replace(weights=taken.tracks.weights * factors, count=size)
        return taken._replace(weights=taken.weights * factors, tracks=own, is_part=True)

    return turns, batch
