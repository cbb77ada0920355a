"""The usual mixing weights: a proportion for each component."""

from dataclasses import dataclass
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.families.base import Active, Change
from latentmix.families.priors import Dirichlet, spread_like
from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.numerics.coordinates import Steps, on_simplex
from latentmix.numerics.probability import proportions
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import SIMPLEX
from latentmix.parameters.fixed import Fixed

# An optimizer starts this far from `min_weight`, toward equal weights.
_CLEARANCE = 0.01


@final
@dataclass(frozen=True)
class Proportions(StatePrior):
    prior: Dirichlet | None
    min_weight: Any
    drop_below: Any
    labelled: Bool[Array, "k"] | None
    """Which components have rows of known class, and so cannot be dropped."""

    @property
    def can_drop(self) -> bool:
        return self.drop_below is not None or (self.prior is not None and self.min_weight is None)

    @property
    def _parameters(self) -> Parameter:
        return Parameter(("k",), SIMPLEX)

    def _to_working(self, published: Array) -> Array:
        return jnp.where(self.used, published, 0)

    def neutral(self, dtype: Any) -> Array:
        return jnp.full(self.k, 1 / self.k, dtype)

    def start(self, counts: StateCounts) -> Array:
        if self.min_weight is None:
            return counts / counts.sum()
        return proportions(counts, jnp.where(self.used, spread_like(self.min_weight, counts), 0))

    def update(self, params: Array, counts: StateCounts, sums: None, fixed: Fixed) -> Array:
        return params if fixed else self.start(self._support(counts, self.active(params)))

    def active(self, params: Array) -> Active:
        return params > 0 if self.can_drop else self.used

    def n_active(self, published: Array) -> Any:
        return (published > 0).sum(-1) if self.can_drop else None

    def log_prior(self, params: Array) -> Array | float:
        return 0.0 if self.prior is None else self.prior._log_density(params, self.active(params))

    def changes(self, old: Array, new: Array) -> list[Change]:
        (change,) = super().changes(old, new)
        # A drop changes the objective itself, however small the component was.
        return [change._replace(shares=jnp.where(self.active(old) & ~self.active(new), 1, change.shares))]

    def _interior_start(self, params: Array, fixed: Fixed) -> Array:
        if fixed or self.min_weight is None:
            return params
        return (1 - _CLEARANCE) * self.start(params) + _CLEARANCE / len(params)

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        if fixed:
            return params
        least = spread_like(0 if self.min_weight is None else self.min_weight, params)
        return on_simplex(params, least, params > 0, steps.pooled(len(params))[0])

    def _support(self, counts: StateCounts, active: Active) -> Array:
        """The counts with the prior's, and zero for a component that is dropped. The largest never is."""
        support, k = counts, len(counts)
        needed = jnp.zeros(k, bool) if self.labelled is None else self.labelled
        if self.prior is not None:
            support = jnp.where(active, jnp.maximum(counts + self.prior._pseudo_counts(counts), 0), 0)
            support = jnp.where(needed & (support == 0), counts, support)
        if self.drop_below is not None:
            # Only the smallest component is dropped, as its rows may lift another above `drop_below`.
            shares = jnp.where((support > 0) & ~needed, support / support.sum(), jnp.inf)
            is_last = jnp.arange(k) == shares.argmin()
            support = jnp.where(is_last & (shares < spread_like(self.drop_below, shares)), 0, support)
        return jnp.where(support.max() > 0, support, jnp.where(jnp.arange(k) == counts.argmax(), counts, 0))
