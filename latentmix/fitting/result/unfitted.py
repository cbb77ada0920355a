"""The fields of a `Fit` that is made from given parameters, and has seen no rows."""

import numbers
from typing import Any

import jax
import numpy as np

from latentmix.data.frames.header import Header, names_of
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.documents import PIECE
from latentmix.data.input.weights import UNWEIGHTED
from latentmix.fitting.inputs import checked_model
from latentmix.models.base.diagnostics import Diagnostics
from latentmix.models.base.input import with_headers
from latentmix.models.base.model import checked_params, described, fitted_headers
from latentmix.models.topics.model import LDA
from latentmix.numerics.precision import in_precision
from latentmix.parameters.fixed import NOTHING


def unfitted_fields(model: Any, params: Any, columns: Any, dtype: Any = None) -> dict[str, Any]:
    model = checked_model(model)
    header = fitted_headers(model).x
    if dtype is None:
        # No rows show whether float32 would resolve the parameters, so they keep the digits that they have.
        leaves = jax.tree.leaves(described(model, params).arrays())
        dtype = model._dtype or np.dtype(
            np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
        )
    params = in_precision(dtype, lambda: checked_params(model, params, "params", dtype))
    given = described(model, params)
    in_precision(dtype, given.check_values)
    width = params.topics.shape[1] if isinstance(model, LDA) else given.n_columns
    if columns is None:
        columns = names_of(header) or model._inputs.column_names or width
    elif header is not None:
        raise ValueError("the model comes from a fit, so it already has its columns; leave columns out.")
    if columns is None:
        raise ValueError(f"the parameters of {model} do not show the number of columns; pass columns.")
    if not isinstance(columns, numbers.Integral):
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        if len(set(names)) < len(names):
            raise ValueError("columns has a name twice; make them differ.")
        header, columns = header or Header.of_numbers(names), len(names)
    n_columns = checked_count(columns, "columns", 1, 2**31 - 1)
    if width not in (None, n_columns):
        raise ValueError(f"params is for {width} column(s), not {n_columns}; make them agree.")
    if isinstance(model, LDA):
        # The driver sees a document as pieces of words and their counts.
        model = model._replace(_n_words=width, _vocabulary=names_of(header))
        header, n_columns = None, 2 * PIECE

    no = np.asarray(False)
    unknown, headers = np.full((), np.nan, dtype), fitted_headers(model)._replace(x=header)
    return {
        "model": with_headers(model, headers),
        "params": params,
        "objective": unknown,
        "trace": np.zeros(0, dtype),
        "n_iter": np.zeros((), np.int32),
        "converged": no,
        "restart_objectives": np.zeros(0, dtype),
        "diagnostics": Diagnostics._of_no_rows(model._n_components, n_columns, dtype),
        "_log_likelihood": unknown,
        "_total_weight": np.zeros((), dtype),
        "_weighting": UNWEIGHTED.weighting("auto", dtype),
        "_statistics": None,
        "_is_updated": no,
        "_n_columns": n_columns,
        "_header": headers.x,
        "_covariate_header": headers.covariates,
        "_classes": headers.classes,
        "_fixed": NOTHING,
    }
