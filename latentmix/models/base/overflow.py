"""Keep a step whose log-density overflows, as a fill value of 1e20 makes it, from voiding its sequence.

The other steps are inferred as if it were missing. Its own results are undefined.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from latentmix.data.layout.timeline import Timeline
from latentmix.numerics.batching import any_lane, is_traced, select

# Only a step with a cell larger than this is treated as overflowing. Any other step that no state can emit is
# impossible, and so is its sequence.
_LARGE_CELL = 1e6


def least_log_density(like: Array) -> float:
    """Sums of many that are lower would overflow."""
    return 1e-8 * float(jnp.finfo(like.dtype).min)


def may_overflow(timeline: Timeline) -> bool:
    """If not, the program needs no second look at the steps."""
    if is_traced((timeline.x, timeline.covariates)):
        return True
    with jax.ensure_compile_time_eval():
        return bool(_has_large_cell(timeline).any())


def overflowing(timeline: Timeline, is_too_far: Callable[[], Bool[Array, "slots"]]) -> Bool[Array, "slots"]:
    is_large = _has_large_cell(timeline) & (timeline.rows.weights > 0)
    return jax.lax.cond(any_lane(is_large.any()), lambda: is_large & is_too_far(), lambda: is_large)


def without_steps(timeline: Timeline, is_lost: Bool[Array, "slots"]) -> Timeline:
    return timeline._replace(x=jnp.where(is_lost[:, None], jnp.nan, timeline.x))


def marked(member: str, result: Any, timeline: Timeline, is_lost: Bool[Array, "slots"]) -> Any:
    """The result of a member of `Sequential`, with the lost steps put back."""
    rows = timeline.per_row(is_lost)
    log_probs = jnp.where(is_lost, -jnp.inf, jnp.zeros_like(timeline.x[:, 0]))
    match member:
        case "log_prob":
            return result + timeline.totals(log_probs)
        case "filter_step":
            return result[0], result[1] + timeline.per_row(log_probs)[0]
        case "impute" | "draw_missing":
            return jnp.where(rows[:, None], timeline.x[timeline.slots], result)
        case "sample_posterior":
            return jax.vmap(or_undefined, (None, 0))(~rows, result)
        case "forecast" | "brief_forecast" | "last_belief":
            return result
    return or_undefined(~rows, result)


def or_undefined(is_defined: Array, results: Any) -> Any:
    """NaN along the leading axis where there is no result, or -1 for labels."""

    def blank(leaf: Array) -> Array:
        return jnp.full_like(leaf, {"f": jnp.nan, "b": False}.get(leaf.dtype.kind, -1))

    return select(is_defined, results, jax.tree.map(blank, results))


def _has_large_cell(timeline: Timeline) -> Any:
    is_large = (abs(timeline.x) > _LARGE_CELL).any(1)
    covariates = timeline.covariates
    return is_large if covariates is None else is_large | (abs(covariates) > _LARGE_CELL).any(1)
