"""Acceleration must reach the optimum of plain EM, sooner, and never fall or leave a constraint."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmix as lm
from latentmix.methods.secants import Secants
from tests import datasets
from tests.cases import CASES
from tests.helpers import (
    KEY,
    assert_close,
    clusters,
    log_prob,
    mixture,
    quiet_fit,
    random_params,
    slow_except,
)

METHODS = lm.AcceleratedEM(), lm.EM()


def test_the_leap_is_the_bfgs_direction():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    curvature, step = axes * np.geomspace(0.01, 1, 6) @ axes.T, rng.normal(size=6)
    secants, inverse = Secants.none(np.zeros(6, np.float32)), np.eye(6)
    for move in rng.normal(size=(3, 6)):
        drop = curvature @ move
        secants = secants.including(np.float32(move), np.float32(drop), 6)
        projection = np.eye(6) - np.outer(move, drop) / (move @ drop)
        inverse = projection @ inverse @ projection.T + np.outer(move, move) / (move @ drop)
    assert_close(secants.leap(np.float32(step), 6), inverse @ step, 1e-4, 1e-4)


@given(seed=st.integers(0, 999), steps=st.integers(2, 60))
def test_the_trace_never_falls_and_ends_at_the_parameters(seed, steps):
    x = clusters(seed, gap=1)[0]
    fit = quiet_fit(mixture(), x, init=random_params("full", seed), method=METHODS[0], max_iter=steps, tol=0)
    assert fit.n_iter == steps
    assert np.diff(fit.trace).min() > -2e-3
    assert float(fit.trace[-1]) == pytest.approx(log_prob("full", fit.params, x).sum(), abs=5e-3)


@pytest.mark.slow
def test_a_flat_likelihood_takes_a_fifth_of_the_passes():
    for seed in range(5):
        fast, plain = (
            lm.fit(
                jax.random.key(seed),
                lm.Mixture(lm.Poisson(), 2),
                datasets.deaths(),
                method=m,
                restarts=1,
                max_iter=5000,
            )
            for m in METHODS
        )
        assert 5 * fast.n_iter < plain.n_iter
        assert float(fast.log_likelihood) == pytest.approx(-1989.94586, abs=0.002)


@pytest.mark.parametrize("name", slow_except([], CASES))
def test_where_it_stops_plain_em_gains_nothing(name):
    """A spare component makes the climb slow."""
    x, _, extra = CASES[name].draw()
    model = lm.Mixture(CASES[name].family, 3) if name != "t diag" else CASES[name].model
    # This one's first start ends on a plane through three rows, where the objective is rounding noise.
    fast = quiet_fit(model, x, restarts=2 if name == "t regression" else 1, **extra)
    further = quiet_fit(model, x, init=fast.params, method=lm.EM(), max_iter=300, tol=0, **extra)
    assert fast.converged
    assert np.diff(fast.trace).min() > -5e-3
    assert further.objective - fast.objective < 0.01


@pytest.mark.slow
@given(steps=st.integers(1, 40))
def test_constraints_hold_after_any_number_of_steps(steps):
    model, x = lm.Mixture(lm.Gaussian("EVI"), 3, min_weight=0.3), clusters(gap=1)[0] ** 2
    weights, (_, variances) = quiet_fit(model, x, restarts=1, max_iter=steps, tol=0).params
    assert weights.min() >= 0.3 - 1e-6
    assert_close(weights.sum(), 1)
    assert_close(variances.prod(1), variances[0].prod(), rtol=1e-4)


def test_kmeans_is_refused():
    with pytest.raises(ValueError, match=r"use lm\.EM"):
        lm.fit(KEY, lm.KMeans(3), clusters()[0], method=lm.AcceleratedEM())
