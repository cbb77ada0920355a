"""Spell out the static part of a call, in words that mean the same in any process."""

import dataclasses
import enum
import io
import pickle
import sys
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial, PyTreeDef

_PLAIN = type(None), bool, int, float, str
# A `Partial` holds its function in a wrapper of this type.
_PARTIAL_FUNCTION = type(jax.tree.structure(Partial(abs)).node_data()[1])  # type: ignore[attr-defined]


class NotPortable(Exception):
    """The call holds something that another process may define otherwise, such as a user's code."""


class Signature:
    """The `text` of some static values. It covers all of them, or `NotPortable` is raised."""

    def __init__(self, statics: Any) -> None:
        self._values: list[Any] = []
        self.text = self._spelled(statics)

    def pickled(self, result: Any) -> bytes:
        """Text and tuples of the call, such as column names, are written as references to it."""
        places = {id(value): place for place, value in enumerate(self._values)}
        texts = {value: place for place, value in enumerate(self._values) if isinstance(value, str)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return texts.get(value) if type(value) is str else places.get(id(value))

        Pickler(file := io.BytesIO()).dump(result)
        return file.getvalue()

    def unpickled(self, data: bytes) -> Any:
        values = self._values

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return values[place]

        return Unpickler(io.BytesIO(data)).load()

    def _spelled(self, value: Any) -> str:
        kind = type(value)
        if kind is str or isinstance(value, tuple | frozenset):
            self._values.append(value)
        if kind in _PLAIN or isinstance(value, np.dtype | np.number | np.bool_):
            return repr(value)
        if isinstance(value, type | FunctionType):
            return _name(value)
        if kind is _PARTIAL_FUNCTION:
            return self._spelled(value.fun)
        if isinstance(value, PyTreeDef):
            return f"tree({self._spelled(value.node_data())}{self._each(value.children())})"
        if isinstance(value, enum.Enum):
            return f"{_name(kind)}.{value.name}"
        if isinstance(value, frozenset):
            # A set's order differs between processes.
            return _name(kind) + self._each(sorted(value, key=repr))
        if isinstance(value, tuple | list):
            return _name(kind) + self._each(value)
        if dataclasses.is_dataclass(value):
            return _name(kind) + self._each(getattr(value, field.name) for field in dataclasses.fields(value))
        raise NotPortable

    def _each(self, values: Any) -> str:
        return f"[{','.join(map(self._spelled, values))}]"


def _name(definition: Any) -> str:
    """Of a container, or of a class or function that the library's source defines."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    if definition in (tuple, list, dict, frozenset, type(None), Partial):
        return name
    # A class in a docstring's example takes the name of that module, but is not in it.
    found: Any = getattr(sys.modules.get(definition.__module__), definition.__qualname__, None)
    is_defined_there = definition is found or definition is getattr(found, "__wrapped__", None)
    if (
        name.startswith("latentmix.")
        and is_defined_there
        and not getattr(definition, "_stays_in_memory", False)
    ):
        return name
    raise NotPortable
