"""Operations on discrete distributions. Components lie on the first axis, rows on the last."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from latentmix.numerics.batching import select
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.linalg import einsum, tiny


def normalise(
    logits: Float[Array, "k rows"], weights: Float[Array, "rows"] | float = 1.0
) -> tuple[Float[Array, "k rows"], Float[Array, "rows"]]:
    """Softmax over components times each row's weight, and the log of its normaliser."""
    top, unnormalised, total = _exponentials(logits) if on_cpu() else _exponentials_in_one_read(logits)
    return unnormalised * (weights / total)[None], top + jnp.log(total)


def _exponentials(logits: Float[Array, "k rows"]) -> tuple[Array, Array, Array]:
    """The highest logit, exp(logits - highest), and the sum of those."""
    # The bound keeps a row that is impossible under every component at -inf, not NaN.
    top = jax.lax.stop_gradient(jnp.maximum(logits.max(0, keepdims=True), jnp.finfo(logits.dtype).min))
    unnormalised = jnp.exp(logits - top)
    if not on_cpu():
        return top[0], unnormalised, unnormalised.sum(0)
    # On a CPU, XLA's products are faster than its sums over a leading axis.
    return top[0], unnormalised, einsum("k,kn->n", jnp.ones(len(logits), logits.dtype), unnormalised)


@jax.custom_jvp
def _exponentials_in_one_read(logits: Float[Array, "k rows"]) -> tuple[Array, Array, Array]:
    """The sum is rescaled whenever the highest so far rises (Milakov and Gimelshein, 2018)."""

    def join(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        high, low = select(a[0] > b[0], (a, b), (b, a))
        return high[0], high[1] + jnp.exp(low[0] - high[0]) * low[1]

    least, zero = np.array([jnp.finfo(logits.dtype).min, 0], logits.dtype)
    bounded = jnp.maximum(logits, least)
    # One, or zero for a logit of -inf. JAX drops a custom derivative in some second derivatives, and its own
    # rule then needs both operands to depend on the logits.
    terms = jnp.maximum(logits - bounded + 1, 0)
    top, total = jax.lax.reduce((bounded, terms), (least, zero), join, (0,))
    return top, jnp.exp(logits - top[None]), total


_exponentials_in_one_read.defjvp(partial(jax.jvp, _exponentials))


def log(probs: Array, at_zero: float = -jnp.inf) -> Array:
    """The logarithm, with a gradient that is finite at zero."""
    return jnp.where(probs == 0, at_zero, jnp.log(jnp.where(probs == 0, 1, probs)))


def first_minimum(values: Float[Array, "k rows"]) -> tuple[Int[Array, "rows"], Float[Array, "rows"]]:
    """Index and value of each row's minimum, with index k where there is a NaN."""
    k, lowest = len(values), values.min(0)
    if not on_cpu():
        return _first_minimum_in_one_read(jax.lax.stop_gradient(values)), lowest
    # On a CPU, two plain reductions are several times faster than XLA's `argmin`.
    index = jnp.where(values == lowest[None], jnp.arange(k, dtype=jnp.int32)[:, None], k).min(0)
    return index, lowest


def _first_minimum_in_one_read(values: Float[Array, "k rows"]) -> Int[Array, "rows"]:
    def join(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        is_first = (a[1] < b[1]) | ((a[1] == b[1]) & (a[0] < b[0]))
        return jnp.where(is_first, a[0], b[0]), jnp.minimum(a[1], b[1])

    k, indices = np.int32(len(values)), jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
    index, lowest = jax.lax.reduce((indices, values), (k, np.array(np.inf, values.dtype)), join, (0,))
    return jnp.where(jnp.isnan(lowest), k, index)


def one_hot(labels: Int[Array, "rows"], k: int, dtype: DTypeLike) -> Float[Array, "k rows"]:
    return (jnp.arange(k, dtype=labels.dtype)[:, None] == labels[None]).astype(dtype)


def inverse_cdf(masses: Float[Array, "n"], quantiles: Float[Array, "m"]) -> Int[Array, "m"]:
    """Indices drawn in proportion to `masses`. An entry of zero mass is never drawn."""
    # A cumulative sum is taken as a tree, so rounding can make it fall, or rise at a zero.
    cdf, n = jnp.where(masses > 0, jnp.cumsum(masses), 0), len(masses)
    targets = jnp.minimum(quantiles, 1 - jnp.finfo(quantiles.dtype).eps) * cdf.max()
    # A search loop is slow to compile, and on a GPU each of its iterations launches kernels.
    if (len(quantiles) <= 16 and n <= 2**14) if on_cpu() else len(quantiles) * n <= 2**24:
        return jnp.where(cdf[None] > targets[:, None], jnp.arange(n, dtype=jnp.int32)[None], n - 1).min(1)
    return jnp.minimum(count_at_most(jax.lax.cummax(cdf), targets), n - 1)


def count_at_most(ascending: Array, targets: Array) -> Array:
    """How many of the values are at most each target."""
    # On a GPU, each bisection step launches a kernel, which takes longer than comparing a few million pairs.
    method = "compare_all" if ascending.size * targets.size <= 2**24 else "scan_unrolled"
    return jnp.searchsorted(ascending, targets, side="right", method="scan" if on_cpu() else method)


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
    # Entry t is the probability left for the t largest counts if all the others are on the floor.
    room = 1 - (floors[..., -1:] - floors)
    return jnp.maximum(counts / (descending / room).max(-1, keepdims=True), least)


def is_key(leaf: Any) -> bool:
    """Whether this is a typed PRNG key, or an array of them."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def keys_as_bits(tree: Any) -> Any:
    """With each typed key as its integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def keys_from_bits(tree: Any, like: Any) -> Any:
    """The inverse of `keys_as_bits`. `like` tells which leaves were keys, and of which generators."""

    def restored(leaf: Any, kind: Any) -> Any:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(kind)) if is_key(kind) else leaf

    return jax.tree.map(restored, tree, like)
