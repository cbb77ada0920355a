"""Sizes of a fit, decided from shapes alone: the same call makes the same plan eagerly and under `jit`."""

from typing import NamedTuple

from latentmix.data.layout.tracks import ScanCosts
from latentmix.methods.base import Method
from latentmix.methods.em import EM
from latentmix.models.base.model import Model, n_used
from latentmix.numerics.blocks import bucket, power_of_two_below
from latentmix.numerics.compiling import on_cpu

MOST_PARAMETERS = 2**28
"""A fit holds about a dozen copies of the parameters, so this is 12 GiB in float32."""

_FEWEST_STARTS, _NARROW_STARTS = 8, 16
_STARTS_PER_FINALIST = 8
# The first round is of fresh starts. Past the usual number, rounds end once the finalists agree.
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 2, 4, 12
# A search may take a few seconds on a CPU, or the arithmetic of a long climb on all rows.
_SEARCH_OPERATIONS, _SEARCH_PASSES = 2**37, 100
# Below this much arithmetic in a pass over all restarts, the fast kernel cannot repay compiling it.
_FAST_KERNEL_OPERATIONS = 2**25


class Plan(NamedTuple):
    starts: int
    lanes: int
    """How many restarts run as one batch."""
    sample_rows: int
    try_fast: bool
    operations: int
    """Arithmetic in one step of one restart, on all rows."""
    scan_costs: ScanCosts | None
    """For a model of sequences."""
    most_rounds: int = 0
    """Of a search. At zero there is none, and every start runs to its end."""
    sample_operations: int | None = None
    """For a search that explores a sample."""
    is_small: bool = False
    """Whether a sample holds all the rows."""
    is_stochastic: bool = False
    spare_rows: int = 0
    """How many rows of padding are worth it, to share programs with data of other sizes."""
    shared_k: int | None = None
    """That of the model's shared form, if it has one."""
    is_traced: bool = False
    """Whether the fit runs under `jit` or `vmap`, so that its loops cannot be steered from the host."""

    @property
    def finalists(self) -> int:
        return min(max(self.starts // _STARTS_PER_FINALIST, 2), self.starts)

    @property
    def fewest_rounds(self) -> int:
        return min(self.most_rounds, _USUAL_ROUNDS)

    @property
    def exploring(self) -> "Plan":
        return self._replace(operations=self.sample_operations or self.operations)

    @property
    def for_set_up(self) -> "Plan":
        """Without what only the runs need, so that more fits share a program."""
        return self._replace(
            starts=0, lanes=0, operations=0, scan_costs=None, most_rounds=0, spare_rows=0, shared_k=None
        )


def make_plan(
    model: Model,
    rows: int,
    n_columns: int,
    restarts: int | None,
    method: Method | None = None,
    brief_search_rounds: int | None = None,
    devices: int = 1,
) -> Plan:
    """Plan `restarts` starts, or a search if that is None. `brief_search_rounds` makes it a short one.

    `devices` share the starts, and `lanes` is then for each.
    """
    cost, method, k = model._cost(n_columns), method or EM(), model._n_components
    most_held = _most_runs(model, n_columns, restarts, method)

    def operations_on(rows: int) -> int:
        return (bucket(rows) * cost.operations + cost.update) * method._passes

    # A sample should determine every parameter, and seeding wants many rows for each component.
    sample_rows = max(min(power_of_two_below(16 * k * n_columns), 2**16), 16 * k, 2**13)
    explored_rows, operations, rounds = rows, operations_on(rows), 0
    if restarts is None:
        sample_rows = max(sample_rows, min(power_of_two_below(8 * cost.parameters), 2**17))
        if rows <= 2 * sample_rows:
            sample_rows = max(sample_rows, bucket(rows))
        elif model._starts.can_search_a_sample:
            explored_rows = sample_rows
        # Settling a round's finalists about doubles its short climbs.
        one_climb = operations_on(explored_rows) * method._exploring_steps * 2
        climbs = max(_SEARCH_OPERATIONS, _SEARCH_PASSES * operations) // one_climb
        restarts = min(max(power_of_two_below(climbs // _USUAL_ROUNDS), _FEWEST_STARTS), model._starts.most)
        restarts = min(restarts, power_of_two_below(most_held))
        rounds = min(max(climbs // restarts, _FEWEST_ROUNDS), _MOST_ROUNDS) if n_used(model) > 1 else 1

    each = -(-restarts // devices)
    lanes = _lanes(each, k, cost.parameters, min(rows, sample_rows), explored_rows * cost.held)
    if rounds and on_cpu():
        # The finalists take a whole batch, and a CPU pays for every lane.
        lanes = min(lanes, -(-max(restarts // _STARTS_PER_FINALIST, 2) // devices))
    is_large = (operations - cost.update) * restarts > _FAST_KERNEL_OPERATIONS
    try_fast = is_large and bool((em := model._em) and em.fast) and not method._uses_gradients
    scan_costs = model._inputs.scan_costs(lanes if explored_rows == rows else 1)
    if scan_costs is not None and method._batch_size:
        # A minibatch is some of the tracks, so they are many and hold whole sequences.
        scan_costs = ScanCosts(rows)
    if rounds and brief_search_rounds:
        restarts, rounds = min(restarts, _NARROW_STARTS), min(rounds, brief_search_rounds)
    sample_operations = None if explored_rows == rows else operations_on(explored_rows)
    return Plan(
        restarts,
        lanes,
        sample_rows,
        try_fast,
        operations,
        scan_costs,
        rounds,
        sample_operations,
        rows <= sample_rows,
        bool(method._batch_size),
    )


def _most_runs(model: Model, n_columns: int, restarts: int | None, method: Method) -> int:
    size = model._cost(n_columns).parameters
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"{model} on {n_columns:,} columns has {size:,} numbers in its parameters, and the "
            f'limit for memory is {MOST_PARAMETERS:,}; use lm.Gaussian("diag"), fewer columns or a smaller k.'
        )
    most = max(MOST_PARAMETERS // (size * method._copies), 1)
    if restarts is not None and restarts > most:
        raise ValueError(
            f"restarts={restarts} would hold {restarts * size * method._copies:,} parameters at once, "
            f"and the limit for memory is {MOST_PARAMETERS:,}; use restarts={most} or fewer."
        )
    return most


def _lanes(starts: int, k: int, parameters: int, sample_rows: int, held: int) -> int:
    """Equal groups, wide enough to fill a matrix product and narrow enough for memory."""
    components, floats, most_held = (256, 2**22, 2**23) if on_cpu() else (2**14, 2**27, 2**31)
    widest = max(1, min(components // k, floats // max(parameters, sample_rows), most_held // max(held, 1)))
    groups = -(-starts // widest)
    return -(-starts // groups)
