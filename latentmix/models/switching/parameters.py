"""The parameters of a switching state-space model, as users see them and as a fit carries them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.models.state_space.equations import Equation, covariance_of, root_of
from latentmix.models.state_space.parameters import System, emission_of
from latentmix.numerics import linalg
from latentmix.numerics.batching import take


class SwitchingSSMParams(NamedTuple):
    """Parameters of k regimes s, and a state z with n entries that is observed in d columns.

        s[0] ~ initial,    s[t] ~ transitions[s[t - 1]]
        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix[s[t]] @ z[t - 1] + transition_offset[s[t]], transition_covariance[s[t]])
        x[t] ~ N(emission_matrix @ z[t] + emission_offset, emission_covariance)

    Attributes:
        initial: (k,) the probabilities of a sequence's first regime.
        transitions: (k, k) those of the next regime, with a row for each current one.
        initial_mean: (n,).
        initial_covariance: (n, n), which may be singular.
        transition_matrix: (k, n, n).
        transition_offset: (k, n).
        transition_covariance: (k, n, n), positive definite.
        emission_matrix: (d, n).
        emission_offset: (d,).
        emission_covariance: (d, d), positive definite.
    """

    initial: Any
    transitions: Any
    initial_mean: Any
    initial_covariance: Any
    transition_matrix: Any
    transition_offset: Any
    transition_covariance: Any
    emission_matrix: Any
    emission_offset: Any
    emission_covariance: Any


class Working(NamedTuple):
    initial: Float[Array, "k"]
    transitions: Float[Array, "k k"]
    system: System
    memory: Float[Array, "k slots"] | None = None
    """The last E-step's probabilities of the regimes, where the next begins. Zeros have it begin afresh."""

    @classmethod
    def of(cls, params: SwitchingSSMParams) -> "Working":
        roots = linalg.cholesky(params.transition_covariance, linalg.diagonal(params.transition_covariance))
        transition = jax.vmap(Equation.of)(params.transition_matrix, None, params.transition_offset, roots)
        system = System.of(
            params.initial_mean, root_of(params.initial_covariance), transition, emission_of(params)
        )
        return cls(params.initial, params.transitions, system)

    def published(self) -> SwitchingSSMParams:
        mean, root, transition, emission, *_ = self.system
        return SwitchingSSMParams(
            self.initial,
            self.transitions,
            mean,
            covariance_of(root),
            transition.matrix,
            transition.offset,
            linalg.gram(transition.root),
            emission.matrix,
            emission.offset,
            covariance_of(emission.root),
        )

    def in_regime(self, regime: Any) -> System:
        return self.system._replace(transition=take(self.system.transition, regime))

    @property
    def no_terms(self) -> Array:
        return jnp.zeros((0, 1), self.initial.dtype)
