"""Update a fit with rows that have just arrived, from the statistics that it keeps of the earlier ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from latentmix.data.findings import surveyed
from latentmix.data.frames import check_aligned
from latentmix.data.parameters import checked_setting
from latentmix.data.reader import Beside
from latentmix.data.rows import Rows
from latentmix.data.shards import is_sharded
from latentmix.data.sources import is_streamed
from latentmix.data.table import training_table
from latentmix.fitting.inputs import check_arguments, observed
from latentmix.fitting.trouble import degeneracies, warn
from latentmix.numerics.batching import everywhere, is_traced, namespace, select


def updated(fit: Any, x: Any, weights: Any, lengths: Any, labels: Any, covariates: Any, forget: Any) -> Any:
    model, dtype = fit.model, fit.objective.dtype
    if not model._has_update:
        raise ValueError(f"{model} keeps no statistics of its rows; refit with init=fit.params.")
    forget = checked_setting(forget, "forget", above=None)
    if not is_traced(forget) and not 0 <= forget < 1:
        raise ValueError(f"forget is a share of the earlier rows' weight, from 0 to under 1, not {forget:g}.")
    check_aligned(x, weights=weights, labels=labels)
    _, x, lengths = model._read(x, lengths)
    if is_streamed(x, model._is_sequential) and not hasattr(x, "__array__"):
        raise TypeError("x comes in chunks; update with each of them in turn.")
    matrix, options = fit._checked_steps(np.asarray(x) if is_sharded(x) else x, lengths, covariates)
    if len(matrix) == 0:
        return fit
    beside = Beside(weights, labels, options["covariates"], None)
    check_arguments(model, beside)
    given = observed(model, matrix, None, options["lengths"], beside, dtype, None)
    given = given if weights is None else given.scaled(fit._weighting.scale)
    table, _ = training_table(*surveyed(given, model._rules), model._pace(1))
    result = _stepped(fit, table.rows, namespace(forget).asarray(1 - forget, dtype))
    if not is_traced(result):
        warn(degeneracies(result), stacklevel=3)
    return result


@jax.jit
def _stepped(fit: Any, rows: Rows, kept: Array) -> Any:
    model, old = fit.model, fit.model._to_working(fit.params)
    of_rows, statistics = model._expect_new(fit.params, fit._statistics, fit._fixed, rows)
    remembered = model._recentred(fit._statistics, old, old)
    statistics = jax.tree.map(lambda earlier, new: kept * earlier + new, remembered, statistics)
    params = fit._fixed.restore(fit.params, model._publish(model._maximize(old, statistics, fit._fixed)))
    new = model._to_working(params)
    found = model._diagnose(new, statistics.counts, rows.row_weight)
    found = found._replace(effective_counts=found.effective_counts / fit._weighting.scale)
    stepped = fit._replace(
        params=params,
        objective=of_rows / model._objective_scale(fit._weighting),
        diagnostics=fit.diagnostics._with_components(found),
        _log_likelihood=jnp.full_like(of_rows, jnp.nan),
        _total_weight=kept * fit._total_weight + rows.weights.sum(),
        _statistics=model._recentred(statistics, old, new),
        _is_updated=jnp.array(True),
    )
    is_finite = everywhere(jnp.isfinite, (params, of_rows))
    has_rows = rows.weights.any()
    refused = fit._replace(diagnostics=fit.diagnostics._replace(non_finite=has_rows))
    return select(is_finite & has_rows, stepped, refused)
