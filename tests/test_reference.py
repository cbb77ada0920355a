"""The default call against the best known fits of real data, from mclust 6.1.1 and R's kmeans."""

import jax
import pytest

import latentmix as lm
from tests import datasets
from tests.helpers import KEY, mixture, warned_fit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "covariance", "k", "log_likelihood", "n_parameters"),
    [
        ("iris", "full", 3, -180.185477, 44),
        ("iris", "diag", 3, -306.860461, 26),
        ("iris", "spherical", 3, -384.314095, 17),
        ("iris", "tied", 3, -256.354043, 24),
        ("faithful", "full", 2, -1130.26396, 11),
        ("faithful", "diag", 2, -1147.806353, 9),
        ("faithful", "spherical", 2, -1709.529282, 7),
        ("faithful", "tied", 2, -1140.186759, 8),
        ("faithful", "full", 3, -1114.439873, 17),
        ("faithful", "tied", 3, -1126.315928, 11),
        ("penguins", "full", 3, -5150.688084, 44),
        ("penguins", "diag", 3, -5344.023675, 26),
        ("penguins", "spherical", 3, -9099.933885, 17),
        ("penguins", "tied", 3, -5190.146404, 24),
        ("banknote", "full", 2, -718.395919, 55),
        ("banknote", "tied", 2, -793.641609, 34),
    ],
)
def test_gaussian_mixtures(name, covariance, k, log_likelihood, n_parameters):
    x = getattr(datasets, name)()
    for seed in range(5):
        fit = lm.fit(jax.random.key(seed), mixture(covariance, k), x)
        assert float(fit.log_likelihood) == pytest.approx(log_likelihood, abs=0.02)
        assert fit.n_parameters == n_parameters


def test_the_three_fastest_galaxies_are_kept_and_flagged():
    fit, text = warned_fit(mixture(), datasets.galaxies())
    assert float(fit.log_likelihood) == pytest.approx(-203.179228, abs=0.02)
    assert fit.diagnostics.small.sum() == 1
    assert not fit.diagnostics.spurious.any()
    assert "too few rows" in text


@pytest.mark.parametrize(
    ("name", "k", "inertia", "margin", "n_parameters"),
    [
        ("iris", 3, 78.851441, 0.02, 12),
        ("faithful", 2, 8901.768721, 0.02, 4),
        ("digits", 10, 1165109.46, 1165, 640),
    ],
)
def test_kmeans(name, k, inertia, margin, n_parameters):
    fit = lm.fit(KEY, lm.KMeans(k), getattr(datasets, name)())
    assert float(-fit.objective) == pytest.approx(inertia, abs=margin)
    assert fit.n_parameters == n_parameters
