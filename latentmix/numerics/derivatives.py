"""Operations that have a finite reverse derivative where JAX's own have none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.numerics.pytree import some_leaves


def safe_sqrt(values: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    return jnp.where(values == 0, 0, jnp.sqrt(jnp.where(values == 0, 1, values)))


def constant_where(condition: Bool[Array, "..."], values: Array) -> Array:
    """The same values, with no derivative where `condition` holds. Not even a NaN passes there."""
    return jnp.where(condition, jax.lax.stop_gradient(values), values)


def partial_jvp(function: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` in those leaves alone whose tangents are not symbolic zeros."""
    leaves, rebuilt = some_leaves(primals, lambda _: True)
    moving, _ = some_leaves(tangents, lambda leaf: not isinstance(leaf, jax.custom_derivatives.SymbolicZero))
    at = {index: leaves[index] for index in moving}
    return jax.jvp(lambda values: function(rebuilt(leaves | values)), (at,), (moving,))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def bounded_while_loop(
    goes_on: Callable[[Any], Array], step: Callable[[Any, Any], Any], most: int, shared: Any, state: Any
) -> Any:
    """`lax.while_loop` over `step(shared, state)`, for a loop that ends within `most` turns.

    The bound gives it a reverse derivative. Neither function may close over an array.
    """
    return jax.lax.while_loop(goes_on, partial(step, shared), state)


@partial(bounded_while_loop.defjvp, symbolic_zeros=True)
def _bounded_while_loop_tangents(goes_on: Any, step: Any, most: int, primals: Any, tangents: Any) -> Any:
    def by_scan(arguments: tuple[Any, Any]) -> Any:
        shared, first = arguments

        def turn(state: Any, _: None) -> tuple[Any, None]:
            return jax.lax.cond(goes_on(state), partial(step, shared), lambda state: state, state), None

        # With at most two iterations, storing values for the backward pass is cheaper than recomputing them.
        return jax.lax.scan(jax.checkpoint(turn) if most > 2 else turn, first, length=most)[0]

    return partial_jvp(by_scan, primals, tangents)
