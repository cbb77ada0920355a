"""The switching state-space model, as the driver fits it."""

from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.columns import Columns
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows, mean_length, tracks_of
from latentmix.families.base import Change, Cost, Doubt, Fast
from latentmix.families.discrete.tallies import relative_change
from latentmix.models.base.abilities import (
    Assignment,
    Components,
    Density,
    Diagnosis,
    Draw,
    EMStep,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    rough_margin,
    unchanged,
)
from latentmix.models.base.composite import EMPTY_ROWS, among
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import described
from latentmix.models.base.probes import Probes
from latentmix.models.base.sequential import Sequential, checked_parallel
from latentmix.models.hmm.trellis import chain_counts
from latentmix.models.latent.chain import Initial, Transitions
from latentmix.models.state_space import health, learning, probes, starts
from latentmix.models.state_space.equations import Equation, Free, Sums, with_added_noise
from latentmix.models.state_space.model import MOST_STATE_DIM, cost, n_redundant
from latentmix.models.state_space.parameters import DEFINITE, SEMIDEFINITE, System
from latentmix.models.switching import bound
from latentmix.models.switching.gaps import MOST_SHARE_IN_LONG_GAPS, share_in_long_gaps
from latentmix.models.switching.parameters import SwitchingSSMParams, Working
from latentmix.models.switching.scoring import SwitchingInference
from latentmix.models.switching.starts import autoregressive_regimes
from latentmix.numerics.batching import any_lane, take
from latentmix.numerics.derivatives import safe_sqrt
from latentmix.numerics.linalg import epsilon, inner, tiny
from latentmix.numerics.probability import one_hot, safe_counts
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.fixed import Fixed

_MOST_REGIMES, _MOST_STARTS = 2**8, 8
# A start takes this many steps of EM with its regimes held, and smooths its counts of switches by this share.
_START_STEPS, _SMOOTHING_SHARE = 15, 0.01
_NOISE_EPSILONS = 4
_NO_LIKELIHOOD = "is undefined for a SwitchingSSM, whose objective is a bound; use log_prob of held-out data."


class Statistics(NamedTuple):
    counts: Float[Array, "k"]
    """Of the observed steps in each regime."""
    initial: Float[Array, "k"]
    transitions: Float[Array, "k k"]
    states: learning.Statistics
    memory: Float[Array, "k slots"] | None = None
    """The regimes' probabilities, from which the next iteration's mean field goes on."""


@final
class SwitchingSSM(Sequential):
    """A state whose linear dynamics switch among k regimes, which follow a Markov chain.

        s[t] ~ transitions[s[t - 1]]
        z[t] ~ N(transition_matrix[s[t]] @ z[t - 1] + transition_offset[s[t]], transition_covariance[s[t]])
        x[t] ~ N(emission_matrix @ z[t] + emission_offset, emission_covariance)

    It is fitted by structured variational EM (Ghahramani and Hinton, 2000), from the regimes of an
    autoregressive HMM. Its objective and `log_prob` are lower bounds, which with one regime are exact.
    `posterior`, `predict` and `filter` give the regimes, and `lm.smoothed_states` the states.

    Args:
        k: the number of regimes.
        state_dim: the number of entries in the state.
        parallel: as for `GaussianChain`.
    """

    k: int = static()
    state_dim: int = static()
    parallel: bool | None = static(default=None)
    _columns: Columns = resolved()
    _means: Float[Array, "d"] = resolved()
    _mean_length: Float[Array, ""] = resolved()

    def __post_init__(self) -> None:
        vars(self).update(
            k=checked_count(self.k, "k", 1, _MOST_REGIMES),
            state_dim=checked_count(self.state_dim, "state_dim", 1, MOST_STATE_DIM),
            parallel=checked_parallel(self.parallel),
        )

    @property
    def _n_components(self) -> int:
        return self.k

    @property
    def _chain(self) -> tuple[Initial, Transitions]:
        return Initial(self.k, self.k, None, self._mean_length), Transitions(self.k, self.k, None, None)

    @property
    def _inference(self) -> SwitchingInference:
        return SwitchingInference(self)

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec(is_sequential=True, scan_costs=self._inference.scan_costs)

    @property
    def _parameters(self) -> ParameterSpec:
        n = self.state_dim
        description = SwitchingSSMParams(
            initial=self._chain[0]._parameters,
            transitions=self._chain[1]._parameters,
            initial_mean=Parameter((n,)),
            initial_covariance=Parameter((n, n), SEMIDEFINITE),
            transition_matrix=Parameter(("k", n, n)),
            transition_offset=Parameter(("k", n)),
            transition_covariance=Parameter(("k", n, n), DEFINITE),
            emission_matrix=Parameter(("columns", n)),
            emission_offset=Parameter(("columns",)),
            emission_covariance=Parameter(("columns", "columns"), DEFINITE),
        )
        return ParameterSpec(
            description, lambda fixed: n_redundant(n, fixed, True), for_new_data=self._widened
        )

    @property
    def _objective(self) -> Objective:
        if self.k == 1:
            return Objective()
        # Mean field has a slightly different optimum for each placing of a doubtful switch.
        return Objective(margin=rough_margin, why_no_likelihood=_NO_LIKELIHOOD, pays_for_size=False)

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start, _MOST_STARTS, sample=unchanged)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, "regime", health.WORDS, self._doubts)

    @property
    def _density(self) -> Density:
        return Density(self._inference.sample)

    @property
    def _em(self) -> EMStep:
        return EMStep(
            self._maximize,
            self._changes,
            self._recentred,
            self._extrapolated,
            self._probes,
            # Once the noise has collapsed to its floor, rounding can undo a step's gain.
            may_overshoot=True,
            with_row_state=self._with_empty_memory,
            keeps_row_state=True,
        )

    @property
    def _components(self) -> Components:
        return Components(
            n_used=self.k,
            is_exchangeable=True,
            subset=lambda published, index, _: (
                self._replace(k=len(index)),
                self._reordered(published, index),
            ),
            statistics_of=_statistics_of,
            collect=self._collect,
            from_partition=self._from_partition,
            with_shares=lambda params, other: params._replace(initial=other.initial),
            reordered=self._reordered,
        )

    def _cost(self, n_columns: int) -> Cost:
        k, n = self.k, self.state_dim
        linear = cost(n, n_columns + k * n)
        parameters = linear.parameters + k * (k + 2 * n * n)
        operations = linear.operations + k * (40 * n**3 + 40 * k)
        return linear._replace(parameters=parameters, operations=operations, held=(2 + k // 2) * linear.held)

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(_columns=columns, _means=rows.means(), _mean_length=mean_length(rows))

    def _to_working(self, params: SwitchingSSMParams) -> Working:
        return Working.of(params)

    def _publish(self, params: Working) -> SwitchingSSMParams:
        return params.published()

    def _reordered(self, published: SwitchingSSMParams, order: Any) -> SwitchingSSMParams:
        return described(self, published).of_components(order)

    def _widened(
        self, published: SwitchingSSMParams, statistics: Statistics, fixed: Fixed
    ) -> SwitchingSSMParams:
        published = learning.with_wider_first_state(published, statistics.states, fixed)
        if "initial" in fixed:
            return published

        def visited(may_start: Array) -> Array:
            counts = jnp.where(may_start, statistics.counts, 0)
            return counts / safe_counts(counts.sum())

        return published._replace(
            initial=self._chain[0].widened(published.initial, statistics.initial.sum(), visited)
        )

    # Starts

    def _neutral(self, dtype: Any) -> Working:
        n, d, identity = self.state_dim, len(self._means), jnp.eye(self.state_dim, dtype=dtype)
        transition = _for_all(self.k, Equation.of(identity, None, None, identity))
        emission = Equation.of(jnp.zeros((d, n), dtype), None, self._means, jnp.diag(self._columns.spread))
        system = System.of(0 * identity[0], identity, transition, emission)
        return Working(self._chain[0].neutral(dtype), self._chain[1].neutral(dtype), system)

    def _without_regimes(self, key: Array, number: Array, rows: Rows, base: Working, fixed: Fixed) -> Working:
        """The linear model's start, in every regime."""
        floors = learning.noise_floors(self._columns)
        linear = starts.draw(key, number, rows, base.no_terms, base.in_regime(0), fixed, floors)
        system = linear._replace(transition=_for_all(self.k, linear.transition))
        return base._replace(system=starts.with_fixed_values(system, base.system, fixed))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Working, fixed: Fixed) -> Working:
        keys = jax.random.split(draw.key)
        params = self._without_regimes(keys[0], draw.number, rows, base, fixed)
        if self.k == 1:
            return params
        probs = autoregressive_regimes(keys[1], draw.number, rows, params.in_regime(0), self.k)
        return self._fitted_to(lambda params: self._collect(params, rows, unchanged, probs), params, fixed)

    def _from_partition(self, key: Array, base: Working, rows: Data, fixed: Fixed) -> Working:
        def collected(params: Working) -> Statistics:
            return rows.total(
                lambda part: self._collect(
                    params, part, unchanged, one_hot(part.starting_labels, self.k, part.x.dtype)
                )
            )

        return self._fitted_to(
            collected, self._without_regimes(key, jnp.int32(0), rows.outline, base, fixed), fixed
        )

    def _fitted_to(self, collected: Any, params: Working, fixed: Fixed) -> Working:
        def step(_: Array, params: Working) -> Working:
            found = collected(params)
            # EM is slow to leave a probability of zero.
            initial, transitions = (
                own + _SMOOTHING_SHARE * own.mean(-1, keepdims=True) for own in found[1:3]
            )
            return self._maximize(params, found._replace(initial=initial, transitions=transitions), fixed)

        return jax.lax.fori_loop(0, _START_STEPS, step, params)

    # Steps

    def _with_empty_memory(self, params: Working, rows: Rows) -> Working:
        return params._replace(memory=jnp.zeros((self.k, len(rows.weights)), rows.x.dtype))

    def _expect(self, params: Working, rows: Rows, fast: Fast) -> tuple[Array, Statistics]:
        memory, tracks = params.memory, tracks_of(rows)
        if self.k == 1:
            probs = jnp.ones_like(rows.weights[None])
        elif memory is None or memory.shape[1] != len(rows.weights):
            probs, memory = bound.converged_regimes(params, rows), None
        else:
            is_fresh = ~memory.any()
            guess = jax.lax.cond(any_lane(is_fresh), lambda: bound.first_guess(params, rows), lambda: memory)
            probs = jnp.where(is_fresh, guess, memory)
        states, _, (_, marginals, transitions), bounds = bound.sweep(params, probs, rows)
        found = _statistics(params, rows, states, marginals)
        found = found._replace(transitions=transitions, memory=None if memory is None else marginals)
        return inner(tracks.weights, bounds, 0), found

    def _collect(self, params: Working, rows: Rows, assign: Assignment, per_row: Any) -> Statistics:
        """A step that is given no regime, such as a missing one, moves by all of them alike."""
        given = assign(per_row)
        totals = given.sum(0, keepdims=True)
        probs = jnp.where(totals > 0, given / safe_counts(totals), 1 / self.k)
        return _statistics(params, rows, bound.states_given(params, probs, rows), given)

    def _maximize(self, params: Working, statistics: Statistics, fixed: Fixed) -> Working:
        free, floors = Free.of("transition", fixed), learning.noise_floors(self._columns)
        system = learning.maximize(params.system, statistics.states, fixed, floors, free)
        if free.covariance:
            # The bound needs each regime's noise to have an inverse.
            least = _NOISE_EPSILONS * epsilon(floors) * jnp.abs(system.states).sum(1) + tiny(floors) ** 0.25
            roots = jax.vmap(
                lambda root: with_added_noise(root, least + safe_sqrt(learning.definite_margin(root)))
            )(system.transition.root)
            system = system._replace(transition=system.transition._replace(root=roots))
        initial, transitions = self._chain
        return Working(
            initial.update(params.initial, statistics.initial, None, fixed.under("initial")),
            transitions.update(params.transitions, statistics.transitions, None, fixed.under("transitions")),
            system,
            statistics.memory,
        )

    def _recentred(self, statistics: Statistics, old: Working, new: Working) -> Statistics:
        return statistics._replace(states=learning.recentred(statistics.states, old.system, new.system))

    def _changes(self, old: Working, new: Working, sample: Rows) -> list[Change]:
        first_share, shares = 1 / self._mean_length, jnp.full_like(new.initial, 1 / self.k)
        return [
            relative_change(old.initial, new.initial, first_share),
            relative_change(old.transitions, new.transitions, shares[:, None]),
            *learning.changes(old.system, new.system, first_share, shares),
        ]

    def _extrapolated(self, params: Working, by: Working) -> Working:
        initial, transitions = (
            part._extrapolated(*own) for part, *own in zip(self._chain, params, by, strict=False)
        )
        return Working(initial, transitions, params.system.extrapolated(by.system), params.memory)

    def _probes(self, params: Working, fixed: Fixed) -> list[Probes]:
        def with_regimes(kind: Probes) -> Probes:
            def landing(before: Working, stepped: Working) -> Working:
                assert kind.landing is not None
                return before._replace(system=kind.landing(before.system, stepped.system))

            return kind._replace(
                leap=lambda number: params._replace(system=kind.leap(number)),
                landing=kind.landing and landing,
            )

        narrowest = jnp.log(jnp.abs(jnp.diagonal(params.system.transition.root, 0, 1, 2))).sum(1).argmin()
        of_states = probes.probes(
            params.system, params.in_regime(narrowest), fixed, Free.of("transition", fixed)
        )
        found = list(map(with_regimes, of_states))
        if params.memory is None or self.k == 1:
            return found
        # The filter may now place a switch where mean field could not move it.
        afresh = params._replace(memory=jnp.zeros_like(params.memory))
        return [Probes(jnp.ones(1, bool), lambda _: afresh, repeats=False), *found]

    def _diagnose(self, params: Working, counts: Array, row_weight: Array) -> Diagnostics:
        usual = params.in_regime(counts.argmax())
        whole = health.diagnose(usual, self._columns, counts.sum(keepdims=True), row_weight, True)
        found, no = whole._of_components(jnp.zeros(self.k, jnp.int32)), jnp.zeros(self.k, bool)
        # A regime with no more steps than coefficients can follow its states exactly.
        empty, is_small = counts < EMPTY_ROWS * row_weight, counts < (2 * self.state_dim + 2) * row_weight
        return found._replace(
            effective_counts=counts,
            empty=empty,
            small=is_small & ~empty,
            collapsed=no,
        )

    def _doubts(self, data: Inspection, published: SwitchingSSMParams, fixed: Fixed) -> list[Doubt]:
        if self.k == 1 or "transitions" in fixed:
            return []
        share = share_in_long_gaps(data, published.transitions)
        return [
            Doubt(
                np.array([share > MOST_SHARE_IN_LONG_GAPS]),
                f"{share:.0%} of the steps lie in long gaps, where the bound counts too few switches, "
                "so the regimes seem to last longer than they do",
                "Leave the long gaps out, and pass the stretches between them as separate sequences",
            )
        ]


def _statistics(params: Working, rows: Rows, states: bound.States, probs: Array) -> Statistics:
    (smoothed, pushes), tracks, system = states, tracks_of(rows), params.system
    typical = inner(smoothed.state.mean, (rows.weights / safe_counts(rows.weights.sum()))[None], 1)
    drift = learning.drift_to(typical, system, rows)
    emissions = learning.emission_sums(smoothed, rows.weights, system.centre + drift)
    move_weights = jnp.where(bound.counted_moves(params, rows), tracks.weights, 0)
    of_states = learning.Statistics(
        emissions.weight[None],
        Sums.of(tracks.first_weights, smoothed.push),
        jax.vmap(lambda own, push: Sums.of(own * move_weights, push, smoothed.before))(probs, pushes),
        learning.with_unseen_noise(emissions, system.emission, rows),
        drift,
    )
    return Statistics(inner(probs, rows.weights[None], 1), *chain_counts(tracks, probs), of_states)


def _statistics_of(statistics: Statistics, index: Any) -> Statistics:
    states = statistics.states._replace(transitions=take(statistics.states.transitions, index))
    counts, initial, transitions = among(statistics[:3], index)
    return Statistics(counts, initial, transitions, states)


def _for_all(k: int, transition: Equation) -> Equation:
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * k), transition)
