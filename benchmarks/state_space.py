"""Time and memory of a linear state-space model on one long sequence, beside statsmodels and dynamax.

The state has 4 entries and there are 2 columns. Each case runs in a new process, whose peak memory includes
Python and the compiler. dynamax's smoother is timed if it is installed.
"""

import importlib.util
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import latentmix as lm
from benchmarks.common import em_steps, fastest, parser, peak_bytes, per_step, report
from benchmarks.sequences import Case, data, rotating_system, statsmodels_time

_REPEATS = 3
# Steps, and the share of them that are missing.
CASES = [(20_000, 0.0), (20_000, 0.05), (100_000, 0.0), (1_000_000, 0.0), (1_000_000, 0.05)]


def dynamax_time(case: Case, x: np.ndarray) -> float:
    """Of its sequential smoother, which takes no missing steps. Its parallel one can hang on two cores."""
    if importlib.util.find_spec("dynamax") is None or np.isnan(x).any():
        return float("nan")
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_smoother

    names = "initial_mean", "initial_covariance", "dynamics_weights", "dynamics_covariance"
    values = zip((*names, "emission_weights", "emission_covariance"), rotating_system(case), strict=False)
    given = {name: jax.numpy.asarray(value, "float32") for name, value in values}
    params, _ = LinearGaussianSSM(case.k, case.columns).initialize(jax.random.key(0), **given)
    smoother, steps = jax.jit(lgssm_smoother), jax.device_put(x)
    return fastest(lambda: smoother(params, steps), _REPEATS)[0]


def measure(steps: int, missing: float) -> dict[str, Any]:
    warnings.simplefilter("ignore", lm.FitWarning)
    model, x = data(case := Case("ssm", 1, steps, 2, 4, 1))
    x = np.where(np.random.default_rng(0).random((steps, 1)) < missing, np.nan, x)
    step, of_fit = per_step(em_steps(model, x, restarts=1), 1.0, 2), peak_bytes()
    params = jax.tree.map(np.float32, rotating_system(case))
    smoothing, of_posterior = fastest(lambda: model.posterior(params, x), _REPEATS + 1)[0], peak_bytes()
    peer = statsmodels_time(case, x, _REPEATS)
    return {
        "steps": steps,
        "missing": missing,
        "em_step_ms": 1e3 * step,
        "posterior_ms": 1e3 * smoothing,
        "statsmodels_ms": 1e3 * peer,
        "step_times_faster": peer / step,
        "dynamax_ms": 1e3 * dynamax_time(case, x),
        "fit_peak_gb": of_fit / 1e9,
        "posterior_peak_gb": of_posterior / 1e9,
    }


def main() -> None:
    arguments = parser(__doc__, "state_space")
    arguments.add_argument("--most-steps", type=int, default=1_000_000)
    options, context = arguments.parse_args(), multiprocessing.get_context("spawn")
    cases = [case for case in CASES if case[0] <= options.most_steps]
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        report([pool.submit(measure, *case).result() for case in cases], options.json)


if __name__ == "__main__":
    main()
