"""Pose the problem and begin its runs: from random starts, given parameters, a partition, or moves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from latentmix.data.batches import Batches
from latentmix.data.columns import summarise
from latentmix.data.fixed import Fixed
from latentmix.data.table import Table
from latentmix.fitting.groups import in_groups
from latentmix.fitting.loop import Run, begin
from latentmix.fitting.plan import Plan
from latentmix.fitting.problem import Problem, pose
from latentmix.methods.base import Method
from latentmix.models.base import Draw, Model
from latentmix.models.moves import Parent
from latentmix.numerics.batching import select
from latentmix.numerics.compiling import program


class Setting(NamedTuple):
    """The checked arguments of a fit."""

    key: Array
    model: Model
    method: Method
    table: Any
    """A `Table`, until the fit no longer needs it."""
    init: Any
    init_labels: Int[Array, "rows"] | None


class Posed(NamedTuple):
    whole: Problem
    sampled: Problem | None
    """What a search explores, if that is not the whole."""
    base: Any
    """Neutral parameters that hold the fixed values."""


def set_up(setting: Setting, plan: Plan, fixed: Fixed) -> Posed:
    whole, sampled, base = _set_up(
        setting.table, setting.model, setting.init, setting.init_labels, plan.for_posing, fixed
    )
    # A compiled function would return a copy of the rows.
    whole = whole._replace(rows=jax.device_put(setting.table.rows))

    def ready(problem: Problem) -> Problem:
        rows = problem.rows.sorted_by_gaps()
        batches = Batches.of(rows, setting.key) if setting.method._is_stochastic else None
        check = problem.check and problem.check.sorted_by_gaps()
        return problem._replace(rows=rows, batches=batches, check=check)

    return Posed(ready(whole), sampled and ready(sampled), base)


@program("plan", "fixed", is_brief=True)
def _set_up(table: Table, model: Model, init: Any, init_labels: Any, plan: Plan, fixed: Fixed) -> Posed:
    problem = pose(model, table, plan, fixed)
    model, rows = problem.model, problem.rows
    valid = problem.valid & ((rows.weights > 0).sum() >= model._n_used)
    if init_labels is not None:
        in_range = (init_labels >= 0) & (init_labels < model._n_components)
        valid &= (in_range | (rows.weights == 0)).all()
    problem = problem._replace(valid=valid)
    base = model._neutral(rows.x.dtype)
    if fixed:
        base = model._to_working(fixed.restore(init, model._publish(base)))
    sampled = None
    if plan.sample_operations:
        sampled = problem.on_sample(summarise(rows, jnp.asarray(table.merged)), plan.sample_rows)
    return Posed(problem._replace(rows=None), sampled, base)


def given_starts(setting: Setting, posed: Posed, plan: Plan) -> Run:
    """The runs of a fit with a set number of restarts."""
    key, _, method, table, init, init_labels = setting
    # Labels are in the order of the table, which the problem's rows may have left.
    problem = posed.whole if init_labels is None else posed.whole._replace(rows=table.rows)
    origin = Origin(key, posed.base, init, init_labels)
    return in_groups(
        lambda numbers: start(problem, method, origin, numbers, None, plan.starts == 1),
        np.arange(plan.starts, dtype=np.int32),
        plan.lanes,
    )


class Origin(NamedTuple):
    key: Array
    base: Any
    init: Any = None
    init_labels: Int[Array, "rows"] | None = None


@program("is_alone", is_brief=True)
def start(
    problem: Problem, method: Method, origin: Origin, numbers: Array, parent: Parent | None, is_alone: bool
) -> Run:
    """A batch of runs. Each depends on its own number alone, so more restarts only add to the same ones."""
    key, base, init, init_labels = origin
    model, rows, fixed = problem.model, problem.rows, problem.fixed
    sample = problem.in_lanes(len(numbers)).sample

    def one(number: Array, parent: Parent | None) -> Run:
        if init_labels is not None:
            params = model._from_partition(key, base, rows, init_labels, fixed)
        elif init is not None and is_alone:
            params = model._to_working(init)
        else:
            draw = Draw(jax.random.fold_in(key, number), number, parent)
            params = model._start(draw, sample, rows, base, fixed)
            if init is not None:
                params = select(number == 0, model._to_working(init), params)
        return begin(problem, method, params)

    return jax.vmap(one, in_axes=(0, parent and Parent(0, None)))(numbers, parent)


@program()
def resume(problem: Problem, method: Method, params: Any) -> Run:
    """A batch of runs from working parameters."""
    return jax.vmap(lambda params: begin(problem, method, params))(params)
