"""A program for one set of shapes, which is loaded from disk if it is there, and otherwise compiled."""

import gc
import hashlib
import math
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef
from jaxlib.mlir import passmanager

from latentmix.numerics.batching import to_host
from latentmix.numerics.programs import disk, environment, memory
from latentmix.numerics.programs.signatures import Signature

# XLA compiles and loads without Python's lock, so these run beside the tracing of the next program.
# More of them than cores would only hold more memory.
_workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "latentmix-compiler")
_runners = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "latentmix-runner")
_collector_lock = threading.Lock()

one_at_a_time = threading.RLock()
"""jaxlib's batched LAPACK calls wait on XLA's threads for work that they give to the same threads.
So as many calls at once as there are cores hang for good."""

LeafType = tuple[tuple[int, ...], Any, bool]
"""A shape, a dtype, and whether that is weak."""


class Outputs(NamedTuple):
    structure: PyTreeDef
    types: list[LeafType]


class Executable:
    """It takes the leaves of its arguments. `jitted` makes a function of those into a `jax.jit`."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        jitted: Callable[[Callable[..., Any]], Any],
        types: tuple[LeafType, ...],
        signature: Signature,
    ) -> None:
        self._function, self._jitted, self._types, self._signature = function, jitted, types, signature
        self._lock = threading.RLock()
        self._outputs: Outputs | None = None
        self._ready: Future[Any] | None = None
        self.uses_lapack = True

    @property
    def is_ready(self) -> bool:
        return self._ready is not None and self._ready.done() and self._ready.exception() is None

    def prepare(self) -> None:
        """Begin to load or compile it in the background."""
        with self._lock:
            if self._ready is None:
                memory.make_room()
                self._ready = self._loading() or self._compiling()

    def wait(self) -> None:
        assert self._ready is not None
        with self._lock:
            if self._ready.exception() is not None:
                # Compile again: XLA may have failed to load a cached program, or a compiler error may be
                # transient.
                self._ready = self._compiling()
        self._ready.result()

    def __call__(self, leaves: list[Any]) -> Any:
        assert self._ready is not None
        assert self._outputs is not None
        compiled = self._ready.result()
        if not self.uses_lapack:
            return self._outputs.structure.unflatten(compiled(*leaves))
        with one_at_a_time:
            return self._outputs.structure.unflatten(jax.block_until_ready(compiled(*leaves)))

    def submitted(self, leaves: list[Any]) -> Future[Any]:
        """XLA runs the calls of one thread in turn, and those of several threads at once."""
        return _in_thread(_runners, lambda: to_host(self(leaves)))

    def placeholders(self) -> Any:
        """Like the result, with counters at zero and other leaves at one, as in a run that just began."""
        assert self._outputs is not None

        def like(shape: tuple[int, ...], dtype: np.dtype, is_weak: bool) -> Any:
            value = np.full((), dtype.kind != "i", dtype)
            return jax.device_put(value.item()) if is_weak and not shape else np.broadcast_to(value, shape)

        return self._outputs.structure.unflatten([like(*leaf) for leaf in self._outputs.types])

    def _place(self) -> tuple[Path, str] | None:
        """The folder, and the entry's name."""
        # A user may have no home folder, and a bundled application no records of its packages.
        with suppress(OSError, RuntimeError, PackageNotFoundError):
            if (folder := disk.folder()) is not None and environment.installation() is not None:
                parts = environment.installation(), environment.compiler_flags(), self._signature.text
                return folder, hashlib.sha256(repr(parts).encode()).hexdigest()
        return None

    def _loading(self) -> Future[Any] | None:
        if (place := self._place()) is None or (content := disk.read(*place)) is None:
            return None
        outputs, self.uses_lapack, serialized = pickle.loads(content)
        self._outputs = self._signature.unpickled(outputs)
        if self.uses_lapack:
            _start_lapack()
        return _in_thread(
            _workers, serialize_executable.deserialize_and_load, *serialized, None, jax.local_devices()[:1]
        )

    def _compiling(self) -> Future[Any]:
        def on_leaves(*leaves: Any) -> list[Any]:
            results, structure = jax.tree.flatten(self._function(list(leaves)))
            types = [(kind.shape, kind.dtype, kind.weak_type) for kind in map(jax.typeof, results)]
            self._outputs = Outputs(structure, types)
            return results

        on_leaves.__name__, place = self._function.__name__, self._place()
        if _is_in_both_caches(place):
            # A program that comes from JAX's own cache is serialized without its code. A random name ensures
            # that this one is not found there.
            on_leaves.__name__ += f"_{secrets.token_hex(8)}"
        like = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in self._types
        ]
        with _without_garbage_collection():
            lowered = self._jitted(on_leaves).lower(*like)
        module = lowered.compiler_ir()
        with module.context:
            # Locations name the files and functions of the user's program.
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return _in_thread(_workers, self._compile, lowered, place)

    def _compile(self, lowered: Any, place: tuple[Path, str] | None) -> Any:
        with _without_jax_cache_writes() if _is_in_both_caches(place) else nullcontext():
            compiled, self.uses_lapack = lowered.compile(), "@lapack_" in lowered.as_text()
        # A device that cannot serialize its programs keeps them in memory only.
        with suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            # A module that was imported late may hold an edit that the digest lacks.
            if place is not None and environment.is_source_as_imported():
                serialized = serialize_executable.serialize(compiled)
                entry = self._signature.pickled(self._outputs), self.uses_lapack, serialized
                disk.write(*place, pickle.dumps(entry))
        return compiled


def _is_in_both_caches(place: tuple[Path, str] | None) -> bool:
    """Whether JAX's persistent cache would keep a program that the library's keeps too."""
    return place is not None and bool(jax.config.values["jax_compilation_cache_dir"])


def _without_jax_cache_writes() -> AbstractContextManager[Any]:
    """A program with a random name is never looked up again, so it would only take up room."""
    # Only this private form of the setting can be changed for one thread alone.
    from jax._src.config import persistent_cache_min_compile_time_secs

    return persistent_cache_min_compile_time_secs(math.inf)


def _in_thread(pool: ThreadPoolExecutor, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    has_x64 = jax.config.values["jax_enable_x64"]

    def run() -> Any:
        # JAX's settings belong to a thread.
        with jax.enable_x64(has_x64):
            return function(*arguments)

    try:
        return pool.submit(run)
    except RuntimeError:
        # Pools close when the main thread ends, and other threads may still be fitting.
        done: Future[Any] = Future()
        try:
            done.set_result(run())
        except Exception as error:
            done.set_exception(error)
        return done


@cache
def _start_lapack() -> None:
    """JAX looks LAPACK's routines up when it first lowers a call. A loaded program would crash without."""
    from jaxlib import lapack

    lapack.prepare_lapack_call("potrf_ffi", np.dtype(np.float32))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects that last, and each collection would visit them all."""
    # If several threads trace at once, only the first turns the collector off and on again.
    is_first = _collector_lock.acquire(blocking=False)
    must_resume = is_first and gc.isenabled()
    try:
        if must_resume:
            gc.disable()
        yield
    finally:
        if must_resume:
            gc.enable()
        if is_first:
            _collector_lock.release()
