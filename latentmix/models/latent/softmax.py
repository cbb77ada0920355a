"""Mixing weights that follow covariates, by multinomial logistic regression."""

from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change
from latentmix.families.covariates import Covariates
from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import einsum
from latentmix.numerics.newton import Quadratic
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

# The share of the rows that a start gives to a component that has none.
_LEAST_SHARE = 1e-4

_Coefficients = Float[Array, "k 1+p"]


class SoftmaxParams(NamedTuple):
    """Mixing weights of softmax(intercepts + coefficients @ covariates). A fit makes the first row zero.

    Attributes:
        intercepts: (k,).
        coefficients: (k, p), in the order of `weights_on`.
    """

    intercepts: Float[Array, "k"]
    coefficients: Float[Array, "k p"]


class _Sums(NamedTuple):
    gradient: Float[Array, "k 1+p"]
    curvature: Float[Array, "k 1+p k 1+p"]

    @property
    def quadratic(self) -> Quadratic:
        size = self.gradient.size
        return Quadratic(self.gradient.reshape(1, size), self.curvature.reshape(1, size, size))


@final
@dataclass(frozen=True)
class Softmax(StatePrior):
    """Only differences between components matter, so steps leave the first as it is."""

    on: Covariates

    @property
    def _parameters(self) -> SoftmaxParams:
        intercepts = Parameter(("k",), n_free=lambda k, *_: k - 1)
        slopes = Parameter(
            ("k", self.on.size or "covariates"), n_free=lambda k, _, value: (k - 1) * value.shape[-1]
        )
        return SoftmaxParams(intercepts, slopes)

    def after_subset(self, published: SoftmaxParams, counts: StateCounts) -> SoftmaxParams:
        return jax.tree.map(lambda leaf: leaf - leaf[:1], published)

    def _to_working(self, published: SoftmaxParams) -> _Coefficients:
        return self.on.to_working(*published)

    def _publish(self, params: _Coefficients) -> SoftmaxParams:
        return SoftmaxParams(*self.on.publish(params))

    def start(self, counts: StateCounts) -> _Coefficients:
        """Without slopes: those that fit a hard partition can be so steep that EM never leaves it."""
        logs = jnp.log(jnp.maximum(counts / counts.sum(), _LEAST_SHARE))
        return jnp.pad((logs - logs[0])[:, None], [(0, 0), (0, self.on.size or 0)])

    def probs(self, params: _Coefficients) -> Array:
        return jax.nn.softmax(params[:, 0], where=self.used)

    def logs_given(self, params: _Coefficients, block: Rows) -> Array:
        return jax.nn.log_softmax(self._predictors(params, block.covariates), axis=0)

    def sums(self, params: _Coefficients, block: Rows, resp: Array) -> _Sums:
        design = self.on.design(block.covariates, params.shape[1] - 1)
        probs, weights = jnp.exp(self.logs_given(params, block)), resp.sum(0, keepdims=True)
        spread = probs[:, None] * design[None]
        between = einsum("kpn,jqn->kpjq", spread * weights[None], spread)
        # A component's own block is taken from the others, since p - p**2 cancels where p is near one.
        is_own = jnp.eye(len(probs), dtype=bool)[:, None, :, None]
        own = jnp.where(is_own, 0, between).sum(2, keepdims=True)
        return _Sums(einsum("kn,pn->kp", resp - weights * probs, design), jnp.where(is_own, own, -between))

    def recentred(self, sums: _Sums, old: _Coefficients, new: _Coefficients) -> _Sums:
        gradient, _ = sums.quadratic.recentred((new - old).reshape(1, -1))
        return sums._replace(gradient=gradient.reshape(old.shape))

    def sums_of(self, sums: _Sums, index: Any) -> _Sums:
        return _Sums(sums.gradient[index], sums.curvature[index][:, :, index])

    def update(self, params: _Coefficients, counts: StateCounts, sums: _Sums, fixed: Fixed) -> _Coefficients:
        all_but_first = jnp.eye(len(params), dtype=params.dtype)[:, 1:]
        if not (directions := self.on.free_directions(fixed)).size or len(params) == 1:
            return params
        information = jnp.trace(sums.curvature[:, 0, :, 0])[None]
        step = sums.quadratic.step(jnp.kron(all_but_first, directions), information)
        return params + step.reshape(params.shape)

    def changes(self, old: _Coefficients, new: _Coefficients) -> list[Change]:
        """Only rows can tell how much a change of coefficients matters."""
        return []

    def _extrapolated(self, params: _Coefficients, by: _Coefficients) -> _Coefficients:
        return params + by

    def _apply_step(self, params: _Coefficients, steps: Steps, fixed: Fixed) -> _Coefficients:
        directions = self.on.free_directions(fixed)
        moves = einsum("kf,pf->kp", steps.each(directions.shape[1]), directions)
        return params + (moves - moves[:1])

    def draw_states(self, key: Array, params: _Coefficients, n: int, covariates: Any) -> Array:
        return jax.random.categorical(key, self._predictors(params, covariates.T), axis=0).astype(jnp.int32)

    def _predictors(self, params: _Coefficients, covariates: Any) -> Float[Array, "k rows"]:
        predictors = einsum("kp,pn->kn", params, self.on.design(covariates, params.shape[1] - 1))
        return jnp.where(self.used[:, None], predictors, -jnp.inf)
