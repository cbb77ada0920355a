"""Many small fits under `jit(vmap(...))`, beside a loop over scikit-learn on some of the groups.

Each group is 200 x 2, and gets 8 starts of 30 steps with k=3. The times include the starts.
"""

import warnings

import jax
import numpy as np
from sklearn.mixture import GaussianMixture

import latentmix as lm
from benchmarks.common import fastest, parser, report, timed

_ROWS, _K, _RESTARTS, _STEPS, _PEER_GROUPS = 200, 3, 8, 30, 20


def main() -> None:
    arguments = parser(__doc__, "groups")
    arguments.add_argument("--groups", type=int, default=1000)
    options = arguments.parse_args()
    warnings.simplefilter("ignore")
    rng, n = np.random.default_rng(0), options.groups
    means = np.take_along_axis(rng.normal(0, 1.5, (n, _K, 2)), rng.integers(_K, size=(n, _ROWS, 1)), 1)
    x = np.float32(means + rng.normal(size=means.shape))

    def one(key: jax.Array, rows: jax.Array) -> lm.Fit:
        model = lm.Mixture(lm.Gaussian(), _K)
        return lm.fit(key, model, rows, method=lm.EM(), restarts=_RESTARTS, max_iter=_STEPS, tol=0)

    def peer(rows: np.ndarray) -> float:
        return (
            GaussianMixture(_K, n_init=_RESTARTS, max_iter=_STEPS, tol=0, random_state=0)
            .fit(rows)
            .score(rows)
        )

    keys = jax.random.split(jax.random.key(0), n)
    compile_seconds, program = timed(lambda: jax.jit(jax.vmap(one)).lower(keys, x).compile())
    seconds, fits = fastest(lambda: program(keys, x), 3)
    peer_seconds, scores = timed(lambda: [peer(rows) for rows in x[:_PEER_GROUPS]])
    peer_seconds *= n / len(scores)
    row = {
        "groups": n,
        "s": seconds,
        "sklearn_s": peer_seconds,
        "times_faster": peer_seconds / seconds,
        "compile_s": compile_seconds,
        "log_likelihood_per_row": float(fits.objective[: len(scores)].mean()) / _ROWS,
        "sklearn's": float(np.mean(scores)),
    }
    report([row], options.json)


if __name__ == "__main__":
    main()
