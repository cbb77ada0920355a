"""Check rows against the parameters or the fit that is to score them."""

from typing import Any

import numpy as np

from latentmix.data.frames.header import Header, column_label, names_of, recoded
from latentmix.data.input.arrays import read
from latentmix.data.input.cells import Rules, summarise_cells
from latentmix.data.input.observations import COVARIATE_RULES
from latentmix.numerics.batching import is_traced


def scoring_matrix(
    x: Any,
    dtype: np.dtype,
    n_columns: int | None,
    fitted: Header | None,
    rules: Rules | None = None,
    present: np.ndarray | None = None,
) -> Any:
    """New rows for a fitted model, checked and in the order of its columns. Without `rules`, covariates."""
    argument = "covariates" if rules is None else "x"
    matrix, own = read(x, names_of(fitted), argument)
    check_width(matrix, n_columns, argument)
    matrix, header = recoded(matrix, own, fitted, argument), None if own is None else fitted or own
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


def check_width(matrix: Any, n_columns: int | None, argument: str = "x") -> None:
    if n_columns is not None and matrix.shape[1] != n_columns:
        one_row = matrix.shape == (n_columns, 1)
        remedy = (
            "for a single row, pass shape (1, columns)" if one_row else "pass the columns it was fitted on"
        )
        raise ValueError(
            f"{argument} has {matrix.shape[1]} column(s), but the model has {n_columns}; {remedy}."
        )
