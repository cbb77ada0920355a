"""Unions, noise, and mixtures as families, against SciPy and enumeration."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import latentmix as lm
from tests.cases import NESTED
from tests.helpers import KEY, assert_close, quiet_fit, warned_fit

CASE = NESTED["mixture"]
GMM_HMM = lm.HMM(CASE.family, 2)
CHAIN = lm.HMMParams(np.array([0.25, 0.75]), np.array([[0.75, 0.25], [0.5, 0.5]]), CASE.components)
NOISY = lm.Mixture(lm.Union([(None, lm.Gaussian("diag")), (1, lm.Uniform())]), 3)


def test_a_gmm_hmm_agrees_with_enumeration():
    """Over every path of states and inner components, for the likelihood and for one step's parameters."""
    x = np.random.default_rng(0).normal(size=(5, 4))
    means, variances = (np.random.default_rng(1).uniform(0.5, 2, (2, 2, 4)) for _ in range(2))
    inner = CASE.components._replace(components=lm.GaussianParams(means - 1, variances))
    params = CHAIN._replace(emissions=inner)
    evidence = stats.norm.logpdf(x[:, None, None], means - 1, variances**0.5).sum(3) + np.log(inner.weights)
    paths = np.array(list(itertools.product(range(4), repeat=len(x))))
    states = paths // 2
    scores = np.log(params.initial[states[:, 0]]) + np.log(
        params.transitions[states[:, :-1], states[:, 1:]]
    ).sum(1)
    scores += evidence.reshape(-1, 4)[np.arange(len(x)), paths].sum(1)
    resp = np.einsum("p,pnc->nc", np.exp(scores - logsumexp(scores)), np.eye(4)[paths]).reshape(-1, 2, 2)

    log_likelihood, statistics = lm.e_step(GMM_HMM, params, x)
    assert_close(log_likelihood, logsumexp(scores))
    assert_close(GMM_HMM.posterior(params, x), resp.sum(2))
    stepped, counts = lm.m_step(GMM_HMM, statistics).emissions, resp.sum(0)
    assert_close(stepped.weights, counts / counts.sum(1, keepdims=True))
    assert_close(stepped.components.means, np.einsum("nkm,nd->kmd", resp, x) / counts[..., None], 1e-4, 1e-4)


@pytest.mark.slow
@given(seed=st.integers(0, 1000))
def test_the_trace_of_a_gmm_hmm_never_falls_over_several_sequences(seed):
    x = GMM_HMM.sample(jax.random.key(seed), CHAIN, 640)[0]
    options = {"lengths": [300, 1, 139, 200], "restarts": 2, "max_iter": 30, "tol": 0}
    fit = quiet_fit(GMM_HMM, x, jax.random.key(seed), **options)
    assert np.diff(fit.trace).min() > -2e-6 * abs(fit.objective)
    assert fit.n_parameters == 1 + 2 + 2 * (1 + 16)


@pytest.mark.slow
def test_labelled_classes_of_several_components_are_each_a_mixture_of_their_own():
    x, labels, _ = CASE.draw()
    fit = lm.fit(KEY, CASE.model, x, labels=labels)
    each = sum(lm.fit(KEY, CASE.family, x, weights=labels == j).log_likelihood for j in range(2))
    counts = np.bincount(labels)
    assert_close(fit.objective, float(each) + counts @ np.log(counts / len(x)))


def test_a_union_s_density_is_that_of_its_parts():
    model = lm.Mixture(lm.Union([(2, lm.GammaFamily()), (1, lm.LogNormal()), (1, lm.Uniform(volume=50))]), 4)
    parts = (
        lm.GammaFamilyParams([[1.0], [5]], [[2.0], [9]]),
        lm.LogNormalParams([[2.0]], [[[0.25]]]),
        lm.UniformParams([[25.0]], [[50.0]]),
    )
    x, weights = np.linspace(0.5, 60, 16), np.array([0.125, 0.25, 0.5, 0.125])
    each = (
        stats.gamma.pdf(x, 2, 0, 1 / 2),
        stats.gamma.pdf(x, 9, 0, 5 / 9),
        stats.lognorm.pdf(x, 0.5, 0, np.exp(2)),
    )
    assert_close(
        model.log_prob(lm.MixtureParams(weights, parts), x), np.log(weights @ [*each, 0 * x + 1 / 50])
    )


@pytest.mark.slow
def test_noise_has_the_volume_of_the_smaller_box_and_keeps_its_place():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(400, 2)) / 2 + 10 * (np.arange(400)[:, None] % 2 - 0.5)
    x = np.r_[signal, rng.uniform(-1, 1, (240, 2)) @ [[12, 12], [-4, 4]]]
    fit = lm.fit(KEY, NOISY, x)
    scores = x @ np.linalg.eigh(np.cov(x.T))[1]
    assert_close(np.prod(fit.params.components[1].widths), np.ptp(scores, axis=0).prod(), 1e-4)
    assert_close(fit.params.weights[2], 240 / 640, 0, 0.03)
    assert fit.n_parameters == 2 + 8 + 1
    holed = quiet_fit(NOISY, np.where(np.arange(640)[:, None] + [0, 1], x, np.nan), restarts=1, max_iter=0)
    assert_close(np.prod(holed.params.components[1].widths), np.ptp(scores, axis=0).prod(), 0.02)
    reference = lm.fit(KEY, lm.KMeans(3), x, init=lm.KMeansParams([[0, 0], [5, 5], [-5, -5]]))
    assert lm.align(fit, reference, x).params.weights[2] == fit.params.weights[2]


@pytest.mark.parametrize(
    ("parts", "k", "message"),
    [
        ([(1, lm.Gaussian()), (1, lm.Uniform())], 3, "has 2 components, but k is 3"),
        ([(None, lm.Gaussian()), (1, lm.Uniform())], 1, "at least 2 components"),
        ([(None, lm.Gaussian()), (None, lm.Uniform())], 3, "only one part"),
        ([(1, lm.Gaussian()), (1, lm.Poisson())], 2, "cannot be weighed"),
    ],
)
def test_a_union_that_does_not_add_up_is_refused(parts, k, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, lm.Mixture(lm.Union(parts), k), np.arange(8))


@pytest.mark.slow
def test_an_inner_family_s_warnings_are_passed_on():
    x = np.random.default_rng(0).poisson(np.resize([3, 40], 640))
    assert (
        "Poisson limit" in warned_fit(lm.Mixture(lm.Mixture(lm.NegativeBinomial(), 2), 1), x, restarts=1)[1]
    )
