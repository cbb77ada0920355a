"""Pose the problem and begin its runs: from random starts, given parameters, or a partition."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from latentmix.data.batches import Batches
from latentmix.data.fixed import Fixed
from latentmix.data.table import Table
from latentmix.fitting.groups import map_groups
from latentmix.fitting.loop import Run, begin
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem, pose
from latentmix.methods.base import Method
from latentmix.models.base import Model
from latentmix.numerics.batching import select
from latentmix.numerics.compiling import program


class Setting(NamedTuple):
    """The checked arguments of a fit."""

    key: Array
    model: Model
    method: Method
    table: Table
    init: Any
    init_labels: Int[Array, "rows"] | None


def set_up(setting: Setting, plan: Plan, fixed: Fixed) -> tuple[Problem, Run]:
    problem, runs = _set_up(setting, plan, fixed)
    # A compiled function would return a copy of the rows.
    rows = jax.device_put(setting.table.rows).sorted_by_gaps()
    batches = Batches.of(rows, setting.key) if setting.method._is_stochastic else None
    return problem._replace(rows=rows, batches=batches), runs


@program("plan", "fixed")
def _set_up(setting: Setting, plan: Plan, fixed: Fixed) -> tuple[Problem, Run]:
    key, model, method, table, init, init_labels = setting
    problem = pose(model, table, plan, fixed)
    model, rows = problem.model, problem.rows
    valid = problem.valid & ((rows.weights > 0).sum() >= model._n_components)
    if init_labels is not None:
        in_range = (init_labels >= 0) & (init_labels < model._n_components)
        valid &= (in_range | (rows.weights == 0)).all()
    problem = problem._replace(valid=valid)
    sample = problem.in_lanes(plan.lanes).sample
    base = model._neutral(rows.x.dtype)
    if fixed:
        base = model._to_working(fixed.restore(init, model._publish(base)))

    def start(index: Array) -> Run:
        if init_labels is not None:
            params = model._from_partition(key, base, rows, init_labels, fixed)
        elif init is not None and plan.starts == 1:
            params = model._to_working(init)
        else:
            # A start depends on its own number alone, so more restarts only add to the same ones.
            params = model._start(jax.random.fold_in(key, index), index, sample, rows, base, fixed)
            if init is not None:
                params = select(index == 0, model._to_working(init), params)
        return begin(problem, method, params)

    runs = map_groups(jax.vmap(start), jnp.arange(plan.starts, dtype=jnp.int32), plan.lanes)
    return problem._replace(rows=None), runs
