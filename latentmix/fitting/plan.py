"""Sizes of a fit, decided from shapes alone: the same call makes the same plan eagerly and under `jit`."""

from typing import NamedTuple

from latentmix.data.tracks import Pace
from latentmix.methods.base import Method
from latentmix.methods.em import EM
from latentmix.models.base import Model
from latentmix.numerics.blocks import bucket, on_cpu, power_of_two_below

MOST_PARAMETERS = 2**28
"""A fit holds about a dozen copies of the parameters, so this is 12 GiB in float32."""

_FEWEST_STARTS, _MOST_STARTS = 4, 64
_SEARCH_OPERATIONS = 2**32
_STARTS_PER_FINALIST = 8
# Below this much arithmetic in a pass over all restarts, the fast kernel cannot repay compiling it.
_FAST_KERNEL_OPERATIONS = 2**25


class Plan(NamedTuple):
    starts: int
    finalists: int
    """How many of the starts continue after the first stage."""
    lanes: int
    """How many restarts run as one batch."""
    sample_rows: int
    try_fast: bool
    operations: int
    """Arithmetic in one step of one restart."""
    pace: Pace | None
    """For a model of sequences."""


def make_plan(
    model: Model, rows: int, n_columns: int, restarts: int | None, method: Method | None = None
) -> Plan:
    """Plan `restarts` starts, or a search if that is None."""
    cost = model._cost(n_columns)
    if cost.parameters > MOST_PARAMETERS:
        raise ValueError(
            f"{model} on {n_columns:,} columns has {cost.parameters:,} numbers in its parameters, and the "
            f'limit for memory is {MOST_PARAMETERS:,}; use lm.Gaussian("diag"), fewer columns or a smaller k.'
        )
    method = method or EM()
    most_held = max(MOST_PARAMETERS // (cost.parameters * method._copies), 1)
    if restarts is not None and restarts > most_held:
        raise ValueError(
            f"restarts={restarts} would hold {restarts * cost.parameters * method._copies:,} parameters at "
            f"once, and the limit for memory is {MOST_PARAMETERS:,}; use restarts={most_held} or fewer."
        )

    operations = (bucket(rows) * cost.operations + cost.update) * method._passes
    if restarts is None:
        affordable = power_of_two_below(_SEARCH_OPERATIONS // operations)
        starts = min(max(affordable, _FEWEST_STARTS), _MOST_STARTS, most_held)
        finalists = max(1, starts // _STARTS_PER_FINALIST)
    else:
        starts = finalists = restarts

    # A sample should determine every parameter, and seeding wants many rows for each component.
    k = model._n_components
    sample_rows = max(min(power_of_two_below(16 * k * n_columns), 2**16), 16 * k, 2**13)
    lanes = _lanes(starts, k, cost.parameters, min(rows, sample_rows), rows * cost.held)
    is_large = (operations - cost.update) * starts > _FAST_KERNEL_OPERATIONS
    try_fast = is_large and model._has_fast_kernel and not method._uses_gradients
    pace = model._pace(lanes)
    if pace is not None and method._is_stochastic:
        # A minibatch is some of the tracks, so they are many and hold whole sequences.
        pace = Pace(rows)
    return Plan(starts, finalists, lanes, sample_rows, try_fast, operations, pace)


def _lanes(starts: int, k: int, parameters: int, sample_rows: int, held: int) -> int:
    """Equal groups, wide enough to fill a matrix product and narrow enough for memory."""
    components, floats, most_held = (256, 2**22, 2**23) if on_cpu() else (2**14, 2**27, 2**31)
    widest = max(1, min(components // k, floats // max(parameters, sample_rows), most_held // max(held, 1)))
    groups = -(-starts // widest)
    return -(-starts // groups)
