"""Which parameters a fit holds at their given values."""

from collections.abc import Iterable
from typing import Any

import jax


class Fixed(frozenset[str]):
    """Paths such as "components.means". A branch is a member when all its leaves are."""

    def under(self, branch: str) -> "Fixed":
        """The paths below a branch, relative to it. The branch itself is ""."""
        return Fixed(path[len(branch) + 1 :] for path in self if f"{path}.".startswith(f"{branch}."))

    def restore(self, given: Any, params: Any) -> Any:
        """Published parameters with the fixed ones exactly as given, free of a round trip's rounding."""
        if not self:
            return params
        return jax.tree.map_with_path(lambda path, a, b: a if path_text(path) in self else b, given, params)


NOTHING = Fixed()


def checked_fixed(paths: Any, params: Any) -> Fixed:
    """The argument `fixed`, for published parameters or None."""
    paths = [paths] if isinstance(paths, str) else list(paths) if isinstance(paths, Iterable) else [paths]
    if not all(isinstance(path, str) for path in paths):
        raise TypeError(f'fixed must be paths such as ["components.means"], not {paths!r:.60}.')
    if paths and params is None:
        raise ValueError(
            "fixed keeps parameters at the values that init gives them, but there is no init; pass init too."
        )
    leaves: dict[str, set[str]] = {}
    for path, _ in jax.tree.leaves_with_path(params):
        for depth in range(1, len(path) + 1):
            leaves.setdefault(path_text(path[:depth]), set()).add(path_text(path))
    # To fix what the parameters leave out is to fix nothing.
    with_none = jax.tree.leaves_with_path(params, is_leaf=lambda node: node is None)
    absent = {path_text(path) for path, leaf in with_none if leaf is None}
    paths = [name for name in paths if name not in absent]
    for name in paths:
        if name not in leaves:
            raise ValueError(f"fixed has the unknown path {name!r:.60}; choose from {list(leaves)}.")
    held = set().union(*(leaves[name] for name in paths))
    return Fixed(name for name, below in leaves.items() if below <= held)


def path_text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
