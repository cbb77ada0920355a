"""Read, add and drop the arrays that a description's nodes refer to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentmix.storage.archive import Arrays

Fields = dict[str, Any]
Migration = Callable[[Fields, Arrays], None]


def array_of(node: Any, arrays: Arrays) -> np.ndarray:
    if node["array"] not in arrays:
        raise ValueError(f"the array {node['array']!r:.60} is missing")
    return arrays[node["array"]]


def new_node(array: Any, arrays: Arrays) -> dict[str, str]:
    """Add an array, under a name that `save` never gives."""
    name = next(name for number in range(len(arrays) + 1) if (name := f"migrated {number}") not in arrays)
    arrays[name] = np.asarray(array)
    return {"array": name}


def drop(node: Any, arrays: Arrays) -> None:
    """Remove every array under a node, as a file may hold none that is unused."""
    match node:
        case {"array": str(name)} | {"bfloat16": str(name)}:
            del arrays[name]
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                drop(child, arrays)
