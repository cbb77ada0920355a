"""Check that the parts of a loaded fit agree with each other."""

from typing import Any

import jax
import numpy as np

from latentmix.data.frames.header import CellKind, Header, Headers
from latentmix.data.input.groups import Groups
from latentmix.data.input.weights import Weighting
from latentmix.fitting.online.drift import DriftMonitor
from latentmix.fitting.online.guide import Guide
from latentmix.fitting.online.update import Memory, Sums
from latentmix.fitting.result.record import Fit
from latentmix.fitting.result.unfitted import unfitted_fields
from latentmix.fitting.states.foreign import conformed, has_foreign
from latentmix.models.base.input import for_groups, with_headers
from latentmix.models.base.model import has_users_density
from latentmix.models.covariates import n_covariates
from latentmix.models.mixture.base import group_counts
from latentmix.numerics.compiling import compiled
from latentmix.parameters.fixed import Fixed, checked_fixed, path_text
from latentmix.storage.outline import (
    DataForm,
    check_sizes,
    constructed,
    made_up_rows,
    outline_of,
)

NUMBER, COUNT, FLAG = np.float32(0), np.int32(0), np.False_


def checked_fit(fit: Any) -> Fit:
    """With the user's own types of parameters put back."""
    batch, form = fit.objective.shape, DataForm(fit._n_columns, fit._total_weight.dtype)
    if fit._statistics is None:
        return _checked_unfitted(fit, form)
    outline = outline_of(fit.model, fit.params, form, batch, whole=fit)
    steps, starts = (
        np.shape(array)[len(batch) :][:1] or (1,) for array in (fit.trace, fit.restart_objectives)
    )
    of_starts = jax.ShapeDtypeStruct(starts, bool)
    diagnostics = outline.diagnostics._replace(
        **dict.fromkeys(("overparameterized", "invalid_input", "non_finite"), FLAG),
        **dict.fromkeys(("restart_converged", "restart_spurious", "restart_reached"), of_starts),
        remaining_gain=NUMBER,
    )
    like = fit._replace(
        **dict.fromkeys(("objective", "_log_likelihood", "_total_weight"), NUMBER),
        model=outline.model,
        params=outline.params,
        trace=jax.ShapeDtypeStruct(steps, form.dtype),
        n_iter=COUNT,
        converged=FLAG,
        restart_objectives=jax.ShapeDtypeStruct(starts, form.dtype),
        diagnostics=diagnostics,
        _statistics=None,
        _online=None,
        _is_updated=FLAG,
        _weighting=Weighting(FLAG, NUMBER),
    )
    statistics, memory = fit._statistics, fit._online
    fit = conformed(fit._replace(_statistics=None, _online=None), like, "fit", batch)
    model = for_groups(outline.model, None if group_counts(statistics) is None else Groups.end_to_end([1]))
    sums = jax.eval_shape(lambda *given: _statistics(*given, form), model, outline.working)
    fit = fit._replace(_statistics=conformed(statistics, sums, "fit.statistics", batch))
    fit = fit._replace(_online=_checked_memory(memory, fit, outline.params, sums))
    computed_with = {"objective": fit.objective, "params": fit.params, "statistics": fit._statistics}
    check_precision(computed_with | {"online": fit._online}, form.dtype)
    check_fixed(fit._fixed, fit.params)
    _check_header(fit._header, fit.model._inputs.takes(form.n_columns), "header")
    _check_header(fit._covariate_header, [CellKind.CATEGORIES] * n_covariates(fit.model), "covariate_header")
    _check_classes(fit._classes, fit.model._n_components)
    if fit._header is not None and fit.model._inputs.column_names not in (None, fit.columns):
        raise ValueError("the header and the model name different columns")
    return fit._replace(
        model=with_headers(fit.model, Headers(fit._header, fit._covariate_header, fit._classes))
    )


def _checked_unfitted(fit: Fit, form: DataForm) -> Fit:
    """A fit that was made from parameters is made from them again."""
    params = fit.params
    if has_foreign(params):
        params = conformed(params, outline_of(fit.model, None, form, whole=fit).params, "fit.params")
    check_sizes(fit.model, jax.tree.leaves(fit), form.n_columns)
    model = with_headers(constructed(fit.model), Headers(fit._header, fit._covariate_header, fit._classes))
    columns = form.n_columns if has_users_density(model) and fit._header is None else None
    like = Fit(**unfitted_fields(model, params, columns, form.dtype))
    _check_header(fit._header, model._inputs.takes(form.n_columns), "header")
    conformed(fit._replace(model=None, params=None), like._replace(model=None, params=None), "fit")
    return like


def _checked_memory(memory: Any, fit: Fit, params: Any, sums: Any) -> Memory:
    batch, dtype = fit.objective.shape, fit._total_weight.dtype
    column = jax.ShapeDtypeStruct(
        (fit._n_columns * (1 + fit.model._inputs.lags) + n_covariates(fit.model),), dtype
    )
    pair = jax.ShapeDtypeStruct((2, *column.shape), dtype)
    watch: Any = DriftMonitor._make([column, column, pair, pair, NUMBER, pair, FLAG])
    if memory is None:
        # Format version 1 saved no statistics for detecting drift, so the data is assumed to have drifted.
        ones = DriftMonitor._make(np.ones((*batch, *leaf.shape), dtype) for leaf in watch)
        ones = ones._replace(has_drifted=np.ones(batch, bool))  # type: ignore[arg-type]
        memory = Memory.of(fit.params, fit._total_weight, fit._statistics, ones)
    if memory.sums is None:
        memory = Memory.of(fit.params, fit._total_weight, fit._statistics, memory.guide.watch)
    like = Memory(
        Guide._make([NUMBER, sums, watch]), Sums._make([params, (NUMBER, sums), (NUMBER, sums), sums.counts])
    )
    return conformed(memory, like, "fit.online", batch)


def check_precision(tree: Any, dtype: np.dtype) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, np.ndarray) or (leaf.dtype.kind == "f" and leaf.dtype != dtype):
            raise ValueError(f"{path_text(path)} must be an array of {dtype}")


def check_fixed(fixed: Any, params: Any) -> None:
    if not isinstance(fixed, Fixed) or checked_fixed(fixed, params) != fixed:
        raise ValueError("fixed does not list whole parameters")


def _check_classes(classes: Any, k: int) -> None:
    if classes is not None and (type(classes) is not tuple or not 0 < len(set(classes)) == len(classes) <= k):
        raise ValueError(f"classes must list up to {k} names, without repeats")


def _check_header(header: Any, takes: list[CellKind], where: str) -> None:
    if header is None:
        return
    fields: Any = (header.names, header.categories, header.ordered) if isinstance(header, Header) else [None]
    if not all(type(field) is tuple and len(field) == len(takes) for field in fields):
        raise ValueError(f"{where} must describe {len(takes)} column(s)")
    for values in header.names, *(values for values in header.categories if values is not None):
        if type(values) is not tuple or len(set(values)) < len(values):
            raise ValueError(f"the names and the categories in {where} must be lists without repeats")
    if header.taken(takes) != header:
        raise ValueError(f"{where} has categories where the model takes numbers")


@compiled("form")
def _statistics(model: Any, working: Any, form: DataForm) -> Any:
    model._objective.penalty(working)
    return model._expect(working, made_up_rows(model, form), False)[1]
