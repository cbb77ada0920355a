"""Time per iteration of the other families through `lm.fit`, each against a baseline in the same run.

The baseline is StepMix for binary and categorical data, and for a Gaussian with missing cells it is
our own fit of the same data complete. For a gamma or a negative binomial it is a diagonal Gaussian, on
Gaussian data of the same shape. The rest have none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from stepmix import StepMix

import latentmix as lm
from benchmarks.common import CompileClock, blobs, em_steps, per_step, time_steps


class Case(NamedTuple):
    family: str
    rows: int
    columns: int
    k: int


CASES = [
    Case("bernoulli", 60_000, 784, 10),
    Case("categorical", 100_000, 20, 8),
    Case("missing", 100_000, 16, 8),
    Case("t", 100_000, 16, 8),
    Case("VEV", 100_000, 16, 8),
    Case("low-rank", 20_000, 256, 8),
    Case("poisson", 100_000, 64, 8),
    Case("gamma", 100_000, 16, 8),
    Case("gamma", 400_000, 2, 4),
    Case("negative-binomial", 100_000, 16, 8),
    Case("negative-binomial", 400_000, 2, 4),
    Case("multinomial", 20_000, 1000, 8),
    Case("direction", 50_000, 384, 16),
]


def family_and_data(case: Case) -> tuple[Any, np.ndarray]:
    """The family, and a sample of k components that overlap."""
    rng = np.random.default_rng(0)
    name, rows, columns, k = case
    labels = rng.integers(k, size=rows)
    if name == "bernoulli":
        cells = rng.random((rows, columns), np.float32)
        return lm.Bernoulli(), cells < rng.beta(0.5, 2, (k, columns))[labels]
    if name == "categorical":
        bounds = rng.dirichlet(np.ones(5), (k, columns)).cumsum(2)[:, :, :-1]
        return lm.Categorical(), (rng.random((rows, columns, 1)) > bounds[labels]).sum(2)
    if name == "poisson":
        return lm.Poisson(), rng.poisson(rng.gamma(2, 2, (k, columns))[labels])
    if name == "gamma":
        return lm.GammaFamily(), rng.gamma(4, rng.gamma(2, 2, (k, columns))[labels])
    if name == "negative-binomial":
        means = rng.uniform(1, 20, (k, columns))[labels]
        return lm.NegativeBinomial(), rng.negative_binomial(4, 4 / (4 + means)).clip(max=99)
    if name == "multinomial":
        return lm.Multinomial(), rng.multinomial(100, rng.dirichlet(np.ones(columns), k)[labels])
    x = blobs(rows, columns, k)
    if name == "missing":
        return lm.Gaussian(), np.where(rng.random(x.shape) < 0.1, np.nan, x)
    others = {"t": lm.StudentT(), "low-rank": lm.Gaussian(lm.LowRank(4)), "direction": lm.VonMisesFisher()}
    return others.get(name) or lm.Gaussian(name), x


def measure(case: Case, seconds: float, repeats: int) -> dict[str, Any]:
    family, x = family_and_data(case)
    x = x.astype(np.float32)

    def ours(x: np.ndarray, family: Any = family) -> Callable[[int], tuple[int, lm.Fit]]:
        return em_steps(lm.Mixture(family, case.k), jax.device_put(x), restarts=1)

    def stepmix(steps: int) -> tuple[int, StepMix]:
        quiet = {"verbose": 0, "progress_bar": 0, "random_state": 0}
        estimator = StepMix(
            case.k, measurement=case.family, max_iter=steps, abs_tol=0, rel_tol=0, **quiet
        ).fit(x)
        return estimator.n_iter_, estimator

    clock = CompileClock()
    our_time, compile_time = per_step(ours(x), seconds, repeats), clock.seconds
    baseline, its_time, its_score = "none", np.nan, np.nan
    if case.family in ("bernoulli", "categorical"):
        baseline, its_time = "StepMix", per_step(stepmix, seconds, repeats)
        its_score = float(stepmix(10)[1].score(x))
    elif case.family == "missing":
        baseline, its_time = "complete", per_step(ours(blobs(*case[1:])), seconds, repeats)
    elif case.family in ("gamma", "negative-binomial"):
        baseline, its_time = (
            "diagonal",
            per_step(ours(blobs(*case[1:]), lm.Gaussian("diag")), seconds, repeats),
        )
    return {
        **case._asdict(),
        "ms": 1e3 * our_time,
        "baseline": baseline,
        "baseline_ms": 1e3 * its_time,
        "times_faster": its_time / our_time,
        "compile_s": compile_time,
        "objective_per_row_at_10": float(ours(x)(10)[1].objective) / case.rows,
        "baseline_at_10": its_score,
    }


if __name__ == "__main__":
    time_steps(__doc__, "families", CASES, measure)
