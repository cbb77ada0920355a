"""Mixing weights and transitions that follow covariates, by multinomial logistic regression."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Change, Separation
from latentmix.families.covariates import Covariates, is_separating
from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.models.latent.chain import successors
from latentmix.numerics.coordinates import Steps
from latentmix.numerics.linalg import einsum
from latentmix.numerics.newton import shortened, steps_with_shared
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

# The share of the rows that a start gives to a state that has none.
_LEAST_SHARE = 1e-4

_Coefficients = Float[Array, "from k 1+p"]
"""Mixing weights have one row of logits, and transitions one for each state that they lead from."""


class SoftmaxParams(NamedTuple):
    """Probabilities of softmax(intercepts + coefficients @ covariates), over the last axis of k.

    The reference has zeros: for mixing weights the first component, and for transitions staying in a state.

    Attributes:
        intercepts: (k,), or for transitions (k, k), with a row for each current state.
        coefficients: the same, with a last axis for the terms, in the order of `weights_on` or
            `transitions_on`.
    """

    intercepts: Float[Array, "*from k"]
    coefficients: Float[Array, "*from k p"]


class _Sums(NamedTuple):
    gradient: Float[Array, "from k 1+p"]
    curvature: Float[Array, "from k 1+p k 1+p"]


@dataclass(frozen=True)
class Logits(StatePrior):
    """Only differences between states matter, so steps leave a reference as it is."""

    on: Covariates
    axes: ClassVar[tuple[str, ...]]
    outcome: ClassVar[str]

    @property
    @abstractmethod
    def _possible(self) -> Bool[Array, "from k"]: ...

    @property
    @abstractmethod
    def _is_reference(self) -> Bool[Array, "from k"]: ...

    @abstractmethod
    def _n_logits(self, k: Any) -> Any: ...

    @property
    def _parameters(self) -> SoftmaxParams:
        slopes = Parameter(
            (*self.axes, self.on.size or "covariates"),
            n_free=lambda k, _, value: self._n_logits(k) * value.shape[-1],
            names=(*self.axes, "terms"),
            terms=self.on,
        )
        return SoftmaxParams(Parameter(self.axes, n_free=lambda k, *_: self._n_logits(k)), slopes)

    def _to_working(self, published: SoftmaxParams) -> _Coefficients:
        working = self.on.to_working(*published)
        return working.reshape(-1, *working.shape[-2:])

    def _publish(self, params: _Coefficients) -> SoftmaxParams:
        return SoftmaxParams(*self.on.publish(params.reshape(*[self.k] * len(self.axes), -1)))

    def start(self, counts: StateCounts) -> _Coefficients:
        """Without slopes: those that fit a hard partition can be so steep that EM never leaves it."""
        counts = jnp.broadcast_to(counts, self._possible.shape)
        logs = jnp.log(jnp.maximum(counts / counts.sum(1, keepdims=True), _LEAST_SHARE))
        logs = jnp.where(
            self._possible, logs - jnp.where(self._is_reference, logs, 0).sum(1, keepdims=True), 0
        )
        return jnp.pad(logs[:, :, None], [(0, 0), (0, 0), (0, self.on.size or 0)])

    def probs(self, params: _Coefficients) -> Array:
        return jax.nn.softmax(params[:, :, 0], where=self._possible).reshape((self.k,) * len(self.axes))

    def logs_given(self, params: _Coefficients, block: Rows) -> Float[Array, "*from k rows"]:
        return self._logs(params, block.covariates).reshape(*[self.k] * len(self.axes), -1)

    def sums(self, params: _Coefficients, block: Rows, resp: Float[Array, "*from k rows"]) -> _Sums:
        design = self.on.design(block.covariates, params.shape[2] - 1)
        probs = jnp.exp(self._logs(params, block.covariates))
        resp = resp.reshape(probs.shape)
        weights, spread = resp.sum(1, keepdims=True), probs[:, :, None] * design[None, None]
        between = einsum("fkpn,fjqn->fkpjq", spread * weights[:, None], spread)
        # A state's own block is taken from the others, since p - p**2 cancels where p is near one.
        is_own = jnp.eye(self.k, dtype=bool)[None, :, None, :, None]
        own = jnp.where(is_own, 0, between).sum(3, keepdims=True)
        return _Sums(einsum("fkn,pn->fkp", resp - weights * probs, design), jnp.where(is_own, own, -between))

    def recentred(self, sums: _Sums, old: _Coefficients, new: _Coefficients) -> _Sums:
        return sums._replace(gradient=sums.gradient - einsum("fkpjq,fjq->fkp", sums.curvature, new - old))

    def sums_of(self, sums: _Sums, index: Any) -> _Sums:
        sources = index if len(self.axes) > 1 else np.zeros(1, int)
        return _Sums(sums.gradient[sources][:, index], sums.curvature[sources][:, index][:, :, :, index])

    def update(self, params: _Coefficients, counts: StateCounts, sums: _Sums | None, fixed: Fixed) -> Array:
        """Counts without sums are those of a start."""
        if sums is None:
            return params if fixed else self.start(counts)
        if not (directions := self.on.free_directions(fixed)).size or self.k == 1:
            return params
        n, size = len(params), params[0].size
        free = jnp.where(self._is_reference[:, :, None], 0, jnp.eye(self.k, dtype=params.dtype)[None])
        basis = jax.vmap(jnp.kron, (0, None))(free, directions)
        gradient, curvature = sums.gradient.reshape(n, 1, size), sums.curvature.reshape(n, 1, size, size)
        steps = steps_with_shared(gradient, curvature, 0 * gradient, basis)
        information = jnp.trace(sums.curvature[:, :, 0, :, 0], axis1=1, axis2=2)[:, None, None]
        return params + shortened(steps, (steps * gradient).sum(2, keepdims=True), information).reshape(
            params.shape
        )

    def changes(self, old: _Coefficients, new: _Coefficients) -> list[Change]:
        """Only rows can tell how much a change of coefficients matters."""
        return []

    def separations(self, published: SoftmaxParams, sums: _Sums, counts: Any) -> list[Separation]:
        spread, is_free = np.asarray(self.on._spread), ~np.asarray(self._is_reference)
        gradient = np.asarray(sums.gradient) * is_free[:, :, None]
        curvature = (
            np.asarray(sums.curvature) * is_free[:, :, None, None, None] * is_free[:, None, None, :, None]
        )
        slopes = np.asarray(published.coefficients).reshape(len(gradient), self.k, -1) * spread
        counts = np.asarray(counts).reshape(len(gradient), -1).sum(1)
        found = is_separating(slopes, np.asarray(self.on._extents) / spread, gradient, curvature, counts)
        return [Separation(self.outcome, self.on.columns_of(found.any((0, 1))))]

    def _extrapolated(self, params: _Coefficients, by: _Coefficients) -> _Coefficients:
        return params + by

    def _apply_step(self, params: _Coefficients, steps: Steps, fixed: Fixed) -> _Coefficients:
        directions = self.on.free_directions(fixed)
        drawn = steps.each(*[self.k] * (len(self.axes) - 1), directions.shape[1])
        moves = einsum("fkm,pm->fkp", drawn.reshape(*params.shape[:2], directions.shape[1]), directions)
        of_reference = jnp.where(self._is_reference[:, :, None], moves, 0).sum(1, keepdims=True)
        return params + jnp.where(self._possible[:, :, None], moves - of_reference, 0)

    def _logs(self, params: _Coefficients, covariates: Any) -> Float[Array, "from k rows"]:
        predictors = einsum("fkp,pn->fkn", params, self.on.design(covariates, params.shape[2] - 1))
        return jax.nn.log_softmax(jnp.where(self._possible[:, :, None], predictors, -jnp.inf), axis=1)


@final
class SoftmaxWeights(Logits):
    axes: ClassVar[tuple[str, ...]] = ("k",)
    outcome: ClassVar[str] = "the components"

    @property
    def _possible(self) -> Array:
        return self.used[None]

    @property
    def _is_reference(self) -> Any:
        return np.arange(self.k)[None] == 0

    def _n_logits(self, k: Any) -> Any:
        return k - 1

    def reordered(self, published: SoftmaxParams) -> SoftmaxParams:
        return jax.tree.map(lambda leaf: leaf - leaf[:1], published)

    def draw_states(self, key: Array, params: _Coefficients, n: int, covariates: Any) -> Array:
        return jax.random.categorical(key, self._logs(params, covariates.T)[0], axis=0).astype(jnp.int32)


@final
@dataclass(frozen=True)
class SoftmaxTransitions(Logits):
    allowed: Any
    axes: ClassVar[tuple[str, ...]] = "k", "k"
    outcome: ClassVar[str] = "the moves between states"

    @property
    def _possible(self) -> Array:
        return successors(self.allowed, self.used)

    @property
    def _is_reference(self) -> Any:
        """Staying; or where that is forbidden, the first move that is allowed."""
        stays = np.eye(self.k, dtype=bool)
        if self.allowed is None:
            return stays
        first = np.arange(self.k, dtype=np.int32)[None] == self.allowed.argmax(1).astype(np.int32)[:, None]
        may_stay = (stays & self.allowed).any(1, keepdims=True)
        return (stays & may_stay) | (first & ~may_stay)

    def _n_logits(self, k: Any) -> Any:
        return k * (k - 1) if self.allowed is None else self.allowed.sum((-2, -1)) - k
