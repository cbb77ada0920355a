"""Time per step of variational Bayes, beside EM and scikit-learn's `BayesianGaussianMixture`.

Each figure is the difference of two runs with different `max_iter`. EM and variational Bayes take
turns, and each keeps its fastest round, so that a busy spell of the machine falls on both.
"""

import warnings
from typing import Any

import jax
from sklearn.mixture import BayesianGaussianMixture

import latentmix as lm
from benchmarks.common import blobs, em_steps, parser, per_step, report


def measure(covariance: str, rows: int, columns: int, k: int, seconds: float, rounds: int) -> dict[str, Any]:
    x = blobs(rows, columns, k)
    on_device, family = jax.device_put(x), lm.Gaussian(covariance)
    models = lm.Mixture(family, k), lm.Variational(lm.Mixture(family, k, lm.StickBreaking()))

    def peer(steps: int) -> tuple[int, Any]:
        options = {"max_iter": steps, "tol": 0, "random_state": 0, "init_params": "k-means++"}
        estimator = BayesianGaussianMixture(n_components=k, covariance_type=covariance, **options).fit(x)
        return estimator.n_iter_, estimator

    times = [
        [per_step(em_steps(model, on_device, restarts=1), seconds, 2) for model in models]
        for _ in range(rounds)
    ]
    (em, variational), peer_time = map(min, zip(*times, strict=True)), per_step(peer, seconds, 2)
    return {
        "covariance": covariance,
        "rows": rows,
        "columns": columns,
        "k": k,
        "em_ms": 1e3 * em,
        "vb_ms": 1e3 * variational,
        "vb_over_em": variational / em,
        "sklearn_vb_ms": 1e3 * peer_time,
        "times_faster": peer_time / variational,
    }


def main() -> None:
    arguments = parser(__doc__, "variational")
    arguments.add_argument("--covariance", nargs="+", default=["full"])
    arguments.add_argument(
        "--shape", nargs=3, type=int, default=[250_000, 16, 16], metavar=("ROWS", "COLUMNS", "K")
    )
    arguments.add_argument("--seconds", type=float, default=1.0, help="length of the timed stretch")
    arguments.add_argument("--rounds", type=int, default=2)
    options = arguments.parse_args()
    # Neither library is allowed to converge.
    warnings.simplefilter("ignore")
    rows = [measure(name, *options.shape, options.seconds, options.rounds) for name in options.covariance]
    report(rows, options.json)


if __name__ == "__main__":
    main()
