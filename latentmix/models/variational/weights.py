"""Posteriors of mixing weights. Each is a table of Dirichlet concentrations."""

from abc import ABC, abstractmethod
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from latentmix.data.input.parameters import check_type, parameter_array
from latentmix.families.conjugate.divergences import Concentrations
from latentmix.families.priors import Beta, Dirichlet, StickBreaking, spread_like

Counts = Float[Array, "k"]


class Weights(ABC):
    def __init__(self, prior: Any, n_used: Any) -> None:
        self.concentration, self.n_used = prior.concentration, n_used

    def _below(self, bound: Any, values: Array) -> Array:
        """Padding has no concentration, which marks an outcome that does not exist."""
        return jnp.where(jnp.arange(len(values), dtype=jnp.int32) < bound, values, 0)

    @abstractmethod
    def given(self, counts: Counts) -> Concentrations:
        """The posterior after these counts. For zeros, the prior."""

    @abstractmethod
    def compose(self, logs: Concentrations) -> Float[Array, "k"]:
        """The log weights, from log proportions. The map is linear, so it serves their expectations too."""

    @abstractmethod
    def as_params(self, params: Any, k: int, path: str) -> Any: ...

    @abstractmethod
    def to_working(self, params: Any) -> Concentrations: ...

    @abstractmethod
    def publish(self, table: Concentrations) -> Any: ...


@final
class _Exchangeable(Weights):
    def given(self, counts: Counts) -> Concentrations:
        return self._below(self.n_used, spread_like(self.concentration, counts) + counts)

    def compose(self, logs: Concentrations) -> Array:
        return logs

    def as_params(self, params: Any, k: int, path: str) -> Dirichlet:
        return checked_dirichlet(params, (k,), path)

    def to_working(self, params: Dirichlet) -> Concentrations:
        return params.concentration

    def publish(self, table: Concentrations) -> Dirichlet:
        return as_dirichlet(table)


@final
class _Sticks(Weights):
    """A row for each component but the last: its share, and what it leaves to those after it."""

    def given(self, counts: Counts) -> Concentrations:
        later = jax.lax.cumsum(counts, reverse=True)[1:]
        left = self._below(self.n_used - 1, spread_like(self.concentration, later) + later)
        return jnp.stack([1 + counts[:-1], left], axis=1)

    def compose(self, logs: Concentrations) -> Array:
        return jnp.pad(logs[:, 0], (0, 1)) + jnp.pad(jnp.cumsum(logs[:, 1]), (1, 0))

    def as_params(self, params: Any, k: int, path: str) -> Beta:
        check_type(params, Beta, path)
        return params._replace(
            **{n: parameter_array(getattr(params, n), (k - 1,), f"{path}.{n}") for n in "ab"}
        )

    def to_working(self, params: Beta) -> Concentrations:
        return jnp.stack([params.a, params.b], axis=1)

    def publish(self, table: Concentrations) -> Beta:
        return Beta()._replace(a=table[:, 0], b=table[:, 1])


def weights_of(prior: Dirichlet | StickBreaking, n_used: Any) -> Weights:
    return (_Sticks if isinstance(prior, StickBreaking) else _Exchangeable)(prior, n_used)


def as_dirichlet(table: Concentrations) -> Dirichlet:
    """Without the constructor's checks, which refuse the zero that marks what cannot happen."""
    return Dirichlet()._replace(concentration=table)


def checked_dirichlet(params: Any, shape: tuple[int, ...], path: str) -> Dirichlet:
    check_type(params, Dirichlet, path)
    return as_dirichlet(parameter_array(params.concentration, shape, f"{path}.concentration"))
