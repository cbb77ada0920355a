"""Item response models, by EM over a grid of abilities."""

import math
from functools import partial
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind
from latentmix.data.input.arrays import cast, checked_choice, checked_count, numeric_array
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection
from latentmix.data.layout.rows import Data, Rows
from latentmix.data.layout.table import in_bucket
from latentmix.families.base import Change, Cost, Doubt, Fast, Measure
from latentmix.families.discrete.tallies import Tallies
from latentmix.models.base.abilities import (
    Density,
    Diagnosis,
    Draw,
    EMStep,
    Gradients,
    InputSpec,
    LatentGrid,
    Objective,
    ParameterSpec,
    Starts,
    Words,
    exceeds_outcomes,
)
from latentmix.models.base.continuous import Continuous, Inference, Inferred, marginal_totals
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.model import checked_params
from latentmix.models.factors.starts import principal_components
from latentmix.models.items import coding, learning
from latentmix.models.items.curves import STEEPEST, UNUSED, Items
from latentmix.numerics.batching import is_traced, is_tracing, namespace, to_host, without_compiling
from latentmix.numerics.compiling import compiled
from latentmix.numerics.coordinates import Cursor, Steps, grown
from latentmix.numerics.linalg import einsum, inner
from latentmix.numerics.probability import log, normalise, safe_counts
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Parameter
from latentmix.parameters.domains import POSITIVE, REAL
from latentmix.parameters.fixed import Fixed

_KINDS = "rasch", "2pl", "graded"
_MOST_NODES = 4096
# The grid's reach in standard deviations, and its nodes: for the likelihood, and to measure a step.
_REACH, _FEWEST_NODES, _CHANGE_NODES = 6, 61, 37
# Nodes this many posterior deviations apart miss a row's log-likelihood by up to 0.002.
_COARSE_SPACING = 1.7
# A finer grid leaves room, as the slopes on a coarse one come out too low.
_FINE_SPACING = 1.2
# A logistic curve is close to a normal one that is this much steeper.
_LOGISTIC_SCALE = 1.7
# The typical variance of an answer, which is about the information that one row gives on an item's slope.
_USUAL_VARIANCE = 0.2
_FLAT_SLOPE = 0.1


_WORDS: Words = {
    "constant_columns": (
        "everyone gives the same answer to {}",
        "Such an item says nothing of ability, and its parameters are arbitrary. Drop it",
    ),
    "collapsed_columns": (
        "the slope is at its limit for {}",
        "Such an item may repeat another, or there are too few rows. Drop it, or add rows",
    ),
    "coarse_grid": ("the grid of abilities is too coarse for items this informative", "Raise nodes"),
    "flat_latent": (
        "the abilities have next to no spread, so they say nothing",
        'The items may be unrelated, or some may be reverse-scored. Reverse those, or use "2pl"',
    ),
}


class ItemResponseParams(NamedTuple):
    """P(answer >= c) = sigmoid(slopes * ability + intercepts[:, c - 1]), with normal abilities about zero.

    Attributes:
        slopes: (d,) negative for an item that is keyed the other way. A Rasch model holds them at one.
        intercepts: (d, categories - 1), which do not rise along a row.
        latent_variance: of the abilities. Only a Rasch model fits it; the others hold it at one.
    """

    slopes: Any
    intercepts: Any
    latent_variance: Any = 1.0


class Abilities(NamedTuple):
    mean: Float[Array, "rows"]
    standard_error: Float[Array, "rows"]


@final
class ItemResponse(Continuous):
    """Answers to items that depend on one ability, by marginal maximum likelihood (Bock and Aitkin, 1981).

        ability ~ N(0, latent_variance)
        P(answer to item j >= c) = sigmoid(slopes[j] * ability + intercepts[j, c - 1])

    Each column is an item, with the answers 0, 1, ... and NaN for none. See `ItemResponseParams`.

    Args:
        kind: `"rasch"` or `"2pl"` for the answers 0 and 1, or `"graded"` for ordered ones.
        n_categories: for `"graded"`, one more than the highest answer. Under `jit`, give this or `init`.
        nodes: how many abilities, evenly spread over six standard deviations each way, stand for all.
            By default 61, more for over 25 items, and outside `jit` as many more as the items need.

    Example:
        >>> import jax, numpy as np, latentmix as lm
        >>> key, model = jax.random.key(0), lm.ItemResponse("2pl")
        >>> x, _ = model.sample(key, lm.ItemResponseParams([1, 2, -1, 1], np.zeros((4, 1))), 5000)
        >>> [round(slope) for slope in lm.fit(key, model, x).params.slopes.tolist()]
        [1, 2, -1, 1]
    """

    kind: str = static()
    n_categories: int | None = static(default=None)
    nodes: int | None = static(default=None)
    _given: Bool[Array, "d categories"] = resolved()
    """The answers that occur."""
    _least_nodes: int | None = resolved(is_static=True)
    """As many as the items were found to need."""

    def __post_init__(self) -> None:
        checked_choice(self.kind, "kind", _KINDS)
        if self.n_categories is not None:
            most = coding.MOST_CATEGORIES if self.kind == "graded" else 2
            vars(self)["n_categories"] = checked_count(self.n_categories, "n_categories", 2, most)
        if self.nodes is not None:
            vars(self)["nodes"] = checked_count(self.nodes, "nodes", 3, _MOST_NODES)

    def abilities(self, params: ItemResponseParams, x: ArrayLike) -> Abilities:
        """The posterior `mean` of each row's ability, and its `standard_error`."""
        return as_abilities(self.posterior(params, x))

    def item_information(self, params: ItemResponseParams, abilities: ArrayLike) -> Float[Array, "n d"]:
        """Each item's Fisher information at each of n abilities. The sum over the items is the test's."""
        params = checked_params(self, params)
        values = cast(to_host(numeric_array(abilities, "abilities")), params.slopes.dtype)
        return in_bucket(partial(_information, self, params), values.reshape(-1))

    @property
    def _n_answers(self) -> int | None:
        """None for a graded model that has seen neither data nor parameters."""
        return self.n_categories if self.kind == "graded" else 2

    def _n_nodes(self, n_columns: int) -> int:
        """A posterior narrows with the root of the number of items."""
        usual = 2 * _REACH * math.isqrt(n_columns - 1) + 2 * _REACH + 1
        return self.nodes or max(_FEWEST_NODES, usual, self._least_nodes or 0)

    def _finer(self, published: ItemResponseParams) -> Self:
        nodes = self._n_nodes(len(published.slopes))
        if self.nodes is not None or nodes >= _MOST_NODES or is_tracing(published):
            return self
        spacing = float(_published_spacing(published, nodes))
        if not _COARSE_SPACING < spacing < math.inf:
            return self
        # By doublings, so that similar items share a program.
        doublings = math.ceil(math.log2(spacing / _FINE_SPACING))
        return self._replace(_least_nodes=min((nodes - 1) * 2**doublings + 1, _MOST_NODES))

    @property
    def _held_at_one(self) -> str:
        """The parameter that sets the unit of ability."""
        return "slopes" if self.kind == "rasch" else "latent_variance"

    def _held(self, fixed: Fixed) -> Fixed:
        return Fixed({*fixed, self._held_at_one})

    def _cost(self, n_columns: int) -> Cost:
        size, nodes = self._n_answers or 2, self._n_nodes(n_columns)
        table = n_columns * size * nodes
        return Cost(table, 4 * table + 40 * nodes, 200 * size * table)

    @property
    def _inputs(self) -> InputSpec:
        return InputSpec(
            self._violations,
            takes=lambda n_columns: [CellKind.ORDERED] * n_columns,
            takes_categories=True,
            measures=lambda n_columns: [Measure.PROBABILITY] * n_columns,
        )

    @property
    def _parameters(self) -> ParameterSpec:
        is_rasch, thresholds = self.kind == "rasch", self._n_answers and self._n_answers - 1
        description = ItemResponseParams(
            Parameter(("columns",), n_free=lambda *_: 0 if is_rasch else (self._n_thresholds > 0).sum(-1)),
            Parameter(
                ("columns", thresholds or "thresholds"),
                REAL,
                lambda *_: self._n_thresholds.sum(-1),
                _check_falling,
                ("columns", "thresholds"),
            ),
            Parameter((), POSITIVE, lambda *_: int(is_rasch)),
        )
        return ParameterSpec(description, canonical=self._canonical)

    @property
    def _objective(self) -> Objective:
        return Objective(
            grid=LatentGrid(self._finer, lambda other: self._replace(_least_nodes=other._least_nodes))
        )

    @property
    def _starts(self) -> Starts:
        return Starts(self._neutral, self._start, most=4)

    @property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(
            self._diagnose, words=_WORDS, doubts=self._doubts, is_overparameterized=self._is_overparameterized
        )

    @property
    def _density(self) -> Density:
        return Density(self._sample)

    @property
    def _em(self) -> EMStep:
        return EMStep(self._maximize, self._changes, extrapolated=self._extrapolated)

    @property
    def _gradients(self) -> Gradients:
        return Gradients(partial(marginal_totals, self), self._apply_step)

    def _is_overparameterized(self, n_free: Any, n_columns: int, fixed: Fixed) -> Any:
        return exceeds_outcomes(n_free, (self._n_answers or 2) ** min(n_columns, 64))

    @property
    def _n_thresholds(self) -> Any:
        """Of each item: one fewer than the answers that occur."""
        return (self._given if is_traced(self._given) else np.asarray(self._given)).sum(-1) - 1

    def _violations(self, x: Any) -> list[Violation]:
        size = self._n_answers or coding.MOST_CATEGORIES
        remedy = "recode the item" if self.kind == "graded" else 'recode the item, or use "graded"'
        rule = f"{self} takes whole answers from 0 to {size - 1}, and NaN for none, so {remedy}"
        return [Violation((x < 0) | (namespace(x).floor(x) < x) | (x >= size), rule)]

    def _inspect(self, data: Inspection, params: ItemResponseParams | None) -> Self:
        name = self._held_at_one
        held = 1 if params is None else getattr(params, name)
        if not is_traced(held) and np.any(np.asarray(held) != 1):
            raise ValueError(
                f'a "{self.kind}" model holds {name} at one, but other values were given; reset them.'
            )
        if self._n_answers is not None:
            return self
        if params is not None:
            return self._replace(n_categories=params.intercepts.shape[1] + 1)
        if is_traced(data.given.x):
            raise ValueError("the highest answer cannot be read from traced data; pass n_categories.")
        return self._replace(n_categories=coding.n_categories(data))

    def _resolve(self, columns: Columns, rows: Data) -> Self:
        return self._replace(_given=self._tallies(jax.lax.stop_gradient(rows)) > 0)

    def _tallies(self, rows: Data) -> Float[Array, "d categories"]:
        size = self._n_answers or 2
        return rows.sum(
            lambda block: einsum("dcn,n->dc", _indicators(block, size), block.weights),
            per_lane=0,
            shared=size * len(rows.outline.x),
        )

    def _to_working(self, params: ItemResponseParams) -> Items:
        return Items.of(params.slopes, params.intercepts, jnp.sqrt(params.latent_variance))

    def _publish(self, params: Items) -> ItemResponseParams:
        return ItemResponseParams(params.slopes, params.intercepts, params.deviation**2)

    def _canonical(self, published: ItemResponseParams) -> ItemResponseParams:
        """Most items rise with ability. A tie goes to the steeper side."""
        slopes = published.slopes
        votes = jnp.sign(slopes).sum() + jnp.sign(slopes.sum()) / 2
        return published._replace(slopes=jnp.where(votes < 0, -slopes, slopes))

    def _neutral(self, dtype: Any) -> Items:
        logits = jax.nn.log_softmax(jnp.where(self._given, 0, UNUSED).astype(dtype), axis=1)
        return Items(jnp.ones(len(logits), dtype), logits, jnp.ones((), dtype))

    def _start(self, draw: Draw, sample: Rows, rows: Rows, base: Items, fixed: Fixed) -> Items:
        """Slopes from the first principal component, which for later starts favours some items at random."""
        tallies, means = self._tallies(sample), sample.means()
        tallies = jnp.where(self._given, tallies + sample.row_weight / 2, 0)
        shares = tallies / safe_counts(tallies.sum(1, keepdims=True))
        if "intercepts" not in fixed:
            base = base._replace(logits=log(shares, at_zero=UNUSED))
        if "slopes" in self._held(fixed):
            return base
        scale_key, key = jax.random.split(draw.key)
        codes = jnp.arange(shares.shape[1], dtype=means.dtype)
        spreads = jnp.sqrt((shares * (codes[None] - means[:, None]) ** 2).sum(1))
        spreads = jnp.where(self._given.sum(1) > 1, spreads, 1)
        stretches = jnp.exp(
            jnp.where(draw.number == 0, 0, jax.random.normal(scale_key, means.shape, means.dtype))
        )
        loadings = principal_components(key, sample, means, spreads * stretches, 1)[0][:, 0] / spreads
        loadings = jnp.clip(loadings, -0.8, 0.8)
        return base._replace(
            slopes=_LOGISTIC_SCALE * loadings * jax.lax.rsqrt(1 - loadings**2) / base.deviation
        )

    def _table(self, params: Items) -> "_Table":
        nodes, log_weights = _grid(self._n_nodes(len(params.slopes)), params.slopes.dtype)
        return _Table(nodes, log_weights, params.log_probs(nodes))

    def _expect(self, params: Items, rows: Rows, fast: Fast) -> tuple[Array, Tallies]:
        table = self._table(params)
        d, size, nodes = table.log_probs.shape

        def on_block(block: Rows) -> tuple[Array, Tallies]:
            indicators = _indicators(block, size)
            resp, log_prob = normalise(table.log_joint(indicators), block.weights)
            tallies = Tallies(block.weights.sum(keepdims=True), einsum("dcn,qn->dcq", indicators, resp))
            return inner(block.weights, log_prob, 0), tallies

        return rows.sum(on_block, per_lane=3 * nodes, shared=d * size)

    def _maximize(self, params: Items, statistics: Tallies, fixed: Fixed) -> Items:
        nodes, _ = _grid(statistics.outcomes.shape[2], params.slopes.dtype)
        if "intercepts" not in fixed:
            params = learning.admitted(params, statistics.outcomes, self._given)
        return learning.improve(params, statistics.outcomes, nodes, self._held(fixed))

    def _changes(self, old: Items, new: Items, sample: Rows) -> list[Change]:
        nodes, log_weights = _grid(_CHANGE_NODES, old.slopes.dtype)
        before, after = (jnp.exp(items.log_probs(nodes) / 2) for items in (old, new))
        return [Change(2 * (after - before), jnp.exp(log_weights)[None, None])]

    def _extrapolated(self, params: Items, by: Items) -> Items:
        most = jnp.maximum(STEEPEST / params.deviation, jnp.abs(params.slopes))
        slopes = jnp.clip(params.slopes + by.slopes, -most, most)
        return Items(slopes, params.logits + by.logits, grown(params.deviation, by.deviation))

    def _apply_step(self, params: Items, cursor: Cursor, total_weight: Array, fixed: Fixed) -> Items:
        (slopes, logits, deviation), fixed = params, self._held(fixed)
        steps, usual = Steps(cursor, total_weight[None], total_weight), _USUAL_VARIANCE * total_weight
        if "slopes" not in fixed:
            slopes = slopes + steps.given(jnp.full_like(slopes, usual)) / deviation
            slopes = jnp.where(
                self._given.sum(1) > 1, jnp.clip(slopes, -STEEPEST / deviation, STEEPEST / deviation), 0
            )
        if "intercepts" not in fixed:
            logits = logits + jnp.where(
                self._given, steps.given(total_weight * jax.nn.softmax(logits, axis=1)), 0
            )
        if "latent_variance" not in fixed:
            deviation = jnp.abs(deviation + steps.given(usual * len(slopes)))
        return Items(slopes, logits, deviation)

    def _diagnose(self, params: Items, counts: Array, row_weight: Array) -> Diagnostics:
        # An update can bring answers that the first fit never saw.
        constant = (self._given | params.is_possible).sum(1) == 1
        steepest = (jnp.abs(params.slopes) * params.deviation > 0.99 * STEEPEST) & ~constant
        found = Diagnostics._without_components(counts, steepest, constant, jnp.zeros_like(constant))
        return found._replace(
            coarse_grid=_spacing(params, self._n_nodes(len(constant))) > _COARSE_SPACING,
            flat_latent=jnp.abs(params.slopes * params.deviation).max() < _FLAT_SLOPE,
        )

    def _doubts(self, data: Inspection, published: ItemResponseParams, fixed: Fixed) -> list[Doubt]:
        if self.kind != "rasch":
            return []
        return [
            Doubt(
                coding.reversed_items(data),
                "keyed the other way, with answers that fall as those of the other items rise: {}",
                'A Rasch model cannot follow that, and its abilities shrink. Reverse them, or use "2pl"',
            )
        ]

    def _inference(self, params: Items, gaps: int) -> Inference:
        table = self._table(params)
        d, size, nodes = table.log_probs.shape

        def infer(block: Rows) -> Inferred:
            resp, log_prob = normalise(table.log_joint(_indicators(block, size)))
            abilities = params.deviation * table.nodes
            mean = einsum("q,qn->n", abilities, resp)
            variance = inner(resp, (abilities[:, None] - mean[None]) ** 2, 0)
            guesses = einsum("dcq,qn->dcn", jnp.exp(table.log_probs), resp).argmax(1).astype(mean.dtype)
            found = Inferred(log_prob, mean[None], variance[None, None], guesses)
            return found.undefined_at((block.x >= size).any(0))

        def draw(key: Array, block: Rows) -> Array:
            node_key, answer_key = jax.random.split(key)
            drawn_nodes = jax.random.categorical(node_key, table.log_joint(_indicators(block, size)), 0)
            return jax.random.categorical(answer_key, table.log_probs[:, :, drawn_nodes], 1).astype(
                block.x.dtype
            )

        return Inference(infer, 3 * nodes + 2 * d * size, draw)

    def _sample(self, key: Array, params: Items, firsts: Array, covariates: Any) -> tuple[Array, Array]:
        (ability_key, key), dtype = jax.random.split(key), params.slopes.dtype
        abilities = params.deviation * jax.random.normal(ability_key, (len(firsts), 1), dtype)
        noise = jax.random.logistic(key, (len(firsts), len(params.slopes)), dtype)
        pulls = abilities * params.slopes[None] + noise
        return (pulls[:, :, None] + params.intercepts[None] > 0).sum(2).astype(dtype), abilities


class _Table(NamedTuple):
    nodes: Float[Array, "q"]
    log_weights: Float[Array, "q"]
    log_probs: Float[Array, "d categories q"]

    def log_joint(self, indicators: Float[Array, "d categories rows"]) -> Float[Array, "q rows"]:
        return einsum("dcq,dcn->qn", self.log_probs, indicators) + self.log_weights[:, None]


def _check_falling(intercepts: Any, path: str) -> None:
    if not is_traced(intercepts) and (rises := (np.diff(intercepts) > 0).any(1)).any():
        raise ValueError(f"{path} rise along row {rises.argmax()}; put them in falling order.")


def as_abilities(posterior: Any) -> Abilities:
    mean = without_compiling(lambda means: means[:, 0], posterior.mean)
    return Abilities(mean, without_compiling(lambda matrices: matrices[:, 0, 0] ** 0.5, posterior.covariance))


def _grid(size: int, dtype: Any) -> tuple[Array, Array]:
    """Even nodes err less than Gauss-Hermite ones on a posterior that is narrow beside the prior."""
    nodes = np.linspace(-_REACH, _REACH, size)
    log_weights = -(nodes**2) / 2 - np.log(np.exp(-(nodes**2) / 2).sum())
    return jnp.asarray(nodes, dtype), jnp.asarray(log_weights, dtype)


def _spacing(items: Items, size: int) -> Float[Array, ""]:
    """Of a grid's nodes, in standard deviations of the narrowest posterior."""
    nodes, _ = _grid(size, items.slopes.dtype)
    return (nodes[1] - nodes[0]) * jnp.sqrt(1 + items.information(nodes).sum(0).max())


@compiled("size")
def _published_spacing(params: ItemResponseParams, size: int) -> Float[Array, ""]:
    return _spacing(Items.of(params.slopes, params.intercepts, jnp.sqrt(params.latent_variance)), size)


def _indicators(block: Rows, size: int) -> Float[Array, "d categories rows"]:
    """All zero for a missing answer."""
    return (block.x[:, None] == jnp.arange(size, dtype=block.x.dtype)[None, :, None]).astype(block.x.dtype)


@compiled()
def _information(model: ItemResponse, params: ItemResponseParams, abilities: Array) -> Array:
    items = model._to_working(params)
    return items.information(abilities / items.deviation).T / params.latent_variance
