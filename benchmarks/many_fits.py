"""The memory and the memory mappings of one process that runs many distinct fits, as a server would.

Each model and number of columns has programs of its own, which eight fits share. Only Linux limits the
mappings, so elsewhere their share of the limit is zero.
"""

import itertools
import os
import time
import warnings
from functools import partial

import jax

import latentmix as lm
from benchmarks.common import blobs, parser, peak_bytes, report
from latentmix.numerics.programs.memory import used_share_of_mappings

_MODELS = (
    lm.KMeans,
    partial(lm.Mixture, lm.Gaussian()),
    partial(lm.Mixture, lm.Gaussian("diag")),
    partial(lm.Mixture, lm.StudentT("diag")),
    partial(lm.HMM, lm.Gaussian("diag")),
)
_REPORTS = 5


def main() -> None:
    arguments = parser(__doc__, "many_fits")
    arguments.add_argument("--fits", type=int, default=1000)
    options = arguments.parse_args()
    warnings.simplefilter("ignore", lm.FitWarning)
    os.environ["LATENTMIX_CACHE_DIR"] = "off"
    began = time.monotonic()
    cases = itertools.product(range(1, options.fits + 1), _MODELS, (1, 2, 3, 4), (70, 100))
    rows, share = [], 0.0
    for done, (columns, model, k, n) in enumerate(itertools.islice(cases, options.fits), 1):
        x = blobs(n, columns, k)
        lm.fit(jax.random.key(done), model(k), x, restarts=2, max_iter=20).predict(x)
        share = max(share, used_share_of_mappings())
        if done % max(options.fits // _REPORTS, 1) == 0:
            rows.append(
                {
                    "fits": done,
                    "peak_gb": peak_bytes() / 1e9,
                    "share_of_limit": share,
                    "seconds": time.monotonic() - began,
                }
            )
    report(rows, options.json)


if __name__ == "__main__":
    main()
