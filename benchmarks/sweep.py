"""Time per step as rows, columns and k each range over two orders of magnitude, to show any cliff."""

import warnings
from typing import Any

import latentmix as lm
from benchmarks.common import blobs, matmul_rate, parser, product_operations, report, step_seconds

_MIDDLE = {"rows": 100_000, "columns": 20, "k": 20}
_RANGES = {"rows": (10_000, 1_000_000), "columns": (2, 6, 60, 200), "k": (2, 6, 60, 200)}


def measure(kind: str, peak: float, rows: int, columns: int, k: int) -> dict[str, Any]:
    model = lm.KMeans(k) if kind == "kmeans" else lm.Mixture(lm.Gaussian(kind), k)
    seconds = step_seconds(model, blobs(rows, columns, k, 0.7))
    share = rows * product_operations(kind, columns, k) / seconds / peak
    return {
        "model": kind,
        "rows": rows,
        "columns": columns,
        "k": k,
        "ms": 1e3 * seconds,
        "share_of_peak": share,
    }


def main() -> None:
    arguments = parser(__doc__, "sweep")
    arguments.add_argument("--models", nargs="+", default=["kmeans", "diag", "full"])
    options = arguments.parse_args()
    warnings.simplefilter("ignore", lm.FitWarning)
    shapes = [_MIDDLE, *(_MIDDLE | {name: size} for name, sizes in _RANGES.items() for size in sizes)]
    peak = matmul_rate()
    report([measure(kind, peak, **shape) for kind in options.models for shape in shapes], options.json)


if __name__ == "__main__":
    main()
