"""Read the one table of covariates, in which text and categorical columns become codes."""

from typing import Any

import numpy as np

from latentmix.data.frames.header import (
    Categories,
    Header,
    NamedMatrix,
    Names,
    column_label,
    names_of,
    recoded,
)
from latentmix.data.frames.levels import in_levels, with_text_as_records
from latentmix.data.frames.reading import header_of_numbers
from latentmix.data.input.arrays import as_matrix, read
from latentmix.numerics.batching import is_traced

CODE_MARK = 2.0**-10
"""Added to the codes of levels that are numbers, so that an array of codes is never taken for the numbers."""


def read_covariates(
    value: Any, names: Names, takes_levels: bool, wanted: Header | None = None, present: Any = True
) -> tuple[Any, Header | None]:
    """A matrix and its header, cut down to any `names`.

    The codes are those of `wanted`, or else are for the levels that the `present` rows have.
    """
    if value is None:
        return None, None
    if not takes_levels:
        return as_matrix(value, "covariates"), header_of_numbers(value)
    matrix, own = read(with_text_as_records(value), names_of(wanted) or names, "covariates")
    if own is None:
        return coded_array(matrix, wanted), None
    if wanted is not None and len(wanted.names) == len(own.names):
        matrix, header = recoded(matrix, own, wanted, "covariates"), wanted._replace(names=own.names)
    else:
        # Refits of one table with other weights must share its codes.
        is_known = not isinstance(value, NamedMatrix) and np.shape(present) == (len(matrix),)
        matrix, header = in_levels(matrix, own, present if is_known and not is_traced(present) else True)
    return with_marked_codes(matrix, header), header


def with_marked_codes(matrix: Any, header: Header) -> Any:
    if columns := [at for at, levels in enumerate(header.categories) if _are_numbers(levels)]:
        matrix = np.array(matrix, np.promote_types(matrix.dtype, np.float32))
        matrix[:, columns] = np.floor(matrix[:, columns]) + CODE_MARK
    return matrix


def coded_array(matrix: Any, header: Header | None) -> Any:
    """An array holds levels that are numbers as themselves, and others by their positions."""
    if header is None or not header.has_categories or is_traced(matrix):
        return matrix
    if matrix.shape[1] != len(header.names):
        return matrix
    matrix = np.array(matrix, np.promote_types(matrix.dtype, np.float32))
    for column, levels in ((at, own) for at, own in enumerate(header.categories) if own):
        cells, codes = matrix[:, column], np.arange(len(levels)) + CODE_MARK * _are_numbers(levels)
        if _are_numbers(levels):
            cells[:] = np.select([cells == cells.dtype.type(level) for level in levels], codes, cells)
        for row in np.flatnonzero((cells == cells) & ~np.isin(cells, codes))[:1]:
            raise ValueError(
                f"covariates has {cells[row]:g} at row {row}, {column_label(column, header)}, which stands "
                f"for none of its levels, {levels!r:.200}; pass a data frame, as to the fit."
            )
    return matrix


def _are_numbers(levels: Categories) -> bool:
    return bool(levels) and not any(isinstance(level, str) for level in levels or ())
