"""Check rows against the parameters or the fit that is to score them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from latentmix.data.frames.few_rows import coded_directly
from latentmix.data.frames.header import CellKind, Header, TextError, Unknown, column_label, names_of, recoded
from latentmix.data.frames.levels import with_text_as_records
from latentmix.data.frames.reading import as_narwhals, category_of, column_names, is_frame, named_columns
from latentmix.data.frames.records import Records, as_records
from latentmix.data.input.arrays import read
from latentmix.data.input.cells import Rules, summarise_cells
from latentmix.data.input.covariates import coded_array, with_marked_codes
from latentmix.data.input.observations import COVARIATE_RULES
from latentmix.data.input.sparse import SparseMatrix
from latentmix.numerics.batching import is_traced, namespace


class NewData(NamedTuple):
    """The arguments of a fit's method that say what its rows are, not yet checked."""

    x: Any
    lengths: Any = None
    covariates: Any = None
    unknown: Unknown = "error"


def scoring_matrix(
    x: Any,
    dtype: np.dtype,
    n_columns: int | None,
    fitted: Header | None,
    rules: Rules | None = None,
    present: np.ndarray | None = None,
    lenient: Sequence[CellKind] = (),
) -> Any:
    """New rows for a fitted model, checked and in the order of its columns. Without `rules`, covariates.

    Given what each column takes as `lenient`, a category that the model lacks becomes a missing cell.
    """
    argument = "covariates" if rules is None else "x"
    x = with_text_as_records(x) if rules is None and fitted is not None else x
    coded = None if fitted is None else coded_directly(x, fitted)
    matrix, own = _read(x, fitted, argument, lenient) if coded is None else (coded, fitted)
    if n_columns and own is None and matrix.shape in ((0, 0), (0, 1)):
        # An empty list has no width of its own.
        matrix = np.zeros((0, n_columns), dtype)
    check_width(matrix, n_columns, argument)
    if rules is None and own is None:
        matrix = coded_array(matrix, fitted)
    unknown: Unknown = "missing" if lenient else "error"
    matrix, header = recoded(matrix, own, fitted, argument, unknown=unknown), own and (fitted or own)
    if rules is None and own is not None and fitted is not None:
        matrix = with_marked_codes(matrix, fitted)
    if rules is not None and set(lenient) - {CellKind.NUMBERS} and not isinstance(matrix, SparseMatrix):
        matrix = _without_unknown_codes(matrix, rules, lenient)
    if len(matrix) and not is_traced(matrix):
        present = np.ones(len(matrix), bool) if present is None or len(present) != len(matrix) else present
        found = summarise_cells(matrix, present, rules or COVARIATE_RULES, argument, header)
        too_large = np.maximum(-found.low, found.high) > np.finfo(dtype).max
        if too_large.any():
            column = column_label(int(too_large.argmax()), header)
            raise ValueError(
                f"{argument} has values in {column} that are too large for {dtype}; remove those rows."
            )
    return matrix


def _read(
    x: Any, fitted: Header | None, argument: str, lenient: Sequence[CellKind]
) -> tuple[Any, Header | None]:
    x = as_records(x, names_of(fitted), argument)
    if fitted is None and isinstance(x, Records) and not x.has_one_order:
        raise ValueError(
            f"the records of {argument} differ in their keys or in the order of those, and the model has no "
            "names to go by; fit to a data frame, or pass an array."
        )
    try:
        matrix, own = read(x, names_of(fitted), argument)
        if lenient:
            return recoded(matrix, own, fitted, argument, unknown="missing"), own and (fitted or own)
        return matrix, own
    except TextError:
        if not (lenient and fitted and (isinstance(x, Records) or is_frame(x))):
            raise
    # Looking at every cell is slow, so it waits until one has been refused.
    x = _without_cells_of_another_type(named_columns(x, fitted.names, argument), fitted, lenient)
    return read(x, fitted.names, argument)


def _without_cells_of_another_type(x: Any, fitted: Header, takes: Sequence[CellKind]) -> Any:
    """Text in a column of codes, or a number in a column of text, is an unknown category."""
    names: Any = column_names(x)
    if isinstance(x, Records):
        cells = dict(x.cells)
    else:
        cells = {name: as_narwhals(x).get_column(name).to_list() for name in names}
    for name, categories, kind in zip(names, fitted.categories, takes, strict=False):
        if kind is not CellKind.NUMBERS:
            is_text = any(isinstance(category, str) for category in categories or ())
            cells[name] = [
                cell if isinstance(category_of(cell), str) == is_text else None for cell in cells[name]
            ]
    return Records(cells, len(x))


def _without_unknown_codes(matrix: Any, rules: Rules, takes: Sequence[CellKind]) -> Any:
    """In a column of categories, a number that the model refuses is an unknown code."""
    xp, is_coded = namespace(matrix), np.array([kind is not CellKind.NUMBERS for kind in takes])
    x = matrix.T.astype(np.promote_types(matrix.dtype, np.float32))
    for cells, _, columns in rules(x):
        # The position in `cells` of each column, or for one that it lacks any position.
        places = {column: place for place, column in enumerate(columns or range(len(x)))}
        is_covered = is_coded & np.isin(np.arange(len(x)), list(places))
        spread = cells[np.array([places.get(column, 0) for column in range(len(x))])]
        x = xp.where(spread & is_covered[:, None], np.nan, x)
    return x.T


def check_width(matrix: Any, n_columns: int | None, argument: str = "x") -> None:
    if n_columns is not None and matrix.shape[1] != n_columns:
        one_row = matrix.shape == (n_columns, 1)
        remedy = (
            "for a single row, pass shape (1, columns)" if one_row else "pass the columns it was fitted on"
        )
        raise ValueError(
            f"{argument} has {matrix.shape[1]} column(s), but the model has {n_columns}; {remedy}."
        )
