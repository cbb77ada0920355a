"""What an HMM does with its steps, whether its parameters are points or distributions."""

from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from latentmix.data.input.cells import Violation
from latentmix.data.layout.rows import Data, Rows, tracks_of
from latentmix.families.base import Change, Cost, Fast, Separation
from latentmix.families.discrete.tallies import relative_change, ruled_out
from latentmix.families.regression.autoregression import Autoregression
from latentmix.models.base.abilities import (
    Assignment,
    Components,
    Diagnosis,
    Draw,
    Gradients,
    InputSpec,
    ParameterSpec,
    Starts,
    by_component,
    unchanged,
)
from latentmix.models.base.composite import Composite, among
from latentmix.models.base.objective import Terms, Totals
from latentmix.models.hmm.smoothing import first_counts, log_likelihood, scan_costs, smooth
from latentmix.models.hmm.starts import states_of_parts, sticky, stretches, without_states
from latentmix.models.hmm.trellis import Smoothed, Trellis, chain_counts
from latentmix.models.kmeans import lloyd
from latentmix.models.latent.softmax import Logits
from latentmix.models.latent.stationary import Stationary, improved_transitions, stationary
from latentmix.models.starts.assignments import Move
from latentmix.models.starts.partitions import N_KINDS, class_means
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import log, one_hot, safe_counts
from latentmix.parameters.fixed import Fixed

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
        transitions: (k, k) those of the next state, with a row for each current one; or with
            `transitions_on`, `SoftmaxParams`.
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
    moves: Any = None
    """What transitions that follow covariates need beside their counts."""

    def visited(self, may_start: Bool[Array, "k"]) -> Float[Array, "k"]:
        """The share of the steps in each state, among the states that a sequence may start in."""
        counts = jnp.where(may_start, self.counts, 0)
        return counts / safe_counts(counts.sum())


@final
class Chained(Composite):
    kind: ClassVar[Any] = HMMParams

    @property
    def inputs(self) -> InputSpec:
        spec, on = super().inputs, self.model.transitions_on
        if on is not None:
            of_family = spec.n_covariates
            spec = spec._replace(
                uses_covariates=True,
                n_covariates=lambda published: on._n_covariates or of_family(published) or None,
                covariates_at_gaps=True,
            )
        return spec._replace(
            lags=self.family._lags if isinstance(self.family, Autoregression) else 0,
            violations=self.violations,
            is_sequential=True,
            scan_costs=lambda lanes: scan_costs(self.k, lanes, self.model.parallel),
        )

    @property
    def parameters(self) -> ParameterSpec:
        return super().parameters._replace(
            for_new_data=None if self._is_stationary else self._widen_first_state
        )

    @property
    def components(self) -> Components:
        return super().components._replace(with_pairs=self._with_pairs)

    @property
    def takes_newton_steps(self) -> bool:
        return self._is_stationary or self.model.transitions_on is not None or self.family._takes_newton_steps

    @property
    def _is_stationary(self) -> bool:
        return isinstance(self.latents[0], Stationary)

    @property
    def starts(self) -> Starts:
        # Short stretches may miss the few transitions that put constrained states in order.
        return super().starts._replace(can_search_a_sample=self.model.allowed is None)

    @property
    def diagnosis(self) -> Diagnosis:
        return super().diagnosis._replace(noun="state")

    @property
    def gradients(self) -> Gradients:
        return Gradients(self._totals, self.apply_step, self._expected_gain, **self.for_optimizers)

    def publish(self, params: HMMParams) -> HMMParams:
        return super().publish(self._with_first_state(params))

    def log_chain(self, params: HMMParams, rows: Rows) -> tuple[Array, Float[Array, "k k *slots"]]:
        moves = self.latents[1]
        logs = (
            moves.logs_given(params.transitions, rows)
            if isinstance(moves, Logits)
            else moves.logs(params.transitions)
        )
        return self.latents[0].logs(self._with_first_state(params).initial), logs

    def mean_chain(self, params: HMMParams) -> tuple[Array, Array]:
        """Transitions that follow covariates are taken at typical ones."""
        return self.latents[0].probs(self._with_first_state(params).initial), self.latents[1].probs(
            params.transitions
        )

    def _with_first_state(self, params: HMMParams) -> HMMParams:
        return params._replace(initial=stationary(params.transitions)[0]) if self._is_stationary else params

    def _with_chain(
        self, params: HMMParams, initial: Array, transitions: Array, fixed: Fixed, sums: Any = None
    ) -> HMMParams:
        """The M-step of the chain, from its counts."""
        return params._replace(
            initial=self.latents[0].update(params.initial, initial, None, fixed.under("initial")),
            transitions=self.latents[1].update(
                params.transitions, transitions, sums, fixed.under("transitions")
            ),
        )

    def _widen_first_state(self, published: HMMParams, statistics: Counts, fixed: Fixed) -> HMMParams:
        """The estimate from one sequence is certain, and would force every new one to start there too."""
        if fixed.under("initial"):
            return published
        assert statistics.initial is not None
        wide = self.latents[0].widened(published.initial, statistics.initial.sum(), statistics.visited)
        return published._replace(initial=wide)

    def cost(self, n_columns: int) -> Cost:
        cost, k = super().cost(n_columns), self.k
        on = self.model.transitions_on
        pairs, size = (0, 1) if on is None else (k * k, 1 + (on.size or 1))
        operations = (
            cost.operations + 6 * k * k + _STEP_OPERATIONS * k + pairs * (_STEP_OPERATIONS + 2 * k * size**2)
        )
        return cost._replace(
            parameters=cost.parameters + k * k * size, operations=operations, held=_GRIDS * (k + pairs)
        )

    def violations(self, x: Any) -> list[Violation]:
        """No family sees a missing step."""
        is_observed = (x == x).any(0, keepdims=True)
        return [found._replace(cells=found.cells & is_observed) for found in self.family._violations(x)]

    def start(self, draw: Draw, sample: Rows, rows: Rows, base: HMMParams, fixed: Fixed) -> HMMParams:
        (key, number, parent, _), k, dtype = draw, self.k, sample.x.dtype
        may_start, allowed = (probs > 0 for probs in self.mean_chain(base))
        move = self.starter.move(draw, sample, fixed)
        is_fresh = parent is None or ~jnp.asarray(parent.is_known)
        is_ordered = rows.labels is None and (
            self.model.allowed is not None or {"initial", "transitions"} & fixed
        )
        if is_ordered:
            centres = class_means(self.starter.all_coordinates(sample), move.labels, k).centers
            members = one_hot(lloyd.labels_of(centres, self.starter.all_coordinates(rows)), k, dtype)
            members = jnp.where(rows.weights[None] > 0, members, 0)
            states = states_of_parts(tracks_of(rows), members, may_start, allowed, number % 2 == 1)
            move = Move.to_partition(states[move.labels], k)
        if rows.labels is None:
            # These take the place of the last kind of partition, the random one.
            by_time = stretches(key, number // N_KINDS, sample, self.n_used)
            is_by_time = (number % N_KINDS == N_KINDS - 1) & is_fresh
            move = move._replace(labels=jnp.where(is_by_time, by_time, move.labels))
        params = self.starter.from_move(draw, move, sample, base, fixed)
        transitions = sticky(number, allowed, dtype)
        if parent is not None and not is_ordered:
            inherited = without_states(self.mean_chain(parent.params)[1], move.dissolved, allowed)
            inherits = ~is_fresh & ((parent.move is not None) | (number // 2 % 2 == 0))
            transitions = jnp.where(inherits, inherited, transitions)
        each = sample.weights.sum() / jnp.asarray(self.n_used, dtype)
        return self._with_chain(
            params, jnp.full(k, each / self.model._mean_length), each * transitions, fixed
        )

    def from_partition(self, key: Array, base: HMMParams, rows: Data, fixed: Fixed) -> HMMParams:
        def count_chain(part: Rows) -> tuple[Array, Array]:
            members = one_hot(part.starting_labels, self.k, part.x.dtype)
            return chain_counts(tracks_of(part), jnp.where(part.weights[None] > 0, members, 0))

        unordered = rows.mapped(lambda part: part._replace(tracks=None))
        params = super().from_partition(key, base, unordered, fixed)
        initial, transitions = (
            counts + _BLUR * counts.mean(-1, keepdims=True) for counts in rows.total(count_chain)
        )
        return self._with_chain(params, initial, transitions, fixed)

    def start_step(self, params: HMMParams, statistics: Counts, fixed: Fixed) -> HMMParams:
        branch = fixed.under("emissions")
        return params._replace(
            emissions=self.family._start(params.emissions, statistics.emissions, branch, self.latents[0].used)
        )

    def _trellis(self, params: HMMParams, rows: Rows, fast: Fast = False, power: Any = 1) -> Trellis:
        logs = *self.log_chain(params, rows), self.log_likelihoods(params, rows, fast)
        initial, transitions, log_likelihoods = (power * part for part in logs)
        return Trellis.of(initial, transitions, log_likelihoods, tracks_of(rows))

    def e_step(self, params: HMMParams, rows: Rows, fast: Fast, power: Any) -> tuple[Array, Counts]:
        trellis = self._trellis(params, rows, fast, power)
        smoothed = smooth(trellis)
        emissions = self.family_statistics(params, rows, fast, unchanged, smoothed.marginals)
        initial = first_counts(trellis, smoothed.marginals)
        counts = Counts(emissions.counts, initial, smoothed.transitions, emissions)
        if trellis.varies:
            counts = self._with_pairs(params, rows, counts, smoothed.transitions)
        return log_likelihood(trellis, smoothed), counts

    def _with_pairs(
        self, params: HMMParams, rows: Rows, statistics: Counts, pairs: Float[Array, "k k slots"]
    ) -> Counts:
        """`pairs` carry the weights."""
        return statistics._replace(
            transitions=pairs.sum(2), moves=self.latents[1].sums(params.transitions, rows, pairs)
        )

    def collect(
        self, params: HMMParams, rows: Rows, assign: Assignment, per_row: Any, fast: bool = False
    ) -> Counts:
        emissions = self.family_statistics(params, rows, fast, assign, per_row)
        if rows.tracks is None:
            return Counts(emissions.counts, None, None, emissions)
        resp, tracks = assign(per_row), rows.tracks
        counts = Counts(emissions.counts, *chain_counts(tracks, resp), emissions)
        if self.model.transitions_on is None:
            return counts
        return self._with_pairs(
            params,
            rows,
            counts,
            tracks.before(resp)[:, None] * (resp * tracks.pair_weights[None])[None],
        )

    def recentred(self, statistics: Counts, old: HMMParams, new: HMMParams) -> Counts:
        return statistics._replace(
            emissions=self.family._recentred(statistics.emissions, old.emissions, new.emissions),
            moves=self.latents[1].recentred(statistics.moves, old.transitions, new.transitions),
        )

    def statistics_of(self, statistics: Counts, index: Any) -> Counts:
        of_chain = among(statistics._replace(emissions=None, moves=None), index)
        moves = self.latents[1].sums_of(statistics.moves, index)
        return of_chain._replace(emissions=by_component(statistics.emissions, index), moves=moves)

    def separations(self, published: HMMParams, statistics: Counts) -> list[Separation]:
        of_chain = self.latents[1].separations(
            published.transitions, statistics.moves, statistics.transitions
        )
        return [*of_chain, *self.family._separations(published.emissions, statistics.emissions)]

    def maximize(self, params: HMMParams, statistics: Any, fixed: Fixed) -> HMMParams:
        branch = fixed.under("emissions")
        emissions = self.family._update(params.emissions, statistics.emissions, branch, self.active(params))
        params, moves = params._replace(emissions=emissions), self.latents[1]
        if not self._is_stationary or fixed.under("transitions"):
            return self._with_chain(
                params, statistics.initial, statistics.transitions, fixed, statistics.moves
            )
        if fixed.under("initial"):
            raise ValueError(
                'with initial="stationary" the first state follows the transitions; fix those too.'
            )
        better = improved_transitions(
            params.transitions, moves.with_prior(statistics.transitions), statistics.initial
        )
        return params._replace(transitions=moves.in_proportion(params.transitions, better))

    def shares(self, params: HMMParams) -> Float[Array, "k"]:
        """About the share of the steps in each state: its probability, averaged over a sequence."""
        initial, transitions = self.mean_chain(params)

        def double(carried: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], None]:
            shares, power = carried
            is_within = 2**turn < self.model._mean_length.astype(jnp.int32)
            later = jnp.where(is_within, einsum("i,ij->j", shares, power), 0)
            return (shares + later, einsum("ij,jm->im", power, power)), None

        turns = jnp.arange(_MOST_DOUBLINGS, dtype=jnp.int32)
        (shares, _), _ = jax.lax.scan(double, (initial, transitions), turns)
        return shares / shares.sum()

    def latent_changes(self, old: HMMParams, new: HMMParams, shares: Array) -> list[Change]:
        before, after = self.mean_chain(old), self.mean_chain(new)
        changes = [
            relative_change(before[0], after[0], 1 / self.model._mean_length),
            relative_change(before[1], after[1], shares[:, None]),
        ]
        if self.model.transitions_on is None:
            return changes
        # A row's information about a standardised slope is about the probability of its move.
        of_slopes = (new.transitions - old.transitions)[:, :, 1:]
        return [*changes, Change(of_slopes, (shares[:, None] * after[1])[:, :, None])]

    def _totals(self, params: HMMParams, rows: Rows) -> Totals:
        trellis = self._trellis(params, rows)
        return _totals_of(trellis, smooth(trellis), rows)

    def _expected_gain(self, params: HMMParams, reference: HMMParams, rows: Rows) -> tuple[Array, Totals]:
        trellis, before = self._trellis(params, rows), self._trellis(reference, rows)
        smoothed, logs = smooth(before), ("initial", "transitions", "evidence", "offsets")
        gains = before._replace(**{name: getattr(trellis, name) - getattr(before, name) for name in logs})
        return _expectation(gains, smoothed.marginals, smoothed.transitions), _totals_of(
            before, smoothed, rows
        )

    def terms(self, params: HMMParams, rows: Rows, given: Array | None) -> Terms:
        trellis, tracks = self._trellis(params, rows), tracks_of(rows)
        smoothed = smooth(trellis)
        best = log_likelihood(trellis, smoothed)
        if given is None:
            expected = _expectation(trellis, smoothed.marginals, smoothed.transitions)
            return Terms(expected, best - expected, jnp.zeros_like(best))
        given = jnp.where(tracks.weights[None] > 0, given, 0)
        pairs = chain_counts(tracks, given)[1]
        if trellis.varies:
            pairs = tracks.before(given)[:, None] * (given * tracks.pair_weights[None])[None]
        expected = _expectation(trellis, given, pairs)
        entropy = -inner(given * log(given, at_zero=0), tracks.weights[None], (0, 1))
        return Terms(expected, entropy, best - expected - entropy)


def _totals_of(trellis: Trellis, smoothed: Smoothed, rows: Rows) -> Totals:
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
