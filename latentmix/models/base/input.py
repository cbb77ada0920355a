"""Bring a caller's rows into the form that a model's `InputSpec` asks for."""

from typing import Any, TypeVar

import jax
import numpy as np

from latentmix.data.frames.header import Header, Headers
from latentmix.data.frames.reading import in_order_of, named_columns
from latentmix.data.input.arrays import as_matrix, cast, numeric_array, read_for
from latentmix.data.input.cells import Rules, Violation, summarise_cells
from latentmix.data.input.covariates import read_covariates
from latentmix.data.input.groups import Groups
from latentmix.data.input.new_rows import check_width
from latentmix.data.input.sequences import end_to_end, with_columns
from latentmix.data.input.sparse import SparseMatrix
from latentmix.families.covariates import names_used_by
from latentmix.models.base.model import (
    Model,
    checked_covariates,
    described,
    fitted_headers,
    in_one_type,
    takes_levels,
)
from latentmix.numerics.batching import is_traced, without_compiling
from latentmix.numerics.meshes import unrepeated

_Model = TypeVar("_Model", bound=Model)


def with_headers(model: _Model, headers: Headers | None) -> _Model:
    """Compiled programs get the model without any, so that other names do not compile them again."""
    inner = {name: with_headers(own, headers) for name, own in vars(model).items() if isinstance(own, Model)}
    return model._replace(_headers=None if headers == Headers() else headers, **inner)


def for_groups(model: _Model, lengths: Any) -> _Model:
    """With groups, a mixture reads its rows as a model of sequences does."""
    changes: Any = {
        name: for_groups(own, lengths) for name, own in vars(model).items() if isinstance(own, Model)
    }
    if hasattr(model, "_is_grouped"):
        changes["_is_grouped"] = isinstance(lengths, Groups) or None
    return model._replace(**changes) if changes else model


def covariates_read_by(
    model: Model, covariates: Any, wanted: Header | None = None, present: Any = True
) -> tuple[Any, Header | None]:
    """A matrix and its header. If the model names all that it uses, a frame's other columns are left out."""
    has_levels = takes_levels(model)
    return read_covariates(
        covariates, names_used_by(model) if has_levels else None, has_levels, wanted, present
    )


def rules_of(model: Model) -> Rules:
    return jax.tree_util.Partial(_violations, model)


def _violations(model: Model, x: Any) -> list[Violation]:
    return model._inputs.violations(x)


def checked_rows(model: Model, params: Any, x: Any, covariates: Any) -> tuple[Any, Any, Any]:
    """The arguments of a pure method, in one type and with shapes that agree."""
    given, matrix = described(model, unrepeated(params)), as_matrix(_in_fitted_order(model, x))
    params = in_one_type(given.arrays())
    check_width(matrix, given.n_columns)
    covariates = checked_covariates(model, covariates, len(matrix), params)
    if isinstance(matrix, SparseMatrix):
        summarise_cells(matrix, np.ones(len(matrix), bool), rules_of(model), "x", None)
        return params, matrix, covariates
    with jax.ensure_compile_time_eval():
        return params, cast(matrix, jax.tree.leaves(params)[0].dtype), covariates


def with_given_cells(model: Model, x: Any, imputed: Any) -> Any:
    """An imputed matrix in the shape of `x`: in NumPy, if its type would round the observed cells."""
    given = numeric_array(_in_fitted_order(model, x), "x")
    imputed = without_compiling(lambda matrix: matrix.reshape(given.shape), imputed)
    if is_traced(imputed) or isinstance(given, jax.Array) or np.can_cast(given.dtype, imputed.dtype):
        return imputed
    return np.where(given != given, np.asarray(imputed), given)


def read_documents(model: Model, x: Any, lengths: Any) -> tuple[Model, Any, Any]:
    """Documents as sequences, and the model with their vocabulary. Other data stays as it is."""
    if (documents := model._inputs.documents) is None:
        return model, x, lengths
    if lengths is not None:
        raise ValueError(
            f"the rows of {type(model).__name__} are whole documents; leave out lengths and groups."
        )
    return documents.read(x)


def as_table(model: Model, x: Any, lengths: Any) -> tuple[Any, Header | None, Any]:
    """Rows to be fitted as one matrix, with their header and the lengths of any sequences."""
    spec = model._inputs
    if spec.is_sequential:
        x = with_columns(x, spec.column_names, "x")
    x, lengths = joined_sequences(model, x, lengths)
    return *read_for(x, spec.takes, spec.column_names), lengths


def joined_sequences(model: Model, x: Any, lengths: Any) -> tuple[Any, Any]:
    """Any sequences end to end, with their lengths."""
    spec = model._inputs
    if isinstance(lengths, Groups):
        if not (spec.is_sequential or for_groups(model, lengths)._inputs.is_sequential):
            raise ValueError(f"groups are not used by {model}; leave them out, or use lm.Mixture.")
        return x, lengths
    if lengths is not None and not spec.is_sequential:
        takes_groups = for_groups(model, Groups.end_to_end([1]))._inputs.is_sequential
        raise ValueError(
            f"lengths are not used by {model}; leave them out"
            + ", or if some rows share a component, pass an id for each row as groups=" * takes_groups
            + "."
        )
    return end_to_end(x, lengths) if spec.is_sequential and not spec.documents else (x, lengths)


def _in_fitted_order(model: Model, x: Any) -> Any:
    return named_columns(in_order_of(x, fitted_headers(model).x), model._inputs.column_names, "x")
