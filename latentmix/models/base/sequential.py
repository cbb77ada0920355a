"""What every model of sequences offers its users."""

from abc import abstractmethod
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.frames.reading import column_names
from latentmix.data.frames.records import as_dict, as_records
from latentmix.data.input.arrays import checked_count, checked_key, numeric_array
from latentmix.data.input.groups import Groups, in_units, lengths_or_groups
from latentmix.data.input.parameters import parameter_array
from latentmix.data.input.sequences import alongside, checked_lengths, end_to_end
from latentmix.data.layout.lags import Lagged
from latentmix.data.layout.timeline import Layout, Timeline
from latentmix.data.layout.tracks import ScanCosts
from latentmix.models.base.input import checked_rows, with_given_cells
from latentmix.models.base.model import Model, checked_covariates
from latentmix.models.base.sequence_inference import Ahead, CheckedSteps, LaggedBelief, SequenceInference
from latentmix.numerics.batching import take, to_host, trimmed, without_compiling
from latentmix.numerics.compiling import compiled
from latentmix.parameters.fixed import Fixed

MOST_RESULTS = 2**30
_LONGEST_FIRST_UNIT = 32.0


class Sequential(Model):
    """`x` is one sequence, a list of them, several end to end with `lengths`, or rows with `groups`.

    Results for steps are in the order of the rows. A row of NaN is a missing step, through which time passes.
    A step whose log-density overflows has no results of its own, and is missing for the others.

    Sequences continue from a `belief`, the filtered state at the step before `x`. With `return_belief`, a
    method gives a pair: its result, and the belief at the end of `x`. For several sequences, a belief has
    a leading axis for them.
    """

    def log_prob(
        self,
        params: Any,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """The log-density of each sequence's observed cells, given any that came before."""
        lengths = lengths_or_groups(x, lengths, groups)
        steps = self._steps(params, x, lengths, covariates, belief)
        return steps.with_belief(trimmed(steps.infer("log_prob"), steps.n_sequences), return_belief)

    def filter(
        self,
        params: Any,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """The state at each step given that step and those before it, in the form of `posterior`."""
        lengths = lengths_or_groups(x, lengths, groups)
        steps = self._steps(params, x, lengths, covariates, belief)
        return steps.with_belief(steps.per_step("filter"), return_belief)

    def posterior(
        self, params: Any, x: Any, *, lengths: Any = None, groups: Any = None, covariates: Any = None
    ) -> Any:
        """The state at each step given its whole sequence: (rows, k), or `(mean, covariance)`."""
        lengths = lengths_or_groups(x, lengths, groups)
        return self._steps(params, x, lengths, covariates).per_step("posterior")

    def predict(
        self, params: Any, x: Any, *, lengths: Any = None, groups: Any = None, covariates: Any = None
    ) -> Array:
        """The most probable path: Viterbi's, with -1 where there is none, or the smoothed means."""
        lengths = lengths_or_groups(x, lengths, groups)
        return self._steps(params, x, lengths, covariates).per_step("predict")

    def impute(
        self,
        params: Any,
        x: Any,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        key: Array | None = None,
    ) -> Float[Array, "rows columns"]:
        """`x` with each missing cell at its posterior mean, or for a category its mode; with `key`, drawn."""
        lengths = lengths_or_groups(x, lengths, groups)
        if self._inputs.lags:
            raise ValueError(
                "an Autoregression conditions on the steps around a gap, so it cannot fill one; "
                "use forecast from the step before, or lm.LinearGaussianSSM."
            )
        x, lengths = end_to_end(x, lengths)
        steps = self._steps(params, x, lengths, covariates)
        filled = steps.per_step("impute") if key is None else steps.per_step("draw_missing", checked_key(key))
        return with_given_cells(self, x, filled)

    def sample_posterior(
        self,
        key: Array,
        params: Any,
        x: Any,
        n: int,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
    ) -> Float[Array, "n rows ..."]:
        """`n` paths of the state, drawn given the observations."""
        lengths = lengths_or_groups(x, lengths, groups)
        steps = self._steps(params, x, lengths, covariates)
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // steps.n_rows, 1))
        paths = steps.infer("sample_posterior", checked_key(key), sizes=(n,))
        return without_compiling(lambda padded: padded[:, steps.of_rows], paths)

    def forecast(
        self,
        params: Any,
        x: Any,
        steps: int,
        *,
        lengths: Any = None,
        groups: Any = None,
        covariates: Any = None,
        future_covariates: Any = None,
        belief: Any = None,
        return_belief: bool = False,
    ) -> Any:
        """The states and observations of the next `steps` steps of each sequence, as a `Forecast`.

        `future_covariates` has `steps` rows for each sequence, end to end.
        """
        lengths = lengths_or_groups(x, lengths, groups)
        given = self._steps(params, x, lengths, covariates, belief)
        size = given.n_sequences * (given.timeline.x.shape[1] ** 2 + self._inference.state_size)
        steps = checked_count(steps, "steps", 1, max(MOST_RESULTS // size, 1))
        ahead = self._ahead(given, future_covariates, steps)
        return given.with_belief(given.per_sequence("forecast", ahead, sizes=(steps,)), return_belief)

    def _ahead(self, given: CheckedSteps, covariates: Any, steps: int) -> Ahead:
        if covariates is None and (given.timeline.covariates is None or not self._inputs.covariates_at_gaps):
            return Ahead(None, given.recent)
        if given.timeline.covariates is None:
            raise ValueError(f"{self} was fitted without covariates; leave out future_covariates.")
        rows = given.n_sequences * steps
        if covariates is None or len(covariates) != rows:
            instead = "" if covariates is None else f", not {len(covariates):,}"
            raise ValueError(
                f"the forecast needs the covariates of the steps to come; pass {rows:,} row(s) of them as "
                f"future_covariates{instead}, with each sequence's together."
            )
        matrix = checked_covariates(self, covariates, rows, given.params)
        return Ahead(matrix.reshape(given.n_sequences, steps, -1), given.recent)

    def _brief_forecast(
        self, params: Any, x: Any, steps: int, covariates: Any, future_covariates: Any
    ) -> Any:
        given = self._steps(params, x, None, covariates)
        ahead = self._ahead(given, future_covariates, steps)
        return to_host(given.per_sequence("brief_forecast", ahead, sizes=(steps,)))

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
        if self._inputs.lags:
            if belief is None:
                raise ValueError(
                    "an Autoregression needs the steps before; begin with filter(x, return_belief=True)."
                )
            log_prob, belief = self.log_prob(
                params, row, covariates=covariates, belief=belief, return_belief=True
            )
            return belief, log_prob[0]
        timeline = Timeline.of(row, covariates, np.ones(1, np.int32), ScanCosts(1))
        belief = None if belief is None else self._inference.checked_belief(belief, (), row.dtype)
        return CheckedSteps(self, params, Layout(timeline), 1, 1, True).infer("filter_step", belief)

    @property
    @abstractmethod
    def _inference(self) -> SequenceInference: ...

    def _steps(self, params: Any, x: Any, lengths: Any, covariates: Any, belief: Any = None) -> CheckedSteps:
        x, lengths = end_to_end(x, lengths)
        covariates, is_single = alongside(covariates, lengths, "covariates"), lengths is None
        params, matrix, covariates = checked_rows(self, params, x, covariates)
        given, lengths = lengths, checked_lengths(lengths, len(matrix), may_be_empty=belief is not None)
        (matrix, covariates), n_rows, recent = in_units(given, (matrix, covariates)), len(matrix), None
        places = given.places if isinstance(given, Groups) and not given.is_in_order else None
        if order := self._inputs.lags:
            before = recent_steps(self, belief, None if is_single else len(lengths), matrix.shape[1])
            lagged = Lagged.of(matrix, covariates, lengths, order, before)
            places = lagged.places(n_rows)[slice(None) if places is None else places]
            matrix, covariates, lengths, _, recent, _ = lagged
        lay_out = partial(Timeline.of, matrix, covariates, lengths)
        if belief is not None:
            belief = belief_of_each(self, belief, None if is_single else len(lengths), matrix.dtype)
            lay_out = partial(Timeline.continuing, belief, matrix, covariates, lengths)
        must_not_cut = partial(self._inference.must_not_cut, params, len(matrix))
        layout = Layout.of(lay_out, self._inference.scan_costs(1), must_not_cut)
        return CheckedSteps(self, params, layout, n_rows, len(lengths), is_single, places, recent)


def belief_of_each(model: Any, belief: Any, n_sequences: int | None, dtype: Any) -> Any:
    """Checked, and with a leading axis even for one sequence that came without `lengths`."""
    checked = model._inference.checked_belief(belief, () if n_sequences is None else (n_sequences,), dtype)
    return take(checked, None) if n_sequences is None else checked


def recent_steps(model: Any, belief: Any, n_sequences: int | None, n_columns: int) -> Any:
    """(sequences, order, d) those that an autoregression's belief holds, or None without one."""
    if belief is None:
        return None
    if not isinstance(belief, LaggedBelief):
        raise TypeError(
            "an Autoregression's belief also holds its last steps; pass one that return_belief=True gave."
        )
    shape = *([] if n_sequences is None else [n_sequences]), model._inputs.lags, n_columns
    return parameter_array(to_host(belief.recent), shape, "belief").reshape(-1, *shape[-2:])


def as_step(value: Any, argument: str) -> Any:
    """One step as a matrix of one row. A data frame keeps its names."""
    if value is None:
        return None
    if hasattr(value, "to_frame") and hasattr(value, "index"):
        # A pandas row has its names in its index.
        value = as_dict(value)
    value = as_records(value, argument=argument)
    if column_names(value) and len(value) == 1:
        return value
    array = numeric_array(value, argument)
    if array.ndim > 2 or (array.ndim == 2 and len(array) != 1):
        raise ValueError(f"{argument} must be one step, not have shape {array.shape}; use filter for more.")
    return value if array.ndim == 2 else array.reshape(1, -1)


def checked_parallel(parallel: Any) -> bool | None:
    if parallel is not None and not isinstance(parallel, bool | np.bool_):
        raise TypeError(f"parallel must be None, True or False, not {parallel!r:.60}.")
    return parallel if parallel is None else bool(parallel)


def first_step_unit(length: Array) -> Array:
    """The scale of the first state's coordinates. In one long sequence its steps would be huge."""
    return jnp.minimum(jnp.sqrt(length), _LONGEST_FIRST_UNIT)


def for_new_data(model: Model, published: Any, statistics: Any, fixed: Fixed) -> Any:
    """The parameters with which a fit meets new data, given the statistics of what it has seen."""
    return (
        published if model._parameters.for_new_data is None else _widened(model, published, statistics, fixed)
    )


@compiled("fixed", is_brief=True)
def _widened(model: Any, published: Any, statistics: Any, fixed: Fixed) -> Any:
    return model._parameters.for_new_data(published, statistics, fixed)
