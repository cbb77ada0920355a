"""Inference on bare arrays of log-likelihoods."""

from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.input.arrays import cast, checked_count, checked_key, working_dtype
from latentmix.data.input.parameters import check_probabilities, parameter_array
from latentmix.data.input.sequences import checked_lengths, end_to_end
from latentmix.data.layout.timeline import Timeline
from latentmix.models.base.sequential import MOST_RESULTS
from latentmix.models.hmm import inference
from latentmix.models.hmm.smoothing import checked_parallel, scan_costs
from latentmix.models.hmm.trellis import Trellis
from latentmix.models.latent.chain import check_transitions
from latentmix.numerics.batching import suits_numpy, trimmed, without_compiling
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
        transitions: (k, k) those of the next state, with a row for each current one.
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
        transitions = parameter_array(self.transitions, 2 * self.initial.shape, "transitions")
        # JAX reads its arguments after a call has returned, when the caller may have changed them.
        vars(self)["transitions"] = transitions.copy()
        vars(self)["parallel"] = checked_parallel(self.parallel)
        check_probabilities(self.initial, "initial")
        check_transitions(self.transitions, "transitions")

    def log_prob(self, log_likelihoods: Any, *, lengths: Any = None) -> Float[Array, "sequences"]:
        """The log-density of each sequence. Its gradient in the log-likelihoods is the posterior."""
        timeline, _, n = self._timeline(log_likelihoods, lengths)
        return trimmed(_infer(inference.log_prob, (), self, timeline), n)

    def filter(self, log_likelihoods: Any, *, lengths: Any = None) -> Float[Array, "rows k"]:
        """The state's probabilities at each step, given that step and those before it."""
        return self._per_step(inference.filtered, log_likelihoods, lengths)

    def posterior(self, log_likelihoods: Any, *, lengths: Any = None) -> Float[Array, "rows k"]:
        """The state's probabilities at each step, given its whole sequence."""
        return self._per_step(inference.posterior, log_likelihoods, lengths)

    def predict(self, log_likelihoods: Any, *, lengths: Any = None) -> Int[Array, "rows"]:
        """The most probable path (Viterbi, 1967), or -1 throughout an impossible sequence."""
        return self._per_step(inference.predict, log_likelihoods, lengths)

    def sample_posterior(
        self, key: Array, log_likelihoods: Any, n: int, *, lengths: Any = None
    ) -> Int[Array, "n rows"]:
        """`n` paths, drawn given the evidence."""
        timeline, rows, _ = self._timeline(log_likelihoods, lengths)
        n = checked_count(n, "the number of draws", 1, max(MOST_RESULTS // rows, 1))
        paths = _infer(inference.sample_posterior, (n,), self, timeline, checked_key(key))
        return without_compiling(lambda padded: padded[:, :rows], paths)

    def _per_step(self, function: Callable[..., Array], log_likelihoods: Any, lengths: Any) -> Array:
        timeline, rows, _ = self._timeline(log_likelihoods, lengths)
        return trimmed(_infer(function, (), self, timeline), rows)

    def _timeline(self, log_likelihoods: Any, lengths: Any) -> tuple[Timeline, int, int]:
        k, (joined, lengths) = len(self.initial), end_to_end(log_likelihoods, lengths, "log_likelihoods")
        matrix = parameter_array(joined, ("rows", k), "log_likelihoods")
        matrix = np.asarray(matrix) if suits_numpy(matrix) else matrix
        lengths = checked_lengths(lengths, len(matrix), "log_likelihoods")
        timeline = Timeline.of(
            cast(matrix, working_dtype(matrix)), None, lengths, scan_costs(k, 1, self.parallel)
        )
        return timeline._replace(gaps=0), len(matrix), len(lengths)


@compiled("function", "sizes")
def _infer(
    function: Callable[..., Array],
    sizes: tuple[int, ...],
    chain: MarkovChain,
    timeline: Timeline,
    *keys: Array,
) -> Array:
    initial, transitions = (
        log(probs.astype(timeline.x.dtype)) for probs in (chain.initial, chain.transitions)
    )
    evidence = jnp.where(timeline.tracks.weights[None] > 0, timeline.x.T, 0)
    return function(Trellis.of(initial, transitions, evidence, timeline.tracks), timeline, *keys, *sizes)
