"""Keep a caller's mesh and sharded types out of programs that place their own work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from latentmix.numerics.batching import is_tracing, on_default_device
from latentmix.numerics.compiling import compiled
from latentmix.numerics.pytree import some_leaves


def automatic(mesh: Any) -> Any:
    """The same mesh, concrete or abstract, with no axis that shows in the types of arrays."""
    kinds = (AxisType.Auto,) * len(mesh.axis_names)
    return (
        Mesh(mesh.devices, mesh.axis_names, kinds)
        if isinstance(mesh, Mesh)
        else mesh.update(axis_types=kinds)
    )


def along_all(mesh: Any, axis: int = 0) -> jax.P:
    """One axis of an array, split over every device."""
    return jax.P(*[None] * axis, mesh.axis_names)


def apart_from_context(function: Callable[[Any], Any], arguments: Any) -> Any:
    """`function(arguments)`, whatever mesh the caller has set, and however its arrays are typed."""
    if not is_tracing(arguments):
        with _without_mesh():
            return function(unrepeated(arguments))
    arrays, rebuilt = some_leaves(arguments, _is_array)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays.values())]
    explicit = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if explicit is None:
        return function(arguments)
    whole = NamedSharding(explicit, jax.P())
    return jax.sharding.auto_axes(lambda arrays: function(rebuilt(arrays)), out_sharding=whole)(arrays)


def unrepeated(tree: Any) -> Any:
    """With one ordinary copy of each array that is whole on several devices."""
    if not any(map(_is_on_every_device, jax.tree.leaves(tree))):
        return tree
    repeated, rebuilt = some_leaves(tree, _is_on_every_device)
    return rebuilt(on_default_device(repeated)) if repeated else tree


def on_each_device(function: Callable[[Any, Any], Any], mesh: Any, split: Any, shared: Any) -> Any:
    """`function` of each device's rows of `split`, whose result must be the same on all.

    Arrays that it closed over would keep a type that `shard_map` refuses, so they come in `shared`.
    """
    arrays, rebuilt = some_leaves(shared, _is_array)
    mapped = jax.shard_map(
        lambda own, arrays: function(own, rebuilt(arrays)),
        mesh=mesh,
        in_specs=(along_all(mesh), jax.P()),
        out_specs=jax.P(),
        check_vma=False,
    )
    return compiled()(mapped)(split, arrays)


def _without_mesh() -> AbstractContextManager[None]:
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    try:
        return jax.set_mesh(None)
    except ValueError:
        # Inside `grad` or `vmap`, the mesh cannot be changed.
        return nullcontext()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def _is_on_every_device(leaf: Any) -> bool:
    is_known = _is_array(leaf) and not isinstance(leaf, jax.core.Tracer)
    return is_known and leaf.sharding.num_devices > 1 and leaf.is_fully_replicated
