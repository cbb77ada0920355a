"""The one way in which the library compiles. On small data, that is nearly all of a fit's time."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from latentmix.numerics.batching import is_tracing, to_host
from latentmix.numerics.programs import memory, waiting
from latentmix.numerics.programs.executable import Executable, LeafType, one_at_a_time
from latentmix.numerics.programs.signatures import NotPortable, Signature

# On a CPU, level 1 compiles a sixth sooner than the default, and only long loops run slower for it.
# Level 0 compiles in a third of that time, and runs three times as long.
_SMALL_ARRAY, _TINY_ARRAY, _BRIEF_FACTOR = 2**15, 2**12, 4
# The older code generator compiles a third sooner again. JAX 0.12 no longer has it.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# XLA would compile a Triton version of each reduction to time it, which for a thousand components takes many
# minutes.
_GPU_OPTIONS = {"xla_gpu_experimental_enable_fusion_autotuner": False}
# These act at each call of a `jax.jit`, and an executable would ignore them.
_DEBUGGING = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_debug_key_reuse"

Function = Callable[..., Any]

_rehearsal: ContextVar[Callable[[], Any] | None] = ContextVar("rehearsal", default=None)
_is_rehearsing = ContextVar("is_rehearsing", default=False)
_is_among_threads = ContextVar("is_among_threads", default=False)
_is_side_by_side = ContextVar("is_side_by_side", default=False)


def on_cpu() -> bool:
    """Whether a fit will run on a CPU. `jax.default_device` can put it there on a machine with a GPU."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(chosen, "platform", chosen) or jax.default_backend()) == "cpu"


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def optimization_level(size: int, is_brief: bool) -> int | None:
    """For a program on a CPU whose largest array has `size` cells. None leaves it to XLA."""
    if size > _SMALL_ARRAY * (_BRIEF_FACTOR if is_brief else 1):
        return None
    return 0 if is_brief and size <= _TINY_ARRAY else 1


def compiled(
    *static_argnames: str, data: str | None = None, is_brief: bool | Callable[..., bool] = False
) -> Callable[[Function], Any]:
    """`jax.jit`, with the library's own store of programs.

    How far a program is optimized follows from the size of the argument named `data`, or else of all.
    A brief one does the work of a few passes over that. `is_brief` may be a function of the arguments.
    """

    def decorate(function: Function) -> Function:
        if "<locals>" in getattr(function, "__qualname__", "<locals>"):
            # Plain `jax.jit` frees a closure's programs when the closure is freed.
            return jax.jit(function, static_argnames=static_argnames)
        signature = inspect.signature(function)
        place_of = list(signature.parameters).index
        places = tuple(map(place_of, static_argnames))

        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            arguments = signature.bind(*arguments, **options).args if options else arguments
            statics = tuple((place, arguments[place]) for place in places if place < len(arguments))
            dynamic = [None if place in places else value for place, value in enumerate(arguments)]
            leaves, structure = jax.tree.flatten(dynamic)
            if is_tracing(leaves):
                return _traced(function, places)(*arguments)
            size = _largest_size(leaves if data is None else arguments[place_of(data)])
            brief = is_brief(*arguments) if callable(is_brief) else is_brief
            level = optimization_level(size, brief) if on_cpu() else None
            return _run(_Call.of(function, statics, structure, leaves, level), leaves)

        return call

    return decorate


def compiling_ahead(rehearsal: Callable[[], Any] | None) -> AbstractContextManager[None]:
    """At the first program that is not ready, run `rehearsal` to find those that will follow.

    In it, programs return placeholders and are only prepared. So each compiles while the next is traced.
    """
    return _set_to(_rehearsal, rehearsal)


def among_threads() -> AbstractContextManager[None]:
    """For a thread that fits beside others. A user's code may call LAPACK, so its programs run alone."""
    return _set_to(_is_among_threads, True)


def side_by_side(call: Callable[[Any], Any], inputs: Iterable[Any]) -> list[Any]:
    """The results on the host, where `call` returns that of one program. A small one keeps one core busy."""
    inputs = list(inputs)
    with _set_to(_is_side_by_side, len(inputs) > 1):
        results = [call(given) for given in inputs]
    return [to_host(result.result() if isinstance(result, Future) else result) for result in results]


def _largest_size(tree: Any) -> int:
    """A stream has a size too."""
    sized = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "size"))
    return max(getattr(leaf, "size", 1) for leaf in sized)


class _Call(NamedTuple):
    """All that decides a program, within one process."""

    function: Function
    statics: tuple[tuple[int, Any], ...]
    structure: PyTreeDef
    types: tuple[LeafType, ...]
    level: int | None
    settings: tuple[tuple[str, Any], ...]
    placement: Any
    """None if it all is on the default device."""

    @classmethod
    def of(
        cls, function: Function, statics: Any, structure: Any, leaves: list[Any], level: int | None
    ) -> "_Call":
        types = tuple(map(_type_of, leaves))
        settings = jax.config.values
        shardings = frozenset(leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array))
        is_plain = (
            all(map(_is_on_default_device, shardings))
            and jax.sharding.get_abstract_mesh().empty
            and settings["jax_default_device"] is None
            and not any(map(settings.get, _DEBUGGING))
        )
        placement = None if is_plain else shardings
        return cls(function, statics, structure, types, level, tuple(settings.items()), placement)

    def program(self) -> Executable | Function:
        """One that holds a user's code, or spans devices, is JAX's to compile and stays in memory."""
        function, statics, structure, types, level, settings, placement = self

        def on_leaves(leaves: list[Any]) -> Any:
            arguments = structure.unflatten(leaves)
            for place, value in statics:
                arguments[place] = value
            return function(*arguments)

        on_leaves.__name__ = function.__name__
        options = _compiler_options(level)
        jitted = partial(jax.jit, compiler_options=options)
        with suppress(NotPortable):
            if placement is None:
                spelled = repr((types, options, sorted(settings)))
                return Executable(
                    on_leaves, jitted, types, Signature((function, statics, structure, spelled))
                )
        return _Jitted(jitted(on_leaves))


def _compiler_options(level: int | None) -> dict[str, Any] | None:
    if not on_cpu():
        return _GPU_OPTIONS
    return None if level is None else _CPU_OPTIONS | {"xla_backend_optimization_level": level}


def _is_on_default_device(sharding: Any) -> bool:
    return not isinstance(sharding, jax.sharding.NamedSharding) and sharding.device_set == {
        jax.local_devices()[0]
    }


def _type_of(leaf: Any) -> LeafType:
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        # `jax.typeof` takes ten times as long, which counts beside a small program.
        return leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype), False
    kind = jax.typeof(leaf)
    return kind.shape, kind.dtype, kind.weak_type


class _Jitted:
    def __init__(self, function: Function) -> None:
        self._function, self._has_run = function, False

    def __call__(self, leaves: list[Any]) -> Any:
        if self._has_run:
            return self._function(leaves)
        memory.make_room()
        with waiting.compiling():
            result, self._has_run = self._function(leaves), True
        return result


def _run(call: _Call, leaves: list[Any]) -> Any:
    program = memory.kept(call, call.program)
    if _is_rehearsing.get():
        if not isinstance(program, Executable):
            raise NotPortable
        _run_plainly(program.prepare)
        return program.placeholders()
    if not isinstance(program, Executable):
        if not (_is_among_threads.get() and on_cpu()):
            return _run_plainly(partial(program, leaves))
        with one_at_a_time:
            return jax.block_until_ready(_run_plainly(partial(program, leaves)))
    if not program.is_ready:
        with waiting.compiling():
            _run_plainly(program.prepare)
            _rehearse()
            program.wait()
    if _is_side_by_side.get() and call.level is not None and not program.uses_lapack:
        return program.submitted(leaves)
    return program(leaves)


def _run_plainly(function: Callable[[], Any]) -> Any:
    """Programs that are called while another is traced must run, and return their results at once."""
    with _set_to(_is_side_by_side, False), _set_to(_is_rehearsing, False), _set_to(_rehearsal, None):
        return function()


@contextmanager
def _set_to(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _rehearse() -> None:
    if (rehearsal := _rehearsal.get()) is None:
        return
    _rehearsal.set(None)
    # It only saves time. Any real error comes again in the run itself.
    with _set_to(_is_rehearsing, True), suppress(Exception):
        rehearsal()


def _traced(function: Function, static_argnums: tuple[int, ...]) -> Function:
    """For use inside a trace. Under a bare `vmap` or `grad` it is compiled too, so it must be evictable."""
    memory.make_room()

    def make() -> Function:
        def copy(*arguments: Any) -> Any:
            return function(*arguments)

        copy.__name__ = function.__name__
        return jax.jit(copy, static_argnums=static_argnums)

    return memory.kept(function, make)
