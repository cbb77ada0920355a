"""The parameters of a state-space model, as users see them and as the filter takes them."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.parameters import check_covariances
from latentmix.families.covariates import Covariates
from latentmix.models.gaussian_chain.roots import Rooted
from latentmix.models.state_space.equations import Equation
from latentmix.models.state_space.structures import Structure, check_equal
from latentmix.numerics import linalg
from latentmix.numerics.coordinates import grown_triangles
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import COVARIANCE

SEMIDEFINITE = COVARIANCE._replace(check=check_covariances)
DEFINITE = COVARIANCE._replace(check=partial(check_covariances, is_definite=True))


class LinearGaussianSSMParams(NamedTuple):
    """Parameters of a state z with n entries, observed in d columns, with any covariates u.

        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix @ z[t - 1] + transition_inputs @ u[t] + transition_offset,
                 transition_covariance)
        x[t] ~ N(emission_matrix @ z[t] + emission_inputs @ u[t] + emission_offset, emission_covariance)

    A fit from an `init` that leaves out any of the last four has none of it.

    Attributes:
        initial_mean: (n,). For a diffuse first state it is only where samples begin.
        initial_covariance: (n, n), which may be singular. None for a diffuse first state.
        transition_matrix: (n, n).
        transition_covariance: (n, n), which may be singular.
        emission_matrix: (d, n).
        emission_covariance: (d, d), positive definite.
        emission_offset: (d,).
        transition_inputs: (n, terms), with a term for each numeric covariate and each later level.
        emission_inputs: (d, terms).
        transition_offset: (n,).
    """

    initial_mean: Any
    initial_covariance: Any
    transition_matrix: Any
    transition_covariance: Any
    emission_matrix: Any
    emission_covariance: Any
    emission_offset: Any = None
    transition_inputs: Any = None
    emission_inputs: Any = None
    transition_offset: Any = None


class System(NamedTuple):
    """The working form."""

    initial_mean: Float[Array, "n"]
    initial_root: Float[Array, "n n"]
    transition: Equation
    """In a switching model, each of its arrays has a leading axis of regimes."""
    emission: Equation
    centre: Float[Array, "n"]
    spread: Float[Array, "n n"]
    """The states' mean and root over the data, as last seen. They are the units of the two matrices."""
    asks_for_regression: Any = None
    """One if the next step fits only the inputs' coefficients, as `regression.py` does, and else zero."""

    @classmethod
    def of(cls, mean: Array, root: Array, transition: Equation, emission: Equation) -> "System":
        return cls(mean, root, transition, emission, mean, root)

    def extrapolated(self, by: "System") -> "System":
        return jax.tree.map(jnp.add, self, by)._replace(
            initial_root=grown_triangles(self.initial_root, by.initial_root),
            transition=self.transition.extrapolated(by.transition),
            emission=self.emission.extrapolated(by.emission),
            asks_for_regression=self.asks_for_regression,
        )

    def first_state(self, is_diffuse: bool = False) -> Rooted:
        diffuse = jnp.ones((len(self.centre), 1), bool) if is_diffuse else None
        return Rooted(self.initial_mean[:, None], self.initial_root[:, :, None], diffuse)

    @property
    def states(self) -> Float[Array, "n 1+n"]:
        """A root of the states' second moment about zero: their mean, and then their spread."""
        return jnp.concatenate([self.centre[:, None], self.spread], axis=1)

    @property
    def recent_pushes(self) -> Float[Array, "n 2*n"]:
        """A root of the noise that the last two transitions have put into the state."""
        earlier = linalg.einsum("an,nm->am", self.transition.matrix, self.transition.root)
        return jnp.hstack([self.transition.root, earlier])


def emission_of(params: Any, on: Covariates | None = None) -> Equation:
    """From published parameters of any state-space model."""
    covariance, inputs = params.emission_covariance, getattr(params, "emission_inputs", None)
    (root,) = linalg.cholesky(covariance[None], jnp.diagonal(covariance)[None])
    return Equation.of(params.emission_matrix, inputs, params.emission_offset, root, on)


def described_inputs(value: Any, axis: Any, name: str, on: Covariates | None) -> Parameter | None:
    if value is None:
        return None
    size = None if on is None else on.size
    return Parameter((axis, size or f"{name} terms"), names=(axis, "terms"), terms=on or Covariates(None))


def matched_system(model: Any, given: Given) -> LinearGaussianSSMParams:
    """The description of a `LinearGaussianSSM`'s parameters, matched with values."""
    n, present = model.state_dim, partial(getattr, given.value)
    description = LinearGaussianSSMParams(
        Parameter((n,)),
        Parameter((n, n), SEMIDEFINITE),
        Parameter((n, n)),
        Parameter((n, n), SEMIDEFINITE),
        Parameter(("columns", n)),
        Parameter(("columns", "columns"), DEFINITE),
        None if present("emission_offset", None) is None else Parameter(("columns",)),
        described_inputs(present("transition_inputs", None), n, "transition", model.transitions_on),
        described_inputs(present("emission_inputs", None), "columns", "emission", model.emissions_on),
        None if present("transition_offset", None) is None else Parameter((n,)),
    )
    if model._is_diffuse:
        unused = Parameter((n,), n_free=lambda *_: 0, is_estimate=False)
        description = description._replace(initial_mean=unused, initial_covariance=None)
    return given.matched(_structured(description, model._structure) if model._structure else description)


def _structured(description: LinearGaussianSSMParams, structure: Structure) -> LinearGaussianSSMParams:
    def known(name: str) -> Parameter:
        check = partial(check_equal, getattr(structure, name))
        return Parameter(getattr(description, name).axes, n_free=lambda *_: 0, check=check, is_estimate=False)

    n_noisy, inputs = int(structure.has_noise.sum()), description.transition_inputs
    return description._replace(
        transition_matrix=known("transition_matrix"),
        emission_matrix=known("emission_matrix"),
        transition_covariance=replace(
            description.transition_covariance, n_free=lambda *_: n_noisy, check=structure.check_noise
        ),
        transition_inputs=inputs and replace(inputs, n_free=lambda _, __, value: n_noisy * value.shape[-1]),
    )
