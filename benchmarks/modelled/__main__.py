"""One EM step, and a whole traced fit, as XLA compiles them for an H100. Times are modelled, not measured.

A whole fit counts each loop of unknown length as one turn. The run fails if, against `recorded.json`, a step
moves half a read of the data more, or a count of kernels or a time is up by a tenth.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.common import parser, report
from benchmarks.modelled.cases import CASES, RECORDED, SMALL_CASES, Case, recorded
from benchmarks.modelled.costs import Route, body_of, cost_of, takes
from benchmarks.modelled.program import compiled_for_h100, nodes_of
from latentmix.numerics.devices.compaction import LANES_PER_ITEM

_EXCEPTIONS = 3
_SPARE_SHARE, _SPARE_READS = 0.1, 0.5


def routes(case: Case) -> dict[str, Route]:
    """A few exact components are three of a single start, or one in each of many."""
    if not case.built_model._em.fast:
        return {"float32": Route("steps")}
    turns = -(-max(_EXCEPTIONS, case.starts) // -(-case.starts // LANES_PER_ITEM))
    return {
        "float32": Route("plain_products/fast_kernel"),
        "tensor cores": Route("tensor_cores/fast_kernel"),
        "float32, a few exact": Route("plain_products/mostly_fast", turns),
        "tensor cores, a few exact": Route("tensor_cores/mostly_fast", turns),
        "all exact": Route("exact_kernel"),
    }


def model(case: Case) -> Iterator[dict[str, Any]]:
    program = compiled_for_h100(case.fit(), case.shape)
    nodes = nodes_of(program.as_text())
    for name, route in routes(case).items():
        turn = body_of(nodes, "steps", route)
        if not takes(turn, route):
            continue
        step, whole = cost_of(turn, route), cost_of(nodes, route)
        yield {
            "case": str(case),
            "kernel": name,
            "kernels": step.kernels,
            "gb": step.bytes / 1e9,
            "modelled_ms": 1e3 * step.seconds,
            "floor_ms": 1e3 * case.floor_seconds,
            "times_floor": step.seconds / case.floor_seconds,
            "fit_kernels": whole.kernels,
            "fit_modelled_ms": 1e3 * whole.seconds,
            "fit_temporary_gb": program.memory_analysis().temp_size_in_bytes / 1e9,
        }


def to_record(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    fields = "kernels", "gb", "fit_kernels", "modelled_ms"
    return {row["kernel"]: {field: round(row[field], 3) for field in fields} for row in rows}


def regressions(case: Case, found: dict[str, Any], earlier: dict[str, Any]) -> Iterator[str]:
    for kernel, before in earlier.items():
        if kernel not in found:
            yield f"{case}: there is no step with {kernel}"
            continue
        for field, value in before.items():
            spare = _SPARE_READS * case.data_bytes / 1e9 if field == "gb" else _SPARE_SHARE * value
            if found[kernel][field] > value + spare:
                yield f"{case}, {kernel}: {field} rose from {value} to {found[kernel][field]}"


def main() -> None:
    arguments = parser(__doc__, "modelled")
    choice = arguments.add_mutually_exclusive_group()
    choice.add_argument("--small", action="store_true", help="only the first few cases")
    choice.add_argument("--record", action="store_true", help="make these figures the ones to compare with")
    options = arguments.parse_args()
    jax.config.update("jax_platforms", "cpu")
    rows = {case: list(model(case)) for case in (SMALL_CASES if options.small else CASES)}
    report([row for own in rows.values() for row in own], options.json, "H100 (modelled)")
    found = {str(case): to_record(own) for case, own in rows.items()}
    if options.record:
        RECORDED.write_text(json.dumps({"jax": jax.__version__} | found, indent=1) + "\n", encoding="utf-8")
    earlier = recorded()
    if lines := [line for case in rows for line in regressions(case, found[str(case)], earlier[str(case)])]:
        sys.exit("\n".join([*lines, f"The figures were recorded with jax {earlier['jax']}."]))


if __name__ == "__main__":
    main()
