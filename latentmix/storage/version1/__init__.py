"""Bring the description and the arrays of a version 1 file to the current format."""

from typing import Any

from latentmix.storage.archive import Arrays
from latentmix.storage.version1 import fits, models, runs

# From a record's tag to the function that rewrites its fields in place. Inner records come first.
_MIGRATIONS = fits.MIGRATIONS | models.MIGRATIONS | runs.MIGRATIONS


def migrate(node: Any, arrays: Arrays) -> None:
    """Rewrite a node of the description in place, with everything under it."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        migrate(child, arrays)
    match node:
        case {"type": str(tag), "fields": dict(fields)} if tag in _MIGRATIONS:
            _MIGRATIONS[tag](fields, arrays)
        case [{"class": "mixture"}, *_]:
            # A checkpoint lists its model's arguments, which now end with `weights_on`.
            node.append(None)
