"""The memory and the memory mappings of one process that runs many distinct fits, as a server would.

It needs Linux. Each model and number of columns has programs of its own, which eight fits share.
"""

import itertools
import os
import resource
import time
import warnings
from functools import partial
from pathlib import Path

import jax

import latentmix as lm
from benchmarks.common import blobs, parser, report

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
    limit, began = int(Path("/proc/sys/vm/max_map_count").read_text()), time.monotonic()
    cases = itertools.product(range(1, options.fits + 1), _MODELS, (1, 2, 3, 4), (70, 100))
    rows, most_mappings = [], 0
    for done, (columns, model, k, n) in enumerate(itertools.islice(cases, options.fits), 1):
        x = blobs(n, columns, k)
        lm.fit(jax.random.key(done), model(k), x, restarts=2, max_iter=20).predict(x)
        most_mappings = max(most_mappings, Path("/proc/self/maps").read_bytes().count(b"\n"))
        if done % max(options.fits // _REPORTS, 1) == 0:
            rows.append(
                {
                    "fits": done,
                    "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
                    "most_mappings": most_mappings,
                    "share_of_limit": most_mappings / limit,
                    "seconds": time.monotonic() - began,
                }
            )
    report(rows, options.json)


if __name__ == "__main__":
    main()
