"""Where float32 is hard: large counts, certain bits, tight directions, light tails, far covariates."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.special import gammaln, logsumexp

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, same_partition, warned_fit

pytestmark = pytest.mark.thorough

LABELS = np.random.default_rng(0).permutation(600) % 2


@pytest.mark.parametrize("rates", [(1e6, 1.012e6), (1e7, 1.004e7), (0.5, 1e6)])
def test_large_counts(rates):
    x = np.random.default_rng(1).poisson(np.array(rates)[LABELS])
    fit = lm.fit(KEY, lm.Mixture(lm.Poisson(), 2), x)
    weights, (fitted,) = jax.tree.map(np.float64, fit.params)
    assert same_partition(fit.predict(x), LABELS)
    assert_close(np.sort(fitted[:, 0]), np.array([x[j == LABELS].mean() for j in range(2)]), 1e-6, 0)
    assert_close(fit.log_prob(x), logsumexp(stats.poisson.logpmf(x, fitted), 0, weights[:, None]), 0, 1e-4)


def test_overlapping_large_counts_and_a_zero_rate():
    rates, x = np.array([[1e6], [1.001e6], [0]]), np.r_[0, 1e6 + 100 * np.arange(-15, 25)]
    params = lm.MixtureParams(np.full(3, 1 / 3), lm.PoissonParams(rates))
    expected = logsumexp(stats.poisson.logpmf(x, rates), 0) - np.log(3)
    assert_close(lm.Mixture(lm.Poisson(), 3).log_prob(params, x), expected, 0, 1e-3)


def test_large_rates_are_sampled_with_their_variance():
    params = lm.MixtureParams([1.0], lm.PoissonParams([[5e3, 1e5, 1e7]]))
    x = np.float64(lm.Mixture(lm.Poisson(), 1).sample(KEY, params, 50_000)[0])
    assert_close(x.var(0), x.mean(0), 0.03)


@pytest.mark.slow
def test_long_documents():
    rng = np.random.default_rng(0)
    x = rng.multinomial(10**6, rng.dirichlet(np.full(50, 0.3), 2)[LABELS])
    fit = lm.fit(KEY, lm.Mixture(lm.Multinomial(), 2), x)
    weights, (probs,) = jax.tree.map(np.float64, fit.params)
    joint = [stats.multinomial.logpmf(x, 10**6, p / p.sum()) for p in probs]
    assert same_partition(fit.predict(x), LABELS)
    assert_close(fit.log_prob(x), logsumexp(joint, 0, weights[:, None]), 0, 1e-3)


def test_constant_bits_leave_every_row_possible():
    probs = np.where((np.arange(32) + LABELS[:, None]) % 2, 0.9, 0.1)
    x = np.random.default_rng(0).random(probs.shape) < probs
    x[:, :2] = False, True
    fit = lm.fit(KEY, lm.Mixture(lm.Bernoulli(), 2), x)
    assert same_partition(fit.predict(x), LABELS)
    assert np.isfinite(fit.log_prob(~x)).all()
    assert np.isfinite(fit.posterior(~x)).all()


def sphere_integral(d, kappa, power=0):
    """The log of the integral of (1 - cos) ** power * exp(kappa (cos - 1)) over the sphere, by quadrature."""
    mode = np.arccos(2 * kappa / (d - 2 + np.hypot(d - 2, 2 * kappa)))

    def exponent(angle):
        return -2 * kappa * np.sin(angle / 2) ** 2 + (d - 2) * np.log(np.sin(angle) + 1e-300)

    def integrand(angle):
        return np.exp(exponent(angle) - exponent(mode)) * (2 * np.sin(angle / 2) ** 2) ** power

    width = 12 / np.sqrt(kappa + d - 2)
    total = quad(integrand, max(mode - width, 0), min(mode + width, np.pi), epsabs=0, epsrel=1e-10)[0]
    return np.log(2 * total) + exponent(mode) + (d - 1) / 2 * np.log(np.pi) - gammaln((d - 1) / 2)


@pytest.mark.parametrize("d", [2, 3, 50, 1000])
@pytest.mark.parametrize("kappa", [0.01, 3, 300, 1e5])
@pytest.mark.slow
def test_directions_at_any_dimension_and_concentration(d, kappa):
    rng, model = np.random.default_rng(0), lm.Mixture(lm.VonMisesFisher(), 1)
    direction = exact32(stats.uniform_direction.rvs(d, random_state=rng))
    params = lm.MixtureParams([1.0], lm.VonMisesFisherParams(direction[None], [kappa]))
    x = np.float64(model.sample(KEY, params, 2048)[0])
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    depths = 1 - unit @ direction / np.linalg.norm(direction)

    def mean_depth(kappa):
        return np.exp(sphere_integral(d, kappa, 1) - sphere_integral(d, kappa))

    assert abs(depths.mean() - mean_depth(kappa)) < 4 * depths.std() / len(x) ** 0.5
    assert_close(model.log_prob(params, 3 * x), -kappa * depths - sphere_integral(d, kappa), 1e-6, 1e-4)
    fitted = lm.m_step(model, lm.e_step(model, params, x)[1]).components
    assert mean_depth(float(fitted.concentrations[0])) == pytest.approx(
        1 - np.linalg.norm(unit.mean(0)), rel=1e-4
    )


@pytest.mark.slow
def test_identical_directions_are_flagged():
    x = np.where(LABELS[:, None], [3.0, 0, 4], np.random.default_rng(0).normal(-2, 1, (600, 3)))
    fit, text = warned_fit(lm.Mixture(lm.VonMisesFisher(), 2), x)
    assert same_partition(fit.predict(x), LABELS)
    assert "collapsed" in text


@pytest.mark.parametrize("df", [0.5, 30, 1e4])
def test_student_density_at_any_df(df):
    params = lm.MixtureParams([1.0], lm.StudentTParams(np.zeros((1, 3)), np.eye(3)[None], [df]))
    x = exact32(np.random.default_rng(0).normal(size=(32, 3)) * 3)
    expected = stats.multivariate_t.logpdf(x, np.zeros(3), df=df)
    assert_close(lm.Mixture(lm.StudentT(), 1).log_prob(params, x), expected, 1e-6, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("df", "expected"), [(1, 1), (None, 1e4)])
def test_df_is_estimated_across_its_range(df, expected):
    quantiles = (np.arange(600) + 0.5) / 600
    x = quantiles if df is None else stats.t.ppf(quantiles, df)
    fit = lm.fit(KEY, lm.Mixture(lm.StudentT(), 1), x)
    assert fit.params.components.df[0] == pytest.approx(expected, rel=0.01)
    assert fit.n_iter < 50


@pytest.mark.parametrize("offset", [0, 2000, 1e5])
def test_crossing_lines_far_from_zero(offset):
    rng = np.random.default_rng(0)
    t = exact32(offset + rng.uniform(-10, 10, 600))
    y = exact32(np.where(LABELS, 2, -1) * (t - offset) + rng.normal(size=600))
    fit = lm.fit(KEY, lm.Mixture(lm.LinearRegression(), 2), y, covariates=t)
    resp = np.float64(fit.posterior(y, covariates=t))
    slopes = [np.polyfit(t - offset, y, 1, w=r**0.5)[0] for r in resp.T]
    assert_close(fit.params.components.coefficients[:, 0, 0], np.array(slopes), 1e-3)
    assert_close(np.sort(slopes), np.array([-1, 2]), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_a_student_scale_on_its_floor_does_not_bias_the_other(covariance):
    x = np.c_[stats.t.ppf((np.arange(600) + 0.5) / 600, 3), np.ones(600)]
    fit = quiet_fit(lm.Mixture(lm.StudentT(covariance, df=3), 1), x, restarts=1, tol=1e-9)
    # At the optimum, the scale is the mean square with each row weighted by its expected precision.
    squares = x[:, 0] ** 2 / float(fit.params.components.scales.ravel()[0])
    assert (squares * 5 / (3 + squares)).mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("df", [3, None])
def test_a_student_component_that_collapses_on_ties_keeps_climbing(df, x64):
    for seed in range(6):
        x = np.round(0.6 * np.random.default_rng(seed).standard_t(2, (400, 2)))
        assert np.diff(quiet_fit(lm.Mixture(lm.StudentT(df=df), 2), x, restarts=4).trace).min() > -1e-3
