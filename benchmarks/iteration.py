"""Time per iteration through `lm.fit`, beside scikit-learn on the same float32 data.

Each figure is the difference of two runs with different `max_iter`, so it leaves out
initialisation and compilation. scikit-learn runs restarts one after another, so its time for
one is multiplied by their number. K-means starts from the same rows everywhere, and faiss is timed if it is
installed. The share of the peak counts only the products that a step cannot do without.
"""

import importlib.util
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import latentmix as lm
from benchmarks.common import (
    CompileClock,
    blobs,
    em_steps,
    matmul_rate,
    per_step,
    product_operations,
    time_steps,
)


class Case(NamedTuple):
    model: str
    rows: int
    columns: int
    k: int
    restarts: int


CASES = [
    Case("full", 250_000, 2, 8, 1),
    Case("full", 250_000, 16, 16, 1),
    Case("full", 60_000, 64, 32, 1),
    Case("diag", 250_000, 32, 64, 1),
    Case("full", 250_000, 16, 16, 16),
    Case("tied", 250_000, 16, 16, 1),
    Case("spherical", 250_000, 32, 64, 1),
    Case("kmeans", 1_000_000, 8, 16, 1),
    Case("kmeans", 250_000, 32, 64, 1),
    Case("kmeans", 130_000, 128, 1024, 1),
]


def sklearn_fit(model: str, x: np.ndarray, k: int, steps: int) -> tuple[int, Any]:
    options = {"max_iter": steps, "tol": 0, "random_state": 0}
    if model == "kmeans":
        # Random rows converge slowly, which keeps it from stopping before `steps`.
        estimator = KMeans(k, init=x[:k], n_init=1, **options).fit(x)
    else:
        estimator = GaussianMixture(k, covariance_type=model, init_params="k-means++", **options).fit(x)
    return estimator.n_iter_, estimator


def sklearn_time(model: str, x: np.ndarray, k: int, seconds: float, repeats: int) -> float:
    return per_step(partial(sklearn_fit, model, x, k), seconds, repeats)


def faiss_time(x: np.ndarray, k: int, seconds: float, repeats: int) -> float:
    if importlib.util.find_spec("faiss") is None:
        return np.nan
    import faiss

    def run(steps: int) -> tuple[int, Any]:
        peer = faiss.Kmeans(
            x.shape[1], k, niter=steps, max_points_per_centroid=len(x), min_points_per_centroid=1
        )
        peer.train(x, init_centroids=x[:k])
        return len(peer.obj), None

    return per_step(run, seconds, repeats)


def measure(case: Case, seconds: float, repeats: int) -> dict[str, Any]:
    is_kmeans = case.model == "kmeans"
    x = blobs(case.rows, case.columns, case.k, separation=0.7 if is_kmeans else 1.5)
    model = lm.KMeans(case.k) if is_kmeans else lm.Mixture(lm.Gaussian(case.model), case.k)
    init = lm.KMeansParams(x[: case.k]) if is_kmeans and case.restarts == 1 else None
    ours = em_steps(model, jax.device_put(x), restarts=case.restarts, init=init)
    clock = CompileClock()
    our_time = per_step(ours, seconds, repeats)
    peer_time = case.restarts * sklearn_time(case.model, x, case.k, seconds, repeats)
    steps, operations = 10, case.rows * case.restarts * product_operations(case.model, case.columns, case.k)
    estimator = sklearn_fit(case.model, x, case.k, steps)[1]
    return {
        **case._asdict(),
        "ms": 1e3 * our_time,
        "sklearn_ms": 1e3 * peer_time,
        "times_faster": peer_time / our_time,
        "faiss_ms": 1e3 * faiss_time(x, case.k, seconds, repeats) if is_kmeans else np.nan,
        "share_of_peak": operations / our_time / matmul_rate(),
        "compile_s": clock.seconds,
        f"objective_per_row_at_{steps}": float(ours(steps)[1].objective) / case.rows,
        f"sklearn_at_{steps}": float(
            -estimator.inertia_ / case.rows if is_kmeans else np.float64(estimator.score(x))
        ),
    }


if __name__ == "__main__":
    time_steps(__doc__, "iteration", CASES, measure)
