"""Data in parts of one shape: one on each device, or many that are streamed through the devices."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array

from latentmix.data.distributed.feed import Stream
from latentmix.data.distributed.processes import in_unison
from latentmix.data.layout.rows import Data, OnBatch, Rows, representatives
from latentmix.numerics.batching import is_traced, on_default_device, select, zeros_like_result
from latentmix.numerics.blocks import compensated_add
from latentmix.numerics.compiling import compiled
from latentmix.numerics.meshes import along_all
from latentmix.numerics.pytree import static

_OUTLINE_ROWS, _FEWEST_FROM_A_PART = 2**13, 32
# If the parts are sorted or drift, batches come from a sample of all of them, as large as this many parts.
_MIXED_PARTS = 8


class Parts(Data):
    held: Rows | Stream
    """Rows have each device's part in turn along their last axis."""
    mesh: Mesh | None = static()
    sampled: Any = None
    extremes: Any = None
    """`Rows` from every part, which `outlined` fills in: typical ones, and two that hold its limits."""
    lanes: int = static(default=1)
    view: Callable[[Rows], Rows] | None = static(default=None)
    is_on_device: bool = static(default=False)
    """Whether this is seen from inside `shard_map`."""
    are_alike: bool = static(default=True)
    """Whether minibatches may be drawn from one streamed part after another."""

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.held, Stream)

    @property
    def outline(self) -> Rows:
        return self.sampled

    @property
    def n_parts(self) -> int:
        return (self.held.turns if isinstance(self.held, Stream) else 1) * (
            self.mesh.size if self.mesh else 1
        )

    def reading(self, run: Callable[[], Any]) -> Any:
        return self.held.feed.reading(run) if isinstance(self.held, Stream) else run()

    def outlined(self) -> Self:
        sampled, extremes = self.reading(lambda: on_default_device(_outlines(self)))
        return self._replace(sampled=sampled, extremes=extremes)

    def agreed(self, tree: Any) -> Any:
        if self.mesh is None or is_traced(tree) or not self.mesh.is_multi_process:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, in_unison(self.mesh, lambda: leaves)[0])

    @property
    def has_whole_epochs(self) -> bool:
        return self.are_alike or self.n_parts <= _MIXED_PARTS

    def limits(self) -> Array:
        return self.extremes.limits()

    def mapped(self, function: Callable[[Rows], Rows]) -> Self:
        view = self.view
        return self._replace(
            sampled=function(self.sampled),
            extremes=function(self.extremes),
            view=function if view is None else lambda rows: function(view(rows)),
        )

    def total(self, function: Callable[[Rows], Any]) -> Any:
        return self._reduced(lambda part: (function(part), None))[0]

    def digest(
        self, function: Callable[[Rows], Any], stand_in: Callable[[Rows, int], Rows], size: int | None
    ) -> tuple[Any, Rows]:
        each = size and max(-(-size // self.n_parts), _FEWEST_FROM_A_PART)

        def on_part(part: Rows) -> tuple[Any, Rows]:
            return function(part), part if each is None or len(part.weights) <= each else stand_in(part, each)

        total, stand_ins = self._reduced(on_part)
        return total, _joined(stand_ins)

    def over_batches(self, function: OnBatch, carry: Any, size: int, key: Array) -> Any:
        """Each device draws its share of a batch from its own part, if the parts are alike."""
        if not self.are_alike:
            drawing, key = jax.random.split(key)
            return self._mixed(drawing).over_batches(function, carry, size, key)
        total_weight, devices = self.sampled.weights.sum(), self.mesh.size if self.mesh else 1

        def on_device(inside: Parts) -> Any:
            def on_part(carry: Any, index: Array, part: Rows) -> Any:
                def on_batch(carry: Any, batch: Rows, share: Array) -> Any:
                    return function(carry, inside._replace(held=batch, view=None), share)

                part, own_key = inside._seen(part), jax.random.fold_in(key, index * devices + inside._device)
                share = inside._summed(part.weights.sum()) / total_weight
                return part.over_batches(
                    on_batch, carry, -(-size // devices), own_key, share, inside._highest
                )

            if isinstance(inside.held, Rows):
                return on_part(carry, jnp.int32(0), inside.held)
            return inside.held.fold(
                on_part, carry, inside._device, lambda flag: inside._highest(jnp.int32(~flag)) == 0
            )

        return self._on_devices(on_device)

    def _mixed(self, key: Array) -> Rows:
        """In one pass, the same random share of every part: all of it, unless there are many."""

        def on_part(part: Rows) -> tuple[None, Rows]:
            units = len(part.weights) if part.tracks is None else part.tracks.count * part.tracks.depth
            return None, part.one_batch(-(-units * _MIXED_PARTS // self.n_parts), key)

        return _joined(self._reduced(on_part)[1])._replace(lanes=self.lanes)

    def _reduced(self, function: Callable[[Rows], tuple[Any, Any]]) -> tuple[Any, Any]:
        """The total of the first results, and the second ones stacked."""

        @compiled()
        def on_part(part: Rows) -> Any:
            # Rows of zero weight are overwritten by a row with weight. A part with no such row may hold
            # anything, so its result is replaced by zeros.
            result = function(self._seen(part))
            # `zeros_like` fails here on a line search's gradient, whose sharding is from outside `shard_map`.
            zeros = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), jnp.result_type(leaf)), result)
            return select((part.weights != 0).any(), result, zeros)

        def on_device(inside: Parts) -> tuple[Any, Any]:
            if isinstance(inside.held, Rows):
                total, each = on_part(inside.held)
                stacked = jax.tree.map(lambda leaf: leaf[None], each)
            else:
                total, stacked = _over_stream(inside.held, on_part, inside._device)
            if self.mesh is not None:
                stacked = jax.lax.all_gather(stacked, self.mesh.axis_names, tiled=True)
            return inside._summed(total), stacked

        return self._on_devices(on_device)

    def _seen(self, part: Rows) -> Rows:
        part = part._replace(lanes=self.lanes, is_part=True)
        return part if self.view is None else self.view(part)

    def _on_devices(self, function: Callable[["Parts"], Any]) -> Any:
        """The result must be the same on all."""
        if self.mesh is None or self.is_on_device:
            return function(self)
        specs = jax.tree.map(
            lambda leaf: along_all(self.mesh, leaf.ndim - 1) if leaf.ndim else jax.P(), self.held
        )
        mapped = jax.shard_map(
            lambda held: function(self._replace(held=held, is_on_device=True)),
            mesh=self.mesh,
            in_specs=(specs,),
            out_specs=jax.P(),
            check_vma=False,
        )
        return compiled()(mapped)(self.held)

    @property
    def _device(self) -> Array:
        return jnp.int32(0) if self.mesh is None else jax.lax.axis_index(self.mesh.axis_names)

    def _summed(self, tree: Any) -> Any:
        """Over the devices, as one message."""
        if self.mesh is None or not jax.tree.leaves(tree):
            return tree
        vector, unravel = ravel_pytree(tree)
        return unravel(jax.lax.psum(vector, self.mesh.axis_names))

    def _highest(self, value: Array) -> Array:
        return value if self.mesh is None else jax.lax.pmax(value, self.mesh.axis_names)


def _over_stream(
    stream: Stream, function: Callable[[Rows], tuple[Any, Any]], device: Array
) -> tuple[Any, Any]:
    def add(carry: Any, index: Array, part: Rows) -> Any:
        (running, stacked), (term, each) = carry, function(part)
        return compensated_add(running, term), jax.tree.map(lambda a, b: a.at[index].set(b), stacked, each)

    zeros, each = zeros_like_result(lambda: function(stream.blank))
    stacked = jax.tree.map(lambda leaf: jnp.zeros((stream.turns, *leaf.shape), leaf.dtype), each)
    (total, _), stacked = stream.fold(add, ((zeros, zeros), stacked), device, lambda flag: flag)
    return total, stacked


@compiled(data="parts", is_brief=True)
def _outlines(parts: Parts) -> tuple[Rows, Rows]:
    each = max(-(-_OUTLINE_ROWS // parts.n_parts), _FEWEST_FROM_A_PART)

    def on_part(part: Rows) -> tuple[None, tuple[Rows, Rows]]:
        part = part._replace(tracks=None)
        covariates = None if part.covariates is None else part.of_covariates().limits().T
        extremes = Rows.unweighted(part.limits().T, covariates=covariates, gaps=part.gaps)
        if len(part.weights) <= each:
            return None, (part, extremes)
        drawn = part.take(representatives(part.weights, each))
        return None, (drawn._replace(weights=jnp.full(each, part.weights.sum() / each)), extremes)

    sampled, extremes = parts._reduced(on_part)[1]
    return _joined(sampled), _joined(extremes)


def _joined(stacked: Rows) -> Rows:
    """One table of stacked ones, whose tracks lie side by side. Rows of zero weight copy a real one."""
    tracks, (n_parts, size) = stacked.tracks, stacked.weights.shape
    count = size if tracks is None else tracks.count

    def side_by_side(leaf: Array) -> Array:
        grids = leaf.reshape(*leaf.shape[:-1], size // count, count)
        return jnp.moveaxis(grids, 0, -2).reshape(*leaf.shape[1:-1], -1)

    rows = jax.tree.map(side_by_side, stacked)._replace(lanes=1, is_part=False)
    present = rows.weights > 0
    x, covariates = jax.tree.map(
        lambda leaf: jnp.where(present[None], leaf, leaf[:, present.argmax(), None]),
        (rows.x, rows.covariates),
    )
    if rows.tracks is not None:
        present = rows.tracks.weights > 0
        if rows.tracks.covariates_at_gaps and covariates is not None:
            covariates = jnp.where(present[None], rows.covariates, covariates)
        tracks = rows.tracks._replace(starts=rows.tracks.starts | ~present, count=n_parts * count)
    labels = None if rows.labels is None else jnp.where(present, rows.labels, -1)
    return rows._replace(x=x, covariates=covariates, labels=labels, tracks=tracks)
