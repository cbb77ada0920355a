"""Stepwise expectation-maximization."""

from typing import Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.input.arrays import checked_count
from latentmix.data.input.parameters import checked_setting
from latentmix.methods.base import Method
from latentmix.methods.strides import largest_step, scaled_step
from latentmix.models.base.model import Model
from latentmix.numerics.batching import any_lane, is_free_of_nan, is_traced, select
from latentmix.numerics.pytree import static
from latentmix.problem.problem import Problem
from latentmix.problem.results import Report, RunningMean

# The assumed number of EM steps still to come, when their size is known but not their rate of decay.
_STEPS_TO_COME = 20
# What a start counts for in the average, where it is to fade slowly (the delay of Hoffman and others, 2013).
_BATCHES_IN_A_START = 24


class _Memory(NamedTuple):
    params: Any
    statistics: Any
    """A running average of the batches', about `params`."""
    n_batches: Float[Array, ""]


class _State(NamedTuple):
    memory: _Memory
    report: Report
    n_epochs: Int[Array, ""]
    """-1 until the start has been reported."""


class _Totals(NamedTuple):
    objective: Float[Array, ""]
    counts: Float[Array, "k"]
    rates: Float[Array, ""]


@final
class MinibatchEM(Method):
    """Stepwise EM (Cappé and Moulines, 2009): an M-step after every minibatch, from averaged statistics.

    Batch t enters the average at the rate (t + 1) ** -decay. The rate is held low enough that the average
    always stands on several rows for each parameter. A batch of all the rows gives plain EM.
    For `LDA`, t counts from 24, so that the start smooths the topics until many words have been seen.
    For a variational model this is stochastic variational inference, and for k-means, minibatch k-means.

    A step of the fit is one epoch, which is one pass. Its objective in `trace` is the sum over its batches,
    each at the parameters of its turn.

    Args:
        batch_size: the rows in a minibatch, or for a model of sequences, the sequences.
        decay: from 0.5 to 1. A higher one averages more and moves less.

    Example:
        >>> import jax, latentmix as lm
        >>> x = jax.random.normal(jax.random.key(1), (20_000, 2)).at[:5_000].add(8.0)
        >>> fit = lm.fit(jax.random.key(0), lm.KMeans(2), x, method=lm.MinibatchEM(256), restarts=1)
        >>> sorted(round(center) for center in fit.params.centers[:, 0].tolist())
        [0, 8]
    """

    batch_size: int = static()
    decay: Any = 0.6
    _copies: ClassVar[int] = 2

    def __post_init__(self) -> None:
        vars(self)["batch_size"] = checked_count(self.batch_size, "batch_size", 1, 2**31 - 1)
        vars(self)["decay"] = decay = checked_setting(self.decay, "decay")
        if not is_traced(decay) and not 0.5 <= decay <= 1:
            raise ValueError(f"decay must be from 0.5 to 1, not {decay:g}.")

    def _for(self, model: Model) -> Method:
        if not model._em:
            raise ValueError(
                f"{model} has no sufficient statistics for MinibatchEM to average; "
                "use lm.Gradient(optimizer, batch_size)."
            )
        return self

    @property
    def _batch_size(self) -> int:
        return self.batch_size

    @property
    def _passes(self) -> int:
        return 2

    def _init(self, problem: Problem, params: Any) -> _State:
        objective, statistics = problem.previewed(params)
        report = problem.unknown(params)._replace(objective=objective, counts=statistics.counts)
        memory = _Memory(params, statistics, jnp.zeros_like(objective))
        if (implied := problem.em.implied) is not None:
            memory = _Memory(params, implied(params, statistics), memory.n_batches + _BATCHES_IN_A_START)
        return _State(memory, report, jnp.int32(-1))

    def _step(self, problem: Problem, state: _State) -> tuple[_State, Report]:
        has_begun, kept = state.n_epochs >= 0, (state.memory, state.report)
        stepped = jax.lax.cond(any_lane(has_begun), lambda: self._epoch(problem, state), lambda: kept)
        memory, report = select(has_begun, stepped, kept)
        return _State(memory, report, state.n_epochs + 1), report

    def _epoch(self, problem: Problem, state: _State) -> tuple[_Memory, Report]:
        def take_in(carry: tuple[_Memory, _Totals], batch: Problem, share: Array) -> tuple[_Memory, _Totals]:
            (params, remembered, n_batches), totals = carry
            rate = (n_batches + 1) ** -jnp.asarray(self.decay, n_batches.dtype)
            rate = jnp.maximum(jnp.minimum(rate, share / problem.needed_share), share**2)
            mean = RunningMean(remembered, rate)
            objective, statistics, stepped = batch.blended_update(params, mean)
            memory = _Memory(
                stepped, problem.recentred(mean.blended(statistics), params, stepped), n_batches + 1
            )
            return memory, jax.tree.map(
                jnp.add, totals, _Totals(share * objective, share * statistics.counts, rate)
            )

        before, zero = state.report, jnp.zeros_like(state.report.objective)
        # The penalty of a large model can take longer than a batch.
        penalty = zero + problem.model._objective.penalty(state.memory.params)
        first = state.memory, _Totals(penalty, jnp.zeros_like(before.counts), zero)
        memory, totals = problem.over_batches(take_in, first, self.batch_size, state.n_epochs)
        memory = _rearranged(problem, memory, totals.counts)

        # The step is divided by the rates, so that a low rate is not mistaken for convergence.
        changes = problem.changes(before.params, memory.params)
        gain = _STEPS_TO_COME * 0.5 * ((scaled_step(changes) / totals.rates) ** 2).sum()
        if not problem.has_whole_epochs:
            # Each epoch draws other rows, so its mean step and its batches' sum are too noisy to stop by.
            gain, totals = zero, totals._replace(objective=problem.objective(memory.params))
        risen = problem.per_unit_weight(jnp.abs(totals.objective - before.objective), memory.params)
        objective = jnp.where(is_free_of_nan(memory.params), totals.objective, jnp.nan)
        return memory, Report(
            memory.params, objective, totals.counts, jnp.maximum(gain, risen), largest_step(changes)
        )


def _rearranged(problem: Problem, memory: _Memory, counts: Array) -> _Memory:
    """After a jump, what is remembered is of other components."""
    params = problem.rearranged(memory.params, counts)
    if params is memory.params:
        return memory
    differences = jax.tree.map(lambda new, old: (new != old).any(), params, memory.params)
    afresh = _Memory(params, problem.previewed(params)[1], memory.n_batches)
    return select(jnp.stack(jax.tree.leaves(differences)).any(), afresh, memory)
