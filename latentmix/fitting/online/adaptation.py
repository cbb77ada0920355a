"""Adapt a fit to a few rows, by MAP estimation with the fit as the prior."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from latentmix.data.frames.header import Unknown
from latentmix.data.input.arrays import checked_count
from latentmix.data.input.groups import with_unit_weights
from latentmix.data.input.new_rows import NewData
from latentmix.data.input.parameters import checked_setting
from latentmix.data.layout.rows import Rows
from latentmix.fitting.online.guide import expect_new
from latentmix.fitting.online.update import Memory, check_has_statistics, rows_for
from latentmix.fitting.result.messages import Message, warn
from latentmix.fitting.result.record import Fit
from latentmix.models.base.abilities import scaled_by_component, supported
from latentmix.models.base.input import for_groups, with_headers
from latentmix.numerics.batching import everywhere, is_traced
from latentmix.numerics.compiling import compiled
from latentmix.numerics.precision import in_own_precision
from latentmix.numerics.probability import safe_counts
from latentmix.parameters.fixed import checked_fixed

_MOST_STEPS = 100_000
# In nats, over the new rows and the prior's together.
_SETTLED_GAIN = 1e-4


@in_own_precision
def adapt(
    fit: Fit,
    x: Any,
    *,
    relevance: float = 16.0,
    fixed: Iterable[str] = (),
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    labels: Any = None,
    covariates: Any = None,
    unknown: Unknown = "error",
    max_iter: int = 1000,
) -> Fit:
    """A background fit, moved toward one subject's rows by as much as they support.

    This is MAP adaptation (Gauvain and Lee, 1994; Reynolds, Quatieri and Dunn, 2000). EM runs from `fit`,
    and each component counts its background statistics as `relevance` more rows. With n rows in it,

        mean = (relevance * background mean + sum of the rows) / (relevance + n)

    The weights count the background as k * relevance rows. A component that gets no rows stays as it is,
    and every component keeps its number.

    Args:
        fit: the background. It must have seen rows.
        x, weights, lengths, groups, labels, covariates, unknown: as for `Fit.update`. One row is enough.
        relevance: how many rows each component of the background is worth.
        fixed: paths of parameters to leave as they are, beside any that `fit` held.
        max_iter: the most steps. One gives the single pass that is usual for speakers.

    Returns:
        A fit whose `objective`, `log_likelihood` and `trace` are the log-likelihood of `x`. Its effective
            counts include the background's rows.

    Example:
        >>> import jax, latentmix as lm
        >>> background = lm.fit(jax.random.key(0), lm.Mixture(lm.Poisson(), 1), [1, 3] * 50)
        >>> round(lm.adapt(background, [12], relevance=4).params.components.rates.item(), 3)
        4.0
    """
    lengths, weights = with_unit_weights(x, lengths, groups, weights)
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be the result of lm.fit, not {fit!r:.60}.")
    fit._require_single()
    if fit.model._objective.is_posterior or fit.model._inputs.documents:
        raise ValueError(f"{fit.model} holds a posterior, which needs no adaptation; use fit.update(x).")
    check_has_statistics(fit, "adapt")
    relevance = checked_setting(relevance, "relevance")
    max_iter = checked_count(max_iter, "max_iter", 1, _MOST_STEPS)
    asked = checked_fixed(fixed, fit.params)
    held = checked_fixed([path.rstrip(".") for path in asked | fit._fixed], fit.params)
    rows = rows_for(fit, NewData(x, lengths, covariates, unknown), weights, labels)
    if rows is None or not (is_traced(rows) or np.any(rows.weights)):
        return fit
    # The record of the background's run has shapes of its own, which would compile another program.
    model = for_groups(with_headers(fit.model, None), lengths)
    bare = fit._replace(model=model, trace=None, restart_objectives=None, _fixed=held)
    adapted = _adapted(
        bare, rows, relevance if is_traced(relevance) else np.asarray(relevance, fit._dtype), max_iter
    )
    if not is_traced(adapted):
        if adapted.diagnostics.non_finite:
            raise ValueError(
                "x has a row that is impossible under the fit, or too far from it; leave it out."
            )
        if not adapted.converged and max_iter > 1:
            warn(
                [Message(f"adaptation had not converged after {max_iter:,} steps", "Raise max_iter")],
                stacklevel=3,
            )
    return adapted._replace(model=fit.model)


class _Climb(NamedTuple):
    taken: Int[Array, ""]
    gain: Float[Array, ""]
    params: Any
    """Published."""
    objective: Float[Array, ""]
    found: Any
    """The statistics of the new rows, about `params`."""
    trace: Float[Array, "max_iter"]


@compiled("max_iter", data="rows")
def _adapted(fit: Any, rows: Rows, relevance: Array, max_iter: int) -> Any:
    model, fixed, em = fit.model, fit._fixed, supported(fit.model._em)
    start, counts = model._to_working(fit.params), fit._statistics.counts
    share = relevance * len(counts) / counts.sum()
    prior_weight = share * fit._total_weight

    # A fit's own statistics may be in a form that does not add to others.
    background = em.recentred(fit._statistics, start, start)
    by_component = scaled_by_component(background, relevance / jnp.maximum(counts, 1), counts)
    priors = by_component, jax.tree.map(lambda leaf: share * leaf, background)

    def with_prior(params: Any, found: Any) -> list[Any]:
        working = model._to_working(params)
        return [jax.tree.map(jnp.add, em.recentred(prior, start, working), found) for prior in priors]

    def maximized(params: Any, found: Any) -> Any:
        # At the background's own size, any prior of the model counts for as little as it did there.
        each, whole = jax.tree.map(lambda leaf: leaf / share, with_prior(params, found))
        new = model._publish(em.maximize(model._to_working(params), each, fixed))
        if components := model._components:
            new = components.with_shares(
                new, model._publish(em.maximize(model._to_working(params), whole, fixed))
            )
        return fixed.restore(fit.params, new)

    def expected(params: Any) -> tuple[Array, Any]:
        earlier = em.recentred(background, start, model._to_working(params))
        return expect_new(model, params, earlier, fixed, rows)

    def step(climb: _Climb) -> _Climb:
        params = maximized(climb.params, climb.found)
        changes = em.changes(model._to_working(climb.params), model._to_working(params), rows)
        gain = (
            (prior_weight + rows.weights.sum())
            * sum((shares * steps**2).sum() for steps, shares in changes)
            / 2
        )
        objective, found = expected(params)
        trace = jnp.where(jnp.arange(max_iter) >= climb.taken, objective, climb.trace)
        return _Climb(climb.taken + 1, gain, params, objective, found, trace)

    infinity = jnp.full_like(relevance, jnp.inf)
    first = _Climb(jnp.int32(0), infinity, fit.params, *expected(fit.params), jnp.full(max_iter, -infinity))
    last = jax.lax.while_loop(
        lambda climb: (climb.taken < max_iter) & (climb.gain > _SETTLED_GAIN), step, first
    )

    # With the counts from which the weights came, so that `update` and `adapt` can go on from here.
    each, whole = with_prior(last.params, last.found)
    statistics = scaled_by_component(each, whole.counts / safe_counts(each.counts), each.counts)
    scale, total_weight = fit._weighting.scale, prior_weight + rows.weights.sum()
    objective = last.objective / scale
    adapted = fit._replace(
        params=last.params,
        objective=objective,
        trace=last.trace / scale,
        n_iter=last.taken,
        converged=last.gain <= _SETTLED_GAIN,
        restart_objectives=objective[None],
        diagnostics=fit.diagnostics._replace(effective_counts=statistics.counts / scale),
        _log_likelihood=objective,
        _total_weight=total_weight,
        _statistics=statistics,
        _online=Memory.of(last.params, total_weight, statistics, fit._online.guide.watch),
        _is_updated=jnp.array(False),
    )
    is_finite = everywhere(jnp.isfinite, (last.params, objective))
    return adapted._replace(diagnostics=adapted.diagnostics._replace(non_finite=~is_finite))
