"""Covariances as volume, shape and orientation (Banfield and Raftery, 1993; Celeux and Govaert, 1995).

Each of the three is equal across components (E), varies (V), or is the identity (I). An M-step finds
each component's free covariance, and the functions here find the best constrained ones from those.
Where there is no closed form they alternate from the current covariances, so a step never loses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.numerics import linalg
from latentmix.numerics.devices.factorisations import principal_axes, triangularise
from latentmix.numerics.linalg import einsum

CODES = "EII VII EEI VEI EVI VVI EEE VEE EVE VVE EEV VEV EVV VVV".split()  # noqa: SIM905
_ALTERNATIONS = 4
_SWEEPS = 3

Spectra = Float[Array, "k d"]
"""Variances along each component's axes."""


class Code(NamedTuple):
    volume: str
    shape: str
    orientation: str

    def n_parameters(self, k: Any, d: int) -> Any:
        copies = {"I": 0, "E": 1, "V": k}
        return (
            copies[self.volume] + copies[self.shape] * (d - 1) + copies[self.orientation] * (d * (d - 1) // 2)
        )

    @property
    def is_common(self) -> bool:
        """Whether all components have the same covariance."""
        return "V" not in self

    @property
    def is_mixed(self) -> bool:
        """Whether a covariance is partly common and partly a component's own."""
        return {"E", "V"} <= set(self)

    @property
    def is_scale_free(self) -> bool:
        """Whether rescaling one column keeps covariances within the constraint."""
        return self.shape != "I" and self.orientation in ("I", self.shape)


class Constraint(NamedTuple):
    """What an M-step needs to know of a code. Where codes share a program, these are arrays."""

    equal_volumes: Any
    equal_shapes: Any
    is_spherical: Any
    couples_volume_and_shape: Any
    """Whether one is equal across components while the other varies."""
    own_axes: Any
    is_mixed: Any
    is_scale_free: Any

    @classmethod
    def of(cls, code: Code) -> "Constraint":
        volume, shape, orientation = code
        is_coupled = {volume, shape} == {"E", "V"}
        return cls(
            volume == "E",
            shape == "E",
            shape == "I",
            is_coupled,
            orientation == "V",
            code.is_mixed,
            code.is_scale_free,
        )


def either(flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """By a flag of a `Constraint`. If it is known, the other branch is not even traced."""
    if isinstance(flag, bool):
        return if_true() if flag else if_false()
    return jax.lax.cond(flag, if_true, if_false)


def fit_spectra(
    constraint: Constraint, free: Spectra, current: Spectra, counts: Float[Array, "k"]
) -> Spectra:
    """The best volumes and shapes along given axes."""
    shares = (counts / counts.sum())[:, None]

    def pooled(values: Array, is_equal: Any) -> Array:
        return jnp.where(is_equal, (shares * values).sum(0, keepdims=True), values)

    def alternate(_: Any, spectra: Array) -> Array:
        shapes = pooled(free / _geometric_means(spectra), constraint.equal_shapes)
        shapes = shapes / _geometric_means(shapes)
        return shapes * pooled((free / shapes).mean(1, keepdims=True), constraint.equal_volumes)

    def alternated() -> Array:
        # If each component has its own shape, one iteration is exact, whatever volumes it starts from.
        turns, start = either(constraint.equal_shapes, lambda: (_ALTERNATIONS, current), lambda: (1, free))
        return jax.lax.fori_loop(0, turns, alternate, start)

    def in_closed_form() -> Array:
        own = jnp.where(constraint.is_spherical, free.mean(1, keepdims=True), free)
        return pooled(own, constraint.equal_volumes)

    return either(constraint.couples_volume_and_shape, alternated, in_closed_form)


def fit_factors(
    constraint: Constraint,
    free: Float[Array, "k d d"],
    current: Float[Array, "k d d"],
    counts: Float[Array, "k"],
) -> Float[Array, "k d d"]:
    """The best lower factors with orientation E or V."""

    def on_own_axes() -> Array:
        axes = principal_axes(free)
        # Only their volumes matter, and a triangle's diagonal has that.
        return _roots(axes, fit_spectra(constraint, along(axes, free), linalg.diagonal(current) ** 2, counts))

    def on_common_axes() -> Array:
        return _roots(*_fit_common_axes(constraint, free, current, counts))

    return triangularise(either(constraint.own_axes, on_own_axes, on_common_axes))


def _roots(axes: Float[Array, "#k d d"], spectra: Spectra) -> Float[Array, "k d d"]:
    return axes.mT * jnp.sqrt(spectra)[:, None]


def _fit_common_axes(
    constraint: Constraint, free: Array, current: Array, counts: Array
) -> tuple[Array, Array]:
    """Jacobi's method: turn pairs of axes by the best angle, all disjoint pairs at once."""
    d = free.shape[1]
    shares, own = (counts / counts.sum())[:, None], jnp.arange(d)

    def turn(state: tuple[Array, Array, Array], total: Array) -> tuple[tuple[Array, Array, Array], None]:
        axes, turned, spectra = state
        other = (total - own) % d
        contrasts, squares = shares * (1 / spectra[:, other] - 1 / spectra), (turned**2).sum(2)
        cosine = (contrasts * (squares - squares[:, other])).sum(0)
        sine = (contrasts * 2 * (turned * turned[:, other]).sum(2)).sum(0)
        angles = jnp.arctan2(sine, cosine) / 2
        angles = jnp.select([own < other, own > other], [angles, -angles[other]])[None, :, None]
        axes, turned = (jnp.cos(angles) * rows + jnp.sin(angles) * rows[:, other] for rows in (axes, turned))
        return (axes, turned, spectra), None

    def sweep(_: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        axes, turned, spectra = state
        spectra = fit_spectra(constraint, (turned**2).sum(2), spectra, counts)
        return jax.lax.scan(turn, (axes, turned, spectra), own)[0]

    axes = common_axes(current)
    start = axes, einsum("ked,kdf->kef", axes, free), along(axes, current)
    axes, turned, spectra = jax.lax.fori_loop(0, _SWEEPS, sweep, start)
    return axes, fit_spectra(constraint, (turned**2).sum(2), spectra, counts)


def common_axes(factors: Float[Array, "k d d"]) -> Float[Array, "1 d d"]:
    """Axes that all covariances share are those of any sum of them. Uneven weights keep it free of ties."""
    k, d, _ = factors.shape
    unit = factors / jnp.sqrt(_geometric_means(linalg.diagonal(factors) ** 2))[:, :, None]
    uneven = np.sqrt(1 + np.arange(k) * 0.618034 % 1).astype(factors.dtype)[:, None, None]
    return principal_axes((uneven * unit).mT.reshape(1, -1, d).mT)


def along(axes: Float[Array, "#k d d"], factors: Float[Array, "k d d"]) -> Spectra:
    """Each row of `axes` is a direction."""
    return (einsum("ked,kdf->kef", axes, factors) ** 2).sum(2)


def _geometric_means(spectra: Spectra) -> Float[Array, "k 1"]:
    return jnp.exp(jnp.log(spectra).mean(1, keepdims=True))
