"""The interface is scikit-learn's, and every argument is read. Nothing here compiles."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster, mixture

import latentmix as lm
from latentmix import estimators
from latentmix.estimators import (
    BayesianGaussianMixture,
    DensityClassifier,
    Estimator,
    GaussianMixture,
    Imputer,
    KMeans,
    OutlierDetector,
)
from tests import datasets

X = datasets.iris()
PEERS = {
    GaussianMixture: mixture.GaussianMixture,
    BayesianGaussianMixture: mixture.BayesianGaussianMixture,
    KMeans: cluster.KMeans,
}
ALL = [*(kind() for kind in PEERS), Estimator(lm.Mixture(lm.Gaussian(), 2))]
ALL += [DensityClassifier(), Imputer(), OutlierDetector()]


@pytest.mark.parametrize("kind", PEERS)
def test_the_arguments_and_methods_are_those_of_scikit_learn(kind):
    ours, theirs = (inspect.signature(own).parameters.values() for own in (kind, PEERS[kind]))
    added = {"warm_start"} if kind is KMeans else set()
    assert [(p.name, p.kind) for p in ours if p.name not in added] == [(p.name, p.kind) for p in theirs]
    assert {name for name in dir(PEERS[kind]) if not name.startswith("_")} <= set(dir(kind))


def test_every_estimator_is_exported_and_documents_its_arguments():
    assert {type(estimator).__name__ for estimator in ALL} == set(estimators.__all__)
    for estimator in ALL:
        shared = GaussianMixture.__doc__ if isinstance(estimator, BayesianGaussianMixture) else ""
        assert all(f" {name}: " in estimator.__doc__ + shared for name in estimator.get_params())


@pytest.mark.parametrize(
    ("estimator", "argument"),
    [(estimator, argument) for estimator in ALL for argument in estimator.get_params()],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_nonsense_in_any_argument_is_refused_by_name(estimator, argument):
    estimator = type(estimator)(**estimator.get_params() | {argument: "nonsense"})
    with pytest.raises((TypeError, ValueError), match=argument):
        estimator.fit(X, np.arange(150) // 50)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KMeans(151), "lower n_clusters"),
        (KMeans(max_iter=0), "max_iter must be from 1"),
        (KMeans(3, init=X[:2]), r"init must have shape \(3, 4\)"),
        (KMeans(3, init=lambda x, k, random_state: x[:2]), "the result of init must have shape"),
        (GaussianMixture(reg_covar=-1), "reg_covar must be finite and not negative"),
        (GaussianMixture(n_init=0), "n_init must be from 1"),
        (GaussianMixture(2, weights_init=[0.5, 0.6]), "sum to 1"),
        (GaussianMixture(means_init=[[0, 0, 0, np.nan]]), "give finite numbers"),
        (GaussianMixture(precisions_init=np.ones((1, 4, 4))), "not symmetric and positive definite"),
        (GaussianMixture(covariance_type="spherical", precisions_init=[0]), "must be positive"),
        (BayesianGaussianMixture(degrees_of_freedom_prior=3), "above 3"),
        (BayesianGaussianMixture(weight_concentration_prior=0), "above 0"),
        (BayesianGaussianMixture(covariance_prior=1.0), r"must have shape \(4, 4\)"),
        (Estimator(lm.HMM(lm.Gaussian(), 2)), "use lm.fit"),
        (Imputer(lm.HMM(lm.Gaussian(), 2)), "use lm.fit"),
        (Imputer(lm.LinearRegression()), "use Estimator"),
        (OutlierDetector(lm.KMeans(2)), "OutlierDetector"),
        (OutlierDetector(contamination=0.6), "at most 0.5"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


@pytest.mark.parametrize("kind", PEERS)
def test_bad_data_is_refused(kind):
    if kind is not KMeans:
        with pytest.raises(TypeError, match="toarray"):
            kind().fit(sparse.csr_array(X))
    with pytest.raises(ValueError, match="no observed value in column 1"):
        kind().fit(X * [1, np.nan, 1, 1])
    with pytest.raises(ValueError, match="sample_weight is negative at row 0"):
        kind().fit(X, sample_weight=np.arange(150) - 1)
