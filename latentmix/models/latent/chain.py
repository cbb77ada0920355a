"""The probabilities of a Markov chain. A zero stays zero, and any other stays above a floor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from latentmix.data.input.parameters import check_probabilities, finite_values
from latentmix.families.discrete.tallies import rate_floor
from latentmix.families.priors import Dirichlet
from latentmix.models.base.sequential import first_step_unit
from latentmix.models.latent.base import StateCounts, StatePrior
from latentmix.numerics.batching import is_traced
from latentmix.numerics.coordinates import Steps, on_simplex
from latentmix.numerics.probability import has_weight, safe_counts
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import SIMPLEX
from latentmix.parameters.fixed import Fixed


@dataclass(frozen=True)
class _Probabilities(StatePrior):
    prior: Dirichlet | None

    def start(self, counts: StateCounts) -> Array:
        return counts / counts.sum(-1, keepdims=True)

    def update(self, params: Array, counts: StateCounts, sums: None, fixed: Fixed) -> Array:
        """The posterior mode. A distribution with no counts stays as it is."""
        return params if fixed else self.in_proportion(params, self.with_prior(counts))

    def with_prior(self, counts: StateCounts) -> StateCounts:
        return counts if self.prior is None else jnp.maximum(counts + self.prior._pseudo_counts(counts), 0)

    def in_proportion(self, params: Array, support: StateCounts) -> Array:
        totals = jnp.where(params > 0, support, 0).sum(-1, keepdims=True)
        probs = jnp.where(has_weight(totals), support / safe_counts(totals), params)
        return jnp.where(params > 0, jnp.maximum(probs, rate_floor(params)), 0)

    def log_prior(self, params: Array) -> Array | float:
        if self.prior is None:
            return 0.0
        densities = self.prior._log_density(params, params > 0, floor=rate_floor(params))
        return jnp.where(self.used, densities, 0).sum() if densities.ndim else densities


@final
@dataclass(frozen=True)
class Initial(_Probabilities):
    mean_length: Any

    @property
    def _parameters(self) -> Parameter:
        return Parameter(("k",), SIMPLEX, lambda k, _, probs: (probs != 0).sum(-1) - 1)

    def _to_working(self, published: Array) -> Array:
        return jnp.where(self.used, published, 0)

    def neutral(self, dtype: Any) -> Array:
        return self.start(self.used.astype(dtype))

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        if fixed:
            return params
        step = first_step_unit(self.mean_length / self.k) * steps.cursor.take(self.k)
        return on_simplex(params, rate_floor(params), params > 0, step)

    def widened(self, published: Array, sequences: Array, visited: Callable[[Array], Array]) -> Array:
        """As if one more sequence had been seen, starting in each state by its share of the steps."""
        if self.prior is not None:
            pseudo_counts = jnp.maximum(self.prior._pseudo_counts(published), 0)
            sequences = sequences + jnp.where(published > 0, pseudo_counts, 0).sum()
        return self.start(sequences * published + visited(published > 0))


@final
@dataclass(frozen=True)
class Transitions(_Probabilities):
    allowed: Any

    @property
    def _parameters(self) -> Parameter:
        def n_free(k: Any, _: int, probs: Any) -> Any:
            return (probs[..., :k, :] != 0).sum((-2, -1)) - k

        return Parameter(("k", "k"), SIMPLEX._replace(check=check_transitions), n_free, self._check_forbidden)

    def _check_forbidden(self, transitions: Any, path: str) -> None:
        if self.allowed is not None and not is_traced((transitions, self.allowed)):
            for source, target in np.argwhere((np.asarray(transitions) > 0) & ~np.asarray(self.allowed))[:1]:
                raise ValueError(
                    f"{path} leads from state {source} to {target}, which allowed forbids; set it to zero."
                )

    def _to_working(self, published: Array) -> Array:
        return jnp.where(successors(self.allowed, self.used), published, 0)

    def neutral(self, dtype: Any) -> Array:
        return self.start(successors(self.allowed, self.used).astype(dtype))

    def _apply_step(self, params: Array, steps: Steps, fixed: Fixed) -> Array:
        return params if fixed else on_simplex(params, rate_floor(params), params > 0, steps.each(self.k))


def successors(allowed: Any, used: Bool[Array, "k"]) -> Bool[Array, "k k"]:
    return jnp.tile(used[None], (len(used), 1)) if allowed is None else jnp.asarray(allowed)


def check_successors(table: Any, path: str) -> None:
    if not is_traced(table) and not (has_successor := np.asarray(table).any(1)).all():
        raise ValueError(
            f"{path} gives state {has_successor.argmin()} no successor; let a final state follow itself."
        )


def check_transitions(transitions: Any, path: str) -> None:
    check_successors(transitions, path)
    if (values := finite_values(transitions, path)) is not None:
        worst = int(abs(values.sum(1) - 1).argmax() if values.min() >= 0 else values.min(1).argmin())
        check_probabilities(values[worst], f"row {worst} of {path}")
