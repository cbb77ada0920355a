"""Inference on bare arrays of log-likelihoods."""

from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.input.arrays import cast, checked_count, checked_key, numeric_array, working_dtype
from latentmix.data.input.groups import Groups, in_units, lengths_or_groups
from latentmix.data.input.parameters import check_probabilities, parameter_array
from latentmix.data.input.sequences import checked_lengths, end_to_end
from latentmix.data.layout.timeline import Timeline
from latentmix.models.base.sequential import MOST_RESULTS, checked_parallel
from latentmix.models.hmm import inference
from latentmix.models.hmm.smoothing import scan_costs
from latentmix.models.hmm.trellis import Trellis
from latentmix.models.latent.chain import check_transitions
from latentmix.numerics.batching import is_traced, suits_numpy, trimmed, without_compiling
from latentmix.numerics.compiling import compiled
from latentmix.numerics.probability import log
from latentmix.numerics.pytree import Record, static


@final
class MarkovChain(Record):
    """The chain of an HMM alone, for evidence from anywhere, such as a neural network.

    Each method takes `log_likelihoods`, (rows, k): the log-density of each step under each state, with
    -inf where a state is ruled out and zeros at a missing step. They are one sequence, a list of them,
    or several end to end with `lengths`. All work under `jit` and `vmap`, and `log_prob`, `filter` and
    `posterior` can be differentiated in the log-likelihoods and in the chain.

    Args:
        initial: (k,) the probabilities of the first state.
        transitions: (k, k) those of the next state, with a row for each current one. Or (rows, k, k),
            where `transitions[t]` leads into step t. That of a sequence's first step is not used.
        parallel: as for `HMM`.

    Example:
        >>> import latentmix as lm
        >>> chain = lm.MarkovChain([1.0, 0.0], [[0.5, 0.5], [0.0, 1.0]])
        >>> chain.predict([[-9.0, 0.0], [0.0, -1.0], [-5.0, 0.0]]).tolist()
        [0, 0, 1]
    """

    initial: Any
    transitions: Any
    parallel: bool | None = static(default=None)

    def __post_init__(self) -> None:
        vars(self)["initial"] = parameter_array(self.initial, ("k",), "initial").copy()
        transitions = numeric_array(self.transitions, "transitions")
        steps = transitions.shape[:1] if transitions.ndim == 3 else ()
        transitions = parameter_array(transitions, steps + 2 * self.initial.shape, "transitions")
        # JAX reads its arguments after a call has returned, when the caller may have changed them.
        vars(self)["transitions"] = transitions.copy()
        vars(self)["parallel"] = checked_parallel(self.parallel)
        check_probabilities(self.initial, "initial")
        if not steps:
            check_transitions(self.transitions, "transitions")

    def log_prob(
        self, log_likelihoods: Any, *, lengths: Any = None, groups: Any = None
    ) -> Float[Array, "sequences"]:
        """The log-density of each sequence. Its gradient in the log-likelihoods is the posterior."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        timeline, _, n = self._timeline(log_likelihoods, lengths)
        return trimmed(_infer(inference.log_prob, (), self._without_steps, timeline), n)

    def filter(
        self, log_likelihoods: Any, *, lengths: Any = None, groups: Any = None
    ) -> Float[Array, "rows k"]:
        """The state's probabilities at each step, given that step and those before it."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        return self._per_step(inference.filtered, log_likelihoods, lengths)

    def posterior(
        self, log_likelihoods: Any, *, lengths: Any = None, groups: Any = None
    ) -> Float[Array, "rows k"]:
        """The state's probabilities at each step, given its whole sequence."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        return self._per_step(inference.posterior, log_likelihoods, lengths)

    def pair_posterior(
        self, log_likelihoods: Any, *, lengths: Any = None, groups: Any = None
    ) -> Float[Array, "rows k k"]:
        """At [t, i, j], the probability of state i before step t and j at it. A first step has zeros."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        return self._per_step(inference.pair_posterior, log_likelihoods, lengths)

    def predict(self, log_likelihoods: Any, *, lengths: Any = None, groups: Any = None) -> Int[Array, "rows"]:
        """The most probable path (Viterbi, 1967), or -1 throughout an impossible sequence."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        return self._per_step(inference.predict, log_likelihoods, lengths)

    def sample_posterior(
        self, key: Array, log_likelihoods: Any, n: int, *, lengths: Any = None, groups: Any = None
    ) -> Int[Array, "n rows"]:
        """`n` paths, drawn given the evidence."""
        lengths = lengths_or_groups(log_likelihoods, lengths, groups)
        timeline, rows, _ = self._timeline(log_likelihoods, lengths)
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // rows, 1))
        paths = _infer(inference.sample_posterior, (n,), self._without_steps, timeline, checked_key(key))
        return without_compiling(lambda padded: padded[:, _places(lengths, rows)], paths)

    def _per_step(self, function: Callable[..., Array], log_likelihoods: Any, lengths: Any) -> Array:
        timeline, rows, _ = self._timeline(log_likelihoods, lengths)
        results = _infer(function, (), self._without_steps, timeline)
        return without_compiling(lambda padded: padded[_places(lengths, rows)], results)

    def _timeline(self, log_likelihoods: Any, lengths: Any) -> tuple[Timeline, int, int]:
        k, (joined, lengths) = len(self.initial), end_to_end(log_likelihoods, lengths, "log_likelihoods")
        matrix = parameter_array(joined, ("rows", k), "log_likelihoods")
        matrix = np.asarray(matrix) if suits_numpy(matrix) else matrix
        given, lengths = lengths, checked_lengths(lengths, len(matrix), "log_likelihoods")
        matrix, moves = cast(matrix, working_dtype(matrix)), None
        if self.transitions.ndim == 3:
            moves = _checked_moves(self.transitions, len(matrix), given, lengths)
            moves = cast(moves, matrix.dtype).reshape(len(matrix), k * k)
        timeline = Timeline.of(*in_units(given, (matrix, moves)), lengths, scan_costs(k, 1, self.parallel))  # type: ignore[call-arg]
        return timeline._replace(gaps=0), len(matrix), len(lengths)

    @property
    def _without_steps(self) -> "MarkovChain":
        """A timeline carries the matrices of the steps, in a shape that other lengths share."""
        return self._replace(transitions=None) if self.transitions.ndim == 3 else self


def _places(lengths: Any, rows: int) -> Any:
    return lengths.places if isinstance(lengths, Groups) else slice(rows)


def _checked_moves(transitions: Any, rows: int, given: Any, lengths: Any) -> Any:
    if len(transitions) != rows:
        raise ValueError(
            f"transitions has {len(transitions)} matrices, but log_likelihoods has {rows} row(s); "
            "give one for each, the first step's too."
        )
    if not is_traced((transitions, lengths)):
        values = np.asarray(transitions)
        is_wrong = ~((abs(values.sum(2) - 1) < 1e-3) & (values >= 0).all(2)).all(1)
        is_wrong[given.first_rows if isinstance(given, Groups) else np.cumsum(lengths) - lengths] = False
        for step in np.flatnonzero(is_wrong)[:1]:
            check_transitions(values[step], f"transitions[{step}]")
    return transitions


@compiled("function", "sizes")
def _infer(
    function: Callable[..., Array],
    sizes: tuple[int, ...],
    chain: MarkovChain,
    timeline: Timeline,
    *keys: Array,
) -> Array:
    probs, k = chain.transitions, len(chain.initial)
    if timeline.covariates is not None:
        probs = jnp.where(timeline.tracks.starts[None], 1 / k, timeline.covariates.T).reshape(k, k, -1)
    initial, transitions = (log(own.astype(timeline.x.dtype)) for own in (chain.initial, probs))
    evidence = jnp.where(timeline.tracks.weights[None] > 0, timeline.x.T, 0)
    return function(Trellis.of(initial, transitions, evidence, timeline.tracks), timeline, *keys, *sizes)
