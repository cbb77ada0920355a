"""Ctrl-C during a compiled program that calls back to Python."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Give a function by which any thread can tell whether Ctrl-C has been pressed. Nothing is raised.

    Python's own handler would run only once the program had ended, or would break a callback.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield bool
        return
    received = bytearray()
    receiver, sender = socket.socketpair()

    def is_interrupted() -> bool:
        with suppress(OSError):
            received.extend(receiver.recv(64))
        return signal.SIGINT in received

    with receiver, sender:
        receiver.setblocking(False)
        sender.setblocking(False)
        signal.signal(signal.SIGINT, lambda *_: None)
        previous = signal.set_wakeup_fd(sender.fileno())
        try:
            yield is_interrupted
        finally:
            signal.set_wakeup_fd(previous)
            signal.signal(signal.SIGINT, signal.default_int_handler)
