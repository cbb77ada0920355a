"""The coefficients of the inputs by generalised least squares, on the filter's innovations.

EM moves a coefficient by a share that shrinks with its equation's noise, so beside a precise observation it
hardly moves at all. The likelihood is exactly quadratic in these coefficients, and one Newton step finds its
maximum (Liu and Rubin, 1994). That takes a pass of the filter for each, so it is taken only as a probe.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.models.gaussian_chain import kalman
from latentmix.models.gaussian_chain.chain import Chain
from latentmix.models.state_space.equations import Equation, Free, regress
from latentmix.models.state_space.parameters import System
from latentmix.numerics.batching import any_lane
from latentmix.numerics.linalg import einsum

# With more coefficients there are many columns, whose noise does not all vanish beside a small state.
_MOST_COEFFICIENTS = 256


class NormalEquations(NamedTuple):
    """For each equation that has inputs, and each of its rows: the offset, then the standardised terms."""

    gradient: Float[Array, "size"]
    curvature: Float[Array, "size size"]


def is_worthwhile(system: System) -> bool:
    return 0 < sum(_sizes(system)) <= _MOST_COEFFICIENTS


def normal_equations(
    system: System, rows: Rows, chain_of: Callable[[System, Rows], Chain]
) -> NormalEquations:
    """Zeros, unless the system asks for them."""
    size, dtype = sum(_sizes(system)), rows.x.dtype

    def innovations(direction: Array) -> Array:
        """They are linear in the data and the coefficients together. The first entry scales what is given."""
        scale = direction[0]
        scaled: dict[str, Any] = {"initial_mean": scale * system.initial_mean}
        for name in "transition", "emission":
            equation = getattr(system, name)
            scaled[name] = equation._replace(inputs=scale * equation.inputs, offset=scale * equation.offset)
        chain = chain_of(_shifted(system._replace(**scaled), direction[1:]), rows._replace(x=scale * rows.x))
        misfit = kalman.forward(chain).links.misfit
        return (misfit * jnp.sqrt(tracks_of(rows).grid(rows.weights))[:, None]).ravel()

    def products() -> Array:
        stacked = jax.lax.map(innovations, jnp.eye(1 + size, dtype=dtype))
        return einsum("an,bn->ab", stacked[1:], stacked)

    found = jax.lax.cond(
        any_lane(system.asks_for_regression > 0), products, lambda: jnp.zeros((size, 1 + size), dtype)
    )
    return NormalEquations(-found[:, 0], found[:, 1:])


def solved(system: System, sums: NormalEquations, of_transition: Free, of_emission: Free) -> System:
    pairs = (system.transition, of_transition), (system.emission, of_emission)
    basis = block_diag(
        *(_free_directions(equation, free) for equation, free in pairs if equation.inputs.size)
    )
    if not basis.size:
        return system
    gradient = einsum("a,af->f", sums.gradient, basis)
    curvature = einsum("af,ab,bg->fg", basis, sums.curvature, basis)
    (step,), _ = regress(jnp.zeros((1, 1), basis.dtype), gradient[None], curvature)
    return _shifted(system, einsum("af,f->a", basis, step))


def _sizes(system: System) -> list[int]:
    return [
        own.inputs.size and own.inputs.size + own.offset.size for own in (system.transition, system.emission)
    ]


def _shifted(system: System, step: Float[Array, "size"]) -> System:
    def shifted(equation: Equation, step: Array) -> Equation:
        if not step.size:
            return equation
        shift, slopes = jnp.split(step.reshape(len(equation.offset), -1), [1], 1)
        slopes = slopes / equation.terms_spread[None]
        shift = shift[:, 0] - einsum("mp,p->m", slopes, equation.terms_centre)
        return equation._replace(inputs=equation.inputs + slopes, offset=equation.offset + shift)

    of_transition, of_emission = jnp.split(step, _sizes(system)[:1])
    return system._replace(
        transition=shifted(system.transition, of_transition), emission=shifted(system.emission, of_emission)
    )


def _free_directions(equation: Equation, free: Free) -> Float[Array, "size free"]:
    (m, p), dtype = equation.inputs.shape, equation.root.dtype
    basis = jnp.eye(1 + p, dtype=dtype)
    if not free.offset:
        basis = basis.at[0, 1:].set(equation.terms_centre / equation.terms_spread)
    basis = basis[:, np.flatnonzero([free.offset, *[free.inputs] * p])]
    rows = np.arange(m) if free.independent_noise is None else np.flatnonzero(free.independent_noise)
    return jnp.kron(jnp.eye(m, dtype=dtype)[:, rows], basis)
