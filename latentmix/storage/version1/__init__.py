"""The frozen reader of version 1. It rewrites a file's description and arrays as those of version 2.

It knows the old records by their tags and fields alone, so no change to the library's classes can touch it.
"""

from typing import Any

from latentmix.storage.archive import Arrays
from latentmix.storage.version1.checkpoints import convert_state
from latentmix.storage.version1.records import MIGRATIONS

_CONVERSIONS = MIGRATIONS | {"state": convert_state}
_RENAMED = {
    "kmeans_with_gaps": "kmeans",
    "variational_mixture": "variational",
    "variational_hmm": "variational",
}
# A checkpoint lists the arguments of its model and families. These have gained some at the end.
_LAST_ARGUMENTS: dict[str, list[Any]] = {
    "mixture": [None],
    "hmm": [None, "free"],
    "kmeans": ["euclidean"],
    "state_space": [None, None, "free", None, None, None],
    "von_mises_fisher": ["free"],
}


def migrate(node: Any, arrays: Arrays) -> None:
    """Rewrite a node of the description in place, with everything under it. Inner records come first."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        migrate(child, arrays)
    match node:
        case {"type": str(tag), "fields": dict(fields)}:
            if tag in _CONVERSIONS:
                _CONVERSIONS[tag](fields, arrays)
            node["type"] = _RENAMED.get(tag, tag)
        case {"class": str(tag)}:
            node["class"] = _RENAMED.get(tag, tag)
        case [{"class": str(tag)}, *_] if tag in _LAST_ARGUMENTS:
            node.extend(_LAST_ARGUMENTS[tag])
