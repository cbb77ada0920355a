"""When EM stops, and what it says of that."""

import numpy as np
import pytest

import latentmix as lm
from tests import helpers
from tests.helpers import KEY, clusters, mixture, quiet_fit, random_params, warned_fit

X = clusters(gap=1.0)[0]
MODEL, START = mixture("spherical"), random_params("spherical")


@pytest.fixture(scope="module")
def optimum():
    params = START
    for _ in range(3000):
        params = helpers.em_step("spherical", params, X)
    return params


@pytest.mark.parametrize("tol", [1e-5, 1e-7, 1e-9])
def test_tol_bounds_the_gain_that_is_left_even_below_float32_noise(optimum, tol):
    fit = lm.fit(KEY, MODEL, X, method=lm.EM(), init=START, tol=tol, max_iter=3000)
    reached = fit.params._replace(
        weights=np.float64(fit.params.weights) / np.float64(fit.params.weights).sum()
    )
    left = (helpers.log_prob("spherical", optimum, X) - helpers.log_prob("spherical", reached, X)).mean()
    assert fit.converged
    assert tol / 3 < left < 2 * tol


def test_stopping_on_the_parameters():
    fit = lm.fit(KEY, MODEL, X, method=lm.EM(), init=START, stop_on="parameters", tol=1e-3)

    def move(steps):
        params = quiet_fit(MODEL, X, method=lm.EM(), init=START, max_iter=steps, tol=0).params
        after = helpers.em_step("spherical", params, X)
        deviations = np.sqrt(np.asarray(params.components.covariances))
        return max(
            np.abs(
                (after.components.means - np.asarray(params.components.means)) / deviations[:, None]
            ).max(),
            np.abs(np.sqrt(after.components.covariances) / deviations - 1).max(),
            np.abs(after.weights / np.asarray(params.weights) - 1).max(),
        )

    assert move(int(fit.n_iter)) < 1e-3 < move(int(fit.n_iter) - 3)


def test_running_out_of_steps_warns():
    fit, text = warned_fit(MODEL, X, init=START, max_iter=2)
    assert not fit.converged
    assert fit.n_iter == 2
    assert "did not converge in 2 steps" in text


def test_zero_tol_runs_every_step_and_warns_only_if_unsettled(optimum):
    fit = lm.fit(KEY, MODEL, X, init=optimum, max_iter=300, tol=0)
    assert fit.n_iter == 300
    assert not fit.converged
    assert "did not converge" in warned_fit(MODEL, X, init=START, max_iter=2, tol=0)[1]


def test_the_trace_is_the_objective_after_each_step():
    fit, params = lm.fit(KEY, MODEL, X, method=lm.EM(), init=START), START
    for step in range(3):
        params = helpers.em_step("spherical", params, X)
        assert float(fit.trace[step]) == pytest.approx(
            helpers.log_prob("spherical", params, X).sum(), rel=1e-6
        )
    assert fit.trace.shape == (1000,)
    np.testing.assert_allclose(fit.trace[fit.n_iter - 1 :], fit.objective, rtol=1e-6)


def test_an_overflow_is_never_convergence():
    start = START._replace(components=lm.GaussianParams(np.full((3, 3), 1e18), np.full(3, 1e-10)))
    fit, text = warned_fit(MODEL, X, init=start)
    assert not fit.converged
    assert fit.diagnostics.non_finite
    assert "non-finite" in text


def test_a_start_far_from_the_data_recovers_or_is_flagged():
    means = START.components.means + np.array([[0], [0], [1e3]])
    fit, text = warned_fit(MODEL, X, init=START._replace(components=START.components._replace(means=means)))
    helpers.assert_sound(fit)
    assert fit.diagnostics.empty.tolist() == [False, False, True]
    assert "empty, with no rows: component 2" in text


def test_identical_components_are_flagged():
    start = START._replace(components=lm.GaussianParams(np.zeros((3, 3)), np.ones(3)))
    fit, text = warned_fit(MODEL, X, init=start)
    assert fit.diagnostics.duplicate.all()
    assert "identical" in text
