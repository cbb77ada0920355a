"""Whole k-means fits with their seeding, and `predict`, beside scikit-learn's default of one start.

Both stop by their own default rule. Our times leave out compilation. The inertia is per row.
"""

import warnings
from functools import partial
from typing import Any

import jax
from sklearn.cluster import KMeans

import latentmix as lm
from benchmarks.common import CompileClock, blobs, fastest, parser, report, timed
from benchmarks.iteration import CASES


def measure(rows: int, columns: int, k: int) -> dict[str, Any]:
    x, clock = blobs(rows, columns, k, 0.7), CompileClock()
    ours = partial(lm.fit, jax.random.key(0), lm.KMeans(k), x)
    search_seconds, searched = timed(ours)
    search_seconds -= clock.seconds
    seconds, fit = fastest(partial(ours, restarts=1), 2)
    peer_seconds, peer = timed(partial(KMeans(k, random_state=0).fit, x))
    return {
        "rows": rows,
        "columns": columns,
        "k": k,
        "one_start_s": seconds,
        "search_s": search_seconds,
        "sklearn_s": peer_seconds,
        "one_start_inertia": -float(fit.objective) / rows,
        "search_inertia": -float(searched.objective) / rows,
        "sklearn_inertia": peer.inertia_ / rows,
        "steps": int(fit.n_iter),
        "sklearn_steps": peer.n_iter_,
        "predict_ms": 1e3 * fastest(partial(fit.predict, x), 3)[0],
        "sklearn_predict_ms": 1e3 * fastest(partial(peer.predict, x), 3)[0],
    }


def main() -> None:
    arguments = parser(__doc__, "clustering")
    arguments.add_argument("--shape", nargs=3, type=int, action="append", metavar=("ROWS", "COLUMNS", "K"))
    options = arguments.parse_args()
    warnings.simplefilter("ignore", lm.FitWarning)
    shapes = options.shape or [case[1:4] for case in CASES if case.model == "kmeans"]
    report([measure(*shape) for shape in shapes], options.json)


if __name__ == "__main__":
    main()
