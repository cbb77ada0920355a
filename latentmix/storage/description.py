"""A tree as JSON and named arrays, and back. Only the types in the table of tags are ever built."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.fitting.states.foreign import Foreign
from latentmix.models.autoencoder.networks import Network
from latentmix.parameters.fixed import Fixed
from latentmix.storage.archive import DTYPES, Arrays
from latentmix.storage.tags import RECORDS, SEQUENCES, TAGS, fields_of

_MOST_DEPTH = 48
_LONGEST_NAME = 120
_SEQUENCE_TAGS = {kind: tag for tag, kind in SEQUENCES.items()}

NETWORK = Foreign("network", (), ())
"""Stands for a pair of functions."""

_Keys = tuple[Any, ...]
"""From the root to a node."""


def encoded(tree: Any) -> tuple[Any, Arrays]:
    arrays: Arrays = {}
    return _encoded(tree, (), False, arrays), arrays


def decoded(node: Any, arrays: Arrays) -> Any:
    unused = dict(arrays)
    tree = _decoded(node, (), False, unused)
    if unused:
        raise ValueError(f"nothing refers to the array {next(iter(unused))!r:.60}")
    return tree


def _encoded(value: Any, path: _Keys, is_static: bool, arrays: Arrays) -> Any:
    def child(value: Any, key: Any, is_static: bool = is_static) -> Any:
        return _encoded(value, (*path, key), is_static, arrays)

    def children(values: Any) -> list[Any]:
        return [child(value, index) for index, value in enumerate(values)]

    kind = type(value)
    if kind in TAGS:
        fields = {
            name: child(getattr(value, attribute), name, is_static or static)
            for name, (attribute, static) in fields_of(kind).items()
        }
        return {"type": TAGS[kind], "fields": fields}
    if value is None or kind is tuple:
        return None if value is None else children(value)
    if isinstance(value, Network | Foreign):
        own = NETWORK if isinstance(value, Network) else value
        return {"foreign": own.name, "layout": list(own.layout), "leaves": children(own.leaves)}
    if is_static or kind in (bool, int, float):
        return _encoded_constant(value, path)
    if kind in _SEQUENCE_TAGS:
        return {"type": _SEQUENCE_TAGS[kind], "items": children(value)}
    if kind is dict and all(type(key) is str for key in value):
        return {"dict": {key: child(item, key) for key, item in value.items()}}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encoded_array(value, path, arrays)
    if jax.tree_util.all_leaves([value]) or kind.__module__.startswith("latentmix."):
        raise TypeError(f"{_text(path)} is a {kind.__name__}, which cannot be saved; use pickle.")
    return _encoded(Foreign.of(value), path, False, arrays)


def _encoded_constant(value: Any, path: _Keys) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, Fixed):
        return {"paths": sorted(value)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, type) and value in TAGS:
        return {"class": TAGS[value]}
    raise TypeError(
        f"{_text(path)} is {value!r:.60}, and a {type(value).__name__} cannot be saved; "
        "make the names of columns and categories text, numbers or tuples of those, or use pickle."
    )


def _encoded_array(value: Any, path: _Keys, arrays: Arrays) -> Any:
    if str(value.dtype) not in (*DTYPES, "bfloat16"):
        raise TypeError(f"{_text(path)} is an array of {value.dtype}, which cannot be saved; use pickle.")
    array = np.asarray(value)
    # A setting that was a Python float must go on taking the type of whatever it meets.
    if (
        path[0] == "model"
        and getattr(value, "weak_type", False)
        and array.dtype.kind == "f"
        and not array.ndim
    ):
        return _encoded_constant(array.item(), path)
    name = re.sub(r"[^\w.]", "_", _text(path), flags=re.ASCII)[:_LONGEST_NAME]
    name = f"{name}-{len(arrays)}" if name in arrays else name
    is_bfloat = array.dtype == jnp.bfloat16
    arrays[name] = array.view(np.uint16) if is_bfloat else array
    return {"bfloat16" if is_bfloat else "array": name}


def _decoded(node: Any, path: _Keys, is_static: bool, arrays: Arrays) -> Any:
    def child(node: Any, key: Any, is_static: bool = is_static) -> Any:
        return _decoded(node, (*path, key), is_static, arrays)

    def children(nodes: list[Any]) -> tuple[Any, ...]:
        return tuple(child(node, index) for index, node in enumerate(nodes))

    if len(path) > _MOST_DEPTH:
        raise ValueError(f"its description is nested more than {_MOST_DEPTH} deep")
    match node:
        case None | bool() | int() | float():
            return node
        case str() if is_static:
            return node
        case list():
            return children(node)
        case {"type": str(tag), "fields": dict(given)} if tag in RECORDS:
            fields = fields_of(kind := RECORDS[tag])
            if odd := sorted(fields.keys() ^ given.keys()):
                fault = "lacks the" if odd[0] in fields else "has the unknown"
                raise ValueError(f"{_text(path)} {fault} field {odd[0]!r:.60}")
            values = {at: child(given[name], name, is_static or own) for name, (at, own) in fields.items()}
            if issubclass(kind, tuple):
                return kind(**values)
            # The constructor's checks come later, when the shapes are known.
            record: Any = object.__new__(kind)
            vars(record).update(values)
            return record
        case {"foreign": str(name), "layout": list(layout), "leaves": list(leaves)} if _are_text(layout):
            return Foreign(name, tuple(layout), children(leaves))
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case dict() if is_static:
            return _decoded_constant(node, path)
        case {"type": str(tag), "items": list(items)} if tag in SEQUENCES:
            return SEQUENCES[tag](children(items))
        case {"dict": dict(items)}:
            return {key: child(item, key) for key, item in items.items()}
        case {"array": str(name)} | {"bfloat16": str(name)}:
            if name not in arrays:
                raise ValueError(f"the array {name!r:.60} of {_text(path)} is missing, or is used twice")
            return arrays.pop(name).view(jnp.bfloat16) if "bfloat16" in node else arrays.pop(name)
    raise _unknown(node, path)


def _decoded_constant(node: Any, path: _Keys) -> Any:
    match node:
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"paths": list(paths)} if _are_text(paths):
            return Fixed(paths)
        case {"dtype": "float32" | "float64" as name}:
            return np.dtype(name)
        case {"class": str(tag)} if tag in RECORDS:
            return RECORDS[tag]
    raise _unknown(node, path)


def _unknown(node: Any, path: _Keys) -> ValueError:
    shown = node.get("type", list(node)) if isinstance(node, dict) else node
    return ValueError(f"{_text(path)} is of an unknown kind, {shown!r:.60}")


def _are_text(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _text(path: _Keys) -> str:
    return ".".join(map(str, path)) or "the content"
