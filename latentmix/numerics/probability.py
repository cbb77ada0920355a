"""Operations on discrete distributions. Components lie on the first axis, rows on the last."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, tiny


def normalise(
    logits: Float[Array, "k rows"], weights: Float[Array, "rows"] | float = 1.0
) -> tuple[Float[Array, "k rows"], Float[Array, "rows"]]:
    """Softmax over components times each row's weight, and the log of its normaliser."""
    # The bound keeps a row that is impossible under every component at -inf, not NaN.
    top = jax.lax.stop_gradient(jnp.maximum(logits.max(0, keepdims=True), jnp.finfo(logits.dtype).min))
    unnormalised = jnp.exp(logits - top)
    # On a CPU, XLA's products are faster than its sums over a leading axis.
    ones = jnp.ones(len(logits), logits.dtype)
    total = einsum("k,kn->n", ones, unnormalised) if on_cpu() else unnormalised.sum(0)
    return unnormalised * (weights / total)[None], top[0] + jnp.log(total)


def log(probs: Array, at_zero: float = -jnp.inf) -> Array:
    """The logarithm, with a gradient that is finite at zero."""
    return jnp.where(probs == 0, at_zero, jnp.log(jnp.where(probs == 0, 1, probs)))


def first_minimum(values: Float[Array, "k rows"]) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    """Index and value of each row's minimum, with index k where there is a NaN.

    Two plain reductions are several times faster than XLA's `argmin`.
    """
    k = len(values)
    lowest = values.min(0)
    index = jnp.where(values == lowest[None], jnp.arange(k, dtype=jnp.int32)[:, None], k).min(0)
    return index, lowest


def one_hot(labels: Int[Array, "rows"], k: int, dtype: DTypeLike) -> Float[Array, "k rows"]:
    return (jnp.arange(k, dtype=labels.dtype)[:, None] == labels[None]).astype(dtype)


def inverse_cdf(masses: Float[Array, "n"], quantiles: Float[Array, "m"]) -> Int[Array, "m"]:
    """Indices drawn in proportion to `masses`. An entry of zero mass is never drawn."""
    # A cumulative sum is taken as a tree, so rounding can make it fall, or rise at a zero.
    cdf, n = jnp.where(masses > 0, jnp.cumsum(masses), 0), len(masses)
    targets = jnp.minimum(quantiles, 1 - jnp.finfo(quantiles.dtype).eps) * cdf.max()
    # A few draws need no search loop, which is slow to compile.
    if len(quantiles) <= 16 and n <= 2**14:
        return jnp.where(cdf[None] > targets[:, None], jnp.arange(n, dtype=jnp.int32)[None], n - 1).min(1)
    return jnp.minimum(jnp.searchsorted(jax.lax.cummax(cdf), targets, side="right", method="scan"), n - 1)


def has_weight(counts: Array) -> Array:
    """Whether sums with these counts are clear of underflow."""
    return counts > tiny(counts) ** 0.75


def safe_counts(counts: Array) -> Array:
    """Counts that can be divided by."""
    return jnp.where(has_weight(counts), counts, 1)


def proportions(
    counts: Float[Array, "*batch n"], least: Float[Array, "*batch n"]
) -> Float[Array, "*batch n"]:
    """The proportions p >= least that maximise sum(counts * log p). `least` is one value, or zero."""
    descending, floors = (jnp.cumsum(jnp.sort(array)[..., ::-1], axis=-1) for array in (counts, least))
    # With only the largest t above the floor, the rest leave them this much room.
    room = 1 - (floors[..., -1:] - floors)
    return jnp.maximum(counts / (descending / room).max(-1, keepdims=True), least)
