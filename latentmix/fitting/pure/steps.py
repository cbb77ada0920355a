"""The two halves of an EM step, for those who write their own loop."""

from collections.abc import Iterable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from latentmix.data.columns import Columns
from latentmix.data.distributed.reader import RowArguments
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.arrays import cast
from latentmix.data.input.groups import with_unit_weights
from latentmix.data.input.parameters import parameter_array
from latentmix.data.layout.rows import Rows
from latentmix.data.layout.table import Table, training_table
from latentmix.families.custom.wrapping import check_statistics
from latentmix.fitting.binding import make_problem
from latentmix.fitting.inputs import checked_inputs, checked_model
from latentmix.fitting.plan import Plan, make_plan
from latentmix.fitting.pure.averaging import Averaged
from latentmix.models.base.abilities import supported
from latentmix.models.base.input import for_groups, read_documents
from latentmix.models.base.model import Model
from latentmix.models.hmm.trellis import chain_counts
from latentmix.numerics.batching import is_traced, select
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision
from latentmix.numerics.pytree import Record, fingerprint, static, without_transients
from latentmix.parameters.fixed import NOTHING, Fixed, checked_fixed

_CERTAIN = 1e-6


class Responsibilities(NamedTuple):
    marginals: Float[Array, "k rows"]
    pairs: Float[Array, "k*k rows"] | None


class _Context(NamedTuple):
    """What an M-step needs beside the sums."""

    model: Model
    params: Any
    """Those of the E-step, about which the sums are taken."""
    revived: Any
    """For k-means: the parameters with each empty cluster moved to a far row."""


@final
class Statistics(Record, repr=False, eq=False):
    """What `e_step` hands to `m_step`: a pytree whose size does not grow with the rows.

    Those of parts of the data, at the same parameters, add up leaf by leaf to those of the whole.
    """

    _sums: Any
    _context: Averaged
    """A `_Context`."""
    _fingerprint: Any = static()

    @property
    def effective_counts(self) -> Float[Array, "k"]:
        """The weight that each component holds."""
        return self._sums.counts

    @property
    def _dtype(self) -> np.dtype:
        return self._sums.counts.dtype


@in_own_precision
def e_step(
    model: Model,
    params: Any,
    x: Any,
    *,
    weights: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    groups: Any = None,
    labels: ArrayLike | None = None,
    covariates: Any = None,
    responsibilities: ArrayLike | None = None,
    pair_responsibilities: ArrayLike | None = None,
) -> tuple[Float[Array, ""], Statistics]:
    """One pass over the data. It is pure, and works under `jit` and `vmap`.

    Args:
        model: the model.
        params: its current parameters.
        x: (rows, columns), or 1-D for one column.
        weights, lengths, groups, labels, covariates: as for `fit`, but weights are always taken as counts.
        responsibilities: (rows, k) to use in place of the posterior, as in hard or annealed EM.
        pair_responsibilities: (rows, k, k) for an HMM whose `responsibilities` are not all 0 or 1: the joint
            probability of the state before each step and the state at it. A first step's is not read.

    Returns:
        The objective at `params`, with any log prior, and the expected statistics for `m_step`.

    Example:
        >>> import latentmix as lm
        >>> model, x = lm.KMeans(2), [0.0, 1.0, 10.0, 11.0]
        >>> objective, statistics = lm.e_step(model, lm.KMeansParams([[0.0], [10.0]]), x)
        >>> float(objective), lm.m_step(model, statistics).centers.tolist()
        (-2.0, [[0.5], [10.5]])
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    model = checked_model(model)
    if not model._em:
        raise ValueError(f"{model} has no statistics for an M-step; use lm.fit, or lm.elbo for the bound.")
    if pair_responsibilities is not None and (responsibilities is None or not model._inputs.is_sequential):
        raise ValueError(
            "pair_responsibilities go with the responsibilities of an HMM; pass both, or neither."
        )
    objective, statistics, lacks_pairs = _expect(
        *checked_step(
            model, params, x, weights, lengths, labels, covariates, responsibilities, pair_responsibilities
        )
    )
    check_statistics(statistics._context.upper.model)
    if lacks_pairs is not None and not is_traced(lacks_pairs) and lacks_pairs:
        raise ValueError(
            "soft responsibilities do not determine a chain's transitions; pass pair_responsibilities too, "
            "or pass one-hot responsibilities, which give a single path of states."
        )
    return objective, statistics._replace(_fingerprint=fingerprint(model))


@in_own_precision
def m_step(model: Model, statistics: Statistics, *, fixed: Iterable[str] = ()) -> Any:
    """The parameters that best fit the statistics of an `e_step`. It is pure, like `e_step`.

    Args:
        model: the model that was given to `e_step`.
        statistics: the second result of `e_step`.
        fixed: paths of parameters to leave as they were in `e_step`, as for `fit`.
    """
    model = checked_model(model)
    if not isinstance(statistics, Statistics):
        raise TypeError(
            f"statistics must be the second result of lm.e_step, not {type(statistics).__name__}."
        )
    own, params, _ = statistics._context.upper
    if fingerprint(model) != statistics._fingerprint:
        raise ValueError(f"statistics are for {own}, not {model}; pass the same model to both steps.")
    return _maximize(statistics, checked_fixed(fixed, params))


def checked_step(
    model: Model,
    params: Any,
    x: Any,
    weights: Any,
    lengths: Any,
    labels: Any,
    covariates: Any,
    responsibilities: Any,
    pairs: Any = None,
) -> tuple[Model, Any, Table, Responsibilities | None, Plan]:
    """The arguments of one pass at given parameters."""
    if params is None:
        raise TypeError("params must be the model's parameters, as in a fit's `params`, not None.")
    check_aligned(x, weights=weights, labels=labels, covariates=covariates, responsibilities=responsibilities)
    model, x, lengths = read_documents(model, x, lengths)
    inputs = checked_inputs(
        model, x, lengths, RowArguments(weights, labels, covariates, None), params, "params"
    )
    settled, given, data_summary, params, *_ = inputs
    # The statistics of several parts can be added only if they hold the same model.
    settled = for_groups(without_transients(settled), lengths)
    plan = make_plan(settled, len(given.x), given.x.shape[1], 1)
    table, arranged = training_table(given, data_summary, plan.scan_costs)
    if responsibilities is None:
        return settled, params, table, None, plan
    counted, k = (given.sequences or given).weights, model._n_components
    marginals = _checked_responsibilities(inputs.per_step(responsibilities, "responsibilities"), counted, k)
    if pairs is not None:
        pairs = arranged(_checked_pairs(pairs, marginals, given.sequences)).T
    return settled, params, table, Responsibilities(arranged(marginals).T, pairs), plan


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


def _checked_pairs(pairs: Any, marginals: Any, sequences: Any) -> Any:
    rows, k = marginals.shape
    pairs = parameter_array(pairs, (rows, k, k), "pair_responsibilities")
    if not is_traced((pairs, marginals, sequences)):
        joint, now = np.asarray(pairs, float), np.asarray(marginals, float)
        errors = np.maximum(abs(joint.sum(1) - now), abs(joint.sum(2) - np.roll(now, 1, axis=0))).max(1)
        bad = (~(errors < 1e-2) | (joint < 0).any((1, 2))) & (sequences.weights > 0)
        bad[np.cumsum(sequences.lengths) - sequences.lengths] = False
        if bad.any():
            raise ValueError(
                f"pair_responsibilities at row {bad.argmax()} are not probabilities whose rows sum to the "
                "responsibilities of the step before, and whose columns to those of that step; make them so."
            )
    return cast(pairs, marginals.dtype).reshape(rows, k * k)


@compiled("plan")
def _expect(
    model: Model, params: Any, table: Table, given: Responsibilities | None, plan: Plan
) -> tuple[Array, Statistics, Bool[Array, ""] | None]:
    problem = make_problem(model, table._replace(rows=table.rows._replace(is_part=True)), plan, NOTHING)
    model, is_valid, lacks_pairs = problem.model, problem.valid, None
    working = model._to_working(params)
    objective, sums, _ = problem.update(working)
    if given is not None:
        sums, lacks_pairs = _collected(model, working, problem.rows.outline, given)
        is_valid = is_valid if lacks_pairs is None else is_valid & ~lacks_pairs
    revived = None
    if supported(model._em).revives:
        revived = model._publish(
            problem.rearranged(supported(model._em).maximize(working, sums, NOTHING), sums.counts)
        )
    objective, sums = jax.tree.map(lambda leaf: jnp.where(is_valid, leaf, jnp.nan), (objective, sums))
    context = Averaged.of(_Context(_with_constant_flipped(model), params, revived), objective.dtype)
    return objective, Statistics(sums, context, None), lacks_pairs


def _collected(
    model: Model, working: Any, rows: Rows, given: Responsibilities
) -> tuple[Any, Bool[Array, ""] | None]:
    """The statistics; and for a chain without pairs, whether it needed them."""
    tracks = rows.tracks
    marginals = jnp.where((tracks or rows).weights[None] > 0, given.marginals, 0)
    components = supported(model._components)
    sums = components.collect(working, rows, lambda block: block, marginals)
    if tracks is None or components.with_pairs is None:
        return sums, None
    if given.pairs is None:
        # A pair is the product of its marginals only if one of its two states is certain.
        is_soft = marginals.sum(0) - marginals.max(0) > _CERTAIN
        return sums, chain_counts(tracks, is_soft[None].astype(marginals.dtype))[1][0, 0] > 0
    weights, k = tracks.pair_weights[None], len(marginals)
    pairs = jnp.where(weights > 0, given.pairs, 0) * weights
    return components.with_pairs(working, rows, sums, pairs.reshape(k, k, -1)), None


def _with_constant_flipped(model: Model) -> Model:
    """Flags add up as "any", and a column is constant only if it is so in all the parts."""

    def flipped(node: Any) -> Any:
        return node._replace(constant=~node.constant) if isinstance(node, Columns) else node

    return jax.tree.map(flipped, model, is_leaf=lambda node: isinstance(node, Columns))


@compiled("fixed")
def _maximize(statistics: Statistics, fixed: Fixed) -> Any:
    (model, old, revived), sums = statistics._context.mean(), statistics._sums
    model = _with_constant_flipped(model)
    new = model._publish(supported(model._em).maximize(model._to_working(old), sums, fixed))
    new = new if revived is None else select(sums.counts == 0, revived, new)
    # An M-step takes the NaN of invalid input for no rows, and would return the old parameters.
    is_invalid = jnp.isnan(sums.counts).any()
    return fixed.restore(old, jax.tree.map(lambda leaf: jnp.where(is_invalid, jnp.nan, leaf), new))
