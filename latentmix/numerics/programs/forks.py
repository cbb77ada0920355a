"""Refuse work in a process that was forked after JAX started. It lacks XLA's threads, and would hang."""

import os

# JAX has no public way to ask this without starting its back ends.
from jax._src.xla_bridge import backends_are_initialized

_had_started = _lacks_threads = False


def check_not_forked() -> None:
    if _lacks_threads:
        raise RuntimeError(
            "this process was forked after JAX had started, so JAX would hang in it; start workers with "
            'multiprocessing.get_context("spawn"), or load and fit only after the fork, '
            "as a server does without preloading."
        )


def _before_fork() -> None:
    # The question takes a lock, which in the child may belong to a thread that is gone.
    global _had_started
    _had_started = backends_are_initialized()


def _in_child() -> None:
    global _lacks_threads
    _lacks_threads = _had_started


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
