"""Problems on which a fit must not depend on where the rows are."""

from functools import cache

import jax
import numpy as np
import pytest

import latentmix as lm
from latentmix.data.distributed import packing, sources
from tests.cases import CASES
from tests.helpers import assert_close, clusters, mixture, quiet_fit

X, LABELS = clusters(gap=3.0, rows=1003)
LENGTHS = np.array([200, 3, 150, 1, 249, 100, 300])
STEPS = {"max_iter": 4, "tol": 0}
PROBLEMS = [
    "mixture",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in (
            "k-means",
            "variational",
            "hmm",
            "cut hmm",
            "state space",
            "product",
            "regression",
            "optax",
        )
    ),
]


@cache
def problem(name):
    """A model, its rows, and the arguments of a short fit from a given start."""
    rng = np.random.default_rng(1)
    weights, holed = rng.integers(0, 3, len(X)), np.where(rng.random(X.shape) < 0.2, np.nan, X)
    parted = {"init_labels": LABELS, **STEPS}
    chained = {"lengths": LENGTHS, "weights": [1, 2, 0, 1, 0.5, 1, 1]}
    if name in CASES:
        x, labels, extra = CASES[name].draw(len(X), missing=0.1)
        known = np.where(rng.random(len(x)) < 0.1, labels, -1)
        return CASES[name].model, x, {"init": CASES[name].params, "labels": known, **extra, **STEPS}
    system = lm.LinearGaussianSSMParams([0], [[1]], [[0.5]], [[1]], [[1], [0], [-1]], np.eye(3), np.zeros(3))
    return {
        "mixture": (mixture(), X, parted),
        "k-means": (lm.KMeans(3), X, {"weights": weights, **parted}),
        "variational": (lm.Variational(mixture("diag")), holed, {"weights": weights, **parted}),
        "hmm": (lm.HMM(lm.Gaussian("diag"), 3, parallel=False), holed, chained | parted),
        "cut hmm": (lm.HMM(lm.Gaussian("diag"), 3, parallel=True), X, chained | parted),
        "state space": (lm.LinearGaussianSSM(1), X, {"init": system, **chained, **STEPS}),
        "optax": (mixture("diag"), X, {"method": lm.GeneralizedEM(steps=2), **parted}),
    }[name]


@cache
def in_memory(name):
    model, x, options = problem(name)
    return quiet_fit(model, x, **options)


def assert_same_fit(fit, expected, rtol=2e-4):
    assert_close(fit.params, expected.params, rtol=rtol, atol=rtol)
    assert_close((fit.objective, fit.trace), (expected.objective, expected.trace), rtol=rtol / 20)
    assert_close(fit.diagnostics.effective_counts, expected.diagnostics.effective_counts, rtol=rtol)


def in_small_parts(monkeypatch, rows=256):
    for module in sources, packing:
        monkeypatch.setattr(module, "streamed_rows", lambda _: rows)


def on_disk(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


def four_devices():
    return jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
