"""The two halves of an EM step, for those who write their own loop."""

from functools import partial
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.arrays import as_matrix, column_names, working_dtype
from latentmix.data.parameters import finite_values, parameter_array
from latentmix.data.rows import Rows
from latentmix.data.table import Table, cast, checked_weights, pad_rows, training_table
from latentmix.fitting import arguments
from latentmix.fitting.plan import Plan, make_plan
from latentmix.fitting.problem import pose
from latentmix.models.base import Model
from latentmix.numerics.pytree import Record


@final
class Statistics(Record, repr=False, eq=False):
    """What `e_step` hands to `m_step`: a pytree whose size does not grow with the rows.

    The sums are taken about the parameters of the E-step, and carry those with them.
    """

    _model: Model
    _params: Any
    _sums: Any
    _sample: Rows

    @property
    def effective_counts(self) -> Float[Array, "k"]:
        """The weight that each component holds."""
        return self._sums.counts


def e_step(
    model: Model,
    params: Any,
    x: Any,
    *,
    weights: ArrayLike | None = None,
    responsibilities: ArrayLike | None = None,
) -> tuple[Float[Array, ""], Statistics]:
    """One pass over the data. It is pure, and works under `jit` and `vmap`.

    Args:
        model: the model.
        params: its current parameters.
        x: (rows, columns), or 1-D for one column.
        weights: (rows,) as for `fit`.
        responsibilities: (rows, k) to use in place of the posterior, as in hard or annealed EM.

    Returns:
        The objective at `params`, and the expected statistics for `m_step`.

    Example:
        >>> import latentmix as lm
        >>> model, x = lm.KMeans(2), [0.0, 1.0, 10.0, 11.0]
        >>> objective, statistics = lm.e_step(model, lm.KMeansParams([[0.0], [10.0]]), x)
        >>> float(objective), lm.m_step(model, statistics).centers.tolist()
        (-2.0, [[0.5], [10.5]])
    """
    arguments.check_model(model)
    names = column_names(x)
    matrix = as_matrix(x, names)
    (rows, n_columns), dtype = matrix.shape, working_dtype(matrix)
    row_weights = checked_weights(weights, rows, dtype)
    plan = make_plan(model, rows, n_columns, 1)
    table = training_table(matrix, row_weights, dtype, names)
    params = arguments.checked_params(model, params, "params", n_columns, dtype)
    if responsibilities is not None:
        given = parameter_array(responsibilities, (rows, model._n_components), "responsibilities")
        values = finite_values(given, "responsibilities")
        if values is not None and values.min() < 0:
            raise ValueError(
                f"responsibilities is negative at row {values.min(1).argmin()}; use probabilities."
            )
        responsibilities = pad_rows(cast(given, dtype), len(table.rows.weights))
    return _expect(model, params, table, responsibilities, plan)


def m_step(model: Model, statistics: Statistics) -> Any:
    """The parameters that best fit the statistics of an `e_step`. It is pure, like `e_step`.

    Args:
        model: the model that was given to `e_step`.
        statistics: the second result of `e_step`.
    """
    arguments.check_model(model)
    if not isinstance(statistics, Statistics):
        raise TypeError(
            f"statistics must be the second result of lm.e_step, not {type(statistics).__name__}."
        )
    if model != statistics._model:
        raise ValueError(
            f"statistics are for {statistics._model}, not {model}; pass the same model to both steps."
        )
    return _maximize(statistics)


@partial(jax.jit, static_argnames="plan")
def _expect(
    model: Model, params: Any, table: Table, responsibilities: Array | None, plan: Plan
) -> tuple[Array, Statistics]:
    problem = pose(model, table, plan.sample_rows, plan.try_fast)
    model, rows = problem.model, problem.rows
    working = model._to_working(params)
    objective, sums, _ = problem.update(working)
    if responsibilities is not None:
        given = jnp.where(rows.weights[None] > 0, responsibilities.T, 0)
        sums = model._collect(working, rows, lambda block: block, given)
    objective, sums = jax.tree.map(lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), (objective, sums))
    return objective, Statistics(model, working, sums, problem.sample)


@jax.jit
def _maximize(statistics: Statistics) -> Any:
    model, sums = statistics._model, statistics._sums
    return model._publish(model._revive(model._maximize(statistics._params, sums), sums, statistics._sample))
