"""Long streams of updates, against float64 formulas and fits of all the rows."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.decomposition import FactorAnalysis
from sklearn.mixture import GaussianMixture

import latentmix as lm
from tests.helpers import assert_close, best_params, log_joint, mixture, quiet_fit, slow_except
from tests.storage.cases import assert_identical

pytestmark = pytest.mark.thorough

TWO = mixture("diag", 2)


@jax.jit
def updated(fit, batches, forget=0.0):
    return jax.lax.scan(lambda fit, x: (fit.update(x, forget=forget), None), fit, batches)[0]


def batched(x, size):
    return np.float32(x).reshape(-1, size, x.shape[1])


@pytest.mark.parametrize("forget", [2e-8, 0.0])
def test_single_rows_still_count_past_the_digits_of_float32(forget):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    first, later = np.float32(rng.normal(40 * labels)[:, None]), np.float32(rng.normal(41, 3, (40_000, 1)))
    fit = quiet_fit(TWO, first, weights=np.full(200, 2e5), init_labels=labels)
    fit = updated(fit, batched(later, 1), forget)
    weights = np.r_[
        np.full(200, 2e5 * (1 - forget) ** len(later)), (1 - forget) ** np.arange(len(later))[::-1]
    ]
    resp = np.eye(2)[np.r_[labels, np.ones(len(later), int)]] * weights[:, None]
    assert_close(fit.params, best_params("diag", np.r_[first, later].astype(float), resp), 1e-5, 1e-6)
    assert_close(fit.diagnostics.effective_counts, resp.sum(0), 1e-6)


@pytest.mark.parametrize("size", slow_except([200], [20_000, 200]))
def test_updates_leave_a_heywood_case(size):
    rng, loadings = np.random.default_rng(0), np.array([0.7, 0.7, 0.6, 0.5, 0.4])
    x = rng.normal(size=(60_050, 1)) * loadings + rng.normal(size=(60_050, 5)) * np.sqrt(1 - loadings**2)
    x[:50, 0] = x[:50, 1:].sum(1) / 2.8
    fit = quiet_fit(lm.FactorAnalysis(1), x[:50], restarts=1)
    assert fit.params.noise[0] < 0.01
    refitted = FactorAnalysis(1, tol=1e-8).fit(x)
    assert_close(updated(fit, batched(x[50:], size)).params.noise, refitted.noise_variance_, atol=0.03)


def test_updates_leave_the_first_fit_of_clusters_that_overlap(tmp_path):
    rng = np.random.default_rng(1)
    x = (rng.normal(size=100_040) + 2.5 * (rng.random(100_040) < 0.3))[:, None]
    fit = quiet_fit(TWO, x[:40], init_labels=x[:40, 0] > 0.5, max_iter=0)
    refitted = GaussianMixture(2, covariance_type="diag", means_init=[[0], [2]], tol=1e-7, max_iter=999).fit(
        x
    )
    assert abs(fit.params.weights[0] - refitted.weights_[0]) > 0.15
    halfway = updated(fit, batched(x[40:50_040], 200))
    lm.save(tmp_path / "fit.npz", halfway)
    fit, loaded = (updated(own, batched(x[50_040:], 200)) for own in (halfway, lm.load(tmp_path / "fit.npz")))
    assert_identical(loaded, fit)
    assert_close(fit.params.weights, refitted.weights_, atol=0.05)
    assert float(fit.log_prob(x).mean()) > refitted.score(x) - 1e-3


@pytest.mark.parametrize("kind", slow_except([lm.Mixture], [lm.HMM, lm.Mixture]))
def test_updates_widen_a_component_that_collapsed_on_the_first_few_rows(kind):
    rng = np.random.default_rng(9)
    labels = np.r_[np.repeat([0, 1, 2], [5, 3, 5]), rng.integers(0, 3, 20_000)]
    x = rng.normal(5 * np.eye(3)[labels])
    fit = quiet_fit(kind(lm.Gaussian(), 3), x[:13], init_labels=labels[:13])
    assert fit.diagnostics.collapsed[1]
    fit = updated(fit, batched(x[13:], 500))
    assert_close(fit.diagnostics.effective_counts, np.bincount(labels), rtol=0.05)


def test_a_stream_that_is_sorted_by_cluster_gets_the_textbook_steps():
    """A short memory would split the cluster of the moment between both components."""
    labels = np.r_[np.arange(200) % 2, np.repeat([0, 1], 25_000)]
    x = np.random.default_rng(0).normal(4.0 * labels)[:, None]
    fit = quiet_fit(TWO, x[:200], init_labels=labels[:200])
    params, resp = fit.params, np.zeros((0, 2))
    for end in range(200, len(x) + 1, 200):
        resp = np.r_[resp, softmax(log_joint("diag", params, x[end - 200 : end]), axis=1)]
        params = params if end == 200 else best_params("diag", x[:end], resp)
    assert_close(updated(fit, batched(x[200:], 200)).params, params, 1e-3, 1e-3)
