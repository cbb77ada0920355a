"""MAP fits, against SciPy's densities and textbook modes."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import latentmix as lm
from tests import helpers
from tests.cases import CASES
from tests.helpers import COVARIANCES, KEY, assert_close, clusters, quiet_fit, random_params

X, LABELS = clusters(gap=2)
MEAN, SHRINKAGE, DOF, SCALE = np.array([1.0, -2, 3]), 7.0, 30.0, 40 * (np.eye(3) + 0.25)


def map_step(model, params, x):
    """The log prior at `params`, and one step from them."""
    objective, statistics = lm.e_step(model, params, x)
    return float(objective) - np.float64(model.log_prob(params, x)).sum(), lm.m_step(model, statistics)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_normal_inverse_wishart(covariance):
    prior, params = lm.NormalInverseWishart(MEAN, SHRINKAGE, DOF, SCALE), random_params(covariance)
    log_prior, stepped = map_step(lm.Mixture(lm.Gaussian(covariance, prior), 3), params, X)

    matrices, stored = helpers.dense_covariances(covariance, params), params.components.covariances
    pairs = zip(params.components.means, matrices, strict=True)
    expected = sum(stats.multivariate_normal.logpdf(mean, MEAN, own / SHRINKAGE) for mean, own in pairs)
    if covariance in ("full", "tied"):
        expected += sum(stats.invwishart.logpdf(own, DOF, SCALE) for own in stored.reshape(-1, 3, 3))
    else:
        expected += stats.invgamma.logpdf(stored, DOF / 2, scale=SCALE[0, 0] / 2).sum()
    assert log_prior == pytest.approx(expected, abs=5e-3)

    resp = softmax(helpers.log_joint(covariance, params, X), axis=1)
    n, (plain_means, plain) = resp.sum(0), helpers.best_params("full", X, resp).components
    pulls = (n * SHRINKAGE / (n + SHRINKAGE))[:, None] * (plain_means - MEAN)
    scatter = n[:, None, None] * plain + pulls[:, :, None] * (plain_means - MEAN)[:, None]
    modes = {
        "full": (SCALE + scatter) / (n + DOF + 5)[:, None, None],
        "tied": (SCALE + scatter.sum(0)) / (600 + 3 + DOF + 4),
        "diag": np.einsum("kdd->kd", SCALE + scatter) / (n + DOF + 3)[:, None],
        "spherical": (SCALE[0, 0] + np.einsum("kdd->k", scatter)) / (3 * (n + 1) + DOF + 2),
    }
    means = (resp.T @ X + SHRINKAGE * MEAN) / (n + SHRINKAGE)[:, None]
    assert_close(stepped.components, (means, modes[covariance]), 1e-4)


@pytest.mark.slow
def test_the_default_prior_scales_with_the_data():
    model = lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart()), 3)
    scales = np.array([2.0**-20, 1, 2.0**20])
    plain, scaled = (lm.fit(KEY, model, x, init_labels=LABELS) for x in (X, X * scales))
    prior = plain.model.family.prior
    assert_close((prior.mean, prior.scale, prior.dof), (X.mean(0), np.cov(X.T) / 3 ** (2 / 3), 5))
    assert_close(
        np.float64(scaled.params.components.means) / scales, plain.params.components.means, 1e-3, 1e-3
    )
    assert plain.log_likelihood == pytest.approx(helpers.log_prob("full", plain.params, X).sum())
    assert plain.objective != plain.log_likelihood


@pytest.mark.slow
def test_the_default_prior_copes_with_collinear_columns():
    x = clusters()[0][:, [0, 1, 0]]
    with pytest.warns(lm.FitWarning, match="one column is a linear function of others"):
        fit = lm.fit(KEY, lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart()), 3), x, init_labels=LABELS)
    assert np.isfinite(fit.objective)
    assert helpers.same_partition(fit.predict(x), LABELS)


def tallies(case):
    x = case.draw(missing=0.2)[0]
    resp = softmax(case.log_joint(case.params, x), axis=1)
    return x, resp, resp.T @ np.nan_to_num(x), resp.T @ ~np.isnan(x)


def test_beta():
    case = CASES["bernoulli"]
    x, _, ones, seen = tallies(case)
    log_prior, stepped = map_step(lm.Mixture(lm.Bernoulli(lm.Beta(30, [2, 3, 4, 0.5])), 2), case.params, x)
    assert log_prior == pytest.approx(
        stats.beta.logpdf(case.components.probs, 30, [2, 3, 4, 0.5]).sum(), abs=2e-3
    )
    assert_close(stepped.components.probs, (ones + 29) / (seen + 28 + [2, 3, 4, 0.5]))


@pytest.mark.parametrize("rate", [20.0, None])
def test_gamma(rate):
    case = CASES["poisson"]
    x, _, events, seen = tallies(case)
    log_prior, stepped = map_step(lm.Mixture(lm.Poisson(lm.Gamma(9, rate)), 2), case.params, x)
    rate = rate or 8 / np.nanmean(x, 0)
    assert log_prior == pytest.approx(
        stats.gamma.logpdf(case.components.rates, 9, scale=1 / rate).sum(), abs=5e-3
    )
    assert_close(stepped.components.rates, (events + 8) / (seen + rate))


def test_dirichlet_on_a_multinomial():
    case = CASES["multinomial"]
    x, _, events, _ = tallies(case)
    log_prior, stepped = map_step(lm.Mixture(lm.Multinomial(lm.Dirichlet(50)), 2), case.params, x)
    assert log_prior == pytest.approx(
        stats.dirichlet.logpdf(case.components.probs.T, [50] * 4).sum(), abs=2e-3
    )
    assert_close(stepped.components.probs, (events + 49) / (events + 49).sum(1, keepdims=True))


def test_dirichlet_on_categories_leaves_padding_out():
    case = CASES["categorical"]
    (x, resp, _, _), probs = tallies(case), case.components.probs
    log_prior, stepped = map_step(lm.Mixture(lm.Categorical(prior=lm.Dirichlet(9)), 2), case.params, x)
    expected = sum(stats.dirichlet.logpdf(p[p > 0], 9 + 0 * p[p > 0]) for p in probs.reshape(-1, 3))
    assert log_prior == pytest.approx(expected, abs=2e-3)
    counts = (np.einsum("nk,ndc->kdc", resp, x[:, :, None] == np.arange(3)) + 8) * (probs > 0)
    assert_close(stepped.components.probs, counts / counts.sum(2, keepdims=True))


@pytest.mark.parametrize("concentration", [0.25, 40])
def test_dirichlet_on_the_weights_counts_active_components_only(concentration):
    params = random_params("diag")._replace(weights=np.array([0.4, 0, 0.6]))
    model = lm.Mixture(lm.Gaussian("diag"), 3, lm.Dirichlet(concentration))
    log_prior, stepped = map_step(model, params, X)
    assert log_prior == pytest.approx(stats.dirichlet.logpdf([0.4, 0.6], [concentration] * 2), abs=2e-3)
    counts = (softmax(helpers.log_joint("diag", params, X), axis=1).sum(0) + concentration - 1) * [1, 0, 1]
    assert_close(stepped.weights, counts / counts.sum())


@pytest.mark.parametrize("option", [{"weights_prior": lm.Dirichlet(0.01)}, {"drop_below": 0.02}], ids=str)
@pytest.mark.slow
def test_a_component_without_support_is_dropped(option):
    x, labels = clusters()
    start = helpers.labelled_params("diag", x, labels)
    start = jax.tree.map(lambda leaf: leaf[[0, 1, 2, 2]], start)._replace(
        weights=[0.333, 0.333, 0.333, 0.001]
    )
    fit = lm.fit(KEY, lm.Mixture(lm.Gaussian("diag"), 4, **option), x, init=start)
    assert fit.diagnostics.inactive.tolist() == [False, False, False, True]
    assert fit.params.weights[3] == 0
    assert fit.n_parameters == 20
    assert fit.bic == pytest.approx(float(lm.fit(KEY, helpers.mixture("diag"), x).bic), abs=0.01)
    assert "dropped" in str(fit)
    assert (fit.sample(KEY, 1000)[1] < 3).all()


@pytest.mark.slow
def test_dropping_never_takes_the_last_component():
    fit = quiet_fit(lm.Mixture(lm.Gaussian("diag"), 4, drop_below=0.9), clusters()[0])
    assert sorted(fit.params.weights.tolist()) == [0, 0, 0, 1]


@pytest.mark.slow
def test_min_weight_shares_the_rest_by_count():
    x, labels = clusters()
    weights = np.array([1.0, 4, 15])[labels]
    model = lm.Mixture(lm.Gaussian("diag"), 3, min_weight=0.125)
    fit = lm.fit(KEY, model, x, weights=weights, init_labels=labels)
    assert_close(fit.params.weights, np.array([0.125, 0.875 * 4 / 19, 0.875 * 15 / 19]))


@pytest.mark.parametrize(
    ("family", "x", "expected"),
    [
        (lm.Bernoulli(lm.Beta(0.5, 0.5)), [[0, 1, 0], [0, 1, 1]], stats.beta.logpdf(0.5, 0.5, 0.5)),
        (lm.Categorical(3, lm.Dirichlet(0.5)), [[0], [2]], stats.beta.logpdf(0.5, 0.5, 0.5)),
        (lm.Multinomial(lm.Dirichlet(0.5)), [[3, 0, 0], [0, 0, 3]], stats.beta.logpdf(0.5, 0.5, 0.5)),
        (lm.Poisson(lm.Gamma(0.5, 1)), [[0, 1], [0, 2]], stats.gamma.logpdf(2.5 / 3, 0.5)),
    ],
    ids=["bernoulli", "categorical", "multinomial", "poisson"],
)
@pytest.mark.slow
def test_a_parameter_on_the_boundary_adds_nothing_to_the_prior(family, x, expected):
    fit = quiet_fit(lm.Mixture(family, 1), x, restarts=1)
    assert fit.objective - fit.log_likelihood == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"weights_prior": lm.Dirichlet(0.01)}, {"drop_below": 0.1}], ids=str)
def test_a_component_with_a_labelled_row_is_never_dropped(option):
    x, labels = clusters()
    labels[0] = 3
    model = lm.Mixture(lm.Gaussian("tied"), 4, **option)
    fit = quiet_fit(model, x, labels=labels, weights=np.full(600, 0.5))
    assert fit.converged
    assert not fit.diagnostics.inactive.any()
