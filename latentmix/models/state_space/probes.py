"""Leaps out of narrow directions.

EM moves a variance, and the mean that it surrounds, by a share that shrinks with that variance. So a narrow
direction looks converged wherever it stands.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.models.base.probes import Probes
from latentmix.models.state_space.kalman import lower_root
from latentmix.models.state_space.parameters import System
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.parameters.fixed import Fixed

# All of these are ratios of standard deviations.
_WIDENING, _VAGUE = 10, 100
_NARROW = 0.3
_LEAST_FIRST = 0.01
_LEAST_MEASURABLE = 1e-3


def probes(system: System, fixed: Fixed) -> list[Probes]:
    frozen = jax.lax.stop_gradient(system)
    sizes, spreads = _deviations(frozen.state_root), _deviations(frozen.spread)
    rounding, found = epsilon(sizes) * sizes, []
    if "initial_mean" not in fixed:
        found.append(_freed_mean(system, _VAGUE * sizes))
    if "emission_covariance" not in fixed:
        is_narrow = frozen.noise_shares(frozen.spread) < _NARROW**2
        found += [_lifted_noise(system, frozen), _widened(system, "emission_root", is_narrow, 0.0)]
    for name, least in (
        ("transition_root", rounding),
        ("initial_root", rounding + _LEAST_FIRST * _deviations(frozen.transition_root)),
    ):
        if name.replace("root", "covariance") not in fixed:
            is_narrow = jnp.abs(jnp.diagonal(getattr(frozen, name))) <= _NARROW * spreads
            found.append(_widened(system, name, is_narrow, least))
    if "transition_covariance" not in fixed:
        # Noise far under the state's spread is also tried at a larger width. A smaller widening would gain
        # less than the rounding error, and could be rejected by chance.
        is_tiny = jnp.abs(jnp.diagonal(frozen.transition_root)) < _LEAST_MEASURABLE * spreads
        found.append(_widened(system, "transition_root", is_tiny, _LEAST_MEASURABLE * spreads))
    return found


def _freed_mean(system: System, vague: Float[Array, "n"]) -> Probes:
    """Move the first state's mean to where the data would put it under a vague prior."""
    return Probes(
        jnp.ones(1, bool),
        lambda _: system._replace(initial_root=jnp.diag(vague)),
        repeats=False,
        landing=lambda before, stepped: before._replace(initial_mean=stepped.initial_mean),
    )


def _lifted_noise(system: System, frozen: System) -> Probes:
    """One long leap. Short ones lose where a certain first state meets its observation with no noise."""
    lifts = _NARROW * _deviations(einsum("dn,nm->dm", frozen.emission_matrix, frozen.recent_pushes))
    is_low = jnp.abs(jnp.diagonal(frozen.emission_root)) < lifts / _WIDENING
    return Probes(
        is_low.any(keepdims=True),
        lambda _: _with_noise(system, "emission_root", jnp.where(is_low, lifts, 0)),
        repeats=False,
    )


def _widened(system: System, name: str, is_narrow: Bool[Array, "size"], least: Array | float) -> Probes:
    """Add noise to one entry at a time. A narrow direction shows as a small pivot of the triangular root."""
    root = jax.lax.stop_gradient(getattr(system, name))
    pivots = jnp.maximum(jnp.abs(jnp.diagonal(root)), least + epsilon(root) * _deviations(root))
    entries = jnp.arange(len(root), dtype=jnp.int32)
    return Probes(
        is_narrow, lambda entry: _with_noise(system, name, jnp.where(entries == entry, _WIDENING * pivots, 0))
    )


def _with_noise(system: System, name: str, deviations: Float[Array, "size"]) -> System:
    return system._replace(**{name: lower_root(jnp.hstack([getattr(system, name), jnp.diag(deviations)]))})


def _deviations(root: Float[Array, "n m"]) -> Float[Array, "n"]:
    return jnp.sqrt((root**2).sum(1))
