"""Expectation-maximization with an optax optimizer for its M-step."""

from functools import cache
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.arrays import checked_count
from latentmix.methods.base import Method
from latentmix.methods.optimizing import (
    Optimizing,
    check_optimizer,
    first_state,
    has_smooth_updates,
    propose,
    report,
)
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.numerics.batching import select, take
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.linalg import epsilon
from latentmix.numerics.pytree import static
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report

_SHORTENING, _LENGTHENING = 0.25, 2.0
# Over this many standard deviations, Q is as good as quadratic.
_SHORT_STEP = 0.1


class _State(NamedTuple):
    params: Any
    position: Vector
    optimizer: Any
    reach: Float[Array, ""]
    """The share of the optimizer's step that is tried."""


class _Point(NamedTuple):
    offset: Vector
    value: Float[Array, ""]
    gradient: Vector


class _Search(NamedTuple):
    """An M-step under way."""

    accepted: _Point
    trial: Vector
    optimizer: Any
    reach: Float[Array, ""]


@final
class GeneralizedEM(Optimizing):
    """An exact E-step, then optax steps on the expected complete log-likelihood Q.

    A step that would lower Q is rejected and the next is shorter, so the objective never falls
    (Dempster, Laird and Rubin, 1977). The coordinates are those of `Gradient`.

    Args:
        optimizer: an `optax.GradientTransformation`; by default, L-BFGS without a line search.
            Reuse one object: each new one compiles again.
        steps: the optimizer's steps in each M-step. Each is a pass over the data.
    """

    optimizer: Any = static(default=None)
    steps: int = static(default=5)

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            check_optimizer(self.optimizer)
        vars(self)["steps"] = checked_count(self.steps, "steps", 1, 10_000)

    @property
    def _has_learning_rate(self) -> bool:
        return self.optimizer is not None

    @property
    def _has_smooth_steps(self) -> bool:
        return has_smooth_updates(self._optimizer)

    @property
    def _passes(self) -> int:
        return 4 * (self.steps + 1)

    @property
    def _optimizer(self) -> Any:
        return _default_optimizer() if self.optimizer is None else self.optimizer

    def _for(self, model: Model) -> Method:
        supported(supported(model._gradients, "GeneralizedEM").expected_gain, "GeneralizedEM")
        return super()._for(model)

    def _init(self, problem: Problem, params: Any) -> _State:
        surface = problem.surface(problem.interior_start(params))
        origin = surface.origin
        return _State(
            surface.params, origin, first_state(self._optimizer, origin), jnp.ones((), origin.dtype)
        )

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        surface, origin = problem.surface(state.params), jnp.zeros_like(state.position)

        def turn(search: _Search, index: Array) -> tuple[_Search, Any]:
            offset = search.accepted.offset + search.trial
            (value, totals), gradient = jax.value_and_grad(surface.expected_loss, has_aux=True)(offset)
            tried = _Point(offset, value, gradient)
            judged = _judged(
                search, tried, surface.rounding(totals.objective), surface.doubt(totals.objective)
            )
            search = select(index == 0, search._replace(accepted=tried), judged)

            def next_trial(search: _Search) -> _Search:
                # A line search scales its tolerance by the loss, so it gets the whole loss, not the change.
                (offset, value, gradient), base = search.accepted, surface.scaled(totals.objective)
                step, optimizer = propose(
                    self._optimizer,
                    search.optimizer,
                    state.position + offset,
                    lambda v: base + surface.expected_loss(offset + v)[0],
                    base + value,
                    gradient,
                )
                return search._replace(trial=search.reach * step, optimizer=optimizer)

            search = jax.lax.cond(index < self.steps, next_trial, lambda search: search, search)
            return search, report(surface, totals, gradient)._replace(params=None)

        optimizer = _without_curvature(state.optimizer)
        search = _Search(_Point(origin, state.reach, origin), origin, optimizer, state.reach)
        # The first iteration evaluates a step of zero, where Q has the same gradient as the objective.
        search, reports = jax.lax.scan(turn, search, jnp.arange(self.steps + 1))
        first = take(reports, 0)._replace(params=surface.params)
        # Steps that are not finite are all rejected, but the optimizer has diverged.
        offset = jnp.where(jnp.isfinite(search.trial).all(), search.accepted.offset, jnp.nan)
        params = problem.rearranged(surface.at(offset), first.counts)
        return _State(params, state.position + offset, search.optimizer, search.reach), first


@cache
def _default_optimizer() -> Any:
    import optax

    return optax.lbfgs(memory_size=5, linesearch=None)


def _judged(search: _Search, tried: _Point, rounding: Array, doubt: Array) -> _Search:
    (_, value, gradient), trial = search.accepted, search.trial
    # Where values tie up to rounding, the slopes at both ends still tell a gain from a loss.
    before, after = (gradient * trial).sum(), (tried.gradient * trial).sum()
    is_clear = (after <= -before / 2) & (before < 0) & (jnp.abs(trial).max() < _SHORT_STEP)
    by_slopes = (tried.value <= value + jnp.where(is_clear, doubt, rounding)) & (before + after <= 0)
    improves = ((tried.value < value - rounding) | by_slopes) & jnp.isfinite(tried.gradient).all()
    # Momentum can point the wrong way, which no shortening mends.
    factor = jnp.where(improves, _LENGTHENING, jnp.where(before < 0, _SHORTENING, 1))
    reach = jnp.clip(search.reach * factor, epsilon(trial) ** 4, 1)
    return search._replace(accepted=select(improves, tried, search.accepted), reach=reach)


def _without_curvature(state: Any) -> Any:
    """What L-BFGS remembers is of the last E-step's Q. All else, such as a schedule's count, goes on."""
    import optax

    def is_memory(node: Any) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    return jax.tree.map(
        lambda node: jax.tree.map(jnp.zeros_like, node) if is_memory(node) else node, state, is_leaf=is_memory
    )
