"""mclust's 14 covariance structures, low rank, and the variance floor."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from sklearn.decomposition import FactorAnalysis

import latentmix as lm
from latentmix.families.gaussian.spectra import CODES
from tests import helpers
from tests.helpers import KEY, assert_close, exact32, mixture, quiet_fit, slow_except, warned_fit

RNG = np.random.default_rng(3)
LABELS = np.arange(600) % 3
X = exact32(np.einsum("nde,ne->nd", RNG.normal(size=(3, 3, 3))[LABELS], RNG.normal(size=(600, 3))))
X += 64 * LABELS[:, None]
SCATTERS = helpers.labelled_params("full", X, LABELS).components.covariances


def built(code, numbers):
    """Three covariances from free numbers: log volumes, log shapes and angles, shared or dropped as coded."""
    parts = np.split(numbers.reshape(3, 6), [1, 3], axis=1)
    volumes, shapes, angles = (
        {"V": p, "E": p[[0, 0, 0]], "I": 0 * p}[c] for c, p in zip(code, parts, strict=True)
    )
    spectra = np.exp(volumes + np.c_[shapes, -shapes.sum(1)])
    axes = Rotation.from_rotvec(angles).as_matrix()
    return axes * spectra[:, None] @ axes.mT


def loss(covariances):
    return (
        np.linalg.slogdet(covariances)[1] + np.einsum("kdd->k", np.linalg.solve(covariances, SCATTERS))
    ).sum()


def fitted_matrices(code, fit):
    form = (
        "spherical" if code[1] == "I" else "diag" if code[2] == "I" else "tied" if code == "EEE" else "full"
    )
    return helpers.dense_covariances(form, fit.params)


@pytest.mark.parametrize("code", slow_except(["VEV"], CODES))
def test_a_structure_reaches_the_constrained_optimum(code):
    """Too low a loss would break the constraint, and too high a one miss the optimum."""
    starts = np.random.default_rng(0).normal(size=(5, 18))
    best = min(minimize(lambda numbers: loss(built(code, numbers)), start).fun for start in starts)
    fit = lm.fit(KEY, mixture(code), X, init_labels=LABELS)
    assert loss(fitted_matrices(code, fit)) == pytest.approx(best, abs=1e-3)
    assert np.diff(fit.trace).min() > -2e-6 * abs(fit.objective)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["VEI", "EVI", "VEE", "EVV"])
def test_scale_free_structures_ignore_units(code):
    scales = np.array([2.0**-30, 1, 2.0**30])
    plain, scaled = (lm.fit(KEY, mixture(code), x, init_labels=LABELS) for x in (X, X * scales))
    assert_close(
        fitted_matrices(code, scaled) / np.outer(scales, scales), fitted_matrices(code, plain), 1e-3, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["EVI", "VEE", "EVE", "VVE", "EEV", "EVV"])
def test_gaps_and_heavy_tails_keep_a_structure_monotone(covariance):
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X - 62 * LABELS[:, None])
    fit = quiet_fit(lm.Mixture(lm.StudentT(covariance), 3), x, restarts=1, max_iter=100, tol=0)
    assert np.diff(fit.trace).min() > -2e-6 * abs(fit.objective)
    assert fit.trace[-1] > fit.trace[0]


@pytest.mark.slow
def test_low_rank_matches_factor_analysis():
    rng = np.random.default_rng(0)
    x = exact32(rng.normal(size=(600, 2)) @ rng.normal(size=(2, 12)) + rng.normal(size=(600, 12)) + 100)
    peer = FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit(x)
    fit = lm.fit(KEY, mixture(lm.LowRank(2), 1), x)
    assert fit.log_likelihood == pytest.approx(600 * peer.score(x), abs=0.02)
    assert fit.n_parameters == 12 + 12 + 23
    assert_close(fit.moments().covariance, peer.get_covariance(), 2e-3, 2e-3)


def test_low_rank_holds_no_square_of_the_columns():
    fit = jax.jit(lambda x: lm.fit(KEY, mixture(lm.LowRank(2), 2), x, restarts=1).objective)
    assert "5003x5003" not in fit.lower(jax.ShapeDtypeStruct((100, 5003), "float32")).as_text()


@pytest.mark.parametrize("covariance", slow_except(["full"], helpers.COVARIANCES))
def test_min_variance_clips_the_spectrum(covariance):
    floor = np.array([0.5, 1.0, 4.0])
    model = lm.Mixture(lm.Gaussian(covariance, min_variance=floor), 3)
    fit = lm.fit(KEY, model, X, init_labels=LABELS)
    free = helpers.dense_covariances(covariance, helpers.labelled_params(covariance, X, LABELS))
    units = np.outer(floor, floor) ** 0.5 if covariance != "spherical" else floor.max()
    values, axes = np.linalg.eigh(free / units)
    assert (values < 1).any()
    expected = axes * np.maximum(values, 1)[:, None] @ axes.mT * units
    assert_close(helpers.dense_covariances(covariance, fit.params), expected, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [lm.Gaussian(min_variance=0.01), lm.Gaussian(prior=lm.NormalInverseWishart()), lm.Gaussian("tied")],
    ids=["floor", "prior", "tied"],
)
def test_each_remedy_ends_a_collapse(family):
    x = np.where((LABELS == 1)[:, None], X[1], X)
    assert "collapsed" in warned_fit(mixture(), x)[1]
    fit = lm.fit(KEY, lm.Mixture(family, 3), x)
    assert helpers.same_partition(fit.predict(x), LABELS)
