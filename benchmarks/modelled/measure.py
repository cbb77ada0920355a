"""The measured time of each modelled case's step on JAX's default device, beside the model's for an H100.

The data are blobs. Their steps take tensor cores wherever the card and the guard allow it.
"""

import math
import warnings
from typing import Any

import jax

from benchmarks.common import blobs, em_steps, parser, per_step, report
from benchmarks.modelled.cases import CASES, Case, recorded


def measure(case: Case, seconds: float = 1.0, shrink: int = 1) -> dict[str, Any]:
    """`shrink` divides the rows, for a small device. The modelled figures remain those of all the rows."""
    shape = -(-case.shape[0] // shrink), *case.shape[1:]
    x = jax.device_put(blobs(math.prod(shape[:-1]), shape[-1], case.k, separation=0.7).reshape(shape))
    with warnings.catch_warnings(action="ignore"):
        step = per_step(em_steps(case.built_model, x, restarts=case.starts), seconds, 2)
    modelled = {kernel: figures["modelled_ms"] for kernel, figures in recorded()[str(case)].items()}
    return {
        "case": str(case),
        "share_of_rows": shape[0] / case.shape[0],
        "measured_ms": 1e3 * step,
        "modelled_ms": modelled["float32"],
        "with_tensor_cores_ms": modelled.get("tensor cores", math.nan),
        "floor_ms": 1e3 * case.floor_seconds,
    }


def main() -> None:
    arguments = parser(__doc__, "measured")
    arguments.add_argument("--shrink", type=int, default=1, help="divide the rows by this")
    options = arguments.parse_args()
    report([measure(case, shrink=options.shrink) for case in CASES], options.json)


if __name__ == "__main__":
    main()
