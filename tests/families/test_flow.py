"""Normalising flows."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import make_moons
from sklearn.mixture import GaussianMixture

import latentmix as lm
from tests.helpers import KEY, assert_close, quiet_fit

FLOW = lm.Flow()


def random_flows(d, strength=0.3):
    rng = np.random.default_rng(d)
    roots = rng.normal(size=(2, d, d))
    hidden, output = rng.normal(size=(2, 4, 8, d // 2 + 1)), rng.normal(size=(2, 4, 9, d - d // 2, 9))
    return lm.FlowParams(rng.normal(size=(2, d)), roots @ roots.mT + np.eye(d), hidden, strength * output / 3)


def mixed(flows):
    return lm.Mixture(FLOW, 2), lm.MixtureParams([0.3, 0.7], flows)


@pytest.mark.parametrize("d", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_it_inverts_and_its_log_determinant_matches_autodiff(d):
    flows, x = random_flows(d), np.float32(np.random.default_rng(0).standard_t(2, (50, d)) * 2)
    z, log_determinants = FLOW.forward(flows, x)
    assert_close(FLOW.inverse(flows, z), np.repeat(x[:, None], 2, 1), 1e-4, 1e-4)
    jacobians = jax.jit(jax.vmap(jax.jacfwd(lambda row: FLOW.forward(flows, row[None])[0][0])))(x)
    assert_close(log_determinants, np.linalg.slogdet(np.float64(jacobians))[1], 1e-4, 1e-4)
    assert (np.abs(jacobians[:, 0]).max(0) > 0).all()


def test_the_density_integrates_to_one_and_is_what_is_sampled():
    model, params = mixed(random_flows(2))
    axis = np.arange(-25, 25, 0.1) + 0.05
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=2).reshape(-1, 2)
    masses = np.exp(np.float64(model.log_prob(params, grid))).reshape(50, 10, 50, 10).sum((1, 3)) * 0.01
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    rows = np.float64(model.sample(KEY, params, 100_000)[0])
    assert_close(np.histogram2d(*rows.T, [np.arange(-25, 26)] * 2)[0] / len(rows), masses, atol=0.003)


def test_without_output_weights_it_is_a_gaussian():
    flows, x = random_flows(2, strength=0), np.random.default_rng(0).normal(size=(20, 2))
    densities = [multivariate_normal(*own).pdf(x) for own in zip(*flows[:2], strict=True)]
    assert_close(mixed(flows)[0].log_prob(mixed(flows)[1], x), np.log(np.dot([0.3, 0.7], densities)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lm.HMM, lm.Mixture])
def test_two_flows_beat_two_gaussians_on_curved_clusters(kind):
    x = make_moons(1500, noise=0.08, random_state=1)[0] * [1e3, 1e-3] + [1e4, 0]
    fit = quiet_fit(kind(FLOW, 2), x[:500], restarts=1, max_iter=30)
    assert np.diff(fit.trace).min() > -1e-2
    gaussians = GaussianMixture(2, n_init=5, reg_covar=0, random_state=0).fit(x[:500])
    assert fit.log_prob(x[500:]).sum() / 1000 > gaussians.score(x[500:]) + 0.4


@pytest.mark.slow
def test_a_few_normal_rows_stay_normal_beside_an_outlier():
    x = np.random.default_rng(1).normal(size=(1060, 4))
    expected = multivariate_normal(x[1:60].mean(0), np.cov(x[1:60].T)).logpdf(x[60:]).mean()
    for first in 0, -9999:
        x[0, 2] = first
        fit = lm.fit(KEY, lm.Mixture(FLOW, 1), x[:60], restarts=1)
        assert fit.log_prob(x[60:]).mean() > expected - 0.25


def test_missing_cells_are_refused_by_name():
    with pytest.raises(ValueError, match="row 1, column 0; Flow cannot sum over a missing cell"):
        lm.fit(KEY, lm.Mixture(FLOW, 1), [[0, 1], [np.nan, 2]])
