"""Compute in float64 where a fit needs it, whatever JAX's own setting is.

With x64 off, JAX rounds every float64 array that it touches. So such work runs with x64 on for its own
thread alone, and its results leave as NumPy arrays.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from latentmix.numerics.batching import is_tracing
from latentmix.numerics.pytree import Record, listed

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


def has_x64() -> bool:
    return bool(jax.config.values["jax_enable_x64"])


def in_precision(dtype: Any, function: Callable[[], Any]) -> Any:
    """`function()`, with x64 on if `dtype` is float64."""
    if dtype is None or dtype != np.float64 or has_x64():
        return function()
    with jax.enable_x64(True):
        return jax.tree.map(_on_host, function())


def on_device(record: Any) -> Any:
    """A fit in JAX's arrays, or in read-only views if those would round it."""
    if has_x64() or not _is_float64(record):
        return jax.device_put(record)
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, np.shape(leaf)), record)


def in_own_precision(function: _Function) -> _Function:
    """Run a function in float64 if one of its arguments is a record of a float64 fit.

    A traced call is left alone, as its caller has chosen the type. Views of dicts are passed on as lists.
    """

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        arguments, options = tuple(map(listed, arguments)), {name: listed(options[name]) for name in options}
        given = [*arguments, *options.values()]
        if has_x64() or not any(map(_is_float64, given)) or is_tracing(given):
            return function(*arguments, **options)
        return in_precision(np.float64, lambda: function(*arguments, **options))

    return cast(_Function, call)


def with_methods_in_own_precision(cls: _Class) -> _Class:
    """`in_own_precision` for every public method that the class itself defines."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, in_own_precision(member))
    return cls


def _is_float64(value: Any) -> bool:
    """A record says what it was fitted in by a `_dtype`, which is None before a fit.

    Parameters have none. Those of a float64 fit are read-only NumPy arrays, which a user's own are not.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        leaves = jax.tree.leaves(value)
        return bool(leaves) and all(
            isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 and not leaf.flags.writeable
            for leaf in leaves
        )
    dtype = getattr(value, "_dtype", None) if isinstance(value, Record) else None
    return dtype is not None and dtype == np.float64


def _on_host(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and leaf.is_fully_addressable else leaf
