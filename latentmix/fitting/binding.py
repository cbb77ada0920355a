"""Bind a model to its data: resolve its defaults, and draw the samples."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import Columns, summarise
from latentmix.data.input.cells import broken_rows
from latentmix.data.layout.rows import Rows, row_weight
from latentmix.data.layout.table import Table, is_in_range
from latentmix.fitting.plan import Plan
from latentmix.models.base.model import Model
from latentmix.parameters.fixed import Fixed
from latentmix.problem import guard
from latentmix.problem.problem import Problem, shrunk, stand_in

# Each part of the data is first reduced to a weighted subset, its stand-in, and samples are drawn from those.
# Together the stand-ins hold this many times the rows of a sample.
_OVERSAMPLING = 4


def resolved_model(model: Model, table: Table) -> tuple[Model, Columns]:
    columns = summarise(table.rows, jnp.asarray(table.merged) if table.is_checked else None)
    return model._resolve(columns, table.rows), columns


def make_problem(model: Model, table: Table, plan: Plan, fixed: Fixed) -> Problem:
    """Bind a model to a table."""
    return make_resolved_problem(*resolved_model(model, table), table, plan, fixed)[0]


def make_resolved_problem(
    model: Model, columns: Columns, table: Table, plan: Plan, fixed: Fixed
) -> tuple[Problem, Rows]:
    """With the rows at hand: all of them, unless they are in parts and more than a sample."""

    def sums(part: Rows) -> Any:
        constant = guard.fast_kernel(model).constant(part) if plan.try_fast else None
        return part.weight_sums(), constant, None if table.is_checked else _n_invalid(model, part)

    size = None if plan.is_small else _OVERSAMPLING * plan.sample_rows
    (weights, constant, n_invalid), at_hand = table.rows.digest(sums, partial(shrunk, model, columns), size)
    problem = Problem(
        model=model,
        rows=table.rows,
        sample=stand_in(model, at_hand, columns, plan.sample_rows),
        total_weight=weights[0],
        row_weight=row_weight(*weights),
        n_present=weights[1],
        fast_constant=0.0 if constant is None else constant,
        valid=jnp.array(True) if table.is_checked else is_in_range(table.rows) & (n_invalid == 0),
        try_fast=plan.try_fast,
        fixed=fixed,
    )
    return problem, at_hand


def _n_invalid(model: Model, rows: Rows) -> Float[Array, ""]:
    """Repeat, as data, the checks of single rows that traced input escapes."""

    def count_broken(block: Rows) -> Array:
        return broken_rows(model._inputs.violations(block.x), block.x).sum()

    is_bad = ~(rows.weights >= 0)
    if rows.labels is not None:
        is_bad |= rows.labels >= model._n_components
    if rows.partition is not None:
        is_bad |= ((rows.partition < 0) | (rows.partition >= model._n_components)) & (rows.weights != 0)
    is_broken = rows.sum(count_broken, per_lane=0, shared=2 * len(rows.x)) > 0
    return (is_broken | is_bad.any()).astype(rows.x.dtype)
