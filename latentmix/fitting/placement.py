"""Decide from `x`, `mesh` and `shard` what is spread over which devices."""

from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from latentmix.data.distributed.processes import checked_mesh, mesh_of
from latentmix.data.distributed.shards import is_sharded, repeats_across_processes, row_devices, row_shards
from latentmix.data.distributed.sources import is_streamed
from latentmix.data.input.arrays import checked_choice
from latentmix.models.base.model import Model
from latentmix.numerics.meshes import automatic


class Placement(NamedTuple):
    x: Any
    row_mesh: Mesh | None = None
    restart_mesh: Mesh | None = None


def chosen_mesh(model: Model, x: Any, mesh: Any) -> Any:
    """The one that is given, or the one that the type of a traced `x` shows its rows to be split over."""
    if mesh is not None:
        return checked_mesh(mesh)
    if (
        isinstance(x, jax.core.Tracer)
        and not model._inputs.is_sequential
        and any(jax.typeof(x).sharding.spec[:1])
    ):
        return automatic(jax.typeof(x).sharding.mesh)
    return None


def checked_placement(model: Model, x: Any, mesh: Any, shard: Any) -> Placement:
    checked_choice(shard, "shard", ("rows", "restarts"))
    if isinstance(mesh, AbstractMesh) and is_sharded(x):
        # Under `grad` alone, the values of x are known after all.
        mesh = automatic(x.sharding.mesh)
    if is_sharded(x) and shard == "rows" and repeats_across_processes(x):
        raise ValueError(
            "x has the same rows in several processes; shard its rows over every axis of the mesh."
        )
    if is_sharded(x) and len(row_devices(x)) == 1:
        # Every device has all the rows, so this process's copy is an ordinary array.
        (x,) = row_shards(x)
    if shard == "rows":
        return Placement(x, mesh_of(row_devices(x)) if mesh is None and is_sharded(x) else mesh)
    if mesh is None:
        raise ValueError('shard="restarts" needs the devices; pass mesh=jax.make_mesh(...).')
    if is_sharded(x) or is_streamed(x, model._inputs.is_sequential):
        raise ValueError('shard="restarts" puts all rows on every device; load x whole, or use shard="rows".')
    return Placement(x, None, mesh)
