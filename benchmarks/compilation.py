"""What the first default fit of each model costs on small data: importing, tracing, compiling and running.

Each model gets a new process with no compilation cache. Tracing is what is left of the first call.
The import is timed in another, and includes Python's and JAX's own start.
"""

import multiprocessing
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import latentmix as lm
from benchmarks.common import CompileClock, blobs, parser, report, timed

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


def measure(name: str) -> dict[str, Any]:
    warnings.simplefilter("ignore", lm.FitWarning)
    jax.config.update("jax_enable_compilation_cache", False)
    key, clock = jax.random.key(0), CompileClock()
    first, again = (timed(lambda: lm.fit(key, *CASES[name]))[0] for _ in range(2))
    return {
        "model": name,
        "import_s": timed(lambda: subprocess.check_call([sys.executable, "-c", "import latentmix"]))[0],
        "trace_s": first - again - clock.seconds,
        "compile_s": clock.seconds,
        "run_s": again,
    }


def main() -> None:
    arguments = parser(__doc__, "compilation")
    arguments.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        report(list(pool.map(measure, options.models)), options.json)


if __name__ == "__main__":
    main()
