"""Tied, rounded and outlying values: nothing wins by what a floor gives it."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_digits

import latentmix as lm
from latentmix.estimators import Estimator, GaussianMixture
from tests.helpers import KEY, clusters, labelled_params, quiet_fit, same_partition, slow_except, warned_fit

pytestmark = pytest.mark.thorough

ROWS = 600
CLASSES = np.arange(ROWS) % 2


def with_flags(seed=0):
    """Two clusters in the first column. The others are 0/1 flags that have nothing to do with them."""
    rng = np.random.default_rng(seed)
    return np.c_[rng.normal(10 * CLASSES, 1), rng.random((ROWS, 2)) < [0.5, 0.2]]


def with_a_tied_class(step=0.5):
    """The last column is rounded, and one class has a single value there."""
    rng = np.random.default_rng(0)
    return np.c_[rng.normal(12 * CLASSES, 1, (2, ROWS)).T, step * np.round(rng.normal(0, 3, ROWS)) * CLASSES]


def variances_of(fit):
    return np.einsum("kdd->kd", fit.model.family._moments(fit.model._to_working(fit.params).components)[1])


@pytest.mark.parametrize(
    "covariance", slow_except(["full", "diag"], ["EVI", "VEI", "VEV", "VVE", lm.LowRank(1), "diag", "full"])
)
def test_a_variance_in_a_rounded_column_is_at_least_that_of_its_rounding(covariance):
    fit = quiet_fit(lm.Mixture(lm.Gaussian(covariance), 2), with_a_tied_class(), init_labels=CLASSES)
    assert variances_of(fit)[:, 2].min() > 0.5**2 / 12 * (1 - 1e-4)
    if covariance in ("full", "diag"):
        np.testing.assert_allclose(variances_of(fit)[0, 2], 0.5**2 / 12, rtol=1e-4)
        assert fit.diagnostics.collapsed_columns.tolist() == [[False, False, True], [False] * 3]


@pytest.mark.parametrize("covariance", slow_except([], ["diag", "full"]))
def test_an_optimizer_ends_on_the_same_floor(covariance):
    model, x = lm.Mixture(lm.Gaussian(covariance), 2), with_a_tied_class()
    by_em = quiet_fit(model, x, init_labels=CLASSES)
    by_gradients = quiet_fit(model, x, init_labels=CLASSES, method=lm.Gradient(optax.lbfgs()))
    np.testing.assert_allclose(variances_of(by_gradients), variances_of(by_em), rtol=5e-3)


def test_a_pooled_variance_that_clears_the_floor_is_the_textbook_one():
    x = with_a_tied_class()
    fit = lm.fit(KEY, lm.Mixture(lm.Gaussian("EEI"), 2), x, init_labels=CLASSES)
    expected = np.diag(labelled_params("tied", x, CLASSES).components.covariances)
    np.testing.assert_allclose(fit.params.components.covariances[0], expected, rtol=1e-4)


def test_a_floor_of_the_users_replaces_that_of_the_rounding():
    model = lm.Mixture(lm.Gaussian("diag", min_variance=1e-3), 2)
    fit = quiet_fit(model, with_a_tied_class(), init_labels=CLASSES)
    np.testing.assert_allclose(fit.params.components.covariances[0, 2], 1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    slow_except(
        [lm.Mixture(lm.Gaussian(), 2)],
        [
            lm.Mixture(lm.Gaussian("diag"), 2),
            lm.Mixture(lm.Gaussian("tied"), 2),
            lm.Mixture(lm.Gaussian("VEI"), 2),
            lm.Mixture(lm.StudentT("diag"), 2),
            lm.Mixture(lm.Gaussian(prior=lm.NormalInverseWishart()), 2),
            lm.Variational(lm.Mixture(lm.Gaussian(), 2)),
            lm.HMM(lm.Gaussian("diag"), 2),
            lm.Mixture(lm.Gaussian(), 2),
        ],
    ),
    ids=str,
)
def test_unrelated_flags_do_not_take_over_a_clustering(model):
    x = with_flags()
    fit, said = warned_fit(model, x)
    assert same_partition(fit.predict(x), CLASSES)
    assert "collapsed" not in said


@pytest.mark.parametrize(("n_imputed", "unit"), [(1, 1), (60, 1), (3, 2.04)])
def test_nor_do_flags_with_imputed_cells(n_imputed, unit):
    x = with_flags()
    x[:n_imputed, 1:] = [0.46, 0.22]
    x[:, 1:] = unit * (x[:, 1:] - 0.37 * (unit != 1))
    fit = quiet_fit(lm.Mixture(lm.Gaussian(), 2), x)
    assert same_partition(fit.predict(x), CLASSES)
    assert_allclose(fit.model.family._rounding.step, [0, unit, unit], rtol=1e-5)


def test_a_column_that_is_clipped_or_mostly_zero_is_not_rounded():
    rng = np.random.default_rng(0)
    x = with_flags()
    x[:, 1] = np.clip(rng.normal(0.5, 3, ROWS), 0, 1)
    x[:, 2] = (rng.random(ROWS) < 0.008) * rng.normal(0, 0.01, ROWS)
    assert not quiet_fit(lm.Mixture(lm.Gaussian(), 2), x).model.family._rounding.step.any()


@pytest.mark.parametrize("noise", [1, 0.01])
def test_the_steps_of_a_trend_are_no_floor_for_its_noise(noise):
    hours = np.arange(400.0)
    residuals = np.random.default_rng(0).normal(0, noise, 400)
    model = lm.Mixture(lm.LinearRegression(), 1)
    fit = lm.fit(KEY, model, 1.7e9 + 3600 * hours + residuals, covariates=hours, restarts=1)
    least_squares = np.std(residuals - np.polyval(np.polyfit(hours, residuals, 1), hours))
    assert_allclose(fit.params.components.variances**0.5, least_squares, rtol=1e-3)


@pytest.mark.slow
def test_one_outlier_does_not_decide_a_cross_validation():
    x, _ = clusters()
    x[-1] = 9999
    models = [lm.Mixture(lm.Gaussian(), k) for k in (1, 4)]
    with pytest.warns(lm.FitWarning, match="effective count 1"):
        assert lm.select(KEY, models, x, "cv", folds=2, restarts=8).best.model.k == 4


@pytest.mark.parametrize("share", [0.5, 0.05])
def test_two_values_alone_still_get_a_component_each(share):
    flags = np.arange(ROWS) < share * ROWS
    x = flags[:, None] * np.array([1.0, 7.0, 0.5])
    assert same_partition(quiet_fit(lm.Mixture(lm.Gaussian(), 2), x).predict(x), flags)


def test_bic_credits_a_collapsed_direction_as_if_it_were_as_wide_as_the_other_component():
    x = with_a_tied_class()
    x[:, 2] = np.random.default_rng(1).normal(8, 2, ROWS) * CLASSES
    fit = quiet_fit(lm.Mixture(lm.Gaussian("diag"), 2), x, init_labels=CLASSES)
    variances = np.array([x[label == CLASSES].var(0) for label in (0, 1)])
    variances[0, 2] = variances[1, 2]
    credited = ROWS * (np.log(0.5) - np.log(2 * np.pi * np.e * variances).sum(1).mean() / 2)
    np.testing.assert_allclose(fit.bic, -2 * credited + 13 * np.log(ROWS), rtol=1e-4)
    np.testing.assert_allclose(fit.aic, -2 * credited + 26, rtol=1e-4)
    assert fit.log_likelihood > credited + ROWS


def test_a_healthy_fit_of_rounded_values_has_the_textbook_criteria():
    x, labels = clusters()
    fit = lm.fit(KEY, lm.Mixture(lm.Gaussian("diag"), 3), np.round(x), init_labels=labels)
    assert not fit.diagnostics.spurious_gain.any()
    np.testing.assert_allclose(fit.bic, -2 * fit.log_likelihood + 20 * np.log(ROWS), rtol=1e-6)


@pytest.mark.parametrize("criterion", slow_except(["bic"], ["cv", "icl", "bic"]))
def test_select_keeps_a_class_of_zeros_and_gains_nothing_by_it(criterion):
    x, labels = clusters()
    x[:, 2] = np.where(labels == 0, 0, np.random.default_rng(0).normal(8, 1, ROWS))
    with pytest.warns(lm.FitWarning, match="collapsed"):
        found = lm.select(
            KEY, [lm.Mixture(lm.Gaussian("diag"), k) for k in (2, 3, 5)], x, criterion, restarts=8
        )
    assert same_partition(found.best.predict(x), labels)
    assert found.table["status"][0] == "ok, collapsed"


def test_select_gives_an_outlier_a_component_of_its_own():
    x, labels = clusters()
    x[0], labels[0] = 999, 3
    with pytest.warns(lm.FitWarning, match="collapsed"):
        found = lm.select(KEY, [lm.Mixture(lm.Gaussian("diag"), k) for k in (1, 4, 5)], x, restarts=8)
    assert same_partition(found.best.predict(x), labels)


@pytest.mark.slow
def test_a_heywood_case_competes_with_its_whole_likelihood():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(ROWS, 2))
    x = np.repeat(factors, 3, axis=1) + rng.normal(size=(ROWS, 6)) * [0, 1, 1, 0.6, 0.6, 0.6]
    x[:, 1:3] += 0.3 * rng.normal(size=(ROWS, 1)) * [1, -1]
    with pytest.warns(lm.FitWarning, match="Heywood"):
        best = lm.select(KEY, [lm.FactorAnalysis(1), lm.FactorAnalysis(2)], x).best
    mean, loadings, noise = (np.asarray(leaf, float) for leaf in best.params)
    exact = stats.multivariate_normal(mean, loadings @ loadings.T + np.diag(noise)).logpdf(x).sum()
    assert best.model.rank == 2
    np.testing.assert_allclose(best.bic, -2 * exact + best.n_parameters * np.log(ROWS), rtol=1e-5)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lm.Mixture(lm.Multinomial(), 1), "given the row's total"),
        (lm.Mixture(lm.Product([([0], lm.Poisson()), ([1], lm.Gaussian())]), 1), "column 1.* a density"),
        (lm.FactorAnalysis(1), "a density"),
        (lm.Mixture(lm.Gaussian("diag"), 1), "a probability .* a density"),
    ],
    ids=str,
)
def test_select_does_not_compare_a_density_with_a_probability(other, words):
    x = np.random.default_rng(0).poisson(3, (50, 2))
    with pytest.raises(ValueError, match=words):
        lm.select(KEY, [lm.Mixture(lm.Poisson(), 1), other], x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmix.FitWarning")
def test_the_estimators_criteria_leave_out_the_floor_unless_reg_covar_sets_it():
    x, model = with_a_tied_class(), lm.Mixture(lm.Gaussian("diag"), 2)
    for estimator in Estimator(model, restarts=4), GaussianMixture(2, covariance_type="diag", n_init=4):
        estimator.set_params(random_state=0).fit(x)
        np.testing.assert_allclose(estimator.bic(x), estimator.fit_.bic, rtol=1e-5)
    given = GaussianMixture(2, covariance_type="diag", n_init=4, reg_covar=1e-6, random_state=0).fit(x)
    np.testing.assert_allclose(given.covariances_.min(), 1e-6, rtol=1e-3)
    np.testing.assert_allclose(given.bic(x), -2 * ROWS * given.score(x) + 13 * np.log(ROWS))


@pytest.mark.parametrize("covariance", slow_except(["diag"], ["full", "diag"]))
def test_real_classes_with_blank_pixels_are_not_spurious(covariance):
    x, digits = load_digits(return_X_y=True)
    fit = quiet_fit(lm.Mixture(lm.Gaussian(covariance), 10), x, init_labels=digits)
    assert fit.diagnostics.collapsed.all()
    assert not fit.diagnostics.spurious.any()


@pytest.mark.slow
def test_many_small_shares_of_a_floor_do_not_add_up_to_a_collapse():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 768))[CLASSES] + np.array([1, 1e-3])[CLASSES, None] * rng.normal(size=(ROWS, 768))
    fit = lm.fit(KEY, lm.Mixture(lm.VonMisesFisher(), 2), x, init_labels=CLASSES)
    assert not fit.diagnostics.collapsed.any()
    assert not fit.diagnostics.spurious_gain.any()
