"""`jit` for the programs of a fit, where compiling is nearly all the time on small data."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from latentmix.numerics.batching import is_traced
from latentmix.numerics.blocks import on_cpu

# On a CPU this level compiles a sixth sooner than the default. Only long loops run slower for it.
_SMALL_ARRAY = 2**15
_CPU_OPTIONS = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    # The older code generator compiles a third sooner again. JAX 0.12 no longer has it.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def program(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        plain = jax.jit(function, static_argnames=static_argnames)
        quick = jax.jit(function, static_argnames=static_argnames, compiler_options=_CPU_OPTIONS)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            small = all(getattr(leaf, "size", 1) <= _SMALL_ARRAY for leaf in jax.tree.leaves(arguments))
            # Only an outermost `jit` takes options. Inside another, even a constant becomes a tracer.
            outermost = not is_traced((arguments, jax.device_put(0)))
            return (quick if small and outermost and on_cpu() else plain)(*arguments)

        return call

    return decorate
