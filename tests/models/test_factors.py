"""Factor analysis and PPCA, against the dense Gaussian in float64."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal, norm
from statsmodels.multivariate.factor_rotation import rotate_factors

import latentmix as lm
from tests import datasets
from tests.helpers import KEY, assert_close, exact32, quiet_fit, warned_fit

RNG = np.random.default_rng(0)
ROWS, COLUMNS = 500, 8
TRUTH = lm.FactorParams(RNG.normal(size=COLUMNS), RNG.normal(size=(COLUMNS, 2)), RNG.uniform(0.5, 1, COLUMNS))
MODEL = lm.FactorAnalysis(2)


def covariance(params):
    loadings = np.float64(params.loadings)
    return loadings @ loadings.T + np.eye(len(loadings)) * np.float64(params.noise)


def draw(seed=0, missing=0.0, rows=ROWS):
    rng = np.random.default_rng(seed)
    x = exact32(rng.multivariate_normal(TRUTH.mean, covariance(TRUTH), rows))
    return np.where(rng.random(x.shape) < missing, np.nan, x)


def log_likelihood(params, x):
    patterns, which = np.unique(x == x, axis=0, return_inverse=True)
    mean, matrix = np.float64(params.mean), covariance(params)
    return sum(
        np.sum(multivariate_normal(mean[seen], matrix[seen][:, seen]).logpdf(x[which == index][:, seen]))
        for index, seen in enumerate(patterns)
        if seen.any()
    )


@pytest.mark.parametrize("missing", [0, 0.3])
def test_inference_is_that_of_the_joint_gaussian(missing):
    x, matrix = draw(missing=missing, rows=20), covariance(TRUTH)
    posterior, filled = MODEL.posterior(TRUTH, x), MODEL.impute(TRUTH, x)
    assert_close(MODEL.log_prob(TRUTH, x).sum(), log_likelihood(TRUTH, x))
    for index, (row, seen) in enumerate(zip(x, x == x, strict=True)):
        gain = np.linalg.solve(matrix[seen][:, seen], TRUTH.loadings[seen]).T
        mean = gain @ (row - TRUTH.mean)[seen]
        assert_close(posterior.mean[index], mean)
        assert_close(posterior.covariance[index], np.eye(2) - gain @ TRUTH.loadings[seen])
        assert_close(filled[index], np.where(seen, row, TRUTH.mean + TRUTH.loadings @ mean))


def test_samples_have_the_models_moments():
    x, z = map(np.float64, MODEL.sample(KEY, TRUTH, 100_000))
    scales = np.sqrt(np.outer(x.var(0), x.var(0)))
    assert_close(np.cov(x.T) / scales, covariance(TRUTH) / scales, atol=0.015)
    assert_close((x - TRUTH.mean).T @ z / len(x), TRUTH.loadings, 0.03, 0.03)


@given(seed=st.integers(0, 1000))
def test_em_climbs_to_a_maximum_of_the_observed_likelihood(seed):
    x = draw(seed, missing=0.2)
    fit = quiet_fit(MODEL, x, jax.random.key(seed), method=lm.EM(), restarts=1, max_iter=300, tol=0)
    best = log_likelihood(fit.params, x)
    assert np.diff(fit.trace).min() > 2e-6 * best
    assert fit.log_likelihood == pytest.approx(best, rel=1e-5)
    for name in TRUTH._fields:
        nudged = fit.params._replace(**{name: getattr(fit.params, name) * (0.99 + 0.02 * (seed % 2))})
        assert log_likelihood(nudged, x) < best


def test_integer_weights_equal_repeated_rows():
    x, weights = draw(missing=0.2), np.resize([0, 3, 1, 0], ROWS)
    steps = lm.e_step(MODEL, TRUTH, x, weights=weights), lm.e_step(MODEL, TRUTH, np.repeat(x, weights, 0))
    assert_close(*((value, lm.m_step(MODEL, statistics)) for value, statistics in steps), 1e-4)


@pytest.mark.slow
def test_the_units_of_the_columns_do_not_matter():
    x, scales = draw(), 2.0 ** np.arange(-20, 23, 6)
    plain, scaled = lm.fit(KEY, MODEL, x), lm.fit(KEY, MODEL, (x + 1024) * scales)
    assert_close(scaled.log_likelihood / ROWS + np.log(scales).sum(), plain.log_likelihood / ROWS, atol=1e-4)
    assert_close(np.float64(scaled.params.loadings) / scales[:, None], plain.params.loadings, atol=5e-3)
    assert_close(scaled.varimax().predict((x + 1024) * scales), plain.varimax().predict(x), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("scales", [np.ones(COLUMNS), 4.0 ** np.arange(COLUMNS)], ids=["equal", "unequal"])
def test_ppca_gives_the_principal_axes(scales):
    x = draw() * scales
    values, axes = np.linalg.eigh(np.cov(x.T, bias=True))
    noise, fit = values[:-4].mean(), lm.fit(KEY, lm.PPCA(4), x)
    best = lm.FactorParams(x.mean(0), (axes * np.sqrt(np.abs(values - noise)))[:, :-5:-1], noise)
    assert fit.log_likelihood == pytest.approx(log_likelihood(best, x), abs=0.02)
    assert fit.params.noise == pytest.approx(noise, rel=1e-3)
    lengths = np.linalg.norm(best.loadings, axis=0)
    assert_close(
        (np.abs(fit.params.loadings) / lengths)[:, :2], (np.abs(best.loadings) / lengths)[:, :2], 0, 0.01
    )


@pytest.mark.parametrize("normalize", [True, False])
def test_varimax_matches_statsmodels(normalize):
    loadings = np.kron(np.eye(3), np.ones((3, 1))) * np.arange(1, 10)[:, None] + RNG.normal(size=(9, 3))
    params = lm.FactorParams(np.zeros(9), loadings @ np.linalg.qr(RNG.normal(size=(3, 3)))[0], np.ones(9))
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True) if normalize else loadings.max()
    expected = rotate_factors(loadings / lengths, "varimax", tol=1e-7)[0] * lengths
    turned = lm.FactorAnalysis(3).varimax(params, normalize=normalize)
    assert_close(np.sort(np.abs(turned.loadings)), np.sort(np.abs(expected)), 1e-3, 1e-3)
    assert_close(covariance(turned), covariance(params), 1e-4, 1e-4)


@pytest.mark.slow
def test_a_turned_fit_is_updated_alike():
    fit, more = lm.fit(KEY, MODEL, draw()), draw(1)
    assert_close(*(covariance(own.update(more).params) for own in (fit, fit.varimax())), 1e-4, 1e-4)


@pytest.mark.slow
def test_a_uniqueness_at_zero_is_reached_and_named():
    x = datasets.iris()
    fit, text = warned_fit(lm.FactorAnalysis(1), x)
    # The factor is then column 2, on which the others regress.
    left = np.diag(np.cov(x.T, bias=True)) * np.where(np.arange(4) == 2, 1, 1 - np.corrcoef(x.T)[2] ** 2)
    assert fit.log_likelihood == pytest.approx(-len(x) / 2 * np.log(2 * np.pi * np.e * left).sum(), abs=0.01)
    assert "uniqueness is at zero (a Heywood case) for column 2." in text
    assert "more parameters than the covariances" in warned_fit(MODEL, x, restarts=1)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lm.PPCA(2), {"method": lm.Gradient(optax.lbfgs())}),
        (MODEL, {"method": lm.MinibatchEM(100), "max_iter": 50, "tol": 0}),
    ],
    ids=["gradient", "minibatch"],
)
def test_other_methods_reach_the_same_optimum(model, options):
    fits = (quiet_fit(model, draw(), restarts=1, **own) for own in (options, {}))
    assert_close(*(fit.log_likelihood / ROWS for fit in fits), atol=2e-3)


@pytest.mark.slow
def test_jit_and_vmap_equal_eager_and_keep_what_is_fixed():
    batch, options = np.float32([draw(), draw(1, 0.2)]), {"init": TRUTH, "fixed": ["noise"], "restarts": 2}
    fits = jax.jit(jax.vmap(lambda x: lm.fit(KEY, MODEL, x, **options)))(batch)
    assert_close(fits.objective[1], lm.fit(KEY, MODEL, batch[1], **options).objective)
    assert_close(fits.params.noise[1], TRUTH.noise)
    assert fits.n_parameters == COLUMNS + 2 * COLUMNS - 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lm.FactorAnalysis(8), {}, "rank must be under the 8 column"),
        (lm.PPCA(9), {}, "rank must be under the 8 column"),
        (lm.PPCA(2), {"init": TRUTH}, r"init.noise must have shape \(\)"),
        (MODEL, {"labels": np.zeros(ROWS)}, "latent variable is continuous"),
        (MODEL, {"method": lm.GeneralizedEM()}, "its own M-step"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, model, draw(), **options)


@pytest.mark.parametrize("family", ["diag", "low rank", "ppca"])
def test_a_sum_over_many_columns_with_gaps_keeps_its_digits(family):
    rng, d, noise = np.random.default_rng(0), 20_000, np.float32(0.93)
    x = np.where(rng.random((4, d)) < 0.2, np.nan, exact32(rng.normal(size=(4, d))))
    mean, loadings, noises = np.zeros((1, d)), np.zeros((1, d, 1)), np.full((1, d), noise)
    model, params = lm.PPCA(1), lm.FactorParams(mean[0], loadings[0], noise)
    if family != "ppca":
        model = lm.Mixture(lm.Gaussian("diag" if family == "diag" else lm.LowRank(1)), 1)
        covariances = noises if family == "diag" else lm.LowRankCovariances(loadings, noises)
        params = lm.MixtureParams([1.0], lm.GaussianParams(mean, covariances))
    assert_close(model.log_prob(params, x), np.nansum(norm.logpdf(x, 0, float(noise) ** 0.5), 1), 5e-7, 0)
