"""The objective about given parameters, as a function of a flat vector of unconstrained coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Data, Rows
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model, has_users_density
from latentmix.models.base.objective import Totals
from latentmix.numerics.coordinates import Cursor, at_origin
from latentmix.numerics.linalg import epsilon
from latentmix.numerics.pytree import Record, static
from latentmix.parameters.fixed import Fixed

_ROUNDING_EPSILONS = 8
# A user's density may cancel most of its digits, as a Poisson's does at large counts.
_FOREIGN_DOUBT = 100


class Surface(Record):
    """A loss is minus the objective, scaled so that its curvature is about one along every coordinate."""

    model: Model
    rows: Data
    params: Any
    total_weight: Float[Array, ""]
    fixed: Fixed = static()
    running: Bool[Array, ""] | bool = True
    """A restart that has finished sees a level surface, or its line search would hold up the others."""

    @property
    def origin(self) -> Float[Array, "size"]:
        cursor = Cursor(None, self.total_weight.dtype)
        jax.eval_shape(
            lambda: supported(self.model._gradients).apply_step(
                self.params, cursor, self.total_weight, self.fixed
            )
        )
        # Optimizers need something to hold, even if every parameter is fixed.
        return jnp.zeros(max(cursor.size, 1), self.total_weight.dtype)

    def at(self, step: Float[Array, "size"]) -> Any:
        return supported(self.model._gradients).apply_step(
            self.params, Cursor(step, step.dtype), self.total_weight, self.fixed
        )

    def loss(self, step: Float[Array, "size"]) -> tuple[Float[Array, ""], Totals]:
        params = self.at(step)
        of_data, counts = self._total(supported(self.model._gradients).objective, params, step)
        objective = of_data + self.model._objective.penalty(params)
        return jnp.where(self.running, self.scaled(objective), 0), Totals(objective, counts)

    def expected_loss(self, step: Float[Array, "size"]) -> tuple[Float[Array, ""], Totals]:
        """Minus the gain in Q since the origin, scaled alike; and the totals at the origin."""
        params, penalty = self.at(step), self.model._objective.penalty(self.params)
        expected_gain = supported(supported(self.model._gradients).expected_gain)
        gain, (of_data, counts) = self._total(
            lambda params, part: expected_gain(params, self.params, part), params, step
        )
        loss = self.scaled(gain + (self.model._objective.penalty(params) - penalty))
        return jnp.where(self.running, loss, 0), Totals(of_data + penalty, counts)

    def scaled(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """An objective as a loss."""
        weight = at_origin(self.total_weight * self.model._objective.unit(self.params))
        return objective * (-self.model._n_components / weight)

    def rounding(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """About how far rounding moves a loss near this objective."""
        size = jnp.abs(self.scaled(objective)) + self.model._n_components
        return _ROUNDING_EPSILONS * epsilon(size) * size

    def doubt(self, objective: Float[Array, ""]) -> Float[Array, ""]:
        """How far it might, for a density not known to be accurate. Gradients are then the better guide."""
        is_accurate = self.model._em and not has_users_density(self.model)
        unknown = _FOREIGN_DOUBT * epsilon(objective) ** 0.5 * self.model._n_components
        return self.rounding(objective) + (0 if is_accurate else unknown)

    def newton_gain(self, gradient: Float[Array, "size"]) -> Float[Array, ""]:
        """What a step down this gradient gains per unit weight, at a curvature of one."""
        return (gradient**2).sum() / (2 * self.model._n_components)

    def _total(self, function: Callable[[Any, Rows], Any], params: Any, step: Array) -> tuple[Array, Any]:
        """A value and its by-products. Parts are passed over only once, so the gradient is a statistic."""
        if isinstance(self.rows, Rows):
            return function(params, self.rows)
        point = jax.lax.stop_gradient(step)
        slope = jax.value_and_grad(lambda step, part: tuple(function(self.at(step), part)), has_aux=True)
        (value, others), gradient = self.rows.total(lambda part: slope(point, part))
        return value + _level(gradient * (step - point)).sum(), others


@jax.custom_jvp
def _level(values: Array) -> Array:
    """Zeros with the slopes of `values`, so that a gradient that is not finite spoils no value."""
    return jnp.zeros_like(values)


_level.defjvps(lambda tangent, *_: tangent)
