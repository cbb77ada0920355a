"""Derivatives of a set number of steps from one start, by taking those steps again under differentiation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.columns import summarise
from latentmix.data.layout.table import Table
from latentmix.fitting.binding import make_resolved_problem
from latentmix.fitting.gradients.implicit import Outputs
from latentmix.fitting.loop import Run, Stopping, step_run
from latentmix.fitting.plan import Plan
from latentmix.fitting.result.report import publish
from latentmix.fitting.search.starts import RunArguments, StartInputs, neutral_base, start
from latentmix.numerics.batching import take
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import following_steps
from latentmix.parameters.fixed import Fixed


@compiled("plan", "fixed", "max_iter")
def follow(
    arguments: RunArguments, table: Table, reached: Float[Array, ""], plan: Plan, fixed: Fixed, max_iter: int
) -> Outputs:
    """The results of a fit with `tol=0` as a function of its inputs. `reached` is the fit's own objective."""
    with following_steps(True):
        return _follow(arguments, table, reached, plan, fixed, max_iter)


def _follow(
    arguments: RunArguments, table: Table, reached: Array, plan: Plan, fixed: Fixed, max_iter: int
) -> Outputs:
    key, model, method, _, init = arguments
    # A start that is drawn depends on the data through the summary and the sample, too.
    columns = summarise(table.rows, jnp.asarray(table.merged), with_derivatives=True)
    model = model._resolve(columns, table.rows)
    problem, _ = make_resolved_problem(model, columns, table, plan, fixed)
    problem = problem._replace(sample=problem.sample.without_partition())
    origin = StartInputs(key, neutral_base(model, init, fixed, reached.dtype), init)
    first = start(problem, method, origin, jnp.zeros(1, jnp.int32), None, True)

    problem = problem._replace(rows=problem.rows.without_partition())
    stopping = Stopping(jnp.zeros_like(reached), jnp.int32(max_iter), False)

    @jax.checkpoint
    def turn(run: Run, _: None) -> tuple[Run, None]:
        run = step_run(problem, method, stopping, run)
        report = jax.lax.stop_gradient(run.report)
        return run._replace(report=report._replace(params=run.report.params, counts=run.report.counts)), None

    # The first iteration only evaluates the start, so the scan needs one more than `max_iter`.
    end = jax.lax.scan(turn, take(first, 0), length=max_iter + 1)[0].report
    published = publish(problem, end.params, init if fixed else None, init is None)
    outputs = Outputs(
        model,
        published.params,
        published.objective,
        published.log_likelihood,
        end.counts,
        problem.total_weight,
    )
    # Rounding can send the steps another way than the fit's, and their derivative is then not its own.
    margin = model._objective.margin(reached, problem.row_weight, problem.total_weight)
    return jax.tree.map(partial(_void_unless, jnp.abs(published.objective - reached) <= margin), outputs)


def _void_unless(is_sound: Array, leaf: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        return leaf
    return leaf * jnp.where(is_sound, 1, jnp.nan).astype(jnp.result_type(leaf))
