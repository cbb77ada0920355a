"""What a model of sequences computes for its users, and the one compiled entry to that."""

from abc import ABC, abstractmethod
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.layout.rows import Rows
from latentmix.data.layout.timeline import Layout, Timeline
from latentmix.data.layout.tracks import ScanCosts
from latentmix.models.base import overflow
from latentmix.numerics.batching import trimmed, without_compiling
from latentmix.numerics.compiling import compiled


class Forecast(NamedTuple):
    """The steps after a sequence. For several sequences, each array has a leading axis for them.

    Attributes:
        latent: as `posterior` gives it: (steps, k) probabilities, or the state's `(mean, covariance)`.
        mean: (steps, columns) of the observations, or None for a family without moments. A regression's
            needs `future_covariates`.
        covariance: (steps, columns, columns), or None for such a family and for a regression.
    """

    latent: Any
    mean: Float[Array, "steps columns"] | None
    covariance: Float[Array, "steps columns columns"] | None


class Ahead(NamedTuple):
    """What a forecast needs of each sequence beside its last state."""

    covariates: Any = None
    """(sequences, steps, p) those of the steps to come."""
    recent: Any = None
    """(sequences, order, d) for an autoregression."""


class LaggedBelief(NamedTuple):
    """The belief of an autoregression: the filtered state, and the last `order` steps, latest first."""

    log_probs: Float[Array, "k"]
    recent: Float[Array, "order d"]

    @property
    def probs(self) -> Float[Array, "k"]:
        return jnp.exp(self.log_probs)


class SequenceInference(ABC):
    """The compiled part of `Sequential`'s methods. It takes working parameters."""

    @property
    @abstractmethod
    def state_size(self) -> int:
        """How many numbers describe the state at one step."""

    @abstractmethod
    def scan_costs(self, lanes: int) -> ScanCosts: ...

    def must_not_cut(self, published: Any, steps: int) -> Any:
        """Whether these parameters would make a parallel scan over so many steps inaccurate."""
        return False

    @abstractmethod
    def checked_belief(self, belief: Any, batch: tuple[int, ...], dtype: Any) -> Any:
        """What `Tracks.first` and `filter_step` take, with these leading axes."""

    @abstractmethod
    def last_belief(self, params: Any, timeline: Timeline) -> Any:
        """The filtered state at the end of each sequence."""

    @abstractmethod
    def is_too_far(self, params: Any, rows: Rows) -> Bool[Array, "slots"]:
        """The steps whose log-density is under `overflow.least_log_density`, whatever the state."""

    @abstractmethod
    def log_prob(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def filter(self, params: Any, timeline: Timeline) -> Any: ...

    @abstractmethod
    def posterior(self, params: Any, timeline: Timeline) -> Any: ...

    @abstractmethod
    def predict(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def impute(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def draw_missing(self, params: Any, timeline: Timeline, key: Array) -> Array: ...

    @abstractmethod
    def sample_posterior(self, params: Any, timeline: Timeline, key: Array, n: int) -> Array: ...

    @abstractmethod
    def forecast(self, params: Any, timeline: Timeline, ahead: Ahead, steps: int) -> Forecast: ...

    def brief_forecast(self, params: Any, timeline: Timeline, ahead: Ahead, steps: int) -> Any:
        """What a plot needs, without the observations' covariance, which is large for many columns."""
        return self.forecast(params, timeline, ahead, steps).latent

    @abstractmethod
    def filter_step(self, params: Any, timeline: Timeline, belief: Any) -> tuple[Any, Array]: ...


class CheckedSteps(NamedTuple):
    """The checked arguments of a method."""

    model: Any
    params: Any
    layout: Layout
    n_rows: int
    n_sequences: int
    is_single: bool
    """Whether it is one sequence that came without `lengths`, so that results have no axis for sequences."""
    places: Any = None
    """Where the timeline has each of the rows, if not in their order."""
    recent: Any = None

    @property
    def timeline(self) -> Timeline:
        return self.layout.timeline

    @property
    def of_rows(self) -> Any:
        return slice(self.n_rows) if self.places is None else self.places

    def infer(self, member: str, *others: Any, sizes: tuple[int, ...] = ()) -> Any:
        arguments = member, sizes, overflow.may_overflow(self.timeline), self.model, self.params
        return self.layout.run(lambda timeline: _inferred(*arguments, timeline, *others))

    def per_step(self, member: str, *others: Any) -> Any:
        results = self.infer(member, *others)
        if self.places is None:
            return trimmed(results, self.n_rows)
        return jax.tree.map(partial(without_compiling, itemgetter(self.places)), results)

    def per_sequence(self, member: str, *others: Any, sizes: tuple[int, ...] = ()) -> Any:
        results = self.infer(member, *others, sizes=sizes)
        if self.is_single:
            return jax.tree.map(partial(without_compiling, itemgetter(0)), results)
        return trimmed(results, self.n_sequences)

    def with_belief(self, result: Any, is_wanted: bool) -> Any:
        if not is_wanted:
            return result
        belief = self.per_sequence("last_belief")
        if self.recent is None:
            return result, belief
        return result, LaggedBelief(
            belief.log_probs, jax.device_put(self.recent[0] if self.is_single else self.recent)
        )


@compiled("member", "sizes", "may_overflow", is_brief=True)
def _inferred(
    member: str,
    sizes: tuple[int, ...],
    may_overflow: bool,
    model: Any,
    params: Any,
    timeline: Timeline,
    *others: Any,
) -> Any:
    infer, working = getattr(model._inference, member), model._to_working(params)
    if not may_overflow:
        return infer(working, timeline, *others, *sizes)
    frozen_model, frozen, steps = jax.lax.stop_gradient((model, working, timeline))
    is_lost = overflow.overflowing(steps, lambda: frozen_model._inference.is_too_far(frozen, steps.rows))
    result = infer(working, overflow.without_steps(timeline, is_lost), *others, *sizes)
    return overflow.marked(member, result, timeline, is_lost)
