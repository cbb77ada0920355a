"""Steps in the unconstrained coordinates of a state-space model, for optimizers and for derivatives."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.families.gaussian.charts import moved_factors
from latentmix.families.gaussian.spectra import Code
from latentmix.models.base.sequential import first_step_unit
from latentmix.models.state_space.equations import Equation, Free, with_moved_mean
from latentmix.models.state_space.parameters import System
from latentmix.numerics.coordinates import Cursor, Steps, at_origin
from latentmix.numerics.linalg import einsum
from latentmix.parameters.fixed import Fixed

_UNCONSTRAINED = Code("V", "V", "V")


def moved(
    system: System, cursor: Cursor, fixed: Fixed, of_transition: Free, floors: Array, mean_length: Array
) -> System:
    mean, root, n = system.initial_mean, system.initial_root, len(system.centre)
    if "initial_mean" not in fixed:
        mean = mean + first_step_unit(mean_length) * einsum("ab,b->a", at_origin(root), cursor.take(n))
    if "initial_covariance" not in fixed:
        root = _moved_root(root, cursor)
    transition = with_moved_mean(system.transition, cursor, system.states, of_transition)
    if of_transition.covariance and (has_noise := of_transition.independent_noise) is not None:
        entries = np.flatnonzero(has_noise)
        growth = jnp.zeros(n, mean.dtype).at[entries].set(cursor.take(len(entries)) * 2**-0.5)
        transition = transition._replace(root=transition.root * jnp.abs(1 + growth)[None])
    elif of_transition.covariance:
        transition = transition._replace(root=_moved_root(transition.root, cursor))
    emission = moved_emission(system.emission, cursor, system.states, fixed, floors)
    return system._replace(initial_mean=mean, initial_root=root, transition=transition, emission=emission)


def moved_emission(
    emission: Equation, cursor: Cursor, states: Float[Array, "n 1+n"], fixed: Fixed, floors: Float[Array, "d"]
) -> Equation:
    free, least = Free.of("emission", fixed), at_origin(emission).whitened(floors)
    emission = with_moved_mean(emission, cursor, states, free)
    return emission._replace(root=_moved_root(emission.root, cursor, least)) if free.covariance else emission


def _moved_root(root: Float[Array, "n n"], cursor: Cursor, least: Array | None = None) -> Float[Array, "n n"]:
    """`least` is a floor on the covariance, whitened."""
    one, floor = jnp.ones((), root.dtype), jnp.zeros_like(root) if least is None else least
    return moved_factors(_UNCONSTRAINED, root[None], floor[None], Steps(cursor, one[None], one))[0]
