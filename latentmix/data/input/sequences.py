"""Sequences as users hold them, brought end to end with their lengths."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentmix.data.frames.header import Header, Names, named, recoded
from latentmix.data.frames.reading import column_names, is_text_column, named_columns
from latentmix.data.frames.records import Records, as_records
from latentmix.data.input.arrays import as_matrix, numeric_array, read
from latentmix.data.input.groups import Groups
from latentmix.numerics.batching import is_traced, namespace
from latentmix.numerics.pytree import listed


class Sequences(NamedTuple):
    lengths: Any
    weights: Any
    """For each row, its sequence's weight. Unlike the row's own, it stays positive at a missing step."""


def end_to_end(x: Any, lengths: Any, argument: str = "x") -> tuple[Any, Any]:
    """All the steps as one table, and the lengths if `x` or the caller gave them."""
    if isinstance(lengths, Groups):
        return x, lengths
    x, lengths = _listed(listed(x), argument), listed(lengths)
    if _are_plain_arrays(x):
        x, found = np.concatenate(x), list(map(len, x))
    elif getattr(x, "ndim", None) == 3:
        stack = numeric_array(x, argument)
        x, found = stack.reshape(len(stack) * stack.shape[1], stack.shape[2]), [stack.shape[1]] * len(stack)
    elif _is_list_of_sequences(x, lengths, argument):
        x, found = _concatenated(x, argument), [_size(piece) or 0 for piece in x]
    else:
        return x, lengths
    if lengths is not None and (is_traced(lengths) or not np.array_equal(lengths, found)):
        raise ValueError(
            f"{argument} is already split into sequences, and lengths differs from theirs; leave it out."
        )
    return x, np.array(found, int)


def with_columns(x: Any, names: Names, argument: str) -> Any:
    """A frame, or each in a list of sequences, cut down to these columns, so that others do not matter."""
    x = _listed(as_records(x, names, argument), argument)
    if not _is_list(x):
        return named_columns(x, names, argument)
    if names is None and not isinstance(as_records(x[0]), Records):
        return x
    return [named_columns(as_records(piece, names, argument), names, argument) for piece in x]


def alongside(value: Any, lengths: Any, argument: str) -> Any:
    """An argument with an entry for each step, end to end if it came as one piece for each sequence."""
    if lengths is None or isinstance(lengths, Groups) or is_traced(lengths):
        return value
    shape: tuple[int, ...] = getattr(value, "shape", ())
    is_stack = len(shape) > 1 and shape[0] == len(lengths) and (np.asarray(lengths) == shape[1]).all()
    if is_stack and (len(shape) == 3 or shape[1] > 1):
        return np.reshape(value, (-1, *shape[2:]))
    if not _is_list(value) or len(value) != len(lengths) or len(value) == np.sum(lengths) != _size(value[0]):
        return value
    for index, (piece, length) in enumerate(zip(value, lengths, strict=True)):
        if _size(piece) != length:
            raise ValueError(
                f"{argument} has {_size(piece)} step(s) in sequence {index}, but x has {length}; "
                "make them agree."
            )
    joined = _concatenated(value, argument)
    return (
        joined
        if column_names(value[0]) is not None or np.ndim(value[0]) > 1
        else as_matrix(joined, argument)[:, 0]
    )


def labels_end_to_end(labels: Any) -> Any:
    """A column of labels for each sequence as one table, so that they share their classes."""
    return _concatenated(labels, "labels") if _is_list(labels) and is_text_column(labels[0]) else labels


def checked_lengths(lengths: Any, rows: int, argument: str = "x", may_be_empty: bool = False) -> Any:
    """Integers, in NumPy unless they are traced. Without any, the rows are one sequence."""
    if isinstance(lengths, Groups):
        lengths.check_rows(rows, argument)
        lengths = lengths.lengths
    lengths = numeric_array([rows] if lengths is None else lengths, "lengths")
    if lengths.ndim != 1:
        raise ValueError(f"lengths must hold one number for each sequence, not have shape {lengths.shape}.")
    if rows == 0 and len(lengths) <= 1 and not may_be_empty:
        raise ValueError(f"{argument} is an empty sequence, with no rows; pass at least one step.")
    if is_traced(lengths):
        return lengths.astype(jnp.int32)
    lengths = np.asarray(lengths, float)
    if (bad := ~(lengths >= 0) | (lengths != np.floor(lengths))).any():
        raise ValueError(
            f"lengths has {lengths[bad][0]:g} for sequence {bad.argmax()}; use positive whole numbers."
        )
    if not (may_be_empty or lengths.all()):
        raise ValueError(f"sequence {lengths.argmin()} is empty, as its length is zero; leave it out.")
    if lengths.sum() != rows:
        raise ValueError(
            f"lengths sum to {lengths.sum():.0f}, but {argument} has {rows} row(s); make them agree."
        )
    return lengths.astype(np.int32)


def sequence_of_rows(lengths: Any, rows: int) -> Any:
    if is_traced(lengths):
        return jnp.repeat(jnp.arange(len(lengths), dtype=jnp.int32), lengths, total_repeat_length=rows)
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


def with_step_before(per_row: Any, lengths: Any, value: Any) -> Any:
    """With one more step at the front of each sequence."""
    xp = namespace((per_row, lengths, value))
    return None if per_row is None else xp.insert(per_row, xp.cumsum(lengths) - lengths, value, axis=0)


def in_slots(per_sequence: Any, lengths: Any, rows: int, arranged: Callable[[Any], Any]) -> Any:
    """From a tree with sequences on its first axis, to one with the slots of their rows on its last."""
    owners = arranged(sequence_of_rows(lengths, rows))

    def spread(leaf: Any) -> Any:
        xp = namespace((leaf, owners))
        return xp.moveaxis(xp.asarray(leaf)[owners], 0, -1)

    return jax.tree.map(spread, per_sequence)


def are_lengths_valid(lengths: Any, rows: int) -> Any:
    """The checks of `checked_lengths`, for lengths that are traced."""
    return (lengths > 0).all() & (lengths.sum() == rows)


def per_step(weights: Any, lengths: Any, rows: int) -> Any:
    """Each row's weight, from its sequence's. Traced lengths that are wrong make them NaN."""
    if not is_traced(lengths):
        return weights[sequence_of_rows(lengths, rows)]
    repeated = jnp.asarray(weights)[sequence_of_rows(lengths, rows)]
    return jnp.where(are_lengths_valid(lengths, rows), repeated, jnp.nan)


def _are_plain_arrays(x: Any) -> bool:
    """Whether these are sequences that need no reading one by one, which is slow for many short ones."""
    if not isinstance(x, list | tuple) or set(map(type, x)) != {np.ndarray}:
        return False
    (dtype, shape), *others = {(piece.dtype, piece.shape[1:]) for piece in x}
    if (
        others
        or dtype.kind not in "biuf"
        or len(shape) > 1
        or not all(piece.ndim and piece.size for piece in x)
    ):
        return False
    # Vectors of one length may be steps.
    return bool(shape) or len(set(map(len, x))) > 1


def _size(piece: Any) -> int | None:
    """The length of anything that has one."""
    if isinstance(piece, list | tuple | Records):
        return len(piece)
    # A Zarr array has no `len`.
    return next(iter(getattr(piece, "shape", ())), None)


def _listed(x: Any, argument: str) -> Any:
    """Sequences in an array or a column of objects, as a list."""
    if hasattr(type(x), "get_group"):
        raise TypeError(
            f"{argument} is a groupby object; pass a list, as in [frame for _, frame in grouping]."
        )
    holds_objects = getattr(x, "ndim", None) == 1 and x.dtype == object
    return list(x) if holds_objects and _is_list(list(x)) else x


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and _size(value[0]) is not None


def _is_list_of_sequences(x: Any, lengths: Any, argument: str) -> bool:
    """Nested lists of equal length are the rows of one table, as for any other model."""
    if not _is_list(x) or any(_size(piece) is None for piece in x):
        return False
    if len(set(map(_size, x))) > 1 or column_names(x[0]) is not None or np.ndim(x[0]) > 1:
        return True
    if isinstance(x[0], list | tuple) or _size(x[0]) == 1:
        return False
    if lengths is None and len(x) > 1:
        raise ValueError(
            f"{argument} is a list of {len(x)} vectors of equal length, which could be steps or sequences; "
            "stack them into one array for steps, or give each sequence the shape (steps, 1)."
        )
    return lengths is None or len(lengths) == len(x)


def _concatenated(pieces: Any, argument: str) -> Any:
    names, tables = next(filter(None, map(column_names, pieces)), None), {}
    for index, piece in enumerate(pieces):
        label = f"sequence {index} of {argument}"
        if _size(piece) == 0:
            raise ValueError(f"{label} is empty; leave it out.")
        matrix, _ = tables[label] = read(piece, names, label)
        if matrix.shape[1] != (width := next(iter(tables.values()))[0].shape[1]):
            raise ValueError(
                f"{label} has {matrix.shape[1]} column(s), but sequence 0 has {width}; make them agree."
            )
    headers = [own for _, own in tables.values() if own is not None]
    header = reduce(Header.joined, headers) if headers else None
    if header is not None and len({own.names for own in headers}) > 1 and names is None:
        # Sequences that each have one column, under different names, are read as one unnamed column.
        header = header._replace(names=(0,))
    matrices = [recoded(matrix, own, header, label) for label, (matrix, own) in tables.items()]
    if is_traced(matrices):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.concatenate(matrices)
    return named(np.concatenate([np.asarray(matrix) for matrix in matrices]), header)
