"""What the fast kernel's guard costs, and how much of real data passes it.

The first table gives a step on blobs with some clusters of two rows, which need the exact kernel. The second
gives a step on real data beside scikit-learn's, both from the same partition, and the share of components
that stay on the fast kernel. `--embeddings` adds a .npy file of your own.
"""

import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import latentmix as lm
from benchmarks.common import blobs, em_steps, parser, per_step, report
from benchmarks.real import DATA
from latentmix.problem.guard import needs_of

_ROWS, _COLUMNS, _K = 6000, 384, 256


def fast_share(fit: lm.Fit) -> float:
    params = jax.tree.map(jax.numpy.asarray, fit.params)
    return 1 - float(needs_of(fit.model, fit.model._to_working(params)).exact.mean())


def with_pairs(n_pairs: int, seconds: float) -> dict[str, Any]:
    labels = np.arange(_ROWS) % (_K - n_pairs)
    labels[: 2 * n_pairs] = _K - 1 - np.arange(2 * n_pairs) // 2
    x = blobs(_K, _COLUMNS, _K)[labels] + np.random.default_rng(1).standard_normal((_ROWS, _COLUMNS), "f4")
    steps = em_steps(lm.Mixture(lm.Gaussian("diag"), _K), x, init_labels=labels)
    return {"pairs": n_pairs, "fast_share": fast_share(steps(2)[1]), "ms": 1e3 * per_step(steps, seconds, 3)}


def on_real_data(name: str, x: np.ndarray, covariance: str, k: int, seconds: float) -> dict[str, Any]:
    labels = KMeans(k, random_state=0).fit_predict(x)
    steps = em_steps(lm.Mixture(lm.Gaussian(covariance), k), x, init_labels=labels)
    means = np.array([x[labels == label].mean(0) for label in range(k)])

    def peer_steps(count: int) -> tuple[int, Any]:
        options = {"init_params": "random_from_data", "means_init": means, "random_state": 0}
        return count, GaussianMixture(k, covariance_type=covariance, tol=0, max_iter=count, **options).fit(
            x
        ).n_iter_

    ours, peers = per_step(steps, seconds, 2), per_step(peer_steps, seconds, 2)
    return {
        "data": name,
        "shape": x.shape,
        "covariance": covariance,
        "k": k,
        "fast_share": fast_share(steps(20)[1]),
        "ms": 1e3 * ours,
        "sklearn_ms": 1e3 * peers,
        "times_faster": peers / ours,
    }


def main() -> None:
    arguments = parser(__doc__, "guard")
    arguments.add_argument("--embeddings", type=Path)
    arguments.add_argument("--seconds", type=float, default=1.0, help="length of the timed stretch")
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    pairs = [with_pairs(n_pairs, options.seconds) for n_pairs in (0, 1, 4, 16)]
    report([row | {"times_slower": row["ms"] / pairs[0]["ms"]} for row in pairs], options.json)
    cases = [
        (name, DATA[name](), covariance, k)
        for name in ("digits", "patches")
        for covariance, k in (("full", 10), ("diag", 64))
    ]
    if options.embeddings:
        cases.append(("embeddings", np.load(options.embeddings), "diag", _K))
    rows = [on_real_data(*case, options.seconds) for case in cases]
    report(rows, options.json.with_stem(f"{options.json.stem}_real"))


if __name__ == "__main__":
    main()
