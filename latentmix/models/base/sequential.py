"""What every model of sequences offers its users."""

from abc import ABC, abstractmethod
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.frames.reading import column_names
from latentmix.data.input.arrays import checked_count, checked_key, numeric_array
from latentmix.data.input.sequences import alongside, checked_lengths, end_to_end
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.models.base import overflow
from latentmix.models.base.input import checked_rows, with_given_cells
from latentmix.models.base.model import Model
from latentmix.numerics.batching import take, to_host, trimmed, without_compiling
from latentmix.numerics.compiling import compiled
from latentmix.parameters.fixed import Fixed

MOST_RESULTS = 2**30
_LONGEST_FIRST_UNIT = 32.0


class Forecast(NamedTuple):
    """The steps after a sequence. For several sequences, each array has a leading axis for them.

    Attributes:
        latent: as `posterior` gives it: (steps, k) probabilities, or the state's `(mean, covariance)`.
        mean: (steps, columns) of the observations, or None for a family without moments.
        covariance: (steps, columns, columns), likewise.
    """

    latent: Any
    mean: Float[Array, "steps columns"] | None
    covariance: Float[Array, "steps columns columns"] | None


class SequenceInference(ABC):
    """The compiled part of `Sequential`'s methods. It takes working parameters."""

    @property
    @abstractmethod
    def state_size(self) -> int:
        """How many numbers describe the state at one step."""

    @abstractmethod
    def scan_costs(self, lanes: int) -> ScanCosts: ...

    @abstractmethod
    def checked_belief(self, belief: Any, dtype: Any) -> Any: ...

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
    def sample_posterior(self, params: Any, timeline: Timeline, key: Array, n: int) -> Array: ...

    @abstractmethod
    def forecast(self, params: Any, timeline: Timeline, steps: int) -> Forecast: ...

    def state_forecast(self, params: Any, timeline: Timeline, steps: int) -> Any:
        return self.forecast(params, timeline, steps).latent

    @abstractmethod
    def filter_step(self, params: Any, timeline: Timeline, belief: Any) -> tuple[Any, Array]: ...


class Sequential(Model):
    """`x` is one sequence, a list of them, or several end to end with their `lengths`.

    Results for steps are always end to end. A row of NaN is a missing step, through which time passes.
    A step whose log-density overflows has no results of its own, and is missing for the others.
    """

    def log_prob(
        self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "sequences"]:
        """The log-density of each sequence's observed cells."""
        params, timeline, _, n = self._timeline(params, x, lengths, covariates)
        return trimmed(_infer("log_prob", (), self, params, timeline), n)

    def filter(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """The state at each step given that step and those before it, in the form of `posterior`."""
        return self._per_step("filter", params, x, lengths, covariates)

    def posterior(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """The state at each step given its whole sequence: (rows, k), or `(mean, covariance)`."""
        return self._per_step("posterior", params, x, lengths, covariates)

    def predict(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Array:
        """The most probable path: Viterbi's, with -1 where there is none, or the smoothed means."""
        return self._per_step("predict", params, x, lengths, covariates)

    def impute(
        self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode."""
        x, lengths = end_to_end(x, lengths)
        return with_given_cells(self, x, self._per_step("impute", params, x, lengths, covariates))

    def sample_posterior(
        self, key: Array, params: Any, x: Any, n: int, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "n rows ..."]:
        """`n` paths of the state, drawn given the observations."""
        params, timeline, rows, _ = self._timeline(params, x, lengths, covariates)
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // rows, 1))
        paths = _infer("sample_posterior", (n,), self, params, timeline, checked_key(key))
        return without_compiling(lambda padded: padded[:, :rows], paths)

    def forecast(
        self, params: Any, x: Any, steps: int, *, lengths: Any = None, covariates: Any = None
    ) -> Forecast:
        """The states and observations of the next `steps` steps of each sequence."""
        x, lengths = end_to_end(x, lengths)
        params, timeline, _, n = self._timeline(params, x, lengths, covariates)
        size = n * (timeline.x.shape[1] ** 2 + self._inference.state_size)
        steps = checked_count(steps, "steps", 1, max(MOST_RESULTS // size, 1))
        forecast = _infer("forecast", (steps,), self, params, timeline)
        if lengths is None:
            return jax.tree.map(partial(without_compiling, itemgetter(0)), forecast)
        return trimmed(forecast, n)

    def _state_forecast(self, params: Any, x: Any, steps: int, covariates: Any) -> Any:
        """Of one sequence, without the observations' covariance, which is large for many columns."""
        params, timeline, _, _ = self._timeline(params, x, None, covariates)
        return take(to_host(_infer("state_forecast", (steps,), self, params, timeline)), 0)

    def filter_step(
        self, params: Any, belief: Any, x: Any, *, covariates: Any = None
    ) -> tuple[Any, Float[Array, ""]]:
        """Take in one step, for online use.

        Args:
            params: the parameters.
            belief: what the last call returned, or None at the first step of a sequence.
            x: (columns,) the step, or a number for one column. NaN is a missing cell.
            covariates: the step's, likewise.

        Returns:
            The new belief, which has `probs` for an HMM and `mean` and `covariance` for a state-space
            model; and the step's log-density given those before it.
        """
        params, row, covariates = checked_rows(
            self, params, as_step(x, "x"), as_step(covariates, "covariates")
        )
        timeline = Timeline.of(row, covariates, np.ones(1, np.int32), ScanCosts(1))
        return _infer(
            "filter_step", (), self, params, timeline, self._inference.checked_belief(belief, row.dtype)
        )

    @property
    @abstractmethod
    def _inference(self) -> SequenceInference: ...

    def _timeline(self, params: Any, x: Any, lengths: Any, covariates: Any) -> tuple[Any, Timeline, int, int]:
        """With the numbers of rows and of sequences."""
        x, lengths = end_to_end(x, lengths)
        params, matrix, covariates = checked_rows(
            self, params, x, alongside(covariates, lengths, "covariates")
        )
        lengths = checked_lengths(lengths, len(matrix))
        return (
            params,
            Timeline.of(matrix, covariates, lengths, self._inference.scan_costs(1)),
            len(matrix),
            len(lengths),
        )

    def _per_step(self, member: str, params: Any, x: Any, lengths: Any, covariates: Any) -> Any:
        params, timeline, rows, _ = self._timeline(params, x, lengths, covariates)
        return trimmed(_infer(member, (), self, params, timeline), rows)


def _infer(
    member: str, sizes: tuple[int, ...], model: Sequential, params: Any, timeline: Timeline, *others: Any
) -> Any:
    return _inferred(member, sizes, overflow.may_overflow(timeline), model, params, timeline, *others)


@compiled("member", "sizes", "may_overflow", is_brief=True)
def _inferred(
    member: str,
    sizes: tuple[int, ...],
    may_overflow: bool,
    model: Sequential,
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


def as_step(value: Any, argument: str) -> Any:
    """One step as a matrix of one row. A data frame keeps its names."""
    if value is None:
        return None
    if hasattr(value, "to_frame") and hasattr(value, "index"):
        # A pandas row has its names in its index.
        value = value.to_frame().T
    if column_names(value) and len(value) == 1:
        return value
    array = numeric_array(value, argument)
    if array.ndim > 2 or (array.ndim == 2 and len(array) != 1):
        raise ValueError(f"{argument} must be one step, not have shape {array.shape}; use filter for more.")
    return value if array.ndim == 2 else array.reshape(1, -1)


def tracks_of(rows: Rows) -> Tracks:
    assert rows.tracks is not None
    return rows.tracks


def first_step_unit(length: Array) -> Array:
    """The scale of the first state's coordinates. In one long sequence its steps would be huge."""
    return jnp.minimum(jnp.sqrt(length), _LONGEST_FIRST_UNIT)


def mean_length(rows: Data) -> Float[Array, ""]:
    """Of the sequences, by weight."""
    steps, sequences = rows.total(
        lambda part: (tracks_of(part).weights.sum(), tracks_of(part).first_weights.sum())
    )
    return steps / sequences


def for_new_data(model: Model, published: Any, statistics: Any, fixed: Fixed) -> Any:
    """The parameters with which a fit meets new data, given the statistics of what it has seen."""
    return (
        published if model._parameters.for_new_data is None else _widened(model, published, statistics, fixed)
    )


@compiled("fixed", is_brief=True)
def _widened(model: Any, published: Any, statistics: Any, fixed: Fixed) -> Any:
    return model._parameters.for_new_data(published, statistics, fixed)
