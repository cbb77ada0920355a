"""`jit` for the programs of a fit, where compiling is nearly all the time on small data."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from latentmix.numerics.batching import is_tracing
from latentmix.numerics.blocks import on_cpu

# On a CPU, level 1 compiles a sixth sooner than the default, and only long loops run slower for it.
# Level 0 compiles in a third of that time, and runs three times as long.
_SMALL_ARRAY, _TINY_ARRAY = 2**15, 2**12
# The older code generator compiles a third sooner again. JAX 0.12 no longer has it.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def program(
    *static_argnames: str, is_brief: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A brief program does the work of a few passes. The first argument is what sets the size of the work."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        plain = jax.jit(function, static_argnames=static_argnames)
        quickest, quick = (
            jax.jit(
                function,
                static_argnames=static_argnames,
                compiler_options=_CPU_OPTIONS | {"xla_backend_optimization_level": level},
            )
            for level in (0, 1)
        )

        @wraps(function)
        def call(*arguments: Any) -> Any:
            # Only an outermost `jit` takes options.
            if not on_cpu() or is_tracing(arguments):
                return plain(*arguments)
            sized = jax.tree.leaves(arguments[0], is_leaf=lambda node: hasattr(node, "size"))
            size = max(getattr(leaf, "size", 1) for leaf in sized)
            chosen = (
                quickest if is_brief and size <= _TINY_ARRAY else quick if size <= _SMALL_ARRAY else plain
            )
            return chosen(*arguments)

        return call

    return decorate
