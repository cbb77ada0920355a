"""The categorical family, for latent class analysis."""

import math
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.frames.header import CellKind, column_label
from latentmix.data.frames.reading import MOST_CATEGORIES
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.cells import Violation
from latentmix.data.input.observations import Inspection, Observations
from latentmix.data.input.parameters import (
    check_setting_shape,
)
from latentmix.data.layout.rows import Data, Rows
from latentmix.families.base import Active, Change, Cost, Emission, Evaluation, Fast, Kernel, Measure
from latentmix.families.discrete.tallies import (
    IMPOSSIBLE,
    Tallies,
    hellinger,
    off_zero,
    relative_change,
    ruled_out,
)
from latentmix.families.health.degeneracy import Health
from latentmix.families.priors import Dirichlet, check_prior
from latentmix.families.profiles import Profile, Tabled
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.blocks import map_blocks
from latentmix.numerics.coordinates import Steps, on_simplex
from latentmix.numerics.linalg import einsum, epsilon
from latentmix.numerics.probability import has_weight, inverse_cdf, log, proportions
from latentmix.numerics.pytree import resolved, static
from latentmix.parameters.description import Axis, Parameter
from latentmix.parameters.domains import SIMPLEX
from latentmix.parameters.fixed import Fixed

# With more rows than this and no value twice, a column is an identifier.
_FEW_ROWS = 100
# A table of probabilities is worth packing if it is larger than this, and this many times its outcomes.
_FEW_CELLS, _MOST_PADDING = 2**10, 4


class CategoricalParams(NamedTuple):
    """Parameters of k components over d categorical columns.

    Attributes:
        probs: (k, d, categories), indexed by code. It is zero where a column has no such category.
    """

    probs: Float[Array, "k d categories"]


@final
class Categorical(Emission):
    """Columns of codes 0, 1, 2, ..., independent within a component: latent classes (Goodman, 1974).

        P(x[c] = code) = probs[j, c, code]

    In a data frame they may be text or categoricals. `Fit.categories` then gives the value of each code.
    Fitted probabilities are at least one epsilon, except that a zero in `init` stays zero.

    Args:
        n_categories: one number, or one for each column. With None, a column's categories are the
            codes that occur in it or that its type declares. They must be known: under `jit`, give
            this or `init`.
        prior: a `Dirichlet` on each column's probabilities, which makes the fit MAP.
    """

    n_categories: Any = static(default=None)
    prior: Dirichlet | None = None
    _seen: Bool[Array, "d categories"] | None = resolved()
    """Which codes are categories, if they were read from the data or from `init`."""
    _n_seen: tuple[int, ...] | None = resolved(is_static=True)
    """How many each column has, unless that was traced."""
    _n_unobserved: int | None = resolved(is_static=True)
    """How many of those were only declared. They stay at the floor, so they are no free parameters."""
    _columns: Columns = resolved()

    def __post_init__(self) -> None:
        check_prior(self.prior, Dirichlet)
        if self.n_categories is not None:
            one = np.ndim(self.n_categories) == 0
            given = [self.n_categories] if one else self.n_categories
            sizes = tuple(checked_count(size, "n_categories", 1, MOST_CATEGORIES) for size in given)
            vars(self)["n_categories"] = sizes[0] if one else sizes

    def _n_free(self, k: Any, n_columns: int, probs: Any) -> Any:
        if self._seen is not None and self._n_seen is None:
            return k * (self._seen.sum((-2, -1)) - n_columns)
        n_fixed = n_columns + (self._n_unobserved or 0)
        return k * (sum(self._n_seen or self._sizes(n_columns)) - n_fixed)

    def _check_padding(self, probs: Any, path: str) -> None:
        if self.n_categories is None or is_traced(probs):
            return
        if np.asarray(probs)[:, ~_has_code(self._sizes_in(probs))].any():
            raise ValueError(f"{path} is not zero past a column's n_categories; pad it with zeros.")

    def _cost(self, k: int, n_columns: int) -> Cost:
        sizes = self._sizes(n_columns)
        return Cost(k * (sum(sizes) if self._is_ragged else n_columns * max(sizes)), 4 * k * sum(sizes))

    def _n_outcomes(self, n_columns: int) -> float:
        return float(min(math.prod(self._n_seen or self._sizes(n_columns)), 2**1000))

    @property
    def _parameters(self) -> Any:
        categories: Axis = "categories" if self.n_categories is None else lambda d: max(self._sizes(d))
        return CategoricalParams(
            Parameter(
                ("k", "columns", categories),
                SIMPLEX,
                self._n_free,
                self._check_padding,
                ("k", "columns", "categories"),
            )
        )

    def _takes(self, n_columns: int) -> list[CellKind]:
        return [CellKind.CATEGORIES] * n_columns

    def _measures(self, n_columns: int) -> list[Measure]:
        return [Measure.PROBABILITY] * n_columns

    def _violations(self, x: Any) -> list[Violation]:
        xp = namespace(x)
        codes = f"Categorical takes the codes 0 to {MOST_CATEGORIES - 1:,}, and NaN for a missing cell"
        remedy = "so recode the column, or drop it if it is an identifier"
        found = [Violation((x < 0) | (xp.floor(x) < x) | (x >= MOST_CATEGORIES), f"{codes}, {remedy}")]
        if self.n_categories is not None:
            unknown = x >= np.array(self._sizes(len(x)), x.dtype)[:, None]
            if self._seen is not None:
                index = xp.clip(xp.nan_to_num(x), 0, self._seen.shape[1] - 1).astype(np.int32)
                unknown = unknown | ~xp.take_along_axis(xp.asarray(self._seen), index, 1) & (x == x)
            rule = (
                "the model has no such category; set the cell to NaN, or fit with n_categories that allow it"
            )
            found.append(Violation(unknown, rule))
        return found

    def _inspect(self, data: Inspection, params: CategoricalParams | None) -> Self:
        family: Self = self
        if params is not None and not is_traced(params):
            data.check_codes((np.asarray(params.probs) > 0).any(0).cumsum(1).argmax(1) + 1)
        if self.n_categories is None and params is not None:
            _, d, size = params.probs.shape
            probs = params.probs if is_traced(params) else np.asarray(params.probs)
            family = self._replace(n_categories=(size,) * d)._with_seen((probs > 0).any(0))
        elif self.n_categories is None:
            seen = _seen_codes(data)
            allowed = _with_declared(seen, data)
            sizes = tuple(int(np.flatnonzero(column)[-1]) + 1 for column in allowed)
            family = self._replace(n_categories=sizes)._with_seen(allowed)
            family = family._replace(_n_unobserved=int(allowed.sum() - seen.sum()) or None)
        if self.prior is not None:
            size = max(family._sizes(len(data.columns)))
            check_setting_shape(self.prior.concentration, (size,), "the prior's concentration")
        return family

    def _resolve(self, columns: Columns, rows: Data, k: int) -> Self:
        return self._replace(_columns=columns)

    @property
    def _is_ragged(self) -> bool:
        """If so, the working `probs` is (k, outcomes), as most of the published one is padding."""
        sizes = self.n_categories
        return isinstance(sizes, tuple) and len(sizes) * max(sizes) > max(
            _MOST_PADDING * sum(sizes), _FEW_CELLS
        )

    def _to_working(self, params: CategoricalParams) -> CategoricalParams:
        return (
            CategoricalParams(params.probs[:, *_outcomes_of(self.n_categories)])
            if self._is_ragged
            else params
        )

    def _publish(self, params: CategoricalParams) -> CategoricalParams:
        if not self._is_ragged:
            return params
        sizes, probs = self.n_categories, params.probs
        padded = jnp.zeros((len(probs), len(sizes), max(sizes)), probs.dtype)
        return CategoricalParams(padded.at[:, *_outcomes_of(sizes)].set(probs))

    def _width(self, params: CategoricalParams) -> int:
        return len(self.n_categories) if self._is_ragged else params.probs.shape[1]

    def _neutral_params(self, k: int) -> CategoricalParams:
        d, dtype = len(self._columns.centre), self._columns.centre.dtype
        allowed = jnp.asarray(_has_code(self._sizes(d)) if self._seen is None else self._seen, dtype)
        return self._to_working(
            CategoricalParams(jnp.tile((allowed / allowed.sum(1, keepdims=True))[None], (k, 1, 1)))
        )

    def _start_coordinates(self, rows: Rows) -> Array:
        columns, codes = _outcomes_of(self._sizes(len(rows.x)))
        return jnp.where(rows.missing[columns], jnp.nan, _indicators_of(rows, columns, codes))

    def _start(self, params: CategoricalParams, statistics: Tallies, fixed: Fixed, active: Active) -> Any:
        outcomes = off_zero(statistics.outcomes, statistics.outcomes.sum(2, keepdims=True))
        return self._update(params, statistics._replace(outcomes=outcomes), fixed, active)

    def _kernel(self, params: CategoricalParams, fast: Fast, gaps: int) -> Kernel[Evaluation]:
        sizes = self._sizes_in(probs := self._publish(params).probs)
        if fast and not gaps:
            return _fast_kernel(probs, sizes)
        return outcome_kernel(log(probs, at_zero=IMPOSSIBLE), sizes, self.n_categories is None)

    def _fast_error(self, params: CategoricalParams) -> Array:
        if self._is_ragged:
            last = params.probs[:, np.cumsum(self.n_categories) - 1]
        else:
            last = _of_last(params.probs, self._sizes_in(params.probs))
        return -epsilon(last) * jnp.log(last).sum(1).min()

    def _update(self, params: CategoricalParams, statistics: Tallies, fixed: Fixed, active: Active) -> Any:
        if "probs" in fixed:
            return params
        tallies = statistics.outcomes
        if self.prior is not None:
            tallies = jnp.maximum(tallies + self.prior._pseudo_counts(tallies), 0)
        if not self._is_ragged:
            return CategoricalParams(_best_probs(params.probs, tallies, active))
        # Columns of about one size are updated together.
        sizes, probs = np.array(self.n_categories), params.probs
        firsts, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(sizes))
        for columns in (np.flatnonzero(classes == own) for own in np.unique(classes)):
            has_code = _has_code(tuple(sizes[columns]))
            places = firsts[columns][:, None] + np.where(has_code, np.arange(has_code.shape[1]), 0)
            old = jnp.where(has_code[None], params.probs[:, places], 0)
            new = _best_probs(old, tallies[:, :, : has_code.shape[1]][:, columns], active)
            probs = probs.at[:, places[has_code]].set(new[:, *np.nonzero(has_code)])
        return CategoricalParams(probs)

    def _log_prior(self, params: CategoricalParams, active: Active) -> Array | float:
        if self.prior is None:
            return 0.0
        params = self._publish(params)
        densities = self.prior._log_density(params.probs, params.probs > 0, floor=epsilon(params.probs))
        return jnp.where(active[:, None], densities, 0).sum()

    def _changes(self, old: CategoricalParams, new: CategoricalParams, shares: Array) -> list[Change]:
        return [
            relative_change(
                old.probs, new.probs, shares[:, None] if self._is_ragged else shares[:, None, None]
            )
        ]

    def _apply_step(self, params: CategoricalParams, steps: Steps, fixed: Fixed) -> CategoricalParams:
        if "probs" in fixed:
            return params
        probs = self._publish(params).probs
        return self._to_working(
            CategoricalParams(on_simplex(probs, epsilon(probs), probs > 0, steps.each(*probs.shape[1:])))
        )

    def _health(self, params: CategoricalParams, rows: Array) -> Health:
        return Health.of_bounded(hellinger(params.probs), len(rows), self._columns)

    def _profiles(self, published: Any, k: int, n_columns: int) -> list[Profile]:
        return [Profile("category", marginal=lambda i: Tabled(published.probs[:, i]), probs=published.probs)]

    def _sample(
        self, key: Array, params: CategoricalParams, labels: Array, covariates: Array | None
    ) -> Array:
        params = self._publish(params)

        def draw(block: tuple[Array, Array]) -> Array:
            quantiles, labels = block
            return jax.vmap(jax.vmap(inverse_cdf))(params.probs[labels], quantiles)[:, :, 0]

        quantiles = jax.random.uniform(key, (len(labels), params.probs.shape[1], 1), params.probs.dtype)
        return map_blocks(draw, (quantiles, labels), 2 * params.probs[0].size).astype(params.probs.dtype)

    def _fill(self, params: CategoricalParams, block: Rows, resp: Array) -> Array:
        return einsum("kdc,kn->dcn", self._publish(params).probs, resp).argmax(1).astype(resp.dtype)

    def _condition(self, params: CategoricalParams, row: Rows, kept: Array) -> tuple["Categorical", Any]:
        return Categorical(), CategoricalParams(self._publish(params).probs[:, kept])

    def _sizes(self, d: int) -> tuple[int, ...]:
        if isinstance(self.n_categories, int):
            return (self.n_categories,) * d
        if len(self.n_categories) != d:
            raise ValueError(
                f"n_categories has {len(self.n_categories)} entries for {d} column(s); give one each."
            )
        return self.n_categories

    def _sizes_in(self, table: Float[Array, "k d categories"]) -> tuple[int, ...]:
        """Without `n_categories`, every column is taken to be as wide as the parameters."""
        _, d, size = table.shape
        return self._sizes(d) if self.n_categories else (size,) * d

    def _with_seen(self, seen: Any) -> Self:
        return self._replace(_seen=seen, _n_seen=None if is_traced(seen) else tuple(seen.sum(1).tolist()))


def _best_probs(old: Float[Array, "k d categories"], tallies: Array, active: Active) -> Array:
    possible = old > 0
    tallies = jnp.where(possible, tallies, 0)
    informed = has_weight(tallies.sum(2, keepdims=True)) & active[:, None, None]
    return proportions(jnp.where(informed, tallies, old), epsilon(tallies) * possible.astype(tallies.dtype))


def outcome_kernel(
    logs: Float[Array, "k d categories"], sizes: tuple[int, ...], checks_codes: bool
) -> Kernel[Evaluation]:
    """The exact kernel: no term is positive, so nothing cancels.

    With `checks_codes`, a row with a code beyond `logs` gets NaN. Otherwise that cell counts as missing.
    """
    columns, codes = _outcomes_of(sizes)
    of_outcomes = logs[:, columns, codes]

    def evaluate(block: Rows) -> Evaluation:
        indicators = _indicators_of(block, columns, codes)
        log_prob = ruled_out(einsum("kt,tn->kn", of_outcomes, indicators))
        if checks_codes:
            log_prob = jnp.where((block.x >= logs.shape[2]).any(0, keepdims=True), jnp.nan, log_prob)
        return Evaluation(log_prob, lambda resp: Tallies(resp.sum(1), einsum("kn,tn->kt", resp, indicators)))

    def statistics(totals: Tallies) -> Tallies:
        return totals._replace(outcomes=jnp.zeros_like(logs).at[:, columns, codes].set(totals.outcomes))

    return Kernel(evaluate, 2 * len(logs), len(codes), statistics)


def _has_code(sizes: tuple[int, ...]) -> Bool[np.ndarray, "d categories"]:
    return np.arange(max(sizes)) < np.array(sizes)[:, None]


def _outcomes_of(sizes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The column and the code of every category, without padding."""
    return np.nonzero(_has_code(sizes))


def _indicators_of(block: Rows, columns: np.ndarray, codes: np.ndarray) -> Float[Array, "outcomes rows"]:
    """A missing cell equals no code."""
    return (block.x[columns] == codes.astype(block.x.dtype)[:, None]).astype(block.x.dtype)


def _of_last(probs: Float[Array, "k d categories"], sizes: tuple[int, ...]) -> Float[Array, "k d"]:
    return probs[:, np.arange(len(sizes)), np.array(sizes) - 1]


def _fast_kernel(probs: Float[Array, "k d categories"], sizes: tuple[int, ...]) -> Kernel[Evaluation]:
    """One feature less for each column: its last category is what the others leave."""
    columns, codes = _outcomes_of(tuple(size - 1 for size in sizes))
    log_last = jnp.log(_of_last(probs, sizes))
    log_odds = log(probs[:, columns, codes], at_zero=IMPOSSIBLE) - log_last[:, columns]

    def evaluate(block: Rows) -> Evaluation:
        indicators = _indicators_of(block, columns, codes)
        log_prob = ruled_out(einsum("kt,tn->kn", log_odds, indicators) + log_last.sum(1, keepdims=True))
        return Evaluation(log_prob, lambda resp: (resp.sum(1), einsum("tn,kn->tk", indicators, resp)))

    def statistics(totals: tuple[Array, Array]) -> Tallies:
        counts, others = totals
        outcomes = jnp.zeros_like(probs).at[:, columns, codes].set(others.T)
        left = jnp.maximum(counts[:, None] - outcomes.sum(2), 0)
        return Tallies(counts, outcomes.at[:, np.arange(len(sizes)), np.array(sizes) - 1].set(left))

    return Kernel(evaluate, 2 * len(probs), 2 * len(codes), statistics)


def _seen_codes(data: Inspection) -> np.ndarray:
    if is_traced(data.given.x):
        raise ValueError(
            "the categories cannot be read from traced data; pass lm.Categorical(n_categories=...)."
        )

    def tallies_of(given: Observations) -> np.ndarray:
        x, present = np.asarray(given.x), slice(None) if is_traced(given.weights) else given.weights > 0
        # Under traced weights, rows that may be absent have not been checked.
        columns = (x[:, column][present].astype(float) for column in data.columns)
        codes = (values[(values >= 0) & (values < MOST_CATEGORIES)].astype(np.intp) for values in columns)
        return _stacked([np.bincount(values, minlength=1) for values in codes])

    tallies = data.combined(tallies_of, lambda *both: _stacked(both).sum(0))
    for column, tally in zip(data.columns, tallies, strict=True):
        if tally.sum() > _FEW_ROWS and tally.max() == 1:
            raise ValueError(
                f"x has a different value in every row of {column_label(column, data.given.header)}, "
                "so it is an identifier and not a category; drop the column."
            )
    return tallies > 0


def _with_declared(seen: Bool[np.ndarray, "d categories"], data: Inspection) -> Any:
    if (header := data.given.header) is None:
        return seen
    declared = [np.array(header.declared_codes(column), np.intp) for column in data.columns]
    return _stacked([seen, _stacked([np.bincount(codes, minlength=1) for codes in declared])]).any(0)


def _stacked(tallies: Any) -> np.ndarray:
    """With zeros to make the last axes equal."""
    size = max(tally.shape[-1] for tally in tallies)
    return np.stack([np.pad(one, [(0, 0)] * (one.ndim - 1) + [(0, size - one.shape[-1])]) for one in tallies])
