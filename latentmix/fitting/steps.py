"""The two halves of an EM step, for those who write their own loop."""

from collections.abc import Iterable
from functools import partial
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from latentmix.data.arrays import cast
from latentmix.data.fixed import NOTHING, Fixed, checked_fixed
from latentmix.data.frames import check_aligned
from latentmix.data.parameters import parameter_array
from latentmix.data.reader import Beside
from latentmix.data.rows import Rows
from latentmix.data.table import Table, training_table
from latentmix.fitting.inputs import check_model, checked_inputs
from latentmix.fitting.plan import Plan, make_plan
from latentmix.fitting.problem import pose
from latentmix.models.base import Model
from latentmix.numerics.batching import is_traced
from latentmix.numerics.pytree import Record, blueprint, static


@final
class Statistics(Record, repr=False, eq=False):
    """What `e_step` hands to `m_step`: a pytree whose size does not grow with the rows.

    The sums are taken about the parameters of the E-step, and carry those with them.
    """

    _model: Model
    _published: Any
    _params: Any
    _sums: Any
    _sample: Rows | None
    _blueprint: Any = static()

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
    lengths: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    responsibilities: ArrayLike | None = None,
) -> tuple[Float[Array, ""], Statistics]:
    """One pass over the data. It is pure, and works under `jit` and `vmap`.

    Args:
        model: the model.
        params: its current parameters.
        x: (rows, columns), or 1-D for one column.
        weights, lengths, labels, covariates: as for `fit`.
        responsibilities: (rows, k) to use in place of the posterior, as in hard or annealed EM.
            The steps of a chain are then taken as independent.

    Returns:
        The objective at `params`, with any log prior, and the expected statistics for `m_step`.

    Example:
        >>> import latentmix as lm
        >>> model, x = lm.KMeans(2), [0.0, 1.0, 10.0, 11.0]
        >>> objective, statistics = lm.e_step(model, lm.KMeansParams([[0.0], [10.0]]), x)
        >>> float(objective), lm.m_step(model, statistics).centers.tolist()
        (-2.0, [[0.5], [10.5]])
    """
    check_model(model)
    if not model._has_update:
        raise ValueError(f"{model} has no statistics for an M-step; use lm.fit, or lm.elbo for the bound.")
    objective, statistics = _expect(
        *checked_step(model, params, x, weights, lengths, labels, covariates, responsibilities)
    )
    return objective, statistics._replace(_blueprint=blueprint(model))


def m_step(model: Model, statistics: Statistics, *, fixed: Iterable[str] = ()) -> Any:
    """The parameters that best fit the statistics of an `e_step`. It is pure, like `e_step`.

    Args:
        model: the model that was given to `e_step`.
        statistics: the second result of `e_step`.
        fixed: paths of parameters to leave as they were in `e_step`, as for `fit`.
    """
    check_model(model)
    if not isinstance(statistics, Statistics):
        raise TypeError(
            f"statistics must be the second result of lm.e_step, not {type(statistics).__name__}."
        )
    if blueprint(model) != statistics._blueprint:
        raise ValueError(
            f"statistics are for {statistics._model}, not {model}; pass the same model to both steps."
        )
    return _maximize(statistics, checked_fixed(fixed, statistics._published))


def checked_step(
    model: Model,
    params: Any,
    x: Any,
    weights: Any,
    lengths: Any,
    labels: Any,
    covariates: Any,
    responsibilities: Any,
) -> tuple[Model, Any, Table, Float[Array, "k rows"] | None, Plan]:
    """The arguments of one pass at given parameters."""
    if params is None:
        raise TypeError("params must be the model's parameters, as in a fit's `params`, not None.")
    check_aligned(x, weights=weights, labels=labels, covariates=covariates, responsibilities=responsibilities)
    model, x, lengths = model._read(x, lengths)
    inputs = checked_inputs(model, x, lengths, Beside(weights, labels, covariates, None), params, "params")
    settled, given, findings, params, *_ = inputs
    plan = make_plan(settled, len(given.x), given.x.shape[1], 1)
    table, arranged = training_table(given, findings, plan.pace)
    if responsibilities is not None:
        responsibilities, counted = (
            inputs.per_step(responsibilities, "responsibilities"),
            given.sequences or given,
        )
        responsibilities = _checked_responsibilities(responsibilities, counted.weights, model._n_components)
        responsibilities = arranged(responsibilities).T
    return settled, params, table, responsibilities, plan


def _checked_responsibilities(responsibilities: Any, weights: Any, k: int) -> Any:
    given = parameter_array(responsibilities, (len(weights), k), "responsibilities")
    if not is_traced((given, weights)):
        values = np.where(weights[:, None] > 0, np.asarray(given, float), 1 / k)
        for flaw, bad in (
            ("is negative", (values < 0).any(1)),
            ("does not sum to 1", ~(abs(values.sum(1) - 1) < 1e-2)),
        ):
            if bad.any():
                raise ValueError(f"responsibilities {flaw} at row {bad.argmax()}; use probabilities.")
    return cast(given, weights.dtype)


@partial(jax.jit, static_argnames="plan")
def _expect(
    model: Model, params: Any, table: Table, responsibilities: Array | None, plan: Plan
) -> tuple[Array, Statistics]:
    problem = pose(model, table, plan, NOTHING)
    model, rows = problem.model, problem.rows.outline
    working = model._to_working(params)
    objective, sums, _ = problem.update(working)
    if responsibilities is not None:
        given = jnp.where((rows.tracks or rows).weights[None] > 0, responsibilities, 0)
        sums = model._collect(working, rows, lambda block: block, given)
    objective, sums = jax.tree.map(lambda leaf: jnp.where(problem.valid, leaf, jnp.nan), (objective, sums))
    return objective, Statistics(
        model, params, working, sums, problem.sample if model._revives else None, None
    )


@partial(jax.jit, static_argnames="fixed")
def _maximize(statistics: Statistics, fixed: Fixed) -> Any:
    model, sums = statistics._model, statistics._sums
    params = model._maximize(statistics._params, sums, fixed)
    if statistics._sample is not None:
        params = model._rearrange(params, sums.counts, statistics._sample, fixed)
    return fixed.restore(statistics._published, model._publish(params))
