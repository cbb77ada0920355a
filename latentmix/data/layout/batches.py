"""Draw random minibatches. The weighted sums of each are unbiased for those of all the rows.

For sequences, what is drawn is whole tracks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.tracks import Tracks


class Epoch(NamedTuple):
    n_batches: Int[Array, ""]
    size: int
    """The rows in a batch, or for sequences its tracks."""
    draw: Callable[[Array, Array], tuple[Int[Array, "n"], Float[Array, "n"]]]
    """From a batch's number and a factor on its weights, to its rows and the factor on each."""


def draw_epoch(
    weights: Float[Array, "rows"],
    tracks: Tracks | None,
    size: int,
    key: Array,
    agreed: Callable[[Array], Array],
) -> Epoch:
    """`agreed` turns the number of batches that these rows need into the number that all devices take.

    A batch has one row from each of `size` runs of rows, so that a table sorted by cluster is covered evenly.
    An epoch goes once round each run, from a random place in it. That takes no shuffle, and its errors
    cancel over the epoch as those of independent draws would not.
    """
    is_present = weights > 0 if tracks is None else tracks.grid(tracks.weights > 0).any(0)
    (present,), n_present = jnp.nonzero(is_present, size=len(is_present)), is_present.sum(dtype=jnp.int32)
    size = min(size if tracks is None else -(-size // tracks.depth), len(present))
    n_batches, runs = agreed(-(-n_present // size)), jnp.arange(size, dtype=jnp.int32)
    length, longer = jnp.divmod(n_present, size)
    firsts = jax.random.randint(key, (size,), 0, n_batches, jnp.int32)

    def draw(number: Array, factor: Array) -> tuple[Array, Array]:
        places = (firsts + number) % n_batches
        is_inside = places < jnp.where(runs < longer, length + 1, length)
        drawn = present[jnp.where(is_inside, runs * length + jnp.minimum(runs, longer) + places, 0)]
        factors = jnp.where(is_inside, factor, 0)
        if tracks is None:
            return drawn, factors
        drawn = tracks.grid(jnp.arange(len(weights)))[:, drawn].ravel()
        return drawn, jnp.tile(factors, len(drawn) // size)

    return Epoch(n_batches, size, draw)
