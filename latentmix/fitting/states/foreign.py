"""Parts of a loaded tree whose types belong to other code, and the comparison that gives them back."""

from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.families.custom.subclassing import UserClass, settings_of
from latentmix.numerics.pytree import Record, static
from latentmix.parameters.fixed import path_text


@final
class Foreign(Record):
    """The arrays of a pytree whose type a file cannot hold, such as optax's state or a user's network."""

    name: str = static()
    """Of the type. It is only ever compared."""
    layout: tuple[str, ...] = static()
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Any) -> "Foreign":
        found = jax.tree.leaves_with_path(tree)
        layout = settings_of(tree) if isinstance(tree, UserClass) else [path_text(path) for path, _ in found]
        return cls(type(tree).__name__, tuple(layout), tuple(leaf for _, leaf in found))

    def filled(self, like: Any, where: str) -> Any:
        """The arrays in the structure of `like`."""
        other = Foreign.of(like)
        if (self.name, self.layout, len(self.leaves)) != (other.name, other.layout, len(other.leaves)):
            raise ValueError(f"{where} was saved as {self!r:.200}, not {other!r:.200}")
        return jax.tree.unflatten(jax.tree.structure(like), self.leaves)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.layout)})"


def has_foreign(tree: Any) -> bool:
    return any(map(_is_foreign, jax.tree.leaves(tree, is_leaf=_is_foreign)))


def conformed(tree: Any, like: Any, where: str, batch: tuple[int, ...] = ()) -> Any:
    """`tree` with its foreign parts filled in, if it has the structure and shapes of `like` after `batch`."""
    if isinstance(tree, Foreign):
        tree = tree.filled(like, where)
    if jax.tree_util.all_leaves([like]):
        wanted = _kind(like), (*batch, *np.shape(like))
        if not jax.tree_util.all_leaves([tree]) or (_kind(tree), np.shape(tree)) != wanted:
            raise ValueError(f"{where} must be {wanted[0]} of shape {wanted[1]}, not {_summary(tree)}")
        return tree
    (children, structure), (others, expected) = _children(tree), _children(like)
    if structure != expected:
        raise ValueError(f"{where} must be {_summary(like)} that suits the model, not this {_summary(tree)}")
    return structure.unflatten(
        conformed(child, other, f"{where}.{path_text(path)}", batch)
        for (path, child), (_, other) in zip(children, others, strict=True)
    )


def abstract(tree: Any, batch: tuple[int, ...] = ()) -> Any:
    """The shapes and types of one lane."""

    def lane(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if np.shape(leaf)[: len(batch)] != batch:
            raise ValueError(f"{path_text(path)} has shape {np.shape(leaf)} in a batch of shape {batch}")
        dtype, is_weak = jax.dtypes.result_type(leaf), type(leaf) in (int, float)
        return jax.ShapeDtypeStruct(np.shape(leaf)[len(batch) :], dtype, weak_type=is_weak)

    return jax.tree.map_with_path(lane, tree)


def _is_foreign(node: Any) -> bool:
    return isinstance(node, Foreign)


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _kind(leaf: Any) -> str:
    dtype = jax.dtypes.result_type(leaf)
    return "booleans" if dtype == np.bool_ else "integers" if jnp.issubdtype(dtype, jnp.integer) else "floats"


def _summary(node: Any) -> str:
    if hasattr(node, "dtype"):
        return f"{_kind(node)} of shape {node.shape}"
    return "None" if node is None else type(node).__name__.lstrip("_")
