"""The programs that this process holds. They are bounded, and the least recently used go first."""

import gc
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

MOST_PROGRAMS = 256
"""Enough for about fifty kinds of fit, each of which has five."""
# A program takes up to hundreds of memory mappings, and Linux ends a process that has too many.
_SHARE_OF_MAPPINGS = 0.4
_FEWEST_PROGRAMS = 16
# In a long-lived process, counting the mappings takes about as long as loading a program.
_SECONDS_BETWEEN_COUNTS = 1.0

_programs: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.RLock()
_last_count = 0.0


def kept(key: Hashable, make: Callable[[], Any]) -> Any:
    """The program under this key, which `make` gives if there is none. It must be quick."""
    with _lock:
        if (program := _programs.get(key)) is not None:
            _programs.move_to_end(key)
            return program
        _evict(len(_programs) + 1 - MOST_PROGRAMS)
        program = _programs[key] = make()
        return program


def make_room() -> None:
    """Before a program is compiled or loaded."""
    global _last_count
    if time.monotonic() - _last_count < _SECONDS_BETWEEN_COUNTS:
        return
    _last_count = time.monotonic()
    with _lock:
        while len(_programs) > _FEWEST_PROGRAMS and used_share_of_mappings() > _SHARE_OF_MAPPINGS:
            _evict(len(_programs) // 2)
            # JAX's records of a program refer to each other.
            gc.collect()


def forget_all() -> None:
    with _lock:
        _programs.clear()


def _evict(count: int) -> None:
    for _ in range(count):
        _programs.popitem(last=False)


def used_share_of_mappings() -> float:
    """Of Linux's limit for a process. Other systems give zero."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / limit
    except OSError:
        return 0.0
