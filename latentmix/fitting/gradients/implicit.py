"""Derivatives of an optimum, by the implicit function theorem.

At an optimum the objective's gradient g is zero, whatever the inputs. So when they move, the parameters
move by -H^-1 dg, with H the Hessian. No step of the fit is differentiated, and none is kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.table import Table
from latentmix.fitting.binding import make_problem
from latentmix.fitting.gradients.conjugate_gradients import solve
from latentmix.fitting.plan import Plan
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import select
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.derivatives import partial_jvp
from latentmix.numerics.linalg import epsilon
from latentmix.parameters.fixed import Fixed
from latentmix.problem.problem import Problem
from latentmix.problem.surface import Surface

_MOST_NEWTON_STEPS = 100
_MOST_PRODUCTS = 1000
# In standard deviations: further than this, a quadratic model is not to be trusted.
_LONGEST_STEP = 0.5
# Past these, the parameters are not at an optimum, or the system has no solution.
_MOST_GAIN, _MOST_RESIDUAL = 1e-5, 1e-2


class Inputs(NamedTuple):
    model: Model
    table: Table
    init: Any


class Outputs(NamedTuple):
    """The members of a fit that have derivatives."""

    model: Model
    params: Any
    objective: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    counts: Float[Array, "k"]
    total_weight: Float[Array, ""]


class Optimum(NamedTuple):
    params: Any
    """In the working form."""
    is_stationary: Bool[Array, ""]


class _Newton(NamedTuple):
    params: Any
    reach: Float[Array, ""]
    gain: Float[Array, ""]
    turn: Int[Array, ""]
    finished: Bool[Array, ""]


@compiled("plan", "fixed", data="inputs")
def polish(inputs: Inputs, published: Any, plan: Plan, fixed: Fixed) -> Optimum:
    """Finish a fit by Newton's method: an error in the optimum is one in its derivative."""
    problem, published = jax.lax.stop_gradient(
        (make_problem(inputs.model, inputs.table, plan, fixed), published)
    )
    first = problem.surface(problem.model._to_working(published))
    origin = first.origin
    precision = epsilon(origin) ** 0.6

    def turn(state: _Newton) -> _Newton:
        surface = first._replace(params=state.params)
        slope = jax.value_and_grad(surface.loss, has_aux=True)
        ((value, totals), gradient), product = jax.linearize(slope, origin)
        step = solve(_damped(lambda v: product(v)[1]), -gradient, 1e-3, _MOST_PRODUCTS, downhill=True).x
        length = jnp.abs(step).max()
        step = step * (state.reach * jnp.minimum(1, _LONGEST_STEP / jnp.maximum(length, precision)))
        improves = surface.loss(step)[0] <= value + surface.rounding(totals.objective)
        gain = surface.newton_gain(gradient)
        # Newton's method squares the error, so a gain that no longer shrinks is rounding.
        at_rounding = (gain >= state.gain) & (state.reach == 1) & (gain < precision**2)
        return _Newton(
            select(improves, surface.at(step), state.params),
            jnp.minimum(state.reach * jnp.where(improves, 2, 0.25), 1),
            gain,
            state.turn + 1,
            ~(length > precision) | at_rounding | (state.reach < precision),
        )

    one = jnp.ones((), origin.dtype)
    start = _Newton(first.params, one, jnp.inf * one, jnp.int32(0), ~problem.valid)
    end = jax.lax.while_loop(lambda state: ~state.finished & (state.turn < _MOST_NEWTON_STEPS), turn, start)
    return Optimum(end.params, end.gain < _MOST_GAIN)


@compiled("plan", "fixed")
def follow(inputs: Inputs, optimum: Optimum, plan: Plan, fixed: Fixed) -> Outputs:
    """A fit's results as a function of its inputs. Its derivatives are right; its value is the optimum's."""
    problem = make_problem(inputs.model, inputs.table, plan, fixed)
    surface = _anchored(problem, optimum.params, inputs.init)
    params = surface.at(_stationary_point(surface, optimum.is_stationary))
    model, rows = surface.model, surface.rows.outline
    log_likelihood, counts = supported(model._gradients).objective(params, rows)
    objective = _optimal_objective(surface, optimum.is_stationary)
    published = fixed.restore(inputs.init, model._publish(params))
    return Outputs(model, published, objective, log_likelihood, counts, surface.total_weight)


def _anchored(problem: Problem, params: Any, init: Any) -> Surface:
    """The surface about `params`, in which the fixed ones follow `init`."""
    model, rows = problem.model, problem.rows
    if problem.fixed:
        params = model._to_working(problem.fixed.restore(init, model._publish(params)))
        params = supported(model._gradients).calibrated(params, jax.lax.stop_gradient(problem.sample))
    return Surface(model, rows, params, problem.total_weight, problem.fixed)


@jax.custom_jvp
def _stationary_point(surface: Surface, is_stationary: Array) -> Vector:
    return surface.origin


@partial(_stationary_point.defjvp, symbolic_zeros=True)
def _stationary_point_tangent(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
    surface, is_stationary = primals
    point = _stationary_point(surface, is_stationary)

    def gradient(surface: Surface, step: Vector) -> Vector:
        return jax.grad(surface.loss, has_aux=True)(step)[0]

    def solver(product: Callable[[Vector], Vector], b: Vector) -> Vector:
        x, residual = solve(product, b, epsilon(b) ** 0.75, _MOST_PRODUCTS, downhill=False)
        return jnp.where(is_stationary & (residual < _MOST_RESIDUAL), x, jnp.nan)

    _, drift = partial_jvp(lambda surface: gradient(surface, point), surface, tangents[0])
    _, product = jax.linearize(partial(gradient, surface), point)
    return point, jax.lax.custom_linear_solve(_damped(product), -drift, solver, symmetric=True)


@jax.custom_jvp
def _optimal_objective(surface: Surface, is_stationary: Array) -> Array:
    return surface.loss(surface.origin)[1].objective


@partial(_optimal_objective.defjvp, symbolic_zeros=True)
def _optimal_objective_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The objective is level in the parameters, so only its higher derivatives need a system solved."""
    surface, is_stationary = primals
    point = _stationary_point(surface, is_stationary)
    _, tangent = partial_jvp(lambda surface: surface.loss(point)[1].objective, surface, tangents[0])
    return _optimal_objective(*primals), tangent * jnp.where(is_stationary, 1, jnp.nan).astype(tangent.dtype)


def _damped(product: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
    """Some directions change nothing, such as a rotation of loadings. This keeps the system regular."""
    return lambda v: product(v) + 4 * epsilon(v) ** 0.875 * v
