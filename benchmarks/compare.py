"""Compare this checkout with another, such as the last release: results, first calls and steps of each model.

Each checkout has a process of its own, and the two take turns, so that a drift in the machine's speed
affects both alike.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

import latentmix as lm
from benchmarks.common import blobs, em_steps, parser, report, timed
from benchmarks.real import patches

_SMALL_ROWS, _FEW_STEPS = 500, 2

Case = tuple[Any, np.ndarray, dict[str, Any]]


def _counts(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).poisson(np.exp(blobs(rows, columns, 8) / 3)).astype(np.float32)


def _codes(rows: int, columns: int, *cuts: float) -> np.ndarray:
    return np.digitize(blobs(rows, columns, 8), cuts).astype(np.float32)


def _with_gaps(x: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.float32("nan"), x)


def _regression(rows: int) -> Case:
    table = blobs(rows, 6, 8)
    return lm.Mixture(lm.LinearRegression(), 4), table[:, :1], {"covariates": table[:, 1:]}


def _sequences(model: Any, rows: int) -> Case:
    return model, blobs(rows, 4, 8), {"lengths": np.full(rows // 250, 250)}


def _mixture(family: Any, x: np.ndarray, k: int = 8) -> Case:
    return lm.Mixture(family, k), x, {}


# For each model, the rows on which a step is timed, and its case for any number of rows.
CASES: dict[str, tuple[int, Callable[[int], Case]]] = {
    "full": (100_000, lambda n: _mixture(lm.Gaussian(), blobs(n, 16, 8))),
    "diag": (100_000, lambda n: _mixture(lm.Gaussian("diag"), blobs(n, 32, 8), 32)),
    "tied": (100_000, lambda n: _mixture(lm.Gaussian("tied"), blobs(n, 16, 8))),
    "rounded": (100_000, lambda n: _mixture(lm.Gaussian(), np.round(2 * blobs(n, 16, 8)))),
    "patches": (30_000, lambda n: _mixture(lm.Gaussian(), patches()[:n], 10)),
    "gaps": (20_000, lambda n: _mixture(lm.Gaussian(), _with_gaps(blobs(n, 16, 8)))),
    "low-rank": (20_000, lambda n: _mixture(lm.Gaussian(lm.LowRank(2)), blobs(n, 64, 8))),
    "student-t": (100_000, lambda n: _mixture(lm.StudentT(), blobs(n, 16, 8))),
    "directions": (50_000, lambda n: _mixture(lm.VonMisesFisher(), _unit_rows(blobs(n, 64, 8)))),
    "bernoulli": (100_000, lambda n: _mixture(lm.Bernoulli(), _codes(n, 64, 0))),
    "categorical": (100_000, lambda n: _mixture(lm.Categorical(), _codes(n, 20, -1, 0, 1))),
    "poisson": (100_000, lambda n: _mixture(lm.Poisson(), _counts(n, 64))),
    "multinomial": (100_000, lambda n: _mixture(lm.Multinomial(), _counts(n, 64))),
    "regression": (100_000, _regression),
    "k-means": (200_000, lambda n: (lm.KMeans(32), blobs(n, 32, 8), {})),
    "variational": (100_000, lambda n: (lm.Variational(lm.Mixture(lm.Gaussian(), 8)), blobs(n, 16, 8), {})),
    "hmm": (100_000, lambda n: _sequences(lm.HMM(lm.Gaussian("diag"), 8), n)),
    "state-space": (20_000, lambda n: _sequences(lm.LinearGaussianSSM(2), n)),
    "factors": (50_000, lambda n: (lm.FactorAnalysis(4), _with_gaps(blobs(n, 32, 8)), {})),
    "items": (50_000, lambda n: (lm.ItemResponse("2pl", nodes=41), _codes(n, 20, 0), {})),
    "topics": (2_000, lambda n: (lm.LDA(8), _counts(n, 200), {})),
}


def _unit_rows(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def first_call(name: str) -> tuple[float, float]:
    """The seconds and the objective of a default fit of small data, with nothing compiled."""
    model, x, options = CASES[name][1](_SMALL_ROWS)
    jax.clear_caches()
    seconds, fit = timed(lambda: lm.fit(jax.random.key(0), model, x, **options))
    return seconds, float(fit.objective)


@cache
def _stepper(name: str) -> Callable[[int], Any]:
    rows, case = CASES[name]
    model, x, options = case(rows)
    jax.clear_caches()
    return em_steps(model, x, restarts=1, **options)


def seconds_for(name: str, steps: int) -> float:
    return timed(lambda: _stepper(name)(steps))[0]


def worker(checkout: Path, folder: Path) -> ProcessPoolExecutor:
    """A process that imports the library from `checkout`, and these benchmarks from here."""
    folder.mkdir()
    (folder / "latentmix").symlink_to(checkout.resolve() / "latentmix")
    # A spawned process inherits this path.
    sys.path.insert(0, str(folder))
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(warnings.simplefilter, "ignore").result()
    sys.path.pop(0)
    return pool


def compared_steps(pools: list[ProcessPoolExecutor], name: str, seconds: float, repeats: int) -> dict:
    def in_turn(steps: int) -> list[float]:
        return [pool.submit(seconds_for, name, steps).result() for pool in pools]

    for compiled in [pool.submit(seconds_for, name, _FEW_STEPS) for pool in pools]:
        compiled.result()
    extra, short = 4, min(in_turn(_FEW_STEPS))
    while min(in_turn(_FEW_STEPS + extra)) < short + max(seconds, short) / 2:
        extra *= 3
    times = np.min([[in_turn(_FEW_STEPS), in_turn(_FEW_STEPS + extra)] for _ in range(repeats)], axis=0)
    here, there = 1e3 * (times[1] - times[0]) / extra
    return {"ms": here, "other_ms": there, "ratio": here / there}


def compared_first_calls(pools: list[ProcessPoolExecutor], name: str) -> dict:
    (here, objective), (there, other) = (pool.submit(first_call, name).result() for pool in pools)
    return {"s": here, "other_s": there, "ratio": here / there, "objective": objective, "other": other}


def main() -> None:
    # The workers inherit this, so that no first call finds its programs on disk.
    os.environ["LATENTMIX_CACHE_DIR"] = "off"
    arguments = parser(__doc__, "compare")
    arguments.add_argument("other", type=Path, help="the root of the other checkout")
    arguments.add_argument("--first-calls", action="store_true", help="compare default fits, not steps")
    arguments.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--seconds", type=float, default=0.5, help="length of the timed stretch")
    arguments.add_argument("--repeats", type=int, default=4)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkouts = {"here": Path(__file__).parents[1], "there": options.other}
        pools = [worker(checkout, Path(folder, name)) for name, checkout in checkouts.items()]
        rows = [
            {"model": name}
            | (
                compared_first_calls(pools, name)
                if options.first_calls
                else compared_steps(pools, name, options.seconds, options.repeats)
            )
            for name in options.models
        ]
        for pool in pools:
            pool.shutdown()
    report(rows, options.json)


if __name__ == "__main__":
    main()
