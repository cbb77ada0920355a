"""A progress bar, driven from the host between compiled calls."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import jax

from latentmix.fitting.states.state import State

# Counted from the first state, so that compilation alone does not make a fit long.
_LONG_SECONDS = 3.0


def checked_progress(progress: Any) -> bool | None:
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True or False, not {progress!r:.60}.")
    return progress


def shown(states: Iterator[State], progress: bool | None) -> Iterator[State]:
    """The same states. None shows a bar only for a long fit that someone is watching."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if progress is False or (progress is None and not (is_watched and jax.process_index() == 0)):
        yield from states
        return
    with ExitStack() as stack:
        bar, first = stack.enter_context(_bar(leave=True)) if progress else None, None
        for state in states:
            first = first or time.monotonic()
            if bar is None and time.monotonic() - first > _LONG_SECONDS:
                bar = stack.enter_context(_bar(leave=False))
            if bar is not None:
                _show(bar, state)
            yield state


def _bar(leave: bool) -> Any:
    from tqdm import tqdm

    # A fit stops long before max_iter, so there is no total to count toward.
    return tqdm(
        desc="starting", unit="step", leave=leave, bar_format="{desc} [{elapsed}{postfix}]", miniters=0
    )


def _show(bar: Any, state: State) -> None:
    explored, runs = state._position[:2]
    stage = (
        f"search round {explored.rounds}"
        if runs is None and explored
        else f"step {max(runs.n_iter.max(), 0)}"
    )
    bar.set_description_str(stage, refresh=False)
    bar.set_postfix_str(f"objective={state.objective:,.8g}", refresh=False)
    bar.update()
