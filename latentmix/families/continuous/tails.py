"""What the degrees of freedom add to a Gaussian, given each row's squared distance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.numerics.coordinates import Steps, between
from latentmix.numerics.linalg import inner, tiny
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.numerics.special import deviance, log_gamma_ratio, log_minus_digamma_gap

DF_RANGE = 0.5, 1e4
FIRST_DF = 10.0
# In log(df).
_LONGEST_DF_STEP = 0.7


class Tail(NamedTuple):
    df: Float[Array, "k 1"]
    observed: Float[Array, "1 #rows"]
    """The number of observed cells."""
    squares: Float[Array, "k rows"]
    terms: tuple[Array, Array, Array]
    """See `by_dimension`."""

    @classmethod
    def of(cls, df: Array, observed: Array, squares: Array) -> "Tail":
        return cls(df, observed, squares, by_dimension(*jnp.broadcast_arrays(df / 2, observed / 2)))

    @property
    def log_kernel(self) -> Float[Array, "k rows"]:
        """What takes the place of a Gaussian's -squares / 2."""
        return self.terms[0] - (self.df + self.observed) / 2 * jnp.log1p(self.squares / self.df)

    @property
    def precision(self) -> Float[Array, "k rows"]:
        """Each row's expected one."""
        return (self.df + self.observed) / (self.df + self.squares)

    def derivatives(self, resp: Float[Array, "k rows"]) -> tuple[Array, Array]:
        """The first two of the components' log-likelihoods, in log(df)."""
        df, observed, squares, (_, gap, gap_slope) = self
        # The first is df / 2 (gap - (u - 1 - log u)), where u is the row's expected precision and `gap` is
        # the term that does not depend on its distance.
        excess = (observed - squares) / (df + squares)
        slopes = df / 2 * (gap - deviance(jnp.ones_like(excess), self.precision, -excess))
        bends = slopes + df / 2 * (gap_slope + excess**2 * df / (df + observed))
        return inner(resp, slopes, 1), inner(resp, bends, 1)


def by_dimension(half_df: Array, half_d: Array) -> tuple[Array, Array, Array]:
    """The normaliser relative to a Gaussian's; the gap that the slope needs, and its slope in log(df)."""
    gap, gap_slope = jax.jvp(lambda a: log_minus_digamma_gap(a, half_d), (half_df,), (half_df,))
    return log_gamma_ratio(half_df, half_d), gap, gap_slope


def improved_df(df: Array, counts: Array, slope: Array, curvature: Array) -> Array:
    """A Newton step on the marginal likelihood, which converges where EM's own step in df crawls.

    Of the steps in log(df) and in 1 / df it takes the shorter, as the likelihood is nearly
    quadratic in the first for heavy tails, and in the second for light ones.
    """
    slope, curvature = slope / safe_counts(counts), curvature / safe_counts(counts)
    bend = jnp.maximum(jnp.maximum(-curvature, -curvature - slope), tiny(df) ** 0.5)
    step = jnp.clip(slope / bend, -_LONGEST_DF_STEP, _LONGEST_DF_STEP)
    return jnp.where(has_weight(counts), jnp.clip(df * jnp.exp(step), *DF_RANGE), df)


def moved_df(df: Array, n_columns: int, steps: Steps) -> Array:
    turns = steps.each() * jax.lax.rsqrt(2 + 2 * jnp.minimum(df, n_columns))
    return 1 / between(1 / df, 1 / DF_RANGE[1], 1 / DF_RANGE[0], turns)
