"""Data, timing and reporting that the benchmarks share."""

import argparse
import json
import os
import platform
import resource
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

import latentmix as lm

RESULTS = Path(__file__).parent / "results"
_FEW_STEPS = 2
_MOST_STEPS = 200
_PACKAGES = "latentmix", "jax", "jaxlib", "numpy", "scikit-learn", "stepmix", "hmmlearn", "statsmodels"


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--json", type=Path, default=RESULTS / f"{name}.json")
    return arguments


def time_steps(description: str | None, name: str, cases: Sequence[Any], measure: Callable[..., Any]) -> None:
    """The command line of a benchmark of steps. A case is a named tuple of a model's name and some sizes."""
    arguments, kind = parser(description, name), type(cases[0])
    fields = tuple(map(str.upper, kind._fields))
    arguments.add_argument("--case", nargs=len(fields), action="append", metavar=fields)
    arguments.add_argument("--seconds", type=float, default=1.0, help="length of the timed stretch")
    arguments.add_argument("--repeats", type=int, default=3)
    options = arguments.parse_args()
    cases = [kind(model, *map(int, sizes)) for model, *sizes in options.case or cases]
    # No library is allowed to converge.
    warnings.simplefilter("ignore")
    report([measure(case, options.seconds, options.repeats) for case in cases], options.json)


def em_steps(model: Any, x: Any, **options: Any) -> Callable[[int], tuple[int, lm.Fit]]:
    """For `per_step`."""
    fit = partial(lm.fit, jax.random.key(0), model, x, method=lm.EM(), tol=0, **options)
    return lambda steps: (steps, fit(max_iter=steps))


def blobs(rows: int, columns: int, k: int, separation: float = 1.5) -> np.ndarray:
    """Unit-variance float32 blobs, with means drawn from N(0, separation^2)."""
    rng = np.random.default_rng(0)
    means = separation * rng.standard_normal((k, columns), dtype=np.float32)
    x = rng.standard_normal((rows, columns), dtype=np.float32)
    # In pieces, so that making the data does not set the peak of memory.
    for piece in np.array_split(x, 64):
        piece += means[rng.integers(k, size=len(piece))]
    return x


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def peak_bytes() -> int:
    """The most memory that this process has had resident. macOS counts it in bytes, and Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def fastest(run: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    return min((timed(run) for _ in range(repeats)), key=lambda outcome: outcome[0])


def per_step(run: Callable[[int], tuple[int, Any]], seconds: float, repeats: int) -> float:
    """Seconds per step: the median over pairs of a short run and one that lasts about `seconds` longer.

    A pair runs back to back, because a shared machine can change its speed from one second to the next.
    """
    run(_FEW_STEPS)
    short, _ = timed(lambda: run(_FEW_STEPS))
    # The noise in a long set-up would drown a shorter stretch.
    extra, seconds = 2, max(seconds, 2 * short)
    while (
        rough := fastest(lambda n=extra: run(_FEW_STEPS + n), 1)[0] - short
    ) < seconds / 2 and extra < _MOST_STEPS:
        extra = min(_MOST_STEPS, extra * (2 if rough > seconds / 4 else 4))

    def from_pair() -> float:
        short, (few, _) = timed(lambda: run(_FEW_STEPS))
        long, (many, _) = timed(lambda: run(_FEW_STEPS + extra))
        return (long - short) / (many - few)

    return float(np.median([from_pair() for _ in range(repeats)]))


def step_seconds(model: Any, x: Any, **options: Any) -> float:
    """The median time between the states of `iterate`, which includes a call from the host."""
    states = lm.iterate(jax.random.key(0), model, x, method=lm.EM(), max_iter=9, tol=0, **options)
    return float(np.median(np.diff([time.perf_counter() for _ in states])))


def matmul_rate(size: int = 2048) -> float:
    """Operations a second in a large float32 product at full precision."""
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    return 2 * size**3 / fastest(lambda: product(matrix), 6)[0]


def product_operations(model: str, columns: int, k: int) -> int:
    """For each row and start, in the products that a step cannot do without."""
    if model == "kmeans":
        return 2 * k * columns
    if model == "state-space":
        # Those of the covariances, in a filter and a smoother that form them in full.
        return 12 * k**3
    if model == "hmm":
        return product_operations("diag", columns, k) + 6 * k**2
    features = {"full": columns * (columns + 3) // 2, "diag": 2 * columns}.get(model, columns + 1)
    return 4 * k * (features + 1)


class CompileClock:
    """The time since this was made in which JAX was lowering or compiling. Threads do so at once."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._add)

    def _add(self, event: str, start: float, end: float, **_: Any) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            self._spans.append((start, end))

    @property
    def seconds(self) -> float:
        total, reached = 0.0, 0.0
        for start, end in sorted(self._spans):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total


def report(rows: list[dict[str, Any]], path: Path, device: str | None = None) -> None:
    """Print a table, and write it as JSON with the versions and the device."""
    environment = {
        "device": device or jax.devices()[0].device_kind,
        "cpus": os.cpu_count(),
        "python": platform.python_version(),
        **{name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)},
    }
    cells = [list(rows[0])] + [
        [f"{v:.5g}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(", ".join(f"{name} {value}" for name, value in environment.items()))
    for line in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"environment": environment, "results": rows}, indent=2) + "\n", encoding="utf-8"
    )
