"""Helpers for code that runs eagerly, under `jit`, and in the lanes of a `vmap`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float, Int

from latentmix.numerics.programs.forks import check_not_forked

_MOST_CELLS_FOR_NUMPY = 2**20

with jax.ensure_compile_time_eval():
    _OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()


@custom_vmap
def any_lane(flag: Bool[Array, "..."]) -> Bool[Array, "..."]:
    """Whether `flag` holds in any lane of every enclosing `vmap`, the caller's included.

    The result is not batched, so a `lax.cond` on it runs one branch, not both, and a
    `lax.while_loop` on it does not copy its whole state at every turn.
    """
    return flag


@any_lane.def_vmap
def _reduce_lanes(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_lane(flags.any(0)), False


@custom_vmap
def highest_lane(count: Int[Array, ""]) -> Int[Array, ""]:
    """Likewise the highest count, so that all lanes can share what follows from it."""
    return count


@highest_lane.def_vmap
def _highest_of_lanes(size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return highest_lane(counts.max()), False


@custom_vmap
def lane_mean(value: Float[Array, ""]) -> Float[Array, ""]:
    """Likewise the mean."""
    return value


@lane_mean.def_vmap
def _mean_of_lanes(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return lane_mean(values.mean()), False


def is_traced(tree: Any) -> bool:
    """Whether any leaf is abstract, so that Python cannot read its value."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def is_tracing(tree: Any) -> bool:
    """Whether a program on this tree would be traced. Inside `jit`, even one on constants is."""
    # Every program asks this before it runs.
    check_not_forked()
    may_be_staged = get_opaque_trace_state() != _OUTSIDE_TRANSFORMATIONS
    return is_traced(tree) or (may_be_staged and is_traced(jax.device_put(0)))


def to_host(tree: Any) -> Any:
    """NumPy arrays where values are known. Bookkeeping on those compiles nothing."""
    if is_traced(tree):
        return tree
    if jax.default_backend() != "cpu":
        # This starts all the copies before it waits for any, which on a CPU only costs time.
        return jax.device_get(tree)
    return jax.tree.map(lambda leaf: np.asarray(leaf) if hasattr(leaf, "__array__") else leaf, tree)


def suits_numpy(array: Any) -> bool:
    """Whether a JAX array is small and tied to no device, so that NumPy may as well work on it."""
    return (
        isinstance(array, jax.Array)
        and not is_traced(array)
        and not array.committed
        and array.size <= _MOST_CELLS_FOR_NUMPY
    )


def without_compiling(function: Callable[[Any], Any], array: Any) -> Any:
    """A step that either library can take. On a small array it is NumPy's, as JAX compiles for each shape."""
    if not suits_numpy(array) or is_tracing(()):
        return function(array)
    return jax.device_put(function(np.asarray(array)))


def trimmed(results: Any, n: int) -> Any:
    """Without the padding that follows the first n entries of every leaf."""
    return jax.tree.map(
        lambda leaf: leaf if len(leaf) == n else without_compiling(lambda own: own[:n], leaf), results
    )


def on_default_device(tree: Any) -> Any:
    """Results that every device of a mesh holds, as ordinary arrays of this process."""
    return tree if is_traced(tree) else jax.device_put(jax.device_get(tree))


def namespace(tree: Any) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array, else NumPy."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)) else np


def take(tree: Any, index: Any) -> Any:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(trees: list[Any]) -> Any:
    """Join trees along the leading axis of every leaf."""
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *trees)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`where` over trees, with `condition` lined up with the leading axes of every leaf."""

    def choose(a: Array, b: Array) -> Array:
        xp = namespace((condition, a, b))
        return xp.where(xp.expand_dims(condition, tuple(range(xp.ndim(condition), xp.ndim(a)))), a, b)

    return jax.tree.map(choose, if_true, if_false)


def everywhere(test: Callable[[Array], Array], tree: Any) -> Bool[Array, ""]:
    """Whether `test` holds for every entry of every leaf."""
    return jnp.stack([test(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def is_free_of_nan(tree: Any) -> Bool[Array, ""]:
    return everywhere(lambda leaf: ~jnp.isnan(leaf), tree)


def zeros_like_result(function: Any, *args: Any) -> Any:
    """Zeros in the shape of `function(*args)`, without computing it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *args))
