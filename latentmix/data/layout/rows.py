"""Weighted rows in the layout that kernels read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.data.layout.batches import Epoch, draw_epoch
from latentmix.data.layout.sparse import Sparse, weighted_sums
from latentmix.data.layout.tracks import Tracks
from latentmix.numerics.batching import any_lane
from latentmix.numerics.blocks import cut, map_blocks, sum_blocks
from latentmix.numerics.compiling import compiled
from latentmix.numerics.linalg import inner
from latentmix.numerics.probability import inverse_cdf, safe_counts
from latentmix.numerics.pytree import Record, static

GOLDEN_RATIO = (5**0.5 - 1) / 2
_FEW_ROWS = 1024
_WINDOW_STEPS = 256

OnBatch = Callable[[Any, Any, Float[Array, ""]], Any]
"""From what is carried, a batch and the share of the data that it is, to what is carried on."""


class Data(Record, ABC):
    """All the rows of a fit, wherever they are. They are reached only by adding up what each part gives."""

    @abstractmethod
    def total(self, function: Callable[["Rows"], Any]) -> Any:
        """The sum of `function` over the parts."""

    @abstractmethod
    def mapped(self, function: Callable[["Rows"], "Rows"]) -> Self:
        """The same data with a function of single rows applied to it."""

    @property
    @abstractmethod
    def outline(self) -> "Rows":
        """Rows at hand with about the same weighted distribution."""

    @abstractmethod
    def limits(self) -> Float[Array, "2 columns"]:
        """Each column's lowest and highest observed value, or NaN if it has none."""

    @abstractmethod
    def digest(
        self, function: Callable[["Rows"], Any], stand_in: Callable[["Rows", int], "Rows"], size: int | None
    ) -> tuple[Any, "Rows"]:
        """In one pass, a total, and rows at hand: all of them, or about `size` in the parts' stand-ins."""

    @abstractmethod
    def over_batches(self, function: OnBatch, carry: Any, size: int, key: Array) -> Any:
        """One epoch of random minibatches, each weighted to stand for all the data."""

    @property
    def is_streamed(self) -> bool:
        return False

    def reading(self, run: Callable[[], Any]) -> Any:
        """`run()`, which may pass over the rows. It must wait for the results of its programs."""
        return run()

    def agreed(self, tree: Any) -> Any:
        """What the first process has, where several share the data."""
        return tree

    @property
    def has_whole_epochs(self) -> bool:
        """Whether an epoch's minibatches hold every row, rather than a random share of them."""
        return True

    def sorted_by_gaps(self) -> Self:
        return self

    def without_partition(self) -> Self:
        return self

    def sum(self, function: Callable[..., Any], *, per_lane: int, shared: int = 0) -> Any:
        return self.total(lambda part: part.sum(function, per_lane=per_lane, shared=shared))

    def of_columns(self, columns: tuple[int, ...]) -> Self:
        def narrowed(rows: Rows) -> Rows:
            return rows._replace(x=take_columns(rows.x, columns), gaps=min(rows.gaps, len(columns)))

        return self.mapped(narrowed)

    def means(self) -> Float[Array, "columns"]:
        """The weighted mean of each column's observed cells."""

        def on_block(block: Rows) -> tuple[Array, Array]:
            shares = (block.weights / total)[None]
            return inner(block.filled(), shares, 1), inner(block.observed, shares, 1)

        total = self.outline.weights.sum()
        if self.outline.is_sparse:
            return self.sum(lambda block: weighted_sums(block.weights[None] / total, block.x)[0], per_lane=0)
        sums, counts = self.sum(on_block, per_lane=0, shared=2 * len(self.outline.x))
        return sums / safe_counts(counts)


class Rows(Data):
    """A data set in one array, or some of one. Rows lie on the last axis, along which kernels vectorise."""

    x: Float[Array, "columns rows"]
    """Or a `Sparse`, for a model that takes one."""
    weights: Float[Array, "rows"]
    covariates: Float[Array, "covariates rows"] | None = None
    labels: Int[Array, "rows"] | None = None
    """Known components, or -1."""
    gaps: int = static(default=0)
    """A bound on the missing cells of a row. For traced data, it is the number of columns."""
    lanes: int = static(default=1)
    """How many restarts read these rows at once. More of them get shorter blocks."""
    tracks: Tracks | None = None
    """For sequences. A missing step has no weight as a row, so families never see one."""
    partition: Int[Array, "rows"] | None = None
    """The components to start from."""
    is_part: bool = static(default=False)
    """Whether the statistics of these rows will be added to those of others."""

    @classmethod
    def unweighted(cls, x: Float[Array, "columns rows"], **others: Any) -> "Rows":
        return cls(x, jnp.ones(x.shape[1], x.dtype), **others)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.x, Sparse)

    @property
    def missing(self) -> Bool[Array, "columns rows"]:
        """Constantly false for complete data, so that masks compile to nothing."""
        return jnp.isnan(self.x) if self.gaps else jnp.zeros(self.x.shape, bool)

    @property
    def observed(self) -> Float[Array, "columns rows"]:
        """One for an observed cell, and zero for a missing one."""
        return (~self.missing).astype(self.x.dtype)

    @property
    def is_known(self) -> Bool[Array, "columns rows"]:
        """The observed cells of the rows that have weight."""
        return ~self.missing & (self.weights > 0)[None]

    @property
    def starting_labels(self) -> Int[Array, "rows"]:
        assert self.partition is not None
        return (
            self.partition
            if self.labels is None
            else jnp.where(self.labels >= 0, self.labels, self.partition)
        )

    def filled(self, value: Any = 0) -> Float[Array, "columns rows"]:
        return jnp.where(self.missing, value, self.x) if self.gaps else self.x

    def with_gaps_in(self, x: Float[Array, "columns rows"]) -> "Rows":
        """Other values, which are missing where these are."""
        return self._replace(x=jnp.where(self.missing, jnp.nan, x))

    def means_and_deviations(self) -> tuple[Float[Array, "columns"], Float[Array, "columns"]]:
        """Of each column's observed cells. A constant column has a deviation of one."""
        means = self.means()
        variances = self._replace(x=(self.x - means[:, None]) ** 2).means()
        return means, jnp.sqrt(jnp.where(variances > 0, variances, 1))

    def take(self, index: Int[Array, "n"] | slice) -> "Rows":
        return cut(lambda leaf: leaf[..., index], self)

    def total(self, function: Callable[["Rows"], Any]) -> Any:
        return function(self)

    def mapped(self, function: Callable[["Rows"], "Rows"]) -> "Rows":
        return function(self)

    @property
    def outline(self) -> "Rows":
        return self

    def digest(
        self, function: Callable[["Rows"], Any], stand_in: Callable[["Rows", int], "Rows"], size: int | None
    ) -> tuple[Any, "Rows"]:
        return function(self), self

    def over_batches(
        self,
        function: OnBatch,
        carry: Any,
        size: int,
        key: Array,
        share: Any = 1.0,
        agreed: Callable[[Array], Array] = jnp.asarray,
    ) -> Any:
        """These rows may be only a `share` of the data. For `agreed`, see `draw_epoch`."""
        epoch = draw_epoch(self.weights, self.tracks, size, key, agreed)
        share = share / epoch.n_batches.astype(self.x.dtype)

        def on_batch(number: Array, carry: Any) -> Any:
            return function(carry, self._batch(epoch, number, 1 / share), share)

        return jax.lax.fori_loop(jnp.int32(0), epoch.n_batches, on_batch, carry)

    def one_batch(self, size: int, key: Array) -> "Rows":
        """A batch that is weighted to stand for these rows."""
        epoch = draw_epoch(self.weights, self.tracks, size, key, lambda count: jnp.maximum(count, 1))
        return self._batch(epoch, jnp.int32(0), epoch.n_batches.astype(self.x.dtype))

    def _batch(self, epoch: Epoch, number: Array, factor: Array) -> "Rows":
        drawn, factors = epoch.draw(number, factor)
        rows = self.take(drawn)
        tracks = rows.tracks and rows.tracks._replace(weights=rows.tracks.weights * factors, count=epoch.size)
        return rows._replace(weights=rows.weights * factors, tracks=tracks, is_part=True)

    @property
    def row_weight(self) -> Float[Array, ""]:
        return row_weight(*self.weight_sums())

    def weight_sums(self) -> tuple[Array, Array, Array]:
        """The total, and how many are positive and how many fractional."""
        flags = self.weights > 0, self.weights != jnp.round(self.weights)
        n_present, n_fractional = (flag.sum().astype(self.weights.dtype) for flag in flags)
        return self.weights.sum(), n_present, n_fractional

    def without_partition(self) -> "Rows":
        return self._replace(partition=None)

    def of_covariates(self) -> "Rows":
        assert self.covariates is not None
        return Rows(self.covariates, self.weights)

    def sorted_by_gaps(self) -> "Rows":
        """Complete rows first, so that most blocks hold none but those, or rows with equally many gaps."""
        is_worthwhile = self.gaps and self.tracks is None and len(self.weights) > _FEW_ROWS
        return _sorted_by_gaps(self) if is_worthwhile else self

    def in_windows(self, size: int) -> "Rows":
        """About `size` steps of sequences, in evenly spread stretches that each start afresh."""
        assert self.tracks is not None
        count, slots = self.tracks.count, len(self.weights)
        length = min(_WINDOW_STEPS, slots // count)
        per_track, n_windows = slots // count // length, max(size // length, 1)
        firsts = (np.arange(per_track)[None] * length * count + np.arange(count)[:, None]).ravel()
        totals = self.weights[: per_track * length * count].reshape(per_track, length, count).sum(1).T.ravel()
        drawn = representatives(totals, n_windows)
        windows = self.take((jnp.asarray(firsts)[drawn][None] + count * np.arange(length)[:, None]).ravel())
        assert windows.tracks is not None
        factors = jnp.tile(self.weights.sum() / (n_windows * totals[drawn]), length)
        starts = windows.tracks.starts.at[:n_windows].set(True)
        tracks = Tracks(
            windows.tracks.weights * factors, starts, windows.tracks.progress, n_windows, 1, False
        )
        return windows._replace(weights=windows.weights * factors, tracks=tracks)

    def sum(
        self,
        function: Callable[..., Any],
        *per_row: Array,
        per_lane: int,
        shared: int = 0,
        is_light: bool = False,
    ) -> Any:
        """Sum `function(block, *blocks_of_per_row)` over blocks.

        `per_lane` and `shared` count the temporaries of one row: those that each restart
        needs for itself, and those that serve all. For `is_light`, see `block_rows`.
        """

        def on_block(arrays: Any, fresh: Array) -> Any:
            block, rest = arrays
            return function(block._replace(weights=jnp.where(fresh, block.weights, 0)), *rest)

        if self.is_sparse:
            # Sparse blocks are kept long: a short one has so few cells that its sums for every column would
            # be most of the work.
            return sum_blocks(on_block, (self, per_row), self.lanes, is_light=True)
        return sum_blocks(on_block, (self, per_row), per_lane * self.lanes + shared, is_light)

    def map(self, function: Callable[[Array], Array], *, per_lane: int) -> Array:
        """`function(block.x)` over blocks, for results with rows on their last axis."""
        return map_blocks(function, self.x, per_lane * self.lanes, axis=-1)

    def limits(self) -> Float[Array, "2 columns"]:
        extremes = jnp.stack([self.filled(jnp.inf).argmin(1), self.filled(-jnp.inf).argmax(1)])
        return self.x[jnp.arange(len(self.x))[None], extremes]


def tracks_of(rows: Rows) -> Tracks:
    assert rows.tracks is not None
    return rows.tracks


def mean_length(rows: Data) -> Float[Array, ""]:
    """Of the sequences, by weight."""
    steps, sequences = rows.total(
        lambda part: (tracks_of(part).weights.sum(), tracks_of(part).first_weights.sum())
    )
    return steps / sequences


def row_weight(total: Array, n_present: Array, n_fractional: Array) -> Float[Array, ""]:
    """The weight that counts as one row: one if the weights are frequencies, else their mean."""
    return jnp.where(n_fractional == 0, 1, total / n_present)


def representatives(weights: Float[Array, "rows"], count: int) -> Int[Array, "count"]:
    """One row from each of `count` strata of equal weight.

    Strata cover a table that is sorted by cluster, and uneven offsets one that is periodic.
    """
    strata = np.arange(count)
    quantiles = (strata + (0.5 + strata * GOLDEN_RATIO) % 1) / count
    return inverse_cdf(weights, jnp.asarray(quantiles, weights.dtype))


def take_columns(array: Any, columns: tuple[int, ...]) -> Any:
    """Index the first axis, by a slice where that will do: it copies nothing."""
    first, n = columns[0], len(columns)
    return array[first : first + n] if columns == tuple(range(first, first + n)) else array[np.array(columns)]


@compiled()
def _sorted_by_gaps(rows: Rows) -> Rows:
    counts = rows.missing.sum(0)
    return jax.lax.cond(any_lane(counts.any()), lambda: rows.take(jnp.argsort(counts)), lambda: rows)
