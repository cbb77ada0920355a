"""Read, add and drop the arrays that a description's nodes refer to."""

from collections.abc import Callable
from itertools import count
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
    name = next(name for number in count() if (name := f"migrated {number}") not in arrays)
    arrays[name] = np.asarray(array)
    return {"array": name}


def drop(node: Any, arrays: Arrays, kept: Any = None) -> None:
    """Remove the arrays under a node, but for those under `kept`. A file may hold none that is unused."""
    for name in _names_in(node) - _names_in(kept):
        array_of({"array": name}, arrays)
        del arrays[name]


def _names_in(node: Any) -> set[str]:
    match node:
        case {"array": str(name)} | {"bfloat16": str(name)}:
            return {name}
        case dict() | list():
            return set().union(*map(_names_in, node.values() if isinstance(node, dict) else node))
    return set()
