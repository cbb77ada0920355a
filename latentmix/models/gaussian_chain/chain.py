"""A linear-Gaussian chain with its evidence, laid out as in `data.layout.tracks`.

A track is a run of steps that is filtered in sequence, beside the other tracks. A slot is a step of one.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from latentmix.data.layout.tracks import Tracks
from latentmix.models.gaussian_chain.roots import Rooted, where_tracks
from latentmix.models.gaussian_chain.steps import Evidence, Transition
from latentmix.numerics.pytree import Record, some_leaves, static


class Chain(Record):
    """Every array has slots on its last axis, or length one there if it is the same at every step."""

    first: Rooted
    """The state at a step that starts a sequence."""
    transition: Transition
    """Into any other step."""
    evidence: Evidence
    is_seen: Bool[Array, "#slots"]
    starts: Bool[Array, "#slots"]
    count: int = static()
    """The number of tracks."""
    is_cut: bool = static()
    span: int | None = static()
    """Both are as in `Tracks`."""

    @classmethod
    def of(
        cls, first: Rooted, transition: Transition, evidence: Evidence, is_seen: Array, tracks: Tracks
    ) -> Self:
        """A sequence that continues starts from its belief, in place of `first`."""
        first = first if tracks.first is None else tracks.first
        if first.diffuse is not None:
            never = jnp.zeros((len(first.mean), 1), bool)
            transition = transition._replace(push=transition.push._replace(diffuse=never))
        return cls(
            first, transition, evidence, is_seen, tracks.starts, tracks.count, tracks.is_cut, tracks.span
        )

    @property
    def n_steps(self) -> int:
        return self.evidence.values.shape[-1] // self.count

    @property
    def entering(self) -> Transition:
        """The transition, with the first state as the push at a start."""
        return self.transition._replace(push=where_tracks(self.starts, self.first, self.transition.push))

    @property
    def placeholder(self) -> Rooted:
        """A state that stands before a start, where nothing reads it."""
        state = Rooted.white(len(self.first.mean), self.first.mean.dtype)
        return state._replace(diffuse=self.transition.push.diffuse)

    @property
    def n_covariance_tracks(self) -> int:
        """How many tracks have covariances of their own: all, or one for all."""
        leaves = self.first.root, self.transition.matrix, self.evidence.matrix, self.starts
        return self.count if max(leaf.shape[-1] for leaf in leaves) > 1 else 1

    def walked(self, step: Callable[[Any, "Chain"], tuple[Any, Any]], carried: Any) -> tuple[Any, Any]:
        """`lax.scan` over the steps, each of which is a chain of one step."""
        varying, rebuilt = by_slot(self)

        def on_step(carried: Any, own: Any) -> tuple[Any, Any]:
            return step(carried, rebuilt(own))

        # A gradient would otherwise keep every temporary of every step.
        grids = jax.tree.map(lambda leaf: jnp.moveaxis(by_step_and_track(leaf, self.count), -2, 0), varying)
        return jax.lax.scan(jax.checkpoint(on_step, prevent_cse=False), carried, grids, length=self.n_steps)


def by_slot(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The leaves that differ between slots, and a function that rebuilds the tree around others."""
    return some_leaves(tree, lambda leaf: leaf.shape[-1] > 1)


def by_step_and_track(leaf: Array, count: int) -> Array:
    """From (..., #slots) to (..., #steps, #tracks)."""
    slots = leaf.shape[-1]
    return leaf[..., None] if slots == 1 else leaf.reshape(*leaf.shape[:-1], slots // count, count)


def of_tracks(tree: Any, count: int, index: Int[Array, "some"]) -> Any:
    """The slots of only these tracks."""

    def taken(leaf: Array) -> Array:
        plane = by_step_and_track(leaf, count)[..., index]
        return plane.reshape(*leaf.shape[:-1], plane.shape[-2] * len(index))

    varying, rebuilt = by_slot(tree)
    return rebuilt(jax.tree.map(taken, varying))
