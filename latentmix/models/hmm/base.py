"""What an HMM does with its steps, whether its parameters are points or distributions."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.input.cells import Violation
from latentmix.data.input.fixed import Fixed
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Change, Cost, Fast
from latentmix.families.discrete.tallies import relative_change, ruled_out
from latentmix.families.passes import log_densities
from latentmix.models.base.emitting import Emitting, among, within_labels
from latentmix.models.base.model import Assignment, Draw
from latentmix.models.base.objective import Terms, Totals
from latentmix.models.base.sequential import tracks_of
from latentmix.models.hmm import starts
from latentmix.models.hmm.smoothing import first_counts, log_likelihood, smooth
from latentmix.models.hmm.trellis import Smoothed, Trellis, chain_counts
from latentmix.models.kmeans import lloyd
from latentmix.models.starts.partitions import N_KINDS, class_means
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import log, one_hot, safe_counts

_STEP_OPERATIONS = 100
# How many arrays of states by steps an E-step holds.
_GRIDS = 4
_MOST_DOUBLINGS = 20
# The share of a start's transitions that ignores the partition, as EM is slow to leave a zero.
_BLUR = 0.01


class HMMParams(NamedTuple):
    """Parameters of a hidden Markov model.

    Attributes:
        initial: (k,) the probabilities of a sequence's first state.
        transitions: (k, k) those of the next state, with a row for each current one.
        emissions: the family's parameters, such as `GaussianParams`, for all k states.

    Under `Variational` all three are distributions: see there.
    """

    initial: Any
    transitions: Any
    emissions: Any


class Counts(NamedTuple):
    counts: Float[Array, "k"]
    """Of the observed steps in each state."""
    initial: Float[Array, "k"] | None
    transitions: Float[Array, "k k"] | None
    emissions: Any

    def visited(self, may_start: Bool[Array, "k"]) -> Float[Array, "k"]:
        """The share of the steps in each state, among the states that a sequence may start in."""
        counts = jnp.where(may_start, self.counts, 0)
        return counts / safe_counts(counts.sum())


class Chained(Emitting):
    _branch: ClassVar[str] = "emissions"

    @property
    @abstractmethod
    def _plain(self) -> Any:
        """The `HMM` that holds the settings."""

    @property
    def _can_search_a_sample(self) -> bool:
        """Short stretches may miss the few transitions that put constrained states in order."""
        return self._plain.allowed is None

    @property
    def _with_prior(self) -> Array:
        """The states whose M-step takes the family's prior."""
        return self._all

    @abstractmethod
    def _log_chain(self, params: HMMParams) -> tuple[Array, Array]:
        """What the E-step takes for the logarithms of the initial and the transition probabilities."""

    @abstractmethod
    def _mean_chain(self, params: HMMParams) -> tuple[Array, Array]: ...

    @abstractmethod
    def _with_chain(self, params: HMMParams, initial: Array, transitions: Array, fixed: Fixed) -> HMMParams:
        """The M-step of the chain, from its counts."""

    def _cost(self, n_columns: int) -> Cost:
        cost, k = super()._cost(n_columns), self._n_components
        operations = cost.operations + 6 * k * k + _STEP_OPERATIONS * k
        return cost._replace(parameters=cost.parameters + k * k, operations=operations, held=_GRIDS * k)

    def _violations(self, x: Any) -> list[Violation]:
        """No family sees a missing step."""
        is_observed = (x == x).any(0, keepdims=True)
        return [found._replace(cells=found.cells & is_observed) for found in super()._violations(x)]

    def _log_weights(self, params: HMMParams) -> Array:
        return log(self._shares(params))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: HMMParams, fixed: Fixed) -> HMMParams:
        (key, number, parent), k, dtype = draw, self._n_components, sample.x.dtype
        may_start, allowed = (probs > 0 for probs in self._mean_chain(base))
        labels = self._partition(draw, sample, fixed)
        if rows.labels is None and (self._plain.allowed is not None or {"initial", "transitions"} & fixed):
            centres = class_means(self._start_coordinates(sample), labels, k).centers
            members = one_hot(lloyd.labels_of(centres, self._start_coordinates(rows)), k, dtype)
            members = jnp.where(rows.weights[None] > 0, members, 0)
            states = starts.states_of_parts(tracks_of(rows), members, may_start, allowed, number % 2 == 1)
            labels = states[labels]
        if rows.labels is None:
            # These take the place of the last kind of partition, the random one.
            stretches = starts.stretches(key, number // N_KINDS, sample, self._n_used)
            is_by_time = (number % N_KINDS == N_KINDS - 1) & (parent is None or ~parent.is_known)
            labels = jnp.where(is_by_time, stretches, labels)
        params = super()._from_partition(key, base, sample._replace(tracks=None, partition=labels), fixed)
        each = sample.weights.sum() / k
        initial = jnp.full(k, each / self._plain._mean_length)
        return self._with_chain(params, initial, each * starts.sticky(number, allowed, dtype), fixed)

    def _from_partition(
        self, key: Array, base: HMMParams, rows: Data, fixed: Fixed, settle: bool = False
    ) -> HMMParams:
        def count_chain(part: Rows) -> tuple[Array, Array]:
            members = one_hot(part.starting_labels, self._n_components, part.x.dtype)
            return chain_counts(tracks_of(part), jnp.where(part.weights[None] > 0, members, 0))

        unordered = rows.mapped(lambda part: part._replace(tracks=None))
        params = super()._from_partition(key, base, unordered, fixed, settle)
        initial, transitions = (
            counts + _BLUR * counts.mean(-1, keepdims=True) for counts in rows.total(count_chain)
        )
        return self._with_chain(params, initial, transitions, fixed)

    def _start_step(self, params: HMMParams, statistics: Counts, fixed: Fixed) -> HMMParams:
        branch = fixed.under("emissions")
        return params._replace(
            emissions=self._emission._start(params.emissions, statistics.emissions, branch, self._all)
        )

    def _log_likelihoods(self, params: HMMParams, rows: Rows, fast: Fast) -> Float[Array, "k slots"]:
        of_states, floats_per_row = log_densities(partial(self._emission._kernel, params.emissions, fast))

        @partial(jax.checkpoint, prevent_cse=False)
        def on_block(block: Rows) -> Array:
            return within_labels(jnp.where(block.weights[None] > 0, of_states(block), 0), block)

        return map_blocks(on_block, rows._replace(tracks=None), floats_per_row * rows.lanes, axis=-1)

    def _trellis(self, params: HMMParams, rows: Rows, fast: Fast = False) -> Trellis:
        return Trellis.of(
            *self._log_chain(params), self._log_likelihoods(params, rows, fast), tracks_of(rows)
        )

    def _expect(self, params: HMMParams, rows: Rows, fast: Fast) -> tuple[Array, Counts]:
        return self._expect_on(self._trellis(params, rows, fast), params, rows, fast)

    def _expect_tempered(self, params: HMMParams, rows: Rows, temperature: Array) -> tuple[Array, Counts]:
        logs = *self._log_chain(params), self._log_likelihoods(params, rows, False)
        initial, transitions, log_likelihoods = (part / temperature for part in logs)
        trellis = Trellis.of(initial, transitions, log_likelihoods, tracks_of(rows))
        objective, counts = self._expect_on(trellis, params, rows, False)
        return temperature * objective, counts

    def _expect_on(self, trellis: Trellis, params: HMMParams, rows: Rows, fast: Fast) -> tuple[Array, Counts]:
        smoothed = smooth(trellis)
        emissions = self._family_statistics(params, rows, fast, lambda resp: resp, smoothed.marginals)
        counts = Counts(
            emissions.counts, first_counts(trellis, smoothed.marginals), smoothed.transitions, emissions
        )
        return log_likelihood(trellis, smoothed), counts

    def _collect(self, params: HMMParams, rows: Rows, assign: Assignment, per_row: Array) -> Counts:
        emissions = super()._collect(params, rows, assign, per_row)
        if rows.tracks is None:
            return Counts(emissions.counts, None, None, emissions)
        return Counts(emissions.counts, *chain_counts(rows.tracks, assign(per_row)), emissions)

    def _recentred(self, statistics: Counts, old: HMMParams, new: HMMParams) -> Counts:
        return statistics._replace(emissions=super()._recentred(statistics.emissions, old, new))

    def _statistics_of(self, statistics: Counts, index: Any) -> Counts:
        of_chain = among(statistics._replace(emissions=None), index)
        return of_chain._replace(emissions=super()._statistics_of(statistics.emissions, index))

    def _maximize(self, params: HMMParams, statistics: Any, fixed: Fixed) -> HMMParams:
        branch = fixed.under("emissions")
        emissions = self._emission._update(params.emissions, statistics.emissions, branch, self._with_prior)
        return self._with_chain(
            params._replace(emissions=emissions), statistics.initial, statistics.transitions, fixed
        )

    def _shares(self, params: HMMParams) -> Float[Array, "k"]:
        """About the share of the steps in each state: its probability, averaged over a sequence."""
        initial, transitions = self._mean_chain(params)

        def double(carried: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], None]:
            shares, power = carried
            is_within = 2**turn < self._plain._mean_length.astype(jnp.int32)
            later = jnp.where(is_within, einsum("i,ij->j", shares, power), 0)
            return (shares + later, einsum("ij,jm->im", power, power)), None

        turns = jnp.arange(_MOST_DOUBLINGS, dtype=jnp.int32)
        (shares, _), _ = jax.lax.scan(double, (initial, transitions), turns)
        return shares / shares.sum()

    def _changes(self, old: HMMParams, new: HMMParams) -> list[Change]:
        before, after, shares = self._mean_chain(old), self._mean_chain(new), self._shares(new)
        return [
            relative_change(before[0], after[0], 1 / self._plain._mean_length),
            relative_change(before[1], after[1], shares[:, None]),
            *self._emission._changes(old.emissions, new.emissions, shares),
        ]

    def _objective(self, params: HMMParams, rows: Rows) -> Totals:
        trellis = self._trellis(params, rows)
        return _totals(trellis, smooth(trellis), rows)

    def _expected_gain(self, params: HMMParams, reference: HMMParams, rows: Rows) -> tuple[Array, Totals]:
        trellis, before = self._trellis(params, rows), self._trellis(reference, rows)
        smoothed, logs = smooth(before), ("initial", "transitions", "evidence", "offsets")
        gains = before._replace(**{name: getattr(trellis, name) - getattr(before, name) for name in logs})
        return _expectation(gains, smoothed.marginals, smoothed.transitions), _totals(before, smoothed, rows)

    def _terms(self, params: HMMParams, rows: Rows, given: Array | None) -> Terms:
        trellis, tracks = self._trellis(params, rows), tracks_of(rows)
        smoothed = smooth(trellis)
        best = log_likelihood(trellis, smoothed)
        if given is None:
            expected = _expectation(trellis, smoothed.marginals, smoothed.transitions)
            return Terms(expected, best - expected, jnp.zeros_like(best))
        given = jnp.where(tracks.weights[None] > 0, given, 0)
        expected = _expectation(trellis, given, chain_counts(tracks, given)[1])
        entropy = -inner(given * log(given, at_zero=0), tracks.weights[None], (0, 1))
        return Terms(expected, entropy, best - expected - entropy)


def _totals(trellis: Trellis, smoothed: Smoothed, rows: Rows) -> Totals:
    return Totals(log_likelihood(trellis, smoothed), inner(smoothed.marginals, rows.weights[None], 1))


def _expectation(trellis: Trellis, marginals: Array, transitions: Array) -> Array:
    """Of the log joint density, given the marginals and the counts of transitions."""

    def weighed(counts: Array, logs: Array) -> Array:
        return jnp.where(counts > 0, counts, 0) * ruled_out(jnp.where(counts > 0, logs, 0))

    of_steps = weighed(marginals, trellis.evidence).sum(0) + trellis.offsets
    return (
        weighed(first_counts(trellis, marginals), trellis.initial).sum()
        + weighed(transitions, trellis.transitions).sum()
        + inner(trellis.tracks.weights, of_steps, 0)
    )
