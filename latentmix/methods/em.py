"""Plain expectation-maximization."""

from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jaxtyping import Array

from latentmix.methods.base import Method, Problem, Report
from latentmix.methods.generalized_em import GeneralizedEM
from latentmix.models.base import Model
from latentmix.numerics.batching import zeros_like_result
from latentmix.numerics.linalg import epsilon, tiny

_SLOWEST_RATE = 1 - 1e-4
# What one rate does not explain of a step may be a slower mode, which would go on for about this many steps.
_HIDDEN_STEPS = 100


class _State(NamedTuple):
    params: Any
    last_step: Array
    """The step that led to `params`, scaled so that half its square is its gain."""


@final
class EM(Method):
    """Expectation-maximization (Dempster, Laird and Rubin, 1977): an exact E-step, then an M-step.

    Near an optimum each step is the last one times a rate r, so the gain that remains is this
    step's gain in expected log-likelihood over 1 - r. Both are read from the steps themselves.
    Differences of the objective would sink into float32 noise long before a slow climb ends.

    For a family with no M-step of its own, this is `GeneralizedEM()`.
    """

    def _for(self, model: Model) -> Method:
        return self if model._has_update else GeneralizedEM()._for(model)

    def _init(self, problem: Problem, params: Any) -> _State:
        return _State(params, zeros_like_result(lambda p: _scaled_step(problem.changes(p, p)), params))

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        objective, statistics, params = problem.update(state.params)
        changes = problem.changes(state.params, params)
        step = _scaled_step(changes)
        # A projection, not a ratio of lengths: rounding noise has no direction, so its rate is zero.
        rate = (step * state.last_step).sum() / jnp.maximum((state.last_step**2).sum(), tiny(step))
        gain = 0.5 * (step**2).sum()
        # EM never turns back near an optimum, so a small step that does is rounding alone.
        noise = epsilon(step) * sum((change.shares * jnp.ones_like(change.steps)).sum() for change in changes)
        is_noise = (rate < 0) & (gain < noise)
        rate = jnp.clip(rate, 0, _SLOWEST_RATE)
        hidden = 0.5 * ((step - rate * state.last_step) ** 2).sum() * rate * _HIDDEN_STEPS
        remaining_gain = jnp.where(is_noise, 0, gain / (1 - rate) + hidden)
        movement = jnp.stack([jnp.abs(change.steps).max() for change in changes]).max()
        return _State(params, step), Report(
            state.params, objective, statistics.counts, remaining_gain, movement
        )


def _scaled_step(changes: list[Any]) -> Array:
    return jnp.concatenate([(change.steps * jnp.sqrt(change.shares)).ravel() for change in changes])
