"""The parameters of a state-space model, as users see them and as the filter takes them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.input.parameters import finite_values
from latentmix.numerics import linalg
from latentmix.numerics.devices.factorisations import qr
from latentmix.parameters.description import Given, Parameter
from latentmix.parameters.domains import COVARIANCE

# What float32 leaves of symmetry, or of a zero eigenvalue, in a correlation matrix.
_ROUNDING = 1e-5


class LinearGaussianSSMParams(NamedTuple):
    """Parameters of a state z with n entries, observed in d columns.

        z[0] ~ N(initial_mean, initial_covariance)
        z[t] ~ N(transition_matrix @ z[t - 1], transition_covariance)
        x[t] ~ N(emission_matrix @ z[t] + emission_offset, emission_covariance)

    Attributes:
        initial_mean: (n,).
        initial_covariance: (n, n), which may be singular.
        transition_matrix: (n, n).
        transition_covariance: (n, n), which may be singular.
        emission_matrix: (d, n).
        emission_covariance: (d, d), positive definite.
        emission_offset: (d,). A fit from an `init` that leaves it out has none.
    """

    initial_mean: Any
    initial_covariance: Any
    transition_matrix: Any
    transition_covariance: Any
    emission_matrix: Any
    emission_covariance: Any
    emission_offset: Any = None


class System(NamedTuple):
    """The working form. Each root is lower triangular."""

    initial_mean: Float[Array, "n"]
    initial_root: Float[Array, "n n"]
    transition_matrix: Float[Array, "n n"]
    transition_root: Float[Array, "n n"]
    emission_matrix: Float[Array, "d n"]
    emission_root: Float[Array, "d d"]
    emission_offset: Float[Array, "d"]
    centre: Float[Array, "n"]
    spread: Float[Array, "n n"]
    """The states' mean and root over the data, as last seen. They are the units of the two matrices."""

    @classmethod
    def of(cls, params: LinearGaussianSSMParams) -> "System":
        mean, initial, transition, noise, emission, covariance, offset = params
        roots = linalg.semidefinite_roots(jnp.stack([initial, noise]))
        (root,) = linalg.cholesky(covariance[None], jnp.diagonal(covariance)[None])
        offset = jnp.zeros_like(root[0]) if offset is None else offset
        return cls(mean, roots[0], transition, roots[1], emission, root, offset, mean, roots[0])

    def published(self, has_offset: bool) -> LinearGaussianSSMParams:
        return LinearGaussianSSMParams(
            self.initial_mean,
            covariance_of(self.initial_root),
            self.transition_matrix,
            covariance_of(self.transition_root),
            self.emission_matrix,
            covariance_of(self.emission_root),
            self.emission_offset if has_offset else None,
        )

    @property
    def whitener(self) -> Float[Array, "d d"]:
        return linalg.invert_lower(self.emission_root[None])[0]

    @property
    def state_root(self) -> Float[Array, "n n+1"]:
        """A root of the states' second moment about zero."""
        return jnp.concatenate([self.centre[:, None], self.spread], axis=1)

    @property
    def recent_pushes(self) -> Float[Array, "n 2*n"]:
        """A root of the noise that the last two transitions have put into the state."""
        earlier = linalg.einsum("an,nm->am", self.transition_matrix, self.transition_root)
        return jnp.hstack([self.transition_root, earlier])

    def noise_shares(self, states: Float[Array, "n m"]) -> Float[Array, "d"]:
        """The noise's share of each column's variance given the other columns, for states of this root."""
        whitener = self.whitener
        slopes = linalg.einsum("de,en,nm->dm", whitener, self.emission_matrix, states)
        stacked = jnp.vstack([slopes, jnp.eye(slopes.shape[1], dtype=slopes.dtype)])
        basis = qr(stacked[None])[0][0, : len(slopes)]
        return 1 - (linalg.einsum("dn,de->ne", basis, whitener) ** 2).sum(0) / (whitener**2).sum(0)

    def whitened(self, variances: Float[Array, "d"]) -> Float[Array, "d d"]:
        """The covariance with this diagonal, in units of the observations' noise."""
        return covariance_of(self.whitener * jnp.sqrt(variances)[None])


def root_of(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The covariance may be singular."""
    return linalg.semidefinite_roots(covariance[None])[0]


def covariance_of(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    return linalg.gram(root[None])[0]


def matched_system(n: int, given: Given) -> LinearGaussianSSMParams:
    """Their description, for a state of n entries, matched with values."""
    semidefinite = COVARIANCE._replace(check=check_semidefinite)
    of_states = Parameter((n, n), semidefinite)
    has_offset = getattr(given.value, "emission_offset", None) is not None
    return given.matched(
        LinearGaussianSSMParams(
            initial_mean=Parameter((n,)),
            initial_covariance=of_states,
            transition_matrix=Parameter((n, n)),
            transition_covariance=of_states,
            emission_matrix=Parameter(("columns", n)),
            emission_covariance=Parameter(("columns", "columns"), semidefinite, check=_check_definite),
            emission_offset=Parameter(("columns",)) if has_offset else None,
        )
    )


def check_semidefinite(covariance: Any, path: str) -> None:
    if (correlations := _correlations(covariance, path)) is not None:
        is_symmetric = abs(correlations - correlations.T).max() < _ROUNDING
        if not is_symmetric or np.linalg.eigvalsh(correlations)[0] < -_ROUNDING:
            raise ValueError(f"{path} is not symmetric and positive semi-definite; make it so.")


def _check_definite(covariance: Any, path: str) -> None:
    if (correlations := _correlations(covariance, path)) is not None and np.linalg.eigvalsh(correlations)[
        0
    ] <= 0:
        raise ValueError(
            f"{path} is singular; give a column that is observed without noise a small variance instead."
        )


def _correlations(covariance: Any, path: str) -> np.ndarray | None:
    if (values := finite_values(covariance, path)) is None:
        return None
    scales = np.sqrt(np.where(np.diagonal(values) == 0, 1, np.abs(np.diagonal(values))))
    return values / np.outer(scales, scales)
