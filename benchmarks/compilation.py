"""What the first default fit of each model takes on small data: with nothing compiled, and from disk.

Each call is in a new process. The import is not counted.
"""

import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import latentmix as lm
from benchmarks.common import blobs, parser, report, timed

_REAL = blobs(500, 6, 3)
_COUNTS, _BITS = np.round(np.exp(_REAL / 2)), np.median(_REAL, 0) < _REAL
CASES: dict[str, tuple[Any, np.ndarray]] = {
    "KMeans": (lm.KMeans(3), _REAL),
    "Gaussian": (lm.Mixture(lm.Gaussian(), 3), _REAL),
    "StudentT": (lm.Mixture(lm.StudentT(), 3), _REAL),
    "Bernoulli": (lm.Mixture(lm.Bernoulli(), 3), _BITS),
    "Flow": (lm.Mixture(lm.Flow(), 3), _REAL),
    "Variational": (lm.Variational(lm.Mixture(lm.Gaussian(), 3)), _REAL),
    "HMM": (lm.HMM(lm.Gaussian("diag"), 3), _REAL),
    "LinearGaussianSSM": (lm.LinearGaussianSSM(2), _REAL),
    "FactorAnalysis": (lm.FactorAnalysis(2), _REAL),
    "PPCA": (lm.PPCA(2), _REAL),
    "ItemResponse": (lm.ItemResponse("2pl"), _BITS),
    "LDA": (lm.LDA(3), _COUNTS),
    "VAE": (lm.VAE(2), _REAL),
}


def first_and_second_call(name: str, folder: str) -> list[float]:
    warnings.simplefilter("ignore", lm.FitWarning)
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["LATENTMIX_CACHE_DIR"], key = folder, jax.random.key(0)
    return [timed(lambda: lm.fit(key, *CASES[name]))[0] for _ in range(2)]


def measure(pool: ProcessPoolExecutor, name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (cold, _), (from_disk, again) = (
            pool.submit(first_and_second_call, name, folder).result() for _ in range(2)
        )
    return {"model": name, "empty_cache_s": cold, "second_process_s": from_disk, "again_s": again}


def main() -> None:
    arguments = parser(__doc__, "compilation")
    arguments.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        report([measure(pool, name) for name in options.models], options.json)


if __name__ == "__main__":
    main()
