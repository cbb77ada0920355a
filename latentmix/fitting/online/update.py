"""Update a fit with rows that have just arrived, from the statistics that it keeps of the earlier ones."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentmix.data.distributed.reader import RowArguments
from latentmix.data.distributed.shards import is_sharded
from latentmix.data.distributed.sources import is_in_chunks
from latentmix.data.frames.levels import coded_labels
from latentmix.data.frames.reading import check_aligned
from latentmix.data.input.new_rows import NewData
from latentmix.data.input.observations import checked_cells
from latentmix.data.input.parameters import checked_setting
from latentmix.data.input.sequences import in_slots, labels_end_to_end
from latentmix.data.layout.rows import Rows, tracks_of
from latentmix.data.layout.table import training_table
from latentmix.families.custom.wrapping import check_statistics
from latentmix.fitting.inputs import check_arguments, observed
from latentmix.fitting.online.drift import DriftMonitor
from latentmix.fitting.online.guide import Arrival, Guide, expect_new, guided_statistics
from latentmix.fitting.result.messages import degeneracies, warn
from latentmix.models.base.abilities import EMStep, supported
from latentmix.models.base.input import for_groups, read_documents, rules_of
from latentmix.models.base.model import has_users_density
from latentmix.models.base.sequential import belief_of_each, recent_steps
from latentmix.numerics.batching import everywhere, is_traced, namespace, select
from latentmix.numerics.blocks import SPARE_IN_ONE_PASS, compensated_add
from latentmix.numerics.compiling import compiled

# The anchor moves to the fit's parameters once a component has taken in this share of its weight.
_TURNOVER = 1 / 16
_SLIGHT_FORGETTING = 1e-2


class Sums(NamedTuple):
    """The statistics of all the rows, about parameters that seldom move.

    Recentring them at every update would round them every time, by more than a single row adds.
    """

    anchor: Any
    """Published parameters."""
    totals: tuple[Float[Array, ""], Any]
    """The weight and the statistics."""
    excess: tuple[Float[Array, ""], Any]
    """What rounding has added to those. Without it, float32 would stop counting at 2^24."""
    taken_in: Float[Array, "k"]
    """Each component's weight since the anchor moved."""

    @classmethod
    def of(cls, params: Any, weight: Any, statistics: Any) -> "Sums":
        zeros = jax.tree.map(lambda leaf: namespace(leaf).zeros_like(leaf), (weight, statistics))
        return cls(params, (weight, statistics), zeros, zeros[1].counts)

    def including(self, weight: Array, statistics: Any, forget: Array) -> "Sums":
        # A tiny `forget` is subtracted as a term, because the factor 1 - forget would round it away.
        as_term = jnp.where(forget < _SLIGHT_FORGETTING, forget, 0)
        terms = jax.tree.map(lambda term, total: term - as_term * total, (weight, statistics), self.totals)
        kept = jax.tree.map(lambda leaf: (1 - (forget - as_term)) * leaf, (self.totals, self.excess))
        return Sums(self.anchor, *compensated_add(kept, terms), self.taken_in + statistics.counts)


class Memory(NamedTuple):
    """What a fit carries from one update to the next."""

    guide: Guide
    sums: Sums

    @classmethod
    def of(cls, params: Any, weight: Any, statistics: Any, watch: DriftMonitor) -> "Memory":
        return cls(Guide(weight, statistics, watch), Sums.of(params, weight, statistics))

    def restarted(self, params: Any, statistics: Any) -> "Memory":
        """For a fit whose components or factors were rearranged."""
        sums = Sums.of(params, self.sums.totals[0], statistics)
        return Memory(self.guide._replace(average=statistics), sums)


def updated(fit: Any, new: NewData, weights: Any, labels: Any, forget: Any, belief: Any) -> Any:
    check_has_statistics(fit, "update")
    forget = checked_setting(forget, "forget", above=None)
    if not is_traced(forget) and not 0 <= forget < 1:
        raise ValueError(f"forget is a share of the earlier rows' weight, from 0 to under 1, not {forget:g}.")
    if is_in_chunks(new.x, fit.model._inputs.is_sequential):
        raise TypeError("x comes in chunks; update with each of them in turn.")
    if (rows := rows_for(fit, new, weights, labels, belief)) is None:
        return fit
    reading = fit._replace(model=for_groups(fit.model, new.lengths))
    result = _stepped(reading, rows, namespace(forget).asarray(forget, fit._dtype))
    result = result._replace(model=for_groups(result.model, None))
    if not is_traced(result):
        warn(degeneracies(result), stacklevel=3)
    return result


def check_has_statistics(fit: Any, asked_for: str) -> None:
    if not fit.model._em:
        raise ValueError(f"{fit.model} keeps no statistics of its rows; refit with init=fit.params.")
    fit._require_data(asked_for)
    check_statistics(fit.model, asked_for)


def rows_for(fit: Any, new: NewData, weights: Any, labels: Any, belief: Any = None) -> Rows | None:
    """New rows in the fit's columns and scale of weights, laid out for an E-step. None if there are none."""
    model, dtype = for_groups(fit.model, new.lengths), fit._dtype
    fit._check_grouped_alike(new.lengths)
    check_aligned(new.x, weights=weights, labels=labels)
    _, x, lengths = read_documents(model, new.x, new.lengths)
    matrix, options = fit._checked_steps(np.asarray(x) if is_sharded(x) else x, lengths, *new[2:])
    if len(matrix) == 0:
        return None
    labels, classes = coded_labels(labels_end_to_end(labels), model._n_components, fit._classes)
    if classes != fit._classes:
        raise ValueError("labels has names, but the fit's components have none; pass their numbers.")
    row_arguments = RowArguments(weights, labels, options["covariates"], None)
    check_arguments(model, row_arguments)
    given = observed(model, matrix, None, options["lengths"], row_arguments, dtype)
    given = given if weights is None else given.scaled(fit._weighting.scale)
    given, summary = checked_cells(given, rules_of(model))
    given = given.in_groups(options["lengths"])
    n_sequences = None if options["lengths"] is None else len(given.sequences.lengths)  # type: ignore[union-attr]
    if order := model._inputs.lags:
        given = given.with_lags(order, recent_steps(model, belief, n_sequences, given.x.shape[1]))
    if belief is None:
        return training_table(given, summary, model._inputs.scan_costs(1), SPARE_IN_ONE_PASS)[0].rows.outline
    given = given.with_steps_before()
    assert given.sequences is not None
    table, arranged = training_table(given, summary, model._inputs.scan_costs(1), SPARE_IN_ONE_PASS)
    rows, lengths = table.rows.outline, given.sequences.lengths
    belief = belief_of_each(model, belief, n_sequences, dtype)
    first = in_slots(belief, lengths, len(given.x), arranged)
    return rows._replace(tracks=tracks_of(rows)._replace(first=first))


@compiled()
def _stepped(fit: Any, rows: Rows, forget: Array) -> Any:
    model, old, memory = fit.model, fit.model._to_working(fit.params), fit._online
    em: EMStep = supported(model._em)
    of_rows, plain = expect_new(model, fit.params, fit._statistics, fit._fixed, rows)
    # The first fit's statistics may be in a form that does not add to others.
    earlier = select(fit._is_updated, fit._statistics, em.recentred(fit._statistics, old, old))
    guide, sums = select(fit._is_updated, memory, memory.restarted(fit.params, earlier))

    kept = partial(jax.tree.map, lambda leaf: (1 - forget) * leaf)
    guide = guide._replace(average=kept(guide.average))
    earlier, weight = kept((earlier, fit._total_weight))
    arrival = Arrival(model, fit.params, rows, earlier, weight, guide, fit.diagnostics.small, fit._fixed)
    arrived, guide = guided_statistics(arrival, plain)

    anchor = model._to_working(sums.anchor)
    sums = sums.including(arrival.weight, em.recentred(arrived, old, anchor), forget)
    total_weight, statistics = sums.totals[0], em.recentred(sums.totals[1], anchor, old)
    params = fit._fixed.restore(fit.params, model._publish(em.maximize(old, statistics, fit._fixed)))
    new = model._to_working(params)
    statistics = em.recentred(statistics, old, new)
    has_turned = (sums.taken_in > _TURNOVER * statistics.counts).any()
    sums = select(has_turned, Sums.of(params, total_weight, statistics), sums)
    guide = guide._replace(average=em.recentred(guide.average, old, new))

    # A user's components can be compared only on rows.
    judged = (
        supported(model._gradients).calibrated(new, rows._replace(tracks=None))
        if has_users_density(model)
        else new
    )
    found = model._diagnosis.diagnose(judged, statistics.counts, rows.row_weight)
    found = found._replace(effective_counts=found.effective_counts / fit._weighting.scale)
    stepped = fit._replace(
        params=params,
        objective=of_rows / model._objective.scale(fit._weighting),
        diagnostics=fit.diagnostics._with_components(found),
        _log_likelihood=jnp.full_like(of_rows, jnp.nan),
        _total_weight=total_weight,
        _statistics=statistics,
        _online=Memory(guide, sums),
        _is_updated=jnp.array(True),
    )
    is_finite = everywhere(jnp.isfinite, (params, of_rows))
    has_rows = rows.weights.any()
    refused = fit._replace(diagnostics=fit.diagnostics._replace(non_finite=has_rows))
    return select(is_finite & has_rows, stepped, refused)
