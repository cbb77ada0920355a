"""The one way in which the library compiles. On small data, that is nearly all of a fit's time."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax

from latentmix.numerics.batching import is_tracing

# On a CPU, level 1 compiles a sixth sooner than the default, and only long loops run slower for it.
# Level 0 compiles in a third of that time, and runs three times as long.
_SMALL_ARRAY, _TINY_ARRAY = 2**15, 2**12
# The older code generator compiles a third sooner again. JAX 0.12 no longer has it.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compiled(*static_argnames: str, level: int | None = None) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit`. A `level` of optimization is for a CPU, and only an outermost call takes one."""
    options = None if level is None else _CPU_OPTIONS | {"xla_backend_optimization_level": level}
    return partial(jax.jit, static_argnames=static_argnames, compiler_options=options)


def optimization_level(size: int, is_brief: bool) -> int | None:
    """For a program on a CPU whose largest array has `size` cells. None leaves it to XLA."""
    if size > _SMALL_ARRAY:
        return None
    return 0 if is_brief and size <= _TINY_ARRAY else 1


def program(
    *static_argnames: str, is_brief: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`compiled`, at the level that suits the size of the first argument.

    A brief program does the work of a few passes.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def jitted(level: int | None) -> Callable[..., Any]:
            return compiled(*static_argnames, level=level)(function)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            if not on_cpu() or is_tracing(arguments):
                return jitted(None)(*arguments)
            sized = jax.tree.leaves(arguments[0], is_leaf=lambda node: hasattr(node, "size"))
            size = max(getattr(leaf, "size", 1) for leaf in sized)
            return jitted(optimization_level(size, is_brief))(*arguments)

        return call

    return decorate
