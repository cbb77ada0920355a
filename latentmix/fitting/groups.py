"""Run any number of restarts through the loop, in groups that fit the machine."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from latentmix.fitting.loop import Run, Stopping, advance
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem
from latentmix.methods.base import Method
from latentmix.numerics.batching import is_traced, take
from latentmix.numerics.blocks import on_cpu

_LONGEST_STRETCH = 256
_PATIENT_STRETCHES, _MANY_PASSES = 2, 1024


def map_groups(function: Callable[[Any], Any], batch: Any, lanes: int) -> Any:
    """Apply a batched function to groups of `lanes` in turn. It is compiled once: the last is padded."""
    size = len(jax.tree.leaves(batch)[0])
    if size <= lanes:
        return function(batch)
    results = jax.lax.map(function, take(batch, _padded_groups(np.arange(size), lanes)))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], results)


def climb(
    problem: Problem, method: Method, stopping: Stopping, plan: Plan, runs: Run, passes: int
) -> tuple[Run, Float[Array, "runs steps"]]:
    """Give every run up to `passes` steps, and record the objective after each while it was running."""
    if is_traced((problem, stopping, runs)):
        return map_groups(
            lambda group: advance(problem, method, stopping, group, passes, passes), runs, plan.lanes
        )
    return _climb_in_stretches(problem, method, stopping, plan, runs, passes)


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
        while len(live) <= -(-lanes // 4) < lanes and (is_long or plan.operations * lanes > second / 256):
            lanes = -(-lanes // 4)
        stretch = min(max(second // (plan.operations * lanes), 4), _LONGEST_STRETCH, passes)
        record = np.zeros((len(runs.running), stretch), records[0].dtype)
        for group in _padded_groups(live, lanes):
            advanced, objectives = jax.device_get(
                advance(problem, method, stopping, take(runs, group), stretch, _LONGEST_STRETCH)
            )
            for leaf, values in zip(jax.tree.leaves(runs), jax.tree.leaves(advanced), strict=True):
                leaf[group] = values
            record[group] = objectives[:, :stretch]
        records.append(record)
        passes -= stretch
    return runs, np.concatenate(records, axis=1)


def _padded_groups(indices: np.ndarray, lanes: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % lanes), "edge").reshape(-1, lanes)
