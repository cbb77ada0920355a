"""The working parameters of k regressions, their statistics, and the Newton step between them.

Each of the d columns has c linear predictors: one, or for a categorical column one for each category.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.newton import shortened, steps_with_shared

# A covariate that varies by less than this many roundings within a component keeps its slope.
_CONSTANT_ROUNDINGS = 100

Coefficients = Float[Array, "k d c 1+p"]
"""For each predictor, its value at the component's origin and then its slopes."""


class Lines(NamedTuple):
    """Each line is held at its own covariates' mean, where nothing cancels."""

    levels: Float[Array, "k d c"]
    """The predictors at the origins, which are the intercepts once the covariates are centred."""
    origins: Float[Array, "k p"]
    slopes: Float[Array, "k d c p"]
    reach: Float[Array, "k p"]
    """The standard deviations of each component's covariates, or zeros if they are not known."""
    noise: Any
    """The response's other parameters."""

    def at(self, covariates: Float[Array, "#k p"]) -> Float[Array, "k d c"]:
        return self.levels + self.rise(self.slopes, covariates - self.origins)

    @staticmethod
    def rise(slopes: Float[Array, "k d c p"], run: Float[Array, "#k p"]) -> Float[Array, "k d c"]:
        return (slopes * run[:, None, None]).sum(3)

    def rises(self, covariates: Float[Array, "p rows"]) -> Float[Array, "k d c rows"]:
        return einsum("kdcp,kpn->kdcn", self.slopes, covariates[None] - self.origins[:, :, None])

    def moved(self, change: Coefficients, origins: Float[Array, "k p"]) -> "Lines":
        """After a change, and held at other origins."""
        turns = change[..., 1:]
        levels = self.at(origins) + (change[..., 0] + self.rise(turns, origins - self.origins))
        return self._replace(levels=levels, origins=origins, slopes=self.slopes + turns)

    @property
    def magnitudes(self) -> Float[Array, "k d"]:
        """The size of the terms in a prediction from the published parameters."""
        farthest = jnp.abs(self.origins) + self.reach
        return (jnp.abs(self.levels) + self.rise(jnp.abs(self.slopes), farthest)).max(2)


class Sums(NamedTuple):
    """The normal equations of a change. Predictors are in the response's units, and covariates in theirs."""

    counts: Float[Array, "k"]
    gradient: Coefficients
    curvature: Float[Array, "k #d c 1+p c 1+p"]
    noise: Any

    @classmethod
    def of(
        cls,
        resp: Float[Array, "k rows"],
        scores: Float[Array, "k d c rows"],
        informations: Float[Array, "#k #d c c #rows"],
        inputs: Float[Array, "k p rows"],
        noise: Any,
    ) -> "Sums":
        design = jnp.concatenate([jnp.ones_like(resp[:, None]), inputs], axis=1)
        weighted = resp[:, None] * design
        informed = informations[:, :, :, None] * weighted[:, None, None, :, None]
        return cls(
            resp.sum(1),
            einsum("kdcn,kpn->kdcp", scores, weighted),
            einsum("kdcpen,kqn->kdcpeq", informed, design),
            noise,
        )

    @property
    def gram(self) -> Float[Array, "k 1+p 1+p"]:
        """The curvature of all the predictors together."""
        return jnp.trace(self.curvature, axis1=2, axis2=4).sum(1)

    def shifted(self, by: Float[Array, "k p"]) -> "Sums":
        """The sums for covariates that are higher by this much."""
        by = jnp.pad(by, [(0, 0), (1, 0)])
        curvature = self.curvature + by[:, None, None, None, None] * self.curvature[..., :1]
        return self._replace(
            gradient=self.gradient + by[:, None, None] * self.gradient[..., :1],
            curvature=curvature + by[:, None, None, :, None, None] * curvature[:, :, :, :1],
        )

    def scaled(self, by: Float[Array, "p"]) -> "Sums":
        """The sums for covariates that are multiplied by this."""
        by = jnp.pad(by, (1, 0), constant_values=1)[None, None, None]
        return self._replace(
            gradient=self.gradient * by, curvature=self.curvature * by[..., None, None] * by[None, None]
        )

    def gradient_after(self, step: Coefficients) -> Coefficients:
        return self.gradient - (self.curvature * step[:, :, None, None]).sum((4, 5))


class Freedom(NamedTuple):
    """Which coefficients each component may change, and which they may change together, intercept first."""

    own: Bool[np.ndarray, "1+p"]
    shared: Bool[np.ndarray, "1+p"]

    def directions(self, origins: Float[Array, "k p"]) -> Float[Array, "k 1+p 1+p"]:
        """The change of working coefficients for a unit change of each published one."""
        k, p = origins.shape
        basis = jnp.tile(jnp.eye(1 + p, dtype=origins.dtype)[None], (k, 1, 1))
        # Unless an intercept is free to follow, a change of slope pivots the line where the covariates are 0.
        return basis if self.own[0] else basis.at[:, 0, 1:].set(origins)


def newton_step(
    sums: Sums,
    freedom: Freedom,
    origins: Float[Array, "k p"],
    units: Float[Array, "k d"],
    precisions: Float[Array, "k d d"] | None,
    is_limited: bool,
) -> Coefficients:
    """The best change, to second order. `precisions` are those of correlated noise, in these `units`."""
    gradient, curvature, shape = sums.gradient, sums.curvature, sums.gradient.shape
    units = jnp.broadcast_to(units[:, :, None], shape[:3])
    if precisions is not None and freedom.shared.any():
        # Correlations matter only once the components' equations are tied together (Zellner, 1962).
        gradient = einsum("kde,kep->kdp", precisions, gradient[:, :, 0])[:, None]
        curvature, units = precisions[:, None, :, None, :, None] * curvature, units.swapaxes(1, 2)
    k, blocks, c, size = gradient.shape
    curvature = curvature.reshape(k, -1, c * size, c * size)
    of_intercepts = jnp.diagonal(curvature, axis1=2, axis2=3)[..., ::size]
    ridge = (_CONSTANT_ROUNDINGS * epsilon(units)) ** 2 * jnp.repeat(of_intercepts, size, axis=2)

    def basis(is_free: np.ndarray, scales: Float[Array, "k #blocks c"]) -> Array:
        each = jnp.eye(c, dtype=scales.dtype)[None, None] * scales[..., None]
        directions = freedom.directions(origins)[:, :, np.flatnonzero(is_free)]
        both = each[:, :, :, None, :, None] * directions[:, None, None, :, None]
        return both.reshape(k, scales.shape[1], c * size, c * int(is_free.sum()))

    own = basis(freedom.own, jnp.ones_like(units[:, :1]))
    shared = basis(freedom.shared, units.min(0)[None] / units)
    gradient = gradient.reshape(k, blocks, c * size)
    steps = steps_with_shared(gradient, curvature, ridge, own[:, 0], shared)
    if is_limited:
        gains = (steps * gradient).sum(2, keepdims=True) * units[..., :1] ** 2
        totals = gains, of_intercepts.sum(2, keepdims=True)
        steps = shortened(
            steps, *(total.sum(0, keepdims=True) if freedom.shared.any() else total for total in totals)
        )
    return steps.reshape(shape)
