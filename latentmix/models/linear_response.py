"""Widen a mean-field posterior by what is lost in not knowing the rows' components.

Mean field gives the parameters the precision that they would have if the components were known. Linear
response (Giordano, Broderick and Jordan, 2015) takes away the missing information. A fit keeps no rows, so
both informations are estimated here from the scores of rows that are drawn from the model.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from latentmix.data.layout.rows import Rows
from latentmix.data.layout.tracks import Tracks
from latentmix.models.base.abilities import supported
from latentmix.models.base.model import described
from latentmix.numerics.linalg import cholesky, einsum, invert_lower, tiny
from latentmix.parameters.domains import Scale
from latentmix.parameters.fixed import NOTHING

_UNITS, _FEWEST_UNITS, _AT_ONCE, _STEPS = 4096, 256, 64, 64
# With more parameters, each is widened on its own, without its correlations with the others.
_MOST_TOGETHER = 1024
_MOST_SCORES = 2**28
_LEAST_RIDGE = 1e-5


def widening(key: Array, model: Any, means: Any, variances: Any, n_rows: Array) -> Any:
    """For each published parameter of a plain model, its standard deviation over the mean-field one."""
    flat, unravel = ravel_pytree(means)
    origin, steps = jnp.zeros_like(flat), _STEPS if model._inputs.is_sequential else 1

    def moved(step: Array) -> Any:
        return described(model, means).moved(lambda _, own: own, NOTHING, unravel(step))

    def scores(unit_key: Array) -> Float[Array, "2 size"]:
        """Of one row or stretch, with its components known and unknown."""
        working, firsts = model._to_working(means), jnp.arange(steps) == 0
        if steps > 1:
            # A stretch stands for any part of a sequence, not for its start.
            working = working._replace(initial=model._parts.shares(working))
        x, labels = supported(model._density).sample(unit_key, working, firsts, None)
        ones = jnp.ones(steps, flat.dtype)
        tracks = Tracks(ones, firsts, ones, 1, 1, False) if steps > 1 else None

        def log_prob(step: Array, labels: Array) -> Array:
            own = model._to_working(moved(step))
            own = own._replace(initial=working.initial) if steps > 1 else own
            return supported(model._gradients).objective(own, Rows(x.T, ones, labels=labels, tracks=tracks))[
                0
            ]

        return jax.vmap(jax.grad(log_prob), (None, 0))(origin, jnp.stack([labels, 0 * labels - 1]))

    is_joint = len(flat) <= _MOST_TOGETHER
    batches = max(min(_UNITS, _MOST_SCORES // (len(flat) * steps)), _FEWEST_UNITS) // _AT_ONCE

    def add(totals: Array, keys: Array) -> tuple[Array, None]:
        found = jnp.nan_to_num(jax.vmap(scores)(keys))
        return totals + (einsum("nip,niq->ipq", found, found) if is_joint else (found**2).sum(0)), None

    zeros = jnp.zeros((2, *flat.shape * (1 + is_joint)), flat.dtype)
    informations = jax.lax.scan(add, zeros, jax.random.split(key, (batches, _AT_ONCE)))[0]
    informations = informations * (n_rows / (batches * _AT_ONCE * steps))
    if not is_joint:
        known, unknown = informations + informations[:1] / n_rows + 1
        return unravel(jnp.sqrt(jnp.maximum(known / unknown, 1)))

    jacobian = jax.jacfwd(lambda step: ravel_pytree(moved(step))[0])(origin)
    of_rows, variances = jnp.diagonal(informations[0]), ravel_pytree(variances)[0]
    # What the posterior knows beyond the rows comes from the prior.
    of_posterior = jnp.diagonal(jacobian) ** 2 / jnp.maximum(variances, tiny(flat) ** 0.5)
    prior = (
        jnp.maximum(of_posterior - of_rows, jnp.maximum(1 / n_rows, _LEAST_RIDGE) * of_rows)
        + tiny(flat) ** 0.5
    )
    units = jax.lax.rsqrt(of_rows + prior)
    scaled = (informations + jnp.diag(prior)[None]) * units[None, :, None] * units[None, None]
    roots = einsum(
        "ipq,nq->inp", invert_lower(cholesky(scaled, jnp.ones_like(scaled[:, 0]))), jacobian * units[None]
    )
    known, unknown = (roots**2).sum(2)
    return unravel(jnp.sqrt(jnp.maximum(unknown / jnp.maximum(known, tiny(flat)), 1)))


def stretched(model: Any, means: Any, ends: Any, factors: Any) -> Any:
    """Ends of intervals that are further from the means by these factors, on a scale that has no bounds."""

    def of_entry(entry: Any, end: Array, factor: Array) -> Array:
        mean, scales = entry.value, entry.scales
        odds = mean / (1 - mean) * (end / mean * ((1 - mean) / (1 - end))) ** factor
        further = jnp.select(
            [scales == Scale.LOG, scales == Scale.LOGIT],
            [mean * (end / mean) ** factor, 1 / (1 + 1 / odds)],
            mean + factor * (end - mean),
        )
        return jnp.where((factor > 1) & jnp.isfinite(further), further, end)

    return described(model, means).mapped(of_entry, ends, factors)
