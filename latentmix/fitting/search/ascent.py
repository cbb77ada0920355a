"""Notice that a user's own M-step has lowered the objective."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from latentmix.families.custom.wrapping import wrappers_in
from latentmix.fitting.result.messages import Message
from latentmix.fitting.search.stages import Position, Search
from latentmix.models.base.model import Model
from latentmix.numerics.batching import namespace, to_host

# Rounding can cause a fall of about this much per unit weight, plus this share of the objective.
_FALL_PER_WEIGHT, _FALL_SHARE = 1e-4, 1e-4


def has_fallen(search: Search, end: Position) -> Bool[Array, ""] | bool:
    """Whether a user's M-step lowered the objective of the best run, or of most runs."""
    problem = search.prepared.whole
    if not (problem.model._has_users_density and search.setting.method._is_em):
        return False
    climbs = [(end.records, end.runs)]
    if end.explored is not None:
        climbs.append((end.explored.records, end.explored.finalists.runs))
    verdicts = []
    for records, runs in climbs:
        falls = _falls(records, runs.n_iter, problem.total_weight)
        verdicts.append(falls[runs.report.objective.argmax()] | (2 * falls.sum() > len(falls)))
    return namespace(verdicts).stack(verdicts).any()


def fall(model: Model) -> Message:
    names = " or ".join(wrapper._m_step_name for wrapper in wrappers_in(model))
    return Message(
        f"{names} lowered the objective, which no M-step may do, so the fit is not at a maximum",
        "Check that it maximises the expected log-likelihood with any log prior, for the same density. "
        "If values are large beside their spread, the cause may be rounding: pass float64 with x64 on",
    )


@np.errstate(invalid="ignore")
def _falls(records: Any, n_iter: Int[Array, "runs"], total_weight: Float[Array, ""]) -> Bool[Array, "runs"]:
    before, after = records[:, :-1], records[:, 1:]
    is_taken = np.arange(after.shape[1], dtype=np.int32)[None] < n_iter[:, None]
    margin = _FALL_PER_WEIGHT * to_host(total_weight) + _FALL_SHARE * abs(before)
    return (is_taken & (after < before - margin)).any(1)
