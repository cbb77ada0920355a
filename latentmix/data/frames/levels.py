"""Read covariates and labels, either of which may be text or categorical."""

from typing import Any

import numpy as np

from latentmix.data.frames.header import Header, NamedMatrix, recoded
from latentmix.data.frames.reading import encoded, is_column
from latentmix.data.frames.records import Records

Classes = tuple[Any, ...] | None
"""The name of each known class, in the order of the components."""


def with_text_as_records(value: Any) -> Any:
    """A list or an array that holds text, as a table. Anything else is left as it is."""
    if not isinstance(value, list | tuple) and getattr(getattr(value, "dtype", None), "kind", "") not in "OU":
        return value
    if is_column(value) or not isinstance(value, list | tuple | np.ndarray) or len(value) == 0:
        return value
    cells = np.asarray(value, object)
    if cells.ndim > 2 or not any(issubclass(kind, str) for kind in set(map(type, cells.flat))):
        return value
    return Records(dict(enumerate(cells.reshape(len(cells), -1).T.tolist())), len(cells))


def in_levels(matrix: Any, header: Header, present: Any = True) -> tuple[Any, Header]:
    """With codes for every categorical column, even one of numbers, and for the `present` levels alone."""
    if not header.has_categories and header.declared is None:
        return matrix, header
    levels: list[Any] = []
    for column, categories in enumerate(header.categories):
        cells = np.asarray(matrix[:, column])
        seen = np.unique(cells[present & (cells == cells)])
        if categories is not None:
            levels.append(tuple(categories[int(code)] for code in seen))
        else:
            levels.append(tuple(seen.astype(int).tolist()) if header.declared_codes(column) else None)
    wanted = Header(header.names, tuple(own or None for own in levels), header.ordered)
    return recoded(matrix, header, wanted, "covariates", unknown="missing"), wanted


def coded_labels(labels: Any, k: int, wanted: Classes = None) -> tuple[Any, Classes]:
    """Labels by name as numbers, with the names. Labels that are components' numbers are left as they are."""
    table = with_text_as_records(labels)
    if not (is_column(table) or isinstance(table, Records | NamedMatrix)):
        return labels, wanted
    table = encoded(table, "labels")
    matrix, header = table.matrix, table.header
    names = header.categories[0] or header.declared_codes(0)
    if len(header.names) > 1 or not names or (wanted is None and set(names) <= set(range(-1, k))):
        return labels, wanted
    if wanted is not None and header.categories[0] is None and not set(names) & set(wanted):
        return labels, wanted
    classes = wanted or (names if len(names) <= k else in_levels(matrix, header)[1].categories[0]) or ()
    if len(classes) > k:
        raise ValueError(
            f"labels has {len(classes):,} classes, such as {classes[:4]!r:.200}, but the model has {k} "
            "component(s); raise k, or make a label missing where the class is unknown."
        )
    return recoded(matrix, header, Header(header.names, (classes,), (False,)), "labels")[:, 0], classes
