"""Densities, steps and samples against scikit-learn and float64 formulas."""

import warnings

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import latentmix as lm
from tests import helpers
from tests.helpers import COVARIANCES, KEY, assert_close, clusters, mixture, quiet_fit, random_params

pytestmark = pytest.mark.parametrize("covariance", COVARIANCES)
X = clusters(gap=2.0)[0]
seeds = st.integers(0, 10_000)


def test_density_matches_scipy(covariance):
    params, model = random_params(covariance), mixture(covariance)
    pairs = zip(params.components.means, helpers.dense_covariances(covariance, params), strict=True)
    joint = params.weights * np.transpose([scipy.stats.multivariate_normal(*pair).pdf(X) for pair in pairs])
    assert_close(helpers.log_prob(covariance, params, X), np.log(joint.sum(1)), 1e-12, 1e-12)
    assert_close(model.log_prob(params, X), np.log(joint.sum(1)))
    assert_close(model.posterior(params, X), joint / joint.sum(1, keepdims=True))
    np.testing.assert_array_equal(model.predict(params, X), joint.argmax(1))


def test_one_step_matches_scikit_learn(covariance, x64):
    params = random_params(covariance)
    means, covariances = params.components
    precisions = np.linalg.inv(covariances) if covariance in ("full", "tied") else 1 / covariances
    start = {"weights_init": params.weights, "means_init": means, "precisions_init": precisions}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        peer = GaussianMixture(3, covariance_type=covariance, max_iter=1, reg_covar=0, **start).fit(X)
    fit = quiet_fit(mixture(covariance), X, init=params, max_iter=1, tol=0)
    assert fit.objective.dtype == np.float64
    assert_close(fit.params, (peer.weights_, peer.means_, peer.covariances_), 1e-11, 1e-11)
    assert_close(
        (fit.log_likelihood, fit.aic, fit.bic), (600 * peer.score(X), peer.aic(X), peer.bic(X)), 1e-11
    )


@given(seed=seeds)
def test_the_objective_never_falls(covariance, seed):
    fit = quiet_fit(mixture(covariance), X, init=random_params(covariance, seed), max_iter=40, tol=0)
    assert fit.n_iter == 40
    assert np.diff(fit.trace).min() > -1e-6 * abs(fit.objective)


@given(seed=seeds)
def test_weights_equal_repeated_rows(covariance, seed):
    counts = np.random.default_rng(seed).multinomial(600, np.full(600, 1 / 600))
    options = {"init": random_params(covariance, seed), "max_iter": 5, "tol": 0}
    weighted = quiet_fit(mixture(covariance), X, weights=counts, **options)
    repeated = quiet_fit(mixture(covariance), X.repeat(counts, axis=0), **options)
    assert_close((weighted.params, weighted.bic), (repeated.params, repeated.bic), 1e-4, 1e-4)


@given(exponents=st.tuples(*[st.integers(-12, 12)] * 3), shift=st.floats(-100, 100))
def test_steps_follow_a_change_of_units(covariance, exponents, shift):
    scale = 10.0 ** np.array(exponents[:1] * 3 if covariance == "spherical" else exponents)
    squared = {"diag": scale**2, "spherical": scale[0] ** 2}.get(covariance, np.outer(scale, scale))
    weights, (means, covariances) = start = random_params(covariance)
    moved = lm.MixtureParams(weights, lm.GaussianParams((means + shift) * scale, covariances * squared))
    plain = quiet_fit(mixture(covariance), X, init=start, max_iter=5, tol=0)
    fit = quiet_fit(mixture(covariance), (X + shift) * scale, init=moved, max_iter=5, tol=0)
    means, covariances = jax.device_get(fit.params.components)
    assert_close((means / scale - shift, covariances / squared), plain.params.components, 1e-3, 1e-3)
    assert abs(float(fit.objective - plain.objective) / 600 + np.log(scale).sum()) < 1e-4


def test_samples_follow_the_parameters(covariance):
    params = random_params(covariance)
    x, labels = jax.device_get(mixture(covariance).sample(KEY, params, 200_000))
    assert_close(helpers.labelled_params(covariance, np.float64(x), labels), params, 0.03, 0.03)
    # Random order: neighbours agree no more often than chance.
    assert abs((labels[1:] == labels[:-1]).mean() - (params.weights**2).sum()) < 0.01


def test_log_prob_has_the_right_gradient(covariance, x64):
    params, direction = random_params(covariance), random_params(covariance, seed=1)
    gradient = jax.jit(jax.grad(lambda p: mixture(covariance).log_prob(p, X).sum()))(params)
    slope = sum(np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradient, direction)), strict=True))
    ahead, behind = (jax.tree.map(lambda p, d, h=h: p + h * d, params, direction) for h in (1e-6, -1e-6))
    difference = (helpers.log_prob(covariance, ahead, X) - helpers.log_prob(covariance, behind, X)).sum()
    assert slope == pytest.approx(difference / 2e-6, rel=1e-6)
