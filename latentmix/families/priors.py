"""Priors on proportions and rates. A prior makes a fit MAP: it finds the posterior's mode.

The same classes hold the posteriors of a variational fit, with a leading axis for the components.

A concentration or a shape below one gives a density that is infinite at zero. A parameter that the
mode takes down to its floor is then left out of the density, which would otherwise measure the floor.
"""

from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy
from jaxtyping import Array, Bool, Float

from latentmix.data.input.arrays import numeric_array
from latentmix.data.input.parameters import checked_setting
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import Record


@final
class Dirichlet(Record):
    """A prior on proportions p, with density in proportion to the product of p ** (concentration - 1).

    The mode follows max(count + concentration - 1, 0). Above one, the prior keeps proportions off
    zero. Below one, it takes those with little support to zero.

    Args:
        concentration: one number, or one for each proportion.
    """

    concentration: Any = 2.0

    def __post_init__(self) -> None:
        # In a posterior over categories, a zero marks one that a column does not have.
        above = None if numeric_array(self.concentration, "concentration").ndim == 3 else 0
        vars(self)["concentration"] = checked_setting(self.concentration, "concentration", above, 3)

    @property
    def _is_unbounded(self) -> bool:
        return _is_under_one(self.concentration)

    def _pseudo_counts(self, like: Array) -> Array:
        return spread_like(self.concentration, like) - 1

    def _log_density(
        self, probs: Float[Array, "*batch n"], counted: Bool[Array, "*batch n"], floor: float = 0.0
    ) -> Array:
        """Over the counted proportions alone."""
        alpha = spread_like(self.concentration, probs)
        counted = counted & ((alpha >= 1) | (probs > floor))
        terms = xlogy(alpha - 1, jnp.where(counted, probs, 1)) - gammaln(alpha)
        return gammaln(jnp.where(counted, alpha, 0).sum(-1)) + jnp.where(counted, terms, 0).sum(-1)


@final
class Beta(Record):
    """A prior on a probability. It acts as a - 1 more ones and b - 1 more zeros.

    Args:
        a, b: each one number, or one for each column.
    """

    a: Any = 2.0
    b: Any = 2.0

    def __post_init__(self) -> None:
        for name in "a", "b":
            vars(self)[name] = checked_setting(getattr(self, name), name, most_dimensions=2)

    @property
    def _is_unbounded(self) -> bool:
        return _is_under_one(self.a) or _is_under_one(self.b)

    def _log_density(self, probs: Array, floor: float) -> Array:
        a, b = spread_like(self.a, probs), spread_like(self.b, probs)
        densities = xlogy(a - 1, probs) + xlog1py(b - 1, -probs) + gammaln(a + b) - gammaln(a) - gammaln(b)
        return jnp.where((a < 1) & (probs <= floor) | (b < 1) & (probs >= 1 - floor), 0, densities)


@final
class Gamma(Record):
    """A prior on a rate. It acts as shape - 1 more events in `rate` more rows.

    Args:
        shape: one number, or one for each column.
        rate: likewise. Left out, it puts the prior's mode at the column's mean; with a shape of one
            or less, its mean.
    """

    shape: Any = 2.0
    rate: Any = None

    def __post_init__(self) -> None:
        vars(self)["shape"] = checked_setting(self.shape, "shape", most_dimensions=2)
        if self.rate is not None:
            vars(self)["rate"] = checked_setting(self.rate, "rate", most_dimensions=2)

    @property
    def _is_unbounded(self) -> bool:
        return _is_under_one(self.shape)

    def _log_density(self, rates: Array, floor: float) -> Array:
        shape, rate = spread_like(self.shape, rates), spread_like(self.rate, rates)
        densities = xlogy(shape - 1, rate * rates) - rate * rates + jnp.log(rate) - gammaln(shape)
        return jnp.where((shape < 1) & (rates <= floor), 0, densities)


@final
class StickBreaking(Record):
    """A `weights_prior` for `Variational`: a Dirichlet process, truncated at k components.

    Each component takes a Beta(1, concentration) share of what those before it left, and the last
    takes the rest. Components that the data does not need stay unused.

    Args:
        concentration: about concentration * log(1 + rows / concentration) components are expected.
    """

    concentration: Any = 1.0

    def __post_init__(self) -> None:
        vars(self)["concentration"] = checked_setting(self.concentration, "concentration")


def _is_under_one(setting: Any) -> bool:
    return not is_traced(setting) and bool((np.asarray(setting) < 1).any())


def spread_like(setting: Any, like: Array) -> Array:
    """A hyperparameter in the shape and type of the parameters it is for."""
    return jnp.broadcast_to(jnp.asarray(setting, like.dtype), like.shape)


def check_prior(prior: Any, *kinds: type, argument: str = "prior") -> None:
    if prior is not None and not isinstance(prior, kinds):
        choices = " or ".join(f"lm.{kind.__name__}(...)" for kind in kinds)
        raise TypeError(f"{argument} must be None or {choices}, not {prior!r:.60}.")


def as_dirichlet(table: Any) -> Dirichlet:
    """Without the constructor's checks, which refuse the zero that marks what cannot happen."""
    return Dirichlet()._replace(concentration=table)
