"""Large data: a streamed file against the same rows in memory, minibatches against EM, and more devices.

The heap is the peak of the process's anonymous memory, and each size gets a new process. Only Linux tells
that memory apart, so elsewhere the heap includes the resident pages of the file.
A step's time is the median between the states of `iterate`, with the file in the page cache.
"""

import multiprocessing
import tempfile
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

import latentmix as lm
from benchmarks.common import blobs, fastest, parser, report, step_seconds, timed

_MODEL = lm.Mixture(lm.Gaussian("diag"), 8)


def streaming(path: Path) -> dict[str, Any]:
    warnings.simplefilter("ignore", lm.FitWarning)
    x, heaps, done = np.load(path, mmap_mode="r"), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            memory = psutil.Process().memory_info()
            heaps.append(memory.rss - memory.shared if psutil.LINUX else memory.rss)

    threading.Thread(target=watch).start()
    seconds, fit = timed(partial(lm.fit, jax.random.key(0), _MODEL, x))
    done.set()
    streamed, in_memory = step_seconds(_MODEL, x), step_seconds(_MODEL, np.array(x))
    return {
        "rows": len(x),
        "file_mb": x.nbytes / 1e6,
        "default_fit_s": seconds,
        "steps": int(fit.n_iter),
        "heap_mb": max(heaps) / 1e6,
        "step_s": streamed,
        "in_memory_s": in_memory,
        "throughput": in_memory / streamed,
    }


def minibatches(rows: int, sizes: list[int], seed: int) -> list[dict[str, Any]]:
    x, model = blobs(rows, 16, 16, 0.7), lm.Mixture(lm.Gaussian(), 16)
    fit = partial(lm.fit, jax.random.key(seed), model, x)
    start = fit(restarts=1, max_iter=0).params
    best, results = fit(init=start, method=lm.EM()), []
    for size in None, *sizes:
        run = partial(fit, init=start, method=lm.MinibatchEM(size) if size else lm.EM(), max_iter=3, tol=0)
        seconds, three = fastest(run, 2)
        results.append(
            {
                "seed": seed,
                "batch_size": size or rows,
                "short_per_row_after_3": float(best.objective - three.objective) / rows,
                "fit_s": seconds,
                "em_steps_to_converge": int(best.n_iter),
            }
        )
    return results


def devices(rows: int) -> list[dict[str, Any]]:
    x, counts = blobs(rows, 16, 8), sorted({1, jax.device_count()})
    meshes = [jax.make_mesh((n,), ("rows",), devices=jax.devices()[:n]) for n in counts]
    return [
        {"devices": mesh.size, "rows": rows, "step_s": step_seconds(_MODEL, x, mesh=mesh)} for mesh in meshes
    ]


def main() -> None:
    arguments = parser(__doc__, "streaming")
    arguments.add_argument(
        "--rows", type=int, nargs="*", default=[3_200_000, 32_000_000], help="of the files"
    )
    arguments.add_argument("--batch-sizes", type=int, nargs="*", default=[256, 4096, 65_536])
    arguments.add_argument("--seeds", type=int, default=1, help="starts for the minibatches")
    options = arguments.parse_args()
    warnings.simplefilter("ignore", lm.FitWarning)
    results = []
    for rows in options.rows:
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            np.save(path := Path(folder) / "x.npy", blobs(rows, 16, 8))
            results.append(pool.submit(streaming, path).result())
    if results:
        report(results, options.json)
    if options.batch_sizes:
        runs = [minibatches(2_500_000, options.batch_sizes, seed) for seed in range(options.seeds)]
        report([row for run in runs for row in run], options.json.with_stem("minibatches"))
    if jax.device_count() > 1:
        report(devices(32_000_000), options.json.with_stem("devices"))


if __name__ == "__main__":
    main()
