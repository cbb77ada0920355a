"""An optax optimizer, directly on the objective."""

from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
from latentmix.models.base.model import Model
from latentmix.numerics.batching import select
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.pytree import resolved, static
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report
from latentmix.problem.surface import Surface

# A gradient this small is near an optimum, in standard deviations.
_SHORT_STEP = 0.01


class _Iterate(NamedTuple):
    params: Any
    position: Vector
    optimizer: Any


class _State(NamedTuple):
    iterate: _Iterate
    best: Report
    highest: Float[Array, ""]
    n_steps: Int[Array, ""]


@final
class Gradient(Optimizing):
    """Any optax optimizer on the objective itself, with the latent variables summed out.

    The coordinates are unconstrained and free of the data's units: a learning rate of 0.02 under Adam
    moves a mean by about 0.02 standard deviations, and `optax.sgd(1.0)` steps about as far as EM.
    The fit keeps the best parameters so far, so its trace does not fall.

    Args:
        optimizer: an `optax.GradientTransformation`. Reuse one object: each new one compiles again.
        batch_size: the rows in a random minibatch. A step of the fit is then one epoch of updates,
            after which the objective is computed on all rows.

    Example:
        >>> import jax, optax, latentmix as lm
        >>> model, method = lm.Mixture(lm.Poisson(), k=1), lm.Gradient(optax.lbfgs())
        >>> fit = lm.fit(jax.random.key(0), model, [1, 2, 3, 4, 10], method=method)
        >>> round(float(fit.params.components.rates[0, 0]), 3)
        4.0
    """

    optimizer: Any = static()
    batch_size: int | None = static(default=None)
    _by_value: bool | None = resolved(is_static=True)
    """Whether an epoch is judged without its gradient, which a rough objective makes meaningless."""

    def __post_init__(self) -> None:
        check_optimizer(self.optimizer)
        if self.batch_size is not None:
            vars(self)["batch_size"] = checked_count(self.batch_size, "batch_size", 1, 2**31 - 1)

    def _for(self, model: Model) -> Method:
        if model._objective.reseeded and self.batch_size is None:
            raise ValueError(
                f"{model} estimates its objective from random draws, which are renewed only between "
                "minibatches; give Gradient a batch_size."
            )
        return (
            super()._for(model)._replace(_by_value=model._objective.is_rough and self.batch_size is not None)
        )

    @property
    def _batch_size(self) -> int | None:
        return self.batch_size

    @property
    def _has_smooth_steps(self) -> bool:
        return self.batch_size is None and has_smooth_updates(self.optimizer)

    @property
    def _passes(self) -> int:
        return 16 if self.batch_size else 4

    @property
    def _exploring_steps(self) -> int:
        return 50 if self.batch_size else 250

    def _init(self, problem: Problem, params: Any) -> _State:
        surface = problem.surface(problem.interior_start(params))
        origin = surface.origin
        iterate = _Iterate(surface.params, origin, first_state(self.optimizer, origin))
        unknown = problem.unknown(surface.params)
        return _State(iterate, unknown, unknown.objective, jnp.int32(0))

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        surface, origin = problem.surface(state.iterate.params), jnp.zeros_like(state.iterate.position)
        if self._by_value:
            (value, totals), gradient = surface.loss(origin), jnp.full_like(origin[:1], jnp.inf)
        else:
            (value, totals), gradient = jax.value_and_grad(surface.loss, has_aux=True)(origin)
        current = report(surface, totals, gradient)
        # Among iterates that tie up to rounding, the later is nearer the optimum.
        is_level = (current.remaining_gain < state.best.remaining_gain) & (current.movement < _SHORT_STEP)
        slack = jnp.where(is_level, surface.doubt(current.objective), surface.rounding(current.objective))
        is_best = value <= surface.scaled(state.highest) + slack
        best = select(is_best | ~jnp.isfinite(current.objective), current, state.best)

        if self.batch_size is None:
            iterate = self._update(surface, state.iterate, value, gradient)
        else:
            iterate = state.iterate._replace(params=surface.params)
            iterate = problem.over_batches(self._batch_update, iterate, self.batch_size, state.n_steps)
        params = problem.refitted(problem.rearranged(iterate.params, totals.counts), state.n_steps)
        iterate = iterate._replace(params=params)
        return _State(iterate, best, jnp.maximum(state.highest, current.objective), state.n_steps + 1), best

    def _update(self, surface: Surface, iterate: _Iterate, value: Array, gradient: Vector) -> _Iterate:
        step, optimizer = propose(
            self.optimizer, iterate.optimizer, iterate.position, lambda v: surface.loss(v)[0], value, gradient
        )
        return _Iterate(surface.at(step), iterate.position + step, optimizer)

    def _batch_update(self, iterate: _Iterate, batch: Problem, share: Array) -> _Iterate:
        surface = batch.surface(iterate.params, calibrate=False)
        (value, _), gradient = jax.value_and_grad(surface.loss, has_aux=True)(
            jnp.zeros_like(iterate.position)
        )
        return self._update(surface, iterate, value, gradient)
