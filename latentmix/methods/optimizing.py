"""What the methods that call an optax optimizer share. optax is slow to import, so that waits for its use."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from latentmix.methods.base import Method
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import Model
from latentmix.models.base.objective import Totals
from latentmix.numerics.batching import is_free_of_nan
from latentmix.numerics.coordinates import Vector
from latentmix.numerics.derivatives import constant_where
from latentmix.problem.results import Report
from latentmix.problem.surface import Surface

# The objective can be this much flatter than Q, along the directions in which EM is slow.
_FLATNESS = 100


class Optimizing(Method):
    _uses_gradients: ClassVar[bool] = True

    def _for(self, model: Model) -> Method:
        name = type(self).__name__
        if obstacle := supported(model._gradients, name).obstacle:
            raise ValueError(f"{name} {obstacle}")
        return self


def has_smooth_updates(optimizer: Any) -> bool:
    """optax's L-BFGS divides by zero on the way back, and reverse mode cannot pass a line search's loop."""
    import optax

    kinds = (
        optax.ScaleByLBFGSState,
        optax.ScaleByZoomLinesearchState,
        optax.ScaleByBacktrackingLinesearchState,
    )
    state = jax.eval_shape(optimizer.init, jax.ShapeDtypeStruct((1,), jnp.float32))
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return not any(isinstance(node, kinds) for node in nodes)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, member, None)) for member in ("init", "update")):
        raise TypeError(
            f"optimizer must be an optax optimizer such as optax.adam(0.02), not {optimizer!r:.60}."
        )


def propose(
    optimizer: Any,
    state: Any,
    position: Vector,
    loss: Callable[[Vector], Array],
    value: Array,
    gradient: Vector,
) -> tuple[Vector, Any]:
    """The optimizer's next step, and its new state.

    The coordinates move with the parameters, so the optimizer is told the sum of its steps as their
    `position`. `loss` takes a step from there, for a line search.
    """
    import optax

    # Adam takes the root of a gradient's square, which has no derivative where the gradient is zero.
    is_idle = gradient == 0
    gradient = constant_where(is_idle, gradient)
    # optax mixes its integer counts with floats.
    with jax.numpy_dtype_promotion("standard"):
        step, new_state = optax.with_extra_args_support(optimizer).update(
            gradient,
            state,
            position,
            value=value,
            grad=gradient,
            value_fn=lambda point: loss(point - position),
        )
    step = constant_where(is_idle & (step == 0), step)
    # With x64 on, some optimizers widen what they are given.
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), (step, new_state), (position, state))


def first_state(optimizer: Any, origin: Vector) -> Any:
    def narrowed(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        is_wider = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > origin.dtype.itemsize
        return leaf.astype(origin.dtype if is_wider else leaf.dtype)

    return jax.tree.map(narrowed, optimizer.init(origin))


def report(surface: Surface, totals: Totals, gradient: Vector) -> Report:
    """Convergence is read from the gradient alone, so a short or rejected step cannot pass for it."""
    return Report(
        surface.params,
        # XLA's CPU code can lose a NaN on its way to the objective.
        jnp.where(is_free_of_nan(surface.params), totals.objective, jnp.nan),
        totals.counts,
        _FLATNESS * surface.newton_gain(gradient),
        jnp.where(jnp.isfinite(gradient), jnp.abs(gradient), jnp.inf).max(),
    )
