"""Leaps out of narrow directions.

EM moves a variance, and the mean that it surrounds, by a share that shrinks with that variance. So a narrow
direction looks converged wherever it stands.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.models.base.probes import Probes
from latentmix.models.state_space.equations import Free, with_added_noise
from latentmix.models.state_space.parameters import System
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.parameters.fixed import Fixed

# All of these are ratios of standard deviations.
_WIDENING, _VAGUE = 10, 100
_NARROW = 0.3
_LEAST_FIRST = 0.01
_LEAST_MEASURABLE = 1e-3

Widening = Callable[[Float[Array, "size"]], System]
"""From standard deviations to the system with that much more noise in one of its parts."""


def probes(system: System, typical: System, fixed: Fixed, of_transition: Free) -> list[Probes]:
    """`typical` is the system itself, or that of one regime. It decides which directions are narrow."""
    frozen = jax.lax.stop_gradient(typical)
    sizes, spreads = _deviations(frozen.states), _deviations(frozen.spread)
    rounding, found = epsilon(sizes) * sizes, []

    def in_equation(name: str) -> Widening:
        equation = getattr(system, name)
        return lambda added: system._replace(
            **{name: equation._replace(root=with_added_noise(equation.root, added))}
        )

    def in_first_state(added: Array) -> System:
        return system._replace(initial_root=with_added_noise(system.initial_root, added))

    if "initial_mean" not in fixed:
        found.append(_freed_mean(system, _VAGUE * sizes))
    if "emission_covariance" not in fixed:
        widen, is_narrow = in_equation("emission"), frozen.emission.noise_shares(frozen.spread) < _NARROW**2
        found += [_lifted_noise(widen, frozen), _widened(widen, frozen.emission.root, is_narrow, 0.0)]
    root, has_noise = frozen.transition.root, of_transition.independent_noise
    pivots = jnp.where(True if has_noise is None else has_noise, jnp.abs(jnp.diagonal(root)), jnp.inf)
    if of_transition.covariance:
        found.append(_widened(in_equation("transition"), root, pivots <= _NARROW * spreads, rounding))
    if "initial_covariance" not in fixed:
        is_narrow = jnp.abs(jnp.diagonal(frozen.initial_root)) <= _NARROW * spreads
        least = rounding + _LEAST_FIRST * _deviations(root)
        found.append(_widened(in_first_state, frozen.initial_root, is_narrow, least))
    if of_transition.covariance:
        # Noise far under the state's spread is also tried at a larger width. A smaller widening would gain
        # less than the rounding error, and could be rejected by chance.
        least = _LEAST_MEASURABLE * spreads
        found.append(_widened(in_equation("transition"), root, pivots < least, least))
    return found


def _freed_mean(system: System, vague: Float[Array, "n"]) -> Probes:
    """Move the first state's mean to where the data would put it under a vague prior."""
    return Probes(
        jnp.ones(1, bool),
        lambda _: system._replace(initial_root=jnp.diag(vague)),
        repeats=False,
        landing=lambda before, stepped: before._replace(initial_mean=stepped.initial_mean),
    )


def _lifted_noise(widen: Widening, frozen: System) -> Probes:
    """One long leap. Short ones lose where a certain first state meets its observation with no noise."""
    lifts = _NARROW * _deviations(einsum("dn,nm->dm", frozen.emission.matrix, frozen.recent_pushes))
    is_low = jnp.abs(jnp.diagonal(frozen.emission.root)) < lifts / _WIDENING
    return Probes(is_low.any(keepdims=True), lambda _: widen(jnp.where(is_low, lifts, 0)), repeats=False)


def _widened(widen: Widening, root: Array, is_narrow: Bool[Array, "size"], least: Array | float) -> Probes:
    """Add noise to one entry at a time. A narrow direction shows as a small pivot of the triangular root."""
    pivots = jnp.maximum(jnp.abs(jnp.diagonal(root)), least + epsilon(root) * _deviations(root))
    entries = jnp.arange(len(root), dtype=jnp.int32)
    return Probes(is_narrow, lambda entry: widen(jnp.where(entries == entry, _WIDENING * pivots, 0)))


def _deviations(root: Float[Array, "n m"]) -> Float[Array, "n"]:
    return jnp.sqrt((root**2).sum(1))
