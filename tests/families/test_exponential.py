"""Families of positive values, counts and curved data: their digits, their limits and their refusals."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import latentmix as lm
from tests.helpers import KEY, assert_close, exact32, quiet_fit, slow_except, warned_fit

LEVELS = exact32([1e-2, 0.3, 1, 7, 1e2, 1e4, 1e6])
ROWS = 64


def gamma(level, rng):
    x = exact32(rng.gamma(level, 3 / level, (ROWS, 1)).clip(1e-30))
    return lm.GammaFamilyParams([[3.0]], [[level]]), x, stats.gamma.logpdf(x, level, scale=3 / level)


def log_normal(level, rng):
    variance = exact32(1 / level)
    x = exact32(rng.lognormal(0.5, variance**0.5, (ROWS, 1)).clip(1e-30, 1e30))
    return (
        lm.LogNormalParams([[0.5]], [[[variance]]]),
        x,
        stats.lognorm.logpdf(x, variance**0.5, 0, np.exp(0.5)),
    )


def beta(level, rng):
    x = exact32(rng.beta(level / 4, 3 * level / 4, (ROWS, 1)).clip(1e-30, 1 - 1e-7))
    return lm.BetaFamilyParams([[0.25]], [[level]]), x, stats.beta.logpdf(x, level / 4, 3 * level / 4)


def dirichlet(level, rng):
    means = np.array([0.125, 0.375, 0.5])
    x = exact32(rng.dirichlet(level * means, ROWS).clip(1e-30))
    expected = stats.dirichlet.logpdf((x / x.sum(1, keepdims=True)).T, level * means)
    return lm.DirichletFamilyParams([means], [level]), x, expected


def negative_binomial_of(mean, size, rng):
    x = exact32(rng.negative_binomial(size, size / (size + mean), (ROWS, 1)))
    return (
        lm.NegativeBinomialParams([[mean]], [[size]]),
        x,
        stats.nbinom.logpmf(x, size, size / (size + mean)),
    )


def binomial(level, rng):
    probs = exact32(min(level / 1e6, 0.75))
    x = rng.binomial(10**6, probs, (ROWS, 1))
    return lm.BinomialParams([[probs]]), x, stats.binom.logpmf(x, 10**6, probs)


def von_mises(level, rng):
    mean = exact32(3.14)
    x = exact32(rng.vonmises(mean, level, (ROWS, 1)))
    return lm.VonMisesParams([[mean]], [[level]]), x, stats.vonmises.logpdf(x, level, mean)


def watson_of(kappa):
    params = lm.WatsonParams(np.array([[0.0, 0, 1]]), np.array([kappa]))
    x = np.float64(lm.Mixture(lm.Watson(), 1).sample(KEY, lm.MixtureParams([1.0], params), ROWS)[0])
    root = np.sqrt(abs(kappa))
    integral = special.dawsn(root) if kappa > 0 else np.sqrt(np.pi) / 2 * special.erf(root)
    log_normaliser = max(kappa, 0) + np.log(4 * np.pi * integral / root)
    return params, x, kappa * x[:, 2] ** 2 / (x**2).sum(1) - log_normaliser


def wishart(level, rng):
    mean, df = np.array([[2, 0.5], [0.5, 1]]), exact32(3 + level)
    x = exact32(stats.wishart.rvs(df, mean / df, ROWS, rng))
    return lm.WishartParams([mean], [df]), x.reshape(ROWS, 4), stats.wishart.logpdf(x.T, df, mean / df)


DENSITIES = {
    "gamma": (lm.GammaFamily(), gamma),
    "log-normal": (lm.LogNormal(), log_normal),
    "beta": (lm.BetaFamily(), beta),
    "dirichlet": (lm.DirichletFamily(), dirichlet),
    "sizes": (lm.NegativeBinomial(), lambda level, rng: negative_binomial_of(40.0, level, rng)),
    "counts": (lm.NegativeBinomial(), lambda level, rng: negative_binomial_of(level, 5.0, rng)),
    "counts and sizes": (lm.NegativeBinomial(), lambda level, rng: negative_binomial_of(level, level, rng)),
    "binomial": (lm.Binomial(10**6), binomial),
    "angles": (lm.VonMises(), von_mises),
    "axes": (lm.Watson(), lambda level, _: watson_of(level)),
    "girdles": (lm.Watson(), lambda level, _: watson_of(-level)),
    "wishart": (lm.Wishart(), wishart),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_float32_densities_keep_their_digits(name):
    family, draw = DENSITIES[name]
    for level in LEVELS:
        components, x, expected = draw(level, np.random.default_rng(0))
        found, expected = (
            lm.Mixture(family, 1).log_prob(lm.MixtureParams([1.0], components), x),
            np.ravel(expected),
        )
        excess = np.abs(np.float64(found) - expected) / np.maximum(1e-4 * x.shape[1], 1e-6 * np.abs(expected))
        assert excess.max() < 1, level


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSITIES)
def test_one_component_is_at_least_as_likely_as_the_truth_at_any_level(name):
    family, draw = DENSITIES[name]
    for level in LEVELS[1:]:
        _, x, expected = draw(level, np.random.default_rng(0))
        fit = quiet_fit(lm.Mixture(family, 1), x)
        assert fit.converged, level
        assert -0.01 < fit.log_likelihood - expected.sum() < 12, level


@pytest.mark.parametrize("kappa", [-500, -3, 0, 0.01, 3, 40, 500])
@pytest.mark.parametrize("d", [2, 4])
def test_watson_integrates_to_one(d, kappa):
    angles = (np.arange(4096) + 0.5) * np.pi / 4096
    x = np.pad(np.c_[np.cos(angles), np.sin(angles)], [(0, 0), (0, d - 2)])
    params = lm.MixtureParams([1.0], lm.WatsonParams(np.eye(d)[:1], [kappa]))
    rings = {2: 2, 4: 4 * np.pi * np.sin(angles) ** 2}[d]
    assert np.pi * np.mean(
        rings * np.exp(np.float64(lm.Mixture(lm.Watson(), 1).log_prob(params, x)))
    ) == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_negative_binomial_on_poisson_counts_says_that_it_is_at_its_limit(seed):
    x = np.random.default_rng(seed).poisson(6, 640)
    fit, text = warned_fit(lm.Mixture(lm.NegativeBinomial(), 1), x)
    assert fit.converged
    assert "Poisson limit" in text
    assert -0.01 < fit.log_likelihood - stats.poisson.logpmf(x, x.mean()).sum() < 5


@pytest.mark.slow
def test_counts_above_all_that_were_fitted_are_not_looked_up_in_their_table(tmp_path):
    rng, model = np.random.default_rng(0), lm.Mixture(lm.NegativeBinomial(), 1)
    small, large = (rng.negative_binomial(3, 3 / (3 + mean), (20_000, 2)) for mean in (4, 400))
    fit = lm.fit(KEY, model, small)
    lm.save(tmp_path / "state.npz", next(iter(lm.iterate(KEY, model, small))))
    assert_close(lm.fit(KEY, model, small, resume=lm.load(tmp_path / "state.npz")).params, fit.params)
    refitted = lm.fit(KEY, fit.model, large, init=fit.params)
    assert_close(refitted.params.components, (large.mean(0)[None], np.full((1, 2), 3)), 0.05)
    assert_close(lm.adapt(fit, large, relevance=1e-3).params.components.means, large.mean(0)[None], 1e-3)
    assert_close(fit.update(large).params.components.means, (small + large).mean(0)[None] / 2, 1e-4)
    assert_close(
        lm.m_step(fit.model, lm.e_step(fit.model, fit.params, large)[1]).components.means,
        large.mean(0)[None],
        1e-4,
    )


@pytest.mark.parametrize(
    "family", slow_except([], [lm.BetaFamily(), lm.VonMises(), lm.LogNormal(), lm.GammaFamily()]), ids=str
)
def test_a_component_on_one_repeated_value_is_floored_and_reported(family):
    x = np.r_[np.random.default_rng(0).beta(2, 5, 600), np.full(40, 0.9375)]
    fit, text = warned_fit(lm.Mixture(family, 2), x, init_labels=np.int32(x == 0.9375))
    assert np.isfinite(fit.log_likelihood)
    assert fit.diagnostics.collapsed.tolist() == [False, True]
    assert "collapsed" in text


@pytest.mark.parametrize(
    ("family", "row", "message"),
    [
        (lm.GammaFamily(), [1, 0], r"row 3, column 1.*lm.ZeroInflated\(lm.GammaFamily\(\)\)"),
        (lm.LogNormal(), [-1, 1], "row 3, column 0.*above zero"),
        (lm.ZeroInflated(lm.GammaFamily()), [0, -1], "row 3, column 1.*above zero"),
        (lm.BetaFamily(), [0.5, 50], "row 3, column 1.*percentages"),
        (lm.DirichletFamily(), [1, 0], "row 3, column 1.*above zero"),
        (lm.VonMises(), [1, 270], "row 3, column 1.*degrees"),
        (lm.Watson(), [0, 0], "row 3"),
        (lm.Wishart(), [1, 2, 2, 1], "row 3.*not positive definite"),
        (lm.Wishart(), [1, 0.25, 0.5, 1], "row 3.*not symmetric"),
        (lm.NegativeBinomial(), [1, 1.5], "row 3, column 1"),
        (lm.Binomial(5), [6, 1], "row 3, column 0.*trials=5"),
    ],
    ids=str,
)
def test_a_value_outside_the_support_is_refused_with_its_place(family, row, message):
    is_count = isinstance(family, lm.NegativeBinomial | lm.Binomial)
    x = np.tile([1, 0.5, 0.5, 1] if len(row) == 4 else [1.0, 2] if is_count else [0.25, 0.5], (8, 1))
    x[3] = row
    with pytest.raises(ValueError, match=message):
        lm.fit(KEY, lm.Mixture(family, 2), x)


@pytest.mark.parametrize("prior", [lm.Gamma, lm.Beta, lm.Dirichlet])
def test_a_prior_is_not_a_family(prior):
    with pytest.raises(TypeError, match=f"prior.*{prior.__name__}Family"):
        lm.Mixture(prior(), 2)


@pytest.mark.slow
def test_a_binomial_with_trials_in_the_covariates_has_the_conjugate_posterior():
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 30, (50, 1))
    x, model = rng.binomial(trials, 0.3), lm.Mixture(lm.Binomial(trials_on=0, prior=lm.Beta(2, 3)), 1)
    a, b = 2 + x.sum(), 3 + (trials - x).sum()
    assert_close(lm.fit(KEY, model, x, covariates=trials).params.components.probs, (a - 1) / (a + b - 2))
    evidence = special.betaln(a, b) - special.betaln(2, 3)
    evidence += (stats.binom.logpmf(x, trials, 0.5) + trials * np.log(2)).sum()
    assert_close(lm.fit(KEY, lm.Variational(model), x, covariates=trials).objective, evidence)


@pytest.mark.slow
@pytest.mark.parametrize("variational", [False, True])
def test_a_log_normal_with_a_prior_is_a_gaussian_of_the_logarithms(variational):
    labels = np.arange(100) % 2
    logs = np.random.default_rng(0).normal(size=(100, 2)) + 4 * labels[:, None]
    fits = []
    for family, x in (lm.LogNormal, np.exp(logs)), (lm.Gaussian, logs):
        model = lm.Mixture(family(prior=lm.NormalInverseWishart()), 2)
        fits.append(lm.fit(KEY, lm.Variational(model) if variational else model, x, init_labels=labels))
    assert_close(fits[0].params, fits[1].params, 1e-3, 1e-3)
    assert_close(fits[0].objective, float(fits[1].objective) - logs.sum())
    assert_close(fits[0].log_prob(np.exp(logs)), np.asarray(fits[1].log_prob(logs)) - logs.sum(1), 1e-3, 1e-3)
    assert (np.asarray(fits[0].sample(jax.random.key(1), 10)[0]) > 0).all()


@pytest.mark.slow
def test_imputed_and_drawn_rows_follow_the_conventions_of_the_data():
    rng = np.random.default_rng(0)
    x = np.c_[
        100 * rng.dirichlet([4, 6], 64), rng.vonmises(4.7, 8, 64) % (2 * np.pi), rng.vonmises(-1, 8, 64)
    ]
    fit = lm.fit(KEY, lm.Mixture(lm.Product([([0, 1], lm.DirichletFamily()), ([2, 3], lm.VonMises())]), 1), x)
    assert_close(fit.impute(np.full((1, 4), np.nan))[0], x.mean(0), 0.02)
    assert_close(fit.sample(KEY, 1000)[0].mean(0), x.mean(0), 0.05)
    assert (
        "more than a full turn in column 3" in warned_fit(fit.model, np.c_[x[:, :3], np.arange(64) % 12])[1]
    )
