"""Show progress during any long wait. A thread draws it, so it goes on while XLA compiles."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax

_LONG_SECONDS, _SECONDS_BETWEEN_FRAMES = 3.0, 0.25


@dataclass
class Status:
    """What the bar says. The work sets it as it goes."""

    task: str
    stage: Callable[[], str] = str
    """It is called only if a bar is drawn."""
    is_compiling: bool = False

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.task, self.stage(), "compiling" * self.is_compiling]))


_current: ContextVar[Status | None] = ContextVar("status", default=None)


@contextmanager
def waiting(task: str, progress: bool | None = None) -> Iterator[Status]:
    """A bar: at once if `progress`, and for None only in a long wait that someone is watching.

    Only the outermost wait has one, so the status of a wait inside another is not shown.
    """
    status = Status(task)
    if _current.get() is not None and not progress:
        yield status
        return
    token = _current.set(status)
    try:
        with drawn(status, progress):
            yield status
    finally:
        _current.reset(token)


@contextmanager
def compiling() -> Iterator[None]:
    """Within the wait that is under way, or as one of its own."""
    with waiting("latentmix"):
        status = _current.get()
        assert status is not None
        status.is_compiling = True
        try:
            yield
        finally:
            status.is_compiling = False


@contextmanager
def drawn(status: Status, progress: bool | None) -> Iterator[None]:
    """The bar alone, for work that gives control back to its caller in between."""
    if progress is False or (progress is None and not (_is_watched() and jax.process_index() == 0)):
        yield
        return
    done = threading.Event()
    drawing = threading.Thread(target=_draw, args=(status, bool(progress), done), daemon=True)
    drawing.start()
    try:
        yield
    finally:
        done.set()
        drawing.join()


def _is_watched() -> bool:
    """Standard error may be None, closed, or a logger's stand-in that can only be written to."""
    with suppress(AttributeError, ValueError, OSError):
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    return False


def _draw(status: Status, is_asked_for: bool, done: threading.Event) -> None:
    began = time.monotonic()
    if not is_asked_for and _LONG_SECONDS > 0 and done.wait(_LONG_SECONDS):
        return
    from tqdm import tqdm

    def line() -> str:
        return f"{status} [{tqdm.format_interval(time.monotonic() - began)}]"

    # A fit stops long before max_iter, so there is no total to count toward.
    bar: Any = tqdm(desc=line(), bar_format="{desc}", leave=is_asked_for)
    with bar:
        while not done.wait(_SECONDS_BETWEEN_FRAMES):
            bar.set_description_str(line())
        bar.set_description_str(line())
