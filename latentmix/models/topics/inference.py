"""Each document's distribution over its topic shares, by coordinate ascent (Blei, Ng and Jordan, 2003).

A document is held at its first piece. Blocks are whole tracks, which hold whole documents.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from latentmix.data.input.documents import PIECE
from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.families.conjugate.divergences import dirichlet_divergence, expected_logs
from latentmix.models.topics.concentration import digamma
from latentmix.numerics.batching import any_lane, select, take
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.derivatives import bounded_while_loop
from latentmix.numerics.devices.segments import added_at, segment_sums
from latentmix.numerics.linalg import einsum, inner

# The product of two such factors is still a normal float32.
_LEAST_LOG = -40.0
# A document has settled when a sweep moves its topics by fewer words than this, on average.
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
    log_shares: Float[Array, "pieces k"]
    """Their expectations."""
    bounds: Float[Array, "pieces"]
    assigned: Float[Array, "pieces piece k"]
    """The expected count of each word in each topic."""


class Statistics(NamedTuple):
    counts: Float[Array, "1"]
    """The weight of the documents."""
    assigned: Float[Array, "words k"]
    log_shares: Float[Array, "k"]
    memory: Any = None


class _Pieces(NamedTuple):
    """What the sweeps over a block's documents read."""

    factors: Float[Array, "pieces piece k"]
    counts: Float[Array, "pieces piece"]
    firsts: Int[Array, "pieces"]
    """The first piece of each piece's document."""
    prior: Float[Array, "k"]

    def by_document(self, values: Array) -> Array:
        return segment_sums(values, self.firsts, len(self.firsts), are_sorted=True)

    def weighed(self, log_shares: Array) -> tuple[Array, Array, Array]:
        """For each piece: its document's scaled shares, its words' totals, and the log of the scale."""
        shares, log_scales = take(_scaled(log_shares), self.firsts)
        return shares, einsum("pwk,pk->pw", self.factors, shares), log_scales

    def sweep(self, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, moving, old = state
        shares, totals, _ = self.weighed(digamma(old))
        assigned = shares * einsum("pwk,pw->pk", self.factors, self.counts / totals)
        # A document that has settled stays, so its result does not depend on the others in its block.
        new = jnp.where(moving[:, None], self.prior[None] + self.by_document(assigned), old)
        return left - 1, jnp.abs(new - old).mean(1) > _SETTLED, new


def _is_unsettled(state: tuple[Array, Array, Array]) -> Array:
    left, moving, _ = state
    return any_lane((left > 0) & moving.any())


def infer(lexicon: Lexicon, prior: Float[Array, "k"], block: Block, sweeps: int) -> Inferred:
    """From even shares. With a memory also from there, and the better is kept: so the bound cannot fall."""
    firsts = jax.lax.cummax(jnp.where(block.starts, jnp.arange(len(block.starts)), 0))
    pieces = _Pieces(lexicon.factors[block.words], block.counts, firsts, prior)
    factors, by_document, weighed = pieces.factors, pieces.by_document, pieces.weighed

    def climbed(start: Array, allowed: Array) -> tuple[Array, Array, Array]:
        first = allowed, block.starts, start
        *_, found = bounded_while_loop(_is_unsettled, _Pieces.sweep, sweeps, pieces, first)
        log_shares = expected_logs(found)
        _, totals, log_scales = weighed(log_shares)
        logs = jnp.log(totals) + lexicon.log_scales[block.words] + log_scales[:, None]
        divergences = dirichlet_divergence(found, jnp.broadcast_to(prior[None], found.shape))
        return found, log_shares, by_document(inner(block.counts, logs, 1)) - divergences

    even = prior[None] + by_document(block.counts.sum(1))[:, None] / len(prior)
    if block.memory is None:
        found, log_shares, bounds = climbed(even, jnp.int32(sweeps))
    else:
        # In a loop, as the special functions take long to compile.
        starts = jnp.stack([even, jnp.maximum(block.memory, prior.min())]), jnp.array([sweeps, 1], jnp.int32)
        both = jax.lax.map(lambda start: climbed(*start), starts)
        fresh, kept = take(both, 0), take(both, 1)
        found, log_shares, bounds = select(kept[2] > fresh[2], kept, fresh)
    shares, totals, _ = weighed(log_shares)
    assigned = factors * shares[:, None] * (block.counts / totals)[:, :, None]
    return Inferred(found, log_shares, bounds, assigned)


def expect(
    lexicon: Lexicon, prior: Array, rows: Rows, memory: Array | None, sweeps: int
) -> tuple[Float[Array, ""], Statistics]:
    def add(totals: tuple[Array, Statistics], block: Block) -> tuple[tuple[Array, Statistics], Any]:
        (bound, (count, assigned, log_shares, _)), found = totals, infer(lexicon, prior, block, sweeps)
        weights = jnp.where(block.starts, block.weights, 0)
        statistics = Statistics(
            count + weights.sum(),
            added_at(assigned, block.words, found.assigned * block.weights[:, None, None]),
            log_shares + einsum("p,pk->k", weights, found.log_shares),
        )
        remembered = None if memory is None else found.concentrations
        return (bound + inner(weights, found.bounds, 0), statistics), remembered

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
    tracks = tracks_of(rows)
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
