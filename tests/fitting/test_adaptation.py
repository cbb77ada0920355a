"""MAP toward an existing fit, and priors with a mean for each component."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

import latentmix as lm
from tests.helpers import (
    assert_close,
    clusters,
    inertia,
    log_joint,
    log_prob,
    mixture,
    quiet_fit,
    slow_except,
)
from tests.models.test_continuing import known, steps

X, LABELS = clusters(gap=4.0)
X = X[(LABELS > 0) | (np.arange(len(X)) % 5 == 0)]
SUBJECT = X[:7] + 0.7


@cache
def background(covariance):
    return quiet_fit(mixture(covariance), X, restarts=1, tol=1e-10)


def reynolds_step(covariance, prior, params, x, relevance):
    (means, spreads), resp = map(np.float64, prior.components), softmax(log_joint(covariance, params, x), 1)
    counts = resp.sum(0) + relevance
    new_means = (relevance * means + resp.T @ x) / counts[:, None]
    offsets, shifts = x[:, None] - new_means, means - new_means
    scatter = np.einsum("nk,nki,nkj->kij", resp, offsets, offsets)
    scatter += relevance * (
        shifts[:, :, None] * shifts[:, None]
        + (spreads[:, None] * np.eye(3) if covariance == "diag" else spreads)
    )
    shaped = {
        "full": scatter / counts[:, None, None],
        "diag": np.einsum("kdd->kd", scatter) / counts[:, None],
        "tied": scatter.sum(0) / counts.sum(),
    }
    weights = (3 * relevance * np.float64(prior.weights) + resp.sum(0)) / counts.sum()
    return lm.MixtureParams(weights, lm.GaussianParams(new_means, shaped[covariance]))


@pytest.mark.parametrize("covariance", slow_except(["full"], ["full", "diag", "tied"]))
@given(n=st.integers(1, 7), relevance=st.floats(1, 100))
def test_the_result_is_a_fixed_point_of_reynolds_formulas(covariance, n, relevance):
    fit = lm.adapt(background(covariance), SUBJECT[:n], relevance=relevance)
    expected = reynolds_step(covariance, background(covariance).params, fit.params, SUBJECT[:n], relevance)
    assert_close(fit.params, expected, atol=0.01)
    assert_close(fit.log_likelihood, log_prob(covariance, fit.params, SUBJECT[:n]).sum(), rtol=1e-4)


def test_one_step_of_the_means_alone_is_the_speakers_recipe():
    prior = background("full").params
    fit = lm.adapt(background("full"), SUBJECT, fixed=["weights", "components.covariances"], max_iter=1)
    assert_close(
        fit.params.components.means,
        reynolds_step("full", prior, prior, SUBJECT, 16).components.means,
        atol=1e-4,
    )
    assert_close((fit.params.weights, fit.params.components[1]), (prior.weights, prior.components[1]), 0, 0)


def test_an_adapted_fit_can_be_saved_updated_and_adapted_again(tmp_path):
    fit = lm.adapt(background("full"), SUBJECT)
    lm.save(tmp_path / "subject.npz", fit)
    fit = lm.load(tmp_path / "subject.npz")
    assert_close(lm.adapt(fit, X[:1], relevance=1e6).params, fit.params, atol=2e-3)
    assert_close(fit.update(X[:1], weights=[1e-4]).params, fit.params, atol=2e-3)


OTHERS = {
    "classes": (lm.Mixture(lm.Categorical(prior=lm.Dirichlet(5.0)), 1), np.digitize(X, [-2, 2])),
    "k-means": (lm.KMeans(3), X),
    "student-t": (lm.Mixture(lm.StudentT(df=4), 3), X),
    "factors": (lm.FactorAnalysis(1), X),
    "hmm": (known("hmm").model, steps("hmm", 600)),
    "state-space": (known("state-space").model, steps("state-space", 600)),
}


@pytest.mark.parametrize("kind", slow_except(["classes", "hmm"], OTHERS))
def test_relevance_runs_from_the_background_to_the_subject(kind):
    model, x = OTHERS[kind]
    fit, subject = (
        quiet_fit(model, x, restarts=1),
        np.minimum(x[:60], 1) if kind == "classes" else x[:60] + 0.5,
    )

    def score(fit):
        if kind == "k-means":
            return -inertia(fit.params.centers, subject)
        # Past the steps on which the first state of a sequence bears.
        return float(fit.log_prob(subject).sum() - fit.log_prob(subject[:10]).sum())

    scores = [score(lm.adapt(fit, subject, relevance=relevance)) for relevance in (1e6, 100, 5)]
    assert scores[0] == pytest.approx(score(fit), abs=0.1)
    assert scores[0] + 1 < scores[1] < scores[2] - 1


def test_what_cannot_be_adapted_is_refused():
    with pytest.raises(ValueError, match="adapt needs a fit that has seen rows"):
        lm.adapt(known("hmm"), steps("hmm"))
    with pytest.raises(ValueError, match="relevance must be above 0"):
        lm.adapt(background("full"), SUBJECT, relevance=0)
    with pytest.raises(ValueError, match="unknown path"):
        lm.adapt(background("full"), SUBJECT, fixed=["means"])
    with pytest.raises(ValueError, match="impossible under the fit, or too far"):
        lm.adapt(background("full"), SUBJECT * 1e30)


def test_given_parameters_need_no_row_for_each_component():
    prior = background("full").params
    family = lm.Gaussian(prior=lm.NormalInverseWishart(mean=prior.components.means, shrinkage=16))
    fixed = ["weights", "components.covariances"]
    fit = quiet_fit(lm.Mixture(family, 3), SUBJECT[:2], init=prior, fixed=fixed, max_iter=1, method=lm.EM())
    expected = reynolds_step("full", prior, prior, SUBJECT[:2], 16)
    assert_close(fit.params.components.means, expected.components.means, atol=1e-4)


def test_components_take_the_numbers_of_their_prior_means():
    centres = 10.0 * np.random.default_rng(0).permutation(np.indices((3, 3)).reshape(2, 9).T)
    x = np.repeat(centres, 30, 0) + np.random.default_rng(1).normal(size=(270, 2))
    prior = lm.NormalInverseWishart(mean=centres + 1, shrinkage=0.1, dof=3, scale=1.0)
    fit = quiet_fit(lm.Mixture(lm.Gaussian("diag", prior), 9), x)
    means, variances = map(np.float64, fit.params.components)
    assert_close(means, (x.reshape(9, 30, 2).sum(1) + 0.1 * (centres + 1)) / 30.1, atol=1e-3)
    log_prior = stats.norm.logpdf(means, centres + 1, (variances / 0.1) ** 0.5) + stats.invgamma.logpdf(
        variances, 1.5, scale=0.5
    )
    assert_close(fit.objective - fit.log_likelihood, log_prior.sum(), rtol=1e-4)
    with pytest.raises(ValueError, match="the prior has 9 means, but k is 3"):
        quiet_fit(lm.Mixture(lm.Gaussian("diag", prior), 3), x)


@pytest.mark.slow
def test_a_variational_fit_takes_a_mean_for_each_component():
    x, centres = np.r_[X[:50] - 30, X[:50] + 30], np.outer([1, -1], [25, 25, 25])
    model = lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart(mean=centres, shrinkage=2.0)), 2)
    posterior = quiet_fit(lm.Variational(model), x).params.components
    assert_close(posterior.mean, (np.array([x[50:].sum(0), x[:50].sum(0)]) + 2 * centres) / 52, atol=1e-3)
