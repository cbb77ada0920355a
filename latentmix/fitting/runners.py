"""Run any number of restarts through the loop, in groups that fit the machine."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from latentmix.fitting.loop import Run, Stopping, run_steps
from latentmix.fitting.plan import Plan
from latentmix.methods.base import Method
from latentmix.numerics.batching import concatenate, is_tracing, namespace, take
from latentmix.numerics.compiling import on_cpu, side_by_side
from latentmix.numerics.programs.threads import raise_if_cancelled
from latentmix.problem.problem import Problem

_LONGEST_STRETCH = 256
_PATIENT_STRETCHES, _MANY_PASSES = 2, 1024
_SECONDS_IN_A_CALL = 0.5
# Some models run this much slower than their arithmetic suggests.
_SLOWNESS = 32


def in_groups(function: Callable[[Any], Any], batch: Any, lanes: int) -> Any:
    """Apply a batched program to groups of `lanes` in turn. It is compiled once: the last is padded."""
    size = len(jax.tree.leaves(batch)[0])
    groups = _padded_groups(np.arange(size), lanes)
    if is_tracing(batch) and len(groups) > 1:
        results = jax.lax.map(function, take(batch, groups))
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], results)
    return take(concatenate(side_by_side(function, [take(batch, group) for group in groups])), slice(size))


def climb(
    problem: Problem, method: Method, stopping: Stopping, plan: Plan, runs: Run, passes: int
) -> tuple[Run, Any]:
    """Give every run up to `passes` steps. Its record, (runs, passes), has the objective after each."""
    steps = list(climbing(problem, method, stopping, plan, runs, passes))
    if plan.is_traced:
        return steps[0]
    records = [np.zeros((len(runs.running), 0), stopping.tol.dtype), *(record for _, record in steps)]
    rest = passes - sum(record.shape[1] for record in records)
    return steps[-1][0] if steps else runs, np.pad(np.hstack(records), [(0, 0), (0, rest)])


def climbing(
    problem: Problem,
    method: Method,
    stopping: Stopping,
    plan: Plan,
    runs: Run,
    passes: int,
    most_at_once: int = _LONGEST_STRETCH,
) -> Iterator[tuple[Run, Any]]:
    """The runs and their latest record, about twice a second. Traced, they come once, at the end.

    Stragglers are regrouped after stretches that follow from shapes alone, so the clock changes no result.
    """
    devices = problem.n_restart_devices
    if plan.is_traced:
        lanes = min(plan.lanes, -(-len(runs.running) // devices)) * devices
        yield in_groups(
            lambda group: run_steps(problem, method, stopping, group, passes, passes), runs, lanes
        )
        return
    second, lanes, stretches = 2**36 if on_cpu() else 2**43, plan.lanes, 0
    if problem.rows.is_streamed:
        # All runs go in one batch, so that they share each reading of the stream. Passes go one at a time, so
        # that a failed read loses only that pass.
        lanes, most_at_once = max(int(runs.running.sum()), 1), 1
    at_once = max(second // (plan.operations * lanes * _SLOWNESS), 1)
    while passes > 0 and (live := np.flatnonzero(runs.running)).size:
        # A narrower batch is a new program, which only slow passes or a great many repay.
        is_long = stretches >= _PATIENT_STRETCHES and passes > _MANY_PASSES
        repays = is_long or (plan.operations * lanes > second / 256 and not plan.most_rounds)
        while repays and len(live) <= -(-lanes // 4) * devices < lanes * devices:
            lanes = -(-lanes // 4)
        stretch = min(max(second // (plan.operations * lanes), 4), _LONGEST_STRETCH, passes)
        groups, passes, stretches = _padded_groups(live, lanes * devices), passes - stretch, stretches + 1
        while stretch and runs.running.any():
            raise_if_cancelled()
            steps, began = min(at_once, most_at_once, stretch), time.monotonic()
            runs, record = _run_groups(problem, method, stopping, runs, groups, steps)
            # The processes of a mesh must make the same calls, and their clocks differ.
            if jax.process_count() == 1 and steps == at_once:
                at_once = max(
                    int(steps * len(groups) * _SECONDS_IN_A_CALL / (time.monotonic() - began + 1e-6)), 1
                )
            stretch -= steps
            yield runs, record


def extended(records: Any, lengths: Int[Array, "runs"], more: Any) -> Any:
    """Each run's record, continued from its own length."""
    xp = namespace((records, lengths, more))
    records = xp.pad(records, [(0, 0), (0, more.shape[1])])
    index = (
        np.arange(len(records))[:, None],
        lengths[:, None] + np.arange(more.shape[1], dtype=np.int32)[None],
    )
    if xp is jnp:
        return records.at[index].set(more)
    records[index] = more
    return records


def _run_groups(
    problem: Problem, method: Method, stopping: Stopping, runs: Run, groups: np.ndarray, steps: int
) -> tuple[Run, np.ndarray]:
    runs = jax.tree.map(np.array, runs)
    record = np.zeros((len(runs.running), steps), runs.report.objective.dtype)
    results = problem.rows.reading(
        lambda: side_by_side(
            lambda group: run_steps(problem, method, stopping, take(runs, group), steps, _LONGEST_STRETCH),
            groups,
        )
    )
    for group, (advanced, objectives) in zip(groups, results, strict=True):
        for leaf, values in zip(jax.tree.leaves(runs), jax.tree.leaves(advanced), strict=True):
            leaf[group] = values
        record[group] = objectives[:, :steps]
    return runs, record


def _padded_groups(indices: np.ndarray, lanes: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % lanes), "edge").reshape(-1, lanes)
