"""Time per iteration of models of sequences, beside hmmlearn, dynamax and statsmodels.

Our figures and hmmlearn's are differences of two runs, as in `benchmarks.iteration`. hmmlearn runs restarts
one after another, so its time for one is multiplied by their number. dynamax's is that of its compiled
E-step and M-step, if it is installed. statsmodels' is that of one pass of its Kalman smoother, the E-step.
"""

import importlib.util
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
from hmmlearn.hmm import GMMHMM, GaussianHMM
from statsmodels.tsa.statespace.kalman_smoother import (
    SMOOTHER_STATE,
    SMOOTHER_STATE_AUTOCOV,
    SMOOTHER_STATE_COV,
    KalmanSmoother,
)

import latentmix as lm
from benchmarks.common import CompileClock, em_steps, fastest, per_step, time_steps


class Case(NamedTuple):
    model: str
    sequences: int
    steps: int
    columns: int
    k: int
    restarts: int

    @property
    def lengths(self) -> np.ndarray:
        return np.full(self.sequences, self.steps)


# The components of each state of a GMM-HMM.
_INNER = 3
CASES = [
    Case("hmm", 1, 200_000, 4, 8, 1),
    Case("hmm", 256, 1000, 4, 8, 1),
    Case("hmm", 64, 1000, 8, 64, 1),
    Case("hmm", 1, 200_000, 4, 8, 16),
    Case("hmm", 256, 1000, 4, 8, 16),
    Case("gmm-hmm", 1, 50_000, 4, 4, 1),
    Case("gmm-hmm", 256, 200, 13, 8, 1),
    Case("ssm", 256, 200, 2, 4, 1),
    Case("ssm", 16, 1000, 64, 8, 1),
]


def sticky_blobs(case: Case) -> np.ndarray:
    """Unit-variance states with means from N(0, 1.5^2), which are drawn afresh at one step in ten."""
    rng, rows = np.random.default_rng(0), case.sequences * case.steps
    states = rng.integers(case.k, size=rows + 1)[np.cumsum(rng.random(rows) < 0.1)]
    means = 1.5 * rng.standard_normal((case.k, case.columns), dtype=np.float32)
    return means[states] + rng.standard_normal((rows, case.columns), dtype=np.float32)


def rotating_system(case: Case) -> lm.LinearGaussianSSMParams:
    rng, identity = np.random.default_rng(0), np.eye(case.k)
    transition = 0.95 * np.linalg.qr(rng.normal(size=identity.shape))[0]
    emission = rng.normal(size=(case.columns, case.k))
    return lm.LinearGaussianSSMParams(
        0 * identity[0], identity, transition, 0.1 * identity, emission, np.eye(case.columns)
    )


def data(case: Case) -> tuple[Any, np.ndarray]:
    if case.model == "hmm":
        return lm.HMM(lm.Gaussian("diag"), case.k), sticky_blobs(case)
    if case.model == "gmm-hmm":
        return lm.HMM(lm.Mixture(lm.Gaussian("diag"), _INNER), case.k), sticky_blobs(case)
    model = lm.LinearGaussianSSM(case.k)
    return model, np.asarray(
        model.sample(jax.random.key(1), rotating_system(case), case.sequences * case.steps)[0]
    )


def hmmlearn_time(case: Case, x: np.ndarray, seconds: float, repeats: int) -> float:
    def run(steps: int) -> tuple[int, Any]:
        options = {"n_iter": steps, "tol": -np.inf, "implementation": "scaling", "random_state": 0}
        if case.model == "gmm-hmm":
            peer = GMMHMM(case.k, _INNER, **options)
        else:
            peer = GaussianHMM(case.k, init_params="stc", **options)
            peer.means_ = x[:: len(x) // case.k][: case.k]
        return peer.fit(x, case.lengths).monitor_.iter, peer

    return per_step(run, seconds, repeats)


def dynamax_time(case: Case, x: np.ndarray, repeats: int) -> float:
    if importlib.util.find_spec("dynamax") is None:
        return float("nan")
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    peer = DiagonalGaussianHMM(case.k, case.columns)
    params, properties = peer.initialize(jax.random.key(0), emission_means=x[:: len(x) // case.k][: case.k])
    stack = jax.device_put(x.reshape(case.sequences, case.steps, -1))

    @jax.jit
    def step(params: Any, stack: jax.Array) -> Any:
        statistics, _ = jax.vmap(lambda sequence: peer.e_step(params, sequence))(stack)
        return peer.m_step(params, properties, statistics, peer.initialize_m_step_state(params, properties))

    return fastest(lambda: step(params, stack), repeats + 1)[0]


def statsmodels_time(case: Case, x: np.ndarray, repeats: int) -> float:
    mean, covariance, transition, noise, emission, errors = rotating_system(case)[:6]
    peers = []
    for sequence in np.split(np.float64(x), case.sequences):
        peer = KalmanSmoother(
            case.columns, case.k, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV | SMOOTHER_STATE_AUTOCOV
        )
        peer.bind(sequence)
        peer["design"], peer["obs_cov"], peer["selection"] = emission, errors, np.eye(case.k)
        peer["transition"], peer["state_cov"] = transition, noise
        peer.initialize_known(mean, covariance)
        peers.append(peer)
    return fastest(lambda: [peer.smooth().llf for peer in peers], repeats)[0]


def measure(case: Case, seconds: float, repeats: int) -> dict[str, Any]:
    model, x = data(case)
    ours = em_steps(model, x, lengths=case.lengths, restarts=case.restarts)
    clock = CompileClock()
    our_time, compile_time, is_hmm = per_step(ours, seconds, repeats), clock.seconds, case.model != "ssm"
    peer_time = hmmlearn_time(case, x, seconds, repeats) if is_hmm else statsmodels_time(case, x, repeats)
    return {
        **case._asdict(),
        "ms": 1e3 * our_time,
        "peer": "hmmlearn" if is_hmm else "statsmodels",
        "peer_ms": 1e3 * case.restarts * peer_time,
        "times_faster": case.restarts * peer_time / our_time,
        "dynamax_ms": 1e3 * dynamax_time(case, x, repeats)
        if (case.model, case.restarts) == ("hmm", 1)
        else float("nan"),
        "compile_s": compile_time,
    }


if __name__ == "__main__":
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    time_steps(__doc__, "sequences", CASES, measure)
