"""Input with more digits than float32 holds is fitted in float64, with x64 off and no setting."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import latentmix as lm
from latentmix.data.input.digits import GivenRows
from latentmix.estimators import GaussianMixture
from tests.helpers import (
    KEY,
    assert_close,
    labelled_params,
    log_prob,
    mixture,
    quiet_fit,
    same_partition,
    slow_except,
)

pytestmark = pytest.mark.thorough

ROWS = 600
LABELS = np.arange(ROWS) % 3
EPOCH = 1.7e9


def bursts():
    """Unix times, where float32 values are 128 apart, beside an ordinary column."""
    rng = np.random.default_rng(0)
    return np.c_[EPOCH + 40 * LABELS + rng.normal(0, 3, ROWS), rng.normal(size=ROWS)]


def far_bursts():
    """The column as a whole is wide, so only a fit shows that its clusters are not."""
    return bursts() + 1e7 * LABELS[:, None] * [1, 0]


def nearly_collinear():
    rng = np.random.default_rng(0)
    bid = rng.normal(100, 20, ROWS)
    return np.c_[bid, bid + 0.03 * LABELS + rng.normal(0, 0.002, ROWS)]


def line():
    rng = np.random.default_rng(0)
    seconds = rng.uniform(0, 600, ROWS)
    return seconds, 20 + 0.05 * seconds + rng.normal(0, 0.1, ROWS)


@pytest.fixture(scope="module")
def fit():
    return lm.fit(KEY, mixture(), bursts(), restarts=4)


@pytest.mark.parametrize("data", [far_bursts, nearly_collinear, bursts])
def test_the_fit_is_that_of_float64(data):
    x = data()
    fit = lm.fit(KEY, mixture(), x, init_labels=LABELS)
    assert not jax.config.jax_enable_x64
    expected = labelled_params("full", x, LABELS)
    assert_close(fit.params.components, expected.components, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(fit.log_prob(x), log_prob("full", expected, x), atol=1e-4)


@pytest.mark.parametrize("kind", ["outlier", "exactly collinear", "zeros", "plain"])
def test_ordinary_data_keeps_float32(kind):
    x = np.random.default_rng(0).normal(size=(ROWS, 2)) + 20 * LABELS[:, None] + 100
    if kind == "exactly collinear":
        x[:, 1] = 3 * x[:, 0] + 1
    x[LABELS == 0, 0] *= kind != "zeros"
    labels = LABELS if kind != "outlier" else np.r_[2, LABELS[1:] % 2]
    x[0] += 999 * (kind == "outlier")
    fit = quiet_fit(mixture(), x, init_labels=labels)
    assert isinstance(fit.objective, jax.Array)
    assert fit.objective.dtype == np.float32
    assert fit.diagnostics.collinear.tolist() == [kind == "exactly collinear"] * 3


@pytest.mark.parametrize(
    "model",
    slow_except(
        [lm.KMeans(3)],
        [
            lm.HMM(lm.Gaussian("diag"), 3),
            lm.Variational(mixture()),
            lm.Mixture(lm.StudentT("diag"), 3),
            lm.Mixture(lm.Product([([0], lm.Gaussian("diag")), ([1], lm.Gaussian("diag"))]), 3),
            lm.KMeans(3),
        ],
    ),
    ids=str,
)
def test_every_kind_of_model_finds_the_bursts(model):
    x = bursts()
    assert same_partition(quiet_fit(model, x, restarts=4).predict(x), LABELS)


@pytest.mark.parametrize(
    "held",
    slow_except([pd.DataFrame], [lambda x: np.split(x, 4), lambda x: np.int64(x.round()), pd.DataFrame]),
)
def test_however_the_data_is_held(held):
    x = held(bursts())
    assert same_partition(lm.fit(KEY, mixture(), x, restarts=4).predict(x), LABELS)


@pytest.mark.parametrize("dtype", slow_except(["float32"], ["float64", "float32"]))
def test_covariates_count_whatever_the_type_of_the_response(dtype):
    seconds, y = line()
    model = lm.Mixture(lm.LinearRegression(), 1)
    fitted = lm.fit(KEY, model, y.astype(dtype), covariates=EPOCH + seconds, restarts=1).params.components
    slope, intercept = np.polyfit(seconds, y, 1)
    residuals = y - slope * seconds - intercept
    assert_close((fitted.coefficients.item(), fitted.variances.item()), (slope, residuals.var()), 1e-4, 0)


@pytest.mark.slow
def test_factors_keep_noise_far_under_their_own_spread():
    rng = np.random.default_rng(0)
    x = 1e4 * rng.normal(size=(ROWS, 1)) * [1, 2, 3, 4] + rng.normal(size=(ROWS, 4))
    noise = lm.fit(KEY, lm.PPCA(1), x, restarts=1).params.noise
    np.testing.assert_allclose(noise, np.linalg.eigvalsh(np.cov(x.T, bias=True))[:3].mean(), rtol=1e-3)


def test_its_parameters_keep_their_digits_under_a_model_that_was_not_fitted(fit, tmp_path):
    x = bursts()
    lm.save(tmp_path / "fit.npz", fit)
    for params in fit.params, lm.load(tmp_path / "fit.npz").params:
        assert_close(mixture().log_prob(params, x), fit.log_prob(x), rtol=1e-9)
    model, params = fit.conditional({1: 0.0})
    assert same_partition(model.predict(params, x[:, :1]), LABELS)


def test_bursts_that_float32_merges_need_float64_however_wide_their_column():
    x = far_bursts()
    assert GivenRows.of(x, None, np.ones(ROWS, bool)).need_float64
    assert not GivenRows.of(x[:, 1:] + 1000, None, np.ones(ROWS, bool)).need_float64


def test_its_methods_keep_the_digits(fit):
    x, order = bursts(), np.argsort(fit.params.components.means[:, 0])
    means = fit.params.components.means[order, 0]
    x[:3, 0] = np.nan
    assert np.abs(fit.impute(x)[:3, 0] - means.mean()).max() < 20
    np.testing.assert_array_equal(fit.impute(x)[3:], x[3:])
    rows, labels = fit.sample(KEY, 200)
    assert 2 < (rows[:, 0] - fit.params.components.means[labels, 0]).std() < 4
    np.testing.assert_allclose(fit.moments().mean[0], means.mean(), rtol=1e-13)
    np.testing.assert_allclose(fit.update(bursts()).params.components.means[order, 0], means, rtol=1e-13)
    np.testing.assert_array_equal(fit.model.log_prob(fit.params, bursts()), fit.log_prob(bursts()))
    stepped = lm.m_step(fit.model, lm.e_step(fit.model, fit.params, bursts())[1])
    np.testing.assert_allclose(stepped.components.means[order, 0], means, rtol=1e-13)
    assert same_partition(lm.align(fit, fit, bursts()).predict(bursts()), LABELS)


@pytest.mark.parametrize("x64", [True, False])
def test_it_saves_and_loads_in_its_own_precision(fit, tmp_path, x64):
    lm.save(tmp_path / "fit.npz", fit)
    expected = fit.log_prob(bursts())
    with jax.enable_x64(x64):
        for copy in lm.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
            np.testing.assert_array_equal(copy.log_prob(bursts()), expected)


def test_a_checkpoint_resumes_in_its_own_precision(fit, tmp_path):
    for state in lm.iterate(KEY, mixture(), bursts(), restarts=4):
        assert not jax.config.jax_enable_x64
        assert state.params.components.means.dtype == np.float64
        break
    lm.save(tmp_path / "state.npz", state)
    resumed = lm.fit(KEY, mixture(), bursts(), resume=lm.load(tmp_path / "state.npz"))
    assert_close(resumed.params, fit.params, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_selection_and_resampling_keep_the_digits(fit):
    x = bursts()
    assert same_partition(
        lm.select(KEY, [mixture(k=k) for k in (2, 3, 4)], x, restarts=4).best.predict(x), LABELS
    )
    errors = lm.bootstrap(KEY, fit, x, n=64).standard_errors.components.means[:, 0]
    np.testing.assert_allclose(errors, 3 / 200**0.5, rtol=0.35)
    assert lm.likelihood_ratio_test(KEY, mixture(k=2), mixture(), x, n=7, restarts=4).p_value == 1 / 8


@pytest.mark.slow
def test_an_estimators_fit_keeps_its_precision(tmp_path):
    lm.save(tmp_path / "fit.npz", GaussianMixture(3, n_init=4, random_state=0).fit(bursts()).fit_)
    assert same_partition(lm.load(tmp_path / "fit.npz").predict(bursts()), LABELS)


@pytest.mark.parametrize("data", [far_bursts, nearly_collinear, bursts])
def test_a_traced_fit_keeps_its_type_and_names_the_columns(data):
    fit = _traced_fit(data())
    assert fit.objective.dtype == np.float32
    assert fit.diagnostics.imprecise_columns.tolist() == [True, data is nearly_collinear]


@jax.jit
def _traced_fit(x):
    return lm.fit(KEY, mixture(), x, init_labels=LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["powers", "times"])
def test_a_traced_regression_flags_covariates_that_float32_blurs(kind):
    seconds, y = line()
    years = 1990 + seconds / 20
    covariates = EPOCH + seconds if kind == "times" else np.c_[years, years**2, years**3]
    y = y if kind == "times" else y + (seconds / 200) ** 3
    model = lm.Mixture(lm.LinearRegression(), 1)
    fit = jax.jit(lambda given: lm.fit(KEY, model, y, covariates=given, restarts=1))(covariates)
    assert fit.diagnostics.imprecise_columns.all()
