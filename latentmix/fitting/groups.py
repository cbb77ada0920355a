"""Run any number of restarts through the loop, in groups that fit the machine."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from latentmix.fitting.loop import Run, Stopping, advance
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem
from latentmix.methods.base import Method
from latentmix.numerics.batching import concatenate, is_tracing, take, to_host
from latentmix.numerics.blocks import on_cpu

_LONGEST_STRETCH = 256
_PATIENT_STRETCHES, _MANY_PASSES = 2, 1024


def in_groups(function: Callable[[Any], Any], batch: Any, lanes: int) -> Any:
    """Apply a batched program to groups of `lanes` in turn. It is compiled once: the last is padded."""
    size = len(jax.tree.leaves(batch)[0])
    groups = _padded_groups(np.arange(size), lanes)
    if is_tracing(batch) and len(groups) > 1:
        results = jax.lax.map(function, take(batch, groups))
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)
    return take(concatenate(to_host([function(take(batch, group)) for group in groups])), slice(size))


def climb(
    problem: Problem,
    method: Method,
    stopping: Stopping,
    plan: Plan,
    runs: Run,
    passes: int,
    least_recorded: int = 0,
) -> tuple[Run, Any]:
    """Give every run up to `passes` steps. Its record, (runs, steps), has the objective after each."""
    if is_tracing((problem, stopping, runs)):
        lanes = min(plan.lanes, len(runs.running))
        return in_groups(lambda group: advance(problem, method, stopping, group, passes, passes), runs, lanes)
    runs, records = _climb_in_stretches(problem, method, stopping, plan, runs, passes)
    return runs, np.pad(records, [(0, 0), (0, max(least_recorded - records.shape[1], 0))])


def _climb_in_stretches(
    problem: Problem, method: Method, stopping: Stopping, plan: Plan, runs: Run, passes: int
) -> tuple[Run, Any]:
    """Return to Python every second or so, to regroup the stragglers and let Ctrl-C through."""
    second = 2**36 if on_cpu() else 2**43
    runs = jax.tree.map(np.array, runs)
    records = [np.zeros((len(runs.running), 0), runs.report.objective.dtype)]
    lanes = plan.lanes
    while passes > 0 and (live := np.flatnonzero(runs.running)).size:
        # A narrower batch is a new program, which only slow passes or a great many repay.
        is_long = len(records) > _PATIENT_STRETCHES and passes > _MANY_PASSES
        repays = is_long or (plan.operations * lanes > second / 256 and not plan.most_rounds)
        while repays and len(live) <= -(-lanes // 4) < lanes:
            lanes = -(-lanes // 4)
        stretch = min(max(second // (plan.operations * lanes), 4), _LONGEST_STRETCH, passes)
        record = np.zeros((len(runs.running), stretch), records[0].dtype)
        groups = _padded_groups(live, lanes)
        results = [
            advance(problem, method, stopping, take(runs, g), stretch, _LONGEST_STRETCH) for g in groups
        ]
        for group, (advanced, objectives) in zip(groups, to_host(results), strict=True):
            for leaf, values in zip(jax.tree.leaves(runs), jax.tree.leaves(advanced), strict=True):
                leaf[group] = values
            record[group] = objectives[:, :stretch]
        records.append(record)
        passes -= stretch
    return runs, np.concatenate(records, axis=1)


def _padded_groups(indices: np.ndarray, lanes: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % lanes), "edge").reshape(-1, lanes)
