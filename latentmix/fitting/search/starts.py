"""Set the problem up and begin its runs: from random starts, given parameters, a partition, or moves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from latentmix.data.columns import Columns
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import Table
from latentmix.fitting.binding import make_resolved_problem, resolved_model
from latentmix.fitting.loop import Run, begin
from latentmix.fitting.plan import Plan
from latentmix.fitting.runners import in_groups
from latentmix.methods.base import Method
from latentmix.models.base.abilities import Draw, supported
from latentmix.models.base.model import Model, n_used
from latentmix.models.starts.moves import Parent
from latentmix.numerics.batching import on_default_device, select
from latentmix.numerics.compiling import compiled
from latentmix.parameters.fixed import Fixed
from latentmix.problem.problem import Problem, stand_in

# Starts fold their own numbers into the same key.
_BATCHES = 2**31 - 1
_FEW_COMPONENTS = 4


class RunArguments(NamedTuple):
    """The checked arguments of a fit."""

    key: Array
    model: Model
    method: Method
    method_on_samples: Method
    """The method of a search's short runs."""
    init: Any


class Prepared(NamedTuple):
    whole: Problem
    sampled: Problem | None
    """What a search explores, if that is not the whole."""
    base: Any
    """Neutral parameters that hold the fixed values."""
    at_hand: Rows | None
    """For data in parts, the rows from which starts are made."""
    parted: Any = None
    """The rows with `init_labels`."""
    large_sample: Rows | None = None
    """What repairs look at, where the rows at hand are too many."""

    def for_starts(self) -> Problem:
        return self.whole._replace(
            rows=self.parted or self.at_hand or self.whole.rows, is_whole=self.at_hand is None
        )

    def for_repairs(self) -> Problem:
        problem = self.for_starts()
        return problem._replace(sample=self.large_sample or problem.rows.outline)


def set_up(
    arguments: RunArguments, table: Table, plan: Plan, fixed: Fixed, restart_mesh: Mesh | None
) -> Prepared:
    rows = table.rows

    def prepare() -> Prepared:
        # Two passes in one program may run at once, which some sources do not allow. So a streamed fit
        # resolves its model separately.
        model = arguments.model
        model, columns = resolved_model(model, table) if rows.is_streamed else (model, None)
        prepared = _set_up(table, model, columns, arguments.init, plan.for_set_up, fixed)
        return prepared if isinstance(rows, Rows) else on_default_device(prepared)

    prepared = rows.reading(prepare)
    key = jax.random.fold_in(arguments.key, _BATCHES) if plan.is_stochastic else None

    def ready(problem: Problem) -> Problem:
        rows, check = problem.rows.without_partition(), problem.check and problem.check.sorted_by_gaps()
        problem = problem._replace(
            rows=rows.sorted_by_gaps(), check=check, key=key, restart_mesh=restart_mesh
        )
        if restart_mesh is None or plan.is_traced:
            return problem
        return problem._replace(rows=jax.device_put(problem.rows, NamedSharding(restart_mesh, jax.P())))

    # A compiled function would return a copy of the rows.
    rows = jax.device_put(rows) if isinstance(rows, Rows) else rows
    whole, sampled = prepared.whole._replace(rows=rows), prepared.sampled
    if plan.is_small and prepared.at_hand is not None:
        sampled = whole._replace(rows=prepared.at_hand)
    parted = None if rows.outline.partition is None else rows
    return prepared._replace(whole=ready(whole), sampled=sampled and ready(sampled), parted=parted)


@compiled("plan", "fixed", data="table", is_brief=True)
def _set_up(
    table: Table, model: Model, columns: Columns | None, init: Any, plan: Plan, fixed: Fixed
) -> Prepared:
    """With `columns`, the model is resolved already."""
    model, columns = resolved_model(model, table) if columns is None else (model, columns)
    problem, at_hand = make_resolved_problem(model, columns, table, plan, fixed)
    fewest_rows = jnp.asarray(n_used(model) if init is None else 1, problem.n_present.dtype)
    problem = problem._replace(
        valid=problem.valid & (problem.n_present >= fewest_rows), sample=problem.sample.without_partition()
    )
    base = neutral_base(model, init, fixed, at_hand.x.dtype)
    sampled = None
    if plan.sample_operations or plan.is_stochastic:
        sampled = problem.on_sample(at_hand.without_partition(), columns, plan.sample_rows)
    if plan.is_stochastic and sampled is not None:
        problem, sampled = (own._replace(preview=sampled.rows) for own in (problem, sampled))
    at_hand_apart = None if isinstance(table.rows, Rows) else at_hand.without_partition()
    sampled, large = sampled if plan.sample_operations else None, None
    # A model may prepare its sample, as k-means fills gaps.
    if plan.repair_rows and (len(at_hand.weights) > plan.repair_rows or at_hand.gaps):
        large = stand_in(model, at_hand.without_partition(), columns, plan.repair_rows)
    return Prepared(problem._replace(rows=None), sampled, base, at_hand_apart, None, large)


def neutral_base(model: Model, init: Any, fixed: Fixed, dtype: Any) -> Any:
    """Neutral parameters that hold the fixed values."""
    base = model._starts.neutral(dtype)
    return model._to_working(fixed.restore(init, model._publish(base))) if fixed else base


def given_starts(arguments: RunArguments, prepared: Prepared, plan: Plan) -> Run:
    """The runs of a fit with a set number of restarts."""
    problem, origin = prepared.for_starts(), StartInputs(arguments.key, prepared.base, arguments.init)
    return problem.rows.reading(
        lambda: in_groups(
            lambda numbers: start(problem, arguments.method, origin, numbers, None, plan.starts == 1),
            np.arange(plan.starts, dtype=np.int32),
            plan.lanes,
        )
    )


class StartInputs(NamedTuple):
    key: Array
    base: Any
    init: Any = None


def _is_brief(
    problem: Problem, method: Method, origin: Any, numbers: Any, parent: Any, is_alone: bool
) -> bool:
    """A search among more than a few components takes many rounds, each with new starts."""
    return parent is None or problem.model._n_components <= _FEW_COMPONENTS


@compiled("is_alone", data="problem", is_brief=_is_brief)
def start(
    problem: Problem,
    method: Method,
    origin: StartInputs,
    numbers: Array,
    parent: Parent | None,
    is_alone: bool,
) -> Run:
    """A batch of runs. Each depends on its own number alone, so more restarts only add to the same ones."""
    key, base, init = origin
    model, rows, fixed = problem.model, problem.rows, problem.fixed
    sample = problem.in_lanes(len(numbers)).sample

    def one(number: Array, parent: Parent | None) -> Run:
        if rows.outline.partition is not None:
            params = supported(model._components).from_partition(key, base, rows, fixed)
        elif init is not None and is_alone:
            params = model._to_working(init)
        else:
            draw = Draw(jax.random.fold_in(key, number), number, parent, problem.try_fast)
            params = model._starts.draw(draw, sample, rows.outline, base, fixed)
            if init is not None:
                params = select(number == 0, model._to_working(init), params)
        return begin(problem, method, params)

    axes = Parent._make([0, 0, None, 0])
    return jax.vmap(one, in_axes=(0, parent and axes))(numbers, parent)


@compiled(data="problem")
def runs_from(problem: Problem, method: Method, params: Any) -> Run:
    """A batch of runs from working parameters."""
    return jax.vmap(lambda params: begin(problem, method, params))(params)
