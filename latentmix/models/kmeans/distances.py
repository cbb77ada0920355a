"""Squared distances to centres, and the nearest of them, exactly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.probability import first_minimum
from latentmix.numerics.reducing import highest

# Below these, subtraction is about as fast as a product, and compiles sooner.
_FEWEST_COLUMNS, _FEWEST_COORDINATES = 8, 512
_SETTLED_AT_ONCE = 1 / 64

Labelling = Callable[[Float[Array, "d rows"]], Int[Array, "rows"]]


def squared_distances(centers: Float[Array, "k d"], x: Float[Array, "d rows"]) -> Float[Array, "k rows"]:
    """By subtraction, so exact however far the rows are from the origin."""
    return ((x[None] - centers[:, :, None]) ** 2).sum(1)


def repays_products(k: int, d: int) -> bool:
    return d >= _FEWEST_COLUMNS and k * d >= _FEWEST_COORDINATES


def nearest(centers: Float[Array, "k d"], exactly: Labelling | None = None) -> tuple[Labelling, int]:
    """From a block to each row's first nearest centre, or k if there is a NaN; and its temporaries per row.

    A product rules out the centres that are farther than its rounding could hide. The few rows that are
    left with more than one are labelled `exactly`, by default by subtraction.
    """
    (k, d), centers = centers.shape, jax.lax.stop_gradient(centers)
    exactly = exactly or (lambda x: first_minimum(squared_distances(centers, x))[0])
    if not repays_products(k, d):
        return exactly, k * d
    origin = jnp.median(centers, 0)
    shifted = centers - origin[None]
    norms, doubt = (shifted**2).sum(1, keepdims=True), (8 + 2 * d**0.5) * epsilon(centers)
    tallies = jnp.stack([jnp.ones(k, centers.dtype), jnp.arange(k, dtype=centers.dtype)])

    def labelling(x: Array) -> Array:
        x = jax.lax.stop_gradient(x)
        z = x - origin[:, None]
        products = einsum("kd,dn->kn", 2 * shifted, z)
        surely = highest(products - (1 + doubt) * norms) - 2 * doubt * (z * z).sum(0)
        is_ruled_out = products - (1 - doubt) * norms < surely[None]
        left, labels = einsum("tk,kn->tn", tallies, (~is_ruled_out).astype(x.dtype))
        return _settled(exactly, x, labels.astype(jnp.int32), (left != 1) | ~jnp.isfinite(surely))

    return labelling, 2 * (k + d) + int(k * d * _SETTLED_AT_ONCE)


def _settled(exactly: Labelling, x: Array, labels: Array, is_open: Array) -> Int[Array, "rows"]:
    size = max(int(len(labels) * _SETTLED_AT_ONCE), 1)

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        labels, is_open = state
        (rows,) = jnp.nonzero(is_open, size=size)
        return labels.at[rows].set(exactly(x[:, rows])), is_open.at[rows].set(False)

    return jax.lax.while_loop(lambda state: any_lane(state[1].any()), settle, (labels, is_open))[0]
