"""Sizes of a fit, from shapes and a GPU's free memory: a call makes the same plan eagerly and under `jit`."""

from typing import NamedTuple

from latentmix.data.layout.tracks import ScanCosts
from latentmix.families.base import Cost
from latentmix.methods.base import Method
from latentmix.methods.em import EM
from latentmix.models.base.model import Model, has_users_density, n_used
from latentmix.numerics.blocks import bucket, gpu_block_floats, power_of_two_below
from latentmix.numerics.compiling import on_cpu
from latentmix.numerics.devices import memory
from latentmix.numerics.precision import has_x64

MOST_PARAMETERS = 2**28
"""A fit holds about a dozen copies of the parameters, so this is 12 GiB in float32."""

_NARROW_STARTS, _STARTS_PER_FINALIST = 16, 8
# The first round may take about half a second on a CPU, or the arithmetic of a short climb on all rows.
_ROUND_OPERATIONS, _ROUND_PASSES = 2**35, 25
# While they keep gaining, all the rounds may take this many times as much.
_MOST_BUDGETS, _FEWEST_ROUNDS, _MOST_ROUNDS = 16, 4, 32
# Beyond this many components or parameters, fewer starts are made: each gets some parts right and others
# wrong, so all reach about the same objective.
_FEW_COMPONENTS, _FEW_PARAMETERS, _FEWEST_STARTS = 16, 2**11, 8
# Rounds of single moves are enough for this many components.
_MOST_WITHOUT_REPAIRS = 12
_REPAIR_CELLS = 2**24
# A rare component can only go unnoticed inside components of at least this many rows.
_ROWS_TO_HIDE_IN = 512
# Below this much arithmetic in a pass over all restarts, the fast kernel cannot repay compiling it.
_FAST_KERNEL_OPERATIONS = 2**25
# A float32 and its copy in the layout of the kernels.
_BYTES_PER_CELL = 8
_MOST_GPU_COMPONENTS = 2**14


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
    repair_rows: int = 0
    """How many rows the search looks at to repair its leader. At zero it does not."""
    looks_for_rare: bool = False
    """Whether repairs include a component for a few rows."""

    @property
    def finalists(self) -> int:
        return min(max(self.starts // _STARTS_PER_FINALIST, 2), self.starts)

    @property
    def settled_moves(self) -> int:
        """How many of each finalist's moves climb on."""
        return 2 if self.starts >= _STARTS_PER_FINALIST * self.finalists else 1

    @property
    def patience(self) -> int:
        """How many rounds may gain nothing at first. A search with few starts is costly, so it waits less."""
        return max(self.starts // 12, 1)

    @property
    def exploring(self) -> "Plan":
        return self._replace(operations=self.sample_operations or self.operations)

    @property
    def for_set_up(self) -> "Plan":
        """Without what only the runs need, so that more fits share a program."""
        return self._replace(
            starts=0,
            lanes=0,
            operations=0,
            scan_costs=None,
            most_rounds=0,
            spare_rows=0,
            shared_k=None,
            looks_for_rare=False,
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
        # Running a round's best starts for longer about doubles the cost of its short runs.
        one_climb = operations_on(explored_rows) * method._exploring_steps * 2
        restarts, rounds = _search_size(model, cost, operations, one_climb, most_held)

    each = -(-restarts // devices)
    largest, held = max(cost.parameters, min(rows, sample_rows)), explored_rows * cost.held
    resting = _BYTES_PER_CELL * rows * n_columns + each * _run_bytes(cost.parameters, 0)
    lanes = _lanes(each, k, largest, held, resting)
    if rounds and on_cpu():
        # The finalists take a whole batch, and a CPU pays for every lane.
        lanes = min(lanes, -(-max(restarts // _STARTS_PER_FINALIST, 2) // devices))
    is_large = (operations - cost.update) * restarts > _FAST_KERNEL_OPERATIONS
    try_fast = is_large and bool((em := model._em) and em.fast) and not method._uses_gradients
    # Random starts follow the layout of sequences, so that may not depend on a GPU's free memory.
    width = lanes if on_cpu() else min(each, max(_MOST_GPU_COMPONENTS // k, 1))
    scan_costs = model._inputs.scan_costs(width if explored_rows == rows else 1)
    if scan_costs is not None and method._batch_size:
        # A minibatch is some of the tracks, so they are many and hold whole sequences.
        scan_costs = ScanCosts(rows)
    if rounds and brief_search_rounds:
        restarts, rounds = min(restarts, _NARROW_STARTS), min(rounds, brief_search_rounds)
    sample_operations = None if explored_rows == rows else operations_on(explored_rows)
    is_thorough = restarts >= _FEWEST_STARTS and explored_rows == rows and k <= _MOST_WITHOUT_REPAIRS
    repairs = bool(rounds and model._starts.repairs and n_used(model) > 1 and not is_thorough)
    # The start of a user's family, or of one with no M-step, holds every row's responsibilities at once.
    repair_cells = 0 if has_users_density(model) or not model._em else _REPAIR_CELLS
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
        repair_rows=max(repair_cells // n_columns, sample_rows) if repairs else 0,
        looks_for_rare=rows >= _ROWS_TO_HIDE_IN * k and (explored_rows < rows or restarts > 1),
    )


def _search_size(
    model: Model, cost: Cost, operations: int, one_climb: int, most_held: int
) -> tuple[int, int]:
    """The starts in a round, and the most rounds. How many it takes is up to what they find."""
    k, starts = n_used(model), model._starts
    size = k / _FEW_COMPONENTS if model._components else cost.parameters / _FEW_PARAMETERS
    size = 0 if model._objective.is_rough and not model._components else size
    budget = max(_ROUND_OPERATIONS, _ROUND_PASSES * operations)
    fewest = min(int(1 / max(size, 1e-3) ** 2), _FEWEST_STARTS)
    width = max(int(budget / max(size, 1) ** 2 / one_climb), fewest)
    width = power_of_two_below(min(width, starts.most, most_held))
    rounds = min(max(_MOST_BUDGETS * budget // (width * one_climb), _FEWEST_ROUNDS), _MOST_ROUNDS)
    return width, rounds if k > 1 and width > 1 else 1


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


def _lanes(starts: int, k: int, largest: int, held: int, resting: int) -> int:
    """Equal groups, wide enough to fill a matrix product and narrow enough for memory.

    A run has some dozens of arrays of its `largest` size, and `held` numbers that cover all the rows.
    The data and the runs that wait take `resting` bytes.
    """
    if on_cpu():
        widest = min(256 // k, 2**22 // largest, 2**23 // max(held, 1))
    else:
        # Data that takes more than half the memory is streamed or sharded, or else nothing will help.
        free = memory.free_bytes(min(resting, memory.total_bytes() // 2))
        widest = min(_MOST_GPU_COMPONENTS // k, free // _run_bytes(largest, held))
    groups = -(-starts // max(widest, 1))
    return -(-starts // groups)


def _run_bytes(largest: int, held: int) -> int:
    return max(256 * largest, 16 * held) * (2 if has_x64() else 1)


def fits_at_once(model: Model, rows: int, n_columns: int, plan: Plan) -> int:
    """How many lanes of a caller's `vmap` over this fit a GPU has room for."""
    cost, k = model._cost(n_columns), model._n_components
    of_runs = plan.lanes * _run_bytes(max(cost.parameters, min(rows, plan.sample_rows)), rows * cost.held)
    # The kernel for missing cells may hold a matrix for each row and component.
    of_block = min(plan.lanes * rows * k * (n_columns + 1) ** 2, 2 * gpu_block_floats())
    return max(memory.free_bytes() // (of_runs + _BYTES_PER_CELL * (rows * n_columns + of_block)), 1)
