"""What a mixture asks of its weights, and the usual ones: a proportion for each component."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.input.fixed import Fixed
from latentmix.data.input.parameters import check_probabilities, parameter_array
from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Change
from latentmix.families.priors import Dirichlet, spread_like
from latentmix.numerics.coordinates import Steps, grown, on_simplex
from latentmix.numerics.linalg import tiny
from latentmix.numerics.probability import inverse_cdf, log, proportions

Counts = Float[Array, "k"]

# An optimizer starts this far from `min_weight`, toward equal weights.
_CLEARANCE = 0.01


@dataclass(frozen=True)
class MixingWeights(ABC):
    """The prior over a row's component. As for a family, methods take working parameters unless they say not.

    `fixed` holds the paths below "weights".
    """

    k: int
    n_used: Any
    """Fewer than k if the model is padded."""

    @property
    def used(self) -> Bool[Array, "k"]:
        return jnp.arange(self.k, dtype=jnp.int32) < self.n_used

    @property
    def can_drop(self) -> bool:
        return False

    @abstractmethod
    def as_params(self, params: Any, path: str) -> Any:
        """Published parameters as arrays of the right shapes."""

    @abstractmethod
    def check_values(self, published: Any, path: str) -> None: ...

    @abstractmethod
    def parameter_counts(self, k: Any) -> dict[str, Any]:
        """The free parameters of k components, by their whole paths."""

    @abstractmethod
    def subset(self, published: Any, index: Any) -> Any: ...

    def to_working(self, published: Any) -> Any:
        return published

    def publish(self, params: Any) -> Any:
        return params

    @abstractmethod
    def neutral(self, dtype: Any) -> Any: ...

    @abstractmethod
    def start(self, counts: Counts) -> Any:
        """For a partition into parts of these sizes."""

    @abstractmethod
    def shares(self, params: Any) -> Float[Array, "k"]:
        """The weights of a typical row."""

    def log_probs(self, params: Any, block: Rows) -> Float[Array, "k #rows"]:
        return log(self.shares(params))[:, None]

    def sums(self, params: Any, block: Rows, resp: Float[Array, "k rows"]) -> Any:
        """What `update` needs of a block beside the counts, if anything."""
        return None

    def recentred(self, sums: Any, old: Any, new: Any) -> Any:
        return sums

    def sums_of(self, sums: Any, index: Any) -> Any:
        """Those of some components, in this order."""
        return sums

    @abstractmethod
    def update(self, params: Any, counts: Counts, sums: Any, fixed: Fixed) -> Any: ...

    def active(self, params: Any) -> Active:
        return self.used

    def n_active(self, published: Any) -> Any:
        """None if no component can be dropped."""
        return None

    def log_prior(self, params: Any) -> Float[Array, ""] | float:
        return 0.0

    def changes(self, old: Any, new: Any) -> list[Change]:
        return []

    @abstractmethod
    def extrapolated(self, params: Any, by: Any) -> Any: ...

    def interior_start(self, params: Any) -> Any:
        return params

    @abstractmethod
    def apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any: ...

    def draw(
        self, key: Array, params: Any, n: int, covariates: Float[Array, "n p"] | None
    ) -> Int[Array, "n"]:
        shares = self.shares(params)
        return inverse_cdf(shares, jax.random.uniform(key, (n,), shares.dtype))


@final
@dataclass(frozen=True)
class Proportions(MixingWeights):
    prior: Dirichlet | None
    min_weight: Any
    drop_below: Any
    labelled: Bool[Array, "k"] | None
    """Which components have rows of known class, and so cannot be dropped."""

    @property
    def can_drop(self) -> bool:
        return self.drop_below is not None or (self.prior is not None and self.min_weight is None)

    def as_params(self, params: Any, path: str) -> Array:
        return parameter_array(params, (self.k,), path)

    def check_values(self, published: Array, path: str) -> None:
        check_probabilities(published, path)

    def parameter_counts(self, k: Any) -> dict[str, Any]:
        return {"weights": k - 1}

    def subset(self, published: Array, index: Any) -> Array:
        return published[index]

    def neutral(self, dtype: Any) -> Array:
        return jnp.full(self.k, 1 / self.k, dtype)

    def start(self, counts: Counts) -> Array:
        if self.min_weight is None:
            return counts / counts.sum()
        return proportions(counts, jnp.where(self.used, spread_like(self.min_weight, counts), 0))

    def shares(self, params: Array) -> Array:
        return params

    def update(self, params: Array, counts: Counts, sums: None, fixed: Fixed) -> Array:
        return params if fixed else self.start(self._support(counts, self.active(params)))

    def active(self, params: Array) -> Active:
        return params > 0 if self.can_drop else self.used

    def n_active(self, published: Array) -> Any:
        return (published > 0).sum(-1) if self.can_drop else None

    def log_prior(self, params: Array) -> Array | float:
        return 0.0 if self.prior is None else self.prior._log_density(params, self.active(params))

    def changes(self, old: Array, new: Array) -> list[Change]:
        change = weights_change(old, new)
        # A drop changes the objective itself, however small the component was.
        return [change._replace(shares=jnp.where(self.active(old) & ~self.active(new), 1, change.shares))]

    def extrapolated(self, params: Array, by: Array) -> Array:
        return grown(params, by)

    def interior_start(self, params: Array) -> Array:
        if self.min_weight is None:
            return params
        return (1 - _CLEARANCE) * self.start(params) + _CLEARANCE / len(params)

    def apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        if fixed:
            return params
        least = spread_like(0 if self.min_weight is None else self.min_weight, params)
        return on_simplex(params, least, params > 0, steps.pooled(len(params))[0])

    def _support(self, counts: Counts, active: Active) -> Array:
        """The counts with the prior's, and zero for a component that is dropped. The largest never is."""
        support, k = counts, len(counts)
        needed = jnp.zeros(k, bool) if self.labelled is None else self.labelled
        if self.prior is not None:
            support = jnp.where(active, jnp.maximum(counts + self.prior._pseudo_counts(counts), 0), 0)
            support = jnp.where(needed & (support == 0), counts, support)
        if self.drop_below is not None:
            # One at a time, as its rows may lift another over the bar.
            shares = jnp.where((support > 0) & ~needed, support / support.sum(), jnp.inf)
            is_last = jnp.arange(k) == shares.argmin()
            support = jnp.where(is_last & (shares < spread_like(self.drop_below, shares)), 0, support)
        return jnp.where(support.max() > 0, support, jnp.where(jnp.arange(k) == counts.argmax(), counts, 0))


def weights_change(old: Float[Array, "k"], new: Float[Array, "k"]) -> Change:
    """Each weight's change in proportion to itself, which counts for its own share of the rows."""
    larger = jnp.maximum(jnp.maximum(old, new), tiny(new))
    return Change((new - old) / larger, larger)
