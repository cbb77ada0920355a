"""What every model of sequences offers its users."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.frames.reading import column_names
from latentmix.data.input.arrays import checked_count, checked_key, numeric_array
from latentmix.data.input.fixed import Fixed
from latentmix.data.input.sequences import alongside, checked_lengths, end_to_end
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.timeline import Timeline
from latentmix.data.layout.tracks import ScanCosts, Tracks
from latentmix.models.base import overflow
from latentmix.models.base.model import Model
from latentmix.numerics.batching import take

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


class Sequential(Model):
    """`x` is one sequence, a list of them, or several end to end with their `lengths`.

    Results for steps are always end to end. A row of NaN is a missing step, through which time passes.
    A step whose log-density overflows has no results of its own, and is missing for the others.
    """

    _is_sequential: ClassVar[bool] = True
    _noun: ClassVar[str] = "state"

    def log_prob(
        self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "sequences"]:
        """The log-density of each sequence's observed cells."""
        params, timeline, _, n = self._timeline(params, x, lengths, covariates)
        return trimmed(_infer("_log_prob", (), self, params, timeline), n)

    def filter(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """The state at each step given that step and those before it, in the form of `posterior`."""
        return self._per_step("_filter", params, x, lengths, covariates)

    def posterior(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Any:
        """The state at each step given its whole sequence: (rows, k), or `(mean, covariance)`."""
        return self._per_step("_posterior", params, x, lengths, covariates)

    def predict(self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None) -> Array:
        """The most probable path: Viterbi's, with -1 where there is none, or the smoothed means."""
        return self._per_step("_predict", params, x, lengths, covariates)

    def impute(
        self, params: Any, x: Any, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its posterior mode."""
        x, lengths = end_to_end(x, lengths)
        return self._with_given_cells(x, self._per_step("_impute", params, x, lengths, covariates))

    def sample_posterior(
        self, key: Array, params: Any, x: Any, n: int, *, lengths: Any = None, covariates: Any = None
    ) -> Float[Array, "n rows ..."]:
        """`n` paths of the state, drawn given the observations."""
        params, timeline, rows, _ = self._timeline(params, x, lengths, covariates)
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // rows, 1))
        return _infer("_sample_posterior", (n,), self, params, timeline, checked_key(key))[:, :rows]

    def forecast(
        self, params: Any, x: Any, steps: int, *, lengths: Any = None, covariates: Any = None
    ) -> Forecast:
        """The states and observations of the next `steps` steps of each sequence."""
        x, lengths = end_to_end(x, lengths)
        params, timeline, _, n = self._timeline(params, x, lengths, covariates)
        size = n * (timeline.x.shape[1] ** 2 + self._state_size)
        steps = checked_count(steps, "steps", 1, max(MOST_RESULTS // size, 1))
        forecast = _infer("_forecast", (steps,), self, params, timeline)
        return take(forecast, 0) if lengths is None else trimmed(forecast, n)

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
        params, row, covariates = self._checked_rows(
            params, as_step(x, "x"), as_step(covariates, "covariates")
        )
        timeline = Timeline.of(row, covariates, np.ones(1, np.int32), ScanCosts(1))
        return _infer("_filter_step", (), self, params, timeline, self._checked_belief(belief, row.dtype))

    def _end_to_end(self, x: Any, lengths: Any) -> tuple[Any, Any]:
        return end_to_end(x, lengths)

    def _timeline(self, params: Any, x: Any, lengths: Any, covariates: Any) -> tuple[Any, Timeline, int, int]:
        """With the numbers of rows and of sequences."""
        x, lengths = end_to_end(x, lengths)
        params, matrix, covariates = self._checked_rows(
            params, x, alongside(covariates, lengths, "covariates")
        )
        lengths = checked_lengths(lengths, len(matrix))
        return (
            params,
            Timeline.of(matrix, covariates, lengths, self._scan_costs(1)),
            len(matrix),
            len(lengths),
        )

    def _per_step(self, member: str, params: Any, x: Any, lengths: Any, covariates: Any) -> Any:
        params, timeline, rows, _ = self._timeline(params, x, lengths, covariates)
        return trimmed(_infer(member, (), self, params, timeline), rows)

    def _for_new_data(self, published: Any, statistics: Any, fixed: Fixed) -> Any:
        return _widened(self, published, statistics, fixed)

    def _expect_new(self, published: Any, statistics: Any, fixed: Fixed, rows: Rows) -> tuple[Array, Any]:
        wide = self._for_new_data(published, statistics, fixed)
        objective, found = super()._expect_new(wide, statistics, fixed, rows)
        return objective, self._recentred(found, self._to_working(wide), self._to_working(published))

    @abstractmethod
    def _widen_first_state(self, published: Any, statistics: Any, fixed: Fixed) -> Any:
        """Mix the fitted first state with one more sequence's worth of the states that were visited.

        The estimate from one sequence is certain, and would force every new one to start where that did.
        """

    @property
    @abstractmethod
    def _state_size(self) -> int:
        """How many numbers describe the state at one step."""

    @abstractmethod
    def _scan_costs(self, lanes: int) -> ScanCosts: ...

    @abstractmethod
    def _checked_belief(self, belief: Any, dtype: Any) -> Any: ...

    @abstractmethod
    def _is_too_far(self, params: Any, rows: Rows) -> Bool[Array, "slots"]:
        """The steps whose log-density is under `overflow.least_log_density`, whatever the state."""

    @abstractmethod
    def _log_prob(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def _filter(self, params: Any, timeline: Timeline) -> Any: ...

    @abstractmethod
    def _posterior(self, params: Any, timeline: Timeline) -> Any: ...

    @abstractmethod
    def _predict(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def _impute(self, params: Any, timeline: Timeline) -> Array: ...

    @abstractmethod
    def _sample_posterior(self, params: Any, timeline: Timeline, key: Array, n: int) -> Array: ...

    @abstractmethod
    def _forecast(self, params: Any, timeline: Timeline, steps: int) -> Forecast: ...

    @abstractmethod
    def _filter_step(self, params: Any, timeline: Timeline, belief: Any) -> tuple[Any, Array]: ...


def _infer(
    member: str, sizes: tuple[int, ...], model: Sequential, params: Any, timeline: Timeline, *others: Any
) -> Any:
    return _inferred(member, sizes, overflow.may_overflow(timeline), model, params, timeline, *others)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _inferred(
    member: str,
    sizes: tuple[int, ...],
    may_overflow: bool,
    model: Sequential,
    params: Any,
    timeline: Timeline,
    *others: Any,
) -> Any:
    infer, working = getattr(model, member), model._to_working(params)
    if not may_overflow:
        return infer(working, timeline, *others, *sizes)
    frozen_model, frozen, steps = jax.lax.stop_gradient((model, working, timeline))
    is_lost = overflow.overflowing(steps, lambda: frozen_model._is_too_far(frozen, steps.rows))
    result = infer(working, overflow.without_steps(timeline, is_lost), *others, *sizes)
    return overflow.marked(member, result, timeline, is_lost)


@partial(jax.jit, static_argnums=3)
def _widened(model: Sequential, published: Any, statistics: Any, fixed: Fixed) -> Any:
    return model._widen_first_state(published, statistics, fixed)


def trimmed(results: Any, n: int) -> Any:
    return jax.tree.map(lambda leaf: leaf if len(leaf) == n else leaf[:n], results)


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
