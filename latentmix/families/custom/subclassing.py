"""What the base classes that users subclass have in common."""

import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from latentmix.parameters.fixed import path_text


class UserClass:
    """Every subclass is a pytree, whose leaves are the attributes that are floats or arrays."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)

        def flatten(instance: UserClass) -> tuple[list[Any], tuple[Any, ...]]:
            values, structure = jax.tree.flatten(_attributes(instance))
            # JAX rebuilds pytrees around placeholders, which must count as leaves again.
            statics = tuple(None if _is_leaf(value) else (type(value), value) for value in values)
            return [value for value in values if _is_leaf(value)], (structure, statics)

        def unflatten(layout: tuple[Any, ...], leaves: Any) -> UserClass:
            (structure, statics), leaves, instance = layout, iter(leaves), object.__new__(cls)
            values = [next(leaves) if static is None else static[1] for static in statics]
            for name, value in jax.tree.unflatten(structure, values).items():
                object.__setattr__(instance, name, value)
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def defines(instance: UserClass, method: str) -> bool:
    """Whether the user has written this method, rather than inherited the library's."""
    return _users_definition(type(instance), method) is not None


def defines_pair(instance: UserClass, first: str, second: str) -> bool:
    """The same for two methods of which either is useless alone."""
    if defines(instance, first) != defines(instance, second):
        has, lacks = (first, second) if defines(instance, first) else (second, first)
        raise TypeError(f"{type(instance).__name__} has {has} but no {lacks}; give it both, or neither.")
    return defines(instance, first)


def refuse_ignored_overrides(cls: type, methods: Iterable[str], base: str) -> None:
    """The library's own classes are fitted by internal methods, so a subclass's would never be called."""
    if cls.__module__.startswith("latentmix."):
        return
    for method in *methods, "e_step", "m_step", "statistics", "update":
        if _users_definition(cls, method) is not None:
            parent = next(parent for parent in cls.__mro__ if _is_the_librarys(parent))
            raise TypeError(
                f"{cls.__name__}.{method} would be ignored, as a fit does not call it on a subclass of "
                f"{parent.__name__}; subclass {base} instead."
            )


def settings_of(instance: UserClass) -> list[str]:
    """Its attributes by name, with the values of those that are static and read the same in any process."""
    return [
        f"{path_text(path)}={value!r}" if type(value) in (bool, int, str) else path_text(path)
        for path, value in jax.tree.leaves_with_path(_attributes(instance))
    ]


def _users_definition(cls: type, method: str) -> Any:
    owner = next((parent for parent in cls.__mro__ if method in vars(parent)), None)
    return None if owner is None or _is_the_librarys(owner) else vars(owner)[method]


def _is_the_librarys(cls: type) -> bool:
    # A class in a docstring's example takes the name of that module, but is not in it.
    module = sys.modules.get(cls.__module__)
    return cls.__module__.startswith("latentmix.") and getattr(module, cls.__name__, None) is cls


def _attributes(instance: UserClass) -> dict[str, Any]:
    slots = [name for kind in type(instance).__mro__ for name in getattr(kind, "__slots__", ())]
    return vars(instance) | {name: getattr(instance, name) for name in slots if not name.startswith("__")}


def _is_leaf(value: Any) -> bool:
    is_placeholder = type(value) is object or isinstance(value, jax.ShapeDtypeStruct | jax.core.ShapedArray)
    return is_placeholder or isinstance(value, float | np.floating | np.ndarray | jax.Array)
