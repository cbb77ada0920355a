"""Squared distances to centres, and the nearest of them, exactly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.layout.sparse import Sparse, products, squared_lengths
from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.probability import first_minimum
from latentmix.numerics.reducing import highest

# With fewer differences, subtraction takes next to no time, and compiles sooner.
_MOST_SUBTRACTED = 2**19
_SETTLED_AT_ONCE = 1 / 64

Labelling = Callable[[Float[Array, "d rows"]], Int[Array, "rows"]]


def squared_distances(centers: Float[Array, "k d"], x: Float[Array, "d rows"]) -> Float[Array, "k rows"]:
    """By subtraction, so exact however far the rows are from the origin, unless they are sparse."""
    if isinstance(x, Sparse):
        return jnp.maximum(rough_distances(centers, x), 0)
    return ((x[None] - centers[:, :, None]) ** 2).sum(1)


def rough_distances(centers: Float[Array, "k d"], x: Float[Array, "d rows"]) -> Float[Array, "k rows"]:
    """Squared, by a product, so only to a precision that is relative to the squared lengths."""
    return (centers**2).sum(1, keepdims=True) - 2 * products(centers, x) + squared_lengths(x)[None]


def repays_products(k: int, x: Float[Array, "d rows"]) -> bool:
    return k * len(x) * x.shape[1] >= _MOST_SUBTRACTED


def product_doubt(x: Float[Array, "d rows"]) -> float:
    """A bound on the error of |z|^2 - 2 z.c + |c|^2, as a share of |z|^2 + |c|^2."""
    return (8 + 2 * len(x) ** 0.5) * epsilon(x)


def nearest(centers: Float[Array, "k d"], exactly: Labelling | None = None) -> tuple[Labelling, int]:
    """From a block to each row's first nearest centre, or k if there is a NaN; and its temporaries per row.

    A product rules out the centres that are farther than its rounding could hide. The few rows that are
    left with more than one are labelled `exactly`, by default by subtraction.
    """
    (k, d), centers = centers.shape, jax.lax.stop_gradient(centers)
    exactly = exactly or (lambda x: first_minimum(squared_distances(centers, x))[0])
    origin = jnp.median(centers, 0)
    shifted = centers - origin[None]
    norms, doubt = (shifted**2).sum(1, keepdims=True), product_doubt(centers.T)
    tallies = jnp.stack([jnp.ones(k, centers.dtype), jnp.arange(k, dtype=centers.dtype)])

    def labelling(x: Array) -> Array:
        x = jax.lax.stop_gradient(x)
        if isinstance(x, Sparse):
            return first_minimum(squared_distances(centers, x))[0]
        if not repays_products(k, x):
            return exactly(x)
        z = x - origin[:, None]
        inner_products = einsum("kd,dn->kn", 2 * shifted, z)
        surely = highest(inner_products - (1 + doubt) * norms) - 2 * doubt * (z * z).sum(0)
        is_ruled_out = inner_products - (1 - doubt) * norms < surely[None]
        left, labels = einsum("tk,kn->tn", tallies, (~is_ruled_out).astype(x.dtype))
        return settled(exactly, x, labels.astype(jnp.int32), (left != 1) | ~jnp.isfinite(surely))

    return labelling, 2 * (k + d) + int(k * d * _SETTLED_AT_ONCE)


def settled(
    exactly: Callable[[Array], Array], x: Float[Array, "d rows"], rough: Array, is_open: Array
) -> Array:
    """One value for each row: `exactly` of those that are open, a few at a time, and else the rough one."""
    size = max(int(len(rough) * _SETTLED_AT_ONCE), 1)

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        values, is_open = state
        # Spare places lie past the end, where nothing is written.
        (rows,) = jnp.nonzero(is_open, size=size, fill_value=len(rough))
        return values.at[rows].set(exactly(x[:, rows]), mode="drop"), is_open.at[rows].set(False, mode="drop")

    return jax.lax.while_loop(lambda state: any_lane(state[1].any()), settle, (rough, is_open))[0]
