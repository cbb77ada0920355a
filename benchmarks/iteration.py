"""Time per iteration through `lm.fit`, beside scikit-learn on the same float32 data.

Each figure is the difference of two runs with different `max_iter`, so it leaves out
initialisation and compilation. scikit-learn runs restarts one after another, so its time for
one is multiplied by their number.
"""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import latentmix as lm
from benchmarks.common import CompileClock, blobs, parser, per_step, report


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
]


def measure(case: Case, seconds: float, repeats: int) -> dict[str, Any]:
    is_kmeans = case.model == "kmeans"
    x = blobs(case.rows, case.columns, case.k, separation=0.7 if is_kmeans else 1.5)
    on_device = jax.device_put(x)
    model = lm.KMeans(case.k) if is_kmeans else lm.Mixture(lm.Gaussian(case.model), case.k)

    def ours(steps: int) -> tuple[int, lm.Fit]:
        options = {"method": lm.EM(), "restarts": case.restarts, "max_iter": steps, "tol": 0}
        return steps, lm.fit(jax.random.key(0), model, on_device, **options)

    def peer(steps: int) -> tuple[int, Any]:
        options = {"max_iter": steps, "tol": 0, "random_state": 0}
        if is_kmeans:
            # Random rows converge slowly, which keeps it from stopping before `steps`.
            estimator = KMeans(case.k, init=x[: case.k], n_init=1, **options).fit(x)
        else:
            estimator = GaussianMixture(
                case.k, covariance_type=case.model, init_params="k-means++", **options
            ).fit(x)
        return estimator.n_iter_, estimator

    clock = CompileClock()
    our_time, peer_time = per_step(ours, seconds, repeats), case.restarts * per_step(peer, seconds, repeats)
    steps = 10
    estimator = peer(steps)[1]
    return {
        **case._asdict(),
        "ms": 1e3 * our_time,
        "sklearn_ms": 1e3 * peer_time,
        "times_faster": peer_time / our_time,
        "compile_s": clock.seconds,
        f"objective_per_row_at_{steps}": float(ours(steps)[1].objective) / case.rows,
        f"sklearn_at_{steps}": float(
            -estimator.inertia_ / case.rows if is_kmeans else np.float64(estimator.score(x))
        ),
    }


def main() -> None:
    arguments = parser(__doc__, "iteration")
    arguments.add_argument("--case", nargs=5, action="append", metavar=tuple(map(str.upper, Case._fields)))
    arguments.add_argument("--seconds", type=float, default=3.0, help="length of the timed stretch")
    arguments.add_argument("--repeats", type=int, default=2)
    options = arguments.parse_args()
    cases = [Case(model, *map(int, sizes)) for model, *sizes in options.case] if options.case else CASES
    # Neither library is allowed to converge.
    warnings.simplefilter("ignore")
    report([measure(case, options.seconds, options.repeats) for case in cases], options.json)


if __name__ == "__main__":
    main()
