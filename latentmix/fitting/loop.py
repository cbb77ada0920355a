"""The one compiled loop: a batch of restarts, each stepping until it stops."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.methods.base import Method
from latentmix.numerics.batching import any_lane, namespace, select
from latentmix.numerics.compiling import compiled
from latentmix.numerics.meshes import along_all
from latentmix.numerics.pytree import Record, static
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report

# A run converges after this many steps in a row with a change under `tol`. One is not enough: a direction
# that converges fast may just have finished, and hidden one that converges slowly.
_QUIET_STEPS = 2
# With `when_level`, a run also stops once this many steps together gain less than the margin.
_WINDOW = 6


class Stopping(Record):
    tol: Float[Array, ""]
    max_iter: Int[ArrayLike, ""]
    on_parameters: bool = static()
    when_level: bool = static(default=False)
    """Whether a run also stops once several steps together have gained nothing that matters."""


class Run(NamedTuple):
    """One restart. In a batch, every leaf has a leading axis."""

    state: Any
    report: Report
    """The last sound report."""
    n_iter: Int[Array, ""]
    """-1 until the start has been evaluated."""
    quiet_steps: Int[Array, ""]
    failed: Bool[Array, ""]
    running: Bool[Array, ""]
    recent: Float[Array, "window"]
    """The objectives before the last steps, oldest first."""

    @property
    def converged(self) -> Bool[Array, ""]:
        return (self.quiet_steps >= _QUIET_STEPS) & ~self.failed

    def marked_converged(self, flags: Any) -> "Run":
        quiet_steps = namespace(self.quiet_steps).where(flags, _QUIET_STEPS, self.quiet_steps)
        return self._replace(quiet_steps=quiet_steps, running=self.running & ~flags)


def begin(problem: Problem, method: Method, params: Any) -> Run:
    """A run that has yet to evaluate its start."""
    em = problem.model._em
    if em and isinstance(problem.rows, Rows) and problem.is_whole and not method._batch_size:
        params = em.with_row_state(params, problem.rows)
    state, report = method._init(problem, params), problem.unknown(params)
    recent = jnp.full(_WINDOW, report.objective)
    return Run(state, report, jnp.int32(-1), jnp.int32(0), ~problem.valid, problem.valid, recent)


@compiled("capacity", data="problem")
def run_steps(
    problem: Problem, method: Method, stopping: Stopping, runs: Run, passes: int, capacity: int
) -> tuple[Run, Float[Array, "lanes capacity"]]:
    """Take up to `passes` steps with a batch of runs, and record each step's objective.

    `capacity` is the static bound on `passes`. A run's record is valid only while it was running.
    """
    mesh = problem.restart_mesh
    if mesh is None:
        return _loop(problem, method, stopping, passes, capacity, runs)

    def on_device(shared: tuple[Problem, Method, Stopping, int], own: Run) -> tuple[Run, Array]:
        return _loop(*shared, capacity, own)

    # Each device has a loop of its own, and tells the others nothing until it ends.
    result = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(jax.P(), along_all(mesh)),
        out_specs=along_all(mesh),
        check_vma=False,
    )((problem, method, stopping, passes), runs)
    return (
        jax.lax.with_sharding_constraint(result, NamedSharding(mesh, jax.P()))
        if mesh.is_multi_process
        else result
    )


def _loop(
    problem: Problem, method: Method, stopping: Stopping, passes: int, capacity: int, runs: Run
) -> tuple[Run, Array]:
    lanes = len(runs.running)
    step = jax.vmap(partial(step_run, problem.in_lanes(lanes), method, stopping))

    def unfinished(carry: tuple[Array, Run, Array]) -> Array:
        index, runs, _ = carry
        return any_lane((index < passes) & runs.running.any())

    def turn(carry: tuple[Array, Run, Array]) -> tuple[Array, Run, Array]:
        index, runs, objectives = carry
        runs = step(runs)
        return (
            index + 1,
            runs,
            jax.lax.dynamic_update_index_in_dim(objectives, runs.report.objective, index, 0),
        )

    objectives = jnp.zeros((capacity, lanes), runs.report.objective.dtype)
    with jax.named_scope("steps"):
        _, runs, objectives = jax.lax.while_loop(unfinished, turn, (jnp.int32(0), runs, objectives))
    return runs, objectives.T


def step_run(problem: Problem, method: Method, stopping: Stopping, run: Run) -> Run:
    """One step of one run, unless it has stopped."""
    state, report = method._step(problem._replace(running=run.running), run.state)
    # Parameters that are not finite show in their objective.
    accepted = run.running & jnp.isfinite(report.objective)
    change = report.movement if stopping.on_parameters else report.remaining_gain
    quiet_steps = jnp.where(change < stopping.tol, run.quiet_steps + 1, 0)
    recent = run.recent
    if stopping.when_level:
        gain, late_gain = report.objective - recent[0], report.objective - recent[_WINDOW // 2]
        # A run whose gains are growing is leaving a saddle point, so it must not stop.
        is_level = (gain < problem.margin(report)) & (2 * late_gain <= gain)
        quiet_steps = jnp.where(is_level, _QUIET_STEPS, quiet_steps)
        recent = jnp.append(recent[1:], report.objective)
    running = (quiet_steps < _QUIET_STEPS) & (run.n_iter + 1 < stopping.max_iter)
    stepped = Run(state, report, run.n_iter + 1, quiet_steps, run.failed, running, recent)
    halted = run._replace(failed=run.failed | run.running, running=jnp.zeros_like(running))
    # The state of a run that has stopped is never read again, so it need not be restored.
    return select(accepted, stepped._replace(state=None), halted._replace(state=None))._replace(state=state)
