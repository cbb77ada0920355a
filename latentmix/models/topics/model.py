"""Latent Dirichlet allocation, as the driver fits it."""

from functools import partial
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.columns import Columns
from latentmix.data.frames.header import Names
from latentmix.data.input.arrays import cast, checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.input.documents import PIECE, as_corpus
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import (
    check_setting_shape,
    checked_setting,
)
from latentmix.data.layout.rows import Data, Rows, tracks_of
from latentmix.data.layout.table import pad_rows
from latentmix.data.layout.tracks import ScanCosts, Tracks, fold
from latentmix.families.base import Change, Cost, Fast
from latentmix.families.conjugate.divergences import dirichlet_divergence, draw_logs, expected_logs, means
from latentmix.families.discrete.tallies import draw_counts, not_counts, relative_change
from latentmix.families.priors import spread_like
from latentmix.families.profiles import Profile
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Documents,
    Draw,
    EMStep,
    InputSpec,
    Objective,
    ParameterSpec,
    Starts,
    Unsupported,
    unchanged,
)
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import Model, checked_params
from latentmix.models.topics import inference
from latentmix.models.topics.concentration import best_concentration
from latentmix.models.topics.inference import Lexicon, Statistics
from latentmix.numerics.batching import is_traced, trimmed
from latentmix.numerics.blocks import SPARE_IN_ONE_PASS, bucket, power_of_two_above
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import einsum, tiny
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE, SIMPLEX
from latentmix.parameters.fixed import Fixed

_MOST_TOPICS = 2**12
# An E-step needs fewer sweeps if each document starts from its result in the last step (`memory`).
_SWEEPS_WITH_MEMORY, _SWEEPS_WITHOUT_MEMORY, _SCORING_SWEEPS = 25, 100, 200
# The mean length of the documents that a model draws before it is fitted.
_USUAL_LENGTH = 100.0
_START_SPREAD = 0.1
# A document is never cut.
_SCAN_COSTS = ScanCosts(2**31)
# Nothing walks along a track here, so scoring packs many documents into each.
_PIECES_IN_A_TRACK = 128


class LDAParams(NamedTuple):
    """Parameters of k topics.

    Attributes:
        topics: (k, words) each topic's probabilities of the words, as posterior means.
        sizes: (k,) about how many words each topic holds. Its posterior is Dirichlet(sizes * topics).
        concentration: (k,) of the Dirichlet prior on a document's topic shares.
    """

    topics: Any
    sizes: Any
    concentration: Any


class Working(NamedTuple):
    topics: Float[Array, "k words"]
    """Concentrations."""
    concentration: Float[Array, "k"]
    memory: Array | None = None
    """Each document's concentrations after the last E-step."""


@final
class LDA(Model):
    """Latent Dirichlet allocation (Blei, Ng and Jordan, 2003), by variational EM.

        topics[j] ~ Dirichlet(topic_concentration)      for each topic
        shares    ~ Dirichlet(concentration)            for each document
        word      ~ Categorical(shares @ topics)        for each of its words

    The objective is the ELBO, and the parameters are an `LDAParams`.

    `x` is (documents, words) counts, which may be a scipy sparse matrix. The methods take the topics at their
    posterior means.

    Args:
        k: the number of topics.
        concentration: of the prior on a document's topic shares: one number or k. By default 1 / k.
        topic_concentration: of the prior on a topic's words. By default 1 / k.
        learn_concentration: fit `concentration`, one for each topic, from the given value.

    Example:
        >>> import jax, latentmix as lm
        >>> x = [[9, 7, 0, 0], [6, 5, 0, 0], [0, 0, 4, 9], [0, 0, 5, 8]]
        >>> sorted(lm.fit(jax.random.key(0), lm.LDA(2), x).top_words(2))
        [[0, 1], [3, 2]]
    """

    k: int = static()
    concentration: Any = None
    topic_concentration: Any = None
    learn_concentration: bool = static(default=False)
    _n_words: int | None = resolved(is_static=True)
    _vocabulary: Names = resolved(is_static=True)
    _piece_words: Float[Array, ""] = resolved()
    _document_words: Float[Array, ""] = resolved()
    """The mean number of words in a piece, and in a document."""

    def __post_init__(self) -> None:
        vars(self)["k"] = checked_count(self.k, "k", 1, _MOST_TOPICS)
        vars(self)["learn_concentration"] = bool(self.learn_concentration)
        for name, dimensions in ("concentration", 1), ("topic_concentration", 0):
            if getattr(self, name) is not None:
                vars(self)[name] = checked_setting(getattr(self, name), name, most_dimensions=dimensions)
        check_setting_shape(self.concentration, (self.k,), "concentration")

    def log_prob(self, params: LDAParams, x: Any) -> Float[Array, "documents"]:
        """A lower bound on the log-probability of each document's words, in a given order."""
        return self._score(params, x).bounds

    def posterior(self, params: LDAParams, x: Any) -> Float[Array, "documents k"]:
        """Each document's topic shares, as posterior means."""
        return self._score(params, x).shares

    def predict(self, params: LDAParams, x: Any) -> Int[Array, "documents"]:
        """Each document's largest topic, or -1 where that cannot be computed."""
        return self._score(params, x).labels

    def perplexity(self, params: LDAParams, x: Any) -> Float[Array, ""]:
        """exp(-total log_prob / total words). Lower is better. With no words it is NaN."""
        return self._score(params, x).perplexity

    def top_words(self, params: LDAParams, n: int = 10, vocabulary: Any = None) -> list[list[Any]]:
        """Each topic's n likeliest words: from `vocabulary`, a fitted frame's columns, or as positions."""
        topics = np.asarray(checked_params(self, params).topics)
        names = self._vocabulary if vocabulary is None else vocabulary
        names = list(range(topics.shape[1]) if names is None else names)
        if len(names) != topics.shape[1] or isinstance(vocabulary, dict):
            raise ValueError(
                f"vocabulary must list the {topics.shape[1]:,} words in the order of the columns."
            )
        order = np.argsort(-topics, axis=1, kind="stable")[:, : checked_count(n, "n", 0, 2**31 - 1)]
        return [[names[word] for word in words] for words in order]

    def _score(self, params: LDAParams, x: Any) -> "_Scores":
        params = checked_params(self, params)
        pieces, lengths, n_words, _ = as_corpus(x, self._vocabulary)
        _check_words(n_words, params.topics.shape[1])
        if not len(lengths):
            no_shares = jnp.zeros((0, self.k), params.topics.dtype)
            return _Scores(no_shares, no_shares[:, 0], jnp.zeros(0, int), no_shares.sum() * jnp.nan)
        tracks = max(power_of_two_above(len(pieces)) // _PIECES_IN_A_TRACK, 1)
        folding, n = fold(lengths, len(pieces), ScanCosts(tracks)), len(lengths)
        firsts = pad_rows(folding.slots[np.cumsum(lengths) - lengths], bucket(n, SPARE_IN_ONE_PASS))
        arranged = folding.arranged(cast(pieces, params.topics.dtype))
        *per_document, perplexity = _scored(params, arranged, folding.tracks, firsts, np.int32(n))
        return _Scores._make([*trimmed(per_document, n), perplexity])

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec(
            self._violations,
            column_names=self._vocabulary,
            is_sequential=True,
            scan_costs=lambda lanes: _SCAN_COSTS,
            documents=Documents(self._read, self._described),
        )

    @property
    def _parameters(self) -> ParameterSpec:
        topics = Parameter((self.k, "words"), SIMPLEX, check=POSITIVE.check)
        return ParameterSpec(
            LDAParams(
                topics, sizes=Parameter((self.k,), POSITIVE), concentration=Parameter((self.k,), POSITIVE)
            ),
            profiles=lambda published, _: [Profile("share", published.topics)],
            shares=lambda published: published.sizes,
        )

    @property
    def _objective(self) -> Objective:
        return Objective(
            self._penalty,
            unit=lambda params: self._piece_words,
            margin=self._margin,
            why_no_likelihood="is undefined for LDA, whose objective is a bound; use held-out perplexity.",
            is_rough=True,
        )

    @property
    def _starts(self) -> Starts:
        # Starts use all the rows, as a sample of pieces would break up the documents. A batch needs few rows,
        # as the prior settles what they do not determine.
        return Starts(
            self._neutral,
            self._start,
            4,
            sample=unchanged,
            can_search_a_sample=False,
            rows_needed=16 * self.k,
        )

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._diagnose, noun="topic")

    @property
    def _density(self) -> Density:
        return Density(
            self._sample,
            Unsupported(
                "cannot split the ELBO of LDA into terms; for its total, use the first result of lm.e_step."
            ),
        )

    @property
    def _em(self) -> EMStep:
        return EMStep(self._maximize, self._changes, with_row_state=self._remembering, implied=self._implied)

    def _read(self, x: Any) -> tuple[Self, Any, Any]:
        pieces, lengths, n_words, names = as_corpus(x, self._vocabulary)
        _check_words(n_words, self._n_words or n_words)
        if not len(lengths):
            raise ValueError("x has no rows; pass at least one.")
        return self._replace(_n_words=n_words, _vocabulary=self._vocabulary or names), pieces, lengths

    def _described(self, total_weight: float) -> str:
        words = total_weight * float(self._piece_words)
        return f"about {words:,.0f} words, from a vocabulary of {self._n_words:,}"

    def _cost(self, n_columns: int) -> Cost:
        size = self.k * (self._n_words or 1)
        return Cost(size, 8 * _SWEEPS_WITH_MEMORY * PIECE * self.k, 200 * size, held=PIECE * self.k)

    def _violations(self, x: Any) -> list[Violation]:
        return [not_counts(x, "LDA"), Violation(x != x, "LDA takes no missing count")]

    def _inspect(self, data: Inspection, params: LDAParams | None) -> Self:
        if params is not None:
            _check_words(self._n_words, params.topics.shape[1])
        if not is_traced(data.given) and not data.combined(_has_words, max):
            raise ValueError("x has no words; pass some counts above zero.")
        return self

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        def sums(part: Rows) -> tuple[Array, Array, Array]:
            words = einsum("wn,n->w", part.x[PIECE:], part.weights).sum()
            return words, part.weights.sum(), tracks_of(part).first_weights.sum()

        words, pieces, documents = rows.total(sums)
        return self._replace(_piece_words=words / pieces, _document_words=words / documents)

    def _to_working(self, params: LDAParams) -> Working:
        return Working(params.topics * params.sizes[:, None], params.concentration)

    def _publish(self, params: Working) -> LDAParams:
        return LDAParams(means(params.topics), params.topics.sum(1), params.concentration)

    def _prior(self, value: Any, like: Array) -> Array:
        return spread_like(1 / self.k if value is None else value, like)

    def _neutral(self, dtype: Any) -> Working:
        topics = jnp.ones((self.k, self._n_words or 1), dtype)
        return Working(topics, self._prior(self.concentration, topics[:, 0]))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Working, fixed: Fixed) -> Working:
        """Topics that barely differ, so that the data decides how they part."""
        if "topics" in fixed:
            return base
        noise = jax.random.normal(draw.key, base.topics.shape, base.topics.dtype)
        return base._replace(topics=jnp.exp(noise * _START_SPREAD))

    def _remembering(self, params: Working, rows: Rows) -> Working:
        shape = jax.eval_shape(partial(inference.in_blocks, k=self.k), rows).starts.shape
        return params._replace(memory=jnp.ones((*shape, self.k), params.topics.dtype))

    def _with_inferred_memory(self, params: Working, rows: Rows) -> Working:
        lexicon, blank = Lexicon.of(expected_logs(params.topics)), self._remembering(params, rows).memory
        _, statistics = inference.expect(lexicon, params.concentration, rows, blank, _SCORING_SWEEPS)
        return params._replace(memory=statistics.memory)

    def _expect(self, params: Working, rows: Rows, fast: Fast) -> tuple[Array, Statistics]:
        lexicon = Lexicon.of(expected_logs(params.topics))
        sweeps = _SWEEPS_WITHOUT_MEMORY if params.memory is None else _SWEEPS_WITH_MEMORY
        return inference.expect(lexicon, params.concentration, rows, params.memory, sweeps)

    def _penalty(self, params: Working) -> Array:
        prior = self._prior(self.topic_concentration, params.topics)
        return -dirichlet_divergence(params.topics, prior).sum()

    def _maximize(self, params: Working, statistics: Statistics, fixed: Fixed) -> Working:
        topics, concentration, _ = params
        if "sizes" in fixed and "topics" not in fixed:
            raise ValueError('sizes follow from the topics, so they cannot be fixed alone; fix "topics" too.')
        if "topics" not in fixed:
            topics = self._prior(self.topic_concentration, topics) + statistics.assigned.T
        if self.learn_concentration and "concentration" not in fixed and self.k > 1:
            concentration = best_concentration(concentration, statistics.log_shares / statistics.counts)
        return Working(topics, concentration, statistics.memory)

    def _implied(self, params: Working, statistics: Statistics) -> Statistics:
        counts = params.topics - self._prior(self.topic_concentration, params.topics)
        return statistics._replace(assigned=jnp.maximum(counts, 0).T)

    def _changes(self, old: Working, new: Working, sample: Rows) -> list[Change]:
        shares = means(new.topics.sum(1))[:, None] * self._piece_words
        return [relative_change(means(old.topics), means(new.topics), shares)]

    def _diagnose(self, params: Working, counts: Array, row_weight: Array) -> Diagnostics:
        none = jnp.zeros(0, bool)
        return Diagnostics._without_components(counts, none, none, none)

    def _margin(self, objective: Array, row_weight: Array, total_weight: Array) -> Array:
        """A corpus has a great many optima. These differ by a hundredth in perplexity."""
        return 0.01 * total_weight * self._piece_words

    def _sample(self, key: Array, params: Working, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        share_key, key = jax.random.split(key)
        shares = jnp.exp(draw_logs(share_key, jnp.tile(params.concentration[None], (len(firsts), 1))))
        length = _USUAL_LENGTH if self._document_words is None else self._document_words.astype(shares.dtype)
        return draw_counts(key, length * einsum("nk,kw->nw", shares, means(params.topics))), shares


def _has_words(given: Observations) -> bool:
    return bool(given.x[given.weights > 0, PIECE:].any())


def _check_words(given: int | None, fitted: int) -> None:
    if given != fitted:
        raise ValueError(
            f"x has {given} column(s), but the topics have {fitted} words; use the same vocabulary."
        )


class _Scores(NamedTuple):
    shares: Float[Array, "documents k"]
    bounds: Float[Array, "documents"]
    labels: Int[Array, "documents"]
    perplexity: Float[Array, ""]


@compiled()
def _scored(params: LDAParams, pieces: Array, tracks: Tracks, firsts: Array, n: Array) -> _Scores:
    """`firsts` are the slots at which the documents start, and past the first n they are padding."""
    words = jnp.where(tracks.weights[:, None], pieces[:, PIECE:], 0).sum()
    tracks = tracks._replace(weights=tracks.weights.astype(pieces.dtype))
    rows = Rows(pieces.T, tracks.weights, tracks=tracks)
    lexicon = Lexicon.of(jnp.log(jnp.maximum(params.topics, tiny(pieces))))

    def on_block(block: inference.Block) -> tuple[Array, Array]:
        is_count = (block.counts >= 0) & (jnp.floor(block.counts) == block.counts)
        block = block._replace(counts=jnp.where(is_count, block.counts, jnp.nan))
        found = inference.infer(lexicon, params.concentration, block, _SCORING_SWEEPS)
        return means(found.concentrations), found.bounds

    shares, bounds = inference.over_documents(on_block, rows, len(params.topics), firsts)
    total = jnp.where(jnp.arange(len(firsts), dtype=jnp.int32) < n, bounds, 0).sum()
    labels = jnp.where(jnp.isnan(shares[:, 0]), -1, shares.argmax(1))
    return _Scores(shares, bounds, labels, jnp.exp(-total / words))
