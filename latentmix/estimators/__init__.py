"""latentmix behind scikit-learn's interface. Only this package imports scikit-learn."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'latentmix.estimators needs scikit-learn; run pip install "latentmix[sklearn]".', name="sklearn"
    ) from error

from latentmix.estimators.bayesian import BayesianGaussianMixture
from latentmix.estimators.gaussian import GaussianMixture
from latentmix.estimators.kmeans import KMeans
from latentmix.estimators.roles.classifier import DensityClassifier
from latentmix.estimators.roles.imputer import Imputer
from latentmix.estimators.roles.outliers import OutlierDetector
from latentmix.estimators.wrapper import Estimator

__all__ = [
    "BayesianGaussianMixture",
    "DensityClassifier",
    "Estimator",
    "GaussianMixture",
    "Imputer",
    "KMeans",
    "OutlierDetector",
]
