"""What the methods that call an optax optimizer share. optax is slow to import, so that waits for its use."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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
from latentmix.numerics.probability import keys_as_bits, keys_from_bits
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
    state = jax.eval_shape(partial(_initial, optimizer), jax.ShapeDtypeStruct((1,), jnp.float32))
    return not _holds(state, kinds)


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
    # Adam takes the root of a gradient's square, which has no derivative where the gradient is zero.
    is_idle = gradient == 0
    gradient = constant_where(is_idle, gradient)
    state = keys_from_bits(state, _initial(optimizer, position))
    offered = {"value": value, "grad": gradient, "value_fn": lambda point: loss(point - position)}
    with _calling_optimizer():
        step, new_state = optimizer.update(gradient, state, position, **_accepted(optimizer, offered))
    if (shapes := jax.tree.map(jnp.shape, step)) != position.shape:
        raise TypeError(
            f"optimizer gave an update of shape {shapes} for a gradient of shape {position.shape}; "
            "one that averages the gradients of single rows, such as optax.contrib.dpsgd, cannot be used."
        )
    step = constant_where(is_idle & (step == 0), step)
    # With x64 on, some optimizers widen what they are given.
    new, old = (step, keys_as_bits(new_state)), (position, keys_as_bits(state))
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), new, old)


def first_state(optimizer: Any, origin: Vector) -> Any:
    """With any keys as their bits, so that the host and a file can hold them."""

    def narrowed(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        is_wider = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize > origin.dtype.itemsize
        return leaf.astype(origin.dtype if is_wider else leaf.dtype)

    return jax.tree.map(narrowed, keys_as_bits(_initial(optimizer, origin)))


def _accepted(optimizer: Any, extra_arguments: dict[str, Any]) -> dict[str, Any]:
    """The type alone does not tell: `MultiSteps` takes any, and `sam` none, though its type says it does."""
    import optax

    if type(optimizer) is optax.GradientTransformation:
        return {}
    parameters = inspect.signature(optimizer.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in extra_arguments.items() if takes_any or name in parameters}


def _initial(optimizer: Any, origin: Vector) -> Any:
    import optax

    with _calling_optimizer():
        state = optimizer.init(origin)
    if _holds(state, optax.LookaheadState):
        raise TypeError(
            "optax.lookahead needs a fast and a slow copy of the parameters, and a fit keeps one; "
            "pass its fast optimizer alone."
        )
    return state


def _holds(state: Any, kinds: Any) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


@contextmanager
def _calling_optimizer() -> Iterator[None]:
    try:
        # optax mixes its integer counts with floats.
        with jax.numpy_dtype_promotion("standard"):
            yield
    except (TypeError, ValueError, AttributeError, LookupError, AssertionError) as error:
        raise TypeError(
            f"optimizer raised {error!r:.300}; use one that takes the parameters as one flat vector, "
            "and needs no extra argument but value, grad and value_fn."
        ) from error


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
