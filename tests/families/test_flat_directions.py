"""Constant and collinear columns say nothing of the components, so a default prior must not let them."""

import warnings

import numpy as np
import optax
import pytest
from sklearn.metrics import adjusted_rand_score

import latentmix as lm
from latentmix.estimators import BayesianGaussianMixture
from tests.helpers import KEY, assert_close, quiet_fit

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 3, 600)
X = np.array([[0, 0], [4, 0], [0, 4]])[LABELS] + RNG.normal(size=(600, 2))
COLLINEAR = np.c_[X, X @ RNG.normal(size=(2, 6))]
TABLES = {
    "with gaps": np.where(RNG.random(COLLINEAR.shape) < 0.05, np.nan, COLLINEAR),
    "constant": np.c_[X, np.full((600, 6), 7.3)],
    "collinear": COLLINEAR,
}


@pytest.mark.parametrize(
    ("covariance", "table"),
    [("diag", "constant"), ("tied", "collinear"), ("full", "constant"), ("full", "collinear")],
)
def test_a_variational_fit_is_that_of_the_other_columns(covariance, table):
    def fits(x):
        models = (lm.Variational(lm.Mixture(lm.Gaussian(covariance), k)) for k in (2, 3))
        return [quiet_fit(model, x, init_labels=LABELS % model.model.k, tol=1e-7) for model in models]

    (two, three), (clean_two, clean) = fits(TABLES[table]), fits(X)
    assert_close(three.posterior(TABLES[table]), clean.posterior(X), atol=5e-3)
    assert_close(three.objective - two.objective, clean.objective - clean_two.objective, atol=0.1)
    covariances = np.asarray(three.mean_params().components.covariances)
    own = covariances[..., :2] if covariance == "diag" else covariances[..., :2, :2]
    assert_close(own, clean.mean_params().components.covariances, atol=5e-3)


@pytest.mark.parametrize("table", TABLES)
def test_the_default_call_merges_no_clusters(table):
    x = TABLES[table]
    for model in (
        lm.Variational(lm.Mixture(lm.Gaussian(), 6)),
        lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart()), 3),
    ):
        assert adjusted_rand_score(LABELS, quiet_fit(model, x).predict(x)) > 0.88, model
    for options in {}, {"init_params": "kmeans"}, {"init_params": "kmeans", "reg_covar": 1e-6}:
        with warnings.catch_warnings(action="ignore", category=lm.FitWarning):
            labels = BayesianGaussianMixture(n_components=3, random_state=0, **options).fit_predict(x)
        assert adjusted_rand_score(LABELS, labels) > 0.88, options


def test_an_optimizer_climbs_the_same_bound_and_a_file_keeps_it(tmp_path):
    model = lm.Variational(lm.Mixture(lm.Gaussian(), 3))
    fit = lm.fit(KEY, model, COLLINEAR, init_labels=LABELS)
    climbed = quiet_fit(model, COLLINEAR, init=fit.params, method=lm.Gradient(optax.lbfgs()))
    assert_close(climbed.objective, fit.objective, atol=0.1)
    lm.save(tmp_path / "fit.npz", fit)
    assert_close(lm.load(tmp_path / "fit.npz").posterior(COLLINEAR), fit.posterior(COLLINEAR))


def test_a_spherical_prior_takes_no_units_from_a_constant_column():
    x = np.c_[1e-4 * X, np.ones(600)]
    fit = quiet_fit(lm.Variational(lm.Mixture(lm.Gaussian("spherical"), 3)), x, init_labels=LABELS)
    assert adjusted_rand_score(LABELS, fit.predict(x)) > 0.85
