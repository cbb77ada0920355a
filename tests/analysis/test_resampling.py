"""Alignment, the bootstrap, stability and the likelihood-ratio test."""

import jax
import numpy as np
import pytest
from scipy import stats

import latentmix as lm
from tests.cases import CASES
from tests.helpers import (
    COVARIANCES,
    KEY,
    assert_close,
    clusters,
    mixture,
    quiet_fit,
    random_params,
    slow_except,
)

X, LABELS = clusters()


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_align_undoes_a_permutation(covariance):
    first, second = (lm.fit(KEY, mixture(covariance), X, init_labels=(LABELS + i) % 3) for i in (0, 1))
    for reference in first, first.params:
        aligned = lm.align(second, reference, X)
        assert_close((aligned.params, aligned.diagnostics.effective_counts), (first.params, np.full(3, 200)))


@pytest.mark.parametrize("name", slow_except([], CASES))
def test_every_family_is_aligned(name):
    case = CASES[name]
    x, _, extra = case.draw()
    fit = quiet_fit(case.model, x, init=case.params, max_iter=0, **extra)
    swapped = jax.tree.map(lambda leaf: np.asarray(leaf)[::-1], fit.params)
    aligned = lm.align(fit, fit._replace(params=swapped), x, **extra)
    assert_close(aligned.params, swapped, 0, 0)
    assert_close(aligned.log_prob(x, **extra), fit.log_prob(x, **extra))


@pytest.mark.slow
def test_states_take_their_transitions_and_constraints_along():
    x, allowed = np.repeat([1, 20, 60], 20), np.triu(np.ones((3, 3), bool))
    fit = lm.fit(KEY, lm.HMM(lm.Poisson(), 3, allowed), x, init_labels=np.arange(60) // 20)
    reference = lm.fit(KEY, lm.KMeans(3), x, init=lm.KMeansParams([[60], [1], [20]]))
    aligned, order = lm.align(fit, reference, x), np.ix_([2, 0, 1], [2, 0, 1])
    assert (aligned.predict(x) == reference.predict(x)).all()
    assert (aligned.model.allowed == allowed[order]).all()
    assert_close(aligned.params.transitions, np.asarray(fit.params.transitions)[order])


@pytest.mark.slow
@pytest.mark.parametrize("parametric", [False, True])
def test_standard_errors_match_those_of_known_classes(parametric):
    fit = lm.fit(KEY, mixture("diag"), X)
    errors = lm.bootstrap(KEY, fit, X, n=800, parametric=parametric).standard_errors
    variances = np.asarray(fit.params.components.covariances)
    assert_close(errors.weights, np.full(3, np.sqrt(2 / 9 / 600)), rtol=0.1)
    assert_close(errors.components.means, np.sqrt(variances / 200), rtol=0.1)


@pytest.mark.slow
def test_intervals_cover_the_truth():
    model, truth = lm.Mixture(lm.Poisson(), 2), lm.MixtureParams([0.4, 0.6], lm.PoissonParams([[2.0], [7.0]]))
    truth, covered = jax.tree.map(np.array, truth, is_leaf=lambda node: isinstance(node, list)), []
    for key in jax.random.split(KEY, 60):
        values, counts = (
            np.arange(32),
            np.bincount(model.sample(key, truth, 500)[0][:, 0].astype(int), minlength=32),
        )
        fit = lm.fit(key, model, values, weights=counts, init=truth)
        lower, upper = lm.bootstrap(key, fit, values, weights=counts, n=96).intervals()
        covered += [
            ((a < t) & (t < b)).ravel()
            for a, t, b in zip(*map(jax.tree.leaves, (lower, truth, upper)), strict=True)
        ]
    assert 0.9 <= np.mean(covered) <= 0.98


@pytest.mark.slow
def test_one_sequence_is_simulated_and_keeps_what_is_fixed():
    x, states = np.random.default_rng(0).poisson(np.repeat([2, 30] * 10, 20)), np.arange(400) // 20 % 2
    start = lm.HMMParams([1, 0], [[0.9, 0.1], [0.1, 0.9]], lm.PoissonParams([[2], [30]]))
    fit = lm.fit(KEY, lm.HMM(lm.Poisson(), 2), x, init=start, fixed=["initial"])
    result = lm.bootstrap(KEY, fit, x)
    assert result.parametric
    assert (result.standard_errors.initial == 0).all()
    assert_close(
        result.standard_errors.emissions.rates[:, 0],
        np.sqrt([x[states == j].mean() / 200 for j in (0, 1)]),
        0.2,
    )
    with pytest.raises(ValueError, match="fewer than 20 sequences"):
        lm.stability(KEY, fit._replace(_fixed=()), x)


@pytest.mark.slow
def test_real_clusters_are_stable_and_the_parts_of_one_are_not():
    fit = quiet_fit(lm.KMeans(3), X)
    assert (lm.stability(KEY, fit, X, n=20) == 1).all()
    noise = np.random.default_rng(0).normal(size=X.shape)
    assert lm.stability(KEY, quiet_fit(lm.KMeans(3), noise), noise, n=20).mean() < 0.7


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentmix.FitWarning")
def test_the_likelihood_ratio_is_chi_square_where_theory_says_so_and_finds_a_component():
    x = np.random.default_rng(0).normal(size=(300, 3))
    test = lm.likelihood_ratio_test(KEY, mixture("spherical", 1), mixture("diag", 1), x, n=500, restarts=1)
    assert_close(test.statistic, 300 * (3 * np.log(x.var(0).mean()) - np.log(x.var(0)).sum()), atol=0.01)
    assert stats.kstest(test.simulated, stats.chi2(2).cdf).pvalue > 0.01
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 2), abs=0.07)

    counts = np.random.default_rng(0).poisson(np.repeat([2, 7], 100))
    one, two = (lm.Mixture(lm.Poisson(), k) for k in (1, 2))
    assert lm.likelihood_ratio_test(KEY, one, two, counts, n=39).p_value == 1 / 40


@pytest.mark.slow
def test_a_regression_is_tested_and_resampled_with_junk_in_absent_rows():
    rng, weights = np.random.default_rng(0), np.arange(128) >= 8
    inputs = np.where(weights, rng.normal(size=128), np.nan)
    y = np.where(weights, 2 * inputs + rng.normal(size=128), np.inf)
    line, options = lm.Mixture(lm.LinearRegression(), 1), {"covariates": inputs, "weights": weights}
    assert lm.likelihood_ratio_test(KEY, mixture(k=1), line, y, n=19, restarts=1, **options).p_value == 0.05

    fit = lm.fit(KEY, line, y, restarts=1, **options)
    error = lm.bootstrap(KEY, fit, y, **options).standard_errors.components.coefficients.item()
    assert error == pytest.approx(stats.linregress(inputs[weights], y[weights]).stderr, rel=0.25)
    with pytest.warns(lm.FitWarning, match="that were fitted"):
        lm.bootstrap(KEY, fit, y + 1, **options)


def test_bad_input_is_named():
    fit = quiet_fit(mixture(), X, init=random_params("full"), max_iter=0)
    with pytest.raises(ValueError, match="whole counts"):
        lm.bootstrap(KEY, fit, X, weights=np.full(600, 0.5), parametric=True)
    with pytest.raises(TypeError, match="result of lm"):
        lm.bootstrap(KEY, fit.params, X)
    with pytest.raises(ValueError, match="has k=2"):
        lm.align(fit, fit._of_components(np.arange(2)), X)
