"""The entry point."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jaxtyping import Array, ArrayLike

from latentmix.data.arrays import checked_count, checked_key
from latentmix.data.fixed import checked_fixed
from latentmix.data.labels import checked_partition
from latentmix.data.table import training_table
from latentmix.fitting import arguments, implicit
from latentmix.fitting.differentiation import with_derivatives
from latentmix.fitting.inputs import Inputs, check_model, checked_inputs
from latentmix.fitting.plan import make_plan
from latentmix.fitting.result import Fit
from latentmix.fitting.search import publish, search
from latentmix.fitting.starts import Setting, set_up
from latentmix.fitting.trouble import Trouble, degeneracies, uncertainty, unfinished, warn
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
    lengths: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    fixed: Iterable[str] = (),
    max_iter: int = 1000,
    tol: float | None = None,
    stop_on: Literal["objective", "parameters"] = "objective",
) -> Fit:
    """Fit a model from several starts, and return the best sound result.

    This is a pure function of its arguments. It also works under `jit` and `vmap`, where it cannot
    raise or warn about values and reports through `Fit.diagnostics` alone. Under `grad` and `jvp` it
    gives the derivatives of the optimum in `x`, `weights`, `covariates`, the model's numeric settings
    and the `fixed` part of `init`.

    Args:
        key: a JAX PRNG key. The same key gives the same fit.
        model: such as `Mixture(Gaussian("full"), k=3)` or `KMeans(k=3)`.
        x: (rows, columns), or 1-D for one column, with NaN in missing cells. The fit is in float32,
            unless x64 is on and `x` is not float32. A model of sequences also takes a list of those.
        method: `AcceleratedEM()`, `EM()`, `GeneralizedEM(optimizer)` or `Gradient(optimizer)`.
            None chooses the first of these that the model can take.
        restarts: "auto" searches, by many short runs and then split-and-merge moves from the best, on a
            sample if the data is large. An integer runs that many starts to the end.
        init: parameters to start one run from. With `fixed`, further restarts redraw the free ones.
        init_labels: (rows,) or a partition into 0, ..., k - 1 to start one run from.
        weights: (rows,) a weight of 2 counts a row twice, and a row of weight zero is absent,
            whatever it holds. A model of sequences takes one for each sequence.
        lengths: (sequences,) for a model of sequences, when `x` holds several end to end.
        labels: (rows,) each row's known component, or -1. The likelihood is then that of the rows
            and their known labels together.
        covariates: (rows, p) or (rows,), the inputs of a `LinearRegression`.
        fixed: paths of parameters to hold at their value in `init`, such as "components.means".
        max_iter: the most steps that a start may take.
        tol: the threshold for `stop_on`; by default 1e-6 for the objective and 1e-4 for the
            parameters, and in minibatches 1e-3 and 1e-2. Zero runs exactly `max_iter` steps.
        stop_on: "objective" stops when the estimated gain still to come, per unit weight, is under
            `tol`; for k-means, relative to the inertia. "parameters" stops when no parameter moves
            by `tol` in a step: means in standard deviations, weights and scales relatively.

    Raises:
        ValueError, TypeError: on bad input, naming the argument and the remedy.

    Warns:
        FitWarning: if the fit did not converge, something in it degenerated, or one start alone found it.

    Example:
        >>> import jax, latentmix as lm
        >>> x = jax.random.normal(jax.random.key(1), (200, 2)).at[:50].add(8.0)
        >>> fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k=2), x)
        >>> sorted(round(weight, 2) for weight in fit.params.weights.tolist())
        [0.25, 0.75]
    """
    check_model(model)
    # A derivative reads the options again, which would find an iterator empty.
    fixed = list(fixed) if isinstance(fixed, Iterator) else fixed
    options = Options(method, restarts, fixed, max_iter, stop_on)
    given = Arguments(
        checked_key(key), model, x, weights, lengths, labels, covariates, init, init_labels, tol
    )
    return with_derivatives(partial(_fit, options), partial(_follower, options), given)


class Arguments(NamedTuple):
    """Those of `fit` that may be traced."""

    key: Array
    model: Model
    x: Any
    weights: Any = None
    lengths: Any = None
    labels: Any = None
    covariates: Any = None
    init: Any = None
    init_labels: Any = None
    tol: Any = None

    def checked(self) -> Inputs:
        return checked_inputs(
            self.model,
            self.x,
            weights=self.weights,
            lengths=self.lengths,
            labels=self.labels,
            covariates=self.covariates,
            params=self.init,
            params_argument="init",
        )


class Options(NamedTuple):
    method: Any
    restarts: Any
    fixed: Any
    max_iter: int
    stop_on: Any
    narrow_rounds: int | None = None
    """For a search among many: a narrower one than usual, of at most this many rounds."""


def _fit(options: Options, passed: Arguments) -> Fit:
    result, troubles = quiet_fit(options, passed)
    warn(troubles, stacklevel=4)
    return result if is_traced(result) else jax.device_put(result)


def quiet_fit(options: Options, passed: Arguments) -> tuple[Fit, list[Trouble]]:
    """A fit in NumPy arrays and what `fit` would warn of, unless it is traced."""
    method, restarts, fixed, max_iter, stop_on, narrow_rounds = options
    max_iter = checked_count(max_iter, "max_iter", 0, arguments.MOST_ITERATIONS)
    inputs, init_labels = passed.checked(), passed.init_labels
    model, given, gaps, init = inputs
    (rows, n_columns), held = given.x.shape, checked_fixed(fixed, init)
    method = arguments.checked_method(method, model, n_columns)
    stopping = arguments.checked_stopping(passed.tol, max_iter, stop_on, method, given.weights.dtype)
    restarts = arguments.checked_restarts(restarts, init, init_labels, held)
    plan = make_plan(model, rows, n_columns, restarts, method, narrow_rounds)
    arguments.check_enough_rows(given.weights, model._n_used)
    table, arranged = training_table(given, gaps, plan.pace)
    if init_labels is not None:
        init_labels = inputs.per_step(init_labels, "init_labels")
        init_labels = arranged(checked_partition(init_labels, given.weights, model._n_components))

    setting = Setting(passed.key, model, method, table, init, init_labels)
    posed = set_up(setting, plan, held)
    if init_labels is None:
        # Once the rows are sorted, the first copy can go.
        setting = setting._replace(table=None)
        del table
    problem = posed.whole
    winner, diagnostics, trace, restart_objectives = search(setting, posed, stopping, plan, max_iter)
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
        overparameterised=xp.asarray(given.labels is None and result._count() > int(determined)),
        invalid_input=~valid,
        non_finite=valid & (diagnostics.non_finite | ~xp.isfinite(objective)),
    )
    result = result._replace(diagnostics=diagnostics)
    if is_traced(result):
        return result, []
    # With tol=0 a fit never stops as converged, but one that got there is not doubtful.
    settled = stopping.tol == 0 and diagnostics.remaining_gain < arguments.default_tol("objective", method)
    troubles = [] if diagnostics.non_finite else [*degeneracies(result, given.names), *uncertainty(result)]
    if diagnostics.non_finite or not (result.converged or settled):
        troubles.append(unfinished(result, method))
    return result, troubles


def _follower(options: Options, passed: Arguments, result: Fit) -> Callable[[Arguments], implicit.Outputs]:
    """The function of the arguments whose derivatives are those of `result`."""
    # Values that are known here are not in the function, where they are traced.
    model, given, gaps, init = passed.checked()
    method = arguments.checked_method(options.method, model, given.x.shape[1])
    if method._is_stochastic:
        raise ValueError(
            "a fit in minibatches does not reach an optimum, so it has no gradient; "
            "leave batch_size out, or use method=lm.EM()."
        )
    plan, held = (
        make_plan(model, len(given.x), given.x.shape[1], 1, method)._replace(try_fast=False),
        result._fixed,
    )
    inputs = implicit.Inputs(model, training_table(given, gaps, plan.pace)[0], init)
    optimum = implicit.polish(inputs, result.params, plan, held)

    def follow(passed: Arguments) -> implicit.Outputs:
        model, given, _, init = passed.checked()
        # A row of weight zero is absent, so its weight has no effect either.
        sequences = given.sequences and given.sequences._replace(weights=_present(given.sequences.weights))
        given = given._replace(weights=_present(given.weights), sequences=sequences)
        table, _ = training_table(given, gaps, plan.pace)
        return implicit.follow(implicit.Inputs(model, table, init), optimum, plan, held)

    return follow


def _present(weights: Any) -> Any:
    return namespace(weights).where(weights > 0, weights, 0)
