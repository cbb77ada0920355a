"""Immutable records that are pytrees."""

import dataclasses
import reprlib
from collections.abc import Callable, KeysView, ValuesView
from typing import Any, Literal, Self, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Mark a field as part of the pytree's structure: a new value compiles a new program."""
    return dataclasses.field(metadata={"static": True}, **options)


def resolved(*, is_static: bool = False, shown: bool = False, init: Literal[False] = False) -> Any:
    """Mark a field that a fit fills in. It is no argument, and equality ignores it."""
    metadata = {"static": is_static}
    return dataclasses.field(default=None, init=init, repr=shown, compare=False, metadata=metadata)


def unsaved(*, is_static: bool = True, init: Literal[False] = False) -> Any:
    """Mark a field that is `resolved`, and that files leave out."""
    metadata = {"static": is_static, "unsaved": True}
    return dataclasses.field(default=None, init=init, repr=False, compare=False, metadata=metadata)


def transient(*, init: Literal[False] = False) -> Any:
    """Mark a static field that is `unsaved`, and that is true only of the rows that are being fitted."""
    metadata = {"static": True, "unsaved": True, "transient": True}
    return dataclasses.field(default=None, init=init, repr=False, compare=False, metadata=metadata)


@dataclass_transform(
    frozen_default=True, field_specifiers=(static, resolved, unsaved, transient, dataclasses.field)
)
class Record:
    """A frozen dataclass and a pytree.

    Only the constructor runs `__post_init__`: JAX rebuilds pytrees around tracers and placeholders,
    which argument checks would refuse.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        options = {"repr": False, **options}
        fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True, **options))  # type: ignore[arg-type]
        statics = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in statics]

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(record, name) for name in children], tuple(
                [getattr(record, name) for name in statics]
            )

        def flatten_with_keys(record: Record) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            values, static_values = flatten(record)
            return list(zip(map(jax.tree_util.GetAttrKey, children), values, strict=True)), static_values

        def unflatten(static_values: tuple[Any, ...], child_values: Any) -> Record:
            record = object.__new__(cls)
            vars(record).update(zip(statics + children, (*static_values, *child_values), strict=True))
            return record

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __repr__(self) -> str:
        """As the constructor would be called, without what is unset and with arrays abridged."""
        shown = [field.name for field in dataclasses.fields(self) if field.repr]  # type: ignore[arg-type]
        values = [
            f"{name}={_abridged(value)}" for name in shown if (value := getattr(self, name)) is not None
        ]
        return f"{type(self).__name__}({', '.join(values)})"

    def _replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, as for a named tuple."""
        record = object.__new__(type(self))
        vars(record).update(vars(self), **changes)
        return record


def without_transients(value: Any) -> Any:
    """Nested records, ready for other rows."""
    if type(value) is tuple:
        return tuple(map(without_transients, value))
    if not isinstance(value, Record):
        return value
    return value._replace(
        **{
            field.name: None
            if field.metadata.get("transient")
            else without_transients(getattr(value, field.name))
            for field in dataclasses.fields(value)  # type: ignore[arg-type]
        }
    )


def same_structure(tree: Any, other: Any) -> bool:
    structures: list[Any] = [jax.tree.structure(tree), jax.tree.structure(other)]
    return bool(structures[0] == structures[1])


def listed(value: Any) -> Any:
    """A dict's keys or values as a list, as JAX and NumPy take no such view. Anything else stays as it is."""
    return list(value) if isinstance(value, KeysView | ValuesView) else value


def some_leaves(
    tree: Any, is_wanted: Callable[[Any], bool]
) -> tuple[dict[int, Any], Callable[[dict[int, Any]], Any]]:
    """The wanted leaves by position, and a function that rebuilds the tree around others in their place.

    So a tree that holds anything, such as a data frame, can pass its arrays through a transformation.
    """
    leaves, structure = jax.tree.flatten(tree)
    wanted = {index: leaf for index, leaf in enumerate(leaves) if is_wanted(leaf)}
    others = [None if index in wanted else leaf for index, leaf in enumerate(leaves)]

    def rebuilt(values: dict[int, Any]) -> Any:
        return jax.tree.unflatten(structure, [values.get(index, leaf) for index, leaf in enumerate(others)])

    return wanted, rebuilt


def _abridged(value: Any) -> str:
    if isinstance(value, Record) or not hasattr(value, "shape"):
        return reprlib.repr(value) if isinstance(value, tuple) else repr(value)
    if value.shape or isinstance(value, jax.core.Tracer) or not hasattr(value, "__float__"):
        return f"<array of shape {value.shape}>"
    return f"{float(value):.6g}"


def fingerprint(value: Any) -> Any:
    """The types and static arguments of nested records, which can be compared even when they are traced."""
    if isinstance(value, tuple):
        return tuple(map(fingerprint, value))
    if not isinstance(value, Record):
        return None
    fields = [field for field in dataclasses.fields(value) if field.compare]  # type: ignore[arg-type]
    parts = [(field.metadata.get("static"), getattr(value, field.name)) for field in fields]
    return type(value), *(part if is_static else fingerprint(part) for is_static, part in parts)


def records_in(node: Any) -> list[Record]:
    """At any depth, and in static fields too."""
    if isinstance(node, Record):
        return [node, *records_in(tuple(vars(node).values()))]
    return [record for item in node for record in records_in(item)] if type(node) is tuple else []
