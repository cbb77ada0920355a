"""Work in another thread, so that the caller's thread stays free to read data and to handle signals.

Python runs a signal's handler only in the main thread, and never while that thread is in a compiled program.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result")

# A wait without a timeout misses a signal that the system gives to another thread.
POLL_SECONDS = 0.05
_SETTINGS = [setting for setting in vars(jax).values() if isinstance(setting, type(jax.enable_x64))]

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def in_callers_context(function: Callable[[], _Result]) -> Callable[[], _Result]:
    """For one call in another thread, with this thread's context variables and JAX settings."""
    values = [setting.value for setting in _SETTINGS]
    is_jit_disabled = jax.config.values["jax_disable_jit"]

    def call() -> _Result:
        with ExitStack() as stack, jax.disable_jit(is_jit_disabled):
            for setting, value in zip(_SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function()

    return partial(copy_context().run, call)


def in_background(function: Callable[[], _Result]) -> Future[_Result]:
    """Start `function` in a new thread. Unlike a pool, that works after the main thread has ended too."""
    future: Future[_Result] = Future()
    call = in_callers_context(function)

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="latentmix-background", daemon=True).start()
    return future


def results(futures: Collection[Future[Any]]) -> list[Any]:
    """Wait for all of them, or for the first error. Signals are handled meanwhile."""
    while True:
        done, pending = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]


@contextmanager
def cancelling() -> Iterator[None]:
    """Once this ends, fits in threads that have a copy of its context stop at `raise_if_cancelled`."""
    token = _cancelled.set(event := threading.Event())
    try:
        yield
    finally:
        event.set()
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    if (event := _cancelled.get()) is not None and event.is_set():
        raise CancelledError
