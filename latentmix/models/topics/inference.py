"""Each document's distribution over its topic shares, by coordinate ascent (Blei, Ng and Jordan, 2003).

A document is held at its first piece. Blocks are whole tracks, which hold whole documents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.documents import PIECE
from latentmix.data.rows import Rows
from latentmix.data.tracks import Tracks
from latentmix.families.conjugate.divergences import dirichlet_divergence, expected_logs
from latentmix.models.sequential import tracks_of
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import compensated_add, on_cpu
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.special import digamma_minus_log

# The product of two such factors is still a normal float32.
_LEAST_LOG = -40.0
# In words, for a document's mean topic.
_SETTLED = 1e-3
_PIECES_IN_A_SUM = 2**15


class Lexicon(NamedTuple):
    """Each word's weight in each topic, as a factor of at most one, and the logarithm of the rest."""

    factors: Float[Array, "words k"]
    log_scales: Float[Array, "words"]

    @classmethod
    def of(cls, logs: Float[Array, "k words"]) -> "Lexicon":
        return cls(*_scaled(logs.T))


class Block(NamedTuple):
    words: Int[Array, "pieces piece"]
    counts: Float[Array, "pieces piece"]
    weights: Float[Array, "pieces"]
    starts: Array
    memory: Float[Array, "pieces k"] | None = None
    """Where the last E-step left each document."""


class Inferred(NamedTuple):
    """At each document's first piece."""

    concentrations: Float[Array, "pieces k"]
    bounds: Float[Array, "pieces"]
    assigned: Float[Array, "pieces piece k"]
    """The expected count of each word in each topic."""


class Statistics(NamedTuple):
    counts: Float[Array, "1"]
    """The weight of the documents."""
    assigned: Float[Array, "words k"]
    log_shares: Float[Array, "k"]
    memory: Any = None


def infer(lexicon: Lexicon, prior: Float[Array, "k"], block: Block, sweeps: int) -> Inferred:
    """From even shares. With a memory also from there, and the better is kept: so the bound cannot fall."""
    size, factors = len(block.starts), lexicon.factors[block.words]
    firsts = jax.lax.cummax(jnp.where(block.starts, jnp.arange(size), 0))

    def by_document(values: Array) -> Array:
        return jax.ops.segment_sum(values, firsts, size, indices_are_sorted=True)

    def weighed(concentrations: Array) -> tuple[Array, Array, Array]:
        shares, log_scales = _scaled(_digamma(concentrations))
        shares = shares[firsts]
        return shares, einsum("pwk,pk->pw", factors, shares), log_scales - _digamma(concentrations.sum(1))

    def sweep(concentrations: Array) -> Array:
        shares, totals, _ = weighed(concentrations)
        return prior[None] + by_document(shares * einsum("pwk,pw->pk", factors, block.counts / totals))

    def bounds(concentrations: Array) -> Array:
        _, totals, log_scales = weighed(concentrations)
        logs = jnp.log(totals) + lexicon.log_scales[block.words] + log_scales[firsts][:, None]
        priors = jnp.broadcast_to(prior[None], concentrations.shape)
        return by_document(inner(block.counts, logs, 1)) - dirichlet_divergence(concentrations, priors)

    def turn(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # A document that has settled stays, so its result does not depend on the others in its block.
        taken, moving, old = state
        new = jnp.where(moving[:, None], sweep(old), old)
        return taken + 1, jnp.abs(new - old).mean(1) > _SETTLED, new

    even = prior[None] + by_document(block.counts.sum(1))[:, None] / len(prior)
    first = jnp.int32(0), block.starts, even
    found = jax.lax.while_loop(lambda state: any_lane((state[0] < sweeps) & state[1].any()), turn, first)[2]
    best = bounds(found)
    if block.memory is not None:
        kept = sweep(jnp.maximum(block.memory, prior.min()))
        is_better = (other := bounds(kept)) > best
        found, best = jnp.where(is_better[:, None], kept, found), jnp.where(is_better, other, best)
    shares, totals, _ = weighed(found)
    return Inferred(found, best, factors * shares[:, None] * (block.counts / totals)[:, :, None])


def expect(
    lexicon: Lexicon, prior: Array, rows: Rows, memory: Array | None, sweeps: int
) -> tuple[Float[Array, ""], Statistics]:
    def add(totals: tuple[Array, Statistics], block: Block) -> tuple[tuple[Array, Statistics], Any]:
        (bound, (count, assigned, log_shares, _)), found = totals, infer(lexicon, prior, block, sweeps)
        weights = jnp.where(block.starts, block.weights, 0)
        statistics = Statistics(
            count + weights.sum(),
            assigned.at[block.words].add(found.assigned * block.weights[:, None, None]),
            log_shares + einsum("p,pk->k", weights, expected_logs(found.concentrations)),
        )
        return (
            bound + inner(weights, found.bounds, 0),
            statistics,
        ), None if memory is None else found.concentrations

    def add_many(running: tuple[Any, Any], blocks: Block) -> tuple[tuple[Any, Any], Any]:
        totals, remembered = jax.lax.scan(add, zeros, blocks)
        return compensated_add(running, totals), remembered

    zero, blocks = jnp.zeros((), prior.dtype), in_blocks(rows, len(prior))
    zeros = zero, Statistics(zero[None], jnp.zeros_like(lexicon.factors), jnp.zeros_like(prior))
    blocks = blocks._replace(memory=None if memory is None else memory.reshape(*blocks.starts.shape, -1))
    ((bound, statistics), _), remembered = jax.lax.scan(add_many, (zeros, zeros), blocks)
    return bound, statistics._replace(memory=remembered)


def over_documents(function: Callable[[Block], Any], rows: Rows, k: int, slots: Array) -> Any:
    """The results of `function` at these slots of the tracks."""
    tracks, blocks = tracks_of(rows), in_blocks(rows, k)
    results = jax.lax.map(function, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), blocks))
    places = slots % tracks.count * (len(rows.weights) // tracks.count) + slots // tracks.count
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[places], results)


def in_blocks(rows: Rows, k: int) -> Block:
    """With two more leading axes: sums that are compensated, and the blocks in each."""
    tracks: Tracks = tracks_of(rows)
    steps = len(rows.weights) // tracks.count
    per_block = max((2**18 if on_cpu() else 2**26) // (steps * PIECE * k), 1)
    n_blocks = -(-tracks.count // per_block)
    n_sums = -(-n_blocks // max(_PIECES_IN_A_SUM // (per_block * steps), 1))
    per_sum = -(-n_blocks // n_sums)
    per_block = -(-tracks.count // (n_sums * per_sum))

    def arranged(values: Array, padding: Any = 0) -> Array:
        by_track = values.T.reshape(steps, tracks.count, *values.shape[:-1]).swapaxes(0, 1)
        widths = [(0, n_sums * per_sum * per_block - tracks.count)] + [(0, 0)] * (by_track.ndim - 1)
        padded = jnp.pad(by_track, widths, constant_values=padding)
        return padded.reshape(n_sums, per_sum, per_block * steps, *values.shape[:-1])

    counts = jnp.where(tracks.weights[None] > 0, rows.x[PIECE:], 0)
    words = rows.x[:PIECE].astype(jnp.int32)
    return Block(arranged(words), arranged(counts), arranged(tracks.weights), arranged(tracks.starts, True))


def _scaled(logs: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Float[Array, "n"]]:
    top = logs.max(1)
    return jnp.exp(jnp.maximum(logs - top[:, None], _LEAST_LOG)), top


def _digamma(x: Array) -> Array:
    return jnp.log(x) + digamma_minus_log(x)
