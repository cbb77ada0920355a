"""Read from two successive steps of EM how much it has still to gain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.families.base import Change
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import epsilon, tiny

SLOWEST_RATE = 1 - 1e-4
# The part of a step that one rate of convergence does not explain may belong to a slower direction, which is
# assumed to go on for about this many steps.
_HIDDEN_STEPS = 100


class Stride(NamedTuple):
    step: Float[Array, "size"]
    """Scaled so that half its square is its gain per unit weight."""
    remaining_gain: Float[Array, ""]
    movement: Float[Array, ""]
    is_noise: Bool[Array, ""]


def scaled_step(changes: list[Change]) -> Float[Array, "size"]:
    return jnp.concatenate([(change.steps * safe_sqrt(change.shares)).ravel() for change in changes])


def largest_step(changes: list[Change]) -> Float[Array, ""]:
    return jnp.stack([jnp.abs(change.steps).max() for change in changes]).max()


def measure(changes: list[Change], last_step: Float[Array, "size"]) -> Stride:
    followed = scaled_step(changes)
    # Only the step has a bearing on the parameters, so only it has a derivative.
    step, last_step, changes = jax.lax.stop_gradient((followed, last_step, changes))
    # A projection, not a ratio of lengths: rounding noise has no direction, so its rate is zero.
    rate = (step * last_step).sum() / jnp.maximum((last_step**2).sum(), tiny(step))
    gain = 0.5 * (step**2).sum()
    # EM never reverses direction near an optimum, so a small step that does is only rounding error.
    noise = epsilon(step) * sum((change.shares * jnp.ones_like(change.steps)).sum() for change in changes)
    is_noise = (rate < 0) & (gain < noise)
    rate = jnp.clip(rate, 0, SLOWEST_RATE)
    hidden = 0.5 * ((step - rate * last_step) ** 2).sum() * rate * _HIDDEN_STEPS
    return Stride(
        followed, jnp.where(is_noise, 0, gain / (1 - rate) + hidden), largest_step(changes), is_noise
    )
