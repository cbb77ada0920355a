"""Peak memory and time of a fit as the rows grow tenfold. Each size gets a new process.

Memory is the rise in the process's peak resident size over the first call, so it includes the
compiler's. On a GPU, the device's own peak is reported beside it.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import latentmix as lm
from benchmarks.common import CompileClock, blobs, parser, peak_bytes, report, timed


def measure(rows: int, columns: int, k: int, restarts: int, steps: int, missing: float) -> dict[str, Any]:
    warnings.simplefilter("ignore", lm.FitWarning)
    x, key, model = blobs(rows, columns, k), jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k)
    rng = np.random.default_rng(1)
    for piece in np.array_split(x, 64):
        piece[rng.random(piece.shape) < missing] = np.nan

    def run() -> lm.Fit:
        return lm.fit(key, model, x, method=lm.EM(), restarts=restarts, max_iter=steps, tol=0)

    before, clock = peak_bytes(), CompileClock()
    run()
    added = (peak_bytes() - before) / 1e6
    seconds, fit = timed(run)
    return {
        "rows": rows,
        "data_mb": x.nbytes / 1e6,
        "added_mb": added,
        "added_over_data": added * 1e6 / x.nbytes,
        "device_peak_mb": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e6,
        "fit_s": seconds,
        "compile_s": clock.seconds,
        "log_likelihood_per_row": float(fit.log_likelihood) / rows,
    }


def main() -> None:
    arguments = parser(__doc__, "scaling")
    arguments.add_argument("--rows", type=int, nargs="+", default=[250_000, 2_500_000])
    arguments.add_argument("--columns", type=int, default=16)
    arguments.add_argument("--k", type=int, default=64)
    arguments.add_argument("--restarts", type=int, default=1)
    arguments.add_argument("--steps", type=int, default=10)
    arguments.add_argument("--missing", type=float, default=0.0, help="the share of cells that are missing")
    options = arguments.parse_args()
    sizes = options.columns, options.k, options.restarts, options.steps, options.missing
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        report([pool.submit(measure, rows, *sizes).result() for rows in options.rows], options.json)


if __name__ == "__main__":
    main()
