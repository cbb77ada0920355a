"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

import latentmix as lm
from latentmix.estimators import (
    BayesianGaussianMixture,
    DensityClassifier,
    Estimator,
    GaussianMixture,
    Imputer,
    KMeans,
    OutlierDetector,
)

# scikit-learn expects its own KMeans to fail these.
EXPECTED = {
    f"check_sample_weight_equivalence_on_{kind}_data": "shuffled rows draw other starts"
    for kind in ("dense", "sparse")
}
# Each of the checks' shapes is compiled anew, so the models are cheap and the mixtures share programs.
CHEAP = {"covariance_type": "diag", "init_params": "k-means++", "max_iter": 5}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmix.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(2, **CHEAP),
        BayesianGaussianMixture(n_components=2, **CHEAP),
        Estimator(lm.Mixture(lm.Gaussian("diag"), 2), method=lm.EM(), restarts=1, max_iter=5),
        KMeans(2, init="k-means++", n_init=2, max_iter=5),
        Estimator(lm.PPCA(1), method=lm.EM(), restarts=1, max_iter=5),
    ],
    ids=["GaussianMixture", "BayesianGaussianMixture", "Estimator", "KMeans", "transformer"],
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, expected_failed_checks=EXPECTED, on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 40


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmix.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [DensityClassifier, OutlierDetector, Imputer])
def test_the_other_roles_pass_every_check_with_their_defaults(kind):
    results = check_estimator(kind(), on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 40
