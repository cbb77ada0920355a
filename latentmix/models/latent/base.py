"""What a mixture asks of its weights, and an HMM of its first state and its transitions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.rows import Rows
from latentmix.families.base import Active, Change, Separation
from latentmix.numerics.coordinates import Steps, grown
from latentmix.numerics.linalg import tiny
from latentmix.numerics.probability import inverse_cdf, log
from latentmix.parameters.fixed import Fixed

StateCounts = Float[Array, "*from k"]


@dataclass(frozen=True)
class StatePrior(ABC):
    """Distributions over k states, along the last axis.

    Methods take working parameters unless they say otherwise, and `fixed` holds the paths below its own.
    Those with an underscore are a family's too, so that a `Composite` maps them over all its parts.
    """

    k: int
    n_used: Any
    """Fewer than k if the model is padded."""

    @property
    def used(self) -> Bool[Array, "k"]:
        return jnp.arange(self.k, dtype=jnp.int32) < self.n_used

    @property
    @abstractmethod
    def _parameters(self) -> Any: ...

    def _to_working(self, published: Any) -> Any:
        return published

    def _publish(self, params: Any) -> Any:
        return params

    def _extrapolated(self, params: Any, by: Any) -> Any:
        return grown(params, by)

    def _interior_start(self, params: Any, fixed: Fixed) -> Any:
        return params

    @abstractmethod
    def _apply_step(self, params: Any, steps: Steps, fixed: Fixed) -> Any: ...

    def probs(self, params: Any) -> Float[Array, "*from k"]:
        """For a typical row, and under a posterior on average."""
        return params

    def logs(self, params: Any) -> Float[Array, "*from k"]:
        """What the E-step takes for the logarithms of `probs`."""
        return log(self.probs(params))

    @abstractmethod
    def start(self, counts: StateCounts) -> Any:
        """For a partition into parts of these sizes."""

    def neutral(self, dtype: Any) -> Any:
        return self.start(jnp.ones(self.k, dtype))

    @abstractmethod
    def update(self, params: Any, counts: StateCounts, sums: Any, fixed: Fixed) -> Any: ...

    def log_prior(self, params: Any) -> Float[Array, ""] | float:
        return 0.0

    def changes(self, old: Any, new: Any) -> list[Change]:
        """Each weight's change in proportion to itself, which counts for its own share of the rows."""
        before, after = self.probs(old), self.probs(new)
        larger = jnp.maximum(jnp.maximum(before, after), tiny(after))
        return [Change((after - before) / larger, larger)]

    def active(self, params: Any) -> Active:
        """The states whose M-step takes the family's prior."""
        return self.used

    def n_active(self, published: Any) -> Any:
        """None if no state can be dropped."""
        return None

    def after_subset(self, published: Any, counts: StateCounts) -> Any:
        """Published parameters that were indexed from those of more states, made valid for these counts."""
        return self.reordered(published)

    def reordered(self, published: Any) -> Any:
        """Published parameters that were indexed from those of the same states in another order."""
        return published

    # For a prior that depends on covariates

    def logs_given(self, params: Any, block: Rows) -> Float[Array, "*from k #rows"]:
        return self.logs(params)[..., None]

    def sums(self, params: Any, block: Rows, resp: Float[Array, "k rows"]) -> Any:
        """What `update` needs of a block beside the counts, if anything."""
        return None

    def recentred(self, sums: Any, old: Any, new: Any) -> Any:
        return sums

    def sums_of(self, sums: Any, index: Any) -> Any:
        """Those of some states, in this order."""
        return sums

    def separations(self, published: Any, sums: Any, counts: Any) -> list[Separation]:
        return []

    def draw_states(self, key: Array, params: Any, n: int, covariates: Any) -> Int[Array, "n"]:
        probs = self.probs(params)
        return inverse_cdf(probs, jax.random.uniform(key, (n,), probs.dtype))
