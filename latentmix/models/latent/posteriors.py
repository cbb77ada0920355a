"""Posteriors of mixing weights and of a chain. Each is a table of Dirichlet concentrations.

A zero in the table marks what cannot happen: a forbidden transition, or a state that is only padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.families.base import Active
from latentmix.families.conjugate import divergences
from latentmix.families.conjugate.base import is_held
from latentmix.families.conjugate.divergences import Concentrations
from latentmix.families.priors import Beta, Dirichlet, as_dirichlet, spread_like
from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.models.latent.chain import check_successors, successors
from latentmix.numerics.coordinates import Steps
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import NON_NEGATIVE, POSITIVE
from latentmix.parameters.fixed import Fixed


@dataclass(frozen=True)
class DirichletPosterior(StatePrior):
    """Of exchangeable mixing weights."""

    prior: Any
    name: ClassVar[str] = "weights"

    @property
    def possible(self) -> Bool[Array, "*from k"]:
        return self.used

    @property
    def _parameters(self) -> Any:
        return as_dirichlet(Parameter(("k",), POSITIVE))

    def _to_working(self, published: Any) -> Concentrations:
        return published.concentration

    def _publish(self, params: Concentrations) -> Any:
        return as_dirichlet(params)

    def _apply_step(self, params: Concentrations, steps: Steps, fixed: Fixed) -> Concentrations:
        return params if is_held(fixed, f'"{self.name}"') else divergences.moved_concentrations(params, steps)

    def probs(self, params: Concentrations) -> Array:
        return divergences.means(params)

    def state_logs(self, table: Concentrations, logs: Concentrations) -> Array:
        """The log-probabilities of the states, from logs of the table's proportions or their expectations."""
        return jnp.where(table > 0, logs, -jnp.inf)

    def logs(self, params: Concentrations) -> Array:
        return self.state_logs(params, divergences.expected_logs(params))

    def log_means(self, params: Concentrations) -> Array:
        return self.state_logs(params, divergences.log_means(params))

    def start(self, counts: StateCounts) -> Concentrations:
        """The posterior after these counts."""
        return jnp.where(self.possible, spread_like(self.prior.concentration, counts) + counts, 0)

    def neutral(self, dtype: Any) -> Concentrations:
        return self.start(jnp.zeros(self.possible.shape, dtype))

    def update(self, params: Concentrations, counts: StateCounts, sums: None, fixed: Fixed) -> Concentrations:
        return params if is_held(fixed, f'"{self.name}"') else jnp.where(params > 0, self.start(counts), 0)

    def log_prior(self, params: Concentrations) -> Array:
        return -divergences.dirichlet_divergence(params, self.neutral(params.dtype)).sum()

    def active(self, params: Concentrations) -> Active:
        """Padding goes back to the prior too, and so adds nothing to the divergence."""
        return jnp.ones(self.k, bool)

    def after_subset(self, published: Any, counts: StateCounts) -> Any:
        return self._publish(self.start(counts))

    def total_count(self, params: Concentrations) -> Array:
        """The rows that it has seen, with those that its prior stands for."""
        return params.sum()

    def mean(self, params: Concentrations) -> Array:
        return self.probs(params)

    def draw(self, key: Array, params: Concentrations) -> Array:
        return jnp.exp(self.state_logs(params, divergences.draw_logs(key, params)))


@final
class Sticks(DirichletPosterior):
    """A row for each component but the last: its share, and what it leaves to those after it."""

    @property
    def _parameters(self) -> Beta:
        each = Parameter((self.k - 1,), POSITIVE)
        return Beta()._replace(a=each, b=each)

    def _to_working(self, published: Beta) -> Concentrations:
        return jnp.stack([published.a, published.b], axis=1)

    def _publish(self, params: Concentrations) -> Beta:
        return Beta()._replace(a=params[:, 0], b=params[:, 1])

    def probs(self, params: Concentrations) -> Array:
        return jnp.exp(self.log_means(params))

    def state_logs(self, table: Concentrations, logs: Concentrations) -> Array:
        totals = jnp.pad(logs[:, 0], (0, 1)) + jnp.pad(jnp.cumsum(logs[:, 1]), (1, 0))
        return jnp.where(self.used, totals, -jnp.inf)

    def start(self, counts: StateCounts) -> Concentrations:
        later = jax.lax.cumsum(counts, reverse=True)[1:]
        left = jnp.where(self.used[1:], spread_like(self.prior.concentration, later) + later, 0)
        return jnp.stack([1 + counts[:-1], left], axis=1)

    def total_count(self, params: Concentrations) -> Array:
        return params[0].sum()

    def best_bound(self, counts: StateCounts) -> Float[Array, ""]:
        """The weights' part of the ELBO, if the components hold these counts in this order."""
        table = self.start(counts)
        return (counts * jnp.where(self.used, self.logs(table), 0)).sum() + self.log_prior(table)


@final
class InitialPosterior(DirichletPosterior):
    name: ClassVar[str] = "initial"

    @property
    def _parameters(self) -> Dirichlet:
        return as_dirichlet(Parameter(("k",), NON_NEGATIVE))

    def after_subset(self, published: Dirichlet, counts: StateCounts) -> Dirichlet:
        return published

    def widened(self, published: Dirichlet, sequences: Array, visited: Callable[[Array], Array]) -> Dirichlet:
        """The default prior already gives every state a sequence's worth. A sparse one does not."""
        own = published.concentration
        return as_dirichlet(jnp.maximum(own, visited(own > 0)))


@final
@dataclass(frozen=True)
class TransitionsPosterior(DirichletPosterior):
    allowed: Any
    name: ClassVar[str] = "transitions"

    @property
    def possible(self) -> Bool[Array, "k k"]:
        return successors(self.allowed, self.used)

    @property
    def _parameters(self) -> Dirichlet:
        return as_dirichlet(Parameter(("k", "k"), NON_NEGATIVE, check=check_successors))

    def _to_working(self, published: Dirichlet) -> Concentrations:
        return jnp.where(self.possible, published.concentration, 0)

    def after_subset(self, published: Dirichlet, counts: StateCounts) -> Dirichlet:
        check_successors(published.concentration, "pruning")
        return published
