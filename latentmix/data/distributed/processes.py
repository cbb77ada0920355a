"""What the processes of one mesh tell each other outside compiled code."""

import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from latentmix.numerics.meshes import automatic


def checked_mesh(mesh: Any) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise TypeError(f'mesh must be a mesh, such as jax.make_mesh((4,), ("rows",)), not {mesh!r:.60}.')
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise ValueError("the mesh must have devices of every process, or of this one alone.")
    return automatic(mesh)


def mesh_of(devices: list[Any]) -> Mesh:
    return checked_mesh(Mesh(np.array(devices), ("devices",)))


def in_unison(mesh: Mesh | None, function: Callable[[], Any]) -> list[Any]:
    """The result of `function` in each process. If one raises they all do, so that none is left waiting."""
    if mesh is None or not mesh.is_multi_process:
        return [function()]
    try:
        result = function()
    except BaseException as error:
        _gathered((None, f"{type(error).__name__}: {error}"))
        raise
    outcomes = _gathered((result, None))
    for process, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise ValueError(f"process {process} stopped with {failure}")
    return [result for result, _ in outcomes]


def _gathered(value: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    # The size is rounded up to a power of two, so that few programs are compiled.
    size = 1 << int(process_allgather(np.int32(len(message))).max()).bit_length()
    return [
        pickle.loads(row.tobytes()) for row in process_allgather(np.pad(message, (0, size - len(message))))
    ]
