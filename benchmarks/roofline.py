"""Time per step on JAX's default device, beside textbook JAX, scikit-learn on the host, and the roofline.

The roofline is the longer of reading the data once and doing the products that a step needs, at the bandwidth
and the rate measured in this run. The baselines' time for one start is multiplied by the number of starts.
The errors are those of one step against the textbook's in float64, and a large one fails the run.
"""

import sys
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

import latentmix as lm
from benchmarks import sequences, textbook
from benchmarks.common import (
    blobs,
    em_steps,
    fastest,
    matmul_rate,
    parser,
    per_step,
    product_operations,
    report,
)
from benchmarks.iteration import sklearn_time

_STEPS_PER_SEQUENCE = 500
# TF32 would give about 1e-3.
_MOST_OBJECTIVE_ERROR, _MOST_PARAMETER_ERROR = 1e-5, 2e-4
_TEXTBOOK = {"full": textbook.mixture, "kmeans": textbook.kmeans, "hmm": textbook.hmm}


class Case(NamedTuple):
    model: str
    rows: int
    columns: int
    k: int
    restarts: int = 1


CASES = [
    Case("full", 2_000_000, 16, 16),
    Case("full", 250_000, 64, 32),
    Case("full", 250_000, 16, 16, 64),
    Case("kmeans", 4_000_000, 32, 64),
    Case("kmeans", 500_000, 128, 1024),
    Case("kmeans", 250_000, 32, 64, 64),
    Case("hmm", 2_048_000, 8, 16),
    Case("hmm", 256_000, 8, 16, 64),
]
SMALL_CASES = [Case("full", 50_000, 8, 8), Case("kmeans", 100_000, 8, 16), Case("hmm", 32_000, 4, 4, 2)]


def bandwidth(n_bytes: int) -> float:
    """Bytes read and written a second."""
    array = jax.random.normal(jax.random.key(0), (n_bytes // 4,))
    negated = jax.jit(jax.numpy.negative, donate_argnums=0)
    held = [array]
    return 2 * n_bytes / fastest(lambda: held.append(negated(held.pop())) or held, 6)[0]


def prepared(case: Case) -> tuple[Any, np.ndarray]:
    if case.model == "hmm":
        shape = case.rows // _STEPS_PER_SEQUENCE, _STEPS_PER_SEQUENCE, case.columns
        model, x = sequences.data(sequences.Case("hmm", *shape, case.k, 1))
        return model, x.reshape(shape)
    if case.model == "kmeans":
        return lm.KMeans(case.k), blobs(case.rows, case.columns, case.k, 0.7)
    return lm.Mixture(lm.Gaussian(), case.k), blobs(case.rows, case.columns, case.k)


def errors(case: Case, model: Any, start: Any, x: np.ndarray) -> tuple[float, float]:
    objective, statistics = lm.e_step(model, start, x)
    stepped = jax.device_get(lm.m_step(model, statistics))
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, (start, x))
        true, true_objective = jax.device_get(jax.jit(_TEXTBOOK[case.model])(*wide))
    gaps = jax.tree.map(lambda own, true: np.linalg.norm(own - true) / np.linalg.norm(true), stepped, true)
    return abs(float(objective) / float(true_objective) - 1), float(np.max(jax.tree.leaves(gaps)))


def measure(case: Case, rates: tuple[float, float], seconds: float) -> dict[str, Any]:
    (model, x), is_hmm = prepared(case), case.model == "hmm"
    on_device = jax.device_put(x)
    ours = em_steps(model, on_device, restarts=case.restarts)
    our_time, start = per_step(ours, seconds, 2), jax.device_get(ours(2)[1].params)
    step = jax.jit(_TEXTBOOK[case.model])
    with jax.default_matmul_precision("highest"):
        textbook_time = fastest(lambda: step(start, on_device), 4)[0]
    peer_time = np.nan if is_hmm else sklearn_time(case.model, x, case.k, seconds, 1)
    operations = case.rows * case.restarts * product_operations(case.model, case.columns, case.k)
    floor = max(x.nbytes / rates[0], operations / rates[1])
    objective_error, parameter_error = errors(case, model, start, x)
    return {
        **case._asdict(),
        "ms": 1e3 * our_time,
        "textbook_ms": 1e3 * case.restarts * textbook_time,
        "sklearn_ms": 1e3 * case.restarts * peer_time,
        "roofline_ms": 1e3 * floor,
        "share_of_roofline": floor / our_time,
        "objective_error": objective_error,
        "parameter_error": parameter_error,
        "gb_per_s": rates[0] / 1e9,
        "gflop_per_s": rates[1] / 1e9,
    }


def main() -> None:
    arguments = parser(__doc__, "roofline")
    arguments.add_argument("--small", action="store_true", help="sizes for a CPU, to check that it all runs")
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    cases, seconds = (SMALL_CASES, 0.2) if options.small else (CASES, 1.0)
    rates = (bandwidth(2**27), matmul_rate(1024)) if options.small else (bandwidth(2**31), matmul_rate(8192))
    results = [measure(case, rates, seconds) for case in cases]
    report(results, options.json)
    if not all(
        row["objective_error"] < _MOST_OBJECTIVE_ERROR and row["parameter_error"] < _MOST_PARAMETER_ERROR
        for row in results
    ):
        sys.exit("A step is too far from the one in float64.")


if __name__ == "__main__":
    main()
