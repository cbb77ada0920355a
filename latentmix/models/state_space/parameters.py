"""The parameters of a state-space model, as users see them and as the filter takes them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.input.parameters import check_type, finite_values, parameter_array
from latentmix.numerics import linalg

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
        basis = linalg.qr(stacked[None])[0][0, : len(slopes)]
        return 1 - (linalg.einsum("dn,de->ne", basis, whitener) ** 2).sum(0) / (whitener**2).sum(0)

    def whitened(self, variances: Float[Array, "d"]) -> Float[Array, "d d"]:
        """The covariance with this diagonal, in units of the observations' noise."""
        return covariance_of(self.whitener * jnp.sqrt(variances)[None])


def root_of(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The covariance may be singular."""
    return linalg.semidefinite_roots(covariance[None])[0]


def covariance_of(root: Float[Array, "n m"]) -> Float[Array, "n n"]:
    return linalg.gram(root[None])[0]


def as_params(params: Any, n: int, path: str) -> tuple[LinearGaussianSSMParams, int]:
    check_type(params, LinearGaussianSSMParams, path)
    d = len(parameter_array(params.emission_matrix, (None, n), f"{path}.emission_matrix"))
    shapes = (n,), (n, n), (n, n), (n, n), (d, n), (d, d), (d,)
    arrays = {
        name: parameter_array(value, shape, f"{path}.{name}")
        for (name, value), shape in zip(params._asdict().items(), shapes, strict=True)
        if value is not None or name != "emission_offset"
    }
    return LinearGaussianSSMParams(**arrays), d


def check_values(params: LinearGaussianSSMParams, path: str) -> None:
    for name, value in params._asdict().items():
        values = None if value is None else finite_values(value, f"{path}.{name}")
        if values is None or not name.endswith("covariance"):
            continue
        scales = np.sqrt(np.where(np.diagonal(values) == 0, 1, np.abs(np.diagonal(values))))
        correlations = values / np.outer(scales, scales)
        least = np.linalg.eigvalsh(correlations)[0]
        is_symmetric = abs(correlations - correlations.T).max() < _ROUNDING
        if not is_symmetric or least < -_ROUNDING:
            raise ValueError(f"{path}.{name} is not symmetric and positive semi-definite; make it so.")
        if name == "emission_covariance" and least <= 0:
            raise ValueError(f"{path}.{name} is singular; give an exact sensor a small variance instead.")
