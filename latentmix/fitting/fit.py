"""The entry point."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import jax
from jaxtyping import Array, ArrayLike

from latentmix.data.arrays import checked_count, checked_key
from latentmix.data.fixed import checked_fixed
from latentmix.data.labels import checked_partition
from latentmix.data.table import pad_rows, training_table
from latentmix.fitting import arguments
from latentmix.fitting.inputs import checked_inputs
from latentmix.fitting.plan import make_plan
from latentmix.fitting.result import Fit
from latentmix.fitting.search import publish, search
from latentmix.fitting.starts import Setting, set_up
from latentmix.fitting.trouble import FitWarning, degeneracies, not_converged
from latentmix.methods.base import Method
from latentmix.models.base import Model
from latentmix.numerics.batching import is_traced, namespace, to_host


def fit(
    key: Array,
    model: Model,
    x: Any,
    *,
    method: Method | None = None,
    restarts: int | Literal["auto"] = "auto",
    init: Any = None,
    init_labels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    fixed: Iterable[str] = (),
    max_iter: int = 1000,
    tol: float | None = None,
    stop_on: Literal["objective", "parameters"] = "objective",
) -> Fit:
    """Fit a model from several starts, and return the best sound result.

    This is a pure function of its arguments. It also works under `jit` and `vmap`, where it cannot
    raise or warn about values and reports through `Fit.diagnostics` alone.

    Args:
        key: a JAX PRNG key. The same key gives the same fit.
        model: such as `Mixture(Gaussian("full"), k=3)` or `KMeans(k=3)`.
        x: (rows, columns), or 1-D for one column, with NaN in missing cells. The fit is in float32,
            unless x64 is on and `x` is not float32.
        method: how to climb. None chooses the best one for the model.
        restarts: "auto" explores from a number of starts sized to the problem and finishes the
            best few. An integer runs that many starts to the end.
        init: parameters to start one run from. With `fixed`, further restarts redraw the free ones.
        init_labels: (rows,) or a partition into 0, ..., k - 1 to start one run from.
        weights: (rows,) a weight of 2 counts a row twice, and a row of weight zero is absent,
            whatever it holds.
        labels: (rows,) each row's known component, or -1. The likelihood is then that of the rows
            and their known labels together.
        covariates: (rows, p) or (rows,), the inputs of a `LinearRegression`.
        fixed: paths of parameters to hold at their value in `init`, such as "components.means".
        max_iter: the most steps that a start may take.
        tol: the threshold for `stop_on`; by default 1e-6 for the objective and 1e-4 for the
            parameters. Zero runs exactly `max_iter` steps.
        stop_on: "objective" stops when the estimated gain still to come, per unit weight, is under
            `tol`; for k-means, relative to the inertia. "parameters" stops when no parameter moves
            by `tol` in a step: means in standard deviations, weights and scales relatively.

    Raises:
        ValueError, TypeError: on bad input, naming the argument and the remedy.

    Warns:
        FitWarning: if the fit did not converge, or something in it degenerated.

    Example:
        >>> import jax, latentmix as lm
        >>> x = jax.random.normal(jax.random.key(1), (200, 2)).at[:50].add(8.0)
        >>> fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k=2), x)
        >>> sorted(round(weight, 2) for weight in fit.params.weights.tolist())
        [0.25, 0.75]
    """
    key = checked_key(key)
    method = arguments.checked_method(method)
    max_iter = checked_count(max_iter, "max_iter", 0, arguments.MOST_ITERATIONS)
    model, given, gaps, init = checked_inputs(
        model, x, weights=weights, labels=labels, covariates=covariates, params=init, params_argument="init"
    )
    held = checked_fixed(fixed, init)
    stopping = arguments.checked_stopping(tol, max_iter, stop_on, given.weights.dtype)
    plan = make_plan(
        model, len(given.x), given.x.shape[1], arguments.checked_restarts(restarts, init, init_labels, held)
    )
    arguments.check_enough_rows(given.weights, model._n_components)
    table = training_table(given, gaps)
    if init_labels is not None:
        init_labels = checked_partition(init_labels, given.weights, model._n_components)
        init_labels = pad_rows(init_labels, len(table.rows.weights))

    problem, runs = set_up(Setting(key, model, method, table, init, init_labels), plan, held)
    # Once the rows are sorted, the first copy can go.
    del table
    winner, diagnostics, trace, restart_objectives = search(problem, method, stopping, plan, runs, max_iter)
    params, log_likelihood, objective = to_host(
        publish(problem, winner.report.params, init if held else None)
    )
    valid, xp = to_host(problem.valid), namespace(objective)
    result = Fit(
        model=problem.model,
        params=params,
        objective=objective,
        trace=trace,
        n_iter=xp.maximum(winner.n_iter, 0),
        converged=winner.converged & xp.isfinite(objective),
        restart_objectives=restart_objectives,
        diagnostics=diagnostics,
        _log_likelihood=log_likelihood,
        _total_weight=problem.total_weight,
        _n_columns=given.x.shape[1],
        _column_names=given.names,
        _covariate_names=given.covariate_names,
        _fixed=held,
    )
    determined = min(model._n_outcomes(given.x.shape[1]) - 1, 2**31 - 1)
    diagnostics = diagnostics._replace(
        overparameterised=xp.asarray(labels is None and result.n_parameters > int(determined)),
        invalid_input=~valid,
        non_finite=valid & (diagnostics.non_finite | ~xp.isfinite(objective)),
    )
    result = result._replace(diagnostics=diagnostics)
    if is_traced(result):
        return result
    _warn(result, stopping.tol)
    return jax.device_put(result)


def _warn(result: Fit, tol: Array) -> None:
    diagnostics = result.diagnostics
    troubles = list(degeneracies(diagnostics, result._column_names))
    # With tol=0 a fit never stops as converged, but one that got there is not doubtful.
    settled = tol == 0 and diagnostics.remaining_gain < arguments.DEFAULT_TOL["objective"]
    if not (result.converged or settled or diagnostics.non_finite):
        troubles.append(not_converged(diagnostics, int(result.n_iter)))
    for trouble in troubles:
        warnings.warn(str(trouble), FitWarning, stacklevel=3)
